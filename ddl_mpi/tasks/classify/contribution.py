"""A node's labelled samples, and the sums of them that pass the guard."""

from collections.abc import Sequence

import numpy as np

from ddl_mpi.privacy.blending import Blender
from ddl_mpi.privacy.guard import crowd, different_samples, feature_ceilings
from ddl_mpi.privacy.rare_values import suppress_rare_values
from ddl_mpi.tasks.classify.banks import Moments, sum_local_products, sum_products
from ddl_mpi.tasks.classify.calibration import GRID_POINTS, compute_grid_losses
from ddl_mpi.tasks.classify.class_weights import ClassBalance
from ddl_mpi.tasks.classify.folds import Folds
from ddl_mpi.tasks.classify.graph import neighbour_graph
from ddl_mpi.tasks.classify.model import Bank, Model, prepare
from ddl_mpi.tasks.classify.overlap import has_shared_records
from ddl_mpi.tasks.classify.ridge import RidgeSums, bank_sums
from ddl_mpi.tasks.classify.units import Scaling, feature_sums, scaling_from

_FOLD_COUNT, _MAX_FOLD_SIZE = 4, 1000
_MAX_OVERLAP_SAMPLES = 8000  # whose codes are held at once
# Relative to the norm of its mean. A tighter class is one record, and a wider one is several.
_MIN_CLASS_SPREAD, _MAX_CLASS_SPREAD = 0.005, 0.3


def select_distinct_samples(samples: np.ndarray, labels: np.ndarray, min_samples: int) -> np.ndarray:
    """Return the indices of the samples that count, when duplicates count once."""
    # In unlike units, samples would be near-copies for agreeing in their largest feature.
    scaling = scaling_from(feature_sums(samples), max(1, len(samples)))
    compared = prepare(samples, True, scaling) if scaling else samples
    # With very few features, most of what tells samples apart is their length.
    is_kept = different_samples(compared, min_samples, samples.shape[1] > 3)
    # A compact class looks like one repeated record. Its samples differ in their deviations from its mean.
    class_sizes, kept_sizes = np.bincount(labels), np.bincount(labels, is_kept)
    for label in np.flatnonzero((kept_sizes < crowd(min_samples)) & (class_sizes >= crowd(min_samples))):
        rows = compared[labels == label].astype(np.float64)
        mean = rows.mean(axis=0)
        spread = np.linalg.norm(rows.std(axis=0))
        if _MIN_CLASS_SPREAD * np.linalg.norm(mean) < spread < _MAX_CLASS_SPREAD * np.linalg.norm(mean):
            is_kept[labels == label] = different_samples(rows - mean, min_samples, False)
    return np.flatnonzero(is_kept)


class Contribution:
    """`labels` are indices among `class_count` classes."""

    def __init__(self, samples: np.ndarray, labels: np.ndarray, class_count: int, min_samples: int) -> None:
        self._min_samples, self._min_count = min_samples, crowd(min_samples) if min_samples > 1 else 1
        kept = select_distinct_samples(samples, labels, min_samples)
        kept = kept[np.argsort(labels[kept], kind="stable")][: len(kept) * (len(kept) >= self._min_count)]
        self.labels, self.withheld = labels[kept], len(samples) - len(kept)
        self.samples = suppress_rare_values(samples[kept], min_samples, self.labels)
        # Suppression by class would give the held-out samples' labels away to the scores.
        self._validation_samples = suppress_rare_values(samples[kept], min_samples)
        self._blender = Blender.from_samples(self.samples, min_samples)
        self.class_counts = np.bincount(self.labels, minlength=class_count)
        self.blended = int(self.class_counts[self.class_counts < min_samples].sum())
        scaling = scaling_from(feature_sums(self._validation_samples), max(1, len(kept)))
        rows = prepare(self._validation_samples, True, scaling)
        self._folds = Folds.from_samples(self._validation_samples, rows, self.labels)
        self._fold_count = max(_FOLD_COUNT, len(kept) // _MAX_FOLD_SIZE)
        # Half a fold, since the final atoms may have to do without it.
        self._is_held = self._folds.select_fold(self._fold_count, 2 * self._fold_count)
        self._is_held &= self._is_held.sum() >= min_samples

    def census(self) -> np.ndarray:
        """The sums that tell the features' units, the samples of each class, and their total."""
        sums = feature_sums(self.samples, feature_ceilings(self.samples, self._min_samples))
        return np.r_[sums.ravel(), self.class_counts, len(self.labels)]

    def _prepare_subset(self, indices: np.ndarray, scaling: Scaling | None) -> np.ndarray:
        """A feature that enough of the node's samples have can be rare among those of one sum."""
        samples = self.samples[indices]
        if len(samples) < len(self.samples):
            samples = suppress_rare_values(samples, self._min_samples, self.labels[indices])
        return prepare(samples, True, scaling)

    def moments(self, scaling: Scaling | None, neighbours: int, with_held: bool) -> Moments:
        indices = np.flatnonzero(with_held | ~self._is_held)
        rows = self._prepare_subset(indices, scaling)
        total, products = sum_products(rows, self._blender)
        graph = neighbour_graph(rows, self.labels[indices], neighbours, is_thinned=True)
        is_linked = graph.sum(axis=1) > 0
        if is_linked.sum() < self._min_count:
            return Moments(len(rows), total, products, np.zeros_like(products))
        if not is_linked.all():
            rows[is_linked] = self._prepare_subset(indices[is_linked], scaling)
        return Moments(len(rows), total, products, sum_local_products(rows, graph, self._blender))

    def ridge_sums(
        self,
        scaling: Scaling | None,
        banks: Sequence[Bank],
        balance: ClassBalance,
        is_excluded: np.ndarray | bool = False,
    ) -> list[RidgeSums]:
        """Return the sums over the classes that have samples in `balance`, except where `is_excluded`."""
        indices = np.flatnonzero(balance.counts[self.labels] > 0.5)
        indices = indices[: len(indices) * (len(indices) >= self._min_count)]
        rows = self._prepare_subset(indices, scaling)
        is_used = ~np.broadcast_to(is_excluded, self.labels.shape)[indices]
        return bank_sums(banks, rows[is_used], self.labels[indices[is_used]], balance.weights, self._blender)

    def is_replicated(
        self, scaling: Scaling | None, bank: Bank, others: RidgeSums, balance: ClassBalance
    ) -> bool:
        """Whether the other nodes, whose sums for `bank` are `others`, hold copies of this node's records."""
        indices = np.unique(self._folds.ranks, return_index=True)[1]  # one row per record
        indices = indices[:: max(1, len(indices) // _MAX_OVERLAP_SAMPLES)]
        codes = bank.codes(prepare(self.samples[indices], True, scaling))
        other_sums = (others.cross / balance.weights).T
        return has_shared_records(codes, self.labels[indices], other_sums, balance.counts - self.class_counts)

    def list_validation_masks(self, with_held: bool) -> list[np.ndarray]:
        """Return the folds to score: the one that the moments lack if there is one, and otherwise several."""
        if not with_held and self._is_held.any():
            return [self._is_held]
        masks = (self._folds.select_fold(index, self._fold_count) for index in range(_FOLD_COUNT))
        return [mask for mask in masks if mask.any()]

    def compute_losses(self, trials: Sequence[tuple[np.ndarray, Model]], balance: ClassBalance) -> np.ndarray:
        """Return the calibration grid's losses, from each fold's mask and a model fitted without it."""
        if not trials:
            return np.zeros(GRID_POINTS)
        indices = np.concatenate([np.flatnonzero(mask) for mask, _ in trials])
        scores = np.vstack([model.scores(self._validation_samples[mask]) for mask, model in trials])
        sample_weights = self._folds.compute_sample_weights(indices)
        return compute_grid_losses(scores, self.labels[indices], sample_weights, balance)
