"""The arrays in NumPy, MATLAB and HDF5 files: listed first, and then read whole or in slices."""

import math
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.features import Features
from ddl_mpi.storage.datasets import require_holdable

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf", ".nc")
ARRAY_SUFFIXES = (*HDF5_SUFFIXES, ".npy", ".npz", ".mat")

MATLAB_TYPES = {"double": "float64", "single": "float32", "logical": "bool", "sparse": "float64"}
MATLAB_TYPES |= {f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

Index = tuple[slice, ...]


@dataclass(frozen=True)
class StoredArray:
    """An array with the shape that its own program shows. One with named fields is a table."""

    source: str
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    in_matlab: bool = False
    in_shard: bool = False
    features: Features | None = None
    is_alias: bool = False
    """Whether it is a second name of another array of the file."""

    @property
    def is_numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def is_table(self) -> bool:
        return len(self.shape) == 1 and bool(self.dtype.names)

    @property
    def is_vector(self) -> bool:
        return sum(length != 1 for length in self.shape) <= 1 and not self.is_table

    def whole(self) -> np.ndarray:
        require_holdable(self.source, math.prod(self.shape) * len(self.dtype.names or [0]))
        return self.read(())


@contextmanager
def named_failures(path: Path) -> Iterator[None]:
    try:
        yield
    except ReportedError, MemoryError:
        raise
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # each library has its own exceptions
        raise InputError(f"{path} is cut short, damaged or not a {path.suffix} file ({error})") from error


def describe(arrays: dict[str, StoredArray]) -> str:
    entries = [
        f"{name} ({' x '.join(map(str, array.shape)) or 'one value'}"
        + (")" if array.is_numeric else ", a table)" if array.is_table else ", not numbers)")
        for name, array in list(arrays.items())[:20]
    ]
    return ", ".join(entries + ["..."] * (len(arrays) > 20)) or "no arrays"


def loaded_once(path: Path, name: str, shape: tuple, dtype: Any, load: Callable[[], Any]) -> StoredArray:
    """An array, dense or sparse, of a format that cannot be read in parts."""
    source = f"{name} in {path}"

    @cache
    def held() -> Any:
        require_holdable(source, math.prod(shape))
        with named_failures(path):
            array = load()
            if hasattr(array, "check_format"):  # SciPy trusts the indices, and would write out of bounds
                array.check_format()
        if array.dtype.kind == "c":
            raise InputError(f"{source} holds complex numbers")
        return array.tocsr() if hasattr(array, "tocsr") else array

    def read(index: Index) -> np.ndarray:
        part = held()[index] if index else held()
        return part.toarray() if hasattr(part, "toarray") else part

    return StoredArray(source, shape, np.dtype(dtype), read, path.suffix.lower() == ".mat")


def _npy_header(stream: Any, size: int) -> tuple[tuple[int, ...], np.dtype]:
    formats = np.lib.format
    is_first = formats.read_magic(stream) == (1, 0)
    shape, _, dtype = (formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0)(stream)
    if math.prod(shape) * dtype.itemsize > size and not dtype.hasobject:
        raise ValueError(f"its {size:,} bytes cannot hold the shape {shape}")
    return shape, dtype


def _refuse_objects(source: Any, dtype: np.dtype) -> None:
    if dtype.hasobject:
        raise InputError(f"{source} holds pickled objects, which are never loaded; save numbers or strings")


def numpy_arrays(path: Path) -> dict[str, StoredArray]:
    with path.open("rb") as stream:
        if stream.peek(2)[:2] == b"PK":  # as NumPy decides, whatever the name
            return _in_npz(path)
        shape, dtype = _npy_header(stream, path.stat().st_size)
    _refuse_objects(path, dtype)

    def read(index: Index) -> np.ndarray:
        with named_failures(path):  # mapped anew each time, so that the pages read so far are let go
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False)[index])

    return {path.stem: StoredArray(str(path), shape, dtype, read)}


def _in_npz(path: Path) -> dict[str, StoredArray]:
    def load(name: str, dtype: np.dtype) -> np.ndarray:
        _refuse_objects(f"{name} in {path}", dtype)
        with np.load(path, allow_pickle=False) as archive:
            return archive[name]

    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
            with archive.open(member) as stream:
                name, (shape, dtype) = member.filename[:-4], _npy_header(stream, member.file_size)
            arrays[name] = loaded_once(path, name, shape, dtype, partial(load, name, dtype))
    if {"format", "shape", "data"} <= arrays.keys():
        from scipy.sparse import load_npz

        shape, dtype = tuple(arrays["shape"].whole().tolist()), arrays["data"].dtype
        return {"matrix": loaded_once(path, "matrix", shape, dtype, partial(load_npz, path))}
    return arrays


def old_matlab_arrays(path: Path) -> dict[str, StoredArray]:
    from scipy.io import loadmat, matlab, whosmat

    def load(piece: Any, name: str, kind: str) -> Any:
        array = loadmat(piece, variable_names=[name], spmatrix=False)[name]
        if kind == "cell":  # of class names
            return np.array([str(np.squeeze(cell)) for cell in array.flat]).reshape(array.shape)
        return array

    def add_fields(name: str, value: Any) -> None:
        if value.dtype.names and value.size == 1:
            for field in value.dtype.names:
                if hasattr(inner := value.flat[0][field], "shape"):
                    add_fields(f"{name}/{field}", inner)
        else:
            arrays[name] = loaded_once(path, name, value.shape, value.dtype, lambda: value)

    # One variable at a time, since SciPy cannot list a file that holds an object, such as a date.
    with path.open("rb") as stream:
        is_first = matlab.matfile_version(stream)[0] == 0
        pieces = [path] if is_first else [piece for _, piece in matlab.varmats_from_mat(stream)]
    arrays: dict[str, StoredArray] = {}
    for piece in pieces:
        try:
            listed = [entry for entry in whosmat(piece) if not entry[0].startswith("__")]
        except TypeError:
            continue
        for name, shape, kind in listed:
            if kind == "struct" and math.prod(shape) == 1:
                add_fields(name, load(piece, name, kind))
            else:
                dtype = MATLAB_TYPES.get(kind, "U")
                arrays[name] = loaded_once(path, name, shape, dtype, partial(load, piece, name, kind))
    return arrays
