"""A shard of which the rest of a run can learn only the columns."""

import numpy as np

from ddl_mpi.features import Features
from ddl_mpi.storage.shards import Shard


class SealedShard(Shard):
    """It poses as a fixed shard, so that no count, peak or checksum of the real one can get out."""

    def __init__(self, secret: Shard) -> None:
        # Removing one sample can empty a shard, so an empty one with known columns poses as the others do.
        super().__init__(np.ones((1, secret.features.width)), secret.name, secret.features)
        self.count *= self.width  # enough to pass for samples that are not transposed
        self.secret = secret

    @property
    def bytes_to_pool(self) -> int:
        return 0

    def match(self, features: Features, other: str) -> None:
        self.features = features
        self.secret.match(features, other)

    def hold_within(self, budget: int) -> int:
        return self.secret.hold_within(budget)
