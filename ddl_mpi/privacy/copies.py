"""Decide which rows are near-duplicates, so that each repeated record counts once.

Nearly parallel rows form a group. A small group is one record. In a larger one, each isolated cluster is one
record, and the other rows are a pattern or a continuum. Rows on a common offset are one cluster too, so they
are told from a record by their deviations, and are compared again without the offset.
"""

import numpy as np

from ddl_mpi.privacy.near_duplicates import (
    group_by_direction,
    hash_rows,
    label_isolated_clusters,
    merge_incomplete_rows,
    split_norms,
)

_MIN_OFFSET_FRACTION = 0.2  # of the rows: a smaller cluster is always a record
_MAX_DEPTH = 1  # of the recursion into standardized groups
_MAX_JITTER = 0.2  # relative to the standard deviation of the record's own values
_MAX_ARBITRARY_JITTER = 0.05  # likewise; the tightest classes of real tables have about 0.1
_TEST_SHAPE = 1024, 256  # the rows and features that suffice to test for independence
_MIN_TEST_FEATURES, _ALONE_FRACTION = 8, 0.95
_MAX_DEVIATION = 2  # times the median: a more distant row is a neighbour of the cluster, and is not tested
_SIGNIFICANCE = 5  # standard errors
_MAX_EXPONENT = 400  # of 2, so that squares stay within the range of float64


def select_distinct_rows(samples: np.ndarray, min_group_size: int, multiples_are_copies: bool) -> np.ndarray:
    """Return a mask of the non-zero rows that keeps only the first of each set of near-duplicates.

    Args:
        samples: Rows, with NaN for missing values. Rows are compared on the features that both have.
        min_group_size: Fewer nearly parallel rows than this count once, whatever their amplitudes.
        multiples_are_copies: Whether exact multiples count once, however many there are.
    """
    if not len(samples):
        return np.zeros(0, bool)
    if samples.dtype != np.float32:
        samples = samples.astype(np.float64, copy=False)
        peaks = np.fmax.reduce(np.abs(samples), axis=1, initial=0)
        exponents = np.frexp(peaks)[1]
        if np.abs(exponents).max() > _MAX_EXPONENT:
            centered = exponents - int(np.median(exponents[peaks > 0]))
            samples = np.ldexp(samples, (centered.clip(-_MAX_EXPONENT, _MAX_EXPONENT) - exponents)[:, None])
    return _select_rows(np.ascontiguousarray(samples), min_group_size, multiples_are_copies, 0)


def _select_rows(samples: np.ndarray, min_size: int, ignore_norms: bool, depth: int) -> np.ndarray:
    rows, norms = split_norms(samples)
    known = np.empty((0, 0), np.float32)
    if np.isnan(norms).any():
        known = (~np.isnan(samples)).astype(np.float32)
        rows, norms = split_norms(np.nan_to_num(samples))
    kept = norms > 0
    groups = group_by_direction(rows, hash_rows(rows), norms, kept, ignore_norms)
    if len(known):
        merge_incomplete_rows(rows, known, kept, groups)
    indices = np.arange(len(rows))
    large_size = max(min_size, int(_MIN_OFFSET_FRACTION * np.count_nonzero(kept)))

    def find_large_sets(labels: np.ndarray) -> list[np.ndarray]:
        large = np.flatnonzero(np.bincount(labels[kept]) >= large_size)
        return [np.flatnonzero(kept & (labels == label)) for label in large]

    clusters = label_isolated_clusters(rows, norms, known, groups, kept, min_size, large_size)
    has_large_record = False
    large_clusters = find_large_sets(clusters)
    # An offset is common to all rows but outliers, so a tight cluster beside enough other rows is a record.
    has_other_rows = int(np.count_nonzero(kept)) - sum(map(len, large_clusters)) >= large_size
    for members in large_clusters:
        # Few features often pass for independent, so there a cluster without other rows is an offset.
        is_alone = len(members) >= _ALONE_FRACTION * np.count_nonzero(kept)
        is_testable = samples.shape[1] >= _MIN_TEST_FEATURES or not is_alone
        subset = samples[members[:: -(-len(members) // _TEST_SHAPE[0])]]
        if is_testable and _is_jittered_record(subset, has_other_rows):
            has_large_record = True
        else:
            clusters[members] = members
    kept &= clusters == indices
    if has_large_record:  # it has skewed `large_size`, and may have hidden other clusters
        kept[kept] = _select_rows(samples[kept], min_size, ignore_norms, depth)
        return kept
    kept &= (groups == indices) | (np.bincount(groups[kept], minlength=len(rows))[groups] >= min_size)
    for members in find_large_sets(groups) if depth < _MAX_DEPTH else ():
        deviations, _, scales = _center_columns(samples[members])
        kept[members] = _select_rows(deviations / np.where(scales > 0, scales, 1), min_size, False, depth + 1)
    return kept


def _center_columns(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the deviations, and each column's mean and standard deviation over its known values."""
    is_known = ~np.isnan(samples)
    counts = np.maximum(is_known.sum(axis=0), 1)
    means = samples.sum(axis=0, dtype=np.float64, where=is_known) / counts
    deviations = samples - means
    return deviations, means, np.sqrt(np.square(deviations).sum(axis=0, where=is_known) / counts)


def _is_jittered_record(samples: np.ndarray, has_other_rows: bool) -> bool:
    """Test whether a cluster is one record plus measurement noise, and not a signal on an offset.

    Such noise is small, has one absolute or one relative level, and is independent between features.
    With `has_other_rows`, noise below `_MAX_ARBITRARY_JITTER` may be of any kind, such as drift or rounding.
    """
    filled = np.nan_to_num(samples).astype(np.float64)
    samples = samples * np.where(filled @ filled[0] < 0, -1, 1)[:, None]
    distances = np.linalg.norm(np.nan_to_num(_center_columns(samples)[0]), axis=1)
    deviations, means, scales = _center_columns(samples[distances <= _MAX_DEVIATION * np.median(distances)])
    jitter, spread = np.linalg.norm(scales), np.linalg.norm(means - means.mean())
    if jitter > _MAX_JITTER * spread:
        return False
    if has_other_rows and jitter <= _MAX_ARBITRARY_JITTER * spread:
        return True
    columns = np.flatnonzero(scales > 1e-12 * np.abs(means))
    if not len(columns):
        return True
    columns = columns[:: -(-len(columns) // _TEST_SHAPE[1])]
    scores = np.nan_to_num(deviations[:, columns])
    known_count = np.count_nonzero(scores) / len(columns)
    levels = np.log(scales[columns]), np.log(scales[columns] / (np.abs(means[columns]) + scales[columns]))
    if min(level.std() for level in levels) > 0.2 + _SIGNIFICANCE / 3 / np.sqrt(known_count):
        return False
    count, n_features = scores.shape
    scores /= np.linalg.norm(scores, axis=0)
    # Under independence, a squared correlation has a mean of 1 / (count - 1), and variances add up.
    excess = np.square(scores.T @ scores).sum() - n_features - n_features * (n_features - 1) / (count - 1)
    squares = np.square(scores)
    max_variance = squares.var(axis=0).sum() * (1.2 + _SIGNIFICANCE * np.sqrt(2 / count))
    return bool(excess < _SIGNIFICANCE * 2 * n_features / count and squares.sum(axis=1).var() <= max_variance)
