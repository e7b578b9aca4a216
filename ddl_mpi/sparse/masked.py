"""Sparse coding of samples of which only some features are known.

A mask changes the atoms' norms and angles, so there is no shared Gram matrix: each step builds the one
row that it needs, from the known features or, if fewer are missing, from the full row less the missing
ones. The same row updates every atom's remaining norm, which makes order-recursive selection (the atom
that lowers the error most) as cheap as plain OMP.
"""

import math
from typing import Any

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.simd import (
    BLOCK_BYTES,
    LINE_BYTES,
    Pointer,
    aligned,
    at,
    full,
    if_greater,
    keep_largest,
    keep_rolled,
    lanes,
    like,
    load,
    multiply_add,
    place_of_largest,
    pointer,
    store,
)

_TINY_PIVOT = 1e-4  # of an atom's squared norm; below it the atom repeats those already chosen
_TINY_ERROR = 1e-6  # of a sample's squared norm; below it only rounding is left


class MaskedCoder:
    """Float32 codes that fit samples where they are known. Nothing is validated.

    Each code greedily minimises the squared error plus sum_m ridge_m x_m^2. The first `forced` atoms are
    always taken, and count towards `sparsity`.
    """

    def __init__(
        self, atoms: np.ndarray, sparsity: int, ridge: np.ndarray | float = 0, forced: int = 0
    ) -> None:
        self._sparsity, self._forced = sparsity, forced
        n_atoms, n_features = atoms.shape
        width, line = BLOCK_BYTES // 4, LINE_BYTES // 4
        self._padded = -(-n_atoms // width) * width
        self._stride = self._padded + line  # rows a power of two apart would share cache sets
        # Rows: the ridge, the least pivots, the atoms' features, and the Gram matrix.
        self._table = np.zeros((2 + n_features + n_atoms) * self._stride + line, np.float32)
        first = -self._table.ctypes.data % LINE_BYTES // 4
        rows = self._table[first : first - line].reshape(-1, self._stride)
        rows[0, :n_atoms] = ridge
        rows[1] = np.finfo(np.float32).tiny
        rows[1, :n_atoms] += _TINY_PIVOT * np.square(atoms).sum(axis=1)
        rows[2 : 2 + n_features, :n_atoms] = atoms.T
        rows[2 + n_features :, :n_atoms] = atoms @ atoms.T

    def __call__(self, samples: np.ndarray, known: np.ndarray) -> Codes:
        shape, slots = (len(samples), self._sparsity), samples.shape[1] + self._sparsity + 2
        codes = Codes(np.zeros(shape, np.int32), np.zeros(shape, np.float32))
        _pursue(
            np.ascontiguousarray(samples, np.float32),
            np.ascontiguousarray(known, bool),
            self._table,
            self._padded,
            self._stride,
            self._forced,
            np.zeros((3 + self._sparsity) * self._stride, np.float32),
            np.zeros((2, slots), np.int64),
            np.zeros((3, slots), np.float32),
            *codes,
        )
        return codes


@exact_kernel
def _pursue(
    samples: np.ndarray,
    known: np.ndarray,
    table: np.ndarray,
    padded: int,
    stride: int,
    forced: int,
    scratch: np.ndarray,
    lists: np.ndarray,
    numbers: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    n_features, sparsity = samples.shape[1], indices.shape[1]
    ridge, correlations = aligned(pointer(table)), aligned(pointer(scratch))
    floors, features, gram = at(ridge, stride), at(ridge, 2 * stride), at(ridge, (2 + n_features) * stride)
    norms, history = at(correlations, stride), at(correlations, 2 * stride)  # orthogonalised Gram rows
    seen, hidden = pointer(lists), at(pointer(lists), lists.shape[1])  # offsets of rows of `features`
    factors = pointer(numbers)
    pivots, projections = at(factors, numbers.shape[1]), at(factors, 2 * numbers.shape[1])
    zero = full(like(ridge, 0))

    for sample in range(len(samples)):
        n_seen, error = 0, 0.0
        for feature in range(n_features):
            seen[n_seen] = hidden[feature - n_seen] = feature * stride
            factors[n_seen] = samples[sample, feature]
            n_seen += known[sample, feature]
        for slot in range(n_seen):
            error += factors[slot] ** 2
        tolerance, subtracts = _TINY_ERROR * error, 2 * n_seen > n_features
        rows, n_rows = (hidden, n_features - n_seen) if subtracts else (seen, n_seen)

        top = label = zero
        for base in range(0, padded, lanes(ridge)):
            correlation, norm = zero, load(ridge, base)
            for slot in range(n_seen):
                keep_rolled()
                block = load(features, seen[slot] + base)
                correlation, norm = (
                    multiply_add(factors[slot], block, correlation),
                    multiply_add(block, block, norm),
                )
            top, label = _offer(correlation, norm, base, correlations, norms, floors, top, label)

        count = 0
        for step in range(sparsity):
            best = step if step < forced else int(place_of_largest(top, label))
            if step >= forced and error <= tolerance:
                break
            if not norms[best] > floors[best]:
                continue
            pivot = like(ridge, math.sqrt(norms[best]))
            projection = correlations[best] / pivot
            indices[sample, count], pivots[count], projections[count] = best, pivot, projection
            error -= projection * projection
            count += 1
            if step == sparsity - 1:
                break

            inverse = like(ridge, 1) / pivot
            for slot in range(n_rows):
                factors[slot] = features[rows[slot] + best] * (-inverse if subtracts else inverse)
            for slot in range(count - 1):
                factors[n_rows + slot] = -history[slot * stride + best] * inverse
            norms[best], top, label = 0, zero, zero
            for base in range(0, padded, lanes(ridge)):
                row = load(gram, best * stride + base) * inverse if subtracts else zero
                row = _add_rows(row, at(features, base), rows, factors, n_rows)
                for slot in range(count - 1):
                    keep_rolled()
                    row = multiply_add(factors[n_rows + slot], load(history, slot * stride + base), row)
                store(history, (count - 1) * stride + base, row)
                correlation = multiply_add(-projection, row, load(correlations, base))
                norm = multiply_add(row * -1, row, load(norms, base))
                top, label = _offer(correlation, norm, base, correlations, norms, floors, top, label)

        for slot in range(count - 1, -1, -1):
            value = projections[slot]
            for later in range(slot + 1, count):
                value -= history[slot * stride + indices[sample, later]] * values[sample, later]
            values[sample, slot] = value / pivots[slot]


@inlined
def _add_rows(even: Any, features: Pointer, rows: Pointer, factors: Pointer, count: int) -> Any:
    """Adds factors[i] times the block at rows[i]. Two chains of sums hide each other's latency."""
    odd = full(like(features, 0))
    for slot in range(0, count - 1, 2):
        keep_rolled()
        even = multiply_add(factors[slot], load(features, rows[slot]), even)
        odd = multiply_add(factors[slot + 1], load(features, rows[slot + 1]), odd)
    if count % 2:
        even = multiply_add(factors[count - 1], load(features, rows[count - 1]), even)
    return even + odd


@inlined
def _offer(
    correlation: Any,
    norm: Any,
    base: int,
    correlations: Pointer,
    norms: Pointer,
    floors: Pointer,
    top: Any,
    label: Any,
) -> tuple[Any, Any]:
    """Store a block of atoms' state. Returns, lane by lane, the best gain so far and its block."""
    store(correlations, base, correlation)
    store(norms, base, norm)
    gain = if_greater(norm, load(floors, base), correlation * correlation / norm, 0)
    return keep_largest(gain, base, top, label)
