"""Features in unlike units are standardised. Those of one kind, such as pixels, are left as they are."""

from typing import NamedTuple

import numpy as np

from ddl_mpi.readers.samples import spans

_UNLIKE = 8  # the ratio of two features' magnitudes
_DENSE = 0.3  # the share of samples in which a feature is well above zero
_FEWEST_PIXELS, _GREY_LEVELS = 64, 256
_LARGEST = 1e140  # whose squares can still be summed


class Scaling(NamedTuple):
    offsets: np.ndarray
    gains: np.ndarray


def feature_sums(samples: np.ndarray, ceilings: np.ndarray | float = _LARGEST) -> np.ndarray:
    """For each feature, the sums of x, |x| and x^2, with magnitudes cut down to `ceilings`."""
    sums, ceilings = np.zeros((3, samples.shape[1])), np.minimum(ceilings, _LARGEST)
    for span in spans(*samples.shape):
        block = samples[span].astype(np.float64).clip(-ceilings, ceilings)
        sums += block.sum(axis=0), np.abs(block).sum(axis=0), np.einsum("ij,ij->j", block, block)
    return sums


def scaling_from(sums: np.ndarray, count: float) -> Scaling | None:
    mean, magnitude, square = sums / count
    varies = (square - mean**2 > 1e-12 * square) & (magnitude > 0)
    if not varies.any():
        return None
    sizes = square[varies] / magnitude[varies]  # of a feature's values, where it is not zero
    is_dense = magnitude[varies] > _DENSE * sizes
    low, high, largest = np.quantile(sizes, [0.25, 0.75, 1])
    ratio = largest / sizes[is_dense].min(initial=low)
    # A picture's dark border is faint, too, but many of its pixels share the top of the range.
    if ratio < _UNLIKE or (len(mean) >= _FEWEST_PIXELS and ratio <= _GREY_LEVELS and high > largest / 2):
        return None
    gains = np.zeros(len(mean))
    # By its spread alone, a feature that is seldom set would dwarf the others when it is.
    gains[varies] = 1 / np.maximum(np.sqrt((square - mean**2)[varies]), _DENSE * sizes * ~is_dense)
    return Scaling(mean, gains)
