"""What the network is measured against: K-SVD and MOD on pooled data, and K-SVD on each node alone."""

from abc import abstractmethod

import numpy as np
from msgspec import Struct

from ddl_mpi.methods.base import DictionaryMethod, Fit
from ddl_mpi.sparse.statistics import turn_towards, unit_rows
from ddl_mpi.sparse.sweep import Sweep


def _ksvd_update(atoms: np.ndarray, fit: Fit, weights: np.ndarray | None = None) -> None:
    """Aharon, Elad and Bruckstein (2006): each atom becomes its restricted residual's top singular vector."""
    sweep = Sweep(fit.codes, fit.residuals, len(atoms), weights)
    for index, atom in enumerate(atoms):
        restricted = sweep.release(index, atom)
        if restricted.any():
            top = np.linalg.eigh(restricted.T @ restricted)[1][:, -1]
            atom[:] = top if top @ atom >= 0 else -top
        sweep.refit(index, atom)


def _replace_unused(atoms: np.ndarray, samples: np.ndarray, fit: Fit) -> None:
    """The usual remedy, which puts raw samples into the dictionary: the worst fitted ones."""
    uses = np.bincount(fit.codes.indices[fit.codes.values != 0], minlength=len(atoms))
    worst = np.argsort(-fit.errors, kind="stable")[: np.count_nonzero(uses == 0)]
    worst = worst[fit.errors[worst] > 0]
    atoms[np.flatnonzero(uses == 0)[: len(worst)]] = unit_rows(samples[worst])


class _NoSettings(Struct, frozen=True):
    pass


class Local(DictionaryMethod):
    """Its dictionaries leave their nodes for the run folder, so the privacy guard applies here too."""

    decentralised = False

    def step(self, iteration: int) -> None:
        for node in self.nodes:
            fit = self.fit(node, self.samples(node))
            _ksvd_update(self.atoms[node], fit, self.shareable(node, fit, hide_residuals=False))


class _Pooled(DictionaryMethod):
    """Every sample is sent to the root, which learns and sends the dictionary back."""

    Settings = _NoSettings
    decentralised = False
    pooled = True

    @abstractmethod
    def update(self, atoms: np.ndarray, fit: Fit) -> None: ...

    def prepare(self) -> None:
        assert self.problem.at_centre
        self._at_centre, self._pool = self.problem.at_centre, np.empty(0)

        def keep(ranks: list[list[np.ndarray]]) -> None:
            self._pool = np.concatenate([part for parts in ranks for part in parts])

        self._at_centre([self.samples(node) for node in self.nodes], keep)

    def step(self, iteration: int) -> None:
        def learn(_: object) -> np.ndarray:
            fit = self.fit(0, self._pool)
            self.update(self.atoms[0], fit)
            _replace_unused(self.atoms[0], self._pool, fit)
            return self.atoms[0]

        self.atoms[:] = self._at_centre(None, learn)


class PooledKsvd(_Pooled):
    def update(self, atoms: np.ndarray, fit: Fit) -> None:
        _ksvd_update(atoms, fit)


class PooledMod(_Pooled):
    """Engan, Aase and Husoy (1999): all atoms at once by least squares."""

    def update(self, atoms: np.ndarray, fit: Fit) -> None:
        codes = fit.codes.to_csr(self.n_atoms)
        step = np.linalg.pinv((codes.T @ codes).toarray(), rtol=1e-12, hermitian=True) @ (
            codes.T @ fit.residuals
        )
        turn_towards(atoms[None], (atoms + step)[None], 0)
