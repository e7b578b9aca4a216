"""Disclosure control: what a node may put into a sum that leaves it.

A sum over one sample is that sample. So is a sum over copies of it, or one that it dominates, and many sums
over a few samples give their span. So copies count once (`different_samples`), a node needs enough distinct
samples (`has_revealing_span`), and each sample is limited to a small fraction of each sum.
Where no sample could be kept, samples are mixed (see `blending`).
"""

import numpy as np

from ddl_mpi.privacy.copies import select_distinct_rows
from ddl_mpi.runtime.jit import kernel
from ddl_mpi.sparse.statistics import unit_rows

_ROUNDING = 1e-8  # of the mean eigenvalue; weaker directions are not a sample's own
_MAX_SPAN_LEVERAGE = 0.99  # a row with a leverage of 1 is linearly independent of the others
_MAX_LONE_COSINE = 0.8  # the last steps before a sample is excluded can still add about 0.1
_MAX_DISTANCE_RATIO = 2.0  # of squared distances from an atom
_PATTERN_COSINE = 0.87  # unrelated samples seldom come so near one atom, even with a dozen features
_FADES_FROM = 2.0  # times the ceiling; a larger term counts for less the larger it is


def crowd(min_samples: int) -> int:
    """Return the number of distinct samples that a pattern needs, and that a node needs to contribute."""
    return 2 * min_samples


def different_samples(samples: np.ndarray, min_samples: int, multiples_are_copies: bool = True) -> np.ndarray:
    """Return a mask of the non-zero samples that keeps only the first of each set of near-duplicates."""
    if min_samples == 1:
        return np.ones(len(samples), bool)
    return select_distinct_rows(samples, crowd(min_samples), multiples_are_copies)


def has_revealing_span(rows: np.ndarray) -> bool:
    """Test whether the span of distinct rows identifies any of them.

    Sums over many iterations give a node's span. It is harmless if there are as many rows as features, or if
    the rows lie in a subspace of at most half their number of dimensions, and none adds a dimension to it.
    """
    if len(rows) >= rows.shape[1]:
        return False
    if not len(rows) or np.isnan(rows).any():
        return True
    precision = np.finfo(np.float32 if rows.dtype == np.float32 else np.float64).eps
    peaks = np.abs(rows, dtype=np.float64).max(axis=1, keepdims=True)
    basis, values, _ = np.linalg.svd(rows / peaks, full_matrices=False)
    basis = basis[:, values > values[0] * precision * np.sqrt(rows.shape[1])]
    return bool(2 * basis.shape[1] > len(rows) or np.square(basis).sum(axis=1).max() > _MAX_SPAN_LEVERAGE)


@kernel
def _ceilings(indices: np.ndarray, terms: np.ndarray, n_sums: int, parts: int) -> np.ndarray:
    """For each sum, the highest level such that terms cut down to it are at most 1 / `parts` of their total.

    It is 0 for a sum with fewer than `parts` terms.
    """
    largest, rest = np.zeros((n_sums, parts)), np.zeros(n_sums)
    for use in range(len(terms)):
        index, term = indices[use], terms[use]
        if term > largest[index, parts - 1]:
            for place in range(parts):
                term, largest[index, place] = (
                    min(term, largest[index, place]),
                    max(term, largest[index, place]),
                )
        rest[index] += term
    levels = np.full(n_sums, np.inf)
    for index in range(n_sums):
        for cut in range(parts - 1, -1, -1):
            rest[index] += largest[index, cut]
            levels[index] = min(levels[index], rest[index] / (parts - cut))
    return levels


@kernel
def _compute_cosine(sample: np.ndarray, atom: np.ndarray) -> float:
    """Return the absolute cosine over the sample's known features."""
    dot = sample_square = atom_square = zero = sample.dtype.type(0)
    for feature in range(len(sample)):
        value, entry = sample[feature], atom[feature]
        entry = entry if value == value else zero  # selects, which vectorize, and no branch
        value = value if value == value else zero
        dot += value * entry
        sample_square += value * value
        atom_square += entry * entry
    return abs(dot) / np.sqrt(np.float64(sample_square) * atom_square + 1e-300)


@kernel
def exclude_memorized_samples(
    samples: np.ndarray, atoms: np.ndarray, indices: np.ndarray, values: np.ndarray, min_samples: int
) -> np.ndarray:
    """Return `values` with zeros where a sample is near an atom, and the atom's other users are not.

    Such an atom would converge to one sample, although other samples use it with smaller coefficients.
    The sample is compared with the user that ranks at `min_samples` by its cosine.
    """
    cosines, highest = np.zeros(values.shape), np.zeros((len(atoms), min_samples))
    for sample in range(len(values)):
        largest = 0.0
        for slot in range(values.shape[1]):
            largest = max(largest, abs(values[sample, slot]))
        for slot in range(values.shape[1]):
            if 2 * abs(values[sample, slot]) > largest:  # the nearest atom has a major coefficient
                atom = indices[sample, slot]
                cosine = cosines[sample, slot] = _compute_cosine(samples[sample], atoms[atom])
                for rank in range(min_samples if cosine > _MAX_LONE_COSINE else 0):
                    cosine, highest[atom, rank] = (
                        min(cosine, highest[atom, rank]),
                        max(cosine, highest[atom, rank]),
                    )
    remaining = values.copy()
    for sample in range(len(values)):
        for slot in range(values.shape[1]):
            cosine, reference = cosines[sample, slot], highest[indices[sample, slot], min_samples - 1]
            is_apart = reference < _PATTERN_COSINE and 1 - reference > _MAX_DISTANCE_RATIO * (1 - cosine)
            if cosine > _MAX_LONE_COSINE and is_apart:
                remaining[sample, slot] = 0
    return remaining


@kernel
def shareable_weights(
    indices: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    n_atoms: int,
    min_samples: int,
    hide_residuals: bool,
) -> np.ndarray:
    """A weight in [0, 1] for each coefficient x of a sample with the residual r. Samples must be different.

    First, a term fades out if its x^2 is far above 1 / `min_samples` of its atom's total, since even a
    bounded pull would, iteration by iteration, turn an atom into that sample. Then terms are cut down until
    none is above that share of the atom's sum of squared terms. A term is its pull |x||r| with
    `hide_residuals`, and else its size x^2 + |r|^2. So atoms with fewer users get no weight at all.
    """
    count, slots = values.shape
    atoms, weights = indices.ravel(), (values != 0).astype(values.dtype).ravel()
    if min_samples == 1:
        return weights.reshape(count, slots)
    squares = values.ravel().astype(np.float64) ** 2
    levels, terms = _ceilings(atoms, squares, n_atoms, min_samples), np.empty(count * slots)
    for sample in range(count):
        error = errors[sample]
        for use in range(sample * slots, (sample + 1) * slots):
            square, level = squares[use], levels[atoms[use]]
            if square > level:
                weights[use] = level / square * min(1.0, _FADES_FROM * level / square)
            # Exactly fitted samples keep a tiny term, and so count as users.
            term = square * (error + 1e-12 * square) if hide_residuals else (square + error) ** 2
            terms[use] = term * np.float64(weights[use]) ** 2
    levels = _ceilings(atoms, terms, n_atoms, min_samples)
    for use in range(len(terms)):
        if terms[use] > levels[atoms[use]]:
            weights[use] *= np.sqrt(levels[atoms[use]] / terms[use])
    return weights.reshape(count, slots)


def shareable_terms(terms: np.ndarray, min_samples: int) -> np.ndarray:
    """Terms of one sum, each cut down to at most 1 / `min_samples` of the total magnitude."""
    sizes = np.abs(terms, dtype=np.float64)
    level = _ceilings(np.zeros(len(terms), np.int32), sizes, 1, min_samples)[0]
    return terms if min_samples == 1 else terms.clip(-level, level)


def feature_ceilings(samples: np.ndarray, min_samples: int) -> np.ndarray:
    """For sums that are taken feature by feature: the magnitude that `min_samples` samples reach."""
    if min_samples == 1 or len(samples) < min_samples:
        return np.full(samples.shape[1], np.inf if min_samples == 1 else 0.0)
    magnitudes = (np.abs(column, dtype=np.float64) for column in samples.T)
    return np.array([np.partition(column, -min_samples)[-min_samples] for column in magnitudes])


def hidden_in_scatter(rows: np.ndarray, min_samples: int, directions: np.ndarray | None = None) -> np.ndarray:
    """Which different rows may enter a sum of outer products: none that is among a few to have a direction.

    A row's leverage is its share of the sum in the direction where it stands out most: along a feature, or
    within the columns of `directions`, by default all. Leaving one out raises the others', so the test is
    repeated.
    """
    kept, rows = np.arange(len(rows)), rows.astype(np.float64)
    seen = rows if directions is None else rows @ directions
    seen = unit_rows(seen.T).T  # so that a faint feature does not pass for rounding
    while min_samples > 1 and len(kept):
        scatter, squares = seen[kept].T @ seen[kept], np.square(rows[kept])
        floor = _ROUNDING * scatter.trace() / len(scatter) + 1e-300
        scatter[np.diag_indices(len(scatter))] += floor
        leverage = np.einsum("ij,ij->i", seen[kept] @ np.linalg.inv(scatter), seen[kept])
        leverage = np.maximum(leverage, (squares / (squares.sum(axis=0) + 1e-300)).max(axis=1))
        if (is_hidden := leverage * (min_samples - 0.5) < 1).all():
            break
        kept = kept[is_hidden]
    return kept
