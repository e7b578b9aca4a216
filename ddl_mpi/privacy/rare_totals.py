"""Suppression of rare values under secure sums, where a value is rare if few of all nodes' samples have it.

Each rule pairs counts, which the nodes sum securely, with a replacement that follows from the totals.
Tables are classes by features.
"""

import numpy as np

from ddl_mpi.privacy.guard import crowd

_TOLERANCE = 1e-9  # relative to a feature's usual magnitude; above the rounding of a secure sum


def sum_by_class(values: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return the sum of the rows of `values` for each class."""
    totals = np.zeros((class_count, *values.shape[1:]))
    for label in np.unique(labels):
        totals[label] = values[labels == label].sum(axis=0, dtype=float)
    return totals


def find_rare_nonzeros(nonzero_counts: np.ndarray, min_samples: int) -> np.ndarray:
    """Return the cells to set to zero: those of few samples, and features that are then left with few."""
    is_rare = nonzero_counts < min_samples
    return is_rare | ((nonzero_counts * ~is_rare).sum(axis=0) < crowd(min_samples))


def sum_class_medians(samples: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """Return each class's median times its size. The total over nodes gives pivots that ignore exceptions."""
    totals = np.zeros((class_count, samples.shape[1]))
    for label in np.unique(labels):
        members = samples[labels == label]
        totals[label] = len(members) * np.median(members, axis=0)
    return totals


def count_sides(samples: np.ndarray, labels: np.ndarray, pivots: np.ndarray) -> np.ndarray:
    """Return tables of how many values are below their pivot, and above it. Magnitudes are about 1."""
    deviations = samples - pivots[labels]
    return np.stack([sum_by_class(sign * deviations > _TOLERANCE, labels, len(pivots)) for sign in (-1, 1)])


def find_near_constants(side_counts: np.ndarray, class_sizes: np.ndarray, min_samples: int) -> np.ndarray:
    """Return the cells to set to their pivot: those in which fewer than `min_samples` samples stand apart.

    In a small class that would happen by chance, so there only the count over all classes decides.
    """
    sizes = class_sizes[:, None]
    exception_counts = sizes - np.maximum(side_counts.max(axis=0), sizes - side_counts.sum(axis=0))
    is_constant = (exception_counts < min_samples) & (sizes >= 2 * crowd(min_samples))
    return is_constant | ((exception_counts * ~is_constant).sum(axis=0) < min_samples)
