"""Fitting on one machine, and the checks that it shares with fitting across nodes."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.tasks.classify.banks import make_banks, moments, plan_banks, solve_weights
from ddl_mpi.tasks.classify.calibration import (
    GRID_POINTS,
    banks_memorise,
    calibrate_model,
    compute_grid_losses,
    refine_intercepts,
)
from ddl_mpi.tasks.classify.class_weights import compute_class_balance
from ddl_mpi.tasks.classify.folds import Folds
from ddl_mpi.tasks.classify.graph import neighbour_graph
from ddl_mpi.tasks.classify.model import Bank, Model, prepare
from ddl_mpi.tasks.classify.ridge import RidgeSums, added, bank_sums
from ddl_mpi.tasks.classify.settings import MAX_CLASSES, MAX_FEATURES, Settings
from ddl_mpi.tasks.classify.units import feature_sums, scaling_from

_FOLD_COUNT, _MIN_HELD_COUNT, _MAX_FOLD_SIZE = 4, 200, 2000
_MIN_UNIQUE_LABELS = 10  # fewer samples can all have different classes by chance


def list_classes(labels: np.ndarray) -> np.ndarray:
    """Return a node's distinct labels, unless they are measurements or ids, which must not leave it."""
    classes = np.unique(labels)
    # A table's labels are text, where a few fractions such as 0.5 are valid class names.
    if classes.dtype.kind == "U" and 2 * len(classes) > len(labels) > _MIN_UNIQUE_LABELS:
        for label in classes.tolist():
            if re.fullmatch(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?", label, re.IGNORECASE):
                raise InputError(f"labels such as {label!r} are measurements, not classes")
    _check_classes(classes)
    return classes


def _check_classes(classes: np.ndarray) -> None:
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"the labels hold {len(classes):,} classes, and the limit is {MAX_CLASSES:,}; are they ids?"
        )
    if classes.dtype.kind == "f" and (classes % 1).any():
        raise InputError(f"labels such as {classes[classes % 1 != 0][0]} are measurements, not classes")


def check_problem(classes: np.ndarray, features: int) -> None:
    if len(classes) < 2:
        raise InputError(f"the labels hold only one class, {classes[0]}; a classifier needs two or more")
    _check_classes(classes)
    if features > MAX_FEATURES:
        raise InputError(f"samples have {features:,} features; the classifier's limit is {MAX_FEATURES:,}")


def fit_model(samples: np.ndarray, labels: np.ndarray, settings: Settings, seed: int) -> Model:
    """`samples` are finite, one per row, and each has a label. `class_weight` has resolved keys."""
    classes, indices = np.unique(labels, return_inverse=True)
    check_problem(classes, samples.shape[1])
    scaling = scaling_from(feature_sums(samples), len(samples))
    rows = prepare(samples, settings.form == "banks", scaling)
    balance = compute_class_balance(settings.class_weight, classes, np.bincount(indices))
    learn, solve = _steps(settings, rows.shape[1], len(classes), seed)
    banks = learn(rows, indices)
    sums = bank_sums(banks, rows, indices, balance.weights)
    folds = Folds.from_samples(samples, rows, indices)
    masks, fold_scores = list(_select_folds(folds)), []
    for held in masks:
        # The paper's atoms are regressed on the labels, so they favour their samples however many there are.
        if settings.form == "paper" or banks_memorise(folds.record_count, rows.shape[1]):
            trial = learn(rows[~held], indices[~held])
            rest = bank_sums(trial, rows[~held], indices[~held], balance.weights)
        else:
            trial, rest = banks, added(sums, bank_sums(banks, rows[held], indices[held], balance.weights), -1)
        fold_scores.append(Model(classes, trial, solve(rest), scaling=scaling).scores(samples[held]))
    model = Model(classes, banks, solve(sums), scaling=scaling)
    if not masks:
        return calibrate_model(model, np.zeros(GRID_POINTS), balance)
    held = np.concatenate([np.flatnonzero(mask) for mask in masks])
    scores, sample_weights = np.vstack(fold_scores), folds.compute_sample_weights(held)
    model = calibrate_model(
        model, compute_grid_losses(scores, indices[held], sample_weights, balance), balance
    )
    return refine_intercepts(model, scores, indices[held], sample_weights * balance.weights[indices[held]])


def _steps(
    settings: Settings, width: int, classes: int, seed: int
) -> tuple[Callable[[np.ndarray, np.ndarray], Sequence[Bank]], Callable[[Sequence[RidgeSums]], np.ndarray]]:
    """How a form learns its banks, and how it solves for their weights."""
    if settings.form == "paper":
        from ddl_mpi.tasks.classify.paper import paper_bank, paper_weights  # only this form needs numba

        return (
            lambda rows, labels: [paper_bank(rows, labels, classes, settings)],
            lambda sums: paper_weights(sums[0], settings),
        )
    plans = plan_banks(settings, width, classes, seed)

    def learn(rows: np.ndarray, labels: np.ndarray) -> Sequence[Bank]:
        graph = neighbour_graph(rows, labels, settings.n_neighbors, is_thinned=True)
        return _quickly(partial(make_banks, moments(rows, graph), plans, settings.alpha))

    return learn, lambda sums: _quickly(partial(solve_weights, sums, plans))


def _quickly[T](solve: Callable[[type], T]) -> T:
    """In single precision, unless a penalty is too small for that."""
    try:
        return solve(np.float32)
    except np.linalg.LinAlgError:
        return solve(np.float64)


def _select_folds(folds: Folds) -> Iterator[np.ndarray]:
    """Yield masks of samples to hold out, until every class has enough. No mask holds a whole class."""
    counts = np.bincount(folds.labels)
    fold_count = max(_FOLD_COUNT, folds.record_count // _MAX_FOLD_SIZE)
    min_record_count = np.bincount(folds.labels, 1 / folds.copy_counts).min()
    for index in range(_FOLD_COUNT):
        # Enough records in all, and of the rarest class half of an equal part of them.
        if (
            index / fold_count * min(folds.record_count, 2 * len(counts) * min_record_count)
            >= _MIN_HELD_COUNT
        ):
            return
        mask = folds.select_fold(index, fold_count)
        mask &= (np.bincount(folds.labels[mask], minlength=len(counts)) < counts)[folds.labels]
        if mask.any():
            yield mask
