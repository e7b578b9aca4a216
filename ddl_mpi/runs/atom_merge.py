"""Merging the atoms that were learned from one batch of a stream into the dictionary, atom by atom.

As in online dictionary learning (Mairal et al., 2010), each atom has the weight of the samples behind it.
It moves by the new samples' fraction of that weight, and gives way only to a pattern that outweighs it.
"""

import math
from typing import NamedTuple

import numpy as np

from ddl_mpi.runs.atom_usage import UsageTotals
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.atom_statistics import AtomStatistics, match_atoms

ACCURATE_USES = 80
"""How often a batch must use an average atom to determine the atoms without the earlier samples."""

# Cosines with an atom. From the first on, a proposed atom may refine it. From the second on, its match cannot
# count as a new atom, and from the third on, no proposed atom can.
_MIN_MOVE_COSINE, _SUCCESSOR_COSINE, _DUPLICATE_COSINE = 0.7, 0.9, 0.98
# Fractions of an atom's usual weight in a batch. Below the first, its users are noise and coding errors.
# From the second on, a batch can stand in for the earlier samples.
_ABSENT_FRACTION, _FULL_FRACTION = 0.15, 0.5
_MIN_NOVEL_FRACTION = 0.5  # of a proposed atom's gain; with less, it only corrects OMP's choices
_MIN_GAIN_RATIO = 4  # to an atom's utility in the same batch, so that equal atoms do not alternate
_ABSENCE_CALLS = 4  # an atom that a batch lacks may be obsolete, so it forgets as in so many further calls
_MIN_COVERAGE = 0.8  # of the atoms; if a batch uses so many, the others are probably obsolete
_SPAN_WEIGHT_FRACTION = 0.95  # the atoms with the remaining weight are coding errors
_MAX_MIXTURE_DISTANCE = 0.35  # squared, over that to the nearest atom; a new atom has 0.5 or more
_PSEUDO_USES = 1  # unexplained ones, which offset the optimism of an error that was measured on few samples
_TINY = 1e-30


class AtomMerge(NamedTuple):
    """Atom k becomes the start's plus `steps[k]` of the way to the proposal's atom `sources[k]`."""

    sources: np.ndarray
    steps: np.ndarray

    def apply_to(self, start: np.ndarray, proposal: np.ndarray) -> np.ndarray:
        """Return the merged unit atoms. A unit atom whose step is 0 keeps its bits."""
        unit_start, proposal = unit_rows(start), unit_rows(proposal.astype(np.float64))[self.sources]
        signed_steps = np.copysign(self.steps, np.einsum("ij,ij->i", unit_start, proposal))
        merged = unit_rows((1 - self.steps[:, None]) * unit_start + signed_steps[:, None] * proposal)
        is_unchanged = (self.steps == 0) & (np.abs(unit_start - start).max(axis=1) < 1e-14)
        return np.where(is_unchanged[:, None], start, merged)


def build_statistics(
    atoms: np.ndarray, totals: UsageTotals, sample_count: int, samples_per_use: float
) -> AtomStatistics:
    """Return the statistics of atoms that were learned from `sample_count` samples alone."""
    count, _, error, norm_count, log_norm = totals.scalars
    if not totals.proposal_weights.any():
        return AtomStatistics.from_atoms(atoms, max(1, sample_count))
    weights, pseudo_count = totals.proposal_weights, _PSEUDO_USES * samples_per_use
    residual_fraction = (error + pseudo_count) / (count + pseudo_count)
    return AtomStatistics(
        atoms, weights, weights / count, sample_count, residual_fraction, log_norm / norm_count
    )


def plan_merge(
    earlier: AtomStatistics,
    proposal: np.ndarray,
    totals: UsageTotals,
    retention: float,
    samples_per_use: float,
) -> tuple[AtomMerge, AtomStatistics]:
    """Return the merge and the updated statistics. `retention` multiplies the earlier weights."""
    start, proposal = unit_rows(earlier.atoms), unit_rows(proposal.astype(np.float64))
    count, new_count, error, norm_count, log_norm = totals.scalars
    sources = match_atoms(start, proposal)[1]
    if not (totals.start_weights.any() or totals.proposal_weights.any()):
        return AtomMerge(sources, np.zeros(len(start))), earlier
    accurate_count = max(count, ACCURATE_USES * samples_per_use)
    if retention < 1:  # a batch with few samples that count displaces few earlier ones
        retention = 1 - (1 - retention) * min(1, new_count / (_FULL_FRACTION * accurate_count))
    usual_frequencies = np.minimum(earlier.frequencies, 1 / len(start))
    usual_weights, retained_weights = usual_frequencies * accurate_count, retention * earlier.weights

    cosines = np.abs(np.einsum("ij,ij->i", start, proposal[sources]))
    is_candidate = ~_find_mixtures(start, proposal, totals.start_weights)
    # An atom whose users the proposal fits better without it has only stood in for another.
    is_superseded = (cosines < _MIN_MOVE_COSINE) & (
        totals.start_gains > _MIN_GAIN_RATIO * totals.start_losses
    )
    totals = totals._replace(start_weights=totals.start_weights * ~(is_superseded & is_candidate[sources]))
    is_movable = is_candidate[sources] & (cosines >= _MIN_MOVE_COSINE)
    is_candidate[sources] &= cosines < _SUCCESSOR_COSINE
    is_novel = is_candidate & (totals.novel_gains > _MIN_NOVEL_FRACTION * totals.proposal_gains)
    # If every atom is in use, a pattern can only be reached by moving the nearest.
    uniqueness = 1 - np.square(start @ start.T - np.eye(len(start))).max(axis=1)
    is_novel &= totals.proposal_gains > _MIN_GAIN_RATIO * (uniqueness * totals.start_weights).min()
    new_weights = np.minimum(totals.start_weights, totals.proposal_weights[sources])
    is_present = new_weights > _ABSENT_FRACTION * usual_frequencies * count
    new_weights *= is_present & is_movable & ~is_novel[sources]
    is_candidate[sources] &= new_weights == 0
    new_weights, added_weights = (
        values * new_count / count for values in (new_weights, totals.start_weights)
    )
    # Forgetting leaves an atom the weight that an accurate batch would give it.
    total_weights = np.maximum(retained_weights + new_weights, _FULL_FRACTION * usual_weights)
    # Noise at other nodes can mislead the method, so a move that mostly raises errors is shortened.
    benefits = (2 * totals.start_gains + _TINY) / (totals.start_gains + totals.start_losses + _TINY)
    merge = AtomMerge(sources, np.minimum(benefits, 1) * new_weights / (total_weights + _TINY))

    weights = retained_weights + added_weights
    frequencies = earlier.frequencies + merge.steps * (totals.start_weights / count - earlier.frequencies)
    order = np.argsort(-totals.proposal_gains, kind="stable")
    candidates = order[(is_candidate & (totals.proposal_gains > 0))[order]].tolist()
    replacements = _select_replacements(
        merge.apply_to(start, proposal), proposal, candidates, is_novel, totals, weights, usual_weights
    )
    shortfalls = (1 - totals.start_weights / (_FULL_FRACTION * usual_frequencies * count + _TINY)).clip(0)
    retained_weights *= min(1, retention) ** (_ABSENCE_CALLS * shortfalls)
    weights = np.minimum(weights, retained_weights + added_weights)
    for index, candidate in replacements.items():
        merge.sources[index], merge.steps[index] = candidate, 1
        frequencies[index] = totals.proposal_weights[candidate] / count
        weights[index] = frequencies[index] * new_count

    def update_mean(mean: float, total: float, weight: float) -> float:
        if math.isnan(mean):
            return total / weight if weight else mean
        return mean + (total - weight * mean) / max(retained_weights.sum() + weight, accurate_count)

    return merge, earlier._replace(
        weights=weights,
        frequencies=frequencies,
        residual_fraction=update_mean(earlier.residual_fraction, error, count),
        log_norm=update_mean(earlier.log_norm, log_norm, norm_count),
    )


def _find_mixtures(start: np.ndarray, proposal: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return which proposed atoms lie in the span of the start atoms in use, if that is a small subspace.

    A batch of few atoms does not determine them within their span, and the method fills it with unused atoms.
    """
    order = np.argsort(-weights, kind="stable")
    used_count = 1 + int(np.searchsorted(weights[order].cumsum(), _SPAN_WEIGHT_FRACTION * weights.sum()))
    if 2 * used_count > min(start.shape):
        return np.zeros(len(proposal), bool)
    basis = np.linalg.qr(start[order[:used_count]].T)[0]
    distances_to_span = 1 - np.square(proposal @ basis).sum(axis=1)
    return distances_to_span < _MAX_MIXTURE_DISTANCE * (1 - np.square(proposal @ start.T).max(axis=1))


def _select_replacements(
    atoms: np.ndarray,
    proposal: np.ndarray,
    candidates: list[int],
    is_novel: np.ndarray,
    totals: UsageTotals,
    weights: np.ndarray,
    usual_weights: np.ndarray,
) -> dict[int, int]:
    """Return the candidate that replaces each outweighed atom. `atoms` and `weights` change in place."""
    replacements: dict[int, int] = {}
    is_available, coherences = np.ones(len(atoms), bool), np.square(atoms @ atoms.T - np.eye(len(atoms)))
    # An atom's utility is the part of its weight that its nearest neighbour could not take over.
    uniqueness = 1 - coherences.max(axis=1)
    is_representative = np.mean(totals.start_weights > _ABSENT_FRACTION * usual_weights) >= _MIN_COVERAGE
    for candidate in candidates:
        gain, overlaps = totals.proposal_gains[candidate], np.square(atoms @ proposal[candidate])
        factors = np.minimum(uniqueness, 1 - overlaps).clip(_TINY)
        batch_costs = np.where(is_available, factors * totals.start_weights, np.inf)
        # The earlier weights choose among the atoms that this batch needs least.
        is_outweighed = batch_costs <= batch_costs.min() + _ABSENT_FRACTION * totals.start_weights.mean()
        is_outweighed &= _MIN_GAIN_RATIO * batch_costs < gain
        if overlaps.max() > _DUPLICATE_COSINE**2 or not is_outweighed.any():
            continue
        # Only a new pattern may displace an atom that a narrow batch lacks.
        reserves = usual_weights * (_ABSENT_FRACTION if is_novel[candidate] or is_representative else 1)
        costs = np.where(is_outweighed, factors * (weights + reserves), np.inf)
        index = int(costs.argmin())
        if gain > costs[index]:
            replacements[index], atoms[index], is_available[index] = candidate, proposal[candidate], False
            coherences[index] = coherences[:, index] = overlaps * (np.arange(len(atoms)) != index)
            uniqueness = 1 - coherences.max(axis=1)
        elif is_novel[candidate]:
            # As in the Misra-Gries sketch, a recurring pattern lowers that weight until it exceeds it.
            weights[index], is_available[index] = max(0, weights[index] - gain / factors[index]), False
    return replacements
