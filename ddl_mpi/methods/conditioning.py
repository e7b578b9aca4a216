"""Each node's view of the network's scatter matrix, by Tyler's estimator.

A pass scales every sample to unit length in the space that the last pass whitened, and averages their
scatter matrices. So no sample and no node can dominate the result.
"""

from collections.abc import Callable

import numpy as np

from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.methods.naturalness import naturalness
from ddl_mpi.network.state import Stateful
from ddl_mpi.privacy.guard import feature_ceilings, hidden_in_scatter
from ddl_mpi.sparse.batches import Batch, weighted_batch
from ddl_mpi.sparse.statistics import normalise
from ddl_mpi.sparse.whitening import Whitenings, probe, sketch, sketch_length, whitenings

_SAMPLES_PER_DIRECTION = 12
_MOST_PASSES = 6
_MILD_DISTORTION = (
    10  # photographs have 2 to 7; with their means left in, or atoms that are alike, 80 or more
)
# Another pass follows one that raised the distortion by this factor. Random atoms alone give about 1.3.
_FIRST_GROWTH, _LATER_GROWTH = 1.5, 1.1
_DIAGONAL_WEIGHT = 1e-6  # a diagonal sketch matters only if no node can send a full one


class Conditioning(Stateful):
    per_node = ("sketches",)

    def __init__(self, method: DictionaryMethod) -> None:
        self.method = method
        self.sketches = np.zeros((len(method.nodes), sketch_length(method.features) + 2), np.float32)
        """Each is followed by the sum of the samples' `naturalness`, and by their number."""
        self._made: dict[int, tuple[bytes, Whitenings]] = {}

    def of(self, node: int) -> Whitenings:
        key = self.sketches[node, :-2].tobytes()
        if self._made.get(node, (None,))[0] != key:
            self._made[node] = key, whitenings(key, self.method.features, self.method.n_atoms)
        return self._made[node][1]

    def is_natural(self, node: int) -> bool:
        """Whether the samples are pieces of a natural signal, whose spectrum needs no evening out."""
        votes, count = self.sketches[node, -2:]
        return bool(votes > count > 0) and self.of(node).full.distortion < _MILD_DISTORTION

    def own_sketch(self, node: int) -> np.ndarray:
        """One pass over a node's own samples, as far as they may be shared, times the size of its shard."""
        method, directions, full = self.method, probe(self.method.features), self.of(node).full
        batch, white, lengths = self._draw_whitened_batch(node)
        rows = batch.rows / lengths[:, None]
        rows = rows[hidden_in_scatter(rows, method.min_samples(node), directions)]
        vote = 0.0
        if len(rows) and full.is_exact and batch.gaps is None and not method.problem.coding.positive:
            vote = naturalness(
                batch._replace(rows=white, lengths=batch.lengths * lengths),
                method.problem.start,
                method.min_samples(node),
            )
        return method.counts[node] * np.r_[sketch(rows), vote, len(rows) > 0]

    def _draw_whitened_batch(self, node: int) -> tuple[Batch, np.ndarray, np.ndarray]:
        """Return a batch, its whitened unit rows, and their norms before normalization."""
        method = self.method
        size = _SAMPLES_PER_DIRECTION * probe(method.features).shape[1]
        batch = weighted_batch(method.different_at(node, (int(method.held_out[node]), size)))
        white = self.of(node).full.forward(batch.rows)
        return batch, white, normalise(white)

    def _compute_diagonal_sketch(self, node: int) -> np.ndarray:
        """Sketch only the features' scales, for a node with too few samples to send a scatter matrix."""
        batch, _, lengths = self._draw_whitened_batch(node)
        rows = batch.rows / lengths[:, None]
        ceilings = feature_ceilings(rows, self.method.min_samples(node))
        scales = np.linalg.norm(rows.clip(-ceilings, ceilings), axis=0)
        return _DIAGONAL_WEIGHT * self.method.counts[node] * np.r_[sketch(np.diag(scales)), 0, 0]

    def refine(self, taking_part: np.ndarray, mix: Callable[[np.ndarray, np.ndarray], None]) -> None:
        """Passes, until each node's whitening has settled. `mix` is told which nodes go on."""
        method, going = self.method, taking_part.copy()
        for done in range(_MOST_PASSES):
            if not method.network.longest(going):
                return
            before = {node: self.of(node).full.distortion for node in np.flatnonzero(going).tolist()}

            def measure(node: int) -> None:
                self.sketches[node] = self.own_sketch(node)
                is_exact = probe(method.features).shape[1] == method.features
                if is_exact and not self.sketches[node].any():
                    self.sketches[node] = self._compute_diagonal_sketch(node)

            method.each_node(measure, going)
            mix(self.sketches, going)
            for node, distortion in before.items():
                growth = _LATER_GROWTH if done else _FIRST_GROWTH
                going[node] = self.of(node).full.distortion > distortion * growth and not self.is_natural(
                    node
                )
