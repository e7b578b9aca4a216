"""Second moments of samples that are too few or too sparse to be hidden in their exact moments.

The moments are taken of blends: each group's mean, and random combinations of all samples' deviations from
their groups' means. A combination of only a few sparse samples would show each of them, and known
coefficients would allow sparse recovery. So the combinations are dense, and their seed stays on the node.
"""

import hashlib
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ddl_mpi.privacy.guard import feature_ceilings

_BLOCK_SIZE = 384  # rows that are blended with each other; it bounds the cost per row
_MAX_LEVERAGE = 0.9  # at 1, some combination of the blends is a row
_MAX_ATTEMPTS = 8


class Blender(NamedTuple):
    """The blending of one node. With `min_samples` = 1, rows stay as they are."""

    min_samples: int = 1
    seed: int = 0

    @classmethod
    def from_samples(cls, samples: np.ndarray, min_samples: int) -> Blender:
        """Seed it with a hash of `samples`, which other nodes do not know and a resumed run reproduces."""
        digest = hashlib.sha256(np.ascontiguousarray(samples)).digest()
        return cls(min_samples, int.from_bytes(digest))

    def blend_rows(
        self, rows: np.ndarray, groups: np.ndarray | None = None, rows_per_sample: float = 1.0
    ) -> np.ndarray:
        """Return rows Z whose Z'Z estimates that of `rows`: the groups' means, then the combinations.

        There is one combination per `min_samples` samples, so that Z does not reveal the samples' span.
        Rows of one group should be consecutive. Groups of fewer than `min_samples` rows are merged.
        """
        if self.min_samples == 1 or len(rows) < self.min_samples:
            return rows if self.min_samples == 1 else rows[:0]
        groups = np.zeros(len(rows), np.int64) if groups is None else groups
        blocks = np.array_split(np.arange(len(rows)), -(-len(rows) // _BLOCK_SIZE))
        return np.vstack([self._blend_block(rows[block], groups[block], rows_per_sample) for block in blocks])

    def _blend_block(self, rows: np.ndarray, groups: np.ndarray, rows_per_sample: float) -> np.ndarray:
        _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        is_small = sizes[groups] < self.min_samples
        groups[is_small] = len(sizes) if is_small.sum() >= self.min_samples else sizes.argmax()
        blend_count = max(1, int(len(rows) / (self.min_samples * max(1, rows_per_sample))))
        averaging, mixing = _draw_matrices(groups.astype(np.int64).tobytes(), blend_count, self.seed)
        totals = averaging @ rows
        deviations = rows - averaging.T @ totals
        # A row with a much larger norm than the others would be the leading eigenvector.
        norms = np.linalg.norm(deviations, axis=1, keepdims=True)
        deviations *= np.minimum(1, feature_ceilings(norms, self.min_samples) / norms.clip(1e-30))
        return np.vstack([totals, mixing @ deviations])


NO_BLENDING = Blender()


@lru_cache(maxsize=32)
def _draw_matrices(packed_groups: bytes, blend_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal rows A that average the groups, and random rows M with E[M'M] = I - A'A."""
    groups, rng = np.frombuffer(packed_groups, np.int64), np.random.default_rng(seed)
    averaging = (np.unique(groups)[:, None] == groups).astype(float)
    averaging /= np.linalg.norm(averaging, axis=1, keepdims=True)
    for _ in range(_MAX_ATTEMPTS):
        gaussian = rng.standard_normal((len(groups), blend_count))
        basis = np.linalg.qr(gaussian - averaging.T @ (averaging @ gaussian)).Q.T
        if (np.square(averaging).sum(axis=0) + np.square(basis).sum(axis=0)).max() < _MAX_LEVERAGE:
            break
    else:
        basis = basis[:0]
    scale = np.sqrt((len(groups) - len(averaging)) / blend_count)
    return averaging.astype(np.float32), (scale * basis).astype(np.float32)
