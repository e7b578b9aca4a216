"""Going on from a dictionary with new samples only.

The nodes take a few steps from the dictionary on the new samples, and report how those use the atoms before
and after. The root, which stores the dictionary and its statistics, then decides how far each atom moves.
"""

import math
from collections import ChainMap
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from ddl_mpi.config.parsing import flatten, parse_config, read_toml
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.methods import find_method
from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.network.hosting import Network
from ddl_mpi.privacy.guard import crowd
from ddl_mpi.runs.atom_merge import AtomMerge, build_statistics, plan_merge
from ddl_mpi.runs.atom_usage import UsageMeter, UsageTotals
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.store import load_run
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.atom_statistics import AtomStatistics

DEFAULT_FORGET = 0.2


def going_on(config: Config, earlier: Mapping[str, Any], forget: Any) -> Config:
    """The config of the next step, after the one whose summary is `earlier`."""
    if isinstance(forget, bool) or not isinstance(forget, Real) or not 0 <= float(forget) <= 1:
        raise InputError(f"forget must be a share from 0 to 1, not {forget!r}")
    if config.privacy.epsilon or "samples" not in earlier:
        raise InputError(
            "a stream weighs its pieces by their numbers of samples, which privacy.epsilon hides; "
            "learn anew, with the dictionary as model.start or dict_init"
        )
    remembered = earlier.get("remembered", earlier["samples"])
    return replace(
        config,
        iterations=config.iterations or find_method(config.method["name"]).stream_iterations,
        model=replace(
            config.model,
            sparsity=config.model.sparsity or earlier["sparsity"],
            remembered=(1 - float(forget)) * remembered,
        ),
    )


def config_after(run: Path, shards: Path, changes: Mapping[str, Any], forget: float | None) -> Config:
    """That of a finished run, but for its data and its length, with `changes` to its keys."""
    summary = load_run(run).summary
    if "atoms" not in summary:
        raise InputError(f"{run} holds no dictionary to go on from")
    keys = {
        key: value
        for key, value in flatten(read_toml(run / "config.toml")).items()
        if key == "data.allow_missing" or not key.startswith(("data.", "iterations", "network.nodes"))
    }
    keys |= {"data.path": str(shards.absolute()), "model.start": str(run.absolute())}
    return going_on(parse_config(keys | dict(changes)), summary, DEFAULT_FORGET if forget is None else forget)


def estimate_statistics(atoms: np.ndarray, summary: Mapping[str, Any]) -> AtomStatistics:
    """Return statistics for a dictionary that was stored without any, from its run's summary."""
    statistics = AtomStatistics.from_atoms(atoms, summary.get("remembered") or summary.get("samples") or 1)
    diagnosis = summary.get("diagnosis", {})
    energies = [energy for energy in diagnosis.get("node_energy", ()) if energy and math.isfinite(energy)]
    if not (energies and diagnosis["gained"]):
        return statistics
    log_norm = (math.log2(np.median(energies)) + math.log2(atoms.shape[1])) / 2
    return statistics._replace(residual_fraction=1 - diagnosis["explained"], log_norm=log_norm)


class StatisticsUpdate:
    """The last phase of a run. Every rank must make the same calls. `earlier` is None outside a stream."""

    def __init__(
        self, method: DictionaryMethod, network: Network, earlier: AtomStatistics | None, total_count: int
    ) -> None:
        self._method, self._network, self._earlier, self._total_count = method, network, earlier, total_count
        self._is_isolated = not (method.decentralised or method.pooled)
        self._vectors: dict[int, np.ndarray] = {}

    def measure_usage(self) -> None:
        """Measure at each present node. With secure sums, the nodes also add up the results."""
        method, earlier, secure = self._method, self._earlier, getattr(self._method, "secure", None)
        vectors = np.tile(UsageTotals.create_zero_vector(method.n_atoms), (len(method.nodes), 1))

        def measure_node(node: int) -> None:
            total_count = int(method.counts[node]) if self._is_isolated else self._total_count
            meter, atoms = UsageMeter(method, node, total_count, bool(secure)), method.atoms[node]
            vectors[node] = meter.measure_update(earlier, atoms) if earlier else meter.measure_fit(atoms)

        method.each_node(measure_node, method.network.present & (method.counts > 0))
        is_reporting = method.network.present
        if secure:
            vectors /= self._total_count  # into the range of the fixed-point sum
            for offset in range(0, vectors.shape[1], method.n_atoms):  # within its message size
                secure.total(vectors[:, offset : offset + method.n_atoms])
            vectors *= self._total_count
            for totals in map(UsageTotals.from_vector, vectors):
                # No sample weighs much more than 1, so each remaining weight covers several.
                for weights in (totals.start_weights, totals.proposal_weights):
                    weights[weights < crowd(method.settings.min_samples)] = 0
            is_reporting = is_reporting & method.network.survey.is_root
        self._vectors = {method.network.nodes[node]: vectors[node] for node in np.flatnonzero(is_reporting)}

    def apply_to(self, result: Result, sample_count: int) -> AtomStatistics:
        """Return the statistics of `result.model`. In a stream, first merge all copies with the start."""
        method, earlier, network = self._method, self._earlier, self._network
        samples_per_use = method.n_atoms / method.problem.sparsity
        remembered = result.config.model.remembered or 0
        # Nodes that cannot reach each other use only the totals of their own group.
        groups = [part["nodes"] for part in result.summary["parts"]]
        if self._is_isolated:
            groups = [[node] for group in groups for node in group]

        def sum_groups(ranks: list[dict[int, np.ndarray]]) -> list[UsageTotals]:
            vectors, zeros = dict(ChainMap(*ranks)), UsageTotals.create_zero_vector(method.n_atoms)
            # In node order, so that any placement gives the same bits.
            sums = (sum((vectors.get(node, zeros) for node in group), zeros) for group in groups)
            return list(map(UsageTotals.from_vector, sums))

        if earlier is None:
            return network.world.combine(
                self._vectors,
                lambda ranks: build_statistics(
                    result.model, sum_groups(ranks)[0], sample_count, samples_per_use
                ),
            )

        def plan_merges(ranks: list[dict[int, np.ndarray]]) -> tuple[list[AtomMerge], AtomStatistics]:
            plans = [
                plan_merge(
                    earlier,
                    result.copies[group[0]],
                    totals,
                    remembered / earlier.sample_count,
                    samples_per_use,
                )
                for group, totals in zip(groups, sum_groups(ranks), strict=True)
            ]
            return [merge for merge, _ in plans], plans[0][1]

        merges, statistics = network.world.combine(self._vectors, plan_merges)
        merge_by_node = {node: merge for group, merge in zip(groups, merges, strict=True) for node in group}

        def merge_copy(node: int, atoms: np.ndarray) -> np.ndarray:
            if node not in merge_by_node:  # it is absent
                return unit_rows(earlier.atoms)
            return merge_by_node[node].apply_to(earlier.atoms, atoms)

        result.model = merge_copy(groups[0][0], result.model)
        result.copies = {node: merge_copy(node, atoms) for node, atoms in result.copies.items()}
        # The error and the diagnosis are of the result.
        method.atoms[:] = list(map(merge_copy, network.nodes, method.atoms, strict=True))
        return statistics._replace(atoms=result.model, sample_count=max(1, remembered + sample_count))
