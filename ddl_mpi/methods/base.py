"""What the training loop asks of a method, and what dictionary learners share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple, SupportsFloat

import numpy as np
from msgspec import Meta, Struct

from ddl_mpi.consensus.termination import Spread
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.privacy.guard import (
    crowd,
    different_samples,
    exclude_memorized_samples,
    has_revealing_span,
    shareable_weights,
)
from ddl_mpi.runtime.threads import parallel_map
from ddl_mpi.sparse.batches import Batch
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.coding import PLAIN_OMP, Coding
from ddl_mpi.sparse.statistics import subtract_codes
from ddl_mpi.storage import shards
from ddl_mpi.storage.shards import Shard, spread_order

Rounds = Annotated[int, Meta(ge=1, le=1_000_000)]

# With smaller dictionaries, threads mostly wait for the interpreter lock.
_ATOM_VALUES_FOR_THREADS = 4096
# Nodes give up on agreeing when so many tests in a row find them less than 1% closer than before.
_TESTS_IN_VAIN = 4
_SKETCH_MARGIN = 0.7  # the spread is only estimated
_HELD_OUT_SHARE = 0.05
_SCREENED_WHOLE = 2**13  # samples; of a larger shard, each batch is screened for copies


class Method(Stateful, ABC):
    """An iterative method, run for the nodes that this process hosts.

    Nodes reach each other only through `network`. State that outlives an iteration is declared (see
    `Stateful`), and holds no per-sample values, since checkpoints are written by the root rank.
    """

    max_iterations: ClassVar[int] = 100
    """The limit when the config sets no number of iterations."""
    decentralised: ClassVar[bool] = True
    pooled: ClassVar[bool] = False
    surveys: ClassVar[bool] = True
    """Whether its nodes learn the network's size, diameter and mixing before they start."""
    has_stop_rule: ClassVar[bool] = False

    per_node: ClassVar[tuple[str, ...]] = ("finished",)

    def __init__(self, network: Neighbourhood, tolerance: float) -> None:
        self.network, self.tolerance, self.spread = network, tolerance, Spread(network)
        self.nodes = range(len(network.nodes))
        self.finished = np.zeros(len(self.nodes), bool)
        """Which nodes have stopped by the method's own rule."""
        self.readings: dict[str, np.ndarray] = {}
        """By name, a sum and a count per hosted node. The history holds the ratio of their totals."""

    @property
    @abstractmethod
    def model(self) -> np.ndarray:
        """Each hosted node's copy of what the nodes must agree on: nodes x rows x columns."""

    @abstractmethod
    def step(self, iteration: int) -> None:
        """One iteration, counted from 0."""

    def settle(self) -> bool:
        """After learning, a few rounds that only bring the nodes closer. False if the method has none."""
        return False

    def plan_for(self, iterations: int) -> int:
        """Hear the set length of the run. Returns how many of its iterations a longer run would do alike."""
        return iterations

    def go_on_from_atoms(self) -> None:
        """Hear that the model is from a checkpoint that holds none of the method's other state."""

    def proposes_to_stop(self) -> bool:
        """Whether a hosted node finds that the stop rule holds."""
        return False

    def close(self, iteration: int, is_final: bool) -> None:
        """Bring the nodes to one model, after a proposal to stop or, if `is_final`, at the last iteration.

        This one settles until the nodes' own test finds them within the tolerance, or no closer.
        """
        network, least = self.network, np.full(len(self.nodes), np.inf)
        in_vain = np.zeros(len(self.nodes), np.int64)
        while self.decentralised:
            began, spread = network.now, self.spread.measure(self.model)
            in_vain = np.where(spread < 0.99 * least, 0, in_vain + 1)
            least = np.minimum(least, spread)
            is_apart = (spread > _SKETCH_MARGIN * self.tolerance) & (in_vain < _TESTS_IN_VAIN)
            # Settling gets more rounds than testing took.
            end = network.now + network.longest(
                (2 * (network.now - began) + 10) * (is_apart & network.present)
            )
            if end == network.now:
                return
            while (before := network.now) < end:
                if not self.settle() or network.now == before:
                    return

    def note(self, name: str, node: int, total: SupportsFloat, count: SupportsFloat) -> None:
        """Add to this iteration's reading `name` of a hosted node."""
        if name not in self.readings:
            self.readings.setdefault(name, np.zeros((len(self.nodes), 2)))
        reading = self.readings[name]
        reading[node, 0] += float(total)
        reading[node, 1] += float(count)


@dataclass(frozen=True)
class Problem:
    """A process's share of a learning problem."""

    shards: Sequence[Shard]
    start: np.ndarray
    sparsity: int
    seed: int
    tolerance: float
    is_warm: bool = False
    """Whether `start` has been learned already."""
    at_centre: Callable[[Any, Callable[[list[Any]], Any]], Any] | None = None
    """For the pooled references alone: send a value to one place, which answers all that it got."""
    coding: Coding = PLAIN_OMP
    """Without a sparsity. It allows gaps only if some shard has them."""
    new_samples: int | None = None
    """In all shards, if they are the latest piece of a stream and `start` stands for the earlier ones."""

    @property
    def multiples_are_copies(self) -> bool:
        """False for OMP at sparsity 1, where the multiples of one vector are what an atom should find."""
        return self.sparsity > 1 or self.coding.is_lasso


class Fit(NamedTuple):
    codes: Codes
    residuals: np.ndarray
    errors: np.ndarray
    """Each sample's squared residual norm."""
    n_atoms: int
    operands: tuple[np.ndarray, np.ndarray] | None = None
    """The samples and the atoms, which disclosure control compares."""

    @classmethod
    def given(cls, samples: np.ndarray, atoms: np.ndarray, codes: Codes) -> Fit:
        residuals, errors = subtract_codes(samples, atoms, *codes)
        return cls(codes, residuals, errors, len(atoms), (samples, atoms))

    @classmethod
    def of(
        cls,
        samples: np.ndarray,
        atoms: np.ndarray,
        sparsity: int,
        coding: Coding = PLAIN_OMP,
        divisors: np.ndarray | None = None,
    ) -> Fit:
        """The lasso ignores `sparsity`. Residuals are zero at gaps."""
        codes = coding._replace(sparsity=None if coding.is_lasso else sparsity)(
            samples, atoms, None, divisors
        )
        residuals, errors = subtract_codes(samples, atoms, *codes)
        if coding.allow_missing:
            residuals[np.isnan(samples)] = 0
            errors = np.einsum("ij,ij->i", residuals, residuals).astype(np.float64)
        return cls(codes, residuals, errors, len(atoms), (samples, atoms))


class SharingSettings(Struct, frozen=True, kw_only=True):
    min_samples: Annotated[int, Meta(ge=1, le=64)] = 3
    """How many different samples of a node must use an atom before the node speaks about it."""


class DictionaryMethod(Method):
    """A method whose model is a dictionary. `node` is always a place among the hosted nodes."""

    Settings: ClassVar[Any] = SharingSettings
    precision: ClassVar[type] = np.float64
    streams: ClassVar[bool] = False
    """Whether it works from batches, and so never holds a whole shard. It then holds some samples out."""
    takes_any_coding: ClassVar[bool] = False
    """Whether it follows `problem.coding`: the lasso, non-negative atoms, and gaps."""
    stream_iterations: ClassVar[int] = 9
    """For each piece of a stream: one round of renewal, and some steps after it."""

    per_node: ClassVar[tuple[str, ...]] = ("atoms", "drawn", "coefficients")

    def __init__(self, network: Neighbourhood, problem: Problem, settings: Any) -> None:
        super().__init__(network, problem.tolerance)
        self.problem, self.settings = problem, settings
        self.n_atoms, self.features = problem.start.shape
        self.atoms: np.ndarray = np.tile(problem.start.astype(self.precision), (len(self.nodes), 1, 1))
        self.drawn = np.zeros(len(self.nodes), np.int64)
        self.coefficients = np.zeros((len(self.nodes), 2), np.int64)
        """How many each node has shared, and how many it has had."""
        self.counts = np.array([shard.count for shard in problem.shards])
        most = self.samples_for(uses=10) * self.streams
        self.held_out = np.minimum(_HELD_OUT_SHARE * self.counts, most).astype(np.int64)
        """How many samples at the start of each node's order are never learned from."""
        self._distinct_masks: dict[int, np.ndarray] = {}
        self._hiding_counts: dict[int, int] = {}
        self.prepare()

    def prepare(self) -> None:
        """Open channels and allocate state."""

    @property
    def model(self) -> np.ndarray:
        return self.atoms

    def each_node(self, work: Callable[[int], object], chosen: np.ndarray | None = None) -> None:
        """Do local work for every hosted node, or the chosen ones, on several threads if that pays."""
        nodes = self.nodes if chosen is None else np.flatnonzero(chosen).tolist()
        if len(nodes) > 1 and self.atoms[0].size >= _ATOM_VALUES_FOR_THREADS:
            parallel_map(work, nodes)
        else:  # a lone node's coding may still use the threads
            for node in nodes:
                work(node)

    def samples_for(self, uses: float) -> int:
        """How many samples use an average atom so often."""
        return int(np.ceil(uses * self.n_atoms / self.problem.sparsity))

    def samples(self, node: int, size: int | None = None) -> np.ndarray:
        """All of a node's different samples, or its next batch. None while it is away or lagging."""
        return np.ascontiguousarray(self.draw(node, size), self.precision)

    def draw(self, node: int, size: int | None = None) -> np.ndarray:
        """The same, in the shard's own type."""
        shard = self.problem.shards[node]
        if not (shard.count and self.network.ready[node]):
            return np.empty((0, self.features), self.precision)
        if size is None:
            kept = self._get_distinct_mask(node) & (not self.is_suppressed(node))
            return shard.everything() if kept.all() else shard.everything()[kept]
        return self.different_at(node, *self._next_stretches(node, size))

    def draw_batch(self, node: int, drawn: int, thin: Callable[[np.ndarray], Batch]) -> Batch:
        """What `thin` makes of the node's next `drawn` samples."""
        if self._is_screened_whole(node) or not self.network.ready[node] or self.is_suppressed(node):
            return thin(self.draw(node, drawn))
        # Thinning comes first, which leaves fewer rows to screen.
        batch = thin(self._stretches(node, self._next_stretches(node, drawn)))
        if not (len(batch.rows) and self._is_protected(node)):
            return batch
        median = np.partition(batch.lengths, len(batch.rows) // 2)[len(batch.rows) // 2]
        amplitudes = (batch.lengths / median).clip(1e-15, 1e15).astype(np.float32)
        rows = batch.rows * amplitudes[:, None]
        kept = self._screen_batch(node, rows if batch.gaps is None else np.where(batch.gaps, np.nan, rows))
        return batch if kept.all() else Batch._make(part if part is None else part[kept] for part in batch)

    def _next_stretches(self, node: int, size: int) -> list[tuple[int, int]]:
        skipped = int(self.held_out[node])
        lap = int(self.counts[node]) - skipped
        if self._is_screened_whole(node):  # duplicates must not shrink the batch
            size *= int(self.counts[node] // max(1, np.count_nonzero(self._get_distinct_mask(node))))
        size, place = min(size, lap), int(self.drawn[node]) % lap
        self.drawn[node] += size
        first = min(size, lap - place)
        return [(skipped + place, first), (skipped, size - first)][: 1 + (first < size)]

    def samples_at(self, node: int, place: int, size: int) -> np.ndarray:
        """A stretch of a node's fixed, evenly spread order, copies included: not for sums that leave it."""
        if not (size and self.counts[node]):
            return np.empty((0, self.features), self.precision)
        return self.problem.shards[node].draw(self._offset(node) + place, size)

    def different_at(self, node: int, *stretches: tuple[int, int]) -> np.ndarray:
        """The samples that the guard counts, within stretches given by their place and size."""
        count, rows = int(self.counts[node]), self._stretches(node, stretches)
        if not (len(rows) and self._is_protected(node)):
            return rows
        if self.is_suppressed(node):
            return rows[:0]
        if not self._is_screened_whole(node):
            kept = self._screen_batch(node, rows)
        elif not (kept := self._get_distinct_mask(node)).all() and stretches[0][1] < count:
            orders = [spread_order(count, self._offset(node) + place, size) for place, size in stretches]
            kept = kept[np.concatenate(orders)]
        return rows if kept.all() else rows.compress(kept, axis=0)

    def _stretches(self, node: int, stretches: Sequence[tuple[int, int]]) -> np.ndarray:
        parts = [self.samples_at(node, *stretch) for stretch in stretches]
        return np.concatenate(parts) if len(parts) > 1 else parts[0]

    def _is_screened_whole(self, node: int) -> bool:
        return bool(self.counts[node] <= min(_SCREENED_WHOLE, shards.WINDOW_VALUES // self.features))

    def _offset(self, node: int) -> int:
        """Seeds, and nodes with like data, begin at different places."""
        return (self.problem.seed + 1) * 7919 * (self.network.nodes[node] + 1) % 2**31

    def _get_distinct_mask(self, node: int) -> np.ndarray:
        if node not in self._distinct_masks:
            self._distinct_masks[node] = self._select_distinct(node, self.problem.shards[node].everything())
        return self._distinct_masks[node]

    def _select_distinct(self, node: int, rows: np.ndarray) -> np.ndarray:
        min_samples = self._get_configured_min_samples(node)
        return different_samples(rows, min_samples, self.problem.multiples_are_copies)

    def _screen_batch(self, node: int, rows: np.ndarray) -> np.ndarray:
        kept = self._select_distinct(node, rows)
        return kept & (self.min_samples(node) == 1 or np.count_nonzero(kept) >= crowd(self.min_samples(node)))

    def count_hiding_samples(self, node: int) -> int:
        """Return a node's number of distinct training samples, capped at `required_samples`.

        The result is the cap whenever their span identifies none of them.
        """
        if node not in self._hiding_counts:
            rows, required = self._read_distinct_training_rows(node), self.required_samples
            is_hidden = len(rows) >= crowd(self.settings.min_samples) and not has_revealing_span(rows)
            self._hiding_counts[node] = required if is_hidden else len(rows)
        return self._hiding_counts[node]

    @property
    def required_samples(self) -> int:
        """The number of distinct training samples that always suffices for a node to contribute."""
        return max(self.features, crowd(self.settings.min_samples))

    def _read_distinct_training_rows(self, node: int) -> np.ndarray:
        """Return them all, or of a large shard enough to reach `required_samples`."""
        count, skipped = int(self.counts[node]), int(self.held_out[node])
        if count and self._is_screened_whole(node):
            order = spread_order(count, self._offset(node) + skipped, count - skipped)
            return self.problem.shards[node].everything()[order[self._get_distinct_mask(node)[order]]]
        for size in (2 * self.required_samples, max(8 * self.required_samples, _SCREENED_WHOLE)):
            rows = self.samples_at(node, skipped, min(size, count - skipped))
            rows = rows[self._select_distinct(node, rows)]
            if len(rows) >= self.required_samples:
                break
        return rows

    def is_suppressed(self, node: int) -> bool:
        """Whether a node has too few distinct samples to send anything that depends on them."""
        return self._is_protected(node) and self.count_hiding_samples(node) < self.required_samples

    def fit(self, node: int, samples: np.ndarray, sparsity: int | None = None) -> Fit:
        """Code samples with a node's atoms."""
        return Fit.of(samples, self.atoms[node], sparsity or self.problem.sparsity)

    def shareable(self, node: int, fit: Fit, hide_residuals: bool = True, counted: bool = True) -> np.ndarray:
        """The weight with which each coefficient may enter a message, so that no one sample shows in it."""
        (indices, values), min_samples = fit.codes, self.min_samples(node)
        if fit.operands and min_samples > 1:
            values = exclude_memorized_samples(*fit.operands, indices, values, min_samples)
        weights = shareable_weights(indices, values, fit.errors, fit.n_atoms, min_samples, hide_residuals)
        if counted:
            # A node with too few different samples has coded none, and withholds them all.
            is_silent = self.is_suppressed(node)
            had = (
                self.counts[node] * self.problem.sparsity if is_silent else np.count_nonzero(fit.codes.values)
            )
            tally = np.count_nonzero(weights), had
            self.coefficients[node] += tally
            self.note("shared", node, *tally)
        return weights

    def min_samples(self, node: int) -> int:
        """Return the number of distinct samples that each of a node's sums must cover."""
        return self._get_configured_min_samples(node)

    def _get_configured_min_samples(self, node: int) -> int:
        return self.settings.min_samples if self._is_protected(node) else 1

    def _is_protected(self, node: int) -> bool:
        """Whether disclosure control applies. Only a single node that learns from scratch shares nothing.

        The degree counts configured links, so it covers a node that faults have isolated. A learned start
        belongs to other parties too.
        """
        is_shared = self.network.degree[node] > 0 or self.problem.is_warm
        return bool(is_shared and not self.pooled and self.settings.min_samples > 1)
