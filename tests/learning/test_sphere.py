import numpy as np
import pytest
from scipy.optimize import minimize

from ddl_mpi.sparse.sphere import decompose, solve_on_sphere
from tests.learning.helpers import unit


def solve(matrix, b, previous):
    _, gaps, bases = decompose(matrix[None])
    atom = previous.copy()
    solve_on_sphere(gaps[0], bases[0], b, atom, np.empty((2, len(b))))
    return atom


def cost(matrix, b, d):
    return -d @ matrix @ d + 2 * b @ d


def searched_minimum(matrix, b, rng):
    starts = rng.normal(size=(6, len(b)))
    return min(minimize(lambda v: cost(matrix, b, unit(v)), start, tol=1e-12).fun for start in starts)


@pytest.mark.parametrize("along_top", [1.0, 1e-9, 0.0], ids=["easy", "nearly hard", "hard"])
@pytest.mark.parametrize("length", [0.01, 1.0, 100.0])
@pytest.mark.parametrize("seed", range(3))
def test_matches_a_general_optimiser(seed, length, along_top):
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.normal(size=(5, 5)))[0] if seed else np.eye(5)  # the identity makes zeros exact
    matrix = basis @ np.diag([0, 0.5, 1, 2, 4]) @ basis.T
    b = basis @ (length * rng.normal(size=5) * [1, 1, 1, 1, along_top])
    atom = solve(matrix, b, unit(rng.normal(size=5)))
    assert np.linalg.norm(atom) == pytest.approx(1)
    assert cost(matrix, b, atom) == pytest.approx(searched_minimum(matrix, b, rng), rel=1e-7)


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_scale_does_not_matter(scale):
    rng = np.random.default_rng(0)
    root, b, start = rng.normal(size=(6, 6)), rng.normal(size=6), np.eye(6)[0]
    assert np.allclose(solve(scale * root @ root.T, scale * b, start), solve(root @ root.T, b, start))


def test_degenerate_problems():
    previous = unit(np.array([1.0, -2, 2]))
    assert np.allclose(solve(np.zeros((3, 3)), np.zeros(3), previous), previous)
    assert np.allclose(solve(np.zeros((3, 3)), np.array([0, 3.0, 4]), previous), [0, -0.6, -0.8])
    assert np.allclose(solve(np.diag([1.0, 3, 2]), np.zeros(3), previous), [0, -1, 0])
    assert np.allclose(abs(solve(np.diag([1.0, 3, 2]), np.zeros(3), np.eye(3)[0])), [0, 1, 0])
