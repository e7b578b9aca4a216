"""A fitted classifier: analysis atoms, a threshold, and linear scores of the codes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.samples import spans
from ddl_mpi.tasks.classify.units import Scaling

# Of the logarithm of a sample's length, beside its direction.
_LENGTH_WEIGHT = 0.1


def unit(rows: np.ndarray) -> np.ndarray:
    """Scale the rows to unit length in place. Zero rows stay."""
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    rows /= np.where(lengths > 0, lengths, 1)[:, None]
    return rows


def prepare(samples: np.ndarray, with_length: bool, scaling: Scaling | None = None) -> np.ndarray:
    """Unit samples as float32, whatever their scale, perhaps with their length as one more feature.

    Standardised samples surround the origin, so they get a constant as that feature before they are scaled.
    """
    rows = np.zeros((len(samples), samples.shape[1] + (with_length or bool(scaling))), np.float32)
    for span in spans(*samples.shape):
        block = samples[span].astype(np.float64)
        if scaling:
            constant = np.full(len(block), np.sqrt(np.count_nonzero(scaling.gains)))
            block = np.c_[(block - scaling.offsets) * scaling.gains, constant]
        peaks = np.maximum(block.max(axis=1), -block.min(axis=1))
        peaks[peaks == 0] = 1
        block /= peaks[:, None]
        lengths = np.sqrt(np.einsum("ij,ij->i", block, block)).clip(1)
        rows[span, : block.shape[1]] = block / lengths[:, None]
        if with_length and not scaling:
            rows[span, -1] = _LENGTH_WEIGHT * (np.log(peaks) + np.log(lengths))
    return rows


def keep_largest(responses: np.ndarray, count: int) -> np.ndarray:
    """The paper's hard threshold: the `count` largest magnitudes of each row."""
    kept = np.argpartition(-np.abs(responses), count - 1, axis=1)[:, :count]
    codes = np.zeros_like(responses)
    np.put_along_axis(codes, kept, np.take_along_axis(responses, kept, axis=1), axis=1)
    return codes


@dataclass(frozen=True)
class HardBank:
    """The paper's coder."""

    atoms: np.ndarray
    sparsity: int

    @property
    def size(self) -> int:
        return len(self.atoms)

    def codes(self, rows: np.ndarray) -> np.ndarray:
        return keep_largest(rows @ self.atoms.T, self.sparsity)


@dataclass(frozen=True)
class SoftBank:
    """Atoms within a subspace, kept as two factors. A code is the squared excess over a threshold."""

    centre: np.ndarray
    basis: np.ndarray
    mixing: np.ndarray
    level: float
    """The threshold, in units of the root mean square of a sample's responses."""

    @property
    def size(self) -> int:
        return len(self.mixing)

    @property
    def atoms(self) -> np.ndarray:
        return self.mixing @ self.basis

    def codes(self, rows: np.ndarray) -> np.ndarray:
        responses = unit((rows - self.centre) @ self.basis.T) @ self.mixing.T
        if self.level:
            squares = np.einsum("ij,ij->i", responses, responses)
            responses -= (self.level * np.sqrt(squares / self.size))[:, None]
        np.maximum(responses, 0, out=responses)
        responses *= responses
        return unit(responses)


Bank = HardBank | SoftBank


@dataclass(frozen=True)
class Model:
    classes: np.ndarray
    banks: Sequence[Bank]
    weights: np.ndarray
    """Atoms by classes."""
    fitted_on: Features | None = None
    scaling: Scaling | None = None
    intercepts: np.ndarray | float = 0.0
    sharpness: float | None = None
    """By which scores are multiplied to give log probabilities. Format version 1 has none."""

    @property
    def features(self) -> Features:
        bank = self.banks[0]
        return self.fitted_on or Features(
            bank.atoms.shape[1] - bool(self.scaling) if isinstance(bank, HardBank) else len(bank.centre) - 1
        )

    def _codes(self, samples: np.ndarray) -> Iterator[list[np.ndarray]]:
        for span in spans(len(samples), max(len(self.weights), samples.shape[1])):
            rows = prepare(samples[span], isinstance(self.banks[0], SoftBank), self.scaling)
            yield [bank.codes(rows) for bank in self.banks]

    def codes(self, samples: np.ndarray) -> np.ndarray:
        return np.vstack([np.hstack(codes) for codes in self._codes(samples)])

    def scores(self, samples: np.ndarray) -> np.ndarray:
        shares = np.split(self.weights, np.cumsum([bank.size for bank in self.banks[:-1]], dtype=int))
        scores = np.vstack(
            [sum(map(np.matmul, codes, shares, strict=True)) for codes in self._codes(samples)]
        )
        return scores + self.intercepts

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self.sharpness is None:
            raise InputError(
                "this model has no calibration, being from an older ddl-mpi or from secure sums; "
                "fit it again to get probabilities"
            )
        return softmax(self.sharpness * scores.astype(np.float64), axis=1)

    def predict(self, samples: np.ndarray) -> np.ndarray:
        return self.classes[self.scores(samples).argmax(axis=1)]
