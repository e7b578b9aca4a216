"""Sparse codes with a fixed number of slots per sample."""

from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ddl_mpi.runtime.jit import kernel
from ddl_mpi.sparse.simd import BLOCK_BYTES, at, full, if_greater, keep_rolled, load, pointer, store

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_FEW_SAMPLES = 1000
_TILE = BLOCK_BYTES // 4


class CompactCodes(NamedTuple):
    """The used slots alone: how many each sample has, then their atoms in rising order, and their values."""

    counts: np.ndarray
    indices: np.ndarray
    values: np.ndarray


class Codes(NamedTuple):
    """Sample i is about sum_k values[i, k] * atoms[indices[i, k]]. Unused slots hold 0 in both arrays."""

    indices: np.ndarray
    values: np.ndarray

    def reconstruct(self, atoms: np.ndarray) -> np.ndarray:
        """The samples that these codes stand for, one per row."""
        samples = np.zeros((len(self.values), atoms.shape[1]), np.result_type(self.values, atoms))
        _add_atoms(self.indices, self.values, np.ascontiguousarray(atoms), samples)
        return samples

    def trimmed(self) -> Codes:
        """Without the last slots, if no sample uses them. One always stays."""
        slots = 1 + int(np.flatnonzero(self.values.any(axis=0)).max(initial=0))
        return Codes(*(np.ascontiguousarray(array[:, :slots]) for array in self))

    def compact(self) -> CompactCodes:
        size = self.values.size
        counts = np.empty(len(self.values), np.int32)
        indices, values = np.empty(size, np.int32), np.empty(size, self.values.dtype)
        keys = np.empty(2 * _TILE * self.values.shape[1], np.float32)
        used = _compact(*map(np.ascontiguousarray, self), keys, counts, indices, values)
        if 2 * used < size:  # a view would keep all the unused slots in memory
            return CompactCodes(counts, indices[:used].copy(), values[:used].copy())
        return CompactCodes(counts, indices[:used], values[:used])

    def scatter(self, matrix: np.ndarray) -> bool:
        """Add the codes to a samples x atoms array. Returns whether they are all finite."""
        return _scatter(self.indices, self.values, matrix)

    def to_csr(self, n_atoms: int) -> csr_array:
        """The codes as a samples x atoms matrix, without the unused slots."""
        return stack_csr([self.compact()], n_atoms)


def stack_csr(parts: Sequence[CompactCodes], n_atoms: int) -> csr_array:
    """One matrix from the codes of consecutive runs of samples."""
    counts, indices, values = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts, strict=True))
    starts = np.zeros(len(counts) + 1, np.int32 if len(values) < 2**31 else np.int64)
    np.add.accumulate(counts, dtype=starts.dtype, out=starts[1:])
    if len(counts) > _FEW_SAMPLES:
        from scipy.sparse import csr_array

        return csr_array((values, indices, starts), shape=(len(counts), n_atoms))
    # SciPy's constructor would take longer than the coding did.
    matrix = copy(_empty_csr(len(counts), n_atoms))
    matrix.data, matrix.indices, matrix.indptr = values, indices, starts
    return matrix


@lru_cache(maxsize=16)
def _empty_csr(n_samples: int, n_atoms: int) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array((n_samples, n_atoms))


@kernel
def _add_atoms(indices: np.ndarray, values: np.ndarray, atoms: np.ndarray, samples: np.ndarray) -> None:
    for row in range(len(samples)):
        sample = samples[row]
        for slot in range(indices.shape[1]):
            value, atom = values[row, slot], atoms[indices[row, slot]]
            for feature in range(len(sample)):
                sample[feature] += value * atom[feature]


@kernel
def _scatter(indices: np.ndarray, values: np.ndarray, matrix: np.ndarray) -> bool:
    finite = True
    for row in range(len(values)):
        for slot in range(values.shape[1]):
            matrix[row, indices[row, slot]] += values[row, slot]
            finite &= np.isfinite(values[row, slot])
    return finite


@kernel
def _compact(
    indices: np.ndarray,
    values: np.ndarray,
    keys: np.ndarray,
    counts: np.ndarray,
    out_indices: np.ndarray,
    out_values: np.ndarray,
) -> int:
    """An entry's place is the number of smaller keys. Counting them for a tile of samples vectorises."""
    used, slots, key = np.int64(0), values.shape[1], pointer(keys)
    rank, width = at(key, slots * _TILE), _TILE
    for first in range(0, len(values), width):
        size, longest = min(width, len(values) - first), 0
        atom, value = at(pointer(indices), first * slots), at(pointer(values), first * slots)
        for row in range(size):
            count = 0
            for slot in range(slots):
                keep_rolled()
                is_used = value[row * slots + slot] != 0
                key[slot * width + row] = np.float32(atom[row * slots + slot] if is_used else 2**30)
                count += is_used
                longest = max(longest, (slot + 1) * is_used)
            counts[first + row] = count
        for slot in range(longest):
            own, smaller = load(key, slot * width), full(np.float32(0))
            for other in range(slot):
                keep_rolled()
                smaller = if_greater(load(key, other * width), own, smaller, smaller + 1)
            for other in range(slot + 1, longest):
                keep_rolled()
                smaller = if_greater(own, load(key, other * width), smaller + 1, smaller)
            store(rank, slot * width, smaller)
        for row in range(size):
            # Unused slots come last, where the next sample overwrites them.
            row_indices, row_values = at(pointer(out_indices), used), at(pointer(out_values), used)
            for slot in range(longest):
                keep_rolled()
                place = np.int64(rank[slot * width + row])
                row_indices[place], row_values[place] = atom[row * slots + slot], value[row * slots + slot]
            used += counts[first + row]
    return int(used)
