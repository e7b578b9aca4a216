"""The kernel of orthogonal matching pursuit.

For each sample it keeps the Gram rows of the chosen atoms, orthogonalised against each other (an LDL'
factorisation). One pass over the atoms then builds the next row, updates the residual's correlations and
finds the next atom. A group of samples advances in step, so that the processor always has independent work.
"""

import math
from typing import NamedTuple

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.products import column_of, copy_atom, multiply, rescale, restored
from ddl_mpi.sparse.simd import (
    BLOCK_BYTES,
    LINE_BYTES,
    Pointer,
    aligned,
    at,
    copy,
    full,
    fused,
    if_greater,
    keep_largest,
    keep_rolled,
    lanes,
    like,
    load,
    multiply_add,
    on_stack,
    place_of_largest,
    pointer,
    store,
)

# In units of the precision's epsilon:
_TINY_PIVOT = 32  # an atom with less of its squared norm outside the chosen atoms' span repeats them
_NOISE = 8  # rounding in a correlation or in the squared error, relative to the sample

_UNROLLED = 10  # steps, as in `_take_any_step`


class _Group(NamedTuple):
    """Samples that advance in step. Each pointer leads to the first member's part of an array."""

    size: int
    sparsity: int
    padded: int
    """The number of atoms, in whole blocks."""
    stride: int
    """Between rows of correlations, norms and Gram entries."""
    tiny_pivot: float
    gram: Pointer
    has_gram: bool
    """Without, `gram` holds only the rows that this step needs."""
    correlations: Pointer
    rows: Pointer
    """[member, block, step, lane]"""
    norms: Pointer
    factors: Pointer
    """Each member has -L with -1 / D on its diagonal, and two more rows for `_factorise`."""
    bests: Pointer
    """The atom to try next, or -1 once the code has ended."""
    counts: Pointer
    excesses: Pointer
    """Of the squared error over max_error."""
    floors: Pointer
    indices: Pointer
    values: Pointer


def workspace(
    dtype: np.dtype, n_features: int, stride: int, sparsity: int, batch: int, group: int
) -> tuple[np.ndarray, ...]:
    """The scratch arrays that `pursue` divides up."""
    per_member = (sparsity + 3) * (stride + sparsity)
    slack = (BLOCK_BYTES + LINE_BYTES) // dtype.itemsize
    floats = np.empty(batch * (stride + n_features) + group * per_member + slack, dtype)
    return floats, np.empty(2 * batch, np.intp), np.empty(3 * batch)


@exact_kernel
def pursue(
    samples: np.ndarray,
    packed: np.ndarray,
    gains: np.ndarray,
    matrix: np.ndarray,
    stride: int,
    max_error: float,
    epsilon: float,
    recursive: bool,
    batch: int,
    group: int,
    floats: np.ndarray,
    integers: np.ndarray,
    doubles: np.ndarray,
    all_indices: np.ndarray,
    all_values: np.ndarray,
) -> None:
    """Fill zeroed codes, `batch` samples to a product and `group` (at most `batch`) to a pursuit.

    With an empty Gram `matrix`, the rows that are needed are computed at each step.
    """
    n_samples, n_features = samples.shape
    sparsity = all_indices.shape[1]
    panels, has_gram = aligned(pointer(packed)), matrix.shape[0] > 0
    width = lanes(panels)
    padded = (gains.shape[0] + width - 1) & -width
    tiny_pivot, noise = like(panels, _TINY_PIVOT * epsilon), _NOISE * epsilon

    correlations = aligned(pointer(floats))
    rows = at(correlations, batch * stride)
    norms = at(rows, group * _depth(sparsity) * padded)
    fresh_rows = at(norms, group * stride)
    gram = aligned(pointer(matrix)) if has_gram else fresh_rows
    factors, n_factors = at(fresh_rows, group * stride), (sparsity + 2) * sparsity
    signals = at(factors, group * n_factors)
    bests, counts = pointer(integers), at(pointer(integers), batch)
    excesses = pointer(doubles)
    floors, unscales = at(excesses, batch), at(excesses, 2 * batch)

    for first in range(0, n_samples, batch):
        n_rows = batch if first + batch < n_samples else n_samples - first
        indices = at(pointer(all_indices), first * sparsity)
        values = at(pointer(all_values), first * sparsity)
        copy(signals, at(pointer(samples), first * n_features), n_rows * n_features)
        for row in range(n_rows):
            counts[row] = 0
            energy, scale = rescale(at(signals, row * n_features), n_features)
            excess = energy - max_error * scale * scale
            # Once atoms are subtracted, the error must be below the bound by more than its rounding.
            excesses[row] = excess + noise * energy if excess > 0 else 0.0
            floors[row], unscales[row] = noise * math.sqrt(energy), 1 / scale
            if not energy < math.inf:
                values[row * sparsity], excesses[row] = math.nan, 0.0
        multiply(signals, n_rows, n_features, panels, padded, correlations, stride)
        for row in range(n_rows):
            bests[row] = _strongest(at(correlations, row * stride), padded) if excesses[row] > 0 else -1

        for leader in range(0, n_rows, group):
            size = group if leader + group < n_rows else n_rows - leader
            members = _Group(
                size,
                sparsity,
                padded,
                stride,
                tiny_pivot,
                gram,
                has_gram,
                at(correlations, leader * stride),
                rows,
                norms,
                factors,
                at(bests, leader),
                at(counts, leader),
                at(excesses, leader),
                at(floors, leader),
                at(indices, leader * sparsity),
                at(values, leader * sparsity),
            )
            for step in range(sparsity):
                if not has_gram and step < sparsity - 1:
                    _compute_rows(members, panels, signals, n_features)  # the samples' place is free now
                if not _take_any_step(members, step, recursive):
                    break
            for member in range(size):
                row = leader + member
                code = at(values, row * sparsity)
                own_factors, atoms, count = (
                    at(factors, member * n_factors),
                    at(indices, row * sparsity),
                    counts[row],
                )
                _finish(own_factors, code, atoms, count, sparsity, pointer(gains), unscales[row], epsilon)


@inlined
def _depth(sparsity: int) -> int:
    """Rows per block and member. It is odd, so that the blocks' first rows do not share cache sets."""
    return sparsity | 1


@inlined
def _compute_rows(group: _Group, panels: Pointer, atoms: Pointer, n_features: int) -> None:
    count = 0
    for member in range(group.size):
        if group.bests[member] >= 0:
            copy_atom(at(atoms, count * n_features), panels, group.bests[member], n_features)
            count += 1
    multiply(atoms, count, n_features, panels, group.padded, group.gram, group.stride)


@inlined
def _take_any_step(group: _Group, step: int, recursive: bool) -> bool:
    """Each early step has code of its own, with no inner loop and with its factors in registers."""
    if not recursive:
        if step == 0:
            return _take_step(group, 0, False, True)
        if step == 1:
            return _take_step(group, 1, False, True)
        if step == 2:
            return _take_step(group, 2, False, True)
        if step == 3:
            return _take_step(group, 3, False, True)
        if step == 4:
            return _take_step(group, 4, False, True)
        if step == 5:
            return _take_step(group, 5, False, True)
        if step == 6:
            return _take_step(group, 6, False, True)
        if step == 7:
            return _take_step(group, 7, False, True)
        if step == 8:
            return _take_step(group, 8, False, True)
        if step == 9:
            return _take_step(group, 9, False, True)
    return _take_step(group, step, recursive, False)


@inlined
def _take_step(group: _Group, step: int, recursive: bool, is_unrolled: bool) -> bool:
    """Add an atom to each code that has not ended. Returns whether any goes on."""
    sparsity, stride, depth, goes_on = group.sparsity, group.stride, _depth(group.sparsity), False
    fresh_row, stack = group.gram, on_stack(group.gram)
    for member in range(group.size):
        best = group.bests[member]
        if best < 0:
            continue
        gram_row = at(group.gram, best * stride) if group.has_gram else fresh_row
        fresh_row, group.bests[member] = at(fresh_row, stride), -1
        correlations, rows = (
            at(group.correlations, member * stride),
            at(group.rows, member * depth * group.padded),
        )
        factors = at(group.factors, member * (sparsity + 2) * sparsity)
        newest = stack if is_unrolled else at(factors, step * sparsity)
        column = at(rows, column_of(best, depth, lanes(rows)))
        pivot = _factorise(column, factors, newest, step, sparsity, group.tiny_pivot, is_unrolled)
        correlation = correlations[best]
        if not (pivot > 0 and abs(correlation) > group.floors[member]):
            continue
        inverse = like(rows, 1) / pivot
        factors[step * sparsity + step] = -inverse
        weight = group.values[member * sparsity + step] = correlation * inverse
        group.indices[member * sparsity + step], group.counts[member] = best, step + 1
        excess = group.excesses[member] = group.excesses[member] - weight * correlation
        if excess <= 0 or step == sparsity - 1:
            continue

        # One pass builds the atom's row, takes it out of the correlations, and finds the atom to try next.
        top = labels = full(like(rows, 0))
        for base in range(0, group.padded, lanes(rows)):
            earlier_rows, row = at(rows, base * depth), load(gram_row, base)
            for earlier in range(step):
                if not is_unrolled:
                    keep_rolled()
                row = multiply_add(newest[earlier], load(earlier_rows, earlier * lanes(rows)), row)
            store(earlier_rows, step * lanes(rows), row)
            left = multiply_add(-weight, row, load(correlations, base))
            store(correlations, base, left)
            score = abs(left)
            if recursive:
                norms = at(group.norms, member * stride)
                norm = multiply_add(-inverse, row * row, load(norms, base) if step else full(like(rows, 1)))
                store(norms, base, norm)
                score = if_greater(norm, 4 * group.tiny_pivot, left * left / norm, 0)
            top, labels = keep_largest(score, base, top, labels)
        group.bests[member], goes_on = place_of_largest(top, labels), True
    return goes_on


@inlined
def _strongest(correlations: Pointer, padded: int) -> int:
    top = labels = full(like(correlations, 0))
    for base in range(0, padded, lanes(correlations)):
        keep_rolled()
        score = abs(load(correlations, base))
        top, labels = keep_largest(score, base, top, labels)
    return place_of_largest(top, labels)


@inlined
def _factorise(
    column: Pointer,
    factors: Pointer,
    newest: Pointer,
    step: int,
    sparsity: int,
    tiny_pivot: float,
    is_unrolled: bool,
) -> float:
    """Add a row to `factors`, and to `newest`. Returns the new atom's squared norm outside the others' span.

    That part is a combination of the atoms, and the rounding in its norm grows with the combination's
    length. Where rounding could swamp it, the result is 0.
    """
    row, lengths = at(factors, step * sparsity), at(factors, sparsity * sparsity)
    pivot = length = like(column, 1)
    for earlier in range(step):
        if not is_unrolled:
            keep_rolled()
        overlap = column[earlier * lanes(column)]
        factor = row[earlier] = newest[earlier] = overlap * factors[earlier * sparsity + earlier]
        pivot, length = fused(factor, overlap, pivot), fused(abs(factor), lengths[earlier], length)
    if pivot <= tiny_pivot * length * length:  # that was only a bound, so find the length itself
        combination, squares = at(lengths, sparsity), like(column, 1)
        copy(combination, row, step)
        _back_substitute(factors, combination, step, sparsity, 1)
        for earlier in range(step):
            keep_rolled()
            squares += combination[earlier] * combination[earlier]
        length = math.sqrt(squares)
    lengths[step] = length
    return pivot if pivot > tiny_pivot * length * length else like(column, 0)


@inlined
def _back_substitute(factors: Pointer, code: Pointer, count: int, sparsity: int, last: int) -> None:
    """Take the rows of the factor from `count` - 1 down to `last` out of the code."""
    for later in range(count - 1, last - 1, -1):
        row, value = at(factors, later * sparsity), code[later]
        for slot in range(later):
            keep_rolled()
            code[slot] = fused(row[slot], value, code[slot])


@inlined
def _finish(
    factors: Pointer,
    code: Pointer,
    atoms: Pointer,
    count: int,
    sparsity: int,
    gains: Pointer,
    unscale: float,
    epsilon: float,
) -> None:
    """Turn the weights of the orthogonalised atoms into those of the given ones."""
    _back_substitute(factors, code, count, sparsity, _UNROLLED)
    for slot in range(_UNROLLED, count):
        code[slot] = restored(code, code[slot], gains[atoms[slot]], unscale, epsilon)
    first = on_stack(code)  # the first slots stay in registers
    for slot in range(_UNROLLED):
        first[slot] = code[slot if slot < count else 0]
    for later in range(_UNROLLED - 1, -1, -1):
        if later < count:
            for slot in range(_UNROLLED):
                if slot < later:
                    first[slot] = fused(factors[later * sparsity + slot], first[later], first[slot])
            code[later] = restored(code, first[later], gains[atoms[later]], unscale, epsilon)
