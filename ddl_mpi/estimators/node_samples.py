"""What a user passes to `fit`, as the nodes' shards."""

import os
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.config.parsing import flatten
from ddl_mpi.errors import InputError
from ddl_mpi.estimators.columns import check_unstored_column_order, checked_rows, matched_rows, takes_gaps
from ddl_mpi.features import Features
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.sources import Source, arrays_or_files, get_paths, node_files
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.datasets import require_holdable
from ddl_mpi.storage.shards import Shard, list_shards, open_shard

_DEFAULT_NODES = 4
_FEWEST_SAMPLES_BY_DEFAULT = 500


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_folder(value: Any) -> bool:
    return _is_path(value) and Path(value).is_dir()


def _listed(X: Any) -> list[Any] | None:
    """The shards, unless `X` is one array. A list of rows is one array."""
    if _is_folder(X):
        return [Path(X, name) for name in list_shards(Path(X))]
    if _is_path(X):
        return [X]
    if isinstance(X, list | tuple) and any(map(_is_shard, X[:2])):  # the first may be an empty list
        return list(X)
    return None


def _is_shard(part: Any) -> bool:
    if isinstance(part, list | tuple):
        # np.ndim would raise on a ragged row, on this rank alone.
        return bool(part) and (isinstance(part[0], list | tuple) or np.ndim(part[0]) > 0)
    return _is_path(part) or np.ndim(part) > 1


def _read(path: Any, like: Features | None, allow_missing: bool) -> Any:
    from ddl_mpi.readers.reader import read_samples
    from ddl_mpi.readers.samples import Reading

    return read_samples([Path(path)], Reading(like=like, allow_missing=allow_missing or None))


def _checked(estimator: Any, part: Any, node: int) -> Shard | Path:
    """HDF5 shards stay paths, since they may be too large to hold."""
    gaps = takes_gaps(estimator)
    if _is_path(part):
        if Path(part).suffix.lower() == ".h5":
            return Path(part)
        samples = _read(part, None, gaps)
        return Shard(samples.whole(), samples.source, samples.features, allow_missing=gaps)
    try:
        rows, features = checked_rows(estimator, part) if len(part) else ([], None)
    except (TypeError, ValueError) as error:
        raise InputError(f"the samples of node {node}: {error}") from error
    return Shard(rows, f"node {node}'s array", features, allow_missing=gaps)


def all_rows(estimator: Any, X: Any, features: Features) -> np.ndarray:
    """With a fitted estimator's features: one array, or the samples of several shards one after the other."""
    from ddl_mpi.readers.samples import aligned

    gaps = takes_gaps(estimator)

    def rows(part: Any) -> np.ndarray:
        if not _is_path(part):
            return matched_rows(estimator, part, features) if len(part) else np.empty(0)
        if Path(part).suffix.lower() != ".h5":
            return aligned(_read(part, features, gaps), features, "the model", allow_extra=True).whole()
        shard = open_shard(Path(part), gaps)
        require_holdable(shard.name, shard.count * shard.width)
        shard.match(features, "the model")
        return shard.everything()

    shards = _listed(X)
    if shards is None:
        return matched_rows(estimator, X, features)
    if not (filled := [part for part in map(rows, shards) if len(part)]):
        raise InputError("the shards hold no samples")
    return np.concatenate(filled)


def source_alone(
    estimator: Any, X: Any, nodes: int | None, seed: int, run_directory: RunFolder | None = None
) -> Source:
    """For one process: a node per shard, or one array partitioned as by `ddl-mpi shard --nodes`.

    With `privacy.epsilon`, that includes `--hash`, and nothing depends on the number of rows.
    """
    if _listed(X) is not None:
        return source_of_ranks(estimator, X, nodes, World())
    from ddl_mpi.readers.samples import Samples, spans
    from ddl_mpi.tasks.sharding import partition_samples

    rows, features = checked_rows(estimator, X)
    if (wanted := getattr(estimator, "n_features_in_", features.width)) != features.width:
        name = type(estimator).__name__
        raise InputError(
            f"X has {features.width} features, but {name} is expecting {wanted} features as input"
        )
    if is_private := flatten(estimator.settings or {}).get("privacy.epsilon") is not None:
        if nodes is None:
            nodes = (run_directory and run_directory.read_resumed_node_count()) or _DEFAULT_NODES
        if not isinstance(nodes, Integral) or nodes < 1:
            raise InputError(f"n_nodes must be a positive integer, not {nodes!r}")
    else:
        if nodes is None:
            nodes = max(
                1, min(_DEFAULT_NODES, len(rows) // max(_FEWEST_SAMPLES_BY_DEFAULT, 2 * features.width))
            )
        if not isinstance(nodes, Integral) or not 1 <= nodes <= len(rows):
            raise InputError(f"n_nodes must be from 1 to n_samples = {len(rows)}, not {nodes!r}")
    gaps = takes_gaps(estimator)
    Shard(rows, "X", allow_missing=gaps)  # so that a bad value is named by its place in X
    whole = Samples("X", len(rows), features, rows.dtype, lambda: (rows[span] for span in spans(*rows.shape)))
    owners = partition_samples(whole, int(nodes), seed, by_hash=is_private).sample_nodes
    return Source(
        int(nodes),
        lambda node: Shard(rows[owners == node], f"node {node}'s share", features, allow_missing=gaps),
    )


def source_of_ranks(estimator: Any, X: Any, nodes: int | None, world: World) -> Source:
    """Each rank brings its own samples or shards, or all name one folder. Every rank must call this."""
    if all(world.allgather(_is_folder(X))):
        source = arrays_or_files(node_files(os.fspath(X), (".h5",), None, world), takes_gaps(estimator))
    else:
        own = _listed(X) or [X]
        counts = world.allgather(len(own))
        if len(set(counts)) > 1:
            raise InputError(f"every rank must pass the same number of shards, but they pass {counts}")
        first = world.rank * len(own)
        parts: list[Any] = [None] * sum(counts)
        with world.together():
            check_unstored_column_order([part for part in own if not _is_path(part)])
            for node, part in enumerate(own, first):
                parts[node] = _checked(estimator, part, node)
        paths: list[Path | None] = [None] * len(parts)
        paths[first : first + len(own)] = get_paths(own)
        source = replace(arrays_or_files(parts, takes_gaps(estimator)), paths=paths)
    if any(world.allgather(nodes not in (None, source.nodes))):
        raise InputError(f"there are {source.nodes} shards, one per node; leave n_nodes unset")
    return source
