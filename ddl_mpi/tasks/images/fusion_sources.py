"""The sources of a fusion: checked against each other, and brought to one number type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.network.hosting import hosted_nodes
from ddl_mpi.readers.pixels import Picture, to_values, white_level
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.filling import without_gaps
from ddl_mpi.tasks.images.inputs import PictureLike, describe_size, load_picture, name_of, split_picture

MAX_HOSTED_PIXELS = 250_000_000
_SAME_UNITS_RATIO = 8  # of peaks; 12-bit values beside 8-bit ones are further apart


class Facts(NamedTuple):
    """All that the ranks tell each other about a source, outside the network."""

    name: str
    shape: tuple[int, ...]
    pages: int
    dtype: np.dtype
    max_value: int | None
    is_grey: bool
    peak: float
    """The largest magnitude, with the dtype's white as 1."""
    mark: float | None
    has_mask: bool
    has_gaps: bool

    @property
    def white(self) -> float:
        return self.max_value or white_level(self.dtype)


def load_sources(
    sources: Sequence[PictureLike], patch: int, world: World
) -> tuple[list[Picture], list[Facts], Picture]:
    """The hosted nodes' pictures, the facts of all nodes', and a result that has no data yet.

    No-data is interpolated in the pictures' values, and their `masked` says where it is.
    """
    if len(sources) == 1:
        with world.together():
            whole, name = load_picture(sources[0], "the source", patch), name_of(sources[0], "the source")
        if whole.pages == 1 and whole.channels in (1, 3):
            raise InputError(f"{name} is one grey or colour picture; fusion needs two or more sources")
        sources = split_picture(whole, whole.pages if whole.pages > 1 else whole.channels)
    if not sources:
        raise InputError("fusion needs two or more sources")
    pictures, mine = [], []
    with world.together():
        hosted = hosted_nodes(len(sources), world)
        for node in hosted:
            picture, name = (
                load_picture(sources[node], f"source {node}", patch),
                name_of(sources[node], f"source {node}"),
            )
            shape = picture.values.shape
            if len(hosted) * math.prod(shape[:2]) > MAX_HOSTED_PIXELS:
                raise InputError(
                    f"{len(hosted)} sources of {describe_size(shape)} pixels are past the limit of "
                    f"{MAX_HOSTED_PIXELS:,} in one process; spread them over ranks with mpirun"
                )
            values = without_gaps(picture)
            pictures.append(replace(picture, values=values, mark=None, masked=picture.no_data))
            is_grey = bool((values == values[..., :1]).all())  # thermal cameras often save grey as RGB
            peak = max(float(values.max()), -float(values.min())) / white_level(values.dtype)
            marks = picture.mark, picture.masked is not None, picture.no_data is not None
            mine.append(
                Facts(name, shape, picture.pages, values.dtype, picture.max_value, is_grey, peak, *marks)
            )
    facts = [fact for rank in world.allgather(mine) for fact in rank]
    _require_alike(facts)
    dtype, gains = _common_type(facts)
    max_value = None if dtype.kind == "f" else max(facts, key=lambda fact: fact.white).max_value
    pictures = [
        _converted(picture, dtype, max_value, gains[node])
        for node, picture in zip(hosted, pictures, strict=True)
    ]
    blank = _blank_result(pictures[0], facts)
    peaks = [
        fact.peak * white_level(fact.dtype) * gain / white_level(dtype)
        for fact, gain in zip(facts, gains, strict=True)
    ]
    return pictures, [fact._replace(peak=peak) for fact, peak in zip(facts, peaks, strict=True)], blank


def _require_alike(facts: list[Facts]) -> None:
    first, fullest = facts[0], max(facts, key=lambda fact: fact.shape[2])
    for fact in facts:
        if fact.shape[:2] != first.shape[:2]:
            sizes = describe_size(fact.shape), describe_size(first.shape)
            raise InputError(f"{fact.name} is {sizes[0]} pixels, but {first.name} is {sizes[1]}")
        if fact.shape[2] not in (1, fullest.shape[2]):
            raise InputError(
                f"{fact.name} has {fact.shape[2]} bands, but {fullest.name} has {fullest.shape[2]}"
            )
        if fact.dtype.kind == "f" and fact.peak > 2 and any(other.dtype.kind != "f" for other in facts):
            raise InputError(
                f"{fact.name} holds floats up to {fact.peak:g}; beside integers, white must be 1"
            )


def _common_type(facts: list[Facts]) -> tuple[np.dtype, list[float]]:
    """The result's type, and the factor for each source's values.

    Integers keep their values if their types are equally wide or their peaks are alike, unless a file
    declares its white level. Otherwise white becomes the deepest source's white.
    """
    dtype = np.result_type(*(fact.dtype for fact in facts))
    whites = [fact.white for fact in facts]
    peaks = [fact.peak * white_level(fact.dtype) for fact in facts if fact.peak] or [1]
    if any(fact.dtype.kind == "f" for fact in facts):
        return dtype, [1 / white for white in whites]
    is_alike = len({fact.dtype.itemsize for fact in facts}) == 1 or max(peaks) <= _SAME_UNITS_RATIO * min(
        peaks
    )
    if is_alike and not any(fact.max_value for fact in facts):
        return dtype, [1.0] * len(facts)
    return dtype, [max(whites) / white for white in whites]


def _converted(picture: Picture, dtype: np.dtype, max_value: int | None, gain: float) -> Picture:
    if picture.values.dtype == dtype and gain == 1:
        return picture
    alpha = None if picture.alpha is None else to_values(picture.alpha / picture.white, dtype, max_value)
    values = to_values(picture.values * (gain / white_level(dtype)), dtype)
    return replace(picture, values=values, alpha=alpha, max_value=max_value)


def _blank_result(first: Picture, facts: list[Facts]) -> Picture:
    """Stored like the first source. No-data is the first mark that there is, else a mask or NaN."""
    dtype, (shape, pages) = first.values.dtype, max((fact.shape, fact.pages) for fact in facts)
    has_gaps = any(fact.has_gaps for fact in facts)
    mark = next((fact.mark for fact in facts if fact.mark is not None), None) if has_gaps else None
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    blank = np.nan if dtype.kind == "f" and has_gaps else 0
    if mark is not None and not float(limits.min) <= mark <= float(limits.max):
        mark = None
    needs_mask = any(fact.has_mask for fact in facts) or (has_gaps and mark is None and dtype.kind != "f")
    stored = first
    if (first.values.shape, first.pages) != (shape, pages):
        alpha = None if first.alpha is None else np.atleast_3d(first.alpha)[..., 0]
        stored = Picture(first.values, alpha, max_value=first.max_value)
    values = np.broadcast_to(dtype.type(blank if mark is None else mark), shape)
    masked = np.array(has_gaps) if needs_mask else None
    return replace(stored, values=values, pages=pages, mark=mark, masked=masked)
