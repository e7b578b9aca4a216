"""The classifier from secure sums. Only totals show, so the guard counts a class over the whole network.

A small node has few neighbours of one class. The scatter within classes, which follows from their totals,
therefore makes up half of the locality term.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ddl_mpi.methods.base import Method
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.privacy.guard import crowd, feature_ceilings
from ddl_mpi.privacy.rare_totals import (
    count_sides,
    find_near_constants,
    find_rare_nonzeros,
    sum_by_class,
    sum_class_medians,
)
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.privacy.settings import PrivacySettings
from ddl_mpi.tasks.classify.banks import Moments, Plan, make_banks, moments
from ddl_mpi.tasks.classify.calibration import GRID_POINTS, calibrate_model
from ddl_mpi.tasks.classify.class_weights import ClassBalance, compute_class_balance
from ddl_mpi.tasks.classify.contribution import select_distinct_samples
from ddl_mpi.tasks.classify.graph import neighbour_graph
from ddl_mpi.tasks.classify.messages import Layout, Messages
from ddl_mpi.tasks.classify.model import Model, prepare
from ddl_mpi.tasks.classify.ridge import bank_sums
from ddl_mpi.tasks.classify.settings import Settings
from ddl_mpi.tasks.classify.units import Scaling, feature_sums, scaling_from

_FARTHEST = 64  # times a feature's usual size

type _LabelledSamples = dict[int, tuple[np.ndarray, np.ndarray]]
"""By hosted node, for those that received the last total: samples, and their class indices."""


class SecureBanks(Method):
    """One iteration is enough: a census, the moments, and the ridge sums. The root solves, and tells all."""

    max_iterations = 20
    has_stop_rule = True
    per_node = ("values", "withheld", "_units")

    def __init__(
        self,
        network: Neighbourhood,
        shares: Sequence[tuple[np.ndarray, np.ndarray]],
        classes: np.ndarray,
        plans: Sequence[Plan],
        settings: Settings,
        privacy: PrivacySettings,
        nodes: int,
    ) -> None:
        """`shares` are the hosted nodes' samples, and their places in `classes`."""
        super().__init__(network, 0)
        self._shares, self._classes, self._plans, self._settings = shares, classes, plans, settings
        self._messages = Messages(plans, classes)
        width, count = self._messages.width, len(classes)
        self._census = Layout((width,), (width,))
        self._moments = Layout((count,), (count, width), (width, 0), (width, 0))
        self.values = np.zeros((len(shares), 1, self._messages.model.size), np.float32)
        self.withheld = np.zeros(len(shares), np.int64)
        self._units = np.zeros((len(shares), 3 * (width - 1) + count))
        """The network's sums that tell the features' units, and its samples of each class."""
        longest = max(
            self._moments.size,
            2 * count * width,
            self._messages.ridge.size,
            self.values.shape[2],
            self._units.shape[1],
        )
        self.secure = SecureSum(network, nodes, privacy, 8 * longest)

    @property
    def model(self) -> np.ndarray:
        return self.values

    def step(self, iteration: int) -> None:
        network, secure = self.network, self.secure
        self.finished &= ~network.survey.has_news  # a node has come or gone
        if not network.longest(network.present & ~self.finished):
            return
        self.finished[:] = False
        secure.agree()
        kept = self._find_units(self._suppress_nonzeros(self._drop_rare_classes()))
        census = self._ask({node: self._own_census(kept[node][0]) for node in kept}, lambda total: total)
        kept = {node: (self._clip_rows(kept[node][0], census[node]), kept[node][1]) for node in census}
        banks = self._ask({node: self._own_moments(*kept[node]) for node in kept}, self._solve_banks)
        weights = self._ask(
            {node: self._own_ridge(node, *kept[node], banks[node]) for node in banks}, self._messages.solve
        )
        for node in weights:
            self.values[node, 0], self.finished[node] = np.r_[banks[node], weights[node]], True
            self.withheld[node] = len(self._shares[node][0]) - len(kept[node][0]) * (
                not secure.silenced[node]
            )

    def _ask(
        self,
        parts: dict[int, np.ndarray],
        answer: Callable[[np.ndarray], np.ndarray],
        dtype: type = np.float32,
    ) -> dict[int, np.ndarray]:
        """What the root makes of the total, for each hosted node that has heard it."""
        totals = self.secure.floats_to_root(parts)
        answers = {root: answer(total).astype(dtype).tobytes() for root, total in totals.items()}
        return {node: np.frombuffer(heard, dtype) for node, heard in self.secure.announce(answers).items()}

    def _drop_rare_classes(self) -> _LabelledSamples:
        """Return the distinct samples of the classes that `min_samples` of the network's samples have."""
        min_samples, distinct = self._settings.min_samples, {}
        for node in np.flatnonzero(self.network.present).tolist():
            samples, labels = self._shares[node]
            indices = select_distinct_samples(samples, labels, min_samples)
            distinct[node] = samples[indices].astype(float), labels[indices]
        counts = {node: np.bincount(distinct[node][1], minlength=len(self._classes)) for node in distinct}
        kept = {}
        for node, sizes in self._count_securely(counts).items():
            samples, labels = distinct[node]
            self._units[node, -len(sizes) :] = sizes * (sizes >= min_samples)
            kept[node] = samples[sizes[labels] >= min_samples], labels[sizes[labels] >= min_samples]
        return kept

    def _count_securely(self, counts: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Return the network's total of integer arrays."""
        parts = {node: own.ravel().astype(float) for node, own in counts.items()}
        return {
            node: total.reshape(counts[node].shape)
            for node, total in self._ask(parts, np.rint, np.float64).items()
        }

    def _suppress_nonzeros(self, kept: _LabelledSamples) -> _LabelledSamples:
        """Set the values to zero that few samples of their class have. Only counts are summed before this."""
        if self._settings.min_samples == 1:
            return kept
        totals = self._count_securely(
            {
                node: sum_by_class(samples != 0, labels, len(self._classes))
                for node, (samples, labels) in kept.items()
            }
        )
        for node, total in totals.items():
            samples, labels = kept[node]
            samples[find_rare_nonzeros(total, self._settings.min_samples)[labels]] = 0
        return {node: kept[node] for node in totals}

    def _flatten_near_constants(
        self, kept: _LabelledSamples, sizes: dict[int, np.ndarray]
    ) -> _LabelledSamples:
        """Remove the exceptions from features that are constant in a class. `sizes` are usual magnitudes."""
        if self._settings.min_samples == 1:
            return kept
        class_count = len(self._classes)
        scaled = {node: (kept[node][0] / sizes[node]).clip(-_FARTHEST, _FARTHEST) for node in kept}
        medians = {node: sum_class_medians(scaled[node], kept[node][1], class_count).ravel() for node in kept}
        pivots = {
            node: total.reshape(class_count, -1) / self._units[node, -class_count:, None].clip(1)
            for node, total in self._ask(medians, lambda total: total, np.float64).items()
        }
        sides = self._count_securely(
            {node: count_sides(scaled[node], kept[node][1], pivots[node]) for node in pivots}
        )
        for node, counts in sides.items():
            samples, labels = kept[node]
            is_constant = find_near_constants(
                counts, self._units[node, -class_count:], self._settings.min_samples
            )
            is_constant &= np.abs(pivots[node]) < _FARTHEST - 1  # or it is constant only through the clipping
            np.copyto(samples, (pivots[node] * sizes[node])[labels], where=is_constant[labels])
        return {node: kept[node] for node in sides}

    def _compute_ceilings(self, samples: np.ndarray) -> np.ndarray:
        ceilings = feature_ceilings(samples, min(self._settings.min_samples, len(samples) or 1))
        return np.minimum(ceilings, np.abs(samples).max(axis=0, initial=0))

    def _find_units(self, kept: _LabelledSamples) -> _LabelledSamples:
        """Return the prepared rows. Fixed point needs like magnitudes, so the usual ones are found first."""
        ceilings = {node: self._compute_ceilings(kept[node][0]) for node in kept}
        logs = {node: np.stack([np.frexp(own)[1], own > 0]) for node, own in ceilings.items()}
        sizes = {
            node: 2.0 ** np.rint(exponents / voters.clip(1)).clip(-400, 400)
            for node, (exponents, voters) in self._count_securely(logs).items()
        }
        kept = self._flatten_near_constants({node: kept[node] for node in sizes}, sizes)
        units, sums = {node: np.r_[size, size, size**2] for node, size in sizes.items()}, {}
        for node, (samples, _) in kept.items():
            ceiling = np.minimum(self._compute_ceilings(samples), _FARTHEST * sizes[node])
            sums[node] = feature_sums(samples, ceiling).ravel() / units[node]
        rows = {}
        for node, total in self._ask(sums, lambda total: total, np.float64).items():
            self._units[node, : len(total)] = total * units[node]
            rows[node] = prepare(kept[node][0], True, self._get_scaling_and_balance(node)[0]), kept[node][1]
        return rows

    def _get_scaling_and_balance(self, node: int) -> tuple[Scaling | None, ClassBalance]:
        sums, counts = np.split(self._units[node], [-len(self._classes)])
        counts = counts.clip(0) + 1e-30
        balance = compute_class_balance(self._settings.class_weight, self._classes, counts)
        return scaling_from(sums.reshape(3, -1), counts.sum()), balance

    def finish(self, model: Model, node: int) -> Model:
        """Without probabilities: totals with and without held-out samples would show those samples' sums."""
        scaling, balance = self._get_scaling_and_balance(node)
        return replace(
            calibrate_model(model, np.zeros(GRID_POINTS), balance), scaling=scaling, sharpness=None
        )

    def _own_census(self, rows: np.ndarray) -> np.ndarray:
        return self._census.join(np.count_nonzero(rows, axis=0), np.square(rows, dtype=float).sum(axis=0))

    def _clip_rows(self, rows: np.ndarray, census: np.ndarray) -> np.ndarray:
        """Return `rows` with no sample standing out in a feature."""
        min_samples, (users, squares) = self._settings.min_samples, self._census.split(census)
        if min_samples == 1:
            return rows
        others = (squares - np.square(rows)).clip(0) * (np.rint(users) >= crowd(min_samples))
        ceilings = np.sqrt(others / crowd(min_samples))
        return rows.clip(-ceilings, ceilings)

    def _own_moments(self, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
        sums = moments(rows, neighbour_graph(rows, labels, self._settings.n_neighbors, is_thinned=True))
        sizes, totals = (
            sum_by_class(part, labels, len(self._classes)) for part in (np.ones(len(rows)), rows)
        )
        values = self._moments.join(sizes, totals, sums.products, sums.local)
        return values.astype(self._messages.precision)

    def _solve_banks(self, total: np.ndarray) -> np.ndarray:
        sizes, totals, products, local = self._moments.split(total)
        if not (sizes := np.rint(sizes)).any():
            return np.empty(0)
        within = products - (totals.T / sizes.clip(1)) @ totals
        total_row = totals.sum(axis=0)
        # A part that is mere rounding must not be scaled up.
        floor = max(1e-3 * (np.trace(products) - total_row @ total_row / sizes.sum()), 1e-12)
        local = local / max(np.trace(local), floor) + within / max(np.trace(within), floor)
        banks = make_banks(
            Moments(sizes.sum(), total_row, products, local), self._plans, self._settings.alpha
        )
        return self._messages.of_banks(banks)

    def _own_ridge(self, node: int, rows: np.ndarray, labels: np.ndarray, values: np.ndarray) -> np.ndarray:
        sums = bank_sums(
            self._messages.as_banks(values), rows, labels, self._get_scaling_and_balance(node)[1].weights
        )
        return self._messages.of_ridge_sums(sums).astype(np.float32)

    def close(self, iteration: int, is_final: bool) -> None:
        """All nodes have the root's model already."""

    def as_model(self, values: np.ndarray) -> Model:
        return self._messages.as_model(values)
