"""Models of noise: measuring it, and making it equally strong everywhere. Pixels run from 0 to 1."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.patches import window_sums

LEAST_NOISE = 1e-6  # less is rounding
_FLAT_MARGIN = 8  # pixels: more than half a stroke of text
_MEDIAN_OF_NORMAL = 0.67449  # of its magnitude
_BLOCK = 4  # wavelet coefficients along the side of a block that gives one variance
_MEDIAN_OF_BLOCK = 0.9587  # of chi-squared with 16 degrees of freedom, over its mean
_LEVELS = 10
_CLIPPED_SHARE = 0.002
_TABLE_STEPS = 8192


class GaussianNoise(NamedTuple):
    sigma: float
    clipped: tuple[bool, bool] = False, False
    """Whether it was cut off at 0, and at 1."""

    @classmethod
    def of(cls, pixels: np.ndarray, sigma: float) -> GaussianNoise:
        # Clipped noise reaches a bound at least as often as it would from the opposite bound.
        min_fraction = max(_CLIPPED_SHARE, math.erfc(1 / (math.sqrt(2) * max(sigma, LEAST_NOISE))) / 2)

        def is_clipped(bound: int) -> bool:
            at_bound = np.count_nonzero(pixels == bound)
            # Without values close to it, the bound is just one level of discrete data, such as zero photons.
            has_neighbours = np.count_nonzero(np.abs(pixels - bound) <= sigma / 2) > at_bound
            return bool(at_bound - 1 > min_fraction * pixels.size and has_neighbours)

        return cls(sigma, (is_clipped(0), is_clipped(1)))

    def stabilise(self, pixels: np.ndarray) -> np.ndarray:
        """The picture in units in which the noise's standard deviation is 1."""
        return pixels / np.float32(self.sigma)

    def restore(self, cleaned: np.ndarray) -> np.ndarray:
        """The inverse of `stabilise` for a mean. Clipped noise has a mean of its own, which greys black."""
        pixels = cleaned * np.float32(self.sigma)
        if not any(self.clipped):
            return pixels
        return pixels - _biases(self).take((pixels.clip(0, 1) * _TABLE_STEPS + 0.5).astype(np.int32))


@lru_cache(1)
def _biases(noise: GaussianNoise) -> np.ndarray:
    """What clipping has added to evenly spaced means from 0 to 1."""
    true = np.linspace(0, 1 / noise.sigma, _TABLE_STEPS + 1)
    excess = _mean_excess(true)
    lift = noise.clipped[0] * excess - noise.clipped[1] * excess[::-1]
    return (np.interp(true, true + lift, lift) * noise.sigma).astype(np.float32)


def _mean_excess(bound: np.ndarray) -> np.ndarray:
    """The mean of max(0, z - bound), for a standard normal z."""
    tail = np.frompyfunc(math.erfc, 1, 1)(bound / math.sqrt(2)).astype(float) / 2
    return np.exp(-(bound**2) / 2) / math.sqrt(2 * math.pi) - bound * tail


class PoissonNoise(NamedTuple):
    """The variance is gain * (pixel - dark). Read noise lowers `dark`, and a sensor's offset raises it."""

    gain: float
    dark: float

    @classmethod
    def from_fit(cls, pixels: np.ndarray, gain: float, dark: float) -> PoissonNoise:
        """Limit a fitted `dark` to the darkest `pixels`, since `stabilise` clips what lies far below it."""
        return cls(gain, min(dark, float(np.nanquantile(pixels[::3, ::3], 0.01))))

    def stabilise(self, pixels: np.ndarray) -> np.ndarray:
        """The generalised Anscombe transform."""
        return 2 * np.sqrt(((pixels - self.dark) / self.gain + 3 / 8).clip(0))

    def restore(self, cleaned: np.ndarray) -> np.ndarray:
        """Makitalo and Foi's closed form of the unbiased inverse."""
        root = math.sqrt(1.5)
        mean = cleaned.clip(root)
        photons = mean**2 / 4 - 1 / 8 + (root / 4 - (11 / 8 - 5 / 8 * root / mean) / mean) / mean
        return photons * self.gain + self.dark


def estimate_poisson(pixels: np.ndarray) -> PoissonNoise | None:
    """None unless the variance clearly grows with the brightness, and along a line. NaN marks no-data."""
    levels, variances = _variance_by_level(pixels)
    if len(levels) < _LEVELS or levels[0] == levels[-1]:
        return None
    gain, floor = np.polyfit(levels, variances, 1, w=1 / variances).tolist()
    line = gain * levels + floor
    if not 0 < 2 * line[0] < line[-1] or np.log(variances / line).std() > np.log(variances).std() / 3:
        return None
    return PoissonNoise.from_fit(pixels, gain, -floor / gain)


def assume_poisson(pixels: np.ndarray, dark: float) -> PoissonNoise:
    """The gain alone, for a picture whose brightness varies too little to show a line."""
    levels, variances = _variance_by_level(pixels)
    return PoissonNoise(float(np.median(variances / (levels - dark))) if len(levels) else 0.0, dark)


def _variance_by_level(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The median brightness and noise variance of small blocks, in equally large classes of brightness."""
    from pywt import dwt2

    blocks = []
    for plane in np.moveaxis(pixels, 2, 0):
        coarse, (_, _, fine) = dwt2(plane, "db2")
        blocks.append([block_means(part, _BLOCK).ravel() for part in (coarse / 2, fine**2)])
    levels, variances = np.concatenate(blocks, axis=1, dtype=np.float64)
    order = np.argsort(levels, kind="stable")
    order = order[variances[order] > LEAST_NOISE**2]
    classes = np.array_split(order, min(_LEVELS, 1 + len(order) // 8)) if len(order) else []
    levels, variances = (
        np.array([np.median(each[part]) for part in classes]) for each in (levels, variances)
    )
    return levels, variances / _MEDIAN_OF_BLOCK


def block_means(plane: np.ndarray, side: int) -> np.ndarray:
    rows, columns = (length // side for length in plane.shape)
    return plane[: rows * side, : columns * side].reshape(rows, side, columns, side).mean(axis=(1, 3))


def estimate_sigma(pages: list[np.ndarray]) -> float:
    """The median over the channels that are not blank. NaN marks no-data.

    Texture reads as noise. Many bands share theirs, so most of their principal components are free of it.
    """
    sigmas = []
    for page in pages:
        if 3 < page.shape[2] < page[..., 0].size / 4 and not np.isnan(page.min()):
            page = page @ principal_axes(page)[1]
        sigmas += [_plane_sigma(plane) for plane in np.moveaxis(page, 2, 0)]
    if np.isnan(sigmas).all():
        raise InputError("too few known pixels lie side by side to estimate the noise; give sigma")
    return float(np.median([sigma for sigma in sigmas if sigma > LEAST_NOISE] or 0))


def principal_axes(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The variances of the channels' principal components, largest first, and their axes as columns."""
    mean = pixels.mean(axis=(0, 1), dtype=np.float64)
    scatter = sum((centred := line - mean).T @ centred for line in pixels)
    variances, axes = np.linalg.eigh(scatter / math.prod(pixels.shape[:2]))
    return variances[::-1], axes[:, ::-1].astype(np.float32)


def _plane_sigma(plane: np.ndarray) -> float:
    """From the median of the finest diagonal wavelet coefficients (Donoho and Johnstone 1994).

    A flat border or a clipped sky says nothing of the noise, so it is left out, with a margin. In a clean
    drawing that leaves nothing, and all is taken. Haar's wavelet fits between scattered no-data.
    """
    from pywt import dwt2

    level = plane[1:, 1:]
    level = (level == plane[1:, :-1]) & (level == plane[:-1, 1:]) & (level == plane[:-1, :-1])
    flat = np.pad(~window_sums(~level, 2), 1)  # the middles of 3 x 3 equal pixels
    textured = np.where(window_sums(np.pad(flat, _FLAT_MARGIN), 2 * _FLAT_MARGIN + 1), np.nan, plane)
    for part, wavelet, enough in ((textured, "db2", 256), (plane, "db2", 256), (plane, "haar", 4)):
        coefficients = np.abs(dwt2(part, wavelet)[1][2])
        if len(coefficients := coefficients[~np.isnan(coefficients)]) >= enough:
            return float(np.median(coefficients)) / _MEDIAN_OF_NORMAL
    return math.nan
