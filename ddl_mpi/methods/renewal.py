"""Renewal as a part for any method. The block learners do the same within their own messages."""

import numpy as np

from ddl_mpi.consensus import Averager
from ddl_mpi.consensus.flood import Flood, stamp_of
from ddl_mpi.consensus.gossip import Gossip
from ddl_mpi.consensus.push_sum import PushSum
from ddl_mpi.methods.base import DictionaryMethod, Fit
from ddl_mpi.methods.moves import SPLIT_USES, candidate_count, renewal_moves, whose_turn
from ddl_mpi.methods.schedule import PERIOD
from ddl_mpi.network.state import Stateful
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.sparse.statistics import atom_sums, turn_towards

_POWER_STEPS = 4


class Renewal(Stateful):
    """Make it in `prepare`, and call `run` at the start of each `step`."""

    def __init__(self, method: DictionaryMethod) -> None:
        self.method, self._count, network = method, candidate_count(method.n_atoms), method.network
        # The candidates, the energies of atoms and candidates, and the residual energy.
        self._length = self._count * (method.features + 1) + method.n_atoms + 1
        self.average: Averager = (PushSum if network.one_way else Gossip)(network, 1, self._length)
        self._move = np.dtype([("index", "<u2"), ("atom", "<f4", method.features)])
        self.moves = Flood(network, 3 * self._count * self._move.itemsize)

    def run(self, iteration: int) -> np.ndarray:
        """Every fifth iteration, replace the atoms that do least. Returns which, as nodes x atoms."""
        method, network = self.method, self.method.network
        replaced = np.zeros(method.atoms.shape[:2], bool)
        if not iteration or iteration % PERIOD:
            return replaced
        fits = [
            method.fit(node, method.samples(node, method.samples_for(SPLIT_USES))) for node in method.nodes
        ]
        start = random_atoms(self._count, method.features, method.problem.seed, 6, iteration)
        candidates: np.ndarray = np.tile(start.astype(method.precision), (len(fits), 1, 1))
        for _ in range(_POWER_STEPS):
            sums = np.array([[self._sums(node, fit, candidates[node])] for node, fit in enumerate(fits)])
            self.average.mix(sums, network.paced(network.survey.mixing_rounds / 2))
            turn_towards(candidates, sums[:, 0, : start.size].reshape(candidates.shape), 0)

        def follow(node: int) -> None:
            moves = np.frombuffer(self.moves.record(node), self._move)
            method.atoms[node, moves["index"]], replaced[node, moves["index"]] = moves["atom"], True

        for node in whose_turn(network, iteration // PERIOD):
            rows, (*energies, residual) = (
                np.vstack([method.atoms[node], candidates[node]]),
                sums[node, 0, start.size :],
            )
            moves = renewal_moves(rows, np.array(energies), residual, fits[node])
            method.note("renewed", node, len(moves), 1)
            if moves:
                record = np.array(list(moves.items()), self._move).tobytes()
                self.moves.publish(node, stamp_of(iteration, network.nodes[node]), record)
                follow(node)
        self.moves.drain(follow)
        return replaced

    def _sums(self, node: int, fit: Fit, candidates: np.ndarray) -> np.ndarray:
        method, rest = self.method, Fit.of(fit.residuals, candidates, 1)
        (_, energies), (correlations, captured) = (
            atom_sums(part.residuals, *part.codes, method.shareable(node, part, counted=False), part.n_atoms)
            for part in (fit, rest)
        )
        residual = fit.errors.sum() if captured.any() else 0
        sums = np.r_[(correlations + captured[:, None] * candidates).ravel(), energies, captured, residual]
        return sums.astype(np.float64) * method.counts[node] / max(1, len(fit.errors))
