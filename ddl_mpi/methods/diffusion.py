"""Diffusion (Chainais and Richard, 2013): adapt to the local samples, then combine with the neighbours.

    psi = D + mu X'(Y - X D)        one gradient step, with mu = step / (the largest sum of x^2)
    D = unit rows of the weighted mean of the neighbourhood's psi

Codes come from OMP, as for the other methods here; the paper uses iterated soft thresholding.
"""

from typing import Annotated

from msgspec import Meta

from ddl_mpi.methods.base import Rounds
from ddl_mpi.methods.rivals import GossipingRival, RivalSettings
from ddl_mpi.sparse.statistics import atom_sums, turn_towards


class Settings(RivalSettings, frozen=True, kw_only=True):
    step: Annotated[float, Meta(gt=0, le=100)] = 1.5
    rounds: Rounds | None = None
    """Combining rounds per iteration. The paper has one; by default they follow the graph's mixing time."""


class Diffusion(GossipingRival):
    Settings = Settings
    max_iterations = 300

    def step(self, iteration: int) -> None:
        self.renew(iteration)
        adapted = self.atoms.copy()
        for node in self.nodes:
            fit = self.fit(node, self.samples(node))
            weights = self.shareable(node, fit, hide_residuals=False)
            correlations, energies = atom_sums(fit.residuals, *fit.codes, weights, self.n_atoms)
            if energies.any():
                adapted[node] += self.settings.step / energies.max() * correlations
        self.gossip.run(adapted, self.settings.rounds or self.mixing_rounds(0.5))
        turn_towards(self.atoms, adapted, 0)
