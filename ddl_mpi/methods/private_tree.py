"""`block-tree` with differential privacy.

Each iteration releases one total: the bounded sums of all samples, plus noise that the nodes share under
their masks. The root's steps and renewals use those totals alone. Nothing else depends on the samples: there
is no stop rule, no whitening, no batch and no reading.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ddl_mpi.methods.base import DictionaryMethod, Fit, Problem
from ddl_mpi.methods.bounded_sums import Stage, bounded_sums
from ddl_mpi.methods.moves import candidate_count, renewal_moves
from ddl_mpi.methods.schedule import PERIOD
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.privacy.gaussian import standard_noise
from ddl_mpi.privacy.sealed import SealedShard
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.privacy.settings import PrivacySettings
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.sparse.statistics import unit_rows

ITERATIONS = 40

# Integers per deviation of a node's noise. From 2 on, a sum of rounded shares is distributed as a function of
# their exact sum, up to exp(-4 pi^2) in each value.
_GRAINS = 2
_COUNT_WEIGHT = 0.07  # what a sample adds to the count; its square is the count's share of the cost
_TAIL = 8  # deviations
_ROW_BITS, _FINAL_BITS = 8, 14
_CANDIDATE_STEP = 1.5


class PrivateTree(DictionaryMethod):
    """`spend` gives the cost that an iteration may have, once that is on record."""

    streams = True
    per_node = ("candidates", "_energies", "_ages", "_widths")

    def __init__(
        self,
        network: Neighbourhood,
        problem: Problem,
        settings: Any,
        privacy: PrivacySettings,
        nodes: int,
        spend: Callable[[int], float],
    ) -> None:
        super().__init__(network, problem, settings)
        self._colluders, self._spend, self._iterations = privacy.colluders, spend, ITERATIONS
        self._secrets = [shard.secret for shard in problem.shards if isinstance(shard, SealedShard)]
        fresh = self._fresh_candidates(0)
        self.candidates = np.tile(fresh, (len(self.nodes), 1, 1))
        self._energies = np.zeros((len(self.nodes), self.n_atoms + len(fresh)))
        self._ages = np.zeros(len(self.nodes), np.int64)
        """The iteration for which each node has the root's rows."""
        self._widths = np.full(len(self.nodes), 8, np.uint8)
        """The bytes of each value in the next sum."""
        length = self._energies.shape[1] * (self.features + 1)
        self.secure = SecureSum(network, nodes, privacy, 8 * (length + 8))

    def plan_for(self, iterations: int) -> int:
        self._iterations = iterations
        return iterations  # a longer run must go on from here: to begin again would spend twice

    def _fresh_candidates(self, age: int) -> np.ndarray:
        count = candidate_count(self.n_atoms) * self.settings.renewal
        return random_atoms(count, self.features, self.problem.seed, 6, age)

    def _rows(self, node: int) -> np.ndarray:
        return np.concatenate([self.atoms[node], self.candidates[node]])

    def step(self, iteration: int) -> None:
        network, problem = self.network, self.problem
        progress = iteration / max(1, self._iterations - 1)
        stage = Stage.at(progress, problem.sparsity, problem.is_warm, self.settings.renewal)
        self.secure.agree()
        cost = self._spend(iteration)
        totals = self.release(iteration, stage, cost**-0.5) if cost else {}
        # Steps mend the rounding of earlier rows, but nothing mends that of the last.
        bits = _FINAL_BITS if iteration + 1 == self._iterations else _ROW_BITS
        codec, news = Quantiser(Section(self._energies.shape[1], self.features, bits)), {}
        for root in np.flatnonzero(network.survey.is_root & network.present).tolist():
            rows = self._rows(root)
            if root in totals:
                self._lead(root, iteration, stage, rows, totals[root], cost**-0.5)
            news[root] = self._widths[root].tobytes() + codec.encode(rows.astype(np.float32))
        for node, payload in self.secure.announce(news).items():
            rows = unit_rows(codec.decode(payload[1:]).reshape(-1, self.features).astype(float))
            self.atoms[node], self.candidates[node] = np.split(rows, [self.n_atoms])
            self._widths[node], self._ages[node] = payload[0], iteration + 1

    def release(self, iteration: int, stage: Stage, deviation: float) -> dict[int, np.ndarray]:
        """The noisy total of the bounded sums, for a hosted root at which it has opened.

        A noisy count of the samples goes with it. That bounds the sums, and so gives their bytes.
        """
        secure, parts, totals = self.secure, {}, {}
        count = self.n_atoms + self.candidates.shape[1] * stage.is_renewing
        length, weight = count * (self.features + 1), math.sqrt(1 - _COUNT_WEIGHT**2)

        def grain(node: int) -> float:
            """Even without the colluders' shares, the noise is whole."""
            return deviation / math.sqrt(max(1, secure.members(node) - self._colluders)) / _GRAINS

        def contribute(node: int) -> None:
            shard, values = self._secrets[node], np.zeros(length + 1)
            if self.network.ready[node] and self._ages[node] == iteration:
                sums = bounded_sums(shard.chunks(), self._rows(node)[:count], self.n_atoms, stage)
                values = np.r_[weight * sums.ravel(), _COUNT_WEIGHT * shard.count]
            parts[node] = np.rint(values / grain(node) + _GRAINS * standard_noise(length + 1))

        self.each_node(contribute, self.network.present)
        opened = secure.to_root(parts, lambda width: [(length, width), (1, 8)], self._widths)
        for root, total in opened.items():
            slack = _TAIL * _GRAINS * math.sqrt(secure.members(root))
            largest = (max(0, total[-1]) + slack) / _COUNT_WEIGHT + slack
            needed = min(8, (int(largest).bit_length() + 8) // 8)
            if needed <= self._widths[root]:
                totals[root] = total[:-1].reshape(count, -1) * (grain(root) / weight)
            self._widths[root] = needed
        return totals

    def _lead(
        self, root: int, iteration: int, stage: Stage, rows: np.ndarray, sums: np.ndarray, deviation: float
    ) -> None:
        """In place: the next rows, from a released total."""
        n_atoms, moving, energies = self.n_atoms, rows[: len(sums)], self._energies[root, : len(sums)]
        units = stage.units(n_atoms, moving)
        gradients, latest = (sums * units)[:, :-1], (sums * units)[:, -1]
        energies[:] = (energies + latest) / 2 if energies.any() else latest
        gradients -= np.einsum("ij,ij->i", gradients, moving)[:, None] * moving
        # An atom whose energy is lost in the noise must hardly move.
        doubts = deviation * units[:, -1]
        lengths = np.where(np.arange(len(moving)) < n_atoms, stage.step, _CANDIDATE_STEP)
        moving[:] = unit_rows(moving + gradients * (lengths / (energies.clip(0) + doubts))[:, None])
        if stage.is_renewing and iteration % PERIOD == PERIOD - 1:
            no_samples = Fit.of(rows[:0], rows[:n_atoms], 1)  # so no atom is split
            for index, atom in renewal_moves(
                rows.copy(), np.maximum(energies, doubts / 2), 0, no_samples
            ).items():
                rows[index], energies[index] = atom, np.median(energies[:n_atoms])
            rows[n_atoms:] = self._fresh_candidates(iteration + 1)

    def close(self, iteration: int, is_final: bool) -> None:
        """Every iteration has ended with one copy for all."""
