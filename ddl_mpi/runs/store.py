"""Storing a result and reading it back: spread over a run's folder, or packed into one file for a trial.

A study may have 100,000 trials, too many for a folder each. Both layouts hold the same parts.
"""

import csv
import io
import json
import platform
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ddl_mpi import __version__
from ddl_mpi.errors import InputError
from ddl_mpi.runs.results import Result
from ddl_mpi.runtime.input_files import reading_own_output
from ddl_mpi.storage.atomic import write_text
from ddl_mpi.storage.hdf5 import read_hdf5, write_hdf5

FORMAT_VERSION = 1

JSON = msgspec.json.Encoder(enc_hook=lambda value: value.tolist())


@dataclass(frozen=True)
class StoredRun:
    summary: dict[str, Any]
    history: dict[str, np.ndarray]
    details: dict[str, np.ndarray]


@cache
def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "numba", "h5py", "networkx", "mpi4py")}
    return {"ddl-mpi": __version__, "python": platform.python_version()} | libraries


def save_result(path: Path, result: Result, packed: bool = False, **measures: Any) -> None:
    """`measures` are added to the summary. A folder's models are files of their own, and not written here."""
    facts = json.loads(JSON.encode(result.summary)) | measures
    summary = JSON.encode({"format_version": FORMAT_VERSION} | facts | {"versions": versions()})
    if packed:
        with write_hdf5(path, "trial", FORMAT_VERSION) as file:
            file["summary"] = summary
            table = np.array(list(result.history.values()), float)
            file.create_dataset("history", data=table, fletcher32=True).attrs["columns"] = list(
                result.history
            )
            file.create_dataset("D", data=result.model, fletcher32=True).attrs.update(result.attributes)
            file.create_group("details").update(result.details)
        return
    text = io.StringIO()
    rows = zip(*(values.tolist() for values in result.history.values()), strict=True)
    csv.writer(text, lineterminator="\n").writerows([list(result.history), *rows])
    write_text(path / "history.csv", text.getvalue())
    with write_hdf5(path / "details.h5", "run details", FORMAT_VERSION) as file:
        file.update(result.details)
    write_text(path / "summary.json", msgspec.json.format(summary).decode() + "\n")


def load_run(path: Path, with_details: bool = True) -> StoredRun:
    """What a finished run or trial stored, apart from its dictionaries."""
    is_packed = path.is_file()
    try:
        with reading_own_output():  # scores are added to it
            summary, columns, table = (_read_packed if is_packed else _read_folder)(path)
        history = dict(zip(columns, table, strict=True))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path} as a finished run: {error}") from error
    if not with_details:
        return StoredRun(summary, history, {})
    source, kind, group = (
        (path, "trial", "details") if is_packed else (path / "details.h5", "run details", "/")
    )
    with read_hdf5(source, kind, FORMAT_VERSION) as file:
        return StoredRun(summary, history, {name: dataset[()] for name, dataset in file[group].items()})


def _read_packed(path: Path) -> tuple[dict[str, Any], list[str], np.ndarray]:
    with read_hdf5(path, "trial", FORMAT_VERSION) as file:
        return json.loads(file["summary"][()]), file["history"].attrs["columns"], file["history"][()]


def _read_folder(path: Path) -> tuple[dict[str, Any], list[str], np.ndarray]:
    summary = json.loads((path / "summary.json").read_bytes())
    if summary["format_version"] > FORMAT_VERSION:
        raise InputError(f"it has format version {summary['format_version']}; upgrade ddl-mpi")
    columns, *rows = csv.reader((path / "history.csv").read_text(encoding="utf-8").splitlines())
    return summary, columns, np.array(rows, float).T


def load_packed_model(path: Path) -> tuple[np.ndarray, dict[str, Any]]:
    """A trial's dictionary and its attributes."""
    with read_hdf5(path, "trial", FORMAT_VERSION) as file:
        return file["D"][()], dict(file["D"].attrs)
