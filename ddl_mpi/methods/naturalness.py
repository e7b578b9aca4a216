"""Telling patches of pictures, and the like, from mixtures of a few true atoms.

Two signs must meet. Even when whitened, such samples lie nearer to the DCT's atoms than to any others.
And their lengths differ by far more than those of sums of a few random terms.
"""

import numpy as np

from ddl_mpi.privacy.guard import shareable_terms
from ddl_mpi.sparse.batches import Batch

# The fall in the logarithm of the error with one atom. Photographs have 0.1 or more, random atoms about 0.
_ADVANTAGE = 0.06
# The mean distance of the lengths' logarithms from their median. Three Gaussian terms have 0.4.
_SPREAD = 0.5
_LOUDEST_VOTE = 2.0
_SAMPLES = 250


def naturalness(white: Batch, start: np.ndarray, min_samples: int) -> float:
    """Above 1 if both signs are there. It may leave the node."""
    rows, weights = white.rows[:_SAMPLES], white.weights[:_SAMPLES] / white.weights[:_SAMPLES].sum()
    rng, features = np.random.default_rng(0), start.shape[1]
    scrambled = start[:, rng.permutation(features)] * rng.choice([-1, 1], features)
    own, chance = (
        np.log(1.01 - np.square(np.abs(rows @ atoms.T.astype(np.float32)).max(axis=1)))
        for atoms in (start, scrambled)
    )
    logs = np.log(white.lengths)
    terms = weights * (chance - own) / _ADVANTAGE, np.abs(logs - np.median(logs)) / len(logs) / _SPREAD
    return min(_LOUDEST_VOTE, *(float(shareable_terms(each, min_samples).sum()) for each in terms))
