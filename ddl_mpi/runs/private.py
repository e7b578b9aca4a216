"""What `[privacy]` changes in a run: its learner, what it may know of the shards, and what it reports."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.methods.base import DictionaryMethod, Method, Problem
from ddl_mpi.methods.private_tree import ITERATIONS, PrivateTree
from ddl_mpi.methods.secure_tree import SecureTree
from ddl_mpi.network.hosting import Network
from ddl_mpi.privacy.sealed import SealedShard
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.runs.ledger import Ledger
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.sources import Source
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.shards import is_count_dependent_shard


def seal(config: Config, source: Source, world: World) -> tuple[Config, Source, Ledger]:
    """For a run with `epsilon`. Its length is set in advance, and every iteration is saved."""
    privacy, iterations = config.privacy, config.iterations or ITERATIONS
    assert privacy.epsilon
    world.survive(lambda: _check_shard_files(source, world))
    checkpoint = msgspec.structs.replace(config.checkpoint, seconds=config.checkpoint.seconds or 0.0)

    return (
        msgspec.structs.replace(config, iterations=iterations, checkpoint=checkpoint),
        replace(source, load=lambda node: SealedShard(source.load(node))),
        Ledger(privacy.epsilon, privacy.delta, iterations, world),
    )


def _check_shard_files(source: Source, world: World) -> None:
    """Reject shards with which one sample could change a total by more than the sensitivity of 1."""
    with world.together():
        visible_paths = [path for path in source.paths if path and path.is_file()]
        for path, count in Counter(path.resolve() for path in visible_paths).items():
            if count > 1:
                raise InputError(f"privacy.epsilon counts each sample once, but several nodes read {path}")
        for path in visible_paths:
            if path.suffix.lower() == ".h5" and is_count_dependent_shard(path):
                raise InputError(
                    f"privacy.epsilon cannot protect {path}: shard --nodes made equal shards, so removing a "
                    "sample would move others to another node. Partition the data again with "
                    "`ddl-mpi shard FILE --nodes K --hash --out DIR`; FILE may be this shard directory"
                )


def masked_learner(
    config: Config, network: Network, problem: Problem, settings: Any, ledger: Ledger | None
) -> DictionaryMethod:
    parts = network.neighbourhood, problem, settings, config.privacy, network.graph.nodes
    return PrivateTree(*parts, ledger.spend) if ledger else SecureTree(*parts)


def describe_privacy(result: Result, method: Method, network: Network, ledger: Ledger | None = None) -> None:
    """Every rank must call this. It adds nothing for a method without masks."""
    world, privacy = network.world, result.config.privacy
    if not isinstance(secure := getattr(method, "secure", None), SecureSum):
        return
    if not any(world.allgather(bool(secure.opened.any()))):
        raise InputError(
            "no secure sum could be opened, so nothing was learned: too many nodes were away"
            + ", or the privacy budget had been spent" * bool(ledger)
        )
    silenced = np.flatnonzero(secure.silenced & network.neighbourhood.present) + network.nodes.start
    result.summary["secure_sums"] = {
        "colluders": privacy.colluders,
        "silenced_nodes": np.concatenate(world.allgather(silenced)).tolist(),
    }
    if ledger:
        result.summary |= {"epsilon": ledger.epsilon, "delta": privacy.delta, "error": math.nan}
