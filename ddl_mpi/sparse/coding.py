"""Every coder behind one call: OMP or the lasso, of either sign or non-negative, with or without gaps."""

from typing import NamedTuple

import numpy as np

from ddl_mpi.sparse.active_set import solve, workspace
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.omp import Coder, expected_steps
from ddl_mpi.sparse.prepared import EPSILON, PreparedCoder

ALGORITHMS = ("omp", "lasso")
RELATIVE_ALPHA = 0.1


class Coding(NamedTuple):
    """How samples are coded. Nothing is validated: what is not finite turns the codes that it touches to NaN.

    A sample's code has the same bits whatever the other samples and the threads.
    """

    algorithm: str = "omp"
    sparsity: int | None = None
    """The most atoms in a code. Without it, as many as there are atoms or features."""
    alpha: float | None = None
    """The lasso minimises |x - cD|^2 / 2 + alpha |c|_1. Without it, each sample and each atom counts as if
    it had unit norm, with RELATIVE_ALPHA."""
    positive: bool = False
    allow_missing: bool = False
    """NaN marks a value that is not known, and the error counts only the others."""
    max_error: float = 0.0
    """OMP ends a code once its squared error is at most this."""
    order_recursive: bool = False
    """For OMP of complete samples with either sign."""

    def __call__(
        self,
        samples: np.ndarray,
        atoms: np.ndarray,
        known: np.ndarray | None = None,
        divisors: np.ndarray | None = None,
    ) -> Codes:
        """The codes of rows of float32 or float64, in that dtype, on the threads that the caller allows.

        `known` is a mask that allows gaps, whatever lies in them. If the caller has divided each sample by
        a number, `divisors` keeps a given `alpha` in the units from before. The lasso's codes have only as
        many slots as the longest needs.
        """
        if known is not None:
            gappy = np.where(known, samples, np.nan)
            return self._replace(allow_missing=True)(gappy, atoms, divisors=divisors)
        coder = self.prepare(atoms, samples.dtype, len(samples))
        if self.algorithm == "omp":
            return coder.code(samples)
        if divisors is None or self.alpha is None:
            return coder.code(samples).trimmed()
        return coder.code(samples, self.alpha / np.asarray(divisors, np.float64)).trimmed()

    @property
    def is_lasso(self) -> bool:
        return self.algorithm == "lasso"

    def slots(self, atoms: np.ndarray) -> int:
        return min(atoms.shape) if self.sparsity is None else self.sparsity

    def prepare(self, atoms: np.ndarray, dtype: np.dtype, n_samples: int) -> PreparedCoder:
        """For several calls with the same atoms, of about `n_samples` samples in all."""
        if self.algorithm not in ALGORITHMS:
            raise ValueError(f"there is no coder {self.algorithm!r}")
        if self.algorithm == "lasso" or self.positive:
            return _ActiveSetCoder(self, atoms, dtype, n_samples)
        if self.allow_missing:
            return _GappyPursuit(self, atoms, dtype, n_samples)
        return Coder(atoms, dtype, self.slots(atoms), n_samples, self.max_error, self.order_recursive)


PLAIN_OMP = Coding()


class _ActiveSetCoder(PreparedCoder):
    def __init__(self, coding: Coding, atoms: np.ndarray, dtype: np.dtype, n_samples: int) -> None:
        slots, greedy = coding.slots(atoms), coding.algorithm == "omp"
        steps = expected_steps(slots, coding.max_error > 0 or not greedy)
        super().__init__(atoms, dtype, slots, n_samples, steps + 1)
        relative = greedy or coding.alpha is None
        self._alpha = 0.0 if greedy else RELATIVE_ALPHA if coding.alpha is None else float(coding.alpha)
        flags = relative, greedy, bool(coding.positive), bool(coding.allow_missing)
        self._options = *flags, float(coding.max_error), EPSILON[dtype.itemsize], self._batch

    def fill(
        self, samples: np.ndarray, indices: np.ndarray, values: np.ndarray, alphas: np.ndarray | None = None
    ) -> None:
        operands = self._operands(samples, len(values))
        if self._slots:
            each = np.full(len(values), self._alpha if alphas is None else alphas)
            scratch = workspace(self._dtype, self._n_features, self._stride, self._slots, self._batch)
            solve(*operands, each, *self._options, *scratch, indices, values)


class _GappyPursuit(Coder):
    """Complete samples take the faster kernel, and so get the bits that they get without `allow_missing`."""

    def __init__(self, coding: Coding, atoms: np.ndarray, dtype: np.dtype, n_samples: int) -> None:
        super().__init__(atoms, dtype, coding.slots(atoms), n_samples, coding.max_error, False)
        self._with_gaps = _ActiveSetCoder(coding, atoms, dtype, 0)

    def fill(self, samples: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        has_gaps = np.isnan(samples).any(axis=1)
        for fill, rows in ((super().fill, ~has_gaps), (self._with_gaps.fill, has_gaps)):
            if len(chosen := samples[rows]):
                codes = self.blank(len(chosen))
                fill(chosen, *codes)
                indices[rows], values[rows] = codes
