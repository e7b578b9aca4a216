"""Conserving flux, the sum of the pixel values, through denoising and through rounding to integers."""

import math

import numpy as np

from ddl_mpi.tasks.images.pyramid import blur

# Sigmas are in pixels. The flux correction averages about 900 pixels, so it adds 0.1% of the noise variance.
_FLUX_SIGMA = 6
_SPECKLE_SIGMAS = 1, 2, 4  # the octaves below `_FLUX_SIGMA`
_MIN_PHOTONS = 8  # under a kernel, for a signal-to-noise ratio of about 3
_SPOT_SIGMA = 1.2  # of a critically sampled point source
_SPOT_DEVIANCE = 16  # four standard deviations
_UNIFORM_FRACTION = 1e-3  # of the local mean: spreads photons evenly where the estimate is zero
_EPSILON = 1e-12  # photons
# Row, column and weight in Bayer's order. A fixed preference spaces photons evenly in smooth regions.
_QUADRANTS = (0, 0, 1.6), (1, 1, 1.4), (0, 1, 1.2), (1, 0, 1.0)


def correct_photon_estimate(counts: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Return `estimate` with the local and total flux of `counts`, and without its low-count artefacts.

    Both are H x W, in photons. NaN in `counts` marks no-data, which neither gives nor receives flux.
    Below one photon per pixel, the Anscombe transform overstates the noise and patch matching prefers empty
    patches. The estimate then has speckle, and lacks faint spots and much of the flux.
    """
    is_known = ~np.isnan(counts)
    estimate = _smooth_speckle(estimate.clip(0))
    counts = np.where(is_known, counts, estimate)
    return _restore_flux(counts, _restore_spots(counts, estimate), is_known)


def _count_kernel_pixels(sigma: float) -> float:
    """Return the size of the plain mean that reduces noise as much as a Gaussian kernel."""
    return 4 * math.pi * sigma**2


def _smooth_speckle(estimate: np.ndarray) -> np.ndarray:
    """Blur at each scale at which a kernel covers too few photons to show any detail."""
    for sigma in _SPECKLE_SIGMAS:
        blurred_part = estimate * np.exp(-blur(estimate, sigma) * _count_kernel_pixels(sigma) / _MIN_PHOTONS)
        estimate = estimate - blurred_part + blur(blurred_part, sigma)
    return estimate


def _restore_spots(counts: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Add the smoothed residual where photons cluster significantly above the estimate and their surround."""
    from scipy.special import kl_div

    observed, estimated = blur(counts, _SPOT_SIGMA), blur(estimate, _SPOT_SIGMA)
    expected = np.maximum(estimated, blur(counts, _FLUX_SIGMA)).clip(_EPSILON)
    deviance = 2 * _count_kernel_pixels(_SPOT_SIGMA) * kl_div(np.maximum(observed, expected), expected)
    weight = (2 * blur((deviance > _SPOT_DEVIANCE).astype(np.float32), _SPOT_SIGMA)).clip(max=1)
    return (estimate + weight * (observed - estimated)).clip(0)


def _restore_flux(counts: np.ndarray, estimate: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Spread each pixel's residual over the known pixels near it, in proportion to `estimate`."""
    from scipy.ndimage import gaussian_filter

    def smooth(values: np.ndarray) -> np.ndarray:
        return gaussian_filter(values, _FLUX_SIGMA)  # conservation needs a symmetric filter, unlike `blur`

    weights = (estimate + _UNIFORM_FRACTION * blur(np.abs(counts), _FLUX_SIGMA) + _EPSILON) * is_known
    return estimate + weights * smooth((counts - estimate) * is_known / smooth(weights).clip(_EPSILON**2))


def round_conserving_sums(values: np.ndarray) -> np.ndarray:
    """Round H x W `values` up or down, so that each block of a quadtree keeps its sum to within 1.

    Each block's rounded sum is apportioned to its four quadrants by the largest weighted remainder.
    """
    if values.size == 1:
        return np.rint(values)
    height, width = values.shape
    floors = np.floor(values)
    padded = np.pad(values - floors, ((0, height % 2), (0, width % 2)))
    quotas = round_conserving_sums(
        np.sum([padded[row::2, column::2] for row, column, _ in _QUADRANTS], axis=0)
    )
    scores = [weight * padded[row::2, column::2] for row, column, weight in _QUADRANTS]
    is_rounded_up = np.empty(padded.shape, bool)
    for index, (row, column, _) in enumerate(_QUADRANTS):
        ahead = [other >= scores[index] for other in scores[:index]]  # a tie goes to the earlier quadrant
        ahead += [other > scores[index] for other in scores[index + 1 :]]
        is_rounded_up[row::2, column::2] = np.sum(ahead, axis=0) < quotas
    return floors + is_rounded_up[:height, :width]
