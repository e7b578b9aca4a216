"""A fitted classifier as an HDF5 file."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.storage.datasets import read_whole
from ddl_mpi.storage.hdf5 import read_hdf5, stored_features, write_hdf5
from ddl_mpi.tasks.classify.model import Bank, HardBank, Model, SoftBank
from ddl_mpi.tasks.classify.units import Scaling

FORMAT_VERSION = 2
MODEL_NAME = "classifier.h5"


def save_model(path: Path, model: Model, converged: bool = True) -> None:
    with write_hdf5(path, "classifier", FORMAT_VERSION) as file:
        file.attrs.update(model.features.attributes(), converged=converged)
        file.create_dataset("W", data=model.weights, fletcher32=True)
        if model.sharpness is not None:
            file.attrs["sharpness"] = model.sharpness
        if np.any(model.intercepts):
            file.create_dataset("intercepts", data=model.intercepts, fletcher32=True)
        if model.scaling:
            file.create_dataset("scaling", data=np.stack(model.scaling), fletcher32=True)
        is_text = model.classes.dtype.kind not in "biuf"
        file["classes"] = np.char.encode(model.classes.astype(str), "utf-8") if is_text else model.classes
        for number, bank in enumerate(model.banks):
            group = file.create_group(f"banks/{number}")
            for name, value in vars(bank).items():
                group.create_dataset(name, data=value, fletcher32=isinstance(value, np.ndarray))


def _read(dataset: h5py.Dataset) -> np.ndarray:
    return read_whole(dataset, f"{dataset.name} in {dataset.file.filename}")


def _read_bank(group: h5py.Group) -> Bank:
    if "atoms" in group:
        return HardBank(_read(group["atoms"]), int(_read(group["sparsity"])))
    centre, basis, mixing, level = (_read(group[name]) for name in ("centre", "basis", "mixing", "level"))
    return SoftBank(centre, basis, mixing, float(level))


def load_model(path: Path) -> tuple[Model, bool]:
    """The model in a file or a run folder, and whether the nodes agreed on it."""
    path = path / MODEL_NAME if path.is_dir() else path
    with read_hdf5(path, "classifier", FORMAT_VERSION) as file:
        if str(file.attrs.get("format")) != "ddl-mpi classifier":
            raise InputError(f"{path} is not a classifier; make one with `ddl-mpi classify fit`")
        banks = [_read_bank(group) for group in file["banks"].values()]
        model = Model(_read(file["classes"]), banks, _read(file["W"]))
        if "scaling" in file:
            model = replace(model, scaling=Scaling(*_read(file["scaling"])))
        if "intercepts" in file:
            model = replace(model, intercepts=_read(file["intercepts"]))
        if "sharpness" in file.attrs:
            model = replace(model, sharpness=float(file.attrs["sharpness"]))
        width = model.features.width
        features = stored_features(file.attrs, width, str(path))
        if "feature_names" in file:  # where the first models kept them
            features = Features(width, tuple(_read(file["feature_names"]).tolist()))
        return replace(model, fitted_on=features), bool(file.attrs["converged"])
