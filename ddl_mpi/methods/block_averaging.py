"""The block learner without a leader: every node takes the step, and an averager keeps them together.

Node k blends d + t g_k / w into a running target, whose network mean is the next dictionary. w is its
estimate of the mean energy, which travels in the same message. Nodes take turns to decide, and a decision
floods the network in the rounds of the average.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from ddl_mpi.consensus import Stamps
from ddl_mpi.consensus.flood import Flood, stamp_of, time_of
from ddl_mpi.methods.base import Rounds
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_node import COUNT, STATISTICS, UNEVENNESS, BlockSettings, steadied
from ddl_mpi.methods.moves import whose_turn
from ddl_mpi.methods.schedule import EFFORT_FACTOR, PERIOD

_CROSSING = 4  # iterations in which news should cross the network
_FEWEST_ROUNDS = 2
_FEWEST_SKETCH_ROUNDS = 20
_PULL = 0.6  # of a node's target towards the estimate, per iteration
_ENERGY_MEMORY = 0.4
# A node's own step reaches its neighbours before it is averaged with the others', so it is limited to this
# many times the least-squares step on its own batch. Each unit of effort doubles that.
_LOCAL_REACH = 3


class Settings(BlockSettings, frozen=True, kw_only=True):
    rounds: Rounds | None = None
    """Per iteration. By default they follow the graph, the loss, and how well the nodes agree."""


class AveragingLearner(BlockLearner):
    """A message is one flat array: the rows, their energies, the statistics, and a stamp."""

    Settings = Settings
    frugal_closing = False
    per_node: ClassVar[tuple[str, ...]] = ("estimates", "_moved_at")

    def prepare(self) -> None:
        super().prepare()
        self.values = self.rows[0].size
        self.length = self.values + self.rows.shape[1] + len(STATISTICS) + 1
        self.estimates = np.zeros((len(self.nodes), self.length), np.float32)
        self.decisions = Flood(self.network, self.decision_bytes)
        self._moved_at = np.full(len(self.nodes), -1)

    @abstractmethod
    def mix_sketches(self, sketches: np.ndarray, going: np.ndarray) -> None: ...

    @abstractmethod
    def blend(self, node: int, fresh: np.ndarray, kept: np.ndarray) -> None:
        """target = kept * target + fresh."""

    @abstractmethod
    def replace(self, node: int, places: np.ndarray, values: np.ndarray) -> None: ...

    @abstractmethod
    def exchange(self, speaking: np.ndarray | None, stamps: Stamps) -> None:
        """The averager's part of a round."""

    @abstractmethod
    def estimate(self) -> np.ndarray: ...

    def rounds(self) -> np.ndarray:
        """Enough for a decision to reach every node before the next."""
        if self.settings.rounds:
            return np.full(len(self.nodes), self.settings.rounds)
        survey, effort = self.network.survey, self._plans[:, -1]
        reach = np.maximum(survey.depth, survey.mixing_rounds) / _CROSSING
        return self.network.paced(np.maximum(_FEWEST_ROUNDS, reach) * EFFORT_FACTOR**effort) * (
            self.network.degree > 0
        )

    def sketch_rounds(self) -> np.ndarray:
        """For an averager that has to mix from scratch."""
        return self.network.paced(np.maximum(_FEWEST_SKETCH_ROUNDS, 2 * self.network.survey.depth))

    def learn(self, iteration: int, learning: np.ndarray) -> None:
        network, rounds = self.network, self.rounds() * learning
        if self.settings.conditioning and network.longest(learning & ~self.started):
            self.conditioning.refine(network.present, self.mix_sketches)
        for node in np.flatnonzero(learning & ~self.started).tolist():
            self.start(node, iteration)
            self.replace(node, np.arange(self.values), self.rows[node].ravel())
        if iteration and iteration % PERIOD == 0:
            self._take_turns(iteration, learning)
        self._sizes = network.survey.size
        self.each_node(lambda node: self._step_locally(node, iteration), learning)
        self._average(rounds, learning)

    def _take_turns(self, iteration: int, learning: np.ndarray) -> None:
        for node in whose_turn(self.network, iteration // PERIOD):
            if learning[node]:
                decision = self.decide(node, iteration, *self._sums_of(node))
                self.decisions.publish(node, stamp_of(iteration, self.network.nodes[node]), decision)
                self._follow(node)
        places = np.arange(self.atoms[0].size, self.values)
        for node in np.flatnonzero(learning).tolist():
            if self.plan(node).is_renewing:
                self.restart_candidates(node, iteration)
                self.replace(node, places, self.candidates[node].ravel())

    def _sums_of(self, node: int) -> list[np.ndarray]:
        return np.split(self.estimates[node, self.values : -1], [self.rows.shape[1]])

    def _follow(self, node: int) -> None:
        if (
            self.seniority(node, time_of(self.decisions.stamps[node]))
            < time_of(self.closing.stamps[node]) - 1
        ):
            return  # a node that was away hears of decisions that a final copy has overtaken
        moved = self.follow(node, self.decisions.record(node))
        if len(moved):
            places = (moved[:, None] * self.features + np.arange(self.features)).ravel()
            self.replace(node, places, self.atoms[node, moved].ravel())
            # A new atom starts with a usual energy, or the next turn would replace it again.
            usual = np.median(self._sums_of(node)[0][: self.n_atoms])
            self.replace(node, self.values + moved, np.full(len(moved), usual))
            self._moved_at[node] = time_of(self.decisions.stamps[node])

    def _step_locally(self, node: int, iteration: int) -> None:
        energies, statistics = self._sums_of(node)
        if iteration % PERIOD == PERIOD - 1:
            self.examine(node, iteration)
        size, view = self._sizes[node], self.view(node)
        share = self.counts[node] / statistics[COUNT] / size if statistics[COUNT] > 0 else 1 / size
        sums = self.sums(node, view, iteration, self.batch_size(node, iteration, share))
        reach = min(size, _LOCAL_REACH * 2 ** self.plan(node).effort)
        is_first = not statistics.any()
        divisors = steadied(np.maximum(energies, sums.energies / (1 if is_first else reach)), self.n_atoms)
        sums.statistics[UNEVENNESS] = self.measure_unevenness(
            sums, energies, 1 if is_first else size, self.counts[node]
        )
        lengths = np.ones(len(divisors), np.float32)
        lengths[: self.n_atoms] = self.step_length(node, view, iteration)
        steps = view.unwhitened(sums.gradients * (lengths / divisors)[:, None])
        memory = 0 if is_first else _ENERGY_MEMORY
        fresh = np.concatenate(
            [(_PULL * self.rows[node] + steps).ravel(), (1 - memory) * sums.energies, sums.statistics, [0]],
            dtype=np.float32,
        )
        kept = np.repeat(
            np.array([1 - _PULL, memory, 0], np.float32), [self.values, len(divisors), len(STATISTICS) + 1]
        )
        self.blend(node, fresh, kept)

    def _average(self, rounds: np.ndarray, learning: np.ndarray) -> None:
        owner = self.network.link_node
        for speaking in self.network.speaking(rounds):
            self.exchange(speaking, Stamps(time_of(self.decisions.stamps)[owner], self._moved_at[owner]))
            for node in self.decisions.round(self.decisions.outbox.due(), same_round=True):
                self._follow(node)
        self.estimates[learning] = self.estimate()[learning]
        for node in np.flatnonzero(learning).tolist():
            self.rows[node] = self.estimates[node, : self.values].reshape(self.rows.shape[1:])
            self.project(self.rows[node])

    def closers(self) -> np.ndarray:
        return self.network.survey.is_root

    def close(self, iteration: int, is_final: bool) -> None:
        if is_final:  # the last step is still being averaged
            self._average(2 * self.rounds(), self.network.present & self.started & ~self.finished)
        super().close(iteration, is_final)
