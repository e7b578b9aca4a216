"""Loading the hosted nodes' shards, and checking that all nodes' samples fit together."""

import math
import os
from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from ddl_mpi.allow_list import ShardReport
from ddl_mpi.config.schema import MAX_FEATURES
from ddl_mpi.errors import InputError
from ddl_mpi.features import Features, common_features
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.sources import Source
from ddl_mpi.runtime.memory import machine_memory
from ddl_mpi.storage.shards import Shard


class Census(NamedTuple):
    """All that a rank other than the root learns of the others' shards."""

    samples: int
    columns: Features
    peak: float
    """A power of two above the largest magnitude."""
    has_gaps: bool = False

    @property
    def features(self) -> int:
        return self.columns.width


def load_shards(source: Source, network: Network, is_stream: bool = False) -> tuple[list[Shard], Census]:
    """The hosted nodes' shards, once all nodes' have passed their checks. A stream's may be all zero."""
    # Past this rank's share of a quarter of the memory, files are read again whenever they are needed.
    shards, budget = [], machine_memory() // (4 * min(network.world.size, os.cpu_count() or 1))
    with network.world.together():
        for node in network.nodes:
            shards.append(source.load(node))
            budget -= shards[-1].hold_within(budget)
    distinct = {shard.features: shard.features for shard in shards}  # so that equal names are sent once
    mine = [
        ShardReport(shard.name, shard.count, distinct[shard.features], _power_above(shard.peak))
        for shard in shards
        if shard.count
    ]
    census = network.world.combine(mine, lambda ranks: _take([*chain(*ranks)], source))
    with network.world.together():
        if not (census.peak or is_stream):
            raise InputError("every sample is zero, so there is nothing to learn from")
        for shard in shards:
            shard.match(census.columns, "the other shards")
    gaps = np.reshape([shard.gaps for shard in shards if shard.count], (-1, census.features)).sum(axis=0)
    has_gaps = network.world.combine(
        gaps, lambda ranks: _check_gaps(np.sum(ranks, axis=0), census, is_stream)
    )
    return shards, census._replace(has_gaps=has_gaps)


def _power_above(peak: float) -> float:
    return peak and math.ldexp(1, min(math.frexp(peak)[1], 1023))


def _take(filled: list[ShardReport], source: Source) -> Census:
    if not filled:
        raise InputError("every shard is empty, so there is nothing to learn from")
    names, counts, described, peaks = zip(*filled, strict=True)
    widths = [features.width for features in described]
    usual = Counter(widths).most_common(1)[0][0]
    for name, count, features in zip(names, counts, described, strict=True):
        if (width := features.width) != usual and (source.hint or not (features.names or features.cut)):
            hint = source.hint or ("; is it transposed? Samples are rows" if count == usual else "")
            raise InputError(
                f"{name} has {width} features, but {names[widths.index(usual)]} has {usual}{hint}"
            )
    parts = list(zip(names, described, strict=True))
    columns = common_features([("the model", source.columns), *parts] if source.columns else parts)
    if usual > MAX_FEATURES:
        raise InputError(
            f"{names[0]} has {usual:,} features; the limit is {MAX_FEATURES:,}. Samples are rows"
        )
    return Census(sum(counts), columns, max(peaks))


def _check_gaps(gaps: np.ndarray, census: Census, is_stream: bool) -> bool:
    columns = census.columns
    # A model that goes on knows the column from earlier samples.
    for column in () if is_stream else np.flatnonzero(gaps == census.samples)[:1]:
        label = repr(columns.names[column % len(columns.names)]) if columns.names else f"{column} (from 0)"
        raise InputError(f"no node knows any value of column {label}; leave it out")
    return bool(gaps.any())
