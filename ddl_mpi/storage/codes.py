"""Sparse codes in the formats that users open them with. One sample per row, one atom per column."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.sparse.coding import ALGORITHMS, Coding
from ddl_mpi.storage.atomic import atomic_path
from ddl_mpi.storage.hdf5 import write_hdf5
from ddl_mpi.storage.rows import write_npy
from ddl_mpi.storage.space import require_space

FORMAT_VERSION = 1

_DENSE_VALUES = 2**22


class _StoredCoding(msgspec.Struct):
    coder: str = "omp"
    alpha: Annotated[float, msgspec.Meta(ge=0)] | None = None
    positive: bool = False
    sparsity: Annotated[int, msgspec.Meta(ge=0)] = 0


def coding_attributes(coding: Coding) -> dict[str, Any]:
    """For a dictionary file, beside `sparsity`. The default penalty is left out."""
    penalty = {} if coding.alpha is None else {"alpha": coding.alpha}
    return {"coder": coding.algorithm, "positive": coding.positive} | penalty


def learned_coding(attributes: Mapping[str, Any], source: str) -> Coding:
    """What a dictionary file's attributes say. `sparsity` is OMP's, since it would cut the lasso short."""
    try:
        given = {
            key: np.asarray(attributes[key]).item()
            for key in _StoredCoding.__struct_fields__
            if key in attributes
        }
        text = {key: value.decode() for key, value in given.items() if isinstance(value, bytes)}
        stored = msgspec.convert(given | text, _StoredCoding, strict=False)
    except ValueError as error:
        raise InputError(f"an attribute of {source} is not usable: {error}") from error
    if stored.coder not in ALGORITHMS:
        raise InputError(f"{source} was learned with the unknown coder {stored.coder!r}")
    if stored.coder == "lasso":
        return Coding("lasso", None, stored.alpha, stored.positive)
    return Coding("omp", stored.sparsity or None, None, stored.positive)


def save_codes(path: Path, codes: Any) -> None:
    """`codes` is a SciPy CSR matrix; the file's ending picks the format."""
    suffix = path.suffix.lower()
    if suffix == ".h5":
        with write_hdf5(path, "codes", FORMAT_VERSION) as file:
            file.update(data=codes.data, indices=codes.indices, indptr=codes.indptr, shape=codes.shape)
        return
    if suffix in (".npy", ".csv"):
        require_space(
            path, codes.shape[0] * codes.shape[1] * (codes.dtype.itemsize if suffix == ".npy" else 2)
        )
    with atomic_path(path) as temporary, temporary.open("wb") as stream:
        {".npz": _write_npz, ".mat": _write_matlab, ".npy": _write_npy, ".csv": _write_csv}[suffix](
            stream, codes
        )


def _write_npz(stream: Any, codes: Any) -> None:
    from scipy.sparse import save_npz

    save_npz(stream, codes, compressed=False)


def _write_matlab(stream: Any, codes: Any) -> None:
    from scipy.io import savemat

    savemat(stream, {"codes": codes.astype(np.float64)})  # MATLAB's sparse matrices are double


def _blocks(codes: Any) -> Iterator[Any]:
    """So few rows at a time that they can be made dense."""
    length = max(1, _DENSE_VALUES // codes.shape[1])
    return (codes[start : start + length] for start in range(0, codes.shape[0], length))


def _write_npy(stream: Any, codes: Any) -> None:
    write_npy(stream, (block.toarray() for block in _blocks(codes)), codes.shape, codes.dtype)


def _write_csv(stream: Any, codes: Any) -> None:
    atoms = codes.shape[1]
    stream.write(",".join(f"atom_{atom}" for atom in range(atoms)).encode() + b"\n")
    for block in (rows.tocoo() for rows in _blocks(codes)):
        # Only the few non-zero values are formatted, which is many times faster than savetxt.
        cells = np.full(block.shape, "0", object)
        cells[block.row, block.col] = block.data.astype(str)
        stream.write("".join(",".join(row) + "\n" for row in cells.tolist()).encode())
