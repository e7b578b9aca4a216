"""Weighting samples so that loud ones count for more, but none can dominate."""

from typing import NamedTuple

import numpy as np

from ddl_mpi.runtime.jit import kernel

# A sample counts by its length, up to this quantile of its node's. So a tenth of them may be outliers.
_FULL_WEIGHT_QUANTILE = 0.9
_PLAIN_LENGTHS = (1e-140, 1e140)


class Batch(NamedTuple):
    rows: np.ndarray
    """Of unit length, in float32."""
    weights: np.ndarray
    """They add up to 1."""
    lengths: np.ndarray
    """By which the rows were divided."""
    gaps: np.ndarray | None = None
    """Where values were NaN, if any was. The rows hold zeros there."""


@kernel
def _lengths(samples: np.ndarray) -> np.ndarray:
    lengths = np.empty(len(samples))
    for index in range(len(samples)):
        sample, square = samples[index], 0.0
        for feature in range(len(sample)):
            square += np.float64(sample[feature]) ** 2
        lengths[index] = np.sqrt(square)
    return lengths


@kernel
def _select(
    samples: np.ndarray, lengths: np.ndarray, cap: float, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Systematic importance sampling: weak samples are thinned out, and the others stand for them."""
    total = 0.0
    for length in lengths:
        total += min(length / cap, 1.0)
    unit = total / size if size < len(samples) else 1e-6
    rows, weights = np.empty((len(samples), samples.shape[1]), np.float32), np.empty(len(samples), np.float32)
    chosen, count, credit = np.empty(len(samples), np.int64), 0, 0.5
    for index in range(len(samples)):
        importance = min(lengths[index] / cap, 1.0)
        credit += min(importance / unit, 1.0)
        if credit >= 1:
            sample, row, factor = samples[index], rows[count], 1 / lengths[index]
            for feature in range(len(row)):
                row[feature] = sample[feature] * factor
            chosen[count] = index
            weights[count], count, credit = max(importance, unit) / total, count + 1, credit - 1
    return rows[:count], weights[:count], chosen[:count]


def weighted_batch(samples: np.ndarray, size: int | None = None, evenly: bool = False) -> Batch:
    """About `size` of the samples, or all that are not zero. Their scale does not matter.

    With `evenly`, all count alike.
    """
    samples = np.ascontiguousarray(samples, None if samples.dtype in (np.float32, np.float64) else np.float64)
    lengths, gaps, shifts = _lengths(samples), None, np.zeros(len(samples), np.int32)
    if np.isnan(lengths).any():
        gaps = np.isnan(samples)
        samples = np.where(gaps, 0, samples)
        lengths = _lengths(samples)
    if samples.dtype == np.float64 and (is_extreme := lengths.clip(*_PLAIN_LENGTHS) != lengths).any():
        # Their squares left the range of floats. Powers of two bring all rows back, and change no digit.
        peaks = np.abs(samples).max(axis=1)
        exponents = np.frexp(peaks)[1]
        if peaks[is_extreme].any():
            usual = int(np.median(exponents[peaks > 0]))
            shifts = (exponents - usual).clip(-100, 100) - exponents
            samples = np.ldexp(samples, shifts[:, None])
            lengths = _lengths(samples)
    positive = lengths[lengths > 0]
    place = 0 if evenly else int(_FULL_WEIGHT_QUANTILE * (len(positive) - 1))
    cap = np.partition(positive, place)[place] if len(positive) else 1.0
    rows, weights, chosen = _select(samples, lengths, cap, size or len(samples))
    return Batch(rows, weights, np.ldexp(lengths, -shifts)[chosen], None if gaps is None else gaps[chosen])
