"""The classifier's sums and models as the flat arrays that nodes send."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ddl_mpi.tasks.classify.banks import Plan, bank_from, solve_weights
from ddl_mpi.tasks.classify.model import Model, SoftBank
from ddl_mpi.tasks.classify.ridge import RidgeSums

_DOUBLE_UP_TO = 512  # features


@cache
def _lower(size: int) -> np.ndarray:
    return np.tri(size, dtype=bool)


class Layout:
    """Arrays of these shapes, one after another. (n, 0) is a symmetric matrix, of which half is sent."""

    def __init__(self, *shapes: tuple[int, ...]) -> None:
        self.shapes = shapes
        self._sizes = [int(np.prod(shape)) or shape[0] * (shape[0] + 1) // 2 for shape in shapes]
        self.size = sum(self._sizes)

    def join(self, *arrays: np.ndarray | float) -> np.ndarray:
        parts = zip(map(np.asarray, arrays), self.shapes, strict=True)
        return np.concatenate(
            [part.ravel() if shape[-1] else part[_lower(len(part))] for part, shape in parts]
        )

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """Values that follow the last array are ignored."""
        arrays = []
        for part, shape in zip(np.split(values.ravel(), np.cumsum(self._sizes)), self.shapes, strict=False):
            if shape[-1]:
                arrays.append(part.reshape(shape))
            else:
                arrays.append(matrix := np.zeros((shape[0], shape[0])))
                matrix.T[_lower(shape[0])] = matrix[_lower(shape[0])] = part
        return arrays


class Messages:
    """What averaging and secure sums send alike. A model begins with its banks."""

    def __init__(self, plans: Sequence[Plan], classes: np.ndarray) -> None:
        self._plans, self._classes = plans, classes
        self.width, atoms = len(plans[0].start), [len(plan.mixing) for plan in plans]
        self.precision = np.float64 if self.width <= _DOUBLE_UP_TO else np.float32
        """Of the moments."""
        self.banks = Layout((self.width,), *(plan.start.T.shape for plan in plans))
        self.ridge = Layout(*((size, 0) for size in atoms), *((size, len(classes)) for size in atoms), (1,))
        self.model = Layout(*self.banks.shapes, (sum(atoms), len(classes)))

    def of_banks(self, banks: Sequence[SoftBank]) -> np.ndarray:
        return self.banks.join(banks[0].centre, *(bank.basis for bank in banks))

    def of_ridge_sums(self, sums: Sequence[RidgeSums]) -> np.ndarray:
        return self.ridge.join(*(part.gram for part in sums), *(part.cross for part in sums), sums[0].energy)

    def as_banks(self, values: np.ndarray) -> list[SoftBank]:
        centre, *bases = self.banks.split(values)
        return [bank_from(centre, basis, plan) for basis, plan in zip(bases, self._plans, strict=True)]

    def as_model(self, values: np.ndarray) -> Model:
        return Model(self._classes, self.as_banks(values), self.model.split(values)[-1])

    def unpack_ridge_sums(self, values: np.ndarray) -> list[RidgeSums]:
        *parts, (energy,) = self.ridge.split(values)
        return [
            RidgeSums(gram, cross, energy)
            for gram, cross in zip(parts, parts[len(self._plans) :], strict=False)
        ]

    def solve(self, ridge_sums: np.ndarray) -> np.ndarray:
        """The weights that the network's totals give."""
        return solve_weights(self.unpack_ridge_sums(ridge_sums), self._plans)
