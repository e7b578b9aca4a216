"""K-SVD's pass over the atoms, for one set of coded samples."""

import numpy as np

from ddl_mpi.runtime.jit import kernel
from ddl_mpi.sparse.codes import Codes


@kernel
def _add_back(residuals: np.ndarray, users: np.ndarray, values: np.ndarray, atom: np.ndarray) -> np.ndarray:
    restricted = np.empty((len(users), len(atom)))
    for place, user in enumerate(users):
        for feature in range(len(atom)):
            residuals[user, feature] += values[place] * atom[feature]
            restricted[place, feature] = residuals[user, feature]
    return restricted


@kernel
def _project_out(residuals: np.ndarray, users: np.ndarray, atom: np.ndarray) -> None:
    for user in users:
        value = 0.0
        for feature in range(len(atom)):
            value += residuals[user, feature] * atom[feature]
        for feature in range(len(atom)):
            residuals[user, feature] -= value * atom[feature]


class Sweep:
    """For each atom in turn, call `release` with its old value and then `refit` with the new one."""

    def __init__(
        self, codes: Codes, residuals: np.ndarray, n_atoms: int, weights: np.ndarray | None = None
    ) -> None:
        users, slots = np.nonzero(codes.values)
        atoms = codes.indices[users, slots]
        order = np.argsort(atoms, kind="stable")
        users, slots = users[order], slots[order]
        ends = np.cumsum(np.bincount(atoms, minlength=n_atoms)).tolist()
        self._spans = [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        self._users, self._values, self._residuals = users, codes.values[users, slots], residuals
        self._roots = None if weights is None else np.sqrt(weights[users, slots])[:, None]

    def release(self, index: int, atom: np.ndarray) -> np.ndarray:
        """The restricted residual E of (2) and (3), one row for each sample that uses the atom."""
        span = self._spans[index]
        restricted = _add_back(self._residuals, self._users[span], self._values[span], atom)
        if self._roots is not None:
            restricted *= self._roots[span]
        return restricted

    def refit(self, index: int, atom: np.ndarray) -> None:
        """The local projection (6)."""
        _project_out(self._residuals, self._users[self._spans[index]], atom)
