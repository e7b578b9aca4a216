"""A file of all that a process's nodes sent, so that users can audit it. docs/files.md gives the format."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgspec
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import LOWEST_EXPONENT, Quantiser, Section, add_change
from ddl_mpi.network.mail import Mail
from ddl_mpi.network.state import Stateful
from ddl_mpi.storage.hdf5 import read_hdf5

KIND, FORMAT_VERSION = "messages", 1

_ENTRY = np.dtype([(name, "<i8") for name in ("iteration", "round", "stream", "source", "target", "size")])
_NOBODY = -1  # the source of an entry that marks a stream's restart
_BUFFER_BYTES = 2**22


class _Layout(msgspec.Struct):
    sections: list[Section]
    dtype: str
    stream: int | None = None
    """Of a channel. Other layouts are those of blocks with which a message may end."""

    @property
    def is_coded(self) -> bool:
        return any(section.bits for section in self.sections)

    def end(self, data: np.ndarray, start: int) -> int:
        """Of a block that began at `start`."""
        for rows, columns, bits in self.sections:
            if not bits:
                start += rows * columns * np.dtype(self.dtype).itemsize
            elif start >= len(data) or not bits <= data[start] <= 24:
                return -1
            else:
                sent = int(np.count_nonzero(data[start + 3 : start + 3 + rows]))
                top = int.from_bytes(data[start + 1 : start + 3].tobytes(), "little", signed=True)
                if sent and abs(top) >= -LOWEST_EXPONENT:
                    return -1
                start += 3 + rows + int(data[start]) * -(-sent * columns // 8)
        return start

    def decoded(self, data: np.ndarray, base: np.ndarray | None = None) -> np.ndarray:
        length = sum(rows * columns for rows, columns, _ in self.sections)
        values = np.zeros(length, self.dtype) if base is None else base.copy()
        add_change(data, np.array(self.sections, np.int64), values)
        return values


def _layouts(part: Stateful, seen: set[int]) -> Iterator[_Layout]:
    def of(codec: Quantiser, stream: int | None = None) -> _Layout:
        return _Layout([Section(*section) for section in codec.sections.tolist()], codec.dtype.str, stream)

    seen.add(id(part))
    for member in vars(part).values():
        if isinstance(member, Channel):
            yield of(member.layout, member.stream)
        elif isinstance(member, Quantiser):
            yield of(member)
        elif isinstance(member, Stateful) and id(member) not in seen:
            yield from _layouts(member, seen)


class Recorder:
    def __init__(self, file: h5py.File, method: Stateful) -> None:
        file.attrs["layouts"] = msgspec.json.encode(list(_layouts(method, set()))).decode()
        self._datasets = [
            file.create_dataset(name, (0,), dtype, maxshape=(None,), chunks=(chunk,), fletcher32=True)
            for name, dtype, chunk in (("entries", _ENTRY, 2**10), ("bytes", np.uint8, 2**16))
        ]
        self._buffers = bytearray(), bytearray()

    def add(self, when: tuple[int, int], stream: int, mail: Mail, sources: Any, targets: Any) -> None:
        """`when` is the iteration and the round. The addresses are by link."""
        for link, payload in mail.payloads():
            self._append((*when, stream, sources[link], targets[link], len(payload)), payload)

    def restart(self, when: tuple[int, int], stream: int) -> None:
        self._append((*when, stream, _NOBODY, _NOBODY, 0), b"")

    def _append(self, entry: tuple[int, ...], payload: bytes) -> None:
        self._buffers[0].extend(np.array(entry, _ENTRY).tobytes())
        self._buffers[1].extend(payload)
        if sum(map(len, self._buffers)) > _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        for dataset, buffer in zip(self._datasets, self._buffers, strict=True):
            start, values = len(dataset), np.frombuffer(bytes(buffer), dataset.dtype)
            dataset.resize((start + len(values),))
            dataset[start:] = values
            buffer.clear()


class Message(NamedTuple):
    iteration: int
    round: int
    stream: int
    source: int
    target: int
    payload: bytes
    values: np.ndarray
    """The numbers in it, as the receiver decodes them. Empty if it has no block of numbers."""

    def rows(self, features: int) -> np.ndarray:
        """A learner's atoms, or their sums or steps. Rows past the atoms and candidates hold other sums."""
        return self.values[: len(self.values) // features * features].reshape(-1, features)


def read_messages(path: str | Path) -> Iterator[Message]:
    """The messages of one recording, in the order in which they were sent."""
    with read_hdf5(Path(path), KIND, FORMAT_VERSION) as file:
        if str(file.attrs.get("format")) != f"ddl-mpi {KIND}":
            raise InputError(f"{path} is not a recording; make one with the key `record`")
        layouts = msgspec.json.decode(file.attrs["layouts"], type=list[_Layout])
        channels = {layout.stream: layout for layout in layouts}
        blocks = [layout for layout in layouts if layout.stream is None]
        bases: dict[int, dict[tuple[int, int, int], np.ndarray]] = {}
        stored, end = file["bytes"], 0
        for iteration, round_, stream, source, target, size in file["entries"][()].tolist():
            data, end = stored[end : end + size], end + size
            if source == _NOBODY:
                bases.pop(stream, None)
                continue
            layout, earlier = channels.get(stream), bases.setdefault(stream, {})
            if layout and layout.end(data, int(layout.is_coded)) != size:
                raise InputError(f"{path} is damaged: a message does not fit its stream")
            if layout and layout.is_coded:  # a change from the earlier message that its first byte names
                values = layout.decoded(data[1:], earlier.get((source, target, data[0])))
                earlier[source, target, data[0] ^ 1] = values
            else:
                values = layout.decoded(data) if layout else _last_block(data, blocks)
            yield Message(iteration, round_, stream, source, target, data.tobytes(), values)


def _last_block(data: np.ndarray, layouts: list[_Layout]) -> np.ndarray:
    """Heads differ between methods, but a coded block tells its own length."""
    for start in np.flatnonzero(data <= 24).tolist():
        for layout in layouts:
            if layout.is_coded and layout.end(data, start) == len(data):
                return layout.decoded(data[start:])
    return np.empty(0, np.float32)
