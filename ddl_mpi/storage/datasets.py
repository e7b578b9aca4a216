"""An HDF5 dataset's numbers as its writer meant them: unpacked, and NaN where they are marked as missing."""

import math
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.runtime import input_files
from ddl_mpi.storage.hdf5 import read_hdf5

MAX_HELD_VALUES = 2**28

# The CF conventions, which netCDF and most instruments follow.
_MARKS = ("_FillValue", "missing_value")
_CONVENTIONS = (*_MARKS, "valid_min", "valid_max", "valid_range", "scale_factor", "add_offset")
_MAX_NESTING = 8
# HDF5 reads what was never written as a fill value, so a tiny file can take days to read. A dataset that is
# not small may declare at most so many times the values that it has.
_MOST_UNWRITTEN, _SMALL_VALUES = 100, 2**20


def require_holdable(source: str, values: int) -> None:
    if values > MAX_HELD_VALUES:
        raise InputError(f"{source} has {values:,} values; at most {MAX_HELD_VALUES:,} are held in memory")


def float_type(dtype: np.dtype) -> np.dtype:
    """The smaller float type that loses nothing."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def find_dataset(group: h5py.Group, name: str, source: str) -> h5py.Dataset:
    dataset = group.get(name)
    if isinstance(dataset, h5py.Dataset):
        return dataset
    link = group.get(name, getlink=True)
    if dataset is None and link is not None:
        place = f" in {link.filename}" if isinstance(link, h5py.ExternalLink) else ""
        raise InputError(f"{name} in {source} is a link to {link.path}{place}, which cannot be opened")
    raise InputError(f"{source} has no dataset {name}; it holds {sorted(group)[:20] or 'nothing'}")


def read_whole(dataset: h5py.Dataset, source: str) -> np.ndarray:
    """Numbers, text or records of which no part may be unwritten, such as a dictionary."""
    require_holdable(source, dataset.size or 0)
    if _written(dataset) < (dataset.size or 0) and not dataset.is_virtual:
        raise InputError(f"{source} has the shape {dataset.shape}, but not all of it was written")
    _require_filters(dataset, source)
    if dataset.dtype.kind == "S":
        return np.char.decode(dataset[()], "utf-8")
    if dataset.dtype.names:
        return dataset[()]
    if isinstance(stored := dataset.id.get_type(), h5py.h5t.TypeBitfieldID):  # PyTables' booleans
        bits = np.empty(dataset.shape, dataset.dtype)
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, bits, stored)  # which h5py cannot convert
        return bits
    return Decoder(dataset, source).read(dataset, ())


class Decoder:
    """Checks a dataset once, and then reads parts of it from any opening of its file."""

    def __init__(self, dataset: h5py.Dataset, source: str, depth: int = 0) -> None:
        if dataset.dtype.kind not in "biuf":
            raise InputError(f"{source} holds {dataset.dtype}, not real numbers")
        self.files = {Path(dataset.file.filename).absolute()}
        """All that its values are in."""
        input_files.note(self.files)
        self._rules = rules = _conventions(dataset, source)
        if dataset.is_virtual:
            self._follow_sources(dataset, source, depth)
        _require_filters(dataset, source)
        size, written = dataset.size or 0, _written(dataset)
        if size and (not written or size > max(_MOST_UNWRITTEN * written, _SMALL_VALUES)):
            raise InputError(
                f"{source} has the shape {dataset.shape}, but few or none of its values were written"
            )
        self._fill = [dataset.fillvalue] if dataset.dtype.itemsize > 1 and dataset.fillvalue else []
        if dataset.is_virtual and written < size and not (self._fill or 0 in rules.get("_FillValue", ())):
            raise InputError(f"{source} is virtual, and {size - written:,} of its values have no source")
        self._is_unsigned = (
            dataset.dtype.kind == "i" and "true" in str(dataset.attrs.get("_Unsigned")).lower()
        )
        self._is_plain = not (rules or self._fill or self._is_unsigned)
        self.dtype = dataset.dtype if self._is_plain else float_type(dataset.dtype)
        if rules.keys() & {"scale_factor", "add_offset"}:
            self.dtype = np.dtype(np.float64)

    def _follow_sources(self, dataset: h5py.Dataset, source: str, depth: int) -> None:
        """HDF5 gives fill values for a source that it cannot open, and ignores the sources' attributes."""
        if depth > _MAX_NESTING:
            raise InputError(f"{source} is virtual, and its sources lead in a circle")
        inherited = []
        for name, inner in dict.fromkeys(
            (part.file_name, part.dset_name) for part in dataset.virtual_sources()
        ):
            if "%b" in name + inner:  # a pattern, for as many sources as there are
                continue
            path = _source_path(Path(dataset.file.filename), name.replace("%%", "%"))
            with read_hdf5(path, f"{source} is virtual, and its source", 0) as file:
                part = find_dataset(file, inner.replace("%%", "%"), str(path))
                decoder = Decoder(part, f"{inner} in {path}", depth + 1)
            self.files |= decoder.files
            inherited.append({key: rule for key, rule in decoder._rules.items() if key not in self._rules})
        if any(rules != inherited[0] for rules in inherited):
            raise InputError(f"{source} is virtual, and its sources differ in their scales or fill values")
        self._rules.update(*inherited[:1])

    def read(self, dataset: h5py.Dataset, index: Any) -> np.ndarray:
        raw, rules = np.asarray(dataset[index]), self._rules
        if self._is_plain:
            return raw
        marks = [*self._fill, *(mark for key in _MARKS for mark in rules.get(key, ()))]
        low, high = rules.get("valid_range", (-np.inf, np.inf))
        limits = np.array([rules.get("valid_min", [low])[0], rules.get("valid_max", [high])[0]], float)
        if self._is_unsigned:
            wrap = 2 ** (8 * raw.itemsize)
            raw, marks = raw.view(raw.dtype.str.replace("i", "u")), [int(mark) % wrap for mark in marks]
            limits[np.isfinite(limits)] %= wrap
        with np.errstate(over="ignore"):  # marks are often stored more precisely than the values
            like = raw.dtype if raw.dtype.kind == "f" else None
            low, high = np.array(limits, like)
            is_missing = np.isin(raw, np.array(marks, like)) | (raw < low) | (raw > high)
        values = np.where(is_missing, np.nan, raw.astype(self.dtype))
        return values * rules.get("scale_factor", [1])[0] + rules.get("add_offset", [0])[0]


def _conventions(dataset: h5py.Dataset, source: str) -> dict[str, list[float]]:
    rules = {}
    for key in (key for key in _CONVENTIONS if key in dataset.attrs):
        try:
            numbers = np.ravel(dataset.attrs[key]).astype(float)
        except TypeError, ValueError:
            numbers = np.empty(0)
        if not len(numbers) or (key not in _MARKS and len(numbers) != 1 + (key == "valid_range")):
            raise InputError(
                f"{source} has the attribute {key} = {dataset.attrs[key]!r}, which is not usable"
            )
        if not np.isnan(numbers).all():
            rules[key] = numbers.tolist()
    return rules


def _source_path(parent: Path, name: str) -> Path:
    """Where HDF5 looks for the source of a virtual dataset, in its order."""
    if name == ".":
        return parent
    given = Path(name)
    short = Path(given.name) if given.is_absolute() else given
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(parent.parent)).split(":")
    folders = [*filter(None, prefixes), parent.parent, ".", parent.resolve().parent]
    places = [given] * given.is_absolute() + [Path(str(folder), short) for folder in folders]
    return next((place for place in places if place.exists()), places[0])


def _written(dataset: h5py.Dataset) -> int:
    """At most how many values the file has."""
    if dataset.is_virtual:
        with suppress(RuntimeError, ValueError):  # a selection without an end has no count
            return sum(part.vspace.get_select_npoints() for part in dataset.virtual_sources())
        return dataset.size
    if dataset.chunks:
        return dataset.id.get_num_chunks() * math.prod(dataset.chunks)
    return dataset.size if dataset.id.get_storage_size() else 0


def _require_filters(dataset: h5py.Dataset, source: str) -> None:
    pipeline = dataset.id.get_create_plist()
    for code, _, _, name in map(pipeline.get_filter, range(pipeline.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            with suppress(ImportError):
                import_module("hdf5plugin")  # which registers the common filters
        if not h5py.h5z.filter_avail(code):
            title = f"{code} {name.decode(errors='replace')[:30]}".strip()
            raise InputError(
                f"{source} is compressed with the HDF5 filter {title}, which is not installed; "
                "`pip install hdf5plugin`, or set HDF5_PLUGIN_PATH"
            )
