"""The lasso's objective, for a learner whose samples have been scaled to unit length."""

import numpy as np

from ddl_mpi.methods.base import Fit
from ddl_mpi.sparse.batches import Batch, weighted_batch
from ddl_mpi.sparse.coding import RELATIVE_ALPHA, Coding

_LONGEST = 1e6  # penalties: a longer sample counts as if it were so long, which keeps sums within float32
_LEAST_KEPT = 0.1  # of a candidate's coefficient, so that it learns before it is worth the penalty


def lasso_batch(samples: np.ndarray, coding: Coding) -> Batch:
    """With the default penalty all samples count alike, and with a given one by their squared lengths."""
    batch = weighted_batch(samples, evenly=True)
    if coding.alpha is None:
        return batch
    squares = np.square(np.minimum(batch.lengths / coding.alpha, _LONGEST))
    return batch._replace(weights=(squares / len(samples)).astype(np.float32))


def penalties(batch: Batch, coding: Coding) -> np.ndarray:
    """For each unit row. From 1 on, its code is zero."""
    if coding.alpha is None:
        return np.full(len(batch.rows), RELATIVE_ALPHA)
    return coding.alpha / np.maximum(batch.lengths, coding.alpha)


def excess_objective(fit: Fit, alphas: np.ndarray) -> np.ndarray:
    """By how much each row's objective exceeds what it would be if the row were an atom."""
    objective = fit.errors / 2 + alphas * np.abs(fit.codes.values).sum(axis=1)
    return (objective - alphas * (1 - alphas / 2)).clip(0)


def penalised(fit: Fit, samples: np.ndarray, candidates: np.ndarray, alphas: np.ndarray) -> Fit:
    """With one-atom codes shrunk as the lasso would, or its own bias would seem to call for new atoms."""
    values = fit.codes.values
    sizes = np.maximum(np.abs(values) - alphas[:, None], _LEAST_KEPT * np.abs(values))
    codes = fit.codes._replace(values=np.copysign(sizes, values).astype(values.dtype))
    return Fit.given(samples, candidates, codes)


def purity(fit: Fit) -> np.ndarray:
    """The share of each non-negative code that its largest value has."""
    return fit.codes.values.max(axis=1) / (fit.codes.values.sum(axis=1) + 1e-30)
