"""Feedback control of the averaging rounds per iteration, for an averager without multipliers.

Each period, the coordinator floods a probe with its dictionary. The next coordinator, a distant node, codes
its own samples with that dictionary and with its own of the same iteration. Copies that differ by sampling
noise give equal errors, and copies that are fitted to different data do not. The ratio of the two errors
multiplies the rounds, up to the number that mixes the network completely.
"""

import math

import numpy as np

from ddl_mpi.consensus.flood import Flood, stamp_of, time_of
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_node import View
from ddl_mpi.methods.moves import whose_turn
from ddl_mpi.methods.schedule import EFFORT_FACTOR, PERIOD
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.state import Stateful

# Push-sum's time constant is about `mixing_rounds` squared. This many of them leave 2% of a difference.
_MAX_TIME_CONSTANTS = 4
_MIN_ERROR_RATIO = 2  # an atom that only one of the copies has found yet explains a smaller ratio
_ERROR_FLOOR = 0.02  # fraction of a sample's energy, added to both errors so that near-exact fits are equal
_PROBE_BITS = 6  # the squared rounding error is then far below `_ERROR_FLOOR`
_PROBE_SAMPLE_COUNT = 64  # estimates a mean error well within `_MIN_ERROR_RATIO`
# A probe's first bytes: the sender's exponent, and the exponent under which its dictionary was learned.
_CURRENT_EXPONENT, _PREVIOUS_EXPONENT, _HEADER_BYTES = range(3)


class RoundController(Stateful):
    """Call `update` before each iteration, and `forward_probes` in each of its rounds."""

    per_node = ("exponents", "_baseline_atoms")

    def __init__(self, method: BlockLearner) -> None:
        self.method, self.network = method, method.network
        self._codec = Quantiser(Section(method.n_atoms, method.features, _PROBE_BITS))
        self.probes = Flood(self.network, _HEADER_BYTES + self._codec.capacity)
        self.exponents = np.zeros(len(method.nodes), np.uint8)
        """Each unit multiplies a node's rounds by `EFFORT_FACTOR`. It never falls."""
        self._baseline_atoms = np.zeros_like(method.atoms)
        """Each node's dictionary in the iteration in which the last probe was sent."""

    def scale_rounds(self, base_rounds: np.ndarray) -> np.ndarray:
        """Return each node's rounds per iteration, which are at least `base_rounds`."""
        scaled_rounds = np.minimum(base_rounds * EFFORT_FACTOR**self.exponents, self._get_max_rounds())
        return np.maximum(base_rounds, scaled_rounds.astype(np.int64))

    def _get_max_rounds(self) -> np.ndarray:
        return self.network.paced(_MAX_TIME_CONSTANTS * self.network.survey.mixing_rounds**2)

    def raise_exponent(self, node: int, exponent: int) -> None:
        """Raise a node's exponent to `exponent`, unless it is higher or gives the maximum rounds already."""
        exponent = min(exponent, math.ceil(math.log(self._get_max_rounds()[node], EFFORT_FACTOR)))
        if exponent > self.exponents[node]:
            self.exponents[node] = exponent
            self.method.reset_validation(node)  # a shared dictionary cannot match a locally fitted one's loss

    def update(self, iteration: int, is_active: np.ndarray) -> None:
        """The coordinator evaluates a probe in a period's first iteration, and sends one in its second."""
        period, phase = divmod(iteration, PERIOD)
        if phase == 1:
            self._baseline_atoms[:] = self.method.atoms
        for node in whose_turn(self.network, period):
            if not is_active[node]:
                continue
            if phase == 1:
                self._publish_probe(node, iteration)
            elif phase == 0 and time_of(self.probes.stamps[node]) == iteration - PERIOD + 1:
                self._evaluate_probe(node, iteration)

    def _publish_probe(self, node: int, iteration: int) -> None:
        last_probe = self.probes.record(node)
        header = bytes([self.exponents[node], last_probe[_CURRENT_EXPONENT] if last_probe else 0])
        atoms = self._codec.encode(self.method.atoms[node], self.method.extra_bits(node))
        self.probes.publish(node, stamp_of(iteration, self.network.nodes[node]), header + atoms)

    def _evaluate_probe(self, node: int, iteration: int) -> None:
        method, probe = self.method, self.probes.record(node)
        batch = method.batch(method.different_at(node, (0, min(_PROBE_SAMPLE_COUNT, method.counts[node]))))
        if len(batch.rows) < 2 * method.min_samples(node):
            return
        remote_atoms = self._codec.decode(probe[_HEADER_BYTES:]).reshape(method.n_atoms, method.features)
        views = [
            View.of(method.whitening(node), atoms) for atoms in (remote_atoms, self._baseline_atoms[node])
        ]
        sparsity = method.sparsity(node, iteration)
        errors = [
            method.total(node, method.code(view, batch, sparsity)[1].errors) / len(batch.rows) + _ERROR_FLOOR
            for view in views
        ]
        # Either error can be the larger: on one-way links, a node's copy is fitted to the data upstream.
        if (error_ratio := max(errors) / min(errors)) > _MIN_ERROR_RATIO:
            self.raise_exponent(node, probe[_PREVIOUS_EXPONENT] + int(math.log(error_ratio, EFFORT_FACTOR)))

    def forward_probes(self) -> None:
        """Send the pending probes within the current round, and adopt the exponents of those that arrive."""
        network, outbox = self.network, self.probes.outbox
        links = outbox.due()
        receivers = self.probes.round(links, same_round=True)
        if network.one_way and len(links):
            # Without acknowledgements, a flood repeats each message. A probe needs that only under loss.
            senders = network.link_node[links]
            is_delivered = (network.quality.slowdown[senders] == 1) & ~np.isin(senders, receivers)
            outbox.pending[links[is_delivered]] = False
        for node in receivers:
            self.raise_exponent(node, self.probes.record(node)[_CURRENT_EXPONENT])
