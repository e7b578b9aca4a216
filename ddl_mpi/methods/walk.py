"""The block learner on one token that visits the nodes, after Walkman (Mao et al., 2020).

The holder takes a few steps on its own samples, and passes the token on along a depth-first
tour. A step is weighted by the shard's size and by the time since the last visit, so neither
large shards nor busy nodes are misrepresented. A node that has long seen no token starts one from its own
copy, and of two tokens, the one with fewer hops ends where it meets the other's trail.

The token carries each atom's mean energy over a lap, and the unevenness: the ratio of an atom's energy at the
nodes that use it to that mean. If it is high, no node's data represent the network's. A step is then divided
by the energy at the atom's users, the scatter matrix covers whole laps, and periods end at random nodes.
"""

import zlib

import numpy as np

from ddl_mpi.consensus.flood import stamp_of
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_node import (
    COUNT,
    GAIN,
    PREFERENCE,
    RESIDUAL,
    STATISTICS,
    UNEVENNESS,
    VOTERS,
    BlockSettings,
    Sums,
    View,
    steadied,
)
from ddl_mpi.methods.schedule import PERIOD, PLAIN_UNEVENNESS, Plan, drift
from ddl_mpi.methods.tour import Tour
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.courier import Courier

_PERIODS_PER_LAP = 3
_ITERATIONS_PER_LAP = _PERIODS_PER_LAP * PERIOD
_TOKEN = np.dtype(
    [
        ("hop", "<u4"),
        ("origin", "<u2"),
        ("age", "<u2"),  # iterations in which it has moved
        ("hops_left", "<u2"),  # in this iteration
        ("sketch", "u1"),  # how often that has been revised
        ("sketch_check", "<u2"),  # the atoms are whitened, and a neighbour gets the sketch only once
        ("drift", "<f2", _PERIODS_PER_LAP),  # in each of the last periods: the longest last step of a visit
        ("plan", "u1", len(Plan._fields)),
    ]
)
_FEWEST_HOPS = 2  # per iteration
_STEPS_PER_VISIT, _MOST_STEPS = 3, 12
_STEP_SHARE = 0.5  # of the other block learners' step
_BATCH_SHARE = 0.5  # of their network's batch
_MOST_EXTRA_BITS = 3  # one more for each level, since short steps undo less of the rounding
# A node that uses an atom less than is usual moves it only by this power of the ratio. Otherwise it would
# turn other nodes' atoms into those that it lacks itself.
_RESTRAINT = 3
_RARE, _SLACK = 3, 0.7
_SKETCH_REVISIONS = 6
_SKETCH_DECAY = 0.5  # per revision, since the early ones were made in a space that was less white
_HETEROGENEOUS_SKETCH_LAPS = 4  # one to measure the unevenness, and three passes of Tyler's estimator
_ENERGY_BITS = 6  # beside a scale for each, since they differ by orders of magnitude
_ITERATIONS_OF_SILENCE = 45  # after which a node takes the token for lost


def _check_of(sketch: np.ndarray) -> int:
    return zlib.crc32(sketch.tobytes()) & 0xFFFF


class Walk(BlockLearner):
    Settings = BlockSettings
    surveys = False
    max_iterations = 400
    stream_iterations = 34  # two laps
    default_bits = 5
    final_bits = 7
    per_node = ("_tokens", "_sums", "_holding", "_visits")
    per_link = ("_knows_sketch",)

    def prepare(self) -> None:
        super().prepare()
        self.network.require(two_way=True)
        rows = self.rows.shape[1]
        self._codec = Quantiser(
            Section(rows, self.features, self.bits),
            Section(self.rows.shape[1], 1, max(self.bits - 2, _ENERGY_BITS)),
            Section(1, len(STATISTICS)),
        )
        self._tokens = np.zeros((len(self.nodes), _TOKEN.itemsize), np.uint8)
        self._sums = np.zeros((len(self.nodes), rows + len(STATISTICS)), np.float32)
        """The token's running energies and statistics, as each node last saw them."""
        self._holding = np.zeros(len(self.nodes), bool)
        self._visits = np.zeros((len(self.nodes), 3), np.int64)
        """For each node's last visit: its hop, its iteration, and the token's age."""
        self.tour = Tour(self.network)
        self._knows_sketch = np.zeros(len(self.network.links), bool)
        self._stream = self.network.open(
            _TOKEN.itemsize + Tour.capacity + 1 + self.conditioning.sketches[0].nbytes + self._codec.capacity
        )

    def _token(self, node: int) -> np.void:
        return self._tokens[node].view(_TOKEN)[0]

    def learn(self, iteration: int, learning: np.ndarray) -> None:
        network, numbers = self.network, np.array(self.network.nodes)
        silence = iteration - self._visits[:, 1] - numbers % PERIOD
        is_lost = (silence > _ITERATIONS_OF_SILENCE) | (
            (numbers == 0) & (self._visits[:, 0] == 0) & (not iteration)
        )
        self._holding &= network.present
        for node in np.flatnonzero(is_lost & learning & ~self._holding).tolist():
            self._token(node)["origin"], self._holding[node] = numbers[node], True
            self._knows_sketch[network.links_of(node)] = False
        courier = Courier(network, self._stream)
        for node in np.flatnonzero(self._holding & learning).tolist():
            self._token(node)["hops_left"] = self._choose_hop_count(node)
            self._visit(node, iteration, courier)
        while courier.wait():
            arrived, dead = courier.round()
            for link in dead:
                self._knows_sketch[link] = False
                self._pass_on(int(network.link_node[link]), courier)
            for link, payload in arrived:
                if (
                    self._receive(link, payload, iteration)
                    and self._token(node := int(network.link_node[link]))["hops_left"]
                ):
                    self._visit(node, iteration, courier)

    def _get_unevenness(self, node: int) -> float:
        statistics = self._sums[node, self.rows.shape[1] :]
        return float(statistics[UNEVENNESS] / statistics[COUNT]) if statistics[COUNT] > 0 else 1.0

    def _is_heterogeneous(self, node: int) -> bool:
        return self._get_unevenness(node) > PLAIN_UNEVENNESS

    def _choose_hop_count(self, node: int) -> int:
        """Return the number of hops in this iteration."""
        size, age = self.tour.size(node), int(self._token(node)["age"])
        hop_count = max(_FEWEST_HOPS, round(size / _ITERATIONS_PER_LAP))
        if age % PERIOD == 0 and self._is_heterogeneous(node):
            # Renewal serves the node at which a period ends. Equal periods would always end at the same few.
            hop_count += int(np.random.default_rng([self.problem.seed, 9, age]).integers(size))
        return hop_count

    def _visit(self, node: int, iteration: int, courier: Courier) -> None:
        token, (last_visit, _, last_age) = self._token(node), self._visits[node]
        token["hop"] += 1
        token["hops_left"] -= 1
        hop, age = int(token["hop"]), int(token["age"])
        size = self.tour.size(node)
        absence = min(2.0, (hop - last_visit) / size) if last_visit else 1.0
        # Heterogeneous nodes learn once per lap and with equal weights. On an earlier return, the atoms would
        # still be fitted to the node's last steps, which biases its validation loss and the mean energies.
        is_heterogeneous = self._is_heterogeneous(node)
        if absence >= 1 or not is_heterogeneous:
            if self.settings.conditioning:
                self._revise_sketch(node)
            if hop == 1:
                self.start(node, age)
            self.started[node] = True
            self.examine(node, age, max(age - last_age, 1) / PERIOD)
            self._take_steps(node, age, hop, size, 1.0 if is_heterogeneous else absence)
            self._visits[node] = hop, iteration, age
        if not token["hops_left"]:
            token["age"] = age = age + 1
            if age % PERIOD == 0:
                self._decide(node, age)
        if not self._proposing[node]:
            self._pass_on(node, courier)

    def _revise_sketch(self, node: int) -> None:
        token = self._token(node)
        if token["sketch"] < _SKETCH_REVISIONS:
            decay = _SKETCH_DECAY
        elif self._is_heterogeneous(node) and self.tour.laps[node] < _HETEROGENEOUS_SKETCH_LAPS:
            decay = 1 - 1 / self.tour.size(node)
        else:
            return
        if (own := self.conditioning.own_sketch(node)).any():
            sketch = self.conditioning.sketches[node]
            sketch[:] = own + decay * sketch
            token["sketch"] = min(token["sketch"] + 1, _SKETCH_REVISIONS)
            self._knows_sketch[self.network.links_of(node)] = False

    def _take_steps(self, node: int, age: int, hop: int, size: int, absence: float) -> None:
        energies, statistics = np.split(self._sums[node], [self.rows.shape[1]])
        share = max(1 / hop, absence / size)
        unevenness = self._get_unevenness(node)
        statistics[UNEVENNESS] *= 1 - share
        statistics[COUNT] += share * (self.counts[node] - statistics[COUNT])
        if not self.counts[node]:
            return
        steps = min(_MOST_STEPS, _STEPS_PER_VISIT * absence * max(1, self.counts[node] / statistics[COUNT]))
        for _ in range(max(_STEPS_PER_VISIT, round(steps))):
            view = self.view(node)
            sums = self.sums(node, view, age, self.batch_size(node, age, _BATCH_SHARE))
            step_size = min(1, steps / _STEPS_PER_VISIT) * self.plan(node).step_length(
                self.sparsity(node, age)
            )
            moves = self._compute_moves(sums, energies, unevenness, step_size)
            self.rows[node] += view.unwhitened(moves)
            self.project(self.rows[node])
        # The first steps also undo the token's rounding, so only the last says whether the atoms still move.
        drifts = self._token(node)["drift"]
        drifts[0] = max(drifts[0], drift(moves[: self.n_atoms], 0))
        # An atom's worth is judged over a lap, since other nodes may need it. Candidates live for one period.
        recent = max(share, 0.3)
        energies += np.repeat([share, recent], [self.n_atoms, len(energies) - self.n_atoms]) * (
            sums.energies - energies
        )
        # Energies grow with the shard's size, so the mean size gives this term the weight of the node's own.
        statistics[UNEVENNESS] += self.measure_unevenness(sums, energies, size, share * statistics[COUNT])
        statistics[RESIDUAL] += recent * (sums.statistics[RESIDUAL] - statistics[RESIDUAL])
        statistics[GAIN:] += sums.statistics[GAIN:]

    def _compute_moves(
        self, sums: Sums, mean_energies: np.ndarray, unevenness: float, step_size: float
    ) -> np.ndarray:
        """Return one step of the atoms and candidates. `mean_energies` are the token's means over a lap."""
        atoms, divisors = slice(self.n_atoms), np.maximum(mean_energies, sums.energies)
        means = mean_energies[atoms]
        if is_heterogeneous := unevenness > PLAIN_UNEVENNESS:
            # An atom's main users take whole steps, and other nodes move it in proportion to their usage.
            divisors[atoms] = np.maximum(divisors[atoms], unevenness * means)
        moves = sums.gradients / steadied(divisors, self.n_atoms)[:, None]
        if not is_heterogeneous:
            # An atom that only some nodes use has, at each of those, the median energy and not its own mean.
            usual = np.clip(np.median(means), means, _RARE * means)
            ratios = np.minimum(1, (sums.energies[atoms] + 1e-30) / (_SLACK * usual + 1e-30))
            moves[atoms] *= ratios[:, None] ** _RESTRAINT
            step_size *= _STEP_SHARE
        moves[atoms] *= step_size
        return moves

    def _decide(self, node: int, age: int) -> None:
        token, (energies, statistics) = self._token(node), np.split(self._sums[node], [self.rows.shape[1]])
        level = self.plan(node).level
        if self._is_heterogeneous(node) and not level:
            # Wrong atoms always favour mild whitening, and one period's gain is too noisy to rule them out.
            statistics[PREFERENCE] = min(statistics[PREFERENCE], 0)
        self.follow(node, self.decide(node, age, energies, statistics))
        self.restart_candidates(node, age)
        if not self.tour.laps[node]:  # some nodes have not had their say
            self._proposing[node], self._plans[node] = False, self.plan(node)._replace(level=level)
        statistics[GAIN : VOTERS + 1], token["drift"] = 0, np.r_[0, token["drift"][:-1]]

    def drift(self, node: int, view: View) -> float:
        return float(self._token(node)["drift"].max())

    def _pass_on(self, node: int, courier: Courier) -> None:
        token = self._token(node)
        token["plan"], link = self._plans[node], self.tour.next_link(node, int(token["hop"]))
        self._holding[node] = link is None
        if link is None:
            return
        sketch = b"" if self._knows_sketch[link] else self.conditioning.sketches[node].tobytes()
        token["sketch_check"] = _check_of(self.conditioning.sketches[node])
        rows = self.view(node).rows
        rows[self.n_atoms :] *= self.plan(node).is_renewing
        values = np.concatenate([rows.ravel(), self._sums[node]])
        self._knows_sketch[link] = True
        head = token.tobytes() + bytes([bool(sketch)]) + sketch + self.tour.encode(node)
        courier.post(link, head + self._codec.encode(values, min(self.plan(node).level, _MOST_EXTRA_BITS)))

    def _receive(self, link: int, payload: bytes, iteration: int) -> bool:
        node, token = int(self.network.link_node[link]), np.frombuffer(payload, _TOKEN, 1)[0]
        new, own = (stamp_of(int(each["hop"]), int(each["origin"])) for each in (token, self._token(node)))
        if new <= own or self.finished[node]:
            return False
        has_sketch, rest = payload[_TOKEN.itemsize], payload[_TOKEN.itemsize + 1 :]
        sketch = known = self.conditioning.sketches[node]
        if has_sketch:
            sketch, rest = np.frombuffer(rest, np.float32, len(known)), rest[known.nbytes :]
        if _check_of(sketch) != token["sketch_check"]:  # another token has been here; this one is lost
            return False
        if token["origin"] != self._token(node)["origin"] or not np.array_equal(sketch, known):
            self._knows_sketch[self.network.links_of(node)] = False
        known[:], rest = sketch, self.tour.arrive(link, int(token["hop"]), rest)
        self._tokens[node], self._plans[node] = (
            np.frombuffer(payload, np.uint8, _TOKEN.itemsize),
            token["plan"],
        )
        rows, self._sums[node] = np.split(self._codec.decode(rest), [self.rows[node].size])
        self.rows[node] = self._unwhitened(node, rows.reshape(self.rows[node].shape))
        self._holding[node], self._visits[node, 1] = True, iteration
        self._knows_sketch[link] = True
        return True

    def closers(self) -> np.ndarray:
        return self._holding

    def seniority(self, node: int, iteration: int) -> int:
        return 2 * int(self._token(node)["hop"])

    def objects_to(self, node: int, atoms: np.ndarray) -> bool:
        """A node's own copy is as old as the token's last visit."""
        return False
