"""What every coder does to a dictionary first: unit atoms in panels, and perhaps their Gram matrix."""

from abc import ABC, abstractmethod

import numpy as np

from ddl_mpi.runtime.threads import parallel_map
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.products import GRAM_ROWS, TILE_ROWS, fill_gram, pack
from ddl_mpi.sparse.simd import BLOCK_BYTES, LINE_BYTES, SQUARE

MAX_ATOMS = 2**24  # the kernels count atoms in float32
SCRATCH_BYTES = 16 << 20
EPSILON = {4: 2.0**-23, 8: 2.0**-52}

_L2_BYTES = 256 << 10
_MAX_GRAM_BYTES = 1 << 30
_TASK_WORK = 1 << 27  # multiply-adds, about a millisecond: enough to pay for waking a thread


class PreparedCoder(ABC):
    """A dictionary prepared for coding about `n_samples` samples in all, with about `steps` atoms each.

    Those two only choose among ways to the same result: how samples are split up never changes a bit.
    It cannot be copied or pickled, since its arrays are laid out by their addresses.
    """

    def __init__(self, atoms: np.ndarray, dtype: np.dtype, slots: int, n_samples: int, steps: int) -> None:
        n_atoms, n_features = atoms.shape
        if not (0 < n_atoms <= MAX_ATOMS and n_features and dtype in (np.float32, np.float64)):
            raise ValueError(f"cannot code {dtype} samples with atoms of shape {atoms.shape}")
        self._dtype, self._n_features, self._slots = dtype, n_features, slots
        width, line = BLOCK_BYTES // dtype.itemsize, LINE_BYTES // dtype.itemsize
        padded = -(-n_atoms // width) * width
        self._stride = padded + line  # rows a power of two apart would compete for the same cache sets

        self._packed = np.empty(padded * n_features + line, dtype)
        self._gains = np.empty(n_atoms)
        scratch = np.empty(SQUARE * (n_features + width) + line, dtype)
        self.has_finite_atoms: bool = pack(plain(atoms, dtype), self._packed, self._gains, scratch)

        row_bytes = self._stride * dtype.itemsize
        batch = TILE_ROWS * (4 if self._packed.nbytes <= _L2_BYTES else 16)
        self._batch = max(
            1, min(batch, n_samples, SCRATCH_BYTES // (row_bytes + n_features * dtype.itemsize))
        )
        # Measured: the Gram matrix costs as much as half of its rows, and storing it as eight more features.
        has_gram = (
            n_samples * (steps - 1) > n_atoms * (0.5 + 8 / n_features)
            and padded * row_bytes <= _MAX_GRAM_BYTES
        )
        self._gram = self._gram_matrix(padded, line) if has_gram else np.empty(0, dtype)
        work = padded * (n_features * (1 if has_gram else steps) + steps * (steps + 32)) + 1
        self.chunk = self._batch * max(
            1, min(_TASK_WORK // work, SCRATCH_BYTES // (slots + 1)) // self._batch
        )

    def __reduce__(self) -> str:
        raise TypeError("a prepared dictionary cannot be copied or pickled; prepare it again")

    def chunks(self, n_samples: int) -> list[slice]:
        """Runs of samples that are each worth a thread's waking."""
        return [slice(start, start + self.chunk) for start in range(0, n_samples, self.chunk)]

    def blank(self, n_samples: int) -> Codes:
        shape = (n_samples, self._slots)
        return Codes(np.zeros(shape, np.int32), np.zeros(shape, self._dtype))

    def code(self, samples: np.ndarray, *per_sample: np.ndarray) -> Codes:
        """`fill` new codes, on the threads that the caller allows."""
        codes = self.blank(len(samples))
        if not self.has_finite_atoms:
            codes.values.fill(np.nan)
            return codes
        arrays = samples, *codes, *per_sample
        parallel_map(lambda rows: self.fill(*(array[rows] for array in arrays)), self.chunks(len(samples)))
        return codes

    @abstractmethod
    def fill(self, samples: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
        """Write the codes of `samples`, of any real dtype and layout, into as many rows of `blank` codes."""

    def _operands(self, samples: np.ndarray, count: int) -> tuple:
        """What every kernel takes first. Kernels check no bounds, so the shape is checked here."""
        if samples.shape != (count, self._n_features):
            raise ValueError(
                f"samples of shape {samples.shape} do not fit atoms of {self._n_features} features"
            )
        return plain(samples, self._dtype), self._packed, self._gains, self._gram, self._stride

    def _gram_matrix(self, padded: int, line: int) -> np.ndarray:
        gram = np.empty(padded * self._stride + line, self._dtype)
        share = GRAM_ROWS * max(1, _TASK_WORK // (GRAM_ROWS * padded * self._n_features))

        def fill_share(first: int) -> None:
            scratch, stop = np.empty(GRAM_ROWS * self._n_features, self._dtype), min(first + share, padded)
            fill_gram(self._packed, self._n_features, padded, scratch, gram, self._stride, first, stop)

        parallel_map(fill_share, range(0, padded, share))
        return gram


def plain(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Contiguous, and marked read-only so that read-only input needs no second compilation."""
    view = np.ascontiguousarray(array, dtype).view()
    view.setflags(write=False)
    return view
