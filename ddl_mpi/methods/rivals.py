"""What the published methods share. They may borrow the default's precision, codec and renewal."""

from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from ddl_mpi.consensus.gossip import Gossip
from ddl_mpi.methods.base import DictionaryMethod, SharingSettings
from ddl_mpi.methods.renewal import Renewal
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.sparse.statistics import turn_towards


class RivalSettings(SharingSettings, frozen=True, kw_only=True):
    precision: Literal["single", "double"] = "double"
    """Of the floats in a message."""
    bits: Annotated[int, Meta(ge=2, le=24)] | None = None
    renewal: bool = False


class Rival(DictionaryMethod):
    def prepare(self) -> None:
        self.bits = self.settings.bits or self.network.bits or 0
        self.message_type = np.dtype(self.settings.precision)
        self.renewal = Renewal(self) if self.settings.renewal else None

    def renew(self, iteration: int) -> np.ndarray:
        return self.renewal.run(iteration) if self.renewal else np.zeros(self.atoms.shape[:2], bool)

    def open_gossip(self, rows: int) -> Gossip:
        codec = Quantiser(Section(rows, self.features, self.bits), dtype=self.message_type)
        return Gossip(self.network, rows, self.features, self.message_type, codec)


class GossipingRival(Rival):
    """Closes by plain consensus averaging."""

    def prepare(self) -> None:
        super().prepare()
        self.gossip = self.open_gossip(self.n_atoms)

    def mixing_rounds(self, share: float = 1.0) -> np.ndarray:
        return self.network.paced(share * self.network.survey.mixing_rounds)

    def settle(self) -> bool:
        mixed = self.atoms.copy()
        self.gossip.run(mixed, self.mixing_rounds())
        turn_towards(self.atoms, mixed, 0)
        return True
