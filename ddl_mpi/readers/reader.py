"""The one reader of users' files: tables, arrays, pictures, and folders of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.arrays import ARRAY_SUFFIXES, HDF5_SUFFIXES, describe
from ddl_mpi.readers.groups import merge_group_spellings
from ddl_mpi.readers.pictures import PICTURE_SUFFIXES
from ddl_mpi.readers.samples import LABEL_NAMES, Reading, Samples, as_labels, joined, without_missing
from ddl_mpi.readers.samples_from_arrays import array_samples, list_arrays, read_vector
from ddl_mpi.readers.samples_from_pictures import picture_samples
from ddl_mpi.readers.samples_from_tables import table_samples, text_table
from ddl_mpi.readers.tables import TABLE_SUFFIXES, read_table
from ddl_mpi.readers.windows import cut_windows
from ddl_mpi.storage.datasets import require_holdable
from ddl_mpi.storage.shard_index import listed_shards, require_listed
from ddl_mpi.storage.shards import list_files, natural_order

# A .txt beside other data is usually its description.
_FOLDER_KINDS = (
    HDF5_SUFFIXES,
    (".npy", ".npz", ".mat"),
    PICTURE_SUFFIXES,
    (".csv", ".tsv"),
    tuple(suffix for suffix in TABLE_SUFFIXES if suffix not in (".csv", ".tsv")),
)


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURE_SUFFIXES


def expand(paths: Sequence[Path]) -> list[Path]:
    """Files as they are, and each folder's data files in natural order. A folder of classes stays whole."""
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"{path} does not exist")
        if not path.is_dir():
            files.append(path)
            continue
        require_listed(path, listed_shards(path), list_files(path))
        kinds = [names for suffixes in _FOLDER_KINDS[:-1] if (names := list_files(path, suffixes))]
        if len(kinds) > 1:
            examples = " and ".join(names[0] for names in kinds)
            raise InputError(
                f"{path} holds several kinds of data, such as {examples}; name the files to read"
            )
        if not kinds and _class_pictures(path):
            files.append(path)
        elif names := kinds[0] if kinds else list_files(path, _FOLDER_KINDS[-1]):
            files.extend(path / name for name in names)
        else:
            raise InputError(f"the folder {path} holds no tables, arrays or pictures")
    return files


def _class_pictures(folder: Path) -> list[Path]:
    classes = natural_order(
        entry.name for entry in folder.iterdir() if entry.is_dir() and entry.name[0] != "."
    )
    return [
        folder / label / name for label in classes for name in list_files(folder / label, PICTURE_SUFFIXES)
    ]


def read_samples(paths: Sequence[Path], reading: Reading) -> Samples:
    """Everything in these files and folders, as one sequence."""
    return joined(read_each(expand(paths), reading), str(paths[0]) if len(paths) == 1 else None)


def read_each(files: Sequence[Path], reading: Reading) -> list[Samples]:
    if reading.label_file and len(files) > 1:
        raise InputError(f"--label-file goes with one file of samples, not {len(files)}")
    if reading.like and reading.like.is_patch and reading.like.pixels:
        keep_mean = reading.keep_mean or not reading.like.means_removed
        reading = replace(reading, patch=reading.patch or reading.like.pixels[0], keep_mean=keep_mean)
    parts, held = [], 0
    for path in files:
        parts.append(read_file(path, reading))
        if is_picture(path) and not reading.patch:
            require_holdable(f"the pictures up to {path}", held := held + parts[-1].width)
    if all(map(is_picture, files)) and not reading.patch:
        for part in parts:
            if part.notes != parts[0].notes:
                raise InputError(f"{part.source} and {parts[0].source} differ in size or channels")
    return parts


def read_file(path: Path, reading: Reading) -> Samples:
    """One entry of `expand`."""
    if reading.each_column and (not reading.window or reading.by):
        raise InputError("--each-column needs --window, and cannot go with --by")
    if reading.label and reading.label_file:
        raise InputError("pass --label or --label-file, not both")
    if path.is_dir() or is_picture(path):
        return _pictures(path, reading)
    labels = _read_labels(reading.label_file, reading) if reading.label_file else None
    if path.suffix.lower() in ARRAY_SUFFIXES:
        samples = array_samples(path, reading, labels)
    elif path.suffix.lower() in (*TABLE_SUFFIXES, ""):
        samples = table_samples(text_table(path, reading), reading, labels)
    else:
        known = ", ".join((*TABLE_SUFFIXES, *ARRAY_SUFFIXES, *PICTURE_SUFFIXES))
        raise InputError(f"cannot read {path}: save it as one of {known}")
    for what, values in (("labels", samples.labels), ("values of --by", samples.groups)):
        if values is not None and len(values) != samples.count:
            raise InputError(
                f"{samples.source} has {samples.count} samples, but there are {len(values)} {what}"
            )
    if reading.by and not reading.by_exact:  # before windows are cut, which must not split a group's series
        samples = merge_group_spellings(samples)
    if window := reading.window or _window_like(samples.features, reading.like):
        samples = cut_windows(samples, window, reading.step or 1, reading.each_column)
    return without_missing(samples) if reading.drop_missing else samples


def _window_like(own: Features, like: Features | None) -> int | None:
    """The window of a dictionary or model, if these are its channels and not yet windows."""
    if not like or not like.window or own.cut:
        return None
    has_channels = bool(like.names) and set(like.names or ()) <= set(own.names or ())
    return like.window if has_channels or own.width * like.window == like.width else None


def _pictures(path: Path, reading: Reading) -> Samples:
    for option in ("window", "by", "label", "label_file", "columns", "ignore"):
        if getattr(reading, option):
            raise InputError(f"--{option.replace('_', '-')} does not apply to pictures, such as {path}")
    if not path.is_dir():
        samples = picture_samples(path, reading)
        return without_missing(samples) if reading.drop_missing else samples
    files = _class_pictures(path)
    parts = read_each(files, reading)
    labels = as_labels(np.repeat([file.parent.name for file in files], [part.count for part in parts]))
    samples = joined(parts, str(path))
    return replace(samples, labels=labels, notes=(*samples.notes, "labels from folder names"))


def _read_labels(path: Path, reading: Reading) -> np.ndarray:
    if path.suffix.lower() in ARRAY_SUFFIXES and path.exists():
        arrays = list_arrays(path)
        if len(arrays) != 1:
            raise InputError(f"{path} must hold only the labels, but holds {describe(arrays)}")
        return read_vector(*arrays.values())
    for header in (None, True):  # above several columns of words, only a name like label shows a header
        table = read_table(path, header, reading.decimal, LABEL_NAMES)
        named = [column for column, name in enumerate(table.names or []) if name.lower() in LABEL_NAMES]
        if len(named) == 1 or table.width == 1:
            column = named[0] if named else 0
            return as_labels(
                table.text(column) if table.holds_words(column) else table.numbers([column])[:, 0]
            )
    raise InputError(f"{path} must have one column, or one that is named label")
