"""The ridge classifier W = H X' (X X' + delta I)^-1, from sums over samples."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from ddl_mpi.privacy.blending import NO_BLENDING, Blender
from ddl_mpi.readers.samples import spans
from ddl_mpi.tasks.classify.model import Bank

# Products are in float32. Their rounding, as a share of the trace, must stay below the penalty.
_ROUNDING = 1e-6


class RidgeSums(NamedTuple):
    gram: np.ndarray
    """X X'."""
    cross: np.ndarray
    """X H'."""
    energy: float
    """|H|^2."""


def coded(
    bank: Bank, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, blender: Blender = NO_BLENDING
) -> Iterator[tuple[np.ndarray, ...]]:
    """Codes and one-hot labels, a block at a time, times the root of their class's weight."""
    roots = np.sqrt(weights, dtype=np.float32)
    for span in spans(len(rows), max(bank.size, rows.shape[1], len(weights))):
        codes, targets = bank.codes(rows[span]), np.diag(roots)[labels[span]]
        codes *= roots[labels[span], None]
        if blender.min_samples > 1:
            blends = blender.blend_rows(np.hstack([codes, targets]), labels[span])
            codes, targets = np.hsplit(blends, [bank.size])
        yield codes, targets


def bank_sums(
    banks: Sequence[Bank],
    rows: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    blender: Blender = NO_BLENDING,
) -> list[RidgeSums]:
    return [
        ridge_sums(coded(bank, rows, labels, weights, blender), bank.size, len(weights)) for bank in banks
    ]


def added(sums: Sequence[RidgeSums], others: Sequence[RidgeSums], sign: int = 1) -> list[RidgeSums]:
    return [
        RidgeSums(
            one.gram + sign * other.gram, one.cross + sign * other.cross, one.energy + sign * other.energy
        )
        for one, other in zip(sums, others, strict=True)
    ]


def ridge_sums(blocks: Iterable[tuple[np.ndarray, ...]], atoms: int, classes: int) -> RidgeSums:
    gram, cross, energy = np.zeros((atoms, atoms)), np.zeros((atoms, classes)), 0.0
    for codes, targets in blocks:
        gram += codes.T @ codes
        cross += codes.T @ targets
        energy += float(np.vdot(targets, targets))
    return RidgeSums(gram, cross, energy)


def raised_cholesky(matrix: np.ndarray, lift: float) -> np.ndarray:
    """The lower factor of a symmetric matrix plus `lift` I. Its other triangle holds junk."""
    raised = matrix.copy()
    raised[np.diag_indices(len(raised))] += lift
    return cho_factor(raised.T, lower=True, overwrite_a=True, check_finite=False)[0]


def solve_ridge(sums: RidgeSums, penalty: float, precision: type = np.float64) -> np.ndarray:
    """Atoms by classes."""
    factor = raised_cholesky(
        sums.gram.astype(precision, copy=False), penalty + _ROUNDING * np.trace(sums.gram)
    )
    return cho_solve((factor, True), sums.cross.astype(precision), check_finite=False).astype(np.float32)
