"""The learner that `block-admm`, `block-push`, `block-tree` and `walk` share. They differ in how sums travel.

Each period, one node revises the plan and renews atoms. At the end, all adopt one node's copy.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from ddl_mpi.consensus.flood import Flood, stamp_of, time_of
from ddl_mpi.methods.block_node import (
    COUNT,
    GAIN,
    RESIDUAL,
    UNEVENNESS,
    VOTERS,
    BlockNode,
    Sums,
    View,
    steadied,
)
from ddl_mpi.methods.moves import SPLIT_USES, renewal_moves
from ddl_mpi.methods.schedule import PERIOD, Plan, drift
from ddl_mpi.network.codec import Quantiser, Section

_FARTHEST_COPY = 0.1  # root mean square angle from its own atoms, past which a node objects to a final copy
_MOVE_BITS = 8
# After so many iterations on a natural signal, far less than this share of the candidates become atoms.
_NATURAL_TRIAL, _BUSY_RENEWAL = 20, 1 / 3
_LASSO_BITS = 4  # more, since nothing is whitened: atoms that are alike differ only in their fine detail

_RESTING, _OUT_OF_TIME, _JOINED, _APART = b"rojd"


class BlockLearner(BlockNode):
    has_stop_rule = True
    max_iterations = 300
    default_bits: ClassVar[int]
    final_bits: ClassVar[int] = 12
    frugal_closing: ClassVar[bool] = True
    per_node: ClassVar[tuple[str, ...]] = ("_proposing",)

    def prepare(self) -> None:
        super().prepare()
        finer = _LASSO_BITS * self.problem.coding.is_lasso
        self.bits = self.settings.bits or self.network.bits or self.default_bits + finer
        self._proposing = np.zeros(len(self.nodes), bool)
        self._final_codec = Quantiser(Section(self.n_atoms, self.features, self.final_bits + finer))
        self.closing = Flood(self.network, 1 + self._final_codec.capacity, self.frugal_closing)
        self._most_moves = min(self.n_atoms, 3 * self.candidates.shape[1])
        moves = 2 * self._most_moves + self._move_codec(max(1, self._most_moves)).capacity
        self.decision_bytes = len(Plan._fields) + 2 + moves

    @abstractmethod
    def learn(self, iteration: int, learning: np.ndarray) -> None:
        """One iteration for the nodes that are present and have not finished."""

    @abstractmethod
    def closers(self) -> np.ndarray:
        """Which nodes offer their copy first when time is up."""

    def step(self, iteration: int) -> None:
        self._proposing[:] = False
        # A final copy still has to reach nodes that were away, and they may object to it.
        self.closing.drain(lambda node: self._hear_closing(node, iteration), iteration % PERIOD == 0)
        self.learn(iteration, self.network.present & ~self.finished)

    def decide(self, node: int, age: int, energies: np.ndarray, statistics: np.ndarray) -> bytes:
        """From one node's estimates of the network's sums: the next plan, and the atoms to replace."""
        plan, view, moves = self.plan(node), self.view(node), {}
        if self._most_moves and plan.is_renewing:
            batch = self.batch(self.draw(node, self.samples_for(SPLIT_USES)))
            fit = self.code(view, batch, self.sparsity(node, age - 1))[1]
            moves = renewal_moves(view.rows, self.worth(node, energies), float(statistics[RESIDUAL]), fit)
            self.note("renewed", node, len(moves), 1)
            plan = plan._replace(is_spent=int(plan.is_mild and not (moves or plan.skips_ramp)))
        gain, preference = statistics[GAIN:VOTERS] / statistics[VOTERS] if statistics[VOTERS] > 0 else (0, 0)
        moved = self.drift(node, view)
        if self.sparsity(node, age - PERIOD) == self.problem.sparsity:
            plan = plan.revised(gain, moved, bool(moves))
            self._proposing[node] = not moves and plan.is_at_rest(gain, moved, self.unmixes)
        if statistics[COUNT] > 0:
            is_late = self.sparsity(node, age - PERIOD) == self.problem.sparsity and not plan.is_mild
            plan = plan.with_effort_for(statistics[UNEVENNESS] / statistics[COUNT], is_late and bool(moves))
        plan = plan.with_whitening_for(preference, gain)
        if (
            plan.is_natural
            and age >= _NATURAL_TRIAL
            and len(moves) > _BUSY_RENEWAL * self.candidates.shape[1]
        ):
            plan = plan.searching_again()
        self._proposing[node] &= plan.is_mild == self.plan(node).is_mild or plan.level > 0
        indices = np.array(list(moves)[: self._most_moves], "<u2")
        decision = bytes(plan) + len(indices).to_bytes(2) + indices.tobytes()
        if not moves:
            return decision
        atoms = self._unwhitened(node, np.array([moves[index] for index in indices], np.float32))
        return decision + self._move_codec(len(indices)).encode(atoms, self.extra_bits(node))

    def drift(self, node: int, view: View) -> float:
        """The root mean square angle by which the atoms have moved in this period."""
        return drift(view.rows[: self.n_atoms], View.of(view.whitening, self._earlier[node]).rows)

    def measure_unevenness(
        self, sums: Sums, mean_energies: np.ndarray, max_ratio: int, weight: float
    ) -> float:
        """Return `weight` times the ratio of a node's energies to `mean_energies`, averaged by usage."""
        energies = sums.energies[: self.n_atoms]
        ratios = np.minimum(energies / steadied(mean_energies, self.n_atoms)[: self.n_atoms], max_ratio)
        return float(weight * (energies @ ratios) / (energies.sum() + 1e-30))

    def _move_codec(self, count: int) -> Quantiser:
        return Quantiser(Section(count, self.features, _MOVE_BITS))

    def follow(self, node: int, decision: bytes) -> np.ndarray:
        """Carry out a decision, and return the indices of the atoms that it has replaced."""
        size, before = len(Plan._fields), self.plan(node)
        self._plans[node], count = list(decision[:size]), int.from_bytes(decision[size : size + 2])
        indices = np.frombuffer(decision, "<u2", count, size + 2).astype(np.int64)
        if count:
            atoms = self._move_codec(count).decode(decision[size + 2 + 2 * count :]).reshape(count, -1)
            self.project(atoms)
            self.atoms[node, indices] = atoms
        if self.plan(node).is_restarted and not before.is_restarted:
            self.atoms[node] = self._unwhitened(node, self.problem.start.astype(np.float32))
            indices, self._findings[node] = np.arange(self.n_atoms), 0
        if before.is_natural and not self.plan(node).is_natural:  # it has no loss under full whitening yet
            self._findings[node] = 0
        self._earlier[node] = self.atoms[node]
        return indices

    def reset_validation(self, node: int) -> None:
        """Discard a node's validation losses, so that the schedule does not compare later ones with them."""
        self._findings[node] = 0

    def proposes_to_stop(self) -> bool:
        return bool(self._proposing.any())

    def close(self, iteration: int, is_final: bool) -> None:
        """One node's copy floods the network. A node whose own atoms are far from it reopens the learning."""
        network, earlier = self.network, self.closing.stamps.copy()
        offering, kind = (
            (self.closers() & network.present, _OUT_OF_TIME) if is_final else (self._proposing, _RESTING)
        )
        for _ in range(1 + is_final):
            for node in np.flatnonzero(offering).tolist():
                copy = self._final_codec.encode(self.atoms[node], self.extra_bits(node))
                self._announce(node, self.seniority(node, iteration), bytes([kind]) + copy, iteration)
            self.closing.drain(lambda node: self._hear_closing(node, iteration))
            offering = network.present & (self.closing.stamps == earlier)  # the first choice is gone
        self._proposing[:] = False

    def seniority(self, node: int, iteration: int) -> int:
        """Of two final copies, the one with the higher number wins."""
        return 2 * iteration

    def _announce(self, node: int, time: int, record: bytes, iteration: int) -> None:
        stamp = stamp_of(max(time, int(time_of(self.closing.stamps[node])) + 1), self.network.nodes[node])
        self.closing.publish(node, stamp, record)
        self._hear_closing(node, iteration)

    def _hear_closing(self, node: int, iteration: int) -> None:
        kind, *_ = record = self.closing.record(node)
        if kind in (_JOINED, _APART):
            self.finished[node], self._plans[node] = False, self.plan(node).reopened(kind == _APART)
            self._findings[node] = self._earlier[node] = 0  # neither the losses nor the calm so far count
            return
        atoms = self._final_codec.decode(record[1:]).reshape(self.n_atoms, self.features)
        self.project(atoms)
        if kind == _RESTING and self.counts[node] and not self.started[node]:
            self.atoms[node], self._plans[node] = atoms, self.plan(node)._replace(skips_ramp=1)
            self._announce(node, 0, bytes([_JOINED]), iteration)
        elif kind == _RESTING and self.objects_to(node, atoms):
            self._announce(node, 0, bytes([_APART]), iteration)
        else:
            self.atoms[node], self.finished[node] = atoms, kind == _RESTING

    def objects_to(self, node: int, atoms: np.ndarray) -> bool:
        theirs, own = (View.of(self.whitening(node), rows).rows for rows in (atoms, self.atoms[node]))
        return bool(self.counts[node]) and drift(theirs, own) > _FARTHEST_COPY
