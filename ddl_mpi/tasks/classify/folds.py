"""Cross-validation folds for the calibration: stratified by class, with a record's duplicates in one fold."""

from typing import NamedTuple

import numpy as np

from ddl_mpi.tasks.classify.duplicates import group_duplicates


class Folds(NamedTuple):
    """By sample: its class, its rank among the records sorted by class, and its record's number of rows."""

    labels: np.ndarray
    ranks: np.ndarray
    copy_counts: np.ndarray

    @classmethod
    def from_samples(cls, samples: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> Folds:
        """`rows` are the prepared `samples`."""
        first_rows, records, copy_counts = np.unique(
            group_duplicates(samples, rows, labels), return_inverse=True, return_counts=True
        )
        ranks = np.argsort(np.argsort(labels[first_rows], kind="stable"))
        return cls(labels, ranks[records], copy_counts[records])

    @property
    def record_count(self) -> int:
        return int(self.ranks.max(initial=-1)) + 1

    def select_fold(self, index: int, fold_count: int) -> np.ndarray:
        """Return the mask of a fold's samples."""
        return self.ranks % fold_count == index

    def compute_sample_weights(self, held_indices: np.ndarray) -> np.ndarray:
        """Return weights that restore the class frequencies, and whose sum is the number of held records."""
        held_labels = self.labels[held_indices]
        weights = np.bincount(self.labels)[held_labels] / np.bincount(held_labels)[held_labels]
        return weights * np.sum(1 / self.copy_counts[held_indices]) / weights.sum()
