"""Fitting as a job on the network: each node reads its own labelled samples, and all get one model."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ddl_mpi.config.parsing import convert, flatten, parse_config
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.features import Features, common_features
from ddl_mpi.network.hosting import Network
from ddl_mpi.privacy.guard import crowd
from ddl_mpi.readers.samples import Samples, aligned
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.job import Setup, fit_on_network
from ddl_mpi.runs.private import describe_privacy
from ddl_mpi.runs.results import Result
from ddl_mpi.runtime.memory import machine_memory
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.classify.banks import Plan, plan_banks
from ddl_mpi.tasks.classify.class_weights import resolve_class_weight
from ddl_mpi.tasks.classify.contribution import Contribution, select_distinct_samples
from ddl_mpi.tasks.classify.fitting import check_problem, fit_model, list_classes
from ddl_mpi.tasks.classify.messages import Messages
from ddl_mpi.tasks.classify.methods import BanksAcrossNodes, OneMachine, moments_layout
from ddl_mpi.tasks.classify.model import Model, prepare
from ddl_mpi.tasks.classify.model_file import MODEL_NAME, save_model
from ddl_mpi.tasks.classify.scoring import places_in, require_labels
from ddl_mpi.tasks.classify.secure import SecureBanks
from ddl_mpi.tasks.classify.settings import Settings
from ddl_mpi.training.checkpoints import build_shard_identity
from ddl_mpi.training.loop import Report

METHOD_NAME = "sk-ladl"
_SCREENED_COUNT = 1000  # samples, which suffice to show that a node has more than a few distinct ones


class _Facts(NamedTuple):
    """What a node tells the root before it starts."""

    source: str
    features: Features
    classes: np.ndarray


def classifier_config(table: Mapping[str, Any]) -> Config:
    """A run's config whose `[method]` section holds the classifier's `Settings`."""
    keys = flatten(table)
    for key in keys:
        if key.startswith(("data.", "model.")):
            raise InputError(f"{key} does not apply to the classifier, whose own keys are method.*")
    own = {key[7:]: keys.pop(key) for key in list(keys) if key.startswith("method.")}
    if named := {key[13:]: own.pop(key) for key in list(own) if key.startswith("class_weight.")}:
        own["class_weight"] = named
    method = {"name": METHOD_NAME} | msgspec.to_builtins(convert(own, Settings, "method."))
    return msgspec.structs.replace(parse_config(keys), method=method)


def fit_across_nodes(
    config: Config,
    nodes: int,
    load: Callable[[int], Samples],
    world: World,
    *,
    paths: Sequence[Path] = (),
    folder: RunFolder | None = None,
    report: Report | None = None,
) -> tuple[Model, Result]:
    """Every rank must call this. `load` is called only for the nodes that the rank hosts."""
    given_settings = msgspec.convert(config.method, Settings)
    if config.network.nodes not in (None, nodes):
        raise InputError(f"network.nodes is {config.network.nodes}, but there are {nodes} files or shards")
    if given_settings.form == "paper" and nodes > 1:
        raise InputError("the paper's form keeps a code per sample, and runs on one machine only; see --pool")

    if config.privacy.epsilon:
        raise InputError("the classifier cannot keep privacy.epsilon; it takes privacy.secure_sums")

    known: list[np.ndarray] = []  # kept when a rank dies, so that its classes keep their places
    models: list[Model] = []

    def set_up(network: Network, watched: np.ndarray) -> Setup:
        parts, classes = _load_parts(network, load, known)
        settings = given_settings
        if isinstance(settings.class_weight, dict):
            class_weight = resolve_class_weight(settings.class_weight, classes, are_config_keys=True)
            settings = msgspec.structs.replace(settings, class_weight=class_weight)
        width, identity, counts = parts[0].width, None, (0, 0)
        method: BanksAcrossNodes | OneMachine | SecureBanks
        if config.privacy.secure_sums:
            plans = plan_banks(settings, width + 1, len(classes), config.seed)
            own, checksums = _read_nodes(network, parts, classes, plans, settings.min_samples)
            identity = checksums.copy
            method = SecureBanks(network.neighbourhood, own, classes, plans, settings, config.privacy, nodes)
        elif nodes == 1:
            samples, labels = parts[0].whole(), require_labels(parts[0])
            method = OneMachine(
                network.neighbourhood, lambda: fit_model(samples, labels, settings, config.seed)
            )
        else:
            plans = plan_banks(settings, width + 1, len(classes), config.seed, settings.min_samples > 1)
            own, checksums = _read_nodes(network, parts, classes, plans, settings.min_samples)
            shares, counts = _contribute(network.world, own, len(classes), settings.min_samples)
            method = BanksAcrossNodes(
                network.neighbourhood, shares, classes, plans, settings, config.tolerance
            )
            identity = checksums.copy

        def describe(result: Result) -> Callable[[], None]:
            describe_privacy(result, method, network)
            model = replace(method.as_model(result.model), fitted_on=parts[0].features)
            if not isinstance(method, OneMachine):
                first = result.summary["parts"][0]["nodes"][0]  # whose copy the result holds
                own = [method.finish(model, first - network.nodes.start)] if first in network.nodes else []
                model = world.combine(own, lambda ranks: next(chain(*ranks)))
            models.append(model)
            if nodes > 1 and not model.weights.any():
                raise ReportedError("too few messages arrived for any classifier to be solved; see [faults]")
            # Closing rounds bring any models together, even ones from sums that were still far apart.
            is_solved = nodes == 1 or all(world.allgather(method.finished[method.network.present].all()))
            result.summary["converged"] &= is_solved
            result.summary["classifier"] = {
                "samples": world.combine(
                    int([part.count for part in parts] @ ~network.lost[network.nodes]), sum
                ),
                "features": width,
                "classes": len(classes),
                "atoms": len(model.weights),
                "solved": is_solved,
                "blended": counts[0],
                "withheld": counts[1],
            }
            if isinstance(method, SecureBanks):
                result.summary["classifier"]["withheld"] = world.combine(int(method.withheld.sum()), sum)
            return lambda: save_model(
                (folder.path if folder else Path()) / MODEL_NAME, model, result.summary["converged"]
            )

        return Setup(config, method, [4 * part.count * width for part in parts], identity, describe)

    result = fit_on_network(
        config, nodes, world, set_up, with_faults=nodes > 1, paths=paths, folder=folder, report=report
    )
    return models[-1], result


def _load_parts(
    network: Network, load: Callable[[int], Samples], earlier: list[np.ndarray]
) -> tuple[list[Samples], np.ndarray]:
    """The hosted nodes' samples with their features in one order, and all nodes' classes."""
    with network.world.together():
        parts = [load(node) for node in network.nodes]
        mine = [
            _Facts(part.source, part.features, list_classes(require_labels(part)))
            for part in parts
            if part.count
        ]

    def agree(ranks: list[list[_Facts]]) -> tuple[Features, np.ndarray]:
        if not (facts := [told for rank in ranks for told in rank]):
            raise InputError("there are no samples to learn from")
        features = common_features([(told.source, told.features) for told in facts])
        classes = np.unique(np.concatenate([*earlier, *(told.classes for told in facts)]))
        check_problem(classes, features.width)
        return features, classes

    features, classes = network.world.combine(mine, agree)
    earlier[:] = [classes]
    with network.world.together():
        return [aligned(part, features, "the other nodes") for part in parts], classes


def _read_nodes(
    network: Network, parts: Sequence[Samples], classes: np.ndarray, plans: Sequence[Plan], min_samples: int
) -> tuple[list[tuple[np.ndarray, np.ndarray]], dict[str, Any]]:
    """Return the hosted nodes' samples and class indices, and what must be equal on resuming."""
    labelled_samples = []
    identity: dict[str, str] = {}
    with network.world.together():
        messages = Messages(plans, classes)
        _refuse_too_large(network, moments_layout(messages.width).size + messages.ridge.size)
        for node, part in zip(network.nodes, parts, strict=True):
            samples, labels = part.whole(), places_in(classes, require_labels(part))
            labelled_samples.append((samples, labels))
            checksum = None
            # A few samples could be found from a checksum by trying all values.
            distinct_count = len(
                select_distinct_samples(samples[:_SCREENED_COUNT], labels[:_SCREENED_COUNT], min_samples)
            )
            if min_samples == 1 or distinct_count >= crowd(min_samples):
                checksum = zlib.crc32(
                    labels.tobytes(), zlib.crc32(prepare(samples, True).astype(np.float16).tobytes())
                )
            identity |= build_shard_identity(node, part.count, checksum)
    return labelled_samples, identity


def _contribute(
    world: World,
    labelled_samples: Sequence[tuple[np.ndarray, np.ndarray]],
    class_count: int,
    min_samples: int,
) -> tuple[list[Contribution], tuple[int, int]]:
    """Return the hosted nodes' contributions, and how many of all nodes' samples are blended and withheld."""
    with world.together():
        shares = [Contribution(*each, class_count, min_samples) for each in labelled_samples]
    counts = [(share.blended, share.withheld, *share.class_counts) for share in shares]
    blended, withheld, *class_counts = world.combine(
        counts, lambda ranks: np.vstack(ranks).sum(axis=0).tolist()
    )
    if max(class_counts) < min_samples:
        cause = f"no class has {min_samples}" if any(class_counts) else f"no node has {crowd(min_samples)}"
        raise InputError(
            f"{cause} different samples that it can sum without showing one; use "
            "larger shards, or --set method.min_samples=1 if the data are not private"
        )
    rare_count = sum(count for count in class_counts if count < min_samples)
    return shares, (blended - rare_count, withheld + rare_count)


def _refuse_too_large(network: Network, values: int) -> None:
    copies = 4 * len(network.nodes) + (4 + network.faults.settings.delay) * len(network.links)
    needed, memory = 4 * copies * values, machine_memory()
    if needed > memory:
        raise InputError(
            f"the sums of {len(network.nodes)} nodes need about {needed / 1e9:.0f} GB in one process, and "
            f"this machine has {memory / 1e9:.0f} GB; use more machines, or fewer features or atoms"
        )
