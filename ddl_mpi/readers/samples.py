"""Samples from a user's file, whatever its format, and the choices that say how to read it."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features, column_order, common_features
from ddl_mpi.storage.datasets import require_holdable
from ddl_mpi.storage.shards import MAX_FEATURES

MAX_SAMPLES = 2**28
LABEL_NAMES = ("label", "labels", "class", "target")

_BLOCK_VALUES = 2**22


@dataclass(frozen=True)
class Reading:
    """The fields are the options of `cli.inputs`, apart from the last three."""

    samples: str | None = None
    array: str | None = None
    columns: Sequence[str] = ()
    ignore: Sequence[str] = ()
    label: str | None = None
    label_file: Path | None = None
    by: str | None = None
    by_exact: bool = False
    header: bool | None = None
    decimal: str | None = None
    drop_missing: bool = False
    allow_missing: bool | None = None
    """Whether gaps stay, as NaN. It is None for a command that has no such option."""
    window: int | None = None
    each_column: bool = False
    patch: int | None = None
    """Without it, a whole picture is one sample."""
    step: int | None = None
    keep_mean: bool = False
    like: Features | None = None
    """Those of a dictionary or a model. Samples are cut as its own were, unless an option says otherwise."""
    needs_labels: bool = False
    usual_array: str | None = None
    """The array to take from a file with several, if it has one of this name."""

    @property
    def width(self) -> int | None:
        return self.like.width if self.like else None


@dataclass(frozen=True)
class Samples:
    source: str
    count: int
    features: Features
    dtype: np.dtype
    blocks: Callable[[], Iterator[np.ndarray]]
    """The rows in order, a few megabytes at a time."""
    notes: tuple[str, ...] = ()
    """How the file was read, for the user."""
    labels: np.ndarray | None = None
    groups: np.ndarray | None = None
    raw_bytes_each: float = 0.0
    """Each sample's share of the pixels or readings that it was cut from, or 0 if it was not cut."""

    def __post_init__(self) -> None:
        require_within_limits(self.source, self.count, self.width)

    @classmethod
    def of_rows(cls, source: str, rows: np.ndarray, labels: np.ndarray | None = None) -> Samples:
        """Rows that are in memory already, with unnamed features."""
        return cls(
            source, len(rows), Features(rows.shape[1]), rows.dtype, lambda: iter([rows]), labels=labels
        )

    @property
    def width(self) -> int:
        return self.features.width

    def whole(self) -> np.ndarray:
        require_holdable(self.source, self.count * self.width)
        rows, start = np.empty((self.count, self.width), self.dtype), 0
        for block in self.blocks():
            rows[start : start + len(block)] = block
            start += len(block)
        return rows

    def summary(self) -> str:
        classes = "" if self.labels is None else f" in {len(np.unique(self.labels))} classes"
        return "; ".join(
            [f"{self.source}: {self.count:,} samples of {self.width} features{classes}", *self.notes]
        )


def require_within_limits(source: str, count: int, width: int) -> None:
    for size, limit, what in ((width, MAX_FEATURES, "features"), (count, MAX_SAMPLES, "samples")):
        if size > limit:
            raise InputError(f"{source} gives {size:,} {what}; the limit is {limit:,}")


def spans(count: int, width: int) -> Iterator[slice]:
    """The rows of each block."""
    length = max(1, _BLOCK_VALUES // max(1, width))
    return (slice(start, min(start + length, count)) for start in range(0, count, length))


def in_columns(source: str, rows: int, columns: int, reading: Reading, labels: int | None) -> bool:
    """Whether a matrix has one sample per column. That is never guessed from its shape."""
    if reading.samples:
        return reading.samples == "columns"
    if labels is not None:
        return labels == columns != rows
    if reading.width and not reading.window:
        if rows == reading.width != columns:
            raise InputError(
                f"{source} is {rows} x {columns}, but samples must have {reading.width} features; "
                "if each column is a sample, pass --samples columns"
            )
    elif columns > 2 * max(rows, 16):
        raise InputError(
            f"{source} is {rows} x {columns}, so it seems to have one sample per column; pass "
            f"--samples columns, or --samples rows if it is {rows} samples of {columns} features"
        )
    return False


def as_labels(values: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, so that 3, 3.0 and "3" from different files are one class."""
    if values.dtype.kind == "f":
        is_whole = np.isfinite(values).all() and (np.abs(values) < 2**53).all() and not (values % 1).any()
        return values.astype(np.int64) if is_whole else values
    if values.dtype.kind in "biu":
        return values.astype(np.int64)
    distinct, places = np.unique(values.astype(str), return_inverse=True)
    # macOS spells accents differently in folder names.
    distinct = np.array([unicodedata.normalize("NFC", text.strip()) for text in distinct], str)
    try:
        numbers = [int(text.removesuffix(".0")) for text in distinct]
        if [str(number) for number in numbers] == [text.removesuffix(".0") for text in distinct]:
            return np.array(numbers, np.int64)[places]
    except ValueError, OverflowError:
        pass
    return distinct[places]


def checked(samples: Samples, place: Callable[[int, int], str], reading: Reading) -> Samples:
    """Samples whose blocks fail at a missing value, unless it may stay or its sample is to be dropped."""
    if reading.drop_missing and reading.allow_missing:
        raise InputError("pass --drop-missing or --allow-missing, not both")

    def blocks() -> Iterator[np.ndarray]:
        start = 0
        for block in samples.blocks():
            is_bad = np.isinf(block) if reading.allow_missing else ~np.isfinite(block)
            if is_bad.any():
                row, column = np.argwhere(is_bad)[0]
                is_gap = np.isnan(block[row, column])
                what = "missing (empty or NaN)" if is_gap else "infinite"
                keep = " keep gaps with --allow-missing," if is_gap and reading.allow_missing is False else ""
                raise InputError(
                    f"{place(start + int(row), int(column))}: the value is {what}; fill it in,{keep} or "
                    "leave out such samples with --drop-missing or the column with --ignore"
                )
            start += len(block)
            yield block

    return samples if reading.drop_missing else replace(samples, blocks=blocks)


def without_missing(samples: Samples) -> Samples:
    def complete(block: np.ndarray) -> np.ndarray:
        return np.isfinite(block).all(axis=1)

    keep = np.concatenate([np.empty(0, bool), *map(complete, samples.blocks())])
    if keep.all():
        return samples
    if not keep.any():
        raise InputError(f"every sample of {samples.source} has a missing value; see --ignore")
    return replace(
        samples,
        count=int(keep.sum()),
        blocks=lambda: (block[complete(block)] for block in samples.blocks()),
        labels=None if samples.labels is None else samples.labels[keep],
        groups=None if samples.groups is None else samples.groups[keep],
        notes=(*samples.notes, f"dropped {np.count_nonzero(~keep):,} with missing values"),
    )


def aligned(samples: Samples, features: Features, other: str, allow_extra: bool = False) -> Samples:
    """The samples with the features of `other`, in its order."""
    order = (
        column_order(samples.features, features, samples.source, other, allow_extra)
        if samples.count
        else None
    )
    if order is None:
        return replace(samples, features=features)
    return replace(
        samples, features=features, blocks=lambda: (block.take(order, axis=1) for block in samples.blocks())
    )


def all_aligned(parts: Sequence[Samples]) -> list[Samples]:
    filled = [part for part in parts if part.count] or parts[:1]
    features = common_features([(part.source, part.features) for part in filled])
    return [aligned(part, features, "the other files") for part in parts]


def joined(parts: Sequence[Samples], source: str | None = None) -> Samples:
    """Several files' samples, one after the other."""
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in all_aligned(parts) if part.count] or parts[:1]

    def column(what: str) -> np.ndarray | None:
        found = [getattr(part, what) for part in parts]
        lacking = [part.source for part, values in zip(parts, found, strict=True) if values is None]
        if 0 < len(lacking) < len(parts):
            raise InputError(f"{lacking[0]} has no {what}, but other files have")
        return None if lacking else as_labels(np.concatenate(found))

    return Samples(
        source or f"{len(parts)} files",
        sum(part.count for part in parts),
        parts[0].features,
        np.result_type(*{part.dtype for part in parts}),
        lambda: (block for part in parts for block in part.blocks()),
        tuple(dict.fromkeys(note for part in parts for note in part.notes))[:8],
        column("labels"),
        column("groups"),
        sum(part.count * part.raw_bytes_each for part in parts) / max(1, sum(part.count for part in parts)),
    )
