"""How far dictionaries are from each other, and from a known one. Equations are those of Liang et al."""

import numpy as np

from ddl_mpi.runtime.jit import kernel

RECOVERED_WITHIN = 0.01
_PAIRWISE_UP_TO = 128


@kernel
def mean_distance(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The mean absolute difference of each pair of rows."""
    means = np.empty(len(one))
    for row in range(len(one)):
        total = one.dtype.type(0)
        for column in range(one.shape[1]):
            total += abs(one[row, column] - other[row, column])
        means[row] = total / one.shape[1]
    return means


@kernel
def _pairwise_sums(rows: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(rows))
    for gap in range(1, len(rows)):
        means = mean_distance(rows[gap:], rows[:-gap])
        for row in range(len(means)):
            sums[row] += means[row]
            sums[row + gap] += means[row]
    return sums


def _sorted_sums(rows: np.ndarray) -> np.ndarray:
    """The same sums in K log K: once sorted, a value's distance to all others is two running totals."""
    count, sums = len(rows), np.zeros(len(rows))
    for start in range(0, rows.shape[1], 64):
        columns = np.ascontiguousarray(rows[:, start : start + 64].T, np.float64)
        order = np.argsort(columns, axis=1)
        ranked = np.take_along_axis(columns, order, axis=1)
        ranked -= ranked[:, :1]
        below = ranked.cumsum(axis=1)
        distances = ranked * (2 * np.arange(1, count + 1) - count) + below[:, -1:] - 2 * below
        sums += np.bincount(order.ravel(), distances.ravel(), count)
    return sums / rows.shape[1]


def disagreement(models: np.ndarray) -> np.ndarray:
    """ACDE (33): each node's mean absolute difference from the other nodes."""
    rows = models.reshape(len(models), -1)
    sums = _pairwise_sums(rows) if len(rows) <= _PAIRWISE_UP_TO else _sorted_sums(rows)
    return sums / max(1, len(rows) - 1)


def match_atoms(truth: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each true atom, the nearest learned one with its sign aligned, and whether that recovers it."""
    overlaps = truth.astype(atoms.dtype) @ atoms.T
    nearest = np.abs(overlaps).argmax(axis=1)
    overlap = overlaps[np.arange(len(truth)), nearest]
    return atoms[nearest] * np.copysign(1, overlap)[:, None], 1 - np.abs(overlap) < RECOVERED_WITHIN


def recoveries(truth: np.ndarray, models: np.ndarray) -> np.ndarray:
    """For each node, its share of recovered atoms and its term of CDE (34)."""
    matches = (match_atoms(truth, atoms) for atoms in models)
    return np.reshape([(found.mean(), np.abs(nearest - truth).mean()) for nearest, found in matches], (-1, 2))
