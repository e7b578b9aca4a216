"""Dense rows, such as filled samples, written a block at a time."""

import csv
import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import numpy as np

from ddl_mpi.features import Features
from ddl_mpi.storage.atomic import atomic_path
from ddl_mpi.storage.shards import write_shard
from ddl_mpi.storage.space import require_space

SUFFIXES = (".npy", ".csv", ".h5")


def save_rows(
    path: Path, blocks: Iterable[np.ndarray], count: int, features: Features, dtype: np.dtype
) -> None:
    """The file's ending picks the format. An HDF5 file is a shard."""
    suffix = path.suffix.lower()
    require_space(path, count * features.width * dtype.itemsize)
    if suffix == ".h5":
        write_shard(path, blocks, features.width, dtype, features=features)
        return
    with atomic_path(path) as temporary, temporary.open("wb") as stream:
        if suffix == ".npy":
            write_npy(stream, blocks, (count, features.width), dtype)
            return
        with io.TextIOWrapper(stream, "utf-8", newline="") as text:
            table = csv.writer(text, lineterminator="\n")
            if features.names and not features.window:
                table.writerow(map(spreadsheet_cell, features.names))
            for block in blocks:
                table.writerows(block.astype(dtype).astype(str).tolist())


def write_npy(
    stream: IO[bytes], blocks: Iterable[np.ndarray], shape: tuple[int, int], dtype: np.dtype
) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    np.lib.format.write_array_header_1_0(stream, header)
    for block in blocks:
        stream.write(np.ascontiguousarray(block, dtype).data)


def spreadsheet_cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets an apostrophe, and NaN is an empty cell."""
    if not isinstance(value, str):
        return None if isinstance(value, float) and math.isnan(value) else value
    is_number = value.lstrip("+-").replace(".", "", 1).isdecimal()
    is_formula = value.startswith(("\t", "\r")) or value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula and not is_number else value
