"""Groups of rows that repeat one record, exactly or with jitter. Cross-validation must not separate them.

No distance is fixed: rows are duplicates if they are much closer to each other than to any other row.
"""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_PARTITION_SIZE = 512  # rows that are compared with each other; it bounds the cost per row
_TREE_COUNT = 3  # a partition's boundary separates some duplicates, which another tree then joins
_MIN_LINKED_FRACTION = 0.1  # of the rows; with fewer links, the missed ones do not justify another tree
_MIN_DISTANCE_RATIO = 1.5  # of the nearest other row to the farthest duplicate
_RESOLUTION = 1e-5  # of squared distances in float32, relative to the rows' variance
_MAX_CLASS_FRACTION = 0.1  # a larger cluster is a mode of its class, from which new samples will come too
_MAX_CHANCE_MATCHES = 0.01  # expected copies of a row if its features were independent


def group_duplicates(samples: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each row's group, as the index of the group's first row. `rows` are the prepared `samples`."""
    indices, rng = np.arange(len(rows)), np.random.default_rng(0)
    if len(rows) < 3:
        return indices
    _, first_copies, inverse = np.unique(_view_as_records(rows), return_index=True, return_inverse=True)
    copies = first_copies[inverse]
    links = [np.stack([indices, copies])]
    for _ in range(_TREE_COUNT if len(first_copies) > _PARTITION_SIZE else 1):
        tree_links = [part[_link_duplicates(rows[part])] for part in _partition(rows, first_copies, rng)]
        links += tree_links
        if len(np.unique(np.hstack(tree_links))) < _MIN_LINKED_FRACTION * len(first_copies):
            break
    sources, targets = np.hstack(links)
    graph = coo_array((np.ones(len(sources), bool), (sources, targets)), (len(rows), len(rows)))
    components = connected_components(graph, directed=False)[1]
    groups = np.unique(components, return_index=True)[1][components]
    groups = np.where(_compute_class_fractions(groups, labels) > _MAX_CLASS_FRACTION, copies, groups)
    return np.where(
        (_compute_class_fractions(groups, labels) == 1) | _is_chance_match(samples, copies), indices, groups
    )


def _view_as_records(rows: np.ndarray) -> np.ndarray:
    """One comparable item per row. Sorting these is much faster than `np.unique(axis=0)`."""
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


def _compute_class_fractions(groups: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For each row, the fraction of its class that is in its group."""
    _, inverse, counts = np.unique(labels * len(groups) + groups, return_inverse=True, return_counts=True)
    return counts[inverse] / np.bincount(labels)[labels]


def _partition(rows: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield the leaves of a random projection tree over `members`, with one direction per level."""
    depth = int(np.ceil(np.log2(max(1, len(members) / _PARTITION_SIZE))))
    leaves = [members]
    for projections in rng.standard_normal((depth, rows.shape[1]), np.float32) @ rows.T:
        leaves = [half for leaf in leaves for half in np.array_split(leaf[np.argsort(projections[leaf])], 2)]
    yield from leaves


def _link_duplicates(rows: np.ndarray) -> np.ndarray:
    """Return index pairs that link each row to its neighbours before the largest jump in their distances."""
    if len(rows) < 3:
        return np.zeros((2, 0), int)
    centred = rows - rows.mean(axis=0)
    products = centred @ centred.T
    norms = products.diagonal()
    squares = (norms + norms[:, None] - 2 * products).clip(_RESOLUTION * norms.mean() + 1e-30)
    # The first column is the row itself. A record's copies are a minority of the rows.
    ordered = np.sort(squares, axis=1)[:, 1 : 3 + int(_MAX_CLASS_FRACTION * len(rows))]
    ratios = ordered[:, 1:] / ordered[:, :-1]
    radii = np.take_along_axis(ordered, ratios.argmax(axis=1, keepdims=True), axis=1)
    linked = np.flatnonzero(ratios.max(axis=1) > _MIN_DISTANCE_RATIO**2)
    sources, targets = np.nonzero(squares[linked] <= radii[linked])
    return np.stack([linked[sources], targets])


def _is_chance_match(rows: np.ndarray, copies: np.ndarray) -> np.ndarray:
    """Which rows have copies because their features take few values. New samples will repeat those too."""
    copy_counts = np.bincount(copies)[copies]
    expected_counts = np.where(copy_counts > 1, float(len(rows)), 0)
    for column in rows.T:
        if expected_counts.max() < _MAX_CHANCE_MATCHES:
            break
        _, inverse, counts = np.unique(column, return_inverse=True, return_counts=True)
        expected_counts *= (counts[inverse] - copy_counts) / (len(rows) - copy_counts).clip(1)
    return expected_counts >= _MAX_CHANCE_MATCHES
