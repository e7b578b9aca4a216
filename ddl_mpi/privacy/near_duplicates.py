"""Group rows by direction, and find the isolated clusters within those groups.

Rows at a small angle lie on the same side of most random planes (Charikar 2002), so only rows whose hashes
collide are compared, in near-linear time. A partition is a union-find array whose roots are first rows.
"""

from functools import lru_cache

import numpy as np

from ddl_mpi.runtime.jit import kernel
from ddl_mpi.sparse.linear_map import LinearMap

_MIN_COSINE = 0.99  # two measurements with 5% noise have 0.9975
_EQUALITY_TOLERANCE = 1e-6  # relative to each value, since one large feature or an offset makes all cosines 1
_PLANE_COUNT = 64
_MAX_HAMMING_DISTANCE = 8  # at a cosine of 0.9975, the mean is 1.4
_MAX_VISITS = 256  # per row and hash table, which only rows in a dense region reach
_MIN_COMMON_FEATURES = 3
_FALSE_MATCH_RATE = 0.02  # per row, for unrelated rows that have few known features in common
_SIGN_THRESHOLD = 0.2  # of the RMS value; noise within `_MIN_COSINE` seldom flips a larger value
_FEATURE_BLOCK = 16  # features between two early-exit tests

# Distances from a probe row are counted in bins that halve, relative to its norm, from 4 * _MAX_RADIUS down.
_MAX_RADIUS = 0.2  # the distance between two copies with 14% noise
_BIN_COUNT = 24
_AMPLITUDE_WEIGHT = 2.0  # noise hardly changes a norm, so a difference in amplitude counts double
# A cluster is isolated if it has this many rows for each one between 1 and 4 radii. On a line, it has 1/3.
_MIN_ISOLATION = 8
_MAX_FAILED_PROBES = 32  # in succession, per group
_GOLDEN_SECTION = 0.6180339887498949  # its multiples are evenly spread modulo 1


@lru_cache(maxsize=2)
def _get_planes(n_features: int) -> LinearMap:
    return LinearMap(np.random.default_rng(0).standard_normal((n_features, _PLANE_COUNT), np.float32))


def hash_rows(rows: np.ndarray) -> np.ndarray:
    """Return one word per row, whose bits give the row's side of each random plane."""
    return np.packbits(_get_planes(rows.shape[1])(rows) > 0).view(np.uint64)


@kernel
def split_norms(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit rows in float32, and their norms."""
    rows, norms = np.empty(samples.shape, np.float32), np.empty(len(samples))
    for index in range(len(samples)):
        sample, row, square = samples[index], rows[index], 0.0
        for feature in range(len(row)):
            square += np.float64(sample[feature]) ** 2
        norms[index] = np.sqrt(square)
        factor = 1 / norms[index] if square > 0 else 0.0
        for feature in range(len(row)):
            row[feature] = sample[feature] * factor
    return rows, norms


@kernel
def _compute_dot(rows: np.ndarray, first: int, second: int) -> float:
    total = np.float32(0)
    for feature in range(rows.shape[1]):
        total += rows[first, feature] * rows[second, feature]
    return float(total)


@kernel
def _is_equal_up_to_sign(first: np.ndarray, second: np.ndarray) -> bool:
    is_equal = is_opposite = True
    for feature in range(len(first)):
        tolerance = _EQUALITY_TOLERANCE * abs(first[feature])
        is_equal &= abs(first[feature] - second[feature]) <= tolerance
        is_opposite &= abs(first[feature] + second[feature]) <= tolerance
        if not (is_equal or is_opposite):
            return False
    return True


@kernel
def _count_bits(word: np.uint64) -> int:
    word -= word >> np.uint64(1) & np.uint64(0x5555555555555555)
    word = (word & np.uint64(0x3333333333333333)) + (word >> np.uint64(2) & np.uint64(0x3333333333333333))
    word = (word + (word >> np.uint64(4))) & np.uint64(0x0F0F0F0F0F0F0F0F)
    return np.int64(word * np.uint64(0x0101010101010101) >> np.uint64(56))  # type: ignore[return-value]


@kernel
def _find_root(parents: np.ndarray, index: int) -> int:
    while parents[index] != index:
        parents[index] = parents[parents[index]]
        index = parents[index]
    return index


@kernel
def _merge_sets(parents: np.ndarray, first: int, second: int) -> None:
    first, second = _find_root(parents, first), _find_root(parents, second)
    parents[max(first, second)] = min(first, second)


@kernel
def _flatten_sets(parents: np.ndarray) -> np.ndarray:
    for index in range(len(parents)):
        parents[index] = parents[parents[index]]
    return parents


@kernel
def group_by_direction(
    rows: np.ndarray, hashes: np.ndarray, norms: np.ndarray, kept: np.ndarray, ignore_norms: bool
) -> np.ndarray:
    """Return each unit row's single-linkage group. The first hash table clears `kept` for exact copies."""
    count, bits = len(rows), max(8, int(np.log2(len(rows))) + 3)
    table_count, mask = 2 + bits // 2, np.uint64(2**bits - 1)
    heads, successors, groups = np.empty(2**bits, np.int32), np.empty(count, np.int32), np.arange(count)
    for table in range(table_count):
        heads[:] = -1
        rotation = np.uint64(1 + table * (_PLANE_COUNT - 1) // (table_count - 1) % (_PLANE_COUNT - 1))
        for index in range(count):
            word = hashes[index]
            key = word >> rotation | word << np.uint64(_PLANE_COUNT) - rotation
            key = (~key if key >> np.uint64(bits) & np.uint64(1) else key) & mask  # invariant to the sign
            other, visits = np.int64(heads[key]), 0
            while kept[index] and other >= 0 and visits < _MAX_VISITS:
                distance = _count_bits(word ^ hashes[other])
                distance = min(distance, _PLANE_COUNT - distance)
                if not table:
                    is_match = ignore_norms or abs(norms[other] / norms[index] - 1) < _EQUALITY_TOLERANCE
                    kept[index] = not (
                        is_match and distance < 2 and _is_equal_up_to_sign(rows[index], rows[other])
                    )
                elif distance <= _MAX_HAMMING_DISTANCE:
                    if _find_root(groups, index) == _find_root(groups, other):
                        visits += _MAX_VISITS // 8  # the bucket is mostly merged already
                    elif abs(_compute_dot(rows, index, other)) > _MIN_COSINE:
                        _merge_sets(groups, index, other)
                other, visits = np.int64(successors[other]), visits + 1
            if kept[index]:
                successors[index], heads[key] = heads[key], index
    return _flatten_sets(groups)


@kernel
def _pack_signs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return bit masks of each unit row's clearly positive and clearly negative values, of the first 64."""
    positive, negative = np.zeros(len(rows), np.uint64), np.zeros(len(rows), np.uint64)
    threshold = _SIGN_THRESHOLD / np.sqrt(rows.shape[1])
    for index in range(len(rows)):
        for feature in range(min(rows.shape[1], 64)):
            positive[index] |= np.uint64(rows[index, feature] > threshold) << np.uint64(feature)
            negative[index] |= np.uint64(rows[index, feature] < -threshold) << np.uint64(feature)
    return positive, negative


@kernel
def merge_incomplete_rows(rows: np.ndarray, known: np.ndarray, kept: np.ndarray, groups: np.ndarray) -> None:
    """Merge the `groups` of rows that are parallel on their common features. `known` is 0 where missing.

    Hashes do not survive missing values, so all pairs are compared. Unrelated rows with k common features
    are within an angle t with a probability of about t^(k - 1), so a small k needs a smaller angle.
    """
    count, n_features = rows.shape
    max_square_sine = 1 - _MIN_COSINE**2
    exponents = 2 / np.maximum(np.arange(n_features + 1) - 1, 1)
    tolerances = np.minimum(max_square_sine, (_FALSE_MATCH_RATE / count) ** exponents)
    tolerances[:_MIN_COMMON_FEATURES] = -1
    is_complete = known.sum(axis=1) == n_features
    (positive, negative), is_candidate = _pack_signs(rows), np.empty(count, np.bool_)
    for first in range(count):
        if not kept[first]:
            continue
        own_positive, own_negative = positive[first], negative[first]
        for second in range(first):  # a separate loop, so that it is vectorized
            equal = own_positive & positive[second] | own_negative & negative[second]
            opposite = own_positive & negative[second] | own_negative & positive[second]
            # Parallel rows have at most one opposite sign, and antiparallel ones at most one equal sign.
            is_candidate[second] = (equal & equal - np.uint64(1) == 0) | (
                opposite & opposite - np.uint64(1) == 0
            )
        for second in range(first):
            if not (is_candidate[second] and kept[second]) or groups[first] == groups[second]:
                continue
            if is_complete[first] and is_complete[second]:
                continue
            dot = first_square = second_square = common = np.float32(0)
            for start in range(0, n_features, _FEATURE_BLOCK):
                block = slice(start, start + _FEATURE_BLOCK)
                x, y, x_known, y_known = (
                    rows[first, block],
                    rows[second, block],
                    known[first, block],
                    known[second, block],
                )
                for feature in range(len(x)):
                    dot += x[feature] * y[feature]
                    first_square += x[feature] * x[feature] * y_known[feature]
                    second_square += y[feature] * y[feature] * x_known[feature]
                    common += x_known[feature] * y_known[feature]
                if (first_square - max_square_sine) * second_square > dot * dot:
                    break  # the least-squares residual can only grow
            else:
                if dot * dot > (1 - tolerances[int(common)]) * first_square * second_square:
                    _merge_sets(groups, first, second)
    _flatten_sets(groups)


@kernel
def _bin_distance(rows: np.ndarray, norms: np.ndarray, known: np.ndarray, probe: int, other: int) -> int:
    """Return the bin of the relative distance up to sign, 0 for the nearest, or -1 beyond the last."""
    dot = _compute_dot(rows, probe, other)
    factor = np.float32(np.copysign(min(norms[other] / norms[probe], 1e6), dot))
    square = difference = along = np.float32(0)
    common = rows.shape[1] if not len(known) else 0
    if len(known):
        for feature in range(rows.shape[1]):
            weight = known[probe, feature] * known[other, feature]
            square += weight * rows[probe, feature] ** 2
            delta = weight * (factor * rows[other, feature] - rows[probe, feature])
            difference, along = difference + delta * delta, along + delta * rows[probe, feature]
            common += weight > 0
        if common < _MIN_COMMON_FEATURES or not square:
            return -1
    else:
        square = np.float32(1)
        for feature in range(rows.shape[1]):
            delta = factor * rows[other, feature] - rows[probe, feature]
            difference, along = difference + delta * delta, along + delta * rows[probe, feature]
    ratio = (difference / square + (_AMPLITUDE_WEIGHT**2 - 1) * (along / square) ** 2) / (
        4 * _MAX_RADIUS
    ) ** 2
    return max(0, _BIN_COUNT + int(np.floor(np.log2(ratio + 1e-30) / 2))) if ratio < 1 else -1


@kernel
def _find_isolated_cluster(
    rows: np.ndarray, norms: np.ndarray, known: np.ndarray, members: np.ndarray, probe: int, min_size: int
) -> np.ndarray:
    """Return a mask of `members`: the smallest isolated cluster around `probe`, if there is one."""
    bins, counts = np.empty(len(members), np.int64), np.zeros(_BIN_COUNT + 1, np.int64)
    for position, other in enumerate(members):
        bins[position] = _bin_distance(rows, norms, known, probe, other)
        counts[bins[position]] += 1
    size = 0
    for radius in range(_BIN_COUNT - 2):
        size += counts[radius]
        if size >= min_size and size >= _MIN_ISOLATION * (counts[radius + 1] + counts[radius + 2]):
            return (bins >= 0) & (bins <= radius + 2)
    return np.zeros(len(members), np.bool_)


@kernel
def _order_probes(rows: np.ndarray, norms: np.ndarray, members: np.ndarray, min_size: int) -> np.ndarray:
    """Alternate between evenly spread members and those where a one-dimensional projection is densest.

    The former find large clusters, and the latter find small, tight ones within a large group.
    """
    count = len(members)
    projections, widths = np.empty(count), np.full(count, np.inf)
    for position, index in enumerate(members):
        projections[position] = np.log(norms[index] * abs(_compute_dot(rows, index, members[0])) + 1e-300)
    ranks = np.argsort(projections)
    for rank in range(count - min_size + 1):
        widths[ranks[rank]] = projections[ranks[rank + min_size - 1]] - projections[ranks[rank]]
    probes = np.empty(2 * count, np.int64)
    for position, densest in enumerate(np.argsort(widths)):
        probes[2 * position] = members[densest]
        probes[2 * position + 1] = members[ranks[int(position * _GOLDEN_SECTION % 1 * count)]]
    return probes


@kernel
def label_isolated_clusters(
    rows: np.ndarray,
    norms: np.ndarray,
    known: np.ndarray,
    groups: np.ndarray,
    kept: np.ndarray,
    min_size: int,
    large_size: int,
) -> np.ndarray:
    """Label each row with the first row of its isolated cluster of at least `min_size` rows, or with itself.

    Copies of a record form such a cluster at the scale of their noise. A pattern that varies in amplitude,
    or any other continuum, has more rows at each larger radius. Clusters may be nested, so of those with
    `large_size` rows or more, only the smallest in each group is labelled. `known` may be empty.
    """
    labels, sizes = np.arange(len(rows)), np.zeros(len(rows), np.int64)
    for index in range(len(rows)):
        sizes[groups[index]] += kept[index]
    ends, is_visited = np.cumsum(sizes), np.zeros(len(rows), np.bool_)
    order, cursors = np.empty(len(rows), np.int64), ends - sizes
    for index in range(len(rows)):
        if kept[index]:
            order[cursors[groups[index]]] = index
            cursors[groups[index]] += 1
    for group in range(len(rows)):
        if sizes[group] < min_size:
            continue
        members, large = order[ends[group] - sizes[group] : ends[group]], order[:0]
        failure_count = 0
        for probe in _order_probes(rows, norms, members, min_size):
            if len(members) < min_size or failure_count == _MAX_FAILED_PROBES:
                break
            if is_visited[probe]:
                continue
            is_visited[probe], failure_count = True, failure_count + 1
            is_inside = _find_isolated_cluster(rows, norms, known, members, probe, min_size)
            cluster = members[is_inside]
            if len(cluster) >= large_size:
                large = cluster if not len(large) or len(cluster) < len(large) else large
            elif len(cluster):
                for index in cluster:
                    _merge_sets(labels, cluster[0], index)
                    is_visited[index] = True
                is_inside[is_inside.argmax()] = False
                members, failure_count = members[~is_inside], 0
        for index in large:
            _merge_sets(labels, large[0], index)
    return _flatten_sets(labels)
