"""Dictionary files: a dataset `D` with one atom per row."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.storage.datasets import find_dataset, read_whole
from ddl_mpi.storage.hdf5 import read_hdf5, stored_features, write_hdf5

FORMAT_VERSION = 1
MAX_SIDE = 2**16


def save_dictionary(path: Path, atoms: np.ndarray, **attributes: Any) -> None:
    """Attributes are numbers, text or short arrays, such as `sparsity` and `patch_shape`."""
    with write_hdf5(path, "dictionary", FORMAT_VERSION) as file:
        file.create_dataset("D", data=atoms, fletcher32=True)
        file.attrs.update(attributes)


def load_dictionary(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """The atoms and attributes of a dictionary file, or of a run folder's dictionary."""
    if path.is_dir():
        path = path / "dictionary.h5"
    with read_hdf5(path, "dictionary", FORMAT_VERSION) as file:
        dataset = find_dataset(file, "D", f"dictionary {path}")
        require_dictionary_size(f"D in {path}", dataset.shape or ())
        atoms = read_whole(dataset, f"D in {path}")
        if atoms.dtype.kind == "U" or not np.isfinite(atoms).all():
            raise InputError(f"D in {path} holds text, missing values, NaN or infinity")
        return atoms.astype(np.float64), dict(file.attrs)


def require_dictionary_size(source: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or not all(shape):
        raise InputError(f"{source} must have one atom per row, but its shape is {shape}")
    if max(shape) > MAX_SIDE:
        raise InputError(f"{source} has the shape {shape}; the limit is {MAX_SIDE:,} atoms or features")


def dictionary_features(attributes: Mapping[str, Any], width: int, source: str) -> Features:
    """Without the attribute `features`, a file may still have a patch shape or an estimator's columns."""
    if features := stored_features(attributes, width, source):
        return features
    with suppress(KeyError, TypeError, ValueError):
        if "patch_shape" in attributes:
            side, _, channels = map(int, attributes["patch_shape"])
            features = Features.of_patches(side, channels)
        else:
            features = Features(width, tuple(json.loads(attributes["estimator"])["columns"]))
    return features if features and features.width == width else Features(width)
