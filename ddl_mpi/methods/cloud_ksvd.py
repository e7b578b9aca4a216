"""Cloud K-SVD (Raja and Bajwa, 2016): each atom by a power method whose products are averaged by consensus.

    repeat `power_steps` times:  q = unit(consensus average of A q)

The power method starts from the current atom, which takes far fewer steps than the paper's random vector.
"""

import numpy as np

from ddl_mpi.methods.atomwise import AtomwiseMethod
from ddl_mpi.methods.base import Rounds
from ddl_mpi.methods.rivals import GossipingRival, RivalSettings
from ddl_mpi.sparse.statistics import turn_towards


class Settings(RivalSettings, frozen=True, kw_only=True):
    power_steps: Rounds = 1
    rounds: Rounds | None = None
    """Consensus rounds per power step. By default they follow the graph's mixing time."""


class CloudKsvd(AtomwiseMethod, GossipingRival):
    Settings = Settings

    def prepare(self) -> None:
        super().prepare()
        self.products = self.open_gossip(1)

    def step(self, iteration: int) -> None:
        self._rounds = self.settings.rounds or self.mixing_rounds()
        super().step(iteration)

    def agree_on_atom(self, index: int, atoms: np.ndarray, scatters: np.ndarray) -> None:
        for _ in range(self.settings.power_steps):
            self.products.channel.restart()
            products = atoms[:, None] @ scatters
            self.products.run(products, self._rounds)
            turn_towards(atoms[:, None], products, 0)
