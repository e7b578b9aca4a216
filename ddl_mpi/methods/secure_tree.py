"""`block-tree` with secure sums. As only totals show, a small node's sums can hide among the others'.

A first sum counts the nodes that use each atom, and how hard they pull on it. Where enough do, a node may
send its unguarded sums, cut down so that the others' cover them. Elsewhere its own guard applies.
The first sum also counts distinct samples: the total, and not each node, needs as many as there are features.
"""

from typing import Any

import numpy as np

from ddl_mpi.methods.base import Fit, Problem
from ddl_mpi.methods.block_node import STATISTICS, Sums, View
from ddl_mpi.methods.block_tree import BlockTree
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.privacy.guard import crowd
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.privacy.settings import PrivacySettings

_HOLDERS = 5  # so many nodes may hold copies of one record
_FEWEST_COVERING = 3 * _HOLDERS
_LOG_STEPS = 8  # per factor of 2
_UNIT, _TALLY_BYTES = 2.0**-10, 6  # a sample's terms are near 1
_SPARE_BITS = 3  # beyond the logarithm of the nodes; rounding then adds little to the sampling noise


def _measures(sums: Sums) -> np.ndarray:
    return np.array([np.abs(sums.gradients).max(axis=1), sums.energies], float)


def covered_sums(guarded: Sums, bare: Sums, users: np.ndarray, typical: np.ndarray) -> Sums:
    """Row by row, the larger of a node's guarded sums and of the share of its bare ones that is covered.

    `typical` is the geometric mean of the users' measures, which a few loud ones hardly move.
    """
    own = _measures(bare)
    # Copies add up in line, and the other users' terms only by their squares.
    ceilings = typical * np.sqrt(np.maximum(0, users - _HOLDERS)) / _HOLDERS
    shares = (ceilings / np.maximum(own, 1e-30)).min(axis=0).clip(0, 1) * (users >= _FEWEST_COVERING)
    is_bare = shares * bare.energies > guarded.energies
    return Sums(
        np.where(is_bare[:, None], shares[:, None] * bare.gradients, guarded.gradients),
        np.where(is_bare, shares * bare.energies, guarded.energies),
        bare.statistics,
    )


class SecureTree(BlockTree):
    def __init__(
        self, network: Neighbourhood, problem: Problem, settings: Any, privacy: PrivacySettings, nodes: int
    ) -> None:
        super().__init__(network, problem, settings)
        count, width = self.rows.shape[1], -(-((nodes - 1).bit_length() + _SPARE_BITS) // 8)
        self._tally_layout = [
            (count, 1 if nodes < 128 else 3),
            (2 * count, _TALLY_BYTES),
            (2 * count, 2 if nodes < 64 else 4),
            (1, 5),
        ]
        self._layout = [(count * self.features, width), (count, width + 1), (len(STATISTICS), 8)]
        sizes = [sum(a * b for a, b in layout) for layout in (self._tally_layout, self._layout)]
        self.secure = SecureSum(
            network, nodes, privacy, max(*sizes, 8, 5 * self.conditioning.sketches[0].size)
        )
        self._is_bare = np.zeros(len(self.nodes), bool)
        self._uses = np.zeros(self.atoms.shape[:2], np.int64)
        self._both: dict[int, tuple[Sums, Sums]] = {}
        self._last_sketches = np.zeros_like(self.conditioning.sketches)

    def min_samples(self, node: int) -> int:
        return 1 if self._is_bare[node] else super().min_samples(node)

    def is_suppressed(self, node: int) -> bool:
        min_samples = self.min_samples(node)
        return min_samples > 1 and self.count_hiding_samples(node) < crowd(min_samples)

    def shareable(self, node: int, fit: Fit, hide_residuals: bool = True, counted: bool = True) -> np.ndarray:
        if counted and self._is_bare[node]:
            self._uses[node] = np.bincount(fit.codes.indices[fit.codes.values != 0], minlength=self.n_atoms)
        return super().shareable(node, fit, hide_residuals, False)

    def sums(self, node: int, view: View, age: int, size: int) -> Sums:
        drawn, guarded = self.drawn[node], super().sums(node, view, age, size)
        self.drawn[node], self._is_bare[node] = drawn, True
        self._both[node] = guarded, super().sums(node, view, age, size)
        self._is_bare[node] = False
        return guarded

    def add_sketches(self, sketches: np.ndarray) -> None:
        sketches[(sketches == self._last_sketches).all(axis=1)] = 0  # such a node has added nothing new
        self.secure.total(sketches)
        self._last_sketches[:] = sketches

    def add_up(self, iteration: int, totals: np.ndarray) -> dict[int, int]:
        secure, both, self._both = self.secure, self._both, {}
        secure.agree()
        most = 2 ** (8 * _TALLY_BYTES - 1) // secure.nodes - 1
        claims = {node: np.ceil(_measures(bare) / _UNIT).clip(0, most) for node, (_, bare) in both.items()}
        tallies = {
            node: np.r_[_tally(claim), self.count_hiding_samples(node)] for node, claim in claims.items()
        }
        opened = secure.to_root(tallies, self._tally_layout, self._versions)
        parts, steps = {}, {}
        for node, payload in secure.announce({root: _rounded_up(t) for root, t in opened.items()}).items():
            announced = (np.frombuffer(payload, "<u2").astype("<u4") << 16).view("<f4")
            users, *rest = announced[:-1].reshape(5, -1)
            limits, logs = _UNIT * np.array(rest[:2], float), np.array(rest[2:], float)
            sums = covered_sums(*both[node], users, _UNIT * 2 ** (logs / _LOG_STEPS / users.clip(1)))
            if announced[-1] < self.required_samples and self.min_samples(node) > 1:
                sums = Sums(*map(np.zeros_like, sums))
            tally = self._uses[node] @ (sums.energies[: self.n_atoms] > 0), self._uses[node].sum()
            if not secure.silenced[node]:
                self.coefficients[node] += tally
                self.note("shared", node, *tally)
            # No node sends more than it has claimed, so the total cannot overflow.
            kept = (_UNIT * claims[node] / np.maximum(_measures(sums), 1e-30)).min(axis=0).clip(0, 1)
            values = np.r_[(kept[:, None] * sums.gradients).ravel(), kept * sums.energies, sums.statistics]
            levels = [2 ** (8 * width - 1) - 1 - secure.nodes for _, width in self._layout]
            gradients, energies = np.maximum(limits, _UNIT) / np.array(levels[:2])[:, None]
            steps[node] = np.r_[gradients.repeat(self.features), energies, np.full(len(STATISTICS), _UNIT**2)]
            dither = np.random.default_rng(self._dither(node, iteration)).random(len(values))
            parts[node] = np.floor(values / steps[node] + dither)
        totals[:] = 0
        for root, total in secure.to_root(parts, self._layout, self._versions).items():
            totals[root] = total * steps[root]
        return secure.labels

    def _lead(self, node: int, iteration: int, total: np.ndarray) -> bytes:
        """A total may have stayed shut because some node's atoms had fallen behind."""
        if total.any():
            return super()._lead(node, iteration, total)
        return self.whole_copy(node)


def _tally(claims: np.ndarray) -> np.ndarray:
    return np.r_[claims[1] > 0, claims.ravel(), np.rint(_LOG_STEPS * np.log2(claims.clip(1))).ravel()]


def _rounded_up(values: np.ndarray) -> bytes:
    """The upper halves of floats."""
    words = values.astype("<f4").view("<u4")
    return ((words + 0xFFFF) >> 16).astype("<u2").tobytes()
