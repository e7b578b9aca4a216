"""The reported values that depend on a node's samples: its errors, its energy and its checksum."""

import math

import numpy as np

from ddl_mpi.allow_list import FitReport
from ddl_mpi.methods.base import DictionaryMethod, Fit
from ddl_mpi.privacy.guard import crowd, shareable_terms
from ddl_mpi.sparse.coding import Coding
from ddl_mpi.training.checkpoints import build_shard_identity

# If a range has too few distinct samples, as in a log that is mostly zero, it grows by this factor.
_GROWTH_FACTOR = 8
_MAX_GROWN_SIZE = 2**13


class EvaluationSet:
    """The distinct samples in some ranges of a node's order, prepared for repeated measurements.

    `ranges` are pairs of an offset and a size. Norms above the `cap_quantile` count as that quantile.
    """

    def __init__(
        self, method: DictionaryMethod, node: int, *ranges: tuple[int, int], cap_quantile: float = 1.0
    ) -> None:
        self._sparsity, self._coding = method.problem.sparsity, method.problem.coding
        self._sample_count, self._min_samples = int(method.counts[node]), method.min_samples(node)
        drawn = np.concatenate([method.samples_at(node, *each) for each in ranges])
        rows = np.concatenate([method.different_at(node, each) for each in ranges], dtype=np.float64)
        magnitudes = np.fmax(np.abs(rows), 0)  # zero where a value is missing
        peaks = magnitudes.max(axis=1, initial=np.finfo(float).tiny)
        norms = peaks * np.linalg.norm(magnitudes / peaks[:, None], axis=1)  # plain squares may overflow
        rows, self._norms = rows[norms > 0], norms[norms > 0]
        self.unit_rows = (rows / self._norms[:, None]).astype(method.precision, order="C")
        nonzero_count = np.count_nonzero(((drawn > 0) | (drawn < 0)).any(axis=1))
        self.is_zero = bool(len(drawn)) and not nonzero_count
        self.is_reportable = len(rows) >= (crowd(self._min_samples) if self._min_samples > 1 else 1)
        self.rows = rows if self.is_reportable else rows[:0]
        if self.is_reportable:
            self._cap = float(np.quantile(self._norms, cap_quantile, method="lower"))
            self._energies = np.square(np.minimum(self._norms, self._cap) / self._cap)
            # The distinct samples stand for all non-zero ones, and the zero ones add values without error.
            self._value_count = np.count_nonzero(~np.isnan(rows)) * len(drawn) / nonzero_count
            self._rms_value = self._compute_rms(self._energies)

    @classmethod
    def from_first_samples(cls, method: DictionaryMethod, node: int, size: int) -> EvaluationSet:
        """At least `size` samples, and more if that makes the set reportable."""
        size = max(size, 4 * crowd(method.min_samples(node)))
        samples = cls(method, node, (0, size))
        while not samples.is_reportable and size < min(method.counts[node], _MAX_GROWN_SIZE):
            size *= _GROWTH_FACTOR
            samples = cls(method, node, (0, size))
        return samples

    def _compute_rms(self, terms: np.ndarray) -> float:
        if terms.max() * self._min_samples > terms.sum():
            terms = shareable_terms(terms, self._min_samples)
        return self._cap * math.sqrt(terms.sum() / self._value_count)

    def measure_fit(self, atoms: np.ndarray, coding: Coding | None = None) -> FitReport | None:
        """With the run's coder unless `coding` is given. None if a sample could be inferred from it."""
        if not self.is_reportable:
            return FitReport(self._sample_count, 0.0, 0.0) if self.is_zero else None
        atoms = atoms.astype(self.unit_rows.dtype, copy=False)
        errors = Fit.of(self.unit_rows, atoms, self._sparsity, coding or self._coding, self._norms).errors
        return FitReport(self._sample_count, self._rms_value, self._compute_rms(self._energies * errors))


def identify_shards(method: DictionaryMethod) -> dict[str, str]:
    """What must be equal on resuming. A few samples could be found from a checksum by trying all values."""
    identity: dict[str, str] = {}
    for node, shard in enumerate(method.problem.shards):
        is_reportable = EvaluationSet.from_first_samples(method, node, 0).is_reportable
        checksum = shard.checksum() if is_reportable else None
        identity |= build_shard_identity(method.network.nodes[node], shard.count, checksum)
    return identity
