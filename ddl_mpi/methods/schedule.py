"""The block learners' schedule and stop rule. No part of it depends on the length of the run.

Sparsity rises first. Long steps then search, for as long as that lowers the loss on held-out samples. After
that, steps shrink and batches grow, one level per period, until the atoms have stopped moving.
"""

from typing import NamedTuple

import numpy as np

PERIOD = 5
"""Iterations between two decisions."""

_LONGEST_RAMP = 20
_LONGEST_STEP = 1.5  # 1 is the least-squares step for fixed codes; codes adapt, so more pays
_COOLING = 0.6
_BATCH_GROWTH = 1.45
_RENEWING_LEVELS = 2
_RESTING_LEVEL, _EXACTING_LEVEL, _COLDEST_LEVEL = 4, 6, 8
# Falls of the loss in one period.
_WORTHWHILE_GAIN, _LARGE_GAIN = 0.01, 0.05
# Cooling begins after so many: two for a period without gain, or one if renewal still found something to try.
_STRIKES = 4
_RESTING_DRIFT = 0.1  # root mean square angle, in one period
_STILL = 0.01
# A natural signal has no true atoms to search for, and its error gains little from patience or large batches.
_NATURAL_RAMP, _NATURAL_GAIN, _NATURAL_GROWTH, _NATURAL_COOLING = 14, 0.03, 1.2, 0.7
_MOST_EFFORT, EFFORT_FACTOR = 6, 1.5
# Logarithms of the ratio of errors. Past the second, the atoms so far are of no use in the user's own units.
_CLEAR_PREFERENCE, _USELESS_PREFERENCE = 0.1, 1.0
_RESTARTED = 2
_MOST_LATE_MOVES = 6
# A node's use of its atoms over the network's mean use of them, on like shards and small batches.
PLAIN_UNEVENNESS, _EFFORT_PER_DOUBLING = 2.6, 3


class Plan(NamedTuple):
    """What all nodes must do alike. One node at a time revises it."""

    level: int = 0
    is_mild: int = 0
    """Whether samples are whitened only mildly."""
    is_warm: int = 0
    """Whether the start was learned already, and has not yet been found wanting."""
    skips_ramp: int = 0
    strikes: int = 0
    is_spent: int = 0
    """Whether renewal has found nothing on a natural signal, where it then seldom does."""
    is_natural: int = 0
    """Whether the samples are pieces of a natural signal, for which the start is good already."""
    setbacks: int = 0
    """Signs that the nodes need more rounds: late renewals, and objections to a proposal to stop."""
    effort: int = 0
    """Each unit raises the rounds of an iteration by `EFFORT_FACTOR`."""

    @classmethod
    def first(cls, is_warm: bool) -> Plan:
        return cls(_RESTING_LEVEL - 1, 1, 1, 1, _STRIKES) if is_warm else cls()

    def exacting(self) -> Plan:
        """With as many rounds from the start as late renewals could earn."""
        return self._replace(setbacks=_MOST_LATE_MOVES, effort=_MOST_LATE_MOVES // 2)

    def streaming(self) -> Plan:
        """For atoms that the data may have left behind: as cool as renewal allows."""
        return self._replace(level=_RENEWING_LEVELS - 1, is_warm=0)

    def natural(self) -> Plan:
        """It skips the long steps and the full whitening."""
        return self._replace(level=1, is_mild=1, strikes=_STRIKES, is_natural=1)

    def searching_again(self) -> Plan:
        """For samples that were taken for natural, but in which renewal keeps finding atoms."""
        return Plan(setbacks=self.setbacks, effort=self.effort)

    @property
    def worthwhile_gain(self) -> float:
        return _NATURAL_GAIN if self.is_natural else _WORTHWHILE_GAIN

    @property
    def is_renewing(self) -> bool:
        return self.level < _RENEWING_LEVELS and not (self.is_spent and self.is_mild)

    @property
    def is_restarted(self) -> bool:
        return self.skips_ramp == _RESTARTED

    @property
    def batch_factor(self) -> float:
        level = min(self.level, _RESTING_LEVEL)
        return _NATURAL_GROWTH ** (level - 2) if self.is_natural else _BATCH_GROWTH**level

    def step_length(self, sparsity: int) -> float:
        # With one atom per sample, 1 is exact.
        return (
            min(_LONGEST_STEP, 0.5 + sparsity / 2)
            * (_NATURAL_COOLING if self.is_natural else _COOLING) ** self.level
        )

    def revised(self, gain: float, drift: float, has_moves: bool) -> Plan:
        """After a period in which the loss fell by `gain`, and the atoms moved by `drift`."""
        if (
            drift < _STILL * _COOLING**self.level and not has_moves
        ):  # with no noise to average out, there is no need to cool
            return self._replace(level=min(max(self.level + 1, _RESTING_LEVEL), _COLDEST_LEVEL))
        if gain > _LARGE_GAIN:  # a start that was thought warm may turn out not to be
            return self._replace(level=self.level * (1 - self.is_warm), is_warm=0, strikes=0)
        if gain > self.worthwhile_gain:
            return self
        # Unlike nodes each need their own turn at renewal.
        most = self.strikes if self.level else _STRIKES + 2 * self.effort * (not self.is_mild)
        strikes = min(self.strikes + 2 - has_moves + (gain < -_LARGE_GAIN), most)
        return self._replace(level=min(self.level + (strikes == most), _COLDEST_LEVEL), strikes=strikes)

    def with_effort_for(self, unevenness: float, has_late_moves: bool) -> Plan:
        """Where few nodes move an atom for all, or pull it different ways, steps need more rounds."""
        setbacks = self.setbacks + (has_late_moves and self.setbacks < _MOST_LATE_MOVES)
        effort = max(setbacks // 2, compute_required_effort(unevenness))
        return self._replace(setbacks=setbacks, effort=min(effort, _MOST_EFFORT))

    def with_whitening_for(self, preference: float, gain: float) -> Plan:
        """`preference` is the share by which mild whitening lowers the error.

        It always does for atoms that are still wrong, so it counts only once the loss falls slowly.
        """
        if preference < 0 or (preference > _CLEAR_PREFERENCE and gain < _LARGE_GAIN):
            is_useless = preference > _USELESS_PREFERENCE and not self.is_mild and not self.skips_ramp
            plan = self._replace(level=0, strikes=0, skips_ramp=_RESTARTED) if is_useless else self
            return plan._replace(is_mild=int(preference > 0))
        return self

    def is_at_rest(self, gain: float, drift: float, is_exacting: bool = False) -> bool:
        return self.level >= (_EXACTING_LEVEL if is_exacting else _RESTING_LEVEL) and drift < (
            _RESTING_DRIFT if gain <= self.worthwhile_gain else _STILL
        )

    def reopened(self, needs_rounds: bool) -> Plan:
        setbacks = min(self.setbacks + 2 * needs_rounds, 2 * _MOST_EFFORT)
        return self._replace(
            level=0, strikes=0, is_spent=0, setbacks=setbacks, effort=max(self.effort, setbacks // 2)
        )


def compute_required_effort(unevenness: float) -> int:
    """Return the `Plan.effort` that nodes need if their atom usage is this uneven."""
    return int(_EFFORT_PER_DOUBLING * np.log2(max(1.0, unevenness / PLAIN_UNEVENNESS)))


def ramp_length(sparsity: int, is_natural: bool = False) -> int:
    return min(PERIOD * (sparsity - 1), _NATURAL_RAMP if is_natural else _LONGEST_RAMP)


def ramped_sparsity(sparsity: int, iteration: int, is_natural: bool = False) -> int:
    """Coarse codes first: they are cheaper, and lead to better minima."""
    ramp = ramp_length(sparsity, is_natural)
    return sparsity if iteration >= ramp else 1 + (sparsity - 1) * iteration // ramp


def drift(atoms: np.ndarray, earlier: np.ndarray | float) -> float:
    return float(np.sqrt(np.square(atoms - earlier).sum(axis=1).mean()))
