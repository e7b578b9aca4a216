"""Saving and restoring a method's declared state.

A checkpoint is one file, written by the root, with the nodes and links in their own order. So it is
atomic across ranks, resumes on any number of them, and needs no shared disk.
"""

import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import msgpack

from ddl_mpi.errors import InputError, StorageError
from ddl_mpi.network.hosting import Network, hosted_nodes
from ddl_mpi.network.state import Entry
from ddl_mpi.runtime.input_files import reading_own_output
from ddl_mpi.storage.atomic import PARTIAL
from ddl_mpi.storage.hdf5 import check_seal, read_hdf5, write_hdf5
from ddl_mpi.training.observer import Record
from ddl_mpi.training.session import Session

FORMAT_VERSION = 3

# By name prefix, the format version that added some state. Older checkpoints leave it at its initial value.
_ADDED_STATE = {"method.round_controller.": 3}

_DATA_KEY_PREFIX = "the data of node"
_KEPT = 2
_BYTES_PER_RUN = 2**24
_DEFAULT_SECONDS = 60.0
_MAX_SHARE_OF_TIME = 0.02
# As JSON, the history of every node would take longer to write than all the state.
_ENCODER = msgpack.Encoder(enc_hook=lambda value: value.tolist())


def _span(network: Network, nodes: range, entry: Entry) -> slice:
    rows = network.links_of(nodes) if entry.per_link else nodes
    return slice(rows.start, rows.stop)


def _in_runs(
    network: Network, shares: Iterator[list[np.ndarray]]
) -> Iterator[tuple[range, list[list[np.ndarray]]]]:
    """Small shares of consecutive nodes together, since each write to a file has a fixed cost."""
    parts: list[list[np.ndarray]] = []
    nodes, size = range(0), 0
    for rank, arrays in enumerate(shares):
        own = hosted_nodes(network.graph.nodes, network.world, rank)
        if parts and own.start != nodes.stop:  # a rank between them has died
            yield nodes, parts
            parts, size = [], 0
        nodes = range(nodes.start if parts else own.start, own.stop)
        parts, size = [*parts, arrays], size + sum(array.nbytes for array in arrays)
        if size > _BYTES_PER_RUN or rank == network.world.size - 1:
            yield nodes, parts
            parts, size = [], 0


def build_shard_identity(node: int, sample_count: int, checksum: int | None) -> dict[str, str]:
    """Return a node's entries of an identity. Omit `checksum` if a search could find the samples from it."""
    size = f"{sample_count} samples"
    identity = {f"the size of node {node}": size}
    if checksum is not None:
        identity[f"{_DATA_KEY_PREFIX} {node}"] = f"{size} with checksum {checksum:08x}"
    return identity


class Checkpoints:
    """`identity` is what must not change between a run and its resumption, by name, as plain values."""

    def __init__(
        self, folder: Path, identity: dict[str, Any], resume: bool, seconds: float | None = None
    ) -> None:
        self.folder, self.resumes, self._seconds = folder / "checkpoints", resume, seconds
        self._identity = msgpack.decode(_ENCODER.encode(identity))
        self._saved_iteration = 0
        self._damaged: set[Path] = set()
        self._last_save, self._save_seconds = time.monotonic(), 0.0

    def is_due(self) -> bool:
        gap = max(_DEFAULT_SECONDS, self._save_seconds / _MAX_SHARE_OF_TIME)
        return time.monotonic() - self._last_save >= (gap if self._seconds is None else self._seconds)

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("iteration-*.h5"), reverse=True)

    def save(self, session: Session, history: list[Record], only_for: int | None = None) -> None:
        """`only_for` is the run's length, if a longer run would not have passed through this state."""
        if self._saved_iteration == len(history):
            return
        start, world = time.monotonic(), session.network.world
        arrays = [entry.array for entry in session.state()]
        # One rank's state at a time, so that the root never holds the whole network's.
        shares = (world.pass_on(arrays, rank, 0) for rank in range(world.size))
        failure = None
        try:
            if world.is_root:
                self._write(session, history, only_for, shares)
        except StorageError as error:
            failure = error
        for _ in shares:
            pass
        with world.together():
            if failure:
                raise failure
        self._saved_iteration, self._last_save = len(history), time.monotonic()
        self._save_seconds = self._last_save - start

    def _write(
        self,
        session: Session,
        history: list[Record],
        only_for: int | None,
        shares: Iterator[list[np.ndarray]],
    ) -> None:
        network, entries = session.network, list(session.state())
        path = self.folder / f"iteration-{len(history):07d}.h5"
        with write_hdf5(path, "checkpoint", FORMAT_VERSION, sealed=True) as file:
            for entry in entries:
                rows = _span(network, range(network.graph.nodes), entry).stop
                file.create_dataset(
                    entry.name, (rows, *entry.array.shape[1:]), entry.array.dtype, fillvalue=0
                )
            for nodes, parts in _in_runs(network, shares):
                for entry, *arrays in zip(entries, *parts, strict=True):
                    if (array := np.concatenate(arrays) if len(arrays) > 1 else arrays[0]).size:
                        file[entry.name][_span(network, nodes, entry)] = array
            about = {
                "identity": self._identity,
                "layout": _layout(session),
                "history": history,
                "only_for": only_for,
                "lost": network.lost | session.stateless,
            }
            file["run"] = np.frombuffer(_ENCODER.encode(about), np.uint8)
        self._damaged.discard(path)
        sound = [other for other in self.files() if other <= path and other not in self._damaged]
        for old in [*sound[_KEPT:], *self.folder.glob(f"{PARTIAL}*")]:
            old.unlink(missing_ok=True)

    def restore(self, session: Session, iterations: int | None) -> list[Record]:
        """Load the newest sound checkpoint into `session`, and return its history; empty if there is none."""
        network, world = session.network, session.network.world
        found = world.on_root(lambda: self._newest(session, iterations)) if self.resumes else None
        if found is None:
            return []
        path, about = found
        # Version 1 named a method's state otherwise. Its atoms, and what else still fits, are taken over.
        is_old = about["version"] == 1
        entries = {_old_name(entry.name) if is_old else entry.name: entry for entry in session.state()}
        entries = {
            name: entry for name, entry in entries.items() if about["layout"].get(name) == _kind(entry)
        }
        # Nodes whose rank had died have no state. They and their links begin afresh, as if they joined late.
        session.stateless[:] = lost = np.array(about["lost"])
        is_kept = {False: ~lost, True: ~(lost[network.graph.source] | lost[network.graph.target])}
        for rank in range(world.size):
            arrays: list[np.ndarray] = []
            if world.is_root:
                nodes = hosted_nodes(network.graph.nodes, world, rank)
                with reading_own_output(), read_hdf5(path, "checkpoint", FORMAT_VERSION) as file:
                    arrays = [file[name][_span(network, nodes, entry)] for name, entry in entries.items()]
            arrays = world.pass_on(arrays, 0, rank)
            for entry, array in zip(entries.values(), arrays, strict=True) if world.rank == rank else ():
                is_account = entry.name.startswith("network.bytes")
                rows = is_kept[entry.per_link][_span(network, network.nodes, entry)] | is_account
                entry.array[rows] = array[rows]
        if is_old:
            session.method.go_on_from_atoms()
            for record in about["history"]:
                record["error"] = math.sqrt(record.pop("mse", math.nan))
                record.pop("probe", None)
        history = about["history"]
        network.rounds, self._saved_iteration = history[-1]["rounds"], len(history)
        return history

    def _newest(self, session: Session, iterations: int | None) -> tuple[Path, dict[str, Any]] | None:
        files = self.files()
        for path in files:
            try:
                about = read_checkpoint_metadata(path)
            except InputError as error:
                _say(f"{error}; skipping it")
                self._damaged.add(path)
                continue
            self._refuse_changes(about["identity"], path)
            if about["version"] > 1 and about["layout"] != _layout(session, about["version"]):
                raise InputError(
                    f"cannot resume from {path}: the method's code has changed, and keeps other state now"
                )
            if (about.get("only_for") or math.inf) < (iterations or math.inf):
                continue
            _say(f"resuming after iteration {len(about['history'])}, from {path}")
            return path, about
        if files and self._damaged.issuperset(files):
            raise InputError(f"no checkpoint in {self.folder} can be used; pass --overwrite to start over")
        _say(f"no checkpoint in {self.folder} yet{' for so long a run' * bool(files)}; starting over")
        return None

    def _refuse_changes(self, saved: dict[str, Any], path: Path) -> None:
        changes = [
            f"{name} changed"  # every rank gets this message, and a shard's checksum is for the root alone
            if name.startswith(_DATA_KEY_PREFIX)
            else f"{name} was {saved[name]!r} and is now {self._identity[name]!r}"
            for name in saved
            if name in self._identity and saved[name] != self._identity[name]
        ]
        if changes:
            more = f"; and {len(changes) - 3} more" if len(changes) > 3 else ""
            raise InputError(f"cannot resume from {path}: {'; '.join(changes[:3])}{more}")


def _kind(entry: Entry) -> str:
    return f"{entry.array.dtype} {entry.array.shape[1:]}"


def _layout(session: Session, version: int = FORMAT_VERSION) -> dict[str, str]:
    """The type and shape of each array that a checkpoint of format `version` holds."""
    added_later = tuple(prefix for prefix, first_version in _ADDED_STATE.items() if first_version > version)
    return {entry.name: _kind(entry) for entry in session.state() if not entry.name.startswith(added_later)}


def _old_name(name: str) -> str:
    """Of an array that version 1 held too: the accounts, and the method's own attributes."""
    owner, _, rest = name.partition(".")
    return name if owner == "network" else rest if "." not in rest else ""


def read_checkpoint_metadata(path: Path) -> dict[str, Any]:
    """Return all but the arrays, after verifying the file's checksum."""
    with reading_own_output():
        check_seal(path, "checkpoint")
        with read_hdf5(path, "checkpoint", FORMAT_VERSION) as file:
            return msgpack.decode(file["run"][()].tobytes()) | {"version": int(file.attrs["format_version"])}


def _say(message: str) -> None:
    print(f"ddl-mpi: {message}", file=sys.stderr, flush=True)


class Rewind:
    """The last two iterations in memory: when a rank dies, the others are at most one iteration apart."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[list[np.ndarray], list[Record]]] = {}

    def keep(self, session: Session, history: list[Record]) -> None:
        if session.network.world.survives_deaths:
            self._kept[len(history)] = [entry.array.copy() for entry in session.state()], list(history)
            self._kept.pop(len(history) - 2, None)

    def restore(self, session: Session) -> list[Record]:
        """Go back to the last iteration that every survivor finished, and return its history."""
        world = session.network.world
        common = set.intersection(*world.allgather(set(self._kept))) if world.survives_deaths else set()
        self._kept = {max(common): self._kept[max(common)]} if common else {}
        for arrays, history in self._kept.values():
            for entry, array in zip(session.state(), arrays, strict=True):
                entry.array[:] = array
            session.network.rounds = history[-1]["rounds"]
            return list(history)
        return []
