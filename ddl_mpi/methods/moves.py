"""Moves that take a dictionary out of a local minimum. One node makes them, from its own averages.

No move uses a sample as an atom: new atoms are made of the network's atoms and candidates alone. The
node's own samples only choose among those.
"""

import math

import numpy as np

from ddl_mpi.methods.base import Fit
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.shards import spread_order

Moves = dict[int, np.ndarray]
"""For each replaced atom, its new direction."""

SPLIT_USES = 50
"""How often the samples that look for splits should use an average atom."""

_TRIFLE = 0.02  # of the median energy: a smaller gain only gives greedy coding one more way to go wrong
_ALIKE = 0.7
_SPLIT_ANGLE = 0.45
_MIN_JOINT_USES = 8


def candidate_count(n_atoms: int) -> int:
    return max(6, n_atoms // 8)


def whose_turn(network: Neighbourhood, period: int) -> list[int]:
    """The hosted nodes that take this period's turn to be theirs: one in a network that is surveyed."""
    sizes = network.survey.size
    turns = np.zeros_like(sizes)
    for size in set(sizes.tolist()):  # np.unique would import numpy.ma on every rank
        turns[sizes == size] = spread_order(size, period, 1)[0]
    return np.flatnonzero((turns == network.nodes) & network.present).tolist()


def renewal_moves(rows: np.ndarray, energies: np.ndarray, residual_energy: float, fit: Fit) -> Moves:
    """`rows` are the atoms and then the candidates, and `energies` their sums of x^2."""
    atoms, own = rows[: fit.n_atoms], energies[: fit.n_atoms]
    swaps = _swaps(atoms, own, rows[fit.n_atoms :], energies[fit.n_atoms :], residual_energy)
    return _with_splits(swaps, atoms, own, fit)


def _swaps(
    atoms: np.ndarray,
    energies: np.ndarray,
    candidates: np.ndarray,
    captured: np.ndarray,
    residual_energy: float,
) -> Moves:
    """Candidates, learned on the residuals, replace the atoms that are worth less than they would be."""
    coherence = np.abs(atoms @ atoms.T - np.eye(len(atoms), dtype=atoms.dtype))
    # An atom is worth the part of its energy that its nearest neighbour could not take over.
    worth = np.maximum(energies, 0) * (1 - coherence.max(axis=1) ** 2)
    # The best of several directions captures this much even of white noise.
    by_chance = residual_energy * (2 * math.log(len(candidates)) - 0.5) / candidates.size
    gains = np.maximum(captured - by_chance, captured / 10) - _TRIFLE * np.median(energies)
    moves: Moves = {}
    for best in np.argsort(-gains, kind="stable"):
        cheapest = int(worth.argmin())
        if gains[best] <= worth[cheapest]:
            break
        if all(abs(candidates[best] @ taken) < _ALIKE for taken in moves.values()):
            moves[cheapest] = candidates[best]
            worth[[cheapest, coherence[cheapest].argmax()]] = np.inf  # its twin is needed now
    return moves


def _with_splits(moves: Moves, atoms: np.ndarray, energies: np.ndarray, fit: Fit) -> Moves:
    """Add the moves that part a heavy atom which stands for two true ones.

    Their difference shows as a weak atom that is used only with the heavy one, or as a new atom that fits
    only its users' residuals. Such a pair becomes the heavy atom turned towards either side.
    """
    indices, used = fit.codes.indices, fit.codes.values != 0
    uses = np.bincount(indices[used], minlength=len(atoms))
    by_chance = 1.5 * uses / max(1, len(used))
    pairs = []
    for weak, direction in moves.items():
        fitted = np.square(fit.residuals @ direction, dtype=np.float64)
        shares = np.bincount(indices.ravel(), (fitted[:, None] * used).ravel(), len(atoms))
        heavy = int(shares.argmax())
        if uses[heavy] >= _MIN_JOINT_USES and shares[heavy] > (0.5 + by_chance[heavy]) * fitted.sum():
            pairs.append((weak, heavy, direction))

    both = (indices[:, :, None] * np.int64(len(atoms)) + indices[:, None, :])[
        used[:, :, None] & used[:, None, :]
    ]
    keys, joint = np.unique(both, return_counts=True)
    lighter, heavier = np.divmod(keys, len(atoms))
    is_pair = (joint >= _MIN_JOINT_USES) & (energies[lighter] < energies[heavier] / 2)
    is_pair &= joint > (0.4 + by_chance[heavier]) * uses[lighter]
    found = zip(lighter[is_pair].tolist(), heavier[is_pair].tolist(), strict=True)
    pairs += [(weak, heavy, atoms[weak]) for weak, heavy in found if weak not in moves]

    splits: Moves = {}
    for weak, heavy, direction in pairs:
        if weak not in splits and heavy not in splits and heavy not in moves:
            side = _SPLIT_ANGLE * unit_rows(direction - direction @ atoms[heavy] * atoms[heavy])
            splits[weak] = unit_rows(atoms[heavy] - side)
            splits[heavy] = unit_rows(atoms[heavy] + side)
    return moves | splits
