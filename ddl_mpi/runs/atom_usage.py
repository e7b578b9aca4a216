"""How a node's samples use the atoms, as totals that may leave the node."""

import math
from typing import NamedTuple

import numpy as np

from ddl_mpi.methods.base import DictionaryMethod, Fit, SharingSettings
from ddl_mpi.privacy.guard import crowd, different_samples, shareable_terms, shareable_weights
from ddl_mpi.sparse.batches import weighted_batch
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.atom_statistics import AtomStatistics
from ddl_mpi.storage.shards import Shard

# How often the evaluated samples use an average atom: in all, and on a node, which withholds rare ones.
_NETWORK_USES, _NODE_USES = 120, 12
_NOISE_SAMPLES = 100  # their mean error is then known to about 2%
_MIN_THRESHOLD_RATIO = 1.25  # to the earlier samples' error, so that samples like them always count
_MIN_THRESHOLD = 0.01  # codes with as many atoms as features fit everything, up to rounding
_MIN_LASTING_FRACTION = 0.05  # of a gain; longer codes remove nearly all of a coding error
_CONSTANT_FRACTION = 0.9  # of the energy, in the mean; uniform non-negative amplitudes give 0.75
_SCALAR_COUNT = 5
_MAX_RESCALING = 2.0  # of the weights that the disclosure control has cut down


class PaddedShard(Shard):
    """Samples of which only the last `new_count` are new. The others have counted in earlier calls."""

    def __init__(self, rows: np.ndarray, new_shard: Shard) -> None:
        super().__init__(rows, new_shard.name, new_shard.features, allow_missing=True)  # already checked
        self.new_count = new_shard.count


class UsageTotals(NamedTuple):
    """Sums over samples of unit norm. All but `scalars` have one value per atom.

    The start is the dictionary before a call, and the proposal is what the method has learned from it.
    Gains and losses are in samples: 1 is the difference between the errors of noise and of a usual sample.
    """

    start_weights: np.ndarray
    proposal_weights: np.ndarray
    start_gains: np.ndarray
    """By how much the proposal lowers the error of each start atom's users, where it does."""
    start_losses: np.ndarray
    """By how much it raises that error, where it does."""
    proposal_gains: np.ndarray
    """The same gains, by the proposal's atoms."""
    novel_gains: np.ndarray
    """The part of those from samples that longer codes over the start do not fit as well."""
    scalars: np.ndarray
    """The samples that count, the new ones among them, their error; those that give a norm, its log."""

    @classmethod
    def from_vector(cls, vector: np.ndarray) -> UsageTotals:
        """Split the concatenation of the fields."""
        return cls._make(
            [*vector[:-_SCALAR_COUNT].reshape(len(cls._fields) - 1, -1), vector[-_SCALAR_COUNT:]]
        )

    @classmethod
    def create_zero_vector(cls, atom_count: int) -> np.ndarray:
        """Return the vector of a node that contributes nothing."""
        return np.zeros((len(cls._fields) - 1) * atom_count + _SCALAR_COUNT)


class UsageMeter:
    """One node's distinct samples. `total_count` is the number of samples that its atoms were learned from.

    With `is_masked`, only the network's total is opened, and the caller applies the disclosure control to it.
    """

    def __init__(self, method: DictionaryMethod, node: int, total_count: int, is_masked: bool) -> None:
        self._method, self._total_count, count = method, total_count, int(method.counts[node])
        self._min_samples = 1 if is_masked else method.min_samples(node)
        size = min(count, method.samples_for(max(_NODE_USES, _NETWORK_USES * count / max(1, total_count))))
        rows = method.samples_at(node, 0, size) if is_masked else method.different_at(node, (0, size))
        if self._min_samples == 1 and len(rows):  # a constant signal is one sample, private or not
            min_samples = SharingSettings().min_samples
            rows = rows[different_samples(rows, min_samples, method.problem.multiples_are_copies)]
        self._batch = batch = weighted_batch(rows)
        self.is_reportable = len(batch.rows) >= (1 if is_masked else crowd(self._min_samples))
        self._sample_count = count * len(batch.rows) / max(1, size)
        shard = method.problem.shards[node]
        self._new_fraction = shard.new_count / count if isinstance(shard, PaddedShard) else 1.0
        self._weights = batch.weights.astype(np.float64) * self._sample_count
        self._rows = batch.rows if batch.gaps is None else np.where(batch.gaps, np.nan, batch.rows)

    def measure_fit(self, atoms: np.ndarray) -> np.ndarray:
        """Return the vector of `UsageTotals` for atoms that were learned from these samples alone."""
        vector = UsageTotals.create_zero_vector(len(atoms))
        if self.is_reportable:
            totals, fit, count = UsageTotals.from_vector(vector), self._encode(atoms), self._sample_count
            totals.proposal_weights[:] = self._sum_weights(fit, self._weights)
            totals.scalars[:] = (
                count,
                count,
                self._sum_errors(fit.errors),
                count,
                count * self._get_log_norm(),
            )
        return vector

    def measure_update(self, earlier: AtomStatistics, proposal: np.ndarray) -> np.ndarray:
        """Return the vector of `UsageTotals`. It is zero if neither dictionary fits far better than noise."""
        vector, method = UsageTotals.create_zero_vector(len(proposal)), self._method
        if not self.is_reportable:
            return vector
        start, proposal = unit_rows(earlier.atoms), unit_rows(proposal.astype(np.float64))
        start_fit, proposal_fit = self._encode(start), self._encode(proposal)
        usual_error, threshold = self._compute_error_levels(earlier, start)
        # The proposal was fitted to these samples, so its error is too low unless they outnumber its values.
        optimism = 1 + method.samples_for(method.features) / self._total_count
        fits_start = self._compute_mean(start_fit.errors) < threshold
        log_norm, limit = self._get_log_norm(), threshold
        # Heavy-tailed noise passes the threshold. A signal of twice the norm has a quarter of the error.
        if log_norm > earlier.log_norm + 1:
            limit = threshold / 4
        fits_proposal = self._compute_mean(proposal_fit.errors) * optimism < limit
        if not (fits_start or (fits_proposal and not self._is_constant())):
            return vector
        # A signal of the known atoms counts at any amplitude. A faint unknown one counts by its energy.
        scale = 1.0 if fits_start or not log_norm < earlier.log_norm else 4.0 ** (log_norm - earlier.log_norm)

        def compute_inlier_weights(fit: Fit) -> np.ndarray:
            return self._weights * ((threshold - fit.errors) / (threshold - usual_error)).clip(0, 1)

        def sum_changes(fit: Fit, atoms: np.ndarray, others: np.ndarray, changes: np.ndarray) -> np.ndarray:
            """Divide each sample's change among its atoms by how far they have moved."""
            distances = (1 - np.square(atoms @ others.T).max(axis=1)).clip(1e-12)
            return self._sum_by_atom(fit, changes.clip(0) / (2 * (threshold - usual_error)), distances)

        start_weights, proposal_weights = map(compute_inlier_weights, (start_fit, proposal_fit))
        gains, totals = start_fit.errors - proposal_fit.errors, UsageTotals.from_vector(vector)
        extended_fit = self._encode(start, is_extended=True)
        lasting_gains = extended_fit.errors - proposal_fit.errors
        novel_gains = gains * (lasting_gains > _MIN_LASTING_FRACTION * gains)
        either_weights = np.maximum(start_weights, proposal_weights)
        totals.start_weights[:] = self._sum_weights(extended_fit, start_weights)
        totals.proposal_weights[:] = self._sum_weights(proposal_fit, proposal_weights)
        totals.start_gains[:] = sum_changes(start_fit, start, proposal, gains * either_weights)
        totals.start_losses[:] = sum_changes(start_fit, start, proposal, -gains * either_weights)
        totals.proposal_gains[:] = sum_changes(proposal_fit, proposal, start, gains * proposal_weights)
        totals.novel_gains[:] = sum_changes(proposal_fit, proposal, start, novel_gains * proposal_weights)
        count, error = self._sample_count, self._sum_errors(np.minimum(start_fit.errors, proposal_fit.errors))
        totals.scalars[:] = (
            count,
            count * self._new_fraction,
            error,
            count * fits_start,
            count * fits_start * log_norm,
        )
        return scale * vector

    def _encode(self, atoms: np.ndarray, rows: np.ndarray | None = None, is_extended: bool = False) -> Fit:
        """With `is_extended`, codes get spare atoms, with which OMP makes up for a wrong first choice."""
        problem, (atom_count, feature_count) = self._method.problem, atoms.shape
        spare_count = is_extended * min(problem.sparsity, (feature_count - problem.sparsity) // 3)
        return Fit.of(
            self._rows if rows is None else rows,
            atoms.astype(np.float32),
            min(problem.sparsity + spare_count, atom_count),
            problem.coding._replace(alpha=None),  # errors are then comparable at any amplitude
        )

    def _compute_error_levels(self, earlier: AtomStatistics, start: np.ndarray) -> tuple[float, float]:
        """Return the earlier samples' mean error, and the threshold halfway from there to white noise's."""
        noise = random_atoms(_NOISE_SAMPLES, start.shape[1], 7)
        if self._method.problem.coding.positive:
            noise = np.abs(noise)
        if self._batch.gaps is not None:
            noise = unit_rows(np.where(is_missing := np.resize(self._batch.gaps, noise.shape), 0, noise))
            noise[is_missing] = np.nan
        noise_error = float(self._encode(start, noise.astype(np.float32)).errors.mean())
        usual = noise_error / 2 if math.isnan(earlier.residual_fraction) else earlier.residual_fraction
        return usual, max((usual + noise_error) / 2, _MIN_THRESHOLD_RATIO * usual, _MIN_THRESHOLD)

    def _is_constant(self) -> bool:
        """Whether the samples are one vector plus noise. The samples of a pattern vary in amplitude."""
        rows = self._batch.rows * (self._batch.lengths / self._batch.lengths.max())[:, None]
        known_counts = np.count_nonzero(~np.isnan(self._rows), axis=0).clip(1)
        mean_energy = (np.square(rows.sum(axis=0)) / known_counts).sum()
        return bool(mean_energy > _CONSTANT_FRACTION * np.square(rows).sum())

    def _get_log_norm(self) -> float:
        """Rounded, since the median is the norm of one sample."""
        return float(np.round(np.median(np.log2(self._batch.lengths))))

    def _compute_mean(self, errors: np.ndarray) -> float:
        return float((self._weights * errors).sum() / self._sample_count)

    def _sum_errors(self, errors: np.ndarray) -> float:
        return float(shareable_terms(self._weights * errors, self._min_samples).sum())

    def _sum_weights(self, fit: Fit, weights: np.ndarray) -> np.ndarray:
        """Rescaled, since the disclosure control cuts more from small batches than from large ones."""
        sums = self._sum_by_atom(fit, weights, np.ones(fit.n_atoms))
        total = shareable_terms(weights, self._min_samples).sum()
        return sums * min(_MAX_RESCALING, total / sums.sum()) if sums.any() else sums

    def _sum_by_atom(self, fit: Fit, values: np.ndarray, atom_factors: np.ndarray) -> np.ndarray:
        """Divide each sample's value among its atoms, by their squared coefficients times `atom_factors`."""
        indices = fit.codes.indices
        terms = np.square(fit.codes.values, dtype=np.float64) * atom_factors[indices]
        terms *= (values / (terms.sum(axis=1) + 1e-300))[:, None]
        roots, no_errors = np.sqrt(terms, dtype=np.float32), np.zeros_like(fit.errors)
        terms *= shareable_weights(indices, roots, no_errors, fit.n_atoms, self._min_samples, False)
        return np.bincount(indices.ravel(), terms.ravel(), fit.n_atoms)
