"""How far samples are from what their codes stand for. Gaps do not count."""

import math
from typing import Any, NamedTuple

import numpy as np

_BLOCK_VALUES = 2**20


class Misfit(NamedTuple):
    """Root mean squares over each sample's known values, which are NaN if there are none."""

    errors: np.ndarray
    sizes: np.ndarray
    n_known: np.ndarray

    @classmethod
    def of(cls, samples: np.ndarray, codes: Any, atoms: np.ndarray) -> Misfit:
        length, parts = max(1, _BLOCK_VALUES // samples.shape[1]), []
        for start in range(0, len(samples), length):
            block = samples[start : start + length].astype(np.float64)
            fitted = (codes[start : start + length] if len(samples) > length else codes) @ atoms
            gaps = np.isnan(block)
            block[gaps] = fitted[gaps] = 0
            n_known = block.shape[1] - gaps.sum(axis=1)
            parts.append(
                cls(_root_mean_square(block - fitted, n_known), _root_mean_square(block, n_known), n_known)
            )
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: list[Misfit]) -> Misfit:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def relative_error(self) -> float:
        """The norm of all the errors over that of all the samples."""
        errors, sizes = np.nan_to_num(self.errors), np.nan_to_num(self.sizes)
        if not (peak := sizes.max()):
            return 0.0
        return math.sqrt((errors / peak) ** 2 @ self.n_known / ((sizes / peak) ** 2 @ self.n_known))


def _root_mean_square(rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
    peaks = np.maximum(np.abs(rows).max(axis=1), np.finfo(np.float64).tiny)
    scaled = rows / peaks[:, None]  # or squares might overflow
    return peaks * np.sqrt(np.einsum("ij,ij->i", scaled, scaled) / np.where(counts, counts, np.nan))
