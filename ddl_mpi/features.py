"""What the columns of samples and atoms stand for, and how two sets of them are matched."""

import math
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.names import is_possible_sample, normalize_text


class Features(msgspec.Struct, frozen=True, omit_defaults=True):
    """It travels with shards, dictionaries and models. Of a bare array, only the width is known."""

    width: int
    names: tuple[str, ...] | None = None
    """Of the columns or, in a window, of the channels."""
    window: int | None = None
    """The number of time steps."""
    pixels: tuple[int, int, int] | None = None
    """The height, width and channels of a patch or a whole picture."""
    is_patch: bool = False
    means_removed: bool = False

    def __post_init__(self) -> None:
        if self.names and len(self.names) * (self.window or 1) != self.width:
            raise ValueError(f"{len(self.names)} names do not fit {self.width} features")
        if self.pixels and math.prod(self.pixels) != self.width:
            raise ValueError(f"{self.cut} do not have {self.width} features")

    @classmethod
    def of_patches(cls, side: int, channels: int, means_removed: bool = True) -> Features:
        return cls(side * side * channels, None, None, (side, side, channels), True, means_removed)

    @classmethod
    def of_table(cls, table: Any) -> Features | None:
        """Those of a data frame, without names that may be sample values. None for any other object."""
        if (names := get_column_names(table)) is None:
            return None
        is_named = names and not is_possible_sample(names, lambda: _get_float_values(table))
        return cls(len(names), names if is_named else None)

    @property
    def cut(self) -> str | None:
        """How the samples were cut, in words, if that is known."""
        if self.pixels:
            means = "removed" if self.means_removed else "kept"
            return f"{' x '.join(map(str, self.pixels))} pixel values with their means {means}"
        return (
            f"windows of {self.window} steps x {self.width // self.window} channel(s)"
            if self.window
            else None
        )

    @property
    def is_numbered(self) -> bool:
        """Whether the names are mere numbers, as pandas gives to columns that have none."""
        return all(name.isdigit() for name in self.names or ())

    def attributes(self) -> dict[str, Any]:
        """For an HDF5 file."""
        stored: dict[str, Any] = {"features": msgspec.json.encode(self).decode()}
        return stored | ({"patch_shape": self.pixels} if self.is_patch else {})


def convert_record_batch(table: Any) -> Any:
    """Return an Arrow record batch as a table, which narwhals supports, and other objects unchanged."""
    pyarrow = sys.modules.get("pyarrow")
    if pyarrow and isinstance(table, pyarrow.RecordBatch):
        return pyarrow.Table.from_batches([table])
    return table


def get_column_names(table: Any) -> tuple[str, ...] | None:
    """Return a data frame's column labels, or None for any other object. They may be sample values."""
    if isinstance(table, np.ndarray):  # arrays do not pay for the import
        return None
    import narwhals

    table = convert_record_batch(table)
    if not narwhals.dependencies.is_into_dataframe(table):
        return None
    if narwhals.dependencies.is_pandas_dataframe(table):  # narwhals rejects the duplicates that pandas allows
        return tuple(map(str, table.columns))
    try:
        return tuple(map(str, narwhals.from_native(table).columns))
    except narwhals.exceptions.DuplicateError:
        raise InputError("a data frame has duplicate column names; rename its columns") from None


def _get_float_values(table: Any) -> np.ndarray:
    """Return no rows for a table that is not numeric, which a later check rejects."""
    try:
        return np.asarray(table, np.float64)
    except TypeError, ValueError:
        return np.empty((0, 0))


def column_order(
    own: Features, wanted: Features, source: str, other: str, allow_extra: bool = False
) -> np.ndarray | None:
    """The columns of `source` that are the features of `other`, or None if they are in place already.

    Whatever both sides know must agree. Without names on both, columns go by position.
    """
    if own == wanted:
        return None
    if own.cut and wanted.cut and own.cut != wanted.cut and not (allow_extra and _are_named(own, wanted)):
        raise InputError(f"{source} has {own.cut}, but {other} has {wanted.cut}; cut them alike")
    if _are_named(own, wanted):
        for spell in (str, normalize_text):
            ours, theirs = ([spell(name) for name in side.names or ()] for side in (own, wanted))
            if ours == theirs:
                return None
            place = {name: column for column, name in enumerate(ours)}
            odd = sorted(set(theirs) - set(ours) if allow_extra else set(theirs) ^ set(ours))
            counts = Counter(ours + theirs)
            if not odd and all(counts[name] == 2 for name in theirs):
                steps = np.arange(own.window or 1)[:, None] * len(ours)
                return (steps + np.array([place[name] for name in theirs])).ravel()
        if not (own.is_numbered or wanted.is_numbered):
            raise InputError(
                f"{source} and {other} have different columns "
                f"({', '.join(map(repr, odd[:5])) or 'a name is repeated'}); rename or choose them "
                "(--columns, --ignore), or go by position without names (--header no)"
            )
    if own.width != wanted.width:
        raise InputError(f"{source} has {own.width} features, but {other} has {wanted.width}")
    return None


def common_features(parts: Sequence[tuple[str, Features]]) -> Features:
    """The features of the first source that says most about them, once all others are seen to match."""
    other, common = max(
        parts, key=lambda part: (bool(part[1].cut), not part[1].is_numbered, bool(part[1].names))
    )
    plain = [part for part in parts if not part[1].cut and part[1].names]
    if common.cut and plain:  # tables of samples that their owners cut must still agree with each other
        first, named = plain[0]
        for source, own in plain:
            if column_order(own, named, source, first) is not None:
                raise InputError(
                    f"{source} and {first} order their columns differently, and {other} names none"
                )
    moved = [source for source, own in parts if column_order(own, common, source, other) is not None]
    nameless = [source for source, own in parts if not own.names]
    if moved and nameless:
        raise InputError(
            f"{moved[0]} and {other} order their columns differently, so the order of {nameless[0]}, "
            "which names none, is unknown; name its columns, or give all one order"
        )
    return common


def unmasked(values: Any, source: str = "X") -> Any:
    """Refuse a masked array, or a list of masked rows, with any gap: NumPy would use what lies under it."""
    for part in values if isinstance(values, list | tuple) else [values]:
        if isinstance(part, np.ma.MaskedArray) and part.mask.any():
            raise InputError(
                f"{source} has masked entries, which are missing; fill them, or leave those rows out"
            )
    return values


def _are_named(own: Features, wanted: Features) -> bool:
    return bool(own.names and wanted.names) and own.window == wanted.window
