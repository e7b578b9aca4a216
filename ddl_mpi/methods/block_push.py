"""The block learner on push-sum, for one-way links.

Each node's mass decays as fresh values are blended in, so mass that went to a dead node is soon forgotten.

Push-sum has no multipliers that cancel a node's persistent gradient. If the nodes' data differ and the rounds
are too few, each region of the graph fits all atoms to its own samples. `RoundController` prevents that.
"""

import numpy as np

from ddl_mpi.consensus import Stamps
from ddl_mpi.consensus.push_sum import PushSum
from ddl_mpi.methods.block_averaging import AveragingLearner
from ddl_mpi.methods.block_node import COUNT, UNEVENNESS
from ddl_mpi.methods.round_controller import RoundController
from ddl_mpi.methods.schedule import Plan, compute_required_effort

_REFRESH = 0.5  # of the way from a node's weight to 1, per iteration
_MAX_PLATEAU_EXPONENT = 4  # five times the rounds, which averages the sampling noise of like nodes


class BlockPush(AveragingLearner):
    """Without acknowledgements, changes cannot be coded, so it sends whole floats."""

    default_bits = 0

    def prepare(self) -> None:
        super().prepare()
        self.average = PushSum(self.network, 1, self.length, np.float32)
        self.sketches = PushSum(self.network, 1, self.conditioning.sketches.shape[1])
        self.round_controller = RoundController(self)

    def rounds(self) -> np.ndarray:
        base_rounds = super().rounds()
        return base_rounds if self.settings.rounds else self.round_controller.scale_rounds(base_rounds)

    def learn(self, iteration: int, learning: np.ndarray) -> None:
        if not self.settings.rounds:
            self.round_controller.update(iteration, learning & self.started)
        super().learn(iteration, learning)

    def decide(self, node: int, age: int, energies: np.ndarray, statistics: np.ndarray) -> bytes:
        if statistics[COUNT] > 0:
            # Push-sum mixes in the square of ADMM's rounds, so uneven usage applies its factor twice.
            effort = compute_required_effort(statistics[UNEVENNESS] / statistics[COUNT])
            self.round_controller.raise_exponent(node, effort)
        decision = super().decide(node, age, energies, statistics)
        # A loss that has stopped falling may be limited by the noise that incomplete averaging leaves.
        if (strikes := Plan(*decision[: len(Plan._fields)]).strikes) > self.plan(node).strikes:
            self.round_controller.raise_exponent(node, min(strikes, _MAX_PLATEAU_EXPONENT))
        return decision

    def mix_sketches(self, sketches: np.ndarray, going: np.ndarray) -> None:
        self.sketches.mix(sketches[:, None], self.sketch_rounds() * going)

    def blend(self, node: int, fresh: np.ndarray, kept: np.ndarray) -> None:
        mass = self.average.mass[node, 0]
        target = kept * self.estimates[node] + fresh
        # The node's change counts with weight 1, however much of the mass it holds at this moment.
        mass[:-1] += target - self.estimates[node] + _REFRESH * (1 - mass[-1]) * self.estimates[node]
        mass[-1] += _REFRESH * (1 - mass[-1])

    def replace(self, node: int, places: np.ndarray, values: np.ndarray) -> None:
        mass = self.average.mass[node, 0]
        mass[-1] = mass[-1] or 1
        mass[places], self.estimates[node, places] = mass[-1] * values, values

    def exchange(self, speaking: np.ndarray | None, stamps: Stamps) -> None:
        self.average.round(speaking, stamps)
        self.round_controller.forward_probes()

    def estimate(self) -> np.ndarray:
        return self.average.estimate()[:, 0]
