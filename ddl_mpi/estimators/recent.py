"""Each node's latest samples, which top up the pieces of a stream that are too short to learn from."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ddl_mpi.features import Features
from ddl_mpi.runs.atom_merge import ACCURATE_USES
from ddl_mpi.runs.atom_usage import PaddedShard
from ddl_mpi.runs.sources import Source
from ddl_mpi.storage.shards import Shard

_NODE_USES = 8  # of an average atom; with fewer, the disclosure control withholds many


class RecentSamples:
    """They stay in this process: a copy or a pickle starts empty."""

    def __init__(self, earlier: RecentSamples | None = None) -> None:
        self._earlier = earlier._rows if earlier else {}
        self._rows: dict[tuple[int, int], np.ndarray] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentSamples, ()

    def topping_up(self, source: Source, features: Features, samples_per_use: float) -> Source:
        target_count = math.ceil(samples_per_use * max(_NODE_USES, ACCURATE_USES / source.nodes))
        target_count = max(target_count, 2 * features.width)  # or the node would be suppressed

        def load(node: int) -> Shard:
            shard, key = source.load(node), (node, source.nodes)
            if not 0 < shard.count < target_count:
                return shard
            shard.match(features, "the model")
            rows = shard.everything()
            self._rows[key] = rows = np.concatenate([self._earlier.get(key, rows[:0]), rows])[-target_count:]
            return PaddedShard(rows, shard)

        return replace(source, load=load, columns=features)
