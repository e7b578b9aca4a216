"""Burt and Adelson's pyramids. Sample i of a level lies on sample 2i of the one below."""

from collections.abc import Iterator, Sequence

import numpy as np


def reduce(picture: np.ndarray) -> np.ndarray:
    """Blur with the binomial filter of five taps, and keep every other row and column."""
    for _ in range(2):
        wide = _mirrored(picture, 2, 2)
        picture = (wide[:-4:2] + wide[4::2] + 4 * (wide[1:-3:2] + wide[3:-1:2]) + 6 * wide[2:-2:2]) / 16
        picture = picture.swapaxes(0, 1)
    return np.ascontiguousarray(picture)


def expand(picture: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Interpolate a reduced picture back to the height and width of `shape`."""
    for length in (shape[1], shape[0]):
        picture = picture.swapaxes(0, 1)
        wide = _mirrored(picture, 1, 1)
        if length % 2 == 0:  # the mirror stands half a coarse sample beyond the last one
            wide[-1] = wide[-2]
        result = np.empty_like(picture, shape=(length, *picture.shape[1:]))
        result[::2] = (wide[:-2] + 6 * picture + wide[2:]) / 8
        result[1::2] = ((picture + wide[2:]) / 2)[: length // 2]
        picture = result
    return np.ascontiguousarray(picture)


def _mirrored(picture: np.ndarray, before: int, after: int) -> np.ndarray:
    return np.pad(picture, [(before, after)] + [(0, 0)] * (picture.ndim - 1), mode="reflect")


def details(picture: np.ndarray, levels: int) -> Iterator[np.ndarray]:
    """The Laplacian pyramid: `levels` bands of detail from fine to coarse, then what remains."""
    for _ in range(levels):
        coarse = reduce(picture)
        yield picture - expand(coarse, picture.shape)
        picture = coarse
    yield picture


def collapse(bands: Sequence[np.ndarray]) -> np.ndarray:
    """The picture whose Laplacian pyramid this is."""
    picture = bands[-1]
    for band in reversed(bands[:-1]):
        picture = band + expand(picture, band.shape)
    return picture


def blur(picture: np.ndarray, sigma: float) -> np.ndarray:
    """Nearly a Gaussian blur of a 2-D array, at a cost that does not grow with `sigma`."""
    from scipy.ndimage import gaussian_filter

    if sigma < 4:
        return gaussian_filter(picture, sigma, truncate=3)
    # Reducing and expanding each add a variance of 1.
    return expand(blur(reduce(picture), (sigma**2 - 2) ** 0.5 / 2), picture.shape)
