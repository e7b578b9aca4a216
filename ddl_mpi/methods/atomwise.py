"""The frame of the methods that, like K-SVD, update one atom at a time."""

from abc import abstractmethod

import numpy as np

from ddl_mpi.methods.rivals import Rival
from ddl_mpi.sparse.sweep import Sweep


class AtomwiseMethod(Rival):
    @abstractmethod
    def agree_on_atom(self, index: int, atoms: np.ndarray, scatters: np.ndarray) -> None:
        """Move each node's copy of one atom, in place, to the top eigenvector of the summed matrices E'E."""

    def step(self, iteration: int) -> None:
        self.renew(iteration)
        sweeps = []
        for node in self.nodes:
            fit = self.fit(node, self.samples(node))
            weights = self.shareable(node, fit, hide_residuals=False)
            sweeps.append(Sweep(fit.codes, fit.residuals, self.n_atoms, weights))
        scatters = np.empty((len(self.nodes), self.features, self.features))
        for index in range(self.n_atoms):
            atoms = self.atoms[:, index].copy()
            for sweep, atom, scatter in zip(sweeps, atoms, scatters, strict=True):
                restricted = sweep.release(index, atom)
                np.dot(restricted.T, restricted, out=scatter)
            self.agree_on_atom(index, atoms, scatters)
            self.atoms[:, index] = atoms
            for sweep, atom in zip(sweeps, atoms, strict=True):
                sweep.refit(index, atom)
