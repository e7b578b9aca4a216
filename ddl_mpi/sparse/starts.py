"""Dictionaries to start from. They depend on no data, so every node can make the same one."""

import math

import numpy as np

from ddl_mpi.sparse.statistics import unit_rows

STARTS = ("dct", "random")


def random_atoms(count: int, features: int, *key: int) -> np.ndarray:
    return unit_rows(np.random.default_rng(key).standard_normal((count, features)))


def _cosines(count: int, length: int) -> np.ndarray:
    waves = np.cos(np.pi / count * np.outer(np.arange(count), np.arange(length) + 0.5))
    if length > 2:
        waves[1:] -= waves[1:].mean(axis=1, keepdims=True)
    return unit_rows(waves)


def dct_atoms(count: int, features: int) -> np.ndarray:
    """The overcomplete DCT, lowest frequencies first.

    It is two-dimensional if the width is that of a grey or colour patch of at least 4 x 4.
    """
    for channels in (1, 3):
        side = math.isqrt(features // channels)
        if side >= 4 and side * side * channels == features:
            break
    else:
        return _cosines(max(count, features), features)[:count]
    per_axis = max(side, math.ceil(math.sqrt(count / channels)))
    waves, colours = _cosines(per_axis, side), _cosines(channels, channels)
    down, across, colour = np.indices((per_axis, per_axis, channels)).reshape(3, -1)
    # Colour varies more slowly than brightness.
    chosen = np.argsort((down**2 + across**2 + 1) * np.where(colour, 4, 1), kind="stable")[:count]
    atoms = np.einsum("ni,nj,nc->nijc", waves[down[chosen]], waves[across[chosen]], colours[colour[chosen]])
    return atoms.reshape(count, features)
