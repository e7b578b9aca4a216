"""Measures the network. It only listens: no node hears from it, and its traffic is not the method's."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ddl_mpi.allow_list import HISTORY_COUNTERS
from ddl_mpi.network.energy import Meter
from ddl_mpi.network.hosting import Network
from ddl_mpi.runtime.jit import loading_seconds
from ddl_mpi.sparse.distances import disagreement, mean_distance, recoveries
from ddl_mpi.training.session import Session

Record = dict[str, Any]
"""One iteration's measurements: numbers, and arrays over all nodes under keys that begin with `node_`."""

Gauge = Callable[[int], tuple[float, int]]
"""For a hosted node: its model's root mean square error, and over how many values."""


def collect(network: Network, hosted: np.ndarray, per_link: bool = False) -> np.ndarray:
    """On the root, the rows of all nodes or links, with zeros for those whose rank has died."""
    span = network.links if per_link else network.nodes
    total = len(network.graph.source) if per_link else network.graph.nodes
    return _join(network.world.gather((span.start, hosted)), total)


def _join(pieces: list[tuple[int, np.ndarray]], total: int) -> np.ndarray:
    if not pieces:
        return np.empty(0)
    first = pieces[0][1]
    if len(first) == total:
        return first
    whole = np.zeros((total, *first.shape[1:]), first.dtype)
    for start, rows in pieces:
        whole[start : start + len(rows)] = rows
    return whole


def pooled_error(errors: np.ndarray, counts: np.ndarray) -> float:
    """The root mean square of several, whose squares may be beyond the range of floats."""
    return math.hypot(*errors * np.sqrt(counts / counts.sum())) if counts.sum() else math.nan


def evenly_spread(nodes: int, most: int) -> np.ndarray:
    return np.linspace(0, nodes - 1, min(nodes, most)).round().astype(np.int64)


class Observer:
    """Until the end, it gathers only from the `watched` nodes; with none, it gathers nothing."""

    def __init__(
        self,
        session: Session,
        meter: Meter,
        watched: np.ndarray,
        truth: np.ndarray | None = None,
        gauge: Gauge | None = None,
    ) -> None:
        self._network, self._method, self._meter = session.network, session.method, meter
        self._watched, self._truth, self._gauge = watched, truth, gauge

    def begin(self, seconds: float) -> None:
        self._seconds, self._clock, self._loading = seconds, time.perf_counter(), loading_seconds()
        self._before = self._method.model[self._hosted(self._watched)]

    def _hosted(self, nodes: np.ndarray) -> np.ndarray:
        hosted = self._network.nodes
        return nodes[(hosted.start <= nodes) & (nodes < hosted.stop)] - hosted.start

    def measure(self, is_final: bool = False) -> Record:
        """Every rank must call this, and gets the same."""
        network, method = self._network, self._method
        # Kernels load on their first use, which is start-up and not learning.
        loading = network.world.maximum(np.array([round(1e6 * (loading_seconds() - self._loading))]))[0] / 1e6
        self._seconds += max(0.0, time.perf_counter() - self._clock - loading)
        self._clock, self._loading = time.perf_counter(), loading_seconds()
        readings = {name: sums for name, sums in method.readings.items() if name in HISTORY_COUNTERS}
        method.readings = {}
        record: Record = {"rounds": network.rounds, "parts": len(network.parts()), "seconds": self._seconds}
        if not (is_final or len(self._watched)):
            return record
        places = np.flatnonzero(network.neighbourhood.present) if is_final else self._hosted(self._watched)
        models = method.model[places]
        flat = models.reshape(len(places), method.model[0].size)
        changes = np.zeros(len(places)) if is_final else mean_distance(flat, self._before.reshape(flat.shape))
        self._before = models
        errors = [self._gauge(place) for place in places.tolist()] if self._gauge and not is_final else []
        found = np.empty((0, 2)) if self._truth is None else recoveries(self._truth, models)
        rows = places + network.nodes.start, models, changes, np.reshape(errors, (-1, 2)), found
        pieces = network.world.gather((rows, network.nodes.start, readings, self._meter.read()))
        if network.world.is_root:
            all_rows, starts, all_readings, spent = zip(*pieces, strict=True)
            record |= Meter.total(spent) | self._compare(*map(np.concatenate, zip(*all_rows, strict=True)))
            for name in sorted({name for each in all_readings for name in each}):
                parts = [
                    (start, each[name])
                    for start, each in zip(starts, all_readings, strict=True)
                    if name in each
                ]
                total, count = _join(parts, network.graph.nodes).sum(axis=0)
                record[name] = float(total / count) if count else np.nan
        return network.world.broadcast(record)

    def _compare(
        self,
        nodes: np.ndarray,
        models: np.ndarray,
        changes: np.ndarray,
        errors: np.ndarray,
        found: np.ndarray,
    ) -> Record:
        is_present = self._network.present[nodes]
        if not is_present.any():
            return {}
        active = models if is_present.all() else models[is_present]
        record: Record = {}
        for name, values in (("disagreement", disagreement(active)), ("change", changes[is_present])):
            record[name], record[f"node_{name}"] = (
                float(values.max()),
                np.full(self._network.graph.nodes, np.nan),
            )
            record[f"node_{name}"][nodes[is_present]] = values
        if len(errors):
            record["error"] = pooled_error(*errors[is_present].T)
        if len(found):
            shares, distances = found[is_present].T
            record["recovery"], record["true_distance"] = float(shares.min()), float(distances.mean())
        return record
