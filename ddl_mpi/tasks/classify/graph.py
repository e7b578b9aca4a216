"""The supervised nearest-neighbour graph. It is sparse, and takes n log n time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ddl_mpi.storage.shards import spread_order

# A larger class is halved until its parts are this small, and neighbours are sought within a part.
_EXACT_UP_TO = 1024
# A narrow kernel would ignore the large changes, such as lighting, that the atoms must learn to ignore.
_WIDTH = 10.0
_ENOUGH, _ENOUGH_PER_FEATURE = 40_000, 100  # samples, to estimate the scatter between neighbours


def members_by_class(labels: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def halves(rows: np.ndarray, members: np.ndarray) -> list[np.ndarray]:
    """These samples, cut at the median of about their direction of largest spread."""
    centred = rows[members]
    centred -= centred.mean(axis=0)
    along = centred @ centred[np.argmax(np.einsum("ij,ij->i", centred, centred))]
    for _ in range(2):
        along = centred @ (along @ centred)
        along /= max(np.abs(along).max(), 1e-30)
    return np.array_split(members[np.argsort(along, kind="stable")], 2)


def _parts(rows: np.ndarray, members: np.ndarray) -> Iterator[np.ndarray]:
    if len(members) <= _EXACT_UP_TO:
        yield members
    else:
        for half in halves(rows, members):
            yield from _parts(rows, half)


def _some(parts: list[np.ndarray], share: float) -> list[np.ndarray]:
    return [parts[place] for place in np.sort(spread_order(len(parts), 0, math.ceil(share * len(parts))))]


def neighbour_graph(rows: np.ndarray, labels: np.ndarray, neighbours: int, is_thinned: bool = False) -> Any:
    """W_ij = exp(-|y_i - y_j|^2 / delta) if i and j share a class and one is among the other's nearest.

    The width delta is ten times the mean of those squared distances. A thinned graph, which serves for sums
    over the edges, covers only enough of each large class's parts, evenly spread.
    """
    ones, others, squares = [], [], []
    share = (
        min(1.0, max(_ENOUGH, _ENOUGH_PER_FEATURE * rows.shape[1]) / max(1, len(rows))) if is_thinned else 1
    )
    classes = (list(_parts(rows, members)) for members in members_by_class(labels))
    for part in (part for parts in classes for part in _some(parts, share)):
        if len(part) < 2:
            continue
        block = rows[part] - rows[part[0]]  # near the origin, small distances keep their digits
        distances = -2 * (block @ block.T)
        lengths = distances.diagonal() / -2
        distances += lengths
        np.fill_diagonal(distances, np.inf)
        places = np.arange(len(part))
        for _ in range(min(neighbours, len(part) - 1)):
            nearest = distances.argmin(axis=1)
            ones.append(part)
            others.append(part[nearest])
            squares.append(distances[places, nearest] + lengths)
            distances[places, nearest] = np.inf
    shape = (len(rows), len(rows))
    if not ones:
        return csr_array(shape, dtype=rows.dtype)
    square = np.concatenate(squares).clip(0)
    heat = np.exp(-square / max(_WIDTH * square.mean(), 1e-30))
    directed = csr_array((heat, (np.concatenate(ones), np.concatenate(others))), shape)
    return directed.maximum(directed.T)
