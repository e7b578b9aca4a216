"""Estimating Poisson noise in images that are mostly dark, such as star fields and fluorescence.

Medians and quantiles of such an image describe only its background. The mean variance of the 3 x 3 windows
that hold a given number of photons is proportional to that number, however small it is.
"""

import math

import numpy as np

from ddl_mpi.tasks.images.noise import LEAST_NOISE, PoissonNoise

_MAX_WINDOWS = 2**21  # bounds the time and memory; a larger image is sampled
_MIN_WINDOWS = 50  # per bin: windows overlap, so their mean variance is then good to about a third
_MIN_VARIANCE_RATIO = 1.5  # over the background's; below it the slope is mostly sampling error
_MAX_CURVATURE_RATIO = 1.7  # of curvature to variance: 1 for white noise, and 2 or more for drawings
_SLOPE_TOLERANCE = 1.5  # the factor within which a bin's slope agrees with the gain
_MIN_OCTAVES = 5  # of agreement; the detail of smooth spots agrees over fewer
_MIN_SLOPE_FRACTION = 0.4  # of the gain: sampling error leaves a bin more
_MAX_MISSING_PIXELS = 20  # expected above the image's maximum; bins of chance clusters predict a few
_MIN_BRIGHT_COUNT = 2  # photons per pixel, from which a window's variance is about chi-squared
_CHI_SQUARED_QUANTILES = 0.1015, 0.4549  # the lower quartile and the median, for one degree of freedom
_MAX_STEP_RATIO = 4  # of the measured gain to the step: edges raise even the lower quantiles


def estimate_low_count_poisson(pixels: np.ndarray) -> PoissonNoise | None:
    """Return None unless the image is dark, and its noise variance grows linearly with brightness.

    `pixels` is H x W x C, from 0 to 1, with NaN for no-data.
    """
    statistics = _measure_windows(pixels)
    statistics = statistics[:, np.isfinite(statistics[0])]
    if not statistics.size or np.median(statistics[0]) > 0.5:
        return None
    return _fit_variance_line(pixels, statistics) or _match_count_step(pixels, statistics)


def _fit_variance_line(pixels: np.ndarray, statistics: np.ndarray) -> PoissonNoise | None:
    """Take the gain from the slopes between the background and bins of brighter windows."""
    levels = statistics[0]
    background = statistics[:, levels <= np.median(levels)].mean(axis=1, dtype=np.float64)
    is_foreground = (levels > background[0] + LEAST_NOISE) & (levels < 1)  # 1 is saturation, without noise
    excess = statistics[:, is_foreground] - background[:, None]
    # One bin per octave of brightness, so that rare bright pixels get bins of their own.
    _, bins, counts = np.unique(np.frexp(excess[0])[1], return_inverse=True, return_counts=True)
    means = np.array([np.bincount(bins, row) / counts for row in excess])
    (level, variance, curvature), counts = means[:, counts >= _MIN_WINDOWS], counts[counts >= _MIN_WINDOWS]
    significant = np.flatnonzero(variance > (_MIN_VARIANCE_RATIO - 1) * background[1] + LEAST_NOISE**2)
    if not len(significant):
        return None
    slopes = variance / level
    gain = float(np.median(slopes[significant]))
    noise = PoissonNoise.from_fit(pixels, gain, float(background[0] - background[1] / gain))
    # The variance of clipped Gaussian noise and of quantisation stops growing.
    if slopes[significant[len(significant) // 2] :].min() < _MIN_SLOPE_FRACTION * gain:
        return None
    # Without read noise, no value lies far below one photon. Those of an antialiased drawing do.
    if not background[1] and pixels.min(initial=1, where=pixels > 0) < gain / _MAX_STEP_RATIO:
        return None
    # Bright sources follow the line over many octaves. Faint ones need other evidence.
    if np.sum(np.abs(np.log(slopes[significant] / gain)) < math.log(_SLOPE_TOLERANCE)) >= _MIN_OCTAVES:
        return noise
    ratios = curvature[significant] / variance[significant]
    is_white = np.average(ratios, weights=counts[significant]) < _MAX_CURVATURE_RATIO
    has_tail = _has_poisson_tail(noise, level + background[0], counts)
    return noise if is_white and has_tail and not _is_clipped_background(pixels, gain, level[-1]) else None


def _match_count_step(pixels: np.ndarray, statistics: np.ndarray) -> PoissonNoise | None:
    """Test whether the step between pixel values is one photon, as it is without read noise.

    This finds bright objects with sharp edges, which distort mean variances but not their lower quantiles.
    """
    step = float(np.nanmin(np.diff(np.unique(pixels[::2, ::2])), initial=1))
    levels, variances, _ = statistics[:, (statistics[0] > _MIN_BRIGHT_COUNT * step) & (statistics[0] < 1)]
    if step < LEAST_NOISE or len(levels) < _MIN_WINDOWS or np.median(statistics[0]) > step:
        return None
    ratios = np.quantile(variances / (levels * step), (0.25, 0.5)) / _CHI_SQUARED_QUANTILES
    is_match = ratios.min() > _MIN_SLOPE_FRACTION and ratios.max() < _MAX_STEP_RATIO
    return PoissonNoise(step, 0.0) if is_match else None


def _has_poisson_tail(noise: PoissonNoise, levels: np.ndarray, counts: np.ndarray) -> bool:
    """Whether `counts` pixels of mean `levels` could all stay within the image's maximum.

    Thin diagonal lines have the spectrum of white noise, but all their pixels are equally bright.
    """
    from scipy.special import pdtrc

    max_photons = math.ceil((1 - noise.dark) / noise.gain - 0.25)  # the gain may be a little too low
    return bool(counts @ pdtrc(max_photons, (levels - noise.dark) / noise.gain) < _MAX_MISSING_PIXELS)


def _is_clipped_background(pixels: np.ndarray, gain: float, max_level: float) -> bool:
    """Whether all evidence could be Gaussian noise that was clipped at zero, which is as skewed as photons.

    Its apparent gain is about its sigma. Unlike photons, it also takes values between zero and the gain.
    """
    zero_count = np.count_nonzero(pixels == 0)
    fractional_count = np.count_nonzero(pixels < gain / 2) - zero_count
    return bool(max_level < 2 * gain and zero_count > fractional_count > 0.1 * np.count_nonzero(pixels > 0))


def _measure_windows(pixels: np.ndarray) -> np.ndarray:
    """Return the mean, variance and curvature (3 x N) of 3 x 3 windows. Windows with no-data are NaN.

    The variance is the energy of the second difference along both axes (Immerkaer 1996), and the curvature
    that along one axis. Both are scaled to equal the variance of white noise.
    """
    step = math.ceil(math.sqrt(pixels.size / _MAX_WINDOWS))

    def filter_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sum and second difference of three rows, transposed."""
        outer, middle = values[:-2:step] + values[2::step], values[1:-1:step]
        return (outer + middle).swapaxes(0, 1), (outer - 2 * middle).swapaxes(0, 1)

    (total, across), (down, both) = map(filter_rows, filter_rows(pixels))
    return np.array([total / 9, both**2 / 36, (across**2 + down**2) / 36]).reshape(3, -1)
