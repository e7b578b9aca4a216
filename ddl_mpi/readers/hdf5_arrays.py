"""The arrays in an HDF5 file, with the conventions of MATLAB 7.3 and pandas."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.arrays import MATLAB_TYPES, Index, StoredArray, loaded_once
from ddl_mpi.readers.tables import UNREAD
from ddl_mpi.storage import shards
from ddl_mpi.storage.datasets import Decoder, find_dataset, read_whole
from ddl_mpi.storage.hdf5 import read_hdf5

_MAX_ENTRIES = 100_000


def hdf5_arrays(path: Path) -> dict[str, StoredArray]:
    arrays, seen = {}, set()
    with read_hdf5(path, "file", 0) as file:
        entries = list(islice(_walk(file, "", ()), _MAX_ENTRIES + 1))
        if len(entries) > _MAX_ENTRIES:
            raise InputError(f"{path} has more than the limit of {_MAX_ENTRIES:,} datasets and groups")
        for name, item in entries:
            if item is None:  # a broken link: it may be the samples, so nothing else is taken unasked
                arrays[name] = _dataset(path, name, (0, 0), np.dtype(float))
            elif isinstance(item, h5py.Dataset):
                arrays[name] = _described(path, name, item)
            elif "MATLAB_sparse" in item.attrs:
                arrays[name] = _matlab_sparse(path, name, item)
            elif _is_frame(item):
                arrays[name] = _pandas_frame(path, name, item)
            if name in arrays and item in seen:
                arrays[name] = replace(arrays[name], is_alias=item is not None)
            seen.add(item)
    return arrays


def _text(item: Any, attribute: str) -> str:
    value = item.attrs.get(attribute, "")
    return value.decode() if isinstance(value, bytes) else str(value)


def _walk(group: h5py.Group, prefix: str, above: tuple) -> Iterator[tuple[str, Any]]:
    """Unlike HDF5's own visit, this follows links."""
    for name in group:
        item = group.get(name)
        if name.startswith("#") or item in above or isinstance(item, h5py.Datatype):
            continue
        yield prefix + name, item
        if isinstance(item, h5py.Group) and "MATLAB_sparse" not in item.attrs and not _is_frame(item):
            yield from _walk(item, f"{prefix}{name}/", (*above, group))


def _is_frame(group: h5py.Group) -> bool:
    return _text(group, "pandas_type").startswith("frame")


def _described(path: Path, name: str, item: h5py.Dataset) -> StoredArray:
    kind, shape = _text(item, "MATLAB_class"), item.shape or ()
    if kind or path.suffix.lower() == ".mat":
        is_numeric = (not kind or kind in MATLAB_TYPES) and "MATLAB_empty" not in item.attrs
        if item.dtype.names == ("real", "imag"):
            return _dataset(path, name, shape[::-1], np.dtype(complex))
        return _dataset(path, name, shape[::-1], item.dtype if is_numeric else np.dtype("V1"), in_matlab=True)
    array = _dataset(path, name, shape, item.dtype)
    if name != "Y" or len(shape) != 2:
        return array
    in_shard = _text(item.parent, "format") == "ddl-mpi shard"
    return replace(array, in_shard=in_shard, features=shards.shard_features(item.parent, path))


def _dataset(path: Path, name: str, shape: tuple, dtype: np.dtype, in_matlab: bool = False) -> StoredArray:
    source = f"{name} in {path}"

    @cache
    def decoder() -> Decoder:
        with read_hdf5(path, "shard", shards.FORMAT_VERSION) as file:
            return Decoder(find_dataset(file, name, str(path)), source)

    def read(index: Index) -> np.ndarray:
        with read_hdf5(path, "file", 0) as file:
            dataset = find_dataset(file, name, str(path))
            if h5py.check_string_dtype(dataset.dtype):
                return np.asarray(dataset.asstr("utf-8")[index]).astype(str)
            if dataset.dtype.names:
                return read_whole(dataset, source)[index]
            if in_matlab:  # which stores the axes in reverse
                return decoder().read(dataset, (..., *index[::-1])).T
            return decoder().read(dataset, index)

    return StoredArray(source, shape, dtype, read, in_matlab)


def _matlab_sparse(path: Path, name: str, group: h5py.Group) -> StoredArray:
    shape = int(group.attrs["MATLAB_sparse"]), group["jc"].size - 1

    def load() -> Any:
        from scipy.sparse import csc_array

        with read_hdf5(path, "file", 0) as file:
            data, rows, starts = (  # a matrix of zeros has only the last
                read_whole(file[name][part], f"{name} in {path}").ravel()
                if part in file[name]
                else np.empty(0)
                for part in ("data", "ir", "jc")
            )
        data = data.view(complex) if data.dtype.names else data  # so that it is refused as such
        return csc_array((data, rows.astype(np.int64), starts.astype(np.int64)), shape)

    return replace(loaded_once(path, name, shape, np.float64, load), in_matlab=True)


def _pandas_frame(path: Path, name: str, group: h5py.Group) -> StoredArray:
    """pandas keeps a block of columns per type. Text is pickled, so it is not read, and nor are dates."""
    source = f"{name} in {path}"

    def titles(dataset: h5py.Dataset) -> list[str]:
        return list(map(str, read_whole(dataset, source).tolist()))

    def load() -> np.ndarray:
        columns: dict[str, np.ndarray] = {}
        with read_hdf5(path, "file", 0) as file:
            frame = file[name]
            if "axis0" not in frame:
                raise InputError(
                    f"pandas pickled or nested the column names of {source}; save it with to_csv, or with "
                    "to_hdf(format='fixed') and plain column names"
                )
            for block in range(frame.attrs["nblocks"]):
                values = frame[f"block{block}_values"]
                if values.dtype.kind in "biuf" and "value_type" not in values.attrs:
                    names = titles(frame[f"block{block}_items"])
                    columns.update(zip(names, read_whole(values, source).T, strict=True))
            order = titles(frame["axis0"])
        unread = np.full(len(next(iter(columns.values()), [])), UNREAD)
        fields = [columns.get(title, unread) for title in order]
        return np.rec.fromarrays(
            fields, [(title, field.dtype) for title, field in zip(order, fields, strict=True)]
        )

    index = group.get("axis1", group.get("table", group.get("axis1_label0")))
    return loaded_once(path, name, index.shape[:1], [("columns", "V1")], load)
