"""A dictionary that a user names: a run folder, a dictionary file, or any table or array."""

from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.features import Features
from ddl_mpi.readers.arrays import HDF5_SUFFIXES
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading
from ddl_mpi.storage.dictionaries import dictionary_features, load_dictionary, require_dictionary_size


def read_atoms(path: Path, where: str = "rows") -> tuple[np.ndarray, Features, dict[str, Any]]:
    """The atoms as rows, their features, and the file's attributes."""
    if not path.is_file() or path.suffix.lower() in HDF5_SUFFIXES:
        atoms, attributes = load_dictionary(path)
        if where == "columns":
            return atoms.T, Features(len(atoms)), attributes
        return atoms, dictionary_features(attributes, atoms.shape[1], str(path)), attributes
    samples = read_samples([path], Reading(samples=where, usual_array="D"))
    require_dictionary_size(samples.source, (samples.count, samples.width))
    return samples.whole(), samples.features, {}
