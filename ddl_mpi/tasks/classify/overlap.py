"""Whether other nodes hold copies of a node's records, judged from sums that it has received anyway.

The class means of independent samples differ by at least their sampling error. Shared records bring them
closer, and any difference between the nodes' populations only moves them further apart.
"""

import numpy as np
from scipy.linalg import solve_triangular

from ddl_mpi.tasks.classify.graph import members_by_class
from ddl_mpi.tasks.classify.ridge import raised_cholesky

_MIN_CLASS_SIZE = 4  # two halves, each with a spread
_MAX_RESIDUAL_COUNT = 500  # per half; more would barely lower the standard error
_MIN_STANDARD_ERRORS = 3


def has_shared_records(
    codes: np.ndarray, labels: np.ndarray, other_sums: np.ndarray, other_counts: np.ndarray
) -> bool:
    """Test a node's `codes` against the other nodes' sums of codes, which have one row per class."""
    differences = []
    halves: tuple[list[np.ndarray], ...] = [], []
    for members in members_by_class(labels):
        if len(members) >= _MIN_CLASS_SIZE and (count := other_counts[labels[members[0]]]) >= _MIN_CLASS_SIZE:
            difference = codes[members].mean(axis=0, dtype=float) - other_sums[labels[members[0]]] / count
            differences.append(difference / np.sqrt(1 / len(members) + 1 / count))
            for start, half in enumerate(halves):
                part = codes[members[start::2]].astype(float)
                half.append((part - part.mean(axis=0)) * np.sqrt(len(part) / (len(part) - 1)))
    if not differences:
        return False
    first, second = (rows[:: -(-len(rows) // _MAX_RESIDUAL_COUNT)] for rows in map(np.vstack, halves))
    # Whitened, many directions count, and the test has power. The other half then gives the expected norm.
    factor = raised_cholesky(first.T @ first, np.vdot(first, first) / len(first) + 1e-30)
    observed, residuals = (
        solve_triangular(factor, rows.T, lower=True) for rows in (np.array(differences), second)
    )
    products = residuals.T @ residuals
    expected = products.diagonal()
    variance = 2 * np.square(products[np.triu_indices(len(second), 1)]).mean() / len(
        differences
    ) + expected.var() / len(second)
    return bool(
        np.square(observed).sum(axis=0).mean() < expected.mean() - _MIN_STANDARD_ERRORS * np.sqrt(variance)
    )
