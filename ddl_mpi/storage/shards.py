"""One node's samples: an HDF5 file with a dataset `Y`, or an array."""

import math
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ddl_mpi.errors import InputError, called
from ddl_mpi.features import Features, column_order, unmasked
from ddl_mpi.runtime import input_files
from ddl_mpi.storage.datasets import Decoder, find_dataset
from ddl_mpi.storage.hdf5 import read_hdf5, stored_features, write_hdf5
from ddl_mpi.storage.shard_index import GROUP_SEPARATOR, listed_shards, read_index, require_listed

FORMAT_VERSION = 1
MAX_FEATURES = 2**16
MAX_ROWS = 2**32
_COUNT_DEPENDENT_ATTRIBUTE = "count_dependent"

# A larger shard is drawn from through a window of this many values, and a larger file is not held.
WINDOW_VALUES = 2**24
_WINDOW_BLOCKS = 256
_CHUNK_VALUES = 2**22


def write_shard(
    path: Path,
    blocks: Iterable[np.ndarray],
    width: int,
    dtype: Any,
    labels: np.ndarray | None = None,
    features: Features | None = None,
    raw_bytes: int | None = None,
    is_count_dependent: bool = False,
) -> int:
    """Write blocks of rows, and perhaps a label for each row. Returns the number of rows."""
    with write_hdf5(path, "shard", FORMAT_VERSION) as file:
        file.attrs.update((features or Features(width)).attributes())
        file.attrs[_COUNT_DEPENDENT_ATTRIBUTE] = is_count_dependent
        if raw_bytes is not None:
            file.attrs["raw_bytes"] = raw_bytes
        chunk = (max(1, 2**13 // width), width)
        rows = file.create_dataset("Y", (0, width), dtype, maxshape=(None, width), chunks=chunk)
        for block in blocks:
            start = len(rows)
            rows.resize(start + len(block), axis=0)
            rows[start:] = block
        if labels is not None:
            is_text = labels.dtype.kind in "UO"
            file["labels"] = np.char.encode(labels.astype(str), "utf-8") if is_text else labels
        return len(rows)


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorted so that node-2 comes before node-10."""

    def key(name: str) -> tuple[list[Any], str]:
        parts = re.split(r"(\d+)", name.lower())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], name

    return sorted(names, key=key)


def list_files(folder: Path, suffixes: Iterable[str] = (".h5",)) -> list[str]:
    """The names of a folder's visible files with these endings, in natural order."""
    endings = tuple(suffixes)
    input_files.note_directory(folder, endings)
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise InputError(f"cannot list the folder {folder}: {error.strerror}") from error
    return natural_order(name for name in names if name.lower().endswith(endings) and name[0] != ".")


def list_shards(folder: Path, suffixes: Iterable[str] = (".h5",)) -> list[str]:
    """As `list_files`, of a folder that must have all that its index lists."""
    names = list_files(folder, suffixes)
    require_listed(folder, listed_shards(folder), names)
    return names


def shard_features(file: h5py.File, path: Path) -> Features:
    """Of the dataset `Y`. The first shards that we wrote left their column names to the index."""
    count, width = file["Y"].shape
    if features := stored_features(file.attrs, width, f"shard {path}"):
        return features
    index = read_index(path.parent) if str(file.attrs.get("format")) == "ddl-mpi shard" else None
    if index and path.name in index.shards and index.shards[path.name].samples == count:
        return Features(width, index.features if len(index.features or ()) == width else None)
    return Features(width)


def is_count_dependent_shard(path: Path) -> bool:
    """Whether removing a sample before sharding could have moved other samples into or out of this shard."""
    with read_hdf5(path, "shard", FORMAT_VERSION) as file:
        if str(file.attrs.get("format")) != "ddl-mpi shard":
            return False
        if _COUNT_DEPENDENT_ATTRIBUTE in file.attrs:
            return bool(file.attrs[_COUNT_DEPENDENT_ATTRIBUTE])
    index = read_index(path.parent)
    if not index or path.name not in index.shards or len(index.shards) == 1:
        return False
    return _are_count_dependent_sources(tuple(entry.source for entry in index.shards.values()))


@lru_cache(1)  # each of thousands of shards asks
def _are_count_dependent_sources(sources: tuple[str, ...]) -> bool:
    """Up to version 0.2.0, only the sources show `--nodes`: all are the same, or they list groups."""
    if len(set(sources)) == 1:
        return True
    groups = [source.split(GROUP_SEPARATOR) for source in sources]
    group_count = sum(map(len, groups))
    # Sources such as "Lyon, France" and "Paris, France" repeat a part, or are not sorted.
    is_group_list = len(set().union(*groups)) == group_count and groups == list(map(natural_order, groups))
    return is_group_list and group_count > len(sources)


def spread_order(count: int, start: int, size: int) -> np.ndarray:
    """Entries `start` onwards of an endless order of range(count) whose every stretch is evenly spread.

    A stride near the golden section visits each index once per lap, and needs no stored permutation.
    """
    stride = round(count * 0.6180339887498949)
    while math.gcd(stride, count) != 1:
        stride += 1
    return (start * stride % count + np.arange(size, dtype=np.int64) * stride) % count


class Shard:
    """Checked samples, one per row. `peak` is their largest magnitude.

    `raw_bytes` is the size of the pixels or readings from which the samples were cut, if they were.
    With `allow_missing`, NaN marks a gap, and `gaps` counts them in each column.
    """

    def __init__(
        self,
        rows: Any,
        name: str,
        features: Features | None = None,
        raw_bytes: int | None = None,
        allow_missing: bool = False,
    ) -> None:
        self.name, self._raw_bytes, self._allow_missing = name, raw_bytes, allow_missing
        self._rows = _as_rows(rows, name)
        self.count, self.width = self._rows.shape
        self.features = features or Features(self.width)
        self._checksum: int | None = None  # only a run with a folder asks for it
        self.peak, _, self.gaps = self._scan(self.chunks(), with_checksum=False)

    @property
    def bytes_to_pool(self) -> int:
        """What a centre would need: the samples in single precision, or what they were cut from."""
        return min(4 * self.count * self.width, self._raw_bytes or 2**63)

    def match(self, features: Features, other: str) -> None:
        """From now on, give the samples with their columns in the order of `other`."""
        order = column_order(self.features, features, self.name, other) if self.count else None
        self.features = features
        if order is not None:
            self._checksum = zlib.crc32(order.astype("<i8").data, self.checksum())
            self.gaps = tuple(self.gaps[column] for column in order)
            self._reorder(order)

    def _reorder(self, order: np.ndarray) -> None:
        self._rows = self._rows.take(order, axis=1)

    def _read(self, starts: Iterable[int], length: int) -> Iterator[np.ndarray]:
        return (self._rows[start : start + length] for start in starts)

    def _chunk_starts(self) -> tuple[range, int]:
        length = max(1, _CHUNK_VALUES // max(1, self.width))
        return range(0, self.count, length), length

    def chunks(self) -> Iterator[np.ndarray]:
        """Every sample in order, a few megabytes at a time."""
        return self._read(*self._chunk_starts())

    def _scan(
        self, chunks: Iterable[np.ndarray], with_checksum: bool = True
    ) -> tuple[float, int, tuple[int, ...]]:
        """The peak, the checksum and the gaps, in the one pass that checks every value."""
        peak, checksum, start, gaps = 0.0, 0, 0, np.zeros(self.width, np.int64)
        for chunk in chunks:
            checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum) if with_checksum else 0
            if self._allow_missing:
                gaps += (is_gap := np.isnan(chunk)).sum(axis=0)
                chunk = np.where(is_gap, 0, chunk)
            largest = max(float(chunk.max()), -float(chunk.min()))
            if not math.isfinite(largest):
                row, column = np.argwhere(~np.isfinite(chunk))[0]
                place = f"at row {start + row}, column {column} (from 0)"
                if np.isnan(chunk[row, column]):
                    raise InputError(
                        f"{self.name} holds NaN {place}: a value is missing, or marked as missing. "
                        f"To learn a dictionary from the known values, set {called('data.allow_missing')}"
                    )
                raise InputError(f"{self.name} holds infinity {place}")
            peak, start = max(peak, largest), start + len(chunk)
        return peak, checksum, tuple(gaps.tolist())

    def checksum(self) -> int:
        """Depends on the values and their type, and not on how a file stores them."""
        if self._checksum is None:
            self._checksum = self._scan(self.chunks())[1]
        return self._checksum

    def everything(self) -> np.ndarray:
        return self._rows

    def hold_within(self, budget: int) -> int:
        """Keep a file's samples in memory only if they take at most `budget` bytes. Returns what is kept."""
        return 0

    def draw(self, start: int, size: int) -> np.ndarray:
        """At most `size` different samples: entries `start` onwards of an endless, evenly spread order.

        The order of a large shard stays within one window of blocks until it has used that up. It is the
        same for a file and for an array.
        """
        if self.count * self.width <= WINDOW_VALUES:
            rows = self.everything()
            return rows if size >= self.count else rows.take(spread_order(self.count, start, size), axis=0)
        length = WINDOW_VALUES // _WINDOW_BLOCKS // self.width
        window = _WINDOW_BLOCKS * length
        blocks = spread_order(-(-self.count // length), start // window * _WINDOW_BLOCKS, _WINDOW_BLOCKS)
        starts = np.minimum(blocks * length, self.count - length)
        return self._pick(starts, length, spread_order(window, start, min(size, window)))

    def _pick(self, starts: np.ndarray, length: int, places: np.ndarray) -> np.ndarray:
        return self._rows.take(starts[places // length] + places % length, axis=0)


class _FileShard(Shard):
    """Holds a small file whole, and of a large one only the current window."""

    def __init__(self, path: Path, file: h5py.File, rows: h5py.Dataset, allow_missing: bool) -> None:
        self.name, self._path, self._allow_missing = f"shard {path}", path.absolute(), allow_missing
        self.count, self.width = rows.shape
        self.features = self._stored_features = shard_features(file, path)
        raw_bytes = file.attrs.get("raw_bytes")
        self._raw_bytes = int(raw_bytes) if isinstance(raw_bytes, np.integer) and raw_bytes > 0 else None
        self._decoder = Decoder(rows, f"Y in {self.name}")
        self._stamps = self._stamp()
        self._order: np.ndarray | None = None
        self._content: tuple[float, int, tuple[int, ...]] | None = None
        self._whole = self._decoder.read(rows, ()) if rows.size <= WINDOW_VALUES else None
        self._bytes = min(rows.size, WINDOW_VALUES) * self._decoder.dtype.itemsize
        self._may_hold = True
        self._starts = self._window = np.empty(0)
        self._content = self.peak, self._checksum, self.gaps = self._scan(self.chunks())

    def _stamp(self) -> list[tuple[int, ...]]:
        found = [path.stat() for path in (self._path, *self._decoder.files) if path.exists()]
        return [(file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in found]

    def _reorder(self, order: np.ndarray) -> None:
        self._order = order if self._order is None else self._order[order]
        self._starts = np.empty(0)
        if self._whole is not None:
            self._whole = self._whole.take(order, axis=1)

    def hold_within(self, budget: int) -> int:
        if self._bytes > budget:
            self._may_hold, self._whole = False, None
        return self._bytes * self._may_hold

    def _read(self, starts: Iterable[int], length: int) -> Iterator[np.ndarray]:
        if self._whole is not None:
            yield from (self._whole[start : start + length] for start in starts)
            return
        with read_hdf5(self._path, "shard", FORMAT_VERSION) as file:
            rows = find_dataset(file, "Y", self.name)
            self._require_unchanged(file, rows)
            for start in starts:
                block = self._decoder.read(rows, slice(start, start + length))
                self._require_unchanged(file, rows)
                yield block if self._order is None else block.take(self._order, axis=1)

    def _require_unchanged(self, file: h5py.File, rows: h5py.Dataset) -> None:
        """A file that was only touched, or replaced by a copy, is still good."""
        if (stamps := self._stamp()) == self._stamps:
            return
        changed = InputError(f"{self.name} changed during the run")
        if (
            rows.shape != (self.count, self.width)
            or shard_features(file, self._path) != self._stored_features
        ):
            raise changed
        self._decoder = Decoder(rows, f"Y in {self.name}")
        starts, length = self._chunk_starts()
        if self._scan(self._decoder.read(rows, slice(at, at + length)) for at in starts) != self._content:
            raise changed
        self._stamps = stamps

    def everything(self) -> np.ndarray:
        return self._whole if self._whole is not None else next(self._read([0], self.count))

    def _pick(self, starts: np.ndarray, length: int, places: np.ndarray) -> np.ndarray:
        window = self._window
        if not np.array_equal(starts, self._starts):
            window = np.concatenate(list(self._read(starts, length)))
            if self._may_hold:
                self._starts, self._window = starts, window
        return window.take(places, axis=0)


def _as_rows(rows: Any, name: str) -> np.ndarray:
    array = np.asarray(unmasked(rows, name))
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {array.dtype}, not real numbers")
    if not array.size:
        return np.empty((0, 0), np.float32)
    return _as_matrix(array, name)


def _as_matrix(rows: Any, name: str) -> Any:
    if rows.ndim != 2:
        raise InputError(f"{name} must have one sample per row, but its shape is {rows.shape}")
    if rows.shape[0] > MAX_ROWS or rows.shape[1] > MAX_FEATURES:
        raise InputError(
            f"{name} has {rows.shape[0]:,} samples of {rows.shape[1]:,} features; the limit is {MAX_ROWS:,} "
            f"of {MAX_FEATURES:,}. Samples are rows"
        )
    return rows


def open_shard(path: Path, allow_missing: bool = False) -> Shard:
    input_files.note([path])
    with read_hdf5(path, "shard", FORMAT_VERSION) as file:
        rows = find_dataset(file, "Y", f"shard {path}")
        if not rows.size:
            width = rows.shape[-1] if rows.shape else 0
            return Shard([], f"shard {path}", stored_features(file.attrs, width, f"shard {path}"))
        return _FileShard(path, file, _as_matrix(rows, f"shard {path}"), allow_missing)
