"""The default method: the block learner on per-link ADMM, whose multipliers stay warm between iterations."""

import numpy as np

from ddl_mpi.consensus import Stamps
from ddl_mpi.consensus.admm import AdmmAverage
from ddl_mpi.consensus.gossip import Gossip
from ddl_mpi.consensus.tree import Tree
from ddl_mpi.methods.block_averaging import AveragingLearner
from ddl_mpi.methods.block_node import STATISTICS
from ddl_mpi.network.codec import Quantiser, Section

_STIFFNESS = 1.6
_DEAD_BAND = 0.01  # over the square root of the features: a row that moves less is not sent
_ENERGY_BITS = 3  # beside a scale for each, since they differ by orders of magnitude


class BlockAdmm(AveragingLearner):
    default_bits = 3

    def prepare(self) -> None:
        super().prepare()
        codec = Quantiser(
            Section(self.rows.shape[1], self.features, self.bits),
            Section(self.rows.shape[1], 1, max(self.bits - 2, _ENERGY_BITS)),
            Section(1, len(STATISTICS) + 1),
            dead_band=_DEAD_BAND / self.features**0.5 * 2.0 ** (self.default_bits - self.bits),
        )
        self.average = AdmmAverage(
            self.network, 1, self.length, np.float32, codec, lean=True, stiffness=_STIFFNESS
        )
        sketch = self.conditioning.sketches[0]
        # Exact sums along the tree take the fewest bytes, but a graph that changes has no tree.
        self.sketch_sums = (
            Gossip(self.network, 1, len(sketch), np.float32, Quantiser(Section(1, len(sketch))))
            if self.network.moving
            else Tree(self.network, sketch.nbytes, sketch.nbytes)
        )

    def mix_sketches(self, sketches: np.ndarray, going: np.ndarray) -> None:
        if isinstance(self.sketch_sums, Tree):
            self.sketch_sums.total(sketches)
        else:
            self.sketch_sums.run(sketches[:, None], self.sketch_rounds() * going)

    def learn(self, iteration: int, learning: np.ndarray) -> None:
        self.average.begin()
        super().learn(iteration, learning)

    def blend(self, node: int, fresh: np.ndarray, kept: np.ndarray) -> None:
        target = self.average.targets[node, 0]
        target *= kept
        target += fresh
        self.average.channel.extra_bits[node] = self.extra_bits(node)

    def replace(self, node: int, places: np.ndarray, values: np.ndarray) -> None:
        self.average.replace(node, places, values)

    def exchange(self, speaking: np.ndarray | None, stamps: Stamps) -> None:
        self.average.round(speaking, stamps)

    def estimate(self) -> np.ndarray:
        return self.average.estimate()[:, 0]
