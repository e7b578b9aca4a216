"""Products with a dictionary that is packed for the purpose.

The unit atoms lie in panels of one block's width: `panels[panel, feature, lane]`, padded with zero atoms.
Each product is one chain of multiply-adds in feature order, so its bits depend on the two vectors alone,
not on the batch, the thread or the address. BLAS promises none of that.
"""

import math
from typing import Any

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.simd import (
    SQUARE,
    Pointer,
    aligned,
    at,
    copy,
    full,
    if_greater,
    keep_rolled,
    lane_numbers,
    lanes,
    like,
    load,
    multiply_add,
    pointer,
    store,
    total,
    transpose,
)

TILE_ROWS = 6
_SAFE_ENERGY = 2.0**40  # within this factor of 1, no square that matters leaves float32's range
_MIRROR_FROM = 32  # features; with fewer, computing a Gram entry is quicker than copying it
GRAM_ROWS = 64  # computed together: a whole number of blocks


@exact_kernel
def pack(atoms: np.ndarray, packed: np.ndarray, gains: np.ndarray, scratch: np.ndarray) -> bool:
    """Fill the panels with the atoms made unit, and `gains` with the factors that did it.

    Returns whether every factor is finite. `scratch` holds SQUARE atoms in whole blocks, and a cache line.
    """
    n_atoms, n_features = atoms.shape
    panels, rows, gain = aligned(pointer(packed)), aligned(pointer(scratch)), pointer(gains)
    width = lanes(panels)
    stride, finite = (n_features + width - 1) & -width, True
    last_panel = at(panels, ((n_atoms - 1) & -width) * n_features)
    for feature in range(n_features):
        keep_rolled()
        store(last_panel, feature * width, full(like(panels, 0)))
    for first in range(0, n_atoms, SQUARE):
        for atom in range(first, first + SQUARE):
            row, factor = at(rows, (atom - first) * stride), like(rows, 0)
            if atom < n_atoms:
                copy(row, at(pointer(atoms), atom * n_features), n_features)
                energy, scale = rescale(row, n_features)
                factor = like(row, 1 / math.sqrt(energy) if energy else 0.0)
                gain[atom] = factor * scale
                finite &= energy < math.inf and gain[atom] < math.inf
            for base in range(0, n_features, width):
                keep_rolled()
                store(row, base, _head(row, base, n_features if factor else 0) * factor)
        _turn(at(panels, column_of(first, n_features, width)), width, rows, stride, SQUARE, n_features)
    return finite


@inlined
def _turn(
    target: Pointer, target_stride: int, source: Pointer, source_stride: int, n_rows: int, n_columns: int
) -> None:
    """Write the transpose of an n_rows x n_columns `source`."""
    if n_rows < SQUARE or n_columns < SQUARE:
        for row in range(n_rows):
            for column in range(n_columns):
                keep_rolled()
                target[column * target_stride + row] = source[row * source_stride + column]
        return
    # The last square of each side overlaps the one before.
    for j in range(0, n_columns, SQUARE):
        column = j if j + SQUARE < n_columns else n_columns - SQUARE
        for i in range(0, n_rows, SQUARE):
            keep_rolled()
            row = i if i + SQUARE < n_rows else n_rows - SQUARE
            corner = at(source, row * source_stride + column)
            transpose(at(target, column * target_stride + row), target_stride, corner, source_stride)


@inlined
def _head(row: Pointer, base: int, length: int) -> Any:
    """The block at `base`, with zeros for what lies beyond the row's end, which is read and may be junk."""
    return if_greater(lane_numbers(row), length - base - 1, 0, load(row, base))


@inlined
def copy_atom(target: Pointer, panels: Pointer, atom: int, n_features: int) -> None:
    column = at(panels, column_of(atom, n_features, lanes(panels)))
    for feature in range(n_features):
        keep_rolled()
        target[feature] = column[feature * lanes(panels)]


@inlined
def column_of(atom: int, n_features: int, width: int) -> int:
    """Where an atom's first feature lies in the panels. The next lies `width` further."""
    return (atom & -width) * n_features + (atom & (width - 1))


@inlined
def rescale(row: Pointer, length: int) -> tuple[float, float]:
    """Scale a huge or tiny row in place by a power of two. Returns its new squared norm, and the factor.

    The norm is not finite if the row is not. A block's worth of memory must follow the row.
    """
    squares = full(like(row, 0))
    for first in range(0, length, lanes(row)):
        keep_rolled()
        block = _head(row, first, length)
        squares = multiply_add(block, block, squares)
    energy = total(squares) * 1.0  # in double precision from here on
    if 1 / _SAFE_ENERGY < energy < _SAFE_ENERGY:
        return energy, 1.0
    peak = 0.0
    for feature in range(length):
        keep_rolled()
        if abs(row[feature]) > peak:
            peak = abs(row[feature])
    exponent = -math.frexp(peak)[1]
    scale, energy = math.ldexp(1.0, exponent if exponent < 1000 else 1000), 0.0
    for feature in range(length):
        keep_rolled()
        scaled = row[feature] * scale
        row[feature] = scaled
        energy += scaled * scaled
    return energy, scale


@inlined
def restored(code: Pointer, weight: float, gain: float, unscale: float, epsilon: float) -> float:
    """A unit atom's weight in a rescaled sample, as the given atom's in the given sample."""
    value = weight * (gain * unscale)
    if gain < epsilon and weight != 0 and like(code, value * epsilon) == 0:
        return math.nan  # a huge atom's share would vanish in underflow
    return value


@inlined
def multiply(
    rows: Pointer, n_rows: int, n_features: int, panels: Pointer, n_atoms: int, out: Pointer, stride: int
) -> None:
    """out[row * stride + atom] = the product of a row with an atom, in whole panels up to `n_atoms`."""
    span = 4 * lanes(panels)
    done = n_atoms & -span if n_rows <= 2 else 0
    for base in range(0, done, span):
        for row in range(n_rows):
            keep_rolled()
            results = at(out, row * stride + base)
            _multiply_four_panels(
                at(rows, row * n_features), n_features, at(panels, base * n_features), results
            )
    for base in range(done, n_atoms, lanes(panels)):
        panel = at(panels, base * n_features)
        for first in range(0, n_rows, TILE_ROWS):
            tile, results = at(rows, first * n_features), at(out, first * stride + base)
            if first + 1 < n_rows:
                _multiply_tile(tile, n_rows - first - 1, n_features, panel, results, stride)
            else:
                sums = full(like(panel, 0))
                for feature in range(n_features):
                    keep_rolled()
                    sums = multiply_add(tile[feature], load(panel, feature * lanes(panel)), sums)
                store(results, 0, sums)


@inlined
def _multiply_four_panels(row: Pointer, n_features: int, panels: Pointer, out: Pointer) -> None:
    """With one panel, a lone row would wait for each multiply-add to end."""
    width = lanes(panels)
    size = width * n_features
    s0 = s1 = s2 = s3 = full(like(panels, 0))
    for feature in range(n_features):
        keep_rolled()
        blocks, value = at(panels, feature * width), row[feature]
        s0 = multiply_add(value, load(blocks, 0), s0)
        s1 = multiply_add(value, load(blocks, size), s1)
        s2 = multiply_add(value, load(blocks, 2 * size), s2)
        s3 = multiply_add(value, load(blocks, 3 * size), s3)
    store(out, 0, s0)
    store(out, width, s1)
    store(out, 2 * width, s2)
    store(out, 3 * width, s3)


@inlined
def _multiply_tile(
    x0: Pointer, last: int, n_features: int, panel: Pointer, out: Pointer, stride: int
) -> None:
    """Six rows' sums stay in registers. A tile of two to five rows repeats its `last`."""
    r2 = 1 + (last > 1)
    r3 = r2 + (last > 2)
    r4 = r3 + (last > 3)
    r5 = r4 + (last > 4)
    x1, x2, x3 = at(x0, n_features), at(x0, r2 * n_features), at(x0, r3 * n_features)
    x4, x5 = at(x0, r4 * n_features), at(x0, r5 * n_features)
    s0 = s1 = s2 = s3 = s4 = s5 = full(like(panel, 0))
    for feature in range(n_features):
        block = load(panel, feature * lanes(panel))
        s0 = multiply_add(x0[feature], block, s0)
        s1 = multiply_add(x1[feature], block, s1)
        s2 = multiply_add(x2[feature], block, s2)
        s3 = multiply_add(x3[feature], block, s3)
        s4 = multiply_add(x4[feature], block, s4)
        s5 = multiply_add(x5[feature], block, s5)
    store(out, 0, s0)
    store(out, stride, s1)
    store(out, r2 * stride, s2)
    store(out, r3 * stride, s3)
    store(out, r4 * stride, s4)
    store(out, r5 * stride, s5)


@exact_kernel
def fill_gram(
    packed: np.ndarray,
    n_features: int,
    padded: int,
    scratch: np.ndarray,
    matrix: np.ndarray,
    stride: int,
    first: int,
    stop: int,
) -> None:
    """Fill the share of the Gram matrix that belongs to atoms `first` to `stop`; shares do not overlap.

    Both are multiples of GRAM_ROWS, or `padded`. `scratch` holds GRAM_ROWS atoms.
    """
    panels, gram, rows = aligned(pointer(packed)), aligned(pointer(matrix)), pointer(scratch)
    width, mirrored = lanes(panels), n_features >= _MIRROR_FROM
    for top in range(first, stop, GRAM_ROWS):
        bottom = top + GRAM_ROWS if top + GRAM_ROWS < stop else stop
        for base in range(top, bottom, width):
            _turn(
                at(rows, (base - top) * n_features),
                n_features,
                at(panels, base * n_features),
                width,
                n_features,
                width,
            )
        multiply(
            rows,
            bottom - top,
            n_features,
            panels,
            bottom if mirrored else padded,
            at(gram, top * stride),
            stride,
        )
        if mirrored:
            _turn(at(gram, top), stride, at(gram, top * stride), stride, bottom - top, top)
