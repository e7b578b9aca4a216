"""Batch orthogonal matching pursuit."""

import numpy as np

from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.prepared import EPSILON, SCRATCH_BYTES, PreparedCoder
from ddl_mpi.sparse.pursuit import pursue, workspace
from ddl_mpi.sparse.simd import BLOCK_BYTES, LINE_BYTES

# What a group's rows may fill of the first cache, which has 48 kB with AVX-512 and mostly 32 kB without.
_L1_BYTES = (44 if BLOCK_BYTES > LINE_BYTES else 28) << 10


def omp(
    samples: np.ndarray,
    atoms: np.ndarray,
    sparsity: int,
    max_error: float = 0.0,
    *,
    order_recursive: bool = False,
) -> Codes:
    """Code each row of `samples` with at most `sparsity` rows of `atoms`, in the samples' float dtype.

    A code ends early once its squared residual norm is at most `max_error`, or only rounding is left to
    fit. Each step takes the atom most correlated with the residual or, if `order_recursive`, the one that
    lowers it most. Values are not validated: what is not finite turns the codes that it touches to NaN.
    """
    return Coder(atoms, samples.dtype, sparsity, len(samples), max_error, order_recursive).code(samples)


def expected_steps(sparsity: int, ends_early: bool) -> int:
    """For planning. A bound on the error, or a penalty, usually ends codes before their slots are full."""
    return min(sparsity, max(8, sparsity // 8)) if ends_early else sparsity


class Coder(PreparedCoder):
    """OMP of complete samples, with codes of either sign."""

    def __init__(
        self,
        atoms: np.ndarray,
        dtype: np.dtype,
        sparsity: int,
        n_samples: int,
        max_error: float,
        order_recursive: bool,
    ) -> None:
        steps = expected_steps(sparsity, max_error > 0)
        super().__init__(atoms, dtype, sparsity, n_samples, steps)
        self._options = float(max_error), EPSILON[dtype.itemsize], bool(order_recursive)
        row_bytes = self._stride * dtype.itemsize
        group = self._batch  # without a Gram matrix, its rows are computed together
        if len(self._gram):  # short steps need a second sample to overlap with, even if the cache is full
            group = min(12, max(2 if steps <= 16 else 1, _L1_BYTES // ((steps + 1) * row_bytes)))
        self._group = max(1, min(group, self._batch, SCRATCH_BYTES // ((sparsity + 1) * row_bytes)))
        self._spare: list[tuple[np.ndarray, ...]] = []  # making scratch takes as long as coding a few samples

    def fill(self, samples: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        operands = self._operands(samples, len(values))
        if self._slots:
            sizes = self._batch, self._group
            try:
                scratch = self._spare.pop()
            except IndexError:
                scratch = workspace(self._dtype, self._n_features, self._stride, self._slots, *sizes)
            pursue(*operands, *self._options, *sizes, *scratch, indices, values)
            self._spare.append(scratch)
