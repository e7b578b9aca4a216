"""Each step against a dense, direct calculation."""

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge

from ddl_mpi.tasks.classify import banks, graph
from ddl_mpi.tasks.classify.model import keep_largest
from ddl_mpi.tasks.classify.paper import stacked_ksvd
from ddl_mpi.tasks.classify.ridge import ridge_sums, solve_ridge
from ddl_mpi.tasks.classify.settings import Settings

RANDOM = np.random.default_rng(0)
ROWS = (RANDOM.normal(size=(200, 40)) * 0.9 ** np.arange(40)).astype(np.float32)
LABELS = np.append(RANDOM.integers(3, size=197), [3, 4, 4])


def test_the_graph():
    squares = cdist(ROWS, ROWS, "sqeuclidean")
    squares[(LABELS[:, None] != LABELS) | np.eye(200, dtype=bool)] = np.inf
    near = (squares <= np.sort(squares)[:, 2:3]) & np.isfinite(squares)
    expected = np.where(near | near.T, np.exp(-squares / (10 * squares[near].mean())), 0)
    np.testing.assert_allclose(graph.neighbour_graph(ROWS, LABELS, 3).toarray(), expected, atol=1e-5)


def test_a_large_class_keeps_most_true_neighbours(monkeypatch):
    points = RANDOM.normal(size=(600, 3))
    exact = graph.neighbour_graph(points, np.zeros(600, int), 3) > 0
    monkeypatch.setattr(graph, "_EXACT_UP_TO", 100)
    rough = graph.neighbour_graph(points, np.zeros(600, int), 3) > 0
    assert 0.7 < exact.multiply(rough).sum() / exact.sum() < 1


def test_banks_span_the_top_generalised_eigenvectors(monkeypatch):
    monkeypatch.setattr(banks, "_BLOTS", 0)
    weights = graph.neighbour_graph(ROWS, LABELS, 3)
    degrees = weights.sum(axis=1).clip(1e-9)
    normalised = weights.toarray() / np.sqrt(np.outer(degrees, degrees))
    local = ROWS.T @ (np.diag(normalised.sum(axis=1)) - normalised) @ ROWS
    sums = banks.moments(ROWS, weights)
    np.testing.assert_allclose(sums.local, local, atol=1e-2)
    monkeypatch.setattr(banks, "_STEPS", 80)
    plans = banks.plan_banks(Settings(), 40, 5, 0)
    basis = banks.make_banks(sums, plans, 1.0)[0].basis
    vectors = scipy.linalg.eigh(np.cov(ROWS.T), local / local.trace() + plans[0].beta * np.eye(40))[1]
    assert scipy.linalg.subspace_angles(basis.T, vectors[:, -len(basis) :]).max() < 0.02


def test_the_ridge_classifier():
    targets = np.eye(5, dtype=np.float32)[LABELS]
    blocks = [(ROWS[:70], targets[:70]), (ROWS[70:], targets[70:])]
    expected = Ridge(2.0, fit_intercept=False).fit(ROWS, targets).coef_.T
    np.testing.assert_allclose(solve_ridge(ridge_sums(blocks, 40, 5), 2.0), expected, atol=1e-3)


def test_with_r_fixed_the_stacked_problem_is_a_hard_threshold():
    analysed, nearby = RANDOM.normal(size=(2, 50, 12)).astype(np.float32)
    codes, _ = stacked_ksvd(analysed, nearby, np.eye(12, dtype=np.float32), 3.0, 4, update_r=False)
    blend = (analysed + 3 * nearby) / 4
    expected = np.where(np.abs(blend) >= np.sort(np.abs(blend))[:, -4:-3], blend, 0)
    np.testing.assert_allclose(codes, expected, atol=1e-5)
    np.testing.assert_allclose(keep_largest(blend, 4), expected)


def test_updating_r_finds_how_the_neighbours_codes_differ():
    analysed = keep_largest(RANDOM.normal(size=(300, 6)).astype(np.float32), 1)
    true_r = (np.eye(6) + 0.3 * np.roll(np.eye(6), 1, axis=1)).astype(np.float32)
    codes, r = stacked_ksvd(analysed, analysed @ true_r, np.eye(6, dtype=np.float32), 1.0, 1, update_r=True)
    np.testing.assert_allclose(codes @ r, analysed @ true_r, atol=1e-4)


def test_a_thinned_graph_keeps_whole_parts_of_every_class(monkeypatch):
    monkeypatch.setattr(graph, "_ENOUGH", 2000)
    rows, labels = np.random.default_rng(0).normal(size=(8010, 3)), np.arange(8010) < 10
    whole, thin = (graph.neighbour_graph(rows, labels, 3, is_thinned) > 0 for is_thinned in (False, True))
    covered = np.flatnonzero(thin.sum(axis=1))
    assert len(covered) == 2010 and labels[covered].sum() == 10
    assert (thin[covered] != whole[covered]).nnz == 0
