"""Linear maps that even out a spectrum, so that atoms which are alike can be told apart.

They are made from a sketch of the samples' scatter matrix, which is linear in it and so can be averaged:
its lower triangle or, for wide data, its diagonal and its product with a fixed random matrix.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from ddl_mpi.sparse.linear_map import LinearMap

_WIDEST_EXACT = 256
_SKETCH_RANK = 32
# Eigenvalues are raised by this share of their mean, which bounds how far noise can be amplified.
_FULL_FLOOR, _MILD_FLOOR = 3e-6, 1e-3
_ROUNDING = 3e-7  # of the mean eigenvalue: a float32 sketch cannot tell a smaller one from zero
# Of the eigenvalues. On patches and other natural signals, about this much gives the best dictionaries.
_MILD_POWER = 0.15


class Whitening:
    """Scales the columns, and then stretches rows by `gains` along the orthonormal columns of `basis`."""

    def __init__(self, scales: np.ndarray, basis: np.ndarray, gains: np.ndarray) -> None:
        self.scales, self._basis = scales.astype(np.float32), basis.astype(np.float32)
        self._stretches = [((gains**sign - 1) * basis).T.astype(np.float32) for sign in (1, -1)]
        self._dense: list[LinearMap] = []
        self.is_exact = basis.shape[0] == basis.shape[1]
        """Whether it is from a whole scatter matrix."""
        if self.is_exact:
            forward, backward = ((gains**sign * basis) @ basis.T for sign in (1, -1))
            self._dense = [LinearMap(scales[:, None] * forward), LinearMap(backward / scales)]
        # The mean square gain of each column, forwards and backwards.
        forth, back = (1 + np.square(basis) @ (gains**power - 1) for power in (2, -2))
        self.distortion = float(np.sqrt(np.mean(forth * scales**2) * np.mean(back / scales**2)))
        """By how much rounding errors that are even before the map grow, relative to the signal, after it."""

    def forward(self, rows: np.ndarray) -> np.ndarray:
        return self._dense[0](rows) if self._dense else self._stretch(rows * self.scales, 0)

    def backward(self, rows: np.ndarray) -> np.ndarray:
        return self._dense[1](rows) if self._dense else self._stretch(rows, 1) / self.scales

    def _stretch(self, rows: np.ndarray, direction: int) -> np.ndarray:
        return rows + rows @ self._basis @ self._stretches[direction]


class Whitenings(NamedTuple):
    full: Whitening
    mild: Whitening


@cache
def probe(features: int) -> np.ndarray:
    """The directions in which a sketch looks at samples."""
    if features <= _WIDEST_EXACT:
        return np.eye(features)
    return np.linalg.qr(np.random.default_rng(0).standard_normal((features, _SKETCH_RANK)))[0]


def sketch_length(features: int) -> int:
    return features * (features + 1) // 2 if features <= _WIDEST_EXACT else features * (1 + _SKETCH_RANK)


def sketch(rows: np.ndarray) -> np.ndarray:
    """Of the scatter matrix, scaled to a trace of 1."""
    rows, features = rows.astype(np.float64), rows.shape[1]
    rows /= np.linalg.norm(rows) or 1
    if features <= _WIDEST_EXACT:
        return (rows.T @ rows)[np.tri(features, dtype=bool)]
    return np.c_[np.square(rows).sum(axis=0), rows.T @ (rows @ probe(features))].ravel()


@lru_cache(maxsize=2)  # nodes that hold the same sketch share the work
def whitenings(sketched: bytes, features: int, rank: int) -> Whitenings:
    """From a float32 sketch. Directions past the first `rank` can hold only noise, and are not evened out."""
    values = np.frombuffer(sketched, np.float32).astype(np.float64)
    if not values.any():
        return Whitenings(*2 * [Whitening(np.ones(features), np.zeros((features, 0)), np.ones(0))])
    variances: np.ndarray
    if features <= _WIDEST_EXACT:
        scatter, lower = np.zeros((features, features)), np.tri(features, dtype=bool)
        scatter.T[lower] = scatter[lower] = values
        variances, factor = scatter.diagonal(), None
    else:  # the Nystrom approximation
        variances, product = np.split(values.reshape(features, -1), [1], axis=1)
        core, axes = np.linalg.eigh(probe(features).T @ product)
        variances, factor = variances[:, 0], product @ axes / np.sqrt(np.maximum(core, 1e-6 * core[-1]))

    def whitening(scales: np.ndarray, power: float, floor: float) -> Whitening:
        total = variances @ scales**2
        if factor is None:
            spectrum, basis = np.linalg.eigh(scales[:, None] * scatter * scales)
            rest = spectrum[-min(rank, features)]
        else:
            spectrum, axes = np.linalg.eigh((scales[:, None] * factor).T @ (scales[:, None] * factor))
            basis = scales[:, None] * factor @ axes / np.sqrt(np.maximum(spectrum, 1e-12 * spectrum[-1]))
            rest = max(
                spectrum[-min(rank, _SKETCH_RANK)], (total - spectrum.sum()) / (features - _SKETCH_RANK)
            )
        level = floor * total / features
        gains = ((np.maximum(spectrum, rest).clip(0) + level) / (max(rest, 0) + level)) ** -power
        # A direction that no sample has, such as the mean of mean-free patches, is not amplified.
        gains[(spectrum < _ROUNDING * total / features) & (factor is None)] = gains.min()
        return Whitening(scales / scales.min(), basis, gains)

    spreads = np.sqrt(np.where(variances > 1e-24 * variances.max(), variances, variances.max()))
    return Whitenings(
        whitening(1 / spreads, 0.5, _FULL_FLOOR), whitening(np.ones(features), _MILD_POWER, _MILD_FLOOR)
    )
