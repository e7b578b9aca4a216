"""The sums of the private learner, to which one sample adds a vector of length at most 1, and their use.

A sample's term depends on that sample and on public values alone. It is made from the sample scaled to unit
length, and holds x r and x^2 for the atoms that it uses, and the same for the candidate nearest its residual.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ddl_mpi.methods.base import Fit
from ddl_mpi.sparse.statistics import atom_sums, subtract_codes, unit_rows

# Shares of the run.
_RAMP, _SEARCH = 0.3, 0.75
_CLIPS = 0.4, 0.1  # of |x| |r|, at the first iteration and the last
_THRESHOLD = 0.1
_LONGEST_STEP, _LAST_STEP = 1.5, 0.5
# Shares of an iteration's cost.
_FOR_ENERGIES, _FOR_CANDIDATES = 0.1, 0.2
_CANDIDATE_CLIP = 0.25  # of |x| |r|, for a candidate


class Stage(NamedTuple):
    """What all nodes do in one iteration. It depends on no data."""

    sparsity: int
    threshold: float
    clip: float
    step: float
    is_renewing: bool

    @classmethod
    def at(cls, progress: float, sparsity: int, is_warm: bool, renews: bool) -> Stage:
        """`progress` runs from 0 to 1. Codes are coarse at first, then long steps search, then they cool."""
        progress = _SEARCH + progress * (1 - _SEARCH) if is_warm else progress
        ramped = min(sparsity, 1 + int((sparsity - 1) * progress / _RAMP))
        longest = min(_LONGEST_STEP, 0.5 + ramped / 2)
        return cls(
            ramped,
            _THRESHOLD * (progress < _SEARCH and sparsity > 1),
            _CLIPS[0] * (_CLIPS[1] / _CLIPS[0]) ** progress,
            float(np.interp(progress, (_SEARCH, 1), (longest, _LAST_STEP))),
            renews and progress < _SEARCH,
        )

    def units(self, n_atoms: int, rows: np.ndarray) -> np.ndarray:
        """For each value of the sums, what 1 stands for. Each row has x r, and then x^2."""
        units = np.empty((len(rows), rows.shape[1] + 1))
        share = _FOR_CANDIDATES * (len(rows) > n_atoms)
        for part, clip, energy, cost in (
            (units[:n_atoms], self.clip, 1, 1 - share),
            (units[n_atoms:], _CANDIDATE_CLIP, _CANDIDATE_CLIP, share or 1),
        ):
            part[:, :-1] = clip / np.sqrt(cost * (1 - _FOR_ENERGIES))
            part[:, -1] = energy / np.sqrt(cost * _FOR_ENERGIES)
        return units


def bounded_sums(chunks: Iterable[np.ndarray], rows: np.ndarray, n_atoms: int, stage: Stage) -> np.ndarray:
    """In `stage.units`. `rows` are the atoms, and then any candidates."""
    sums, atoms = np.zeros((len(rows), rows.shape[1] + 1)), rows[:n_atoms]

    def add(part: np.ndarray, fit: Fit, clip: float, energy: float) -> None:
        squares = np.square(fit.codes.values)
        gradients, energies = np.sqrt(squares.sum(axis=1) * fit.errors), np.linalg.norm(squares, axis=1)
        weights = 1 / np.maximum(1, np.maximum(gradients / clip, energies / energy))
        part += np.column_stack(
            atom_sums(fit.residuals, *fit.codes, np.repeat(weights[:, None], squares.shape[1], 1), len(part))
        )

    for chunk in chunks:
        peaks = np.abs(chunk, dtype=np.float64).max(axis=1, keepdims=True)  # squares may overflow
        samples = np.ascontiguousarray(unit_rows(chunk / np.where(peaks > 0, peaks, 1)))
        fit = shrunk = Fit.of(samples, atoms, stage.sparsity)
        if stage.threshold:
            values = fit.codes.values
            limits = (0.8 * np.sqrt(fit.errors)).clip(0, stage.threshold)[:, None]
            codes = fit.codes._replace(values=values - values.clip(-limits, limits))
            residuals, errors = subtract_codes(samples, atoms, *codes)
            shrunk = Fit(codes, residuals, errors, n_atoms)
        add(sums[:n_atoms], shrunk, stage.clip, 1)
        if len(rows) > n_atoms:
            add(sums[n_atoms:], Fit.of(fit.residuals, rows[n_atoms:], 1), _CANDIDATE_CLIP, _CANDIDATE_CLIP)
    return sums / stage.units(n_atoms, rows)
