"""Filling gaps by kriging: the best linear guess from their rims, given the spectrum of their surround.

A patch sees only 8 pixels, but a spectrum sees the direction and period of a whole neighbourhood. So
fences, stripes and edges cross a hole, and both sides have their say.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ddl_mpi.readers.patches import window_sums
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.inputs import brightness
from ddl_mpi.tasks.images.kriging_kernels import GUESSED, POINTS, REACH, add_guesses, squared_distances
from ddl_mpi.tasks.images.pipeline import Progress, map_bands

_TILE = 16
_MARGIN = REACH - _TILE // 2
_RIM = 2
_SEEN = 24  # from a tile's centre, for its spectrum
_PERIOD = 96  # of the transforms
_TILES_AT_ONCE = 4  # their transforms stay in cache

_EDGE = np.hanning(2 * _SEEN + 2)[1:-1] ** 0.25
_TAPER = (np.exp(-squared_distances(_SEEN) / (4 * 10**2)) * np.outer(_EDGE, _EDGE)).astype(np.float32)

# At this size, products with the Fourier matrix are faster than FFTs. A real picture's spectrum is
# symmetric, so only its first `_HALF` columns are kept.
_HALF = _PERIOD // 2 + 1
_LAGS = np.fft.fftfreq(_PERIOD, 1 / _PERIOD)
_FOURIER = np.exp(-2j * np.pi / _PERIOD * np.outer(_LAGS, _LAGS))
_DOWN = _FOURIER[:, : 2 * _SEEN].astype(np.complex64)
_ACROSS = _FOURIER[: 2 * _SEEN, :_HALF].astype(np.complex64).view(np.float32)
_SMOOTHING = (_FOURIER * np.exp(-(_LAGS**2) / (2 * 20**2)) @ _FOURIER.conj()).real.astype(np.float32)
_TWICE = np.r_[1, np.full(_HALF - 2, 2), 1][:, None] / _PERIOD**2  # most columns stand for two
_BACK_ACROSS = (_TWICE * _FOURIER[:_HALF].real, -_TWICE * _FOURIER[:_HALF].imag)
_BACK_DOWN = _FOURIER[:_HALF].real.copy(), _FOURIER[:_HALF].imag.copy()
_SINES = 4 * np.sin(np.pi * _LAGS / _PERIOD) ** 2
_GRADIENT_GAIN = _SINES[:, None] + _SINES[:_HALF]
# A little of every direction keeps the guess sane where the surround shows only one.
_BACKGROUND = 0.1 / (1 + 4 * _GRADIENT_GAIN)


def krige(filled: np.ndarray, known: np.ndarray, world: World, progress: Progress) -> None:
    """Improve a filled H x W x C picture, grey or colour, in place. `known` is H x W."""
    height, width, channels = filled.shape
    padding = _MARGIN, _MARGIN + _TILE
    gaps = np.pad(~known, padding)
    rims = np.pad(known & window_sums(np.pad(~known, _RIM), 2 * _RIM + 1), padding)
    columns = _mirrored(-_MARGIN, gaps.shape[1], width)

    def guess_row(top: int) -> tuple[int, np.ndarray] | None:
        """Weighted sums of changes, and their weights as a further channel."""
        gap, rim = gaps[top : top + 2 * REACH], rims[top : top + 2 * REACH]
        if not len(lefts := _tiles_to_guess(gap, rim)):
            return None
        strip = filled[_mirrored(top - _MARGIN, 2 * REACH, height)].take(columns, axis=1)
        gradients = _gradient_windows(brightness(strip))
        sums = np.zeros((2 * GUESSED, gaps.shape[1], channels + 1), np.float32)
        for some in np.split(lefts, range(_TILES_AT_ONCE, len(lefts), _TILES_AT_ONCE)):
            add_guesses(strip, gap, rim, some, _covariances(gradients[some]), sums)
        return top + _TILE // 2 - GUESSED, sums[:, _MARGIN : _MARGIN + width]

    totals = np.zeros((height, width, channels + 1), np.float32)
    for band in map_bands(
        lambda tops: list(map(guess_row, tops)), np.arange(0, height, _TILE), world, progress, _TILE
    ):
        for top, sums in filter(None, band):
            totals[max(top, 0) : top + len(sums)] += sums[max(-top, 0) : height - top]
    for line, total in zip(filled, totals, strict=True):
        line += total[:, :-1] / total[:, -1:].clip(0.3)  # fades out where tiles were left alone


def _mirrored(start: int, count: int, length: int) -> np.ndarray:
    places = np.arange(start, start + count) % (2 * length)
    return np.minimum(places, 2 * length - 1 - places)


def _tiles_to_guess(gaps: np.ndarray, rims: np.ndarray) -> np.ndarray:
    """Where their windows begin. Where known pixels lie thick, the patches have all they need."""

    def counts(marks: np.ndarray, margin: int) -> np.ndarray:
        windows = sliding_window_view(marks[margin : 2 * REACH - margin].sum(axis=0), 2 * REACH)[::_TILE]
        return windows[:, margin : 2 * REACH - margin].sum(axis=1)

    is_thin = counts(rims, _MARGIN - 4) <= 1.3 * POINTS
    return _TILE * np.flatnonzero(is_thin & (counts(gaps, _MARGIN) > 0) & (counts(rims, 0) > 0))


def _gradient_windows(grey: np.ndarray) -> np.ndarray:
    """For each column at which a tile's window may begin, both gradients around the tile."""
    grey = grey[REACH - _SEEN : REACH + _SEEN + 1, REACH - _SEEN :]
    gradients = np.stack([np.diff(grey[:, :-1], axis=0), np.diff(grey[:-1])])
    return np.moveaxis(sliding_window_view(gradients, 2 * _SEEN, axis=2), 2, 0)


def _covariances(gradients: np.ndarray) -> np.ndarray:
    """By lag. They are measured on the gradients, whose flat spectrum leaks little through the taper."""
    spectra = _DOWN @ ((gradients * _TAPER) @ _ACROSS).view(np.complex64)
    squares = np.square(spectra.view(np.float32)).sum(axis=1)
    power = squares[..., ::2] + squares[..., 1::2]
    power = np.concatenate([power, np.roll(power[:, ::-1, -2:0:-1], 1, axis=1)], axis=2)
    power = (_SMOOTHING @ (power @ _SMOOTHING[:, :_HALF])).clip(1e-20)
    power /= power.mean(axis=(1, 2), keepdims=True)
    spectrum = (power + _BACKGROUND) / (_GRADIENT_GAIN + 0.003)
    even, odd = (down @ spectrum @ across for down, across in zip(_BACK_DOWN, _BACK_ACROSS, strict=True))
    return np.concatenate([even + odd, (even - odd)[:, -2:0:-1]], axis=1)
