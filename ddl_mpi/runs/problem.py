"""From the nodes' shards to a checked learning problem."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, called
from ddl_mpi.methods import find_method
from ddl_mpi.methods.base import DictionaryMethod, Problem
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.census import Census
from ddl_mpi.runs.sources import Source, fitting_atoms, matched_atoms
from ddl_mpi.runs.store import load_run
from ddl_mpi.runs.streams import estimate_statistics
from ddl_mpi.runtime.memory import machine_memory
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.coding import Coding
from ddl_mpi.sparse.starts import STARTS, dct_atoms, random_atoms
from ddl_mpi.storage.atom_statistics import AtomStatistics
from ddl_mpi.storage.shards import Shard

# Methods that sum squares of the samples as they are can take magnitudes within this range.
_PLAIN_PEAKS = (1e-15, 1e15)


def pose_problem(
    config: Config, source: Source, network: Network, shards: list[Shard], census: Census
) -> tuple[Config, Problem]:
    """The problem, and the config with its defaults filled in."""
    model, features = config.model, census.features

    def read_start() -> np.ndarray:
        if source.start:
            return fitting_atoms(
                "the model" if source.statistics else "dict_init",
                *source.start,
                census.columns,
                model.atoms,
            )
        return matched_atoms("model.start", model.start, census.columns, model.atoms)

    given = network.world.on_root(read_start) if source.start or model.start not in STARTS else None
    is_warm, world = given is not None, network.world
    known = given if given is not None else source.truth
    n_atoms = model.atoms or (len(known) if known is not None else min(4 * features, max(256, 2 * features)))
    sparsity = model.sparsity or source.sparsity or max(1, min(10, features // 6, n_atoms))
    for limit, what in ((n_atoms, f"atoms ({called('model.atoms')})"), (features, "features of the data")):
        if sparsity > limit:
            raise InputError(f"{called('model.sparsity')} = {sparsity} is above the {limit} {what}")
    if census.samples < features and n_atoms > census.samples and model.remembered is None:
        raise InputError(
            f"the shards hold only {census.samples} samples of {features} features, too few for {n_atoms} "
            "atoms; are they transposed? Samples are rows"
        )
    if given is None:
        given = (
            dct_atoms(n_atoms, features)
            if model.start == "dct"
            else random_atoms(n_atoms, features, config.seed, 5)
        )
    config = msgspec.structs.replace(
        config,
        model=msgspec.structs.replace(model, atoms=n_atoms, sparsity=sparsity),
        network=msgspec.structs.replace(config.network, nodes=source.nodes),
    )

    def at_centre(value: Any, answer: Callable[[list[Any]], Any]) -> Any:
        values = world.gather(value)
        return world.on_root(lambda: answer(values))

    kind = find_method(config.method["name"])
    coding = Coding(model.coder, None, model.alpha, model.positive, census.has_gaps)
    asked = {
        "model.coder": coding.is_lasso,
        "model.positive": model.positive,
        "data.allow_missing": census.has_gaps,
    }
    for key in (key for key, is_asked in asked.items() if is_asked and not kind.takes_any_coding):
        raise InputError(
            f"{config.method['name']} learns only with OMP of either sign on complete samples, and so cannot "
            f"follow {called(key)}; use block-admm, block-tree, block-push or walk"
        )
    is_stream = model.remembered is not None
    if model.alpha and not is_stream and model.alpha >= census.peak * features**0.5:
        raise InputError(
            f"{called('model.alpha')} = {model.alpha:g} exceeds every sample's length: all codes are zero"
        )
    if is_stream and not is_warm:
        raise InputError("model.remembered needs a dictionary as model.start")
    if model.positive and is_warm and given.min() < 0:
        raise InputError(
            f"the atoms to start from have negative entries, but {called('model.positive')} is set"
        )
    return config, Problem(
        shards,
        given,
        sparsity,
        config.seed,
        config.tolerance,
        is_warm,
        at_centre if kind.pooled else None,
        coding,
        census.samples if is_stream else None,
    )


def load_start_statistics(
    config: Config, source: Source, problem: Problem, world: World
) -> AtomStatistics | None:
    """Return the statistics of a stream's start, as the root knows them. None outside a stream."""
    if config.model.remembered is None:
        return None

    def load_statistics() -> AtomStatistics:
        from ddl_mpi.readers.atoms import read_atoms

        if source.start:
            statistics = source.statistics or AtomStatistics.from_atoms(source.start[0])
        else:
            atoms, _, attributes = read_atoms(path := Path(config.model.start))
            summary = load_run(path, with_details=False).summary if (path / "summary.json").exists() else {}
            statistics = AtomStatistics.from_attributes(atoms, attributes) or estimate_statistics(
                atoms, summary
            )
        # `problem.start` has the data's column order, but its normalisation may have changed the last bits.
        is_equal = np.allclose(statistics.atoms, problem.start, rtol=0, atol=1e-14)
        return statistics if is_equal else statistics._replace(atoms=problem.start)

    return world.on_root(load_statistics)


def refuse_too_large(
    kind: type[DictionaryMethod], problem: Problem, network: Network, census: Census
) -> None:
    """Refuse at once what would otherwise end in swapping or a killed process."""
    n_atoms, features = problem.start.shape
    item, hosted = np.dtype(kind.precision).itemsize, len(network.nodes)
    copies = 10 * hosted + (8 + 2 * network.faults.settings.delay) * len(network.links)
    copies += 3 * network.graph.nodes * network.world.is_root
    needed = item * (copies * n_atoms * features + n_atoms**2)
    if not kind.streams:
        held = census.samples if kind.pooled else sum(shard.count for shard in problem.shards)
        needed += item * (2 * held * features + 3 * hosted * features**2)
    memory = machine_memory()
    with network.world.together():
        for shard in () if kind.streams else problem.shards:
            if shard.peak > _PLAIN_PEAKS[1] or (census.peak < _PLAIN_PEAKS[0] and not problem.new_samples):
                raise InputError(
                    f"{shard.name} has values up to {shard.peak:g}, but this method takes magnitudes from "
                    f"{_PLAIN_PEAKS[0]:g} to {_PLAIN_PEAKS[1]:g}; rescale the data, or use block-admm"
                )
        if needed > memory:
            cure = "" if kind.streams else ", or use block-admm, which streams its shards"
            raise InputError(
                f"{hosted} nodes with {n_atoms} atoms of {features} features need about "
                f"{needed / 1e9:.0f} GB in one process, and this machine has {memory / 1e9:.0f} GB; "
                f"spread them over more machines{cure}"
            )
