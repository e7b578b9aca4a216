"""What callers pass as a picture: a file or an array, checked and brought to a working scale."""

from dataclasses import dataclass, replace
from functools import reduce
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.patches import require_one_patch
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.readers.pixels import Picture, require_readable_size

PictureLike = str | PathLike[str] | np.ndarray | Picture


def name_of(given: PictureLike, role: str) -> str:
    return str(given) if isinstance(given, str | PathLike) else role


def load_picture(given: PictureLike, role: str, patch: int = 1, finite: bool = True) -> Picture:
    name = name_of(given, role)
    if isinstance(given, str | PathLike):
        picture = read_picture(Path(given))
    elif isinstance(given, Picture):
        picture = given
    else:
        values = np.asarray(given)
        if values.ndim not in (2, 3) or not values.size or values.dtype.kind not in "buif":
            raise InputError(f"{name} must be H x W or H x W x C numbers, not {values.dtype} {values.shape}")
        require_readable_size(name, values.size)
        masked = np.atleast_3d(np.ma.getmaskarray(given)) if np.ma.isMaskedArray(given) else None
        picture = Picture(
            np.atleast_3d(values * np.uint8(255) if values.dtype == bool else values), masked=masked
        )
    require_one_patch(picture.values, patch, name)
    if finite and (np.isinf(picture.values) & known_values(picture)).any():
        raise InputError(f"{name} holds infinity; mark such pixels as NaN")
    if finite and not known_values(picture).any():
        raise InputError(f"{name} holds only NaN or no-data")
    return picture


def known_values(picture: Picture) -> np.ndarray:
    """It broadcasts to the values."""
    if picture.no_data is None:
        return np.ones((*picture.values.shape[:2], 1), bool)
    return ~picture.no_data


def split_picture(picture: Picture, parts: int) -> list[Picture]:
    """Its pages or bands, each a picture."""
    masked = None if picture.masked is None else np.broadcast_to(picture.masked, picture.values.shape)
    masks = [None] * parts if masked is None else np.split(masked, parts, axis=2)
    has_page_alphas = picture.alpha is not None and picture.alpha.ndim == 3
    alphas = (
        list(np.moveaxis(np.asarray(picture.alpha), 2, 0)) if has_page_alphas else [picture.alpha] * parts
    )
    template = replace(picture, pages=1, extra_samples=picture.extra_samples if picture.pages > 1 else ())
    return [
        replace(template, values=values.copy(), masked=mask, alpha=alpha)
        for values, mask, alpha in zip(np.split(picture.values, parts, axis=2), masks, alphas, strict=True)
    ]


def with_values(picture: Picture, values: np.ndarray, keep: np.ndarray | None) -> Picture:
    """The picture with new values, apart from those to `keep`. None of them reads as its no-data mark."""
    if picture.mark is not None and abs(picture.mark) < 1e38 and (clash := values == picture.mark).any():
        step = -1 if picture.mark == picture.white else 1
        is_float = values.dtype.kind == "f"
        values[clash] = np.nextafter(values[clash], step * np.inf) if is_float else picture.mark + step
    if keep is not None:
        np.copyto(values, picture.values, where=keep)
    return replace(picture, values=values)


def as_array(picture: Picture) -> np.ndarray:
    """The values: a masked array if the picture has a mask, or uses its no-data mark."""
    if picture.masked is None and (picture.mark is None or picture.no_data is None):
        return picture.values
    return np.ma.masked_array(picture.values, False if picture.no_data is None else picture.no_data)


def as_list(given: Any) -> list[Any]:
    """A lone path or array is a list of one, not a list of letters or rows."""
    return [given] if isinstance(given, str | PathLike | np.ndarray | Picture) else list(given)


def describe_size(shape: tuple[int, ...]) -> str:
    return f"{shape[1]} x {shape[0]}"


def shaped_like(values: np.ndarray, given: Any) -> np.ndarray:
    """Grey results are H x W, unless the caller's array had a channel axis."""
    return values[..., 0] if values.shape[2] == 1 and np.ndim(given) != 3 else values


def brightness(pixels: np.ndarray) -> np.ndarray:
    """The mean over the last axis."""
    return reduce(np.add, np.moveaxis(pixels, -1, 0)) / pixels.shape[-1]  # far faster than mean()


@dataclass(frozen=True)
class Range:
    """Maps a picture's own range to 0 to 1, so that no setting depends on its depth or units."""

    low: float
    span: float
    dtype: np.dtype

    @classmethod
    def of(cls, values: np.ndarray, known: np.ndarray | None = None) -> Range:
        if known is not None and not known.all():
            values = values[np.broadcast_to(known, values.shape)]
        low = float(values.min())
        return cls(low, float(values.max()) - low, values.dtype)

    @property
    def _precision(self) -> np.dtype:
        return np.result_type(self.dtype, np.float32)

    def to_pixels(
        self, values: np.ndarray, known: np.ndarray | bool = True, blank: float = np.nan
    ) -> np.ndarray:
        """Values that are not `known` become `blank`."""
        pixels = np.full(values.shape, blank * (self.span or 1), self._precision)
        np.subtract(values, self.low, out=pixels, where=known, dtype=self._precision)
        pixels /= self.span or 1
        return pixels.astype(np.float32, copy=False)

    def to_floats(self, pixels: np.ndarray) -> np.ndarray:
        """Return `pixels` clipped to the range and in the image's units, but not rounded."""
        values = pixels.clip(0, 1).astype(self._precision, copy=False)
        values *= self.span
        values += self.low
        return values

    def to_values(self, pixels: np.ndarray) -> np.ndarray:
        values = self.to_floats(pixels)
        return (values if self.dtype.kind == "f" else np.rint(values, out=values)).astype(self.dtype)
