"""The block learner on a spanning tree: sums go up, the root takes the step, and the step comes down.

Every node applies the same bytes to the same atoms, so all copies are equal to the bit. A node whose copy
has fallen behind, after a death or an absence, is sent the whole state.
"""

from collections.abc import Callable

import numpy as np

from ddl_mpi.consensus.flood import stamp_of
from ddl_mpi.consensus.tree import Tree
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_node import COUNT, STATISTICS, BlockSettings, View, steadied
from ddl_mpi.methods.schedule import PERIOD
from ddl_mpi.network.codec import Quantiser, Section

_ENERGY_BITS = 4  # beside a scale for each, since they differ by orders of magnitude
_LARGE_SUBTREES = (8, 64)  # past each, a sum gets one more bit
_DEAD_BAND = 0.003  # over the square root of the features: a shorter step is not sent
_HEAD = np.dtype([("version", "<u4"), ("nodes", "<u2")])
_STEP = np.dtype([("version", "<u4"), ("samples", "<f4"), ("decision", "<u4")])
_STEP_MARK, _COPY_MARK = b"s", b"c"


class BlockTree(BlockLearner):
    Settings = BlockSettings
    default_bits = 3
    final_bits = 10
    per_node = ("_versions", "_samples", "_energies")

    def prepare(self) -> None:
        super().prepare()
        rows = self.rows.shape[1], self.features
        self._upward = Quantiser(
            Section(*rows, self.bits),
            Section(self.rows.shape[1], 1, max(self.bits - 2, _ENERGY_BITS)),
            Section(1, len(STATISTICS)),
        )
        band = _DEAD_BAND / self.features**0.5 * 2.0 ** (self.default_bits - self.bits)
        self._downward = Quantiser(Section(*rows, self.bits), dead_band=band)
        self._versions = np.zeros(len(self.nodes), np.uint32)
        self._samples = np.zeros(len(self.nodes), np.float32)
        """The network's, as the root has last counted them."""
        self._energies = np.zeros(self.rows.shape[:2], np.float32)
        sketch_bytes, copy_bytes = (
            self.conditioning.sketches[0].nbytes,
            sum(part.nbytes for part in self._copy(0)),
        )
        step_bytes = _STEP.itemsize + self.decision_bytes + self._downward.capacity
        upward_bytes = max(sketch_bytes, _HEAD.itemsize + self._upward.capacity)
        self.tree = Tree(self.network, upward_bytes, 1 + max(step_bytes, copy_bytes))

    def _copy(self, node: int) -> list[np.ndarray]:
        parts = self.rows, self._plans, self.conditioning.sketches, self._versions, self._samples
        return [part[node : node + 1] for part in parts]

    def learn(self, iteration: int, learning: np.ndarray) -> None:
        network, is_root = self.network, self.network.survey.is_root
        if not network.longest(learning):
            return
        if self.settings.conditioning and not (iteration and network.longest(self.started)):
            self.conditioning.refine(learning, lambda sketches, going: self.add_sketches(sketches))
        for node in np.flatnonzero(learning & ~self.started & (is_root | (not iteration))).tolist():
            self.start(node, iteration)
        views, totals, sizes = (
            {},
            np.zeros((len(self.nodes), self._upward.length), np.float32),
            network.survey.size,
        )

        def add_own(node: int) -> None:
            if iteration % PERIOD == PERIOD - 1:
                self.examine(node, iteration)
            share = self.counts[node] / self._samples[node] if self._samples[node] else 1 / sizes[node]
            views[node] = self.view(node)
            sums = self.sums(node, views[node], iteration, self.batch_size(node, iteration, share))
            totals[node] = np.concatenate([sums.gradients.ravel(), *sums[1:]])

        def relay(node: int, payload: bytes | None) -> Callable[[int], bytes]:
            before = self._versions[node]
            if payload is None:
                payload = self._lead(node, iteration, totals[node]) if learning[node] else b""
            if payload[:1] == _STEP_MARK:
                self._apply(node, iteration, payload[1:], views.get(node) or self.view(node))
            elif payload:
                self._take_copy(node, payload[1:])
            return lambda link: (
                payload
                if not payload or (payload[:1] == _STEP_MARK and versions.get(link) == before)
                else self.whole_copy(node)
            )

        self.each_node(add_own, learning & self.started)
        versions = self.add_up(iteration, totals)
        self.tree.down(relay)

    def add_sketches(self, sketches: np.ndarray) -> None:
        self.tree.total(sketches)

    def add_up(self, iteration: int, totals: np.ndarray) -> dict[int, int]:
        """In place: the root's row becomes the network's total. Returns each child's version, by link."""
        is_root = self.network.survey.is_root
        versions: dict[int, int] = {}

        def report(node: int, reports: dict[int, bytes]) -> bytes:
            nodes = 1
            for link, payload in reports.items():
                versions[link], count = np.frombuffer(payload, _HEAD, 1)[0].tolist()
                if versions[link] == self._versions[node]:
                    totals[node] += self._upward.decode(payload[_HEAD.itemsize :])
                    nodes += count
            if is_root[node]:
                return b""
            # The larger a sum, the more its rounding outweighs what one more node adds.
            extra = sum(nodes > size for size in _LARGE_SUBTREES)
            head = np.array((self._versions[node], nodes), _HEAD).tobytes()
            return head + self._upward.encode(totals[node], extra, self._dither(node, iteration))

        self.tree.up(report)
        return versions

    def whole_copy(self, node: int) -> bytes:
        return _COPY_MARK + b"".join(part.tobytes() for part in self._copy(node))

    def _dither(self, node: int, iteration: int) -> int:
        return hash((self.problem.seed, self.network.nodes[node], iteration)) % 2**32 or 1

    def _lead(self, node: int, iteration: int, total: np.ndarray) -> bytes:
        gradients, energies, statistics = np.split(
            total, np.cumsum([self.rows[node].size, self.rows.shape[1]])
        )
        steps = gradients.reshape(self.rows[node].shape) / steadied(energies, self.n_atoms)[:, None]
        steps[: self.n_atoms] *= self.step_length(node, self.view(node), iteration)
        is_due = iteration % PERIOD == PERIOD - 1
        self._energies[node] = (self._energies[node] + energies) / 2
        self._energies[node, self.n_atoms :] = energies[self.n_atoms :]
        decision = self.decide(node, iteration + 1, self._energies[node], statistics) if is_due else b""
        version = stamp_of(iteration, self.network.nodes[node]) % 2**32
        head = np.array((version, statistics[COUNT], len(decision)), _STEP).tobytes()
        return _STEP_MARK + head + decision + self._downward.encode(steps)

    def _apply(self, node: int, iteration: int, payload: bytes, view: View) -> None:
        self._versions[node], self._samples[node], size = np.frombuffer(payload, _STEP, 1)[0].tolist()
        decision, steps = (
            payload[_STEP.itemsize :][:size],
            self._downward.decode(payload[_STEP.itemsize + size :]),
        )
        self.rows[node] += view.unwhitened(steps.reshape(view.rows.shape))
        self.project(self.rows[node])
        if decision:
            self.follow(node, decision)
            self.restart_candidates(node, iteration + 1)

    def _take_copy(self, node: int, payload: bytes) -> None:
        for part in self._copy(node):
            part[:] = np.frombuffer(payload, part.dtype, part.size).reshape(part.shape)
            payload = payload[part.nbytes :]
        self._earlier[node], self.started[node] = self.atoms[node], True

    def closers(self) -> np.ndarray:
        return self.network.survey.is_root

    def _hear_closing(self, node: int, iteration: int) -> None:
        super()._hear_closing(node, iteration)
        # Some nodes adopt a final copy before others object to it, so no two can be trusted to be equal.
        self._versions[node] = 1 + self.network.nodes[node]
