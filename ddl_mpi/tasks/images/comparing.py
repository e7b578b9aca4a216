"""How the sources of a fusion differ: in position, in focus, in exposure, or in kind."""

import math
from collections.abc import Sequence

import numpy as np

from ddl_mpi.consensus.maximum import wins
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.tasks.images.agreeing import largest, of_first, spread
from ddl_mpi.tasks.images.pyramid import blur, details, reduce

_SAME_SCENE_SPREAD = 0.65  # about 0.3 for one scene, and 1 for unrelated pictures
_SAME_LIGHT_SPREAD = 0.1  # of the contrast
_BRACKET_RATIO = 1.3  # of mean brightness: nearly one stop
_BRACKET_EXCEPTIONS = 0.005  # of the area, in which the darkest source may outshine the brightest
_BRACKET_OPPOSITION = 0.1  # about 0.03 for one scene, and 0.3 for unrelated pictures
_BURNT_SHARE = 0.03  # of the area: white in the brightest source, and not in the darkest
_WINDOW = 512
_LARGEST_SHIFT = 0.1  # of the window
_LEAST_LIKENESS = 0.6
_LEAST_GAIN = 0.3  # of the unlikeness


def find_shifts(network: Neighbourhood, greys: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """The whole pixels down and right that bring each source onto the first, if that clearly helps."""
    top, left = (max(0, length - _WINDOW) // 2 for length in greys[0].shape)
    windows = [grey[top : top + _WINDOW, left : left + _WINDOW] for grey in greys]
    bands = [blur(window, 1.5) - blur(window, 6) for window in windows]
    first = of_first(network, bands)
    return [_shift_onto(first, band) for band in bands]


def _shift_onto(first: np.ndarray, band: np.ndarray) -> tuple[int, int]:
    margin = int(_LARGEST_SHIFT * min(band.shape))
    inner = np.s_[margin:-margin, margin:-margin]
    if margin < 4 or not (np.ptp(first[inner]) and np.ptp(band[inner])):
        return 0, 0

    def likeness(other: np.ndarray) -> float:
        return float(np.corrcoef(first[inner].ravel(), other[inner].ravel())[0, 1])

    if (before := likeness(band)) > 0.99:
        return 0, 0
    from skimage.registration import phase_cross_correlation

    taper = np.outer(*map(np.hanning, band.shape)) ** 0.5
    down, right = map(int, phase_cross_correlation(first * taper, band * taper, normalization=None)[0])
    if not 1 < max(abs(down), abs(right)) <= margin:  # blur and a change of scale look like one pixel
        return 0, 0
    after = likeness(shifted(band, (down, right)))
    return (down, right) if after > max(_LEAST_LIKENESS, before + _LEAST_GAIN * (1 - before)) else (0, 0)


def shifted(values: np.ndarray, shift: tuple[int, int]) -> np.ndarray:
    """The edge is repeated where the picture moves away."""
    for axis, step in enumerate(shift):
        values = values.take(np.arange(values.shape[axis]) - step, axis, mode="clip") if step else values
    return values


def choose_rule(network: Neighbourhood, greys: Sequence[np.ndarray]) -> str:
    """From a band too coarse for focus to matter, and too fine for lighting."""
    bands = [next(details(_thumbnail(grey, 3), 1)) for grey in greys]
    bands = [band / (band.std() + np.float32(1e-12)) for band in bands]
    high, low = largest(network, bands), largest(network, np.negative(bands))
    strength = np.maximum(high, low).mean()
    edges_agree = np.minimum(high, low).clip(0).mean() < _BRACKET_OPPOSITION * strength
    if edges_agree and _are_brackets(network, greys):
        return "exposure"
    return "focus" if (high + low).mean() <= _SAME_SCENE_SPREAD * strength else "bands"


def _are_brackets(network: Neighbourhood, greys: Sequence[np.ndarray]) -> bool:
    """Whether one source is much brighter than another, and nearly nowhere darker."""
    small = np.array([_thumbnail(grey, 1) for grey in greys])
    means = small.mean(axis=(1, 2)).clip(0, 1)
    bright, dark = (
        largest(network, np.where(wins(network, scores)[:, None, None], small, -np.inf))
        for scores in (means, 1 - means)
    )
    is_ordered = np.mean(dark > bright + 0.05) < _BRACKET_EXCEPTIONS
    is_burnt = np.mean((bright > 0.98) & (dark < 0.9)) > _BURNT_SHARE
    return bool(is_ordered and dark.mean() > 0 and (is_burnt or bright.mean() > _BRACKET_RATIO * dark.mean()))


def differ_in_light(network: Neighbourhood, greys: Sequence[np.ndarray]) -> bool:
    contrast = largest(network, [grey.std() for grey in greys])
    difference = spread(network, [_thumbnail(grey, 4) for grey in greys]).mean()
    return bool(difference > _SAME_LIGHT_SPREAD * contrast)


def _thumbnail(grey: np.ndarray, halvings: int) -> np.ndarray:
    """Smaller still for a large picture, whose blur is wider too."""
    for _ in range(halvings + round(math.log2(enlargement(grey)))):
        grey = reduce(grey)
    return grey


def enlargement(grey: np.ndarray) -> float:
    return max(1.0, math.sqrt(grey.size) / 700)
