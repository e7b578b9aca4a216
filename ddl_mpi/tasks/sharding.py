"""Dealing samples to nodes, and writing a folder of shards whole or not at all."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ddl_mpi.errors import InputError, StorageError
from ddl_mpi.names import normalize_node_name
from ddl_mpi.readers.samples import Samples, spans
from ddl_mpi.runtime.input_files import SHARD_NAME_PATTERN, reading_own_output, refuse_changing
from ddl_mpi.storage.atomic import all_or_none, locked_folder
from ddl_mpi.storage.shard_index import GROUP_SEPARATOR, INDEX_NAME, Entry, write_index
from ddl_mpi.storage.shards import list_files, natural_order, write_shard

MAX_NODES = 10_000


class Partition(NamedTuple):
    sample_nodes: np.ndarray
    node_sources: list[str]
    is_count_dependent: bool
    """Whether removing one sample can move other samples to another node."""


def partition_samples(
    samples: Samples, node_count: int | None, seed: int, *, in_order: bool = False, by_hash: bool = False
) -> Partition:
    """Assign each sample to a node. The samples of a group stay together.

    By default, nodes get equal numbers of samples or groups. With `by_hash`, a sample's node depends only on
    `seed` and on its own values or group, as differential privacy requires. A node may then get none.
    """
    if samples.groups is None:
        item_count, unit = samples.count, "samples"
    else:
        distinct, group_indices = np.unique(samples.groups, return_inverse=True)
        names = natural_order(map(str, distinct))
        item_count, unit = len(names), "groups"
    node_count = node_count or item_count
    if node_count > MAX_NODES:
        raise InputError(f"that would make {node_count:,} shards; the limit is {MAX_NODES:,}")
    if by_hash:
        keys = _serialize_rows(samples) if samples.groups is None else map(_serialize_name, names)
        item_nodes = np.fromiter(_hash_to_nodes(keys, node_count, seed), np.int16, item_count)
    else:
        if node_count > item_count:
            raise InputError(f"--nodes {node_count} is more than the {item_count} {unit} of {samples.source}")
        sizes = np.diff(np.arange(node_count + 1) * item_count // node_count)
        item_nodes = np.repeat(np.arange(node_count, dtype=np.int16), sizes)
        if not in_order and node_count < item_count:
            np.random.default_rng(seed).shuffle(item_nodes)
    is_count_dependent = not by_hash and node_count > 1
    if samples.groups is None:
        return Partition(item_nodes, [samples.source] * node_count, is_count_dependent)
    group_nodes = dict(zip(names, item_nodes.tolist(), strict=True))
    members: list[list[str]] = [[] for _ in range(node_count)]
    for name in names:
        members[group_nodes[name]].append(name)
    return Partition(
        np.array([group_nodes[str(name)] for name in distinct], np.int16)[group_indices],
        list(map(GROUP_SEPARATOR.join, members)),
        is_count_dependent and node_count < item_count,
    )


def _serialize_rows(samples: Samples) -> Iterator[bytes]:
    """As float64, since a table's type can depend on its other rows. Adding 0 turns -0.0 into 0.0."""
    for block in samples.blocks():
        yield from (row.tobytes() for row in (block + 0.0).astype("<f8"))


def _serialize_name(name: str) -> bytes:
    """Normalized, since a group's spelling is that of its first row."""
    return normalize_node_name(name).encode(errors="replace")


def _hash_to_nodes(keys: Iterable[bytes], node_count: int, seed: int) -> Iterator[int]:
    prefix = f"{seed}:".encode()
    return (
        int.from_bytes(hashlib.blake2b(prefix + key, digest_size=8).digest()) % node_count for key in keys
    )


def split(samples: Samples, owners: np.ndarray, names: Sequence[str], scratch: IO[bytes]) -> list[Samples]:
    """One pass over the samples sorts them by node into `scratch`, from which the parts then read."""
    counts = np.bincount(owners, minlength=len(names))
    starts = np.cumsum(counts) - counts
    row_bytes = samples.width * samples.dtype.itemsize
    filled, done = starts.copy(), 0
    for block in samples.blocks():
        mine = owners[done : done + len(block)]
        done += len(block)
        ordered = np.ascontiguousarray(block[np.argsort(mine, kind="stable")], samples.dtype)
        sizes = np.bincount(mine, minlength=len(names))
        for node, end in zip(np.flatnonzero(sizes), np.cumsum(sizes[sizes > 0]), strict=True):
            scratch.seek(filled[node] * row_bytes)
            scratch.write(ordered[end - sizes[node] : end].data)
        filled += sizes

    def blocks(node: int) -> Iterator[np.ndarray]:
        for span in spans(counts[node], samples.width):
            scratch.seek((starts[node] + span.start) * row_bytes)
            content = scratch.read((span.stop - span.start) * row_bytes)
            yield np.frombuffer(content, samples.dtype).reshape(-1, samples.width)

    labels: Sequence[np.ndarray | None] = [None] * len(names)
    if samples.labels is not None:
        labels = np.split(samples.labels[np.argsort(owners, kind="stable")], starts[1:])
    return [
        replace(
            samples, source=name, count=int(counts[node]), blocks=partial(blocks, node), labels=labels[node]
        )
        for node, name in enumerate(names)
    ]


def earlier_shards(folder: Path, inputs: Sequence[Path], overwrite: bool) -> list[Path]:
    """The shards that new ones will replace. Any other `*.h5` there would become a node too."""
    with reading_own_output():
        found = [folder / name for name in list_files(folder)] if folder.exists() else []
    sources = {path.resolve() for path in inputs}
    for path in found:
        if path.resolve() in sources:
            raise InputError(f"the input {path} is in the output folder; choose another folder")
        if not SHARD_NAME_PATTERN.fullmatch(path.name):
            raise InputError(f"{folder} holds {path.name}, which would be taken for a shard; choose another")
    refuse_changing([folder / "node-0.h5"])
    if found and not overwrite:
        raise InputError(f"{folder} holds shards already; choose another folder, or pass --overwrite")
    return found


def write_shards(
    folder: Path,
    make_parts: Callable[[IO[bytes]], Sequence[Samples]],
    earlier: Sequence[Path],
    report: Callable[[int, int], None],
    is_count_dependent: bool,
) -> Sequence[Samples]:
    """Earlier shards go only once every new one is written. `make_parts` is given a scratch file."""
    try:
        with (
            locked_folder(folder),
            tempfile.TemporaryFile(dir=folder) as scratch,
            all_or_none(earlier, folder / INDEX_NAME),
        ):
            parts = make_parts(scratch)
            index = {}
            for node, part in enumerate(parts):
                name = f"node-{node}.h5"
                raw_bytes = round(part.count * part.raw_bytes_each) or None
                write_shard(
                    folder / name,
                    part.blocks(),
                    part.width,
                    part.dtype,
                    part.labels,
                    part.features,
                    raw_bytes,
                    is_count_dependent,
                )
                index[name] = Entry(part.source, part.count)
                report(node + 1, len(parts))
            write_index(folder, None if parts[0].features.cut else parts[0].features.names, index)
            return parts
    except OSError as error:
        raise StorageError(f"cannot write {folder}: {error.strerror}") from error
