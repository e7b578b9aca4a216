"""A square root M of the inverse of the active atoms' Gram matrix, kept up as atoms come and go.

M'M is the inverse, and column i belongs to the atom in slot i. M is in double precision and changes only by
new rows and reflections, so it stays accurate where an explicit inverse would not. Rows lie `pitch` apart,
and are zero from the last active column to the end of its block.
"""

import math

from ddl_mpi.runtime.jit import inlined
from ddl_mpi.sparse.simd import Pointer, at, full, keep_rolled, lanes, load, multiply_add, store, total


@inlined
def dot(left: Pointer, right: Pointer, count: int) -> float:
    """Over whole blocks: one of the two must be zero beyond `count`."""
    sums = load(left, 0) * load(right, 0)
    for base in range(lanes(left), count, lanes(left)):
        keep_rolled()
        sums = multiply_add(load(left, base), load(right, base), sums)
    return total(sums)


@inlined
def _combine(factor: Pointer, pitch: int, count: int, weights: Pointer, out: Pointer) -> None:
    """out = M' weights, and zero up to the end of the block that holds entry `count`."""
    for base in range(0, count + 1, lanes(factor)):
        sums = full(0.0)
        for row in range(count if base < count else 0):
            keep_rolled()
            sums = multiply_add(weights[row], load(factor, row * pitch + base), sums)
        store(out, base, sums)


@inlined
def project(factor: Pointer, pitch: int, count: int, overlaps: Pointer, work: Pointer, out: Pointer) -> float:
    """Write the active atoms' weights that come nearest to an atom with these `overlaps`.

    Returns the squared norm of that combination.
    """
    inside = 0.0
    for row in range(count):
        keep_rolled()
        coordinate = work[row] = dot(at(factor, row * pitch), overlaps, count)
        inside += coordinate * coordinate
    _combine(factor, pitch, count, work, out)
    return inside


@inlined
def append(factor: Pointer, pitch: int, count: int, projection: Pointer, pivot: float) -> None:
    """Add an atom whose squared distance from its `projection` is `pivot`."""
    if count % lanes(factor) == 0:
        for row in range(count):
            keep_rolled()
            store(factor, row * pitch + count, full(0.0))
    last, inverse = at(factor, count * pitch), 1 / math.sqrt(pivot)
    for base in range(0, count + 1, lanes(factor)):
        keep_rolled()
        store(last, base, load(projection, base) * -inverse)
    last[count] = inverse


@inlined
def remove(factor: Pointer, pitch: int, count: int, slot: int, work: Pointer, more_work: Pointer) -> None:
    """Drop the atom in `slot`, and move the last one there.

    A reflection gathers the atom's whole column into the last row, which then goes.
    """
    last, squares = count - 1, 0.0
    for row in range(count):
        keep_rolled()
        entry = work[row] = factor[row * pitch + slot]
        squares += entry * entry
    length = math.copysign(math.sqrt(squares), work[last])
    work[last] += length
    _combine(factor, pitch, count, work, more_work)
    scale = -1 / (length * work[last])
    for row in range(last):
        entries = at(factor, row * pitch)
        for base in range(0, count, lanes(factor)):
            keep_rolled()
            store(entries, base, multiply_add(scale * work[row], load(more_work, base), load(entries, base)))
        entries[slot] = entries[last]
        entries[last] = 0
