"""A picture in memory, whatever file or array it came from."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ddl_mpi.errors import InputError

MAX_VALUES = 200_000_000  # pixels times channels: a colour photograph of 66 megapixels
ORIENTATION_TAG = 274


@dataclass(frozen=True)
class Picture:
    """`values` is H x W x C in the file's own number type and units, page after page along C.

    `alpha` is H x W, or H x W x pages if it differs between the pages.
    """

    values: np.ndarray
    alpha: np.ndarray | None = None
    colour_profile: bytes | None = None
    pages: int = 1
    mark: float | None = None
    """The value that stands for no data, as NaN always does."""
    masked: np.ndarray | None = None
    """Where there is no data, whatever the value. It broadcasts to `values`."""
    max_value: int | None = None
    """The white level, if the file declares one below the dtype's maximum: 4095 for 12 bits in uint16."""
    # How the file was stored. In `values`, zero is black and alpha is not premultiplied.
    zero_is_white: bool = False
    extra_samples: tuple[int, ...] = ()
    """A TIFF's ExtraSamples tag: the kind of each sample, alpha included, after the grey or RGB ones."""
    lossy: bool = False

    @property
    def channels(self) -> int:
        """Of one page."""
        return self.values.shape[2] // self.pages

    @property
    def white(self) -> float:
        """The value of white, and of opaque alpha."""
        return float(self.max_value or white_level(self.values.dtype))

    @cached_property
    def no_data(self) -> np.ndarray | None:
        """H x W x C, or None if every value is known."""
        gaps = np.isnan(self.values) if self.masked is None else np.isnan(self.values) | self.masked
        if self.mark is not None and abs(self.mark) > 1e38:  # the largest float, often spelled rounded
            gaps |= self.values * np.sign(self.mark) >= abs(self.mark) * (1 - 1e-5)
        elif self.mark is not None:
            gaps |= self.values == self.mark
        return gaps if gaps.any() else None

    @property
    def pixels(self) -> np.ndarray:
        """A float32 copy, in which an integer file's white is 1 and no-data is NaN."""
        if self.no_data is None:
            return to_pixels(self.values, self.white)
        return np.where(self.no_data, np.nan, to_pixels(np.where(self.no_data, 0, self.values), self.white))

    def broadcast_alpha(self) -> np.ndarray:
        """Return the alpha of each value, in a shape that broadcasts to `values`. Without alpha, opaque."""
        alpha = np.atleast_3d(self.white if self.alpha is None else self.alpha)
        return alpha if alpha.shape[2] == 1 else np.repeat(alpha, self.channels, axis=2)

    def scale_to_dtype(self) -> Picture:
        """Return the image with white at the dtype's maximum, for a format that cannot store `max_value`."""
        if self.max_value is None:
            return self

        def scale(values: ArrayLike) -> np.ndarray:
            return to_values(np.divide(values, self.white), self.values.dtype)

        alpha = None if self.alpha is None else scale(self.alpha)
        mark = None if self.mark is None or self.no_data is None else float(scale([self.mark])[0])
        return replace(self, values=scale(self.values), alpha=alpha, mark=mark, max_value=None)

    def interleaved(self, alpha_index: int | None = None) -> list[np.ndarray]:
        """The pages as files store them, H x W if they have one channel. Alpha is last by default."""
        pages = np.split(self.values, self.pages, axis=2)
        if self.alpha is not None:
            index = self.channels if alpha_index is None else alpha_index
            alphas = np.broadcast_to(np.atleast_3d(self.alpha), (*self.values.shape[:2], self.pages))
            pages = [np.insert(page, index, alphas[..., number], axis=2) for number, page in enumerate(pages)]
        return [np.ascontiguousarray(page[..., 0] if page.shape[2] == 1 else page) for page in pages]


def white_level(dtype: np.dtype) -> float:
    return float(np.iinfo(dtype.str).max) if np.issubdtype(dtype, np.integer) else 1.0


def to_pixels(values: np.ndarray, white: float | None = None) -> np.ndarray:
    return np.divide(values, white or white_level(values.dtype), dtype=np.float32, order="C")


def to_values(pixels: np.ndarray, dtype: np.dtype | type, white: float | None = None) -> np.ndarray:
    """The inverse of `to_pixels`: integers are rounded and clipped."""
    if not np.issubdtype(dtype, np.integer):
        return pixels.astype(dtype)
    limits = np.iinfo(np.dtype(dtype).str)
    white = white or limits.max
    scaled = np.multiply(pixels, white, dtype=np.float32 if limits.bits <= 16 else np.float64)
    return np.rint(scaled, out=scaled).clip(limits.min, white, out=scaled).astype(dtype)


def require_readable_size(name: str | Path, values: int) -> None:
    if values > MAX_VALUES:
        raise InputError(f"{name} is too large: the limit is {MAX_VALUES:,} values (pixels times channels)")


def upright(values: np.ndarray, orientation: int) -> np.ndarray:
    values = values.swapaxes(0, 1) if orientation in (5, 6, 7, 8) else values
    return values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]


def join_pages(
    path: Path, pages: list[np.ndarray], alpha_index: int | None, max_value: int | None, **storage: Any
) -> Picture:
    """Stack H x W x C pages into one image. `alpha_index` is the channel that holds each page's alpha."""
    if any(page.shape != pages[0].shape for page in pages):
        raise InputError(f"the pages of {path} differ in size, type or transparency; save each on its own")
    alpha = None
    if alpha_index is not None:
        alpha = np.dstack([page[..., alpha_index] for page in pages])
        alpha = alpha[..., 0].copy() if (alpha == alpha[..., :1]).all() else alpha
        pages = [np.delete(page, alpha_index, axis=2) for page in pages]
    values = np.ascontiguousarray(np.dstack(pages))
    max_value = None if max_value == white_level(values.dtype) else max_value
    return Picture(values, alpha, pages=len(pages), max_value=max_value, **storage)
