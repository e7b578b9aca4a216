"""Which array of a file holds the samples, which their labels, and which way round it is."""

import math
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.arrays import StoredArray, describe, named_failures, numpy_arrays, old_matlab_arrays
from ddl_mpi.readers.hdf5_arrays import hdf5_arrays
from ddl_mpi.readers.samples import (
    LABEL_NAMES,
    Reading,
    Samples,
    as_labels,
    checked,
    in_columns,
    require_within_limits,
    spans,
)
from ddl_mpi.readers.samples_from_tables import table_samples
from ddl_mpi.readers.tables import Table, column_numbers
from ddl_mpi.storage.datasets import float_type


def list_arrays(path: Path) -> dict[str, StoredArray]:
    with named_failures(path):
        if path.suffix.lower() in (".npy", ".npz"):
            return numpy_arrays(path)
        is_old_matlab = path.suffix.lower() == ".mat" and not h5py.is_hdf5(path)
        return old_matlab_arrays(path) if is_old_matlab else hdf5_arrays(path)


def array_samples(path: Path, reading: Reading, labels: np.ndarray | None) -> Samples:
    arrays = list_arrays(path)
    name = _choose(path, arrays, reading)
    array = arrays[name]
    if array.is_table:
        return table_samples(Table.of_records(path, array.whole()), reading, labels)
    label = reading.label or (None if labels is not None else _label_name(arrays, name, reading))
    if label in arrays:
        labels = read_vector(arrays[label])
    if array.is_vector and reading.window:
        turned = array.shape[0] == 1 and len(array.shape) > 1
    elif len(array.shape) == 1 and array.shape[0]:
        if array.shape[0] != reading.width:
            raise InputError(f"{array.source} is one series of {array.shape[0]} values; cut it with --window")
        row = array.whole()[None]
        array, turned = StoredArray(array.source, row.shape, row.dtype, row.__getitem__), False
    else:
        turned = _is_turned(array, reading, labels)
    count = array.shape[-1 if turned else 0]
    width = math.prod(array.shape[:-1] if turned else array.shape[1:])
    notes = ["one per column" if turned else "one per row"]
    if len(array.shape) > 2:
        notes = [
            f"shape {array.shape}, flattened with one sample along the {'last' if turned else 'first'} axis"
        ]

    require_within_limits(array.source, count, 1 if reading.columns else width)
    described = array.features if array.features and not turned else Features(width)
    names = None if described.cut else described.names

    def read(span: slice) -> np.ndarray:
        if turned:
            block = np.moveaxis(array.read((*[slice(None)] * (len(array.shape) - 1), span)), -1, 0)
        else:
            block = array.read((span,))
        return block.reshape(len(block), width, order="F" if array.in_matlab else "C")

    def vector(choice: str) -> np.ndarray:
        if choice in arrays:
            return read_vector(arrays[choice])
        if not choice.isdigit() and choice != "last" and not names:
            raise InputError(f"{path} has no array {choice!r}; it holds {describe(arrays)}")
        (column,) = column_numbers([choice], names, width, array.source)
        taken.add(column)
        values = np.concatenate([read(span)[:, column].copy() for span in spans(count, width)])
        return _complete(values, f"column {column + 1} of {array.source}")

    taken = set(column_numbers(reading.ignore, names, width, array.source))
    if label:
        labels = labels if label in arrays else vector(label)
        notes.append(f"labels from {label if label in arrays else f'column {label}'}")
    groups = vector(reading.by) if reading.by else None
    features: list[int] | None = None
    if taken or reading.columns:
        wanted = column_numbers(reading.columns, names, width, array.source) or range(width)
        features = [column for column in wanted if column not in taken]
    # Reading nothing makes a dataset pass its checks, and shows the type of its unpacked values.
    dtype = float_type(np.result_type(array.dtype, array.read((slice(0),)).dtype))
    if count and (not width or features == []):
        raise InputError(f"{array.source} has no features")

    def blocks() -> Iterator[np.ndarray]:
        for span in spans(count, width):
            yield np.ascontiguousarray(read(span)[:, features or slice(None)], dtype)

    def place(sample: int, feature: int) -> str:
        feature = features[feature] if features else feature
        row, column = (feature, sample) if turned else (sample, feature)
        return f"{array.source}, row {row + 1}, column {column + 1} (from 1)"

    source = array.source if len(arrays) > 1 and not array.in_shard else str(path)
    if features:
        described = Features(len(features), names and tuple(names[column] for column in features))
    return checked(
        Samples(source, count, described, dtype, blocks, tuple(notes), labels, groups), place, reading
    )


def _choose(path: Path, arrays: dict[str, StoredArray], reading: Reading) -> str:
    if reading.array:
        names = [name for name in arrays if name == reading.array.strip("/")]
        if not names:
            raise InputError(f"{path} has no array {reading.array!r}; it holds {describe(arrays)}")
    elif reading.usual_array in arrays:
        names = [str(reading.usual_array)]
    else:
        names = [name for name in arrays if name not in (reading.label, reading.by) and arrays[name].shape]
        names = [name for name in names if not arrays[name].is_alias]
        numeric = [name for name in names if arrays[name].is_numeric or arrays[name].is_table]
        matrices = [name for name in numeric if not arrays[name].is_vector]
        series = [name for name in numeric if math.prod(arrays[name].shape) != 1]
        is_shard = "Y" in arrays and set(arrays) <= {"Y", "labels"}
        names = ["Y"] if is_shard else matrices or series or names
    if len(names) != 1:
        raise InputError(f"{path} holds {describe(arrays)}" + ("; choose one with --array" if names else ""))
    array = arrays[names[0]]
    if not (array.is_numeric or array.is_table) or not array.shape:
        raise InputError(f"{array.source} is not an array of real numbers (its type is {array.dtype})")
    return names[0]


def _label_name(arrays: dict[str, StoredArray], samples: str, reading: Reading) -> str | None:
    """The array that is called labels or, where labels are needed, the only one that fits."""
    others = [name for name in arrays if name not in (samples, reading.by) and arrays[name].is_vector]
    names = [name for name in others if name.lower() in LABEL_NAMES]
    if reading.needs_labels and not names:
        names = [
            name
            for name in others
            if not arrays[name].is_alias and math.prod(arrays[name].shape) in arrays[samples].shape
        ]
    return names[0] if len(names) == 1 else None


def _is_turned(array: StoredArray, reading: Reading, labels: np.ndarray | None) -> bool:
    if array.in_shard or not array.shape[0]:
        return False
    count = None if labels is None else len(labels)
    if len(array.shape) == 2:
        return in_columns(array.source, array.shape[0], array.shape[1], reading, count)
    if array.in_matlab and not reading.samples and count is None and array.shape[-1] != array.shape[-2]:
        raise InputError(
            f"{array.source} is a stack of the shape {array.shape}; pass --samples columns if the last axis "
            "counts the samples, as is usual in MATLAB, or --samples rows if the first does"
        )
    # A stack of pictures has many features to a sample, so only its two ends can be compared.
    return in_columns(array.source, array.shape[0], array.shape[-1], reading, count)


def read_vector(array: StoredArray) -> np.ndarray:
    """Labels or ids."""
    if not array.is_vector or array.dtype.kind in "Vc":
        raise InputError(f"{array.source} must be one number or word per sample; its shape is {array.shape}")
    return _complete(array.whole().ravel(), array.source)


def _complete(values: np.ndarray, source: str) -> np.ndarray:
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{source}, row {np.argmin(np.isfinite(values)) + 1} (from 1): the value is missing")
    return as_labels(values)
