"""Suppression of the values that set a few samples apart in one feature.

If only one sample deviates from the others in a feature, then that feature's row of a second-moment matrix
is the sample. Such values are replaced before any sum is taken, so no message can depend on them.
"""

import numpy as np

from ddl_mpi.privacy.guard import crowd
from ddl_mpi.readers.samples import spans


def suppress_rare_values(
    samples: np.ndarray, min_samples: int, labels: np.ndarray | None = None
) -> np.ndarray:
    """Return a copy of `samples` in which no feature singles out a few of them.

    With `labels`, that also holds within the classes, as sums by class and differences of neighbours need.
    """
    suppressed = samples.astype(np.result_type(samples, np.float32))
    if min_samples == 1 or not len(samples):
        return suppressed
    classes = [] if labels is None else [np.flatnonzero(labels == label) for label in np.unique(labels)]
    for span in spans(*samples.T.shape):
        columns = np.ascontiguousarray(samples.T[span], np.float64)
        if classes:
            columns = _suppress_within_classes(columns, classes, min_samples)
        medians = np.median(columns, axis=1, keepdims=True)
        # A sum of only a few sparse samples would still show each one's values.
        is_rare = (columns != medians).sum(axis=1, keepdims=True) < min(crowd(min_samples), len(samples) // 2)
        suppressed.T[span] = np.where(is_rare, medians, _clip_deviations(columns, medians, min_samples))
    return suppressed


def _suppress_within_classes(columns: np.ndarray, classes: list[np.ndarray], min_samples: int) -> np.ndarray:
    """`columns` has one row per feature, and `classes` holds the sample indices of each class."""
    medians = np.median(columns, axis=1, keepdims=True)
    is_deviating = columns != medians
    # In a denser feature, the blends mask a class's few values with those of other classes.
    is_sparse = crowd(min_samples) * is_deviating.sum(axis=1, keepdims=True) < columns.shape[1]
    columns, class_medians = columns.copy(), np.empty_like(columns)
    for members in classes:
        is_rare = is_sparse & (is_deviating[:, members].sum(axis=1, keepdims=True) < min_samples)
        columns[:, members] = np.where(is_rare, medians, columns[:, members])
        class_medians[:, members] = np.median(columns[:, members], axis=1, keepdims=True)
    return _clip_deviations(columns, class_medians, min_samples)


def _clip_deviations(columns: np.ndarray, medians: np.ndarray, min_samples: int) -> np.ndarray:
    """Clip each feature until no sample has over 1 / `min_samples` of its squared deviations from `medians`.

    That removes all deviations of a feature in which fewer than `min_samples` samples have one.
    """
    ceilings = _compute_ceilings(np.abs(columns - medians), min_samples)
    return columns.clip(medians - ceilings, medians + ceilings)


def _compute_ceilings(magnitudes: np.ndarray, min_samples: int) -> np.ndarray:
    """For each row, the largest c with c^2 <= sum(min(magnitudes, c)^2) / `min_samples`."""
    if magnitudes.shape[1] < min_samples:
        return np.zeros((len(magnitudes), 1))
    ordered = np.sort(magnitudes, axis=1)
    rest, largest = np.hsplit(ordered, [ordered.shape[1] - min_samples + 1])
    peaks = rest[:, -1:].clip(np.finfo(float).tiny)  # squares of the magnitudes could overflow
    rest_norms = peaks * np.linalg.norm(rest / peaks, axis=1, keepdims=True)
    # Column k is the norm without the min_samples - 1 - k largest terms, which would be clipped.
    norms = np.hypot.accumulate(np.hstack([rest_norms, largest]), axis=1)
    return (norms / np.sqrt(np.arange(1, min_samples + 1))).min(axis=1, keepdims=True)
