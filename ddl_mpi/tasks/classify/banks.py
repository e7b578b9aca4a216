"""The default form: banks of atoms in the directions along which neighbours in the graph differ least.

For X = Omega Y, the locality term tr(X L X') is tr(Omega Y L Y' Omega'). So Omega needs only two sums over
the samples, their scatter S and Y L Y', and the paper's two steps become one:

    Omega <- Omega S (alpha Y L Y' + beta I)^-1, with its rows made orthogonal.

A coarse bank has few directions and a large beta. A fine bank has many directions and a small beta.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dtrsm, get_blas_funcs

from ddl_mpi.privacy.blending import NO_BLENDING, Blender
from ddl_mpi.readers.samples import spans
from ddl_mpi.tasks.classify.model import SoftBank, unit
from ddl_mpi.tasks.classify.ridge import RidgeSums, raised_cholesky, solve_ridge
from ddl_mpi.tasks.classify.settings import Settings

_STEPS = 3
_BLOTS = 0.5  # their weight beside the differences between neighbours
_EMPHASIS = 0.25
_TINY = 1e-12


class Plan(NamedTuple):
    """All of a bank that does not depend on the samples."""

    start: np.ndarray
    mixing: np.ndarray
    beta: float
    level: float
    ridge: float


class Moments(NamedTuple):
    """Sums over samples."""

    samples: float
    total: np.ndarray
    products: np.ndarray
    """Y Y'."""
    local: np.ndarray
    """Y L Y'."""


def plan_banks(
    settings: Settings, features: int, classes: int, seed: int, is_blended: bool = False
) -> list[Plan]:
    """The coarse bank and the fine one. Blended moments are rougher, and get a larger penalty."""
    random = np.random.default_rng(seed)
    coarse, fine = 500, min(max(500, 50 * classes), 2000)
    if settings.n_components:
        coarse = max(1, settings.n_components * coarse // (coarse + fine))
        fine = max(1, settings.n_components - coarse)
    beta, ridge = settings.beta or (2e-4 if is_blended else 6e-5), settings.ridge or 0.03

    def drawn(atoms: int, directions: int) -> tuple[np.ndarray, np.ndarray]:
        directions = min(directions, features, 512)
        start = random.standard_normal((features, directions), np.float32)
        return start, unit(random.standard_normal((atoms, directions), np.float32))

    return [
        Plan(*drawn(coarse, 20 + classes // 2), 250 * beta, 0.0, ridge / 2),
        Plan(*drawn(fine, 40 + 3 * classes), beta, -1.0, ridge),
    ]


def moments(rows: np.ndarray, graph: Any, blender: Blender = NO_BLENDING) -> Moments:
    return Moments(len(rows), *sum_products(rows, blender), sum_local_products(rows, graph, blender))


def sum_products(rows: np.ndarray, blender: Blender) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `rows`, and Y Y'."""
    total = rows.sum(axis=0, dtype=np.float64)
    mean = total / max(1, len(rows))
    products = np.zeros((rows.shape[1], rows.shape[1]))
    for span in spans(*rows.shape):  # centred first, or float32 would lose a small spread
        block = blender.blend_rows(rows[span] - mean.astype(np.float32))
        products += block.T @ block
    return total, products + np.outer(total, mean)


def sum_local_products(rows: np.ndarray, graph: Any, blender: Blender) -> np.ndarray:
    """Return Y L Y' for the normalised Laplacian L of `graph`."""
    local = np.zeros((rows.shape[1], rows.shape[1]))
    edges = graph.tocoo()
    once = edges.row < edges.col
    sources, targets, degrees = edges.row[once], edges.col[once], np.sqrt(graph.sum(axis=1))
    # Normalised, every sample counts about the same, however many of its class are at its node.
    roots = np.sqrt(edges.data[once] / (degrees[sources] * degrees[targets]).clip(1e-30))
    edges_per_sample = len(sources) / max(1, int(np.count_nonzero(degrees)))
    for span in spans(len(sources), rows.shape[1]):
        differences = rows[sources[span]] - rows[targets[span]]
        differences *= roots[span, None]
        differences = blender.blend_rows(differences, rows_per_sample=edges_per_sample)
        local += differences.T @ differences
    return local


def make_banks(
    sums: Moments, plans: Sequence[Plan], alpha: float, precision: type = np.float64
) -> list[SoftBank]:
    """A smooth function of the sums, with no eigenvector's sign in it: near sums give near banks.

    Single `precision` is twice as fast and as good, but too rough for nodes that must find equal banks.
    """
    centre = sums.total / sums.samples
    scatter = sums.products - np.outer(centre, sums.total)
    scatter /= max(np.trace(scatter), _TINY)
    local = (sums.local * (alpha / max(np.trace(sums.local), _TINY))).astype(precision, copy=False)
    local += _BLOTS * alpha * _blots(local, sums.products.astype(precision, copy=False))
    scatter = scatter.astype(precision, copy=False)
    return [_bank(centre, _directions(scatter, local, plan), plan) for plan in plans]


def _blots(local: np.ndarray, products: np.ndarray) -> np.ndarray:
    """The scatter, at unit trace, of blotting out features that vary together, as an occlusion does."""
    spreads = np.sqrt(local.diagonal().clip(0)) + 1e-6
    blots = np.square(local / spreads / spreads[:, None]) * products
    blots[-1] = blots[:, -1] = 0  # the length is no feature of the sample
    return blots / max(np.trace(blots), _TINY)


def _directions(scatter: np.ndarray, local: np.ndarray, plan: Plan) -> np.ndarray:
    metric = raised_cholesky(local, plan.beta + 1e-6 * np.trace(local))
    (solve,), directions = get_blas_funcs(["trsm"], [metric]), plan.start
    for _ in range(_STEPS):
        # The small shift keeps the directions independent where the samples span fewer.
        pulled = directions.T @ scatter + 1e-5 * directions.T
        # Between the two triangular solves the metric is the plain one, so the overlaps stay definite.
        white = solve(1, metric, pulled.T, lower=True, overwrite_b=True).astype(np.float64, copy=False)
        overlaps = white.T @ white
        root = raised_cholesky(overlaps, 1e-13 * np.trace(overlaps))
        white = dtrsm(1, root, white, side=1, lower=True, trans_a=True, overwrite_b=True)
        directions = solve(1, metric, white, lower=True, trans_a=True, overwrite_b=True)
    spreads, axes = np.linalg.eigh((directions.T @ scatter @ directions).astype(np.float64))
    gains = (spreads.clip(0) / max(spreads[-1], _TINY) + 1e-6) ** _EMPHASIS
    return (axes * gains) @ axes.T @ directions.T


def _bank(centre: np.ndarray, basis: np.ndarray, plan: Plan) -> SoftBank:
    basis = (basis / np.sqrt(np.square(basis).sum() / len(basis))).astype(np.float32)
    return bank_from(centre.astype(np.float32), basis, plan)


def bank_from(centre: np.ndarray, basis: np.ndarray, plan: Plan) -> SoftBank:
    """The bank whose atoms have unit length."""
    squares = np.einsum("ij,ij->i", plan.mixing @ (basis @ basis.T), plan.mixing)
    return SoftBank(centre, basis, plan.mixing / np.sqrt(squares.clip(_TINY))[:, None], plan.level)


def solve_weights(
    sums: Sequence[RidgeSums], plans: Sequence[Plan], precision: type = np.float64
) -> np.ndarray:
    """One ridge classifier per bank, blended.

    Solved jointly, the fine bank would always win, as it can fit any training set. So the coarse bank
    counts for more the less of the labels it leaves unexplained.
    """
    coarse, fine = (solve_ridge(part, plan.ridge, precision) for part, plan in zip(sums, plans, strict=True))
    explained = np.vdot(coarse, sums[0].cross) / max(sums[0].energy, _TINY)
    unexplained = max(0.0, 1 - explained) / (1 - 1 / coarse.shape[1])
    odds = float(0.1 / (unexplained + 0.03)) ** 2
    return np.vstack([odds * coarse, fine]) / (1 + odds)
