"""The inner loops that find similar patches and filter them together.

A group's patches are the columns of a matrix with rows of LINE values, so a row is whole blocks.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.simd import (
    SQUARE,
    Pointer,
    aligned,
    at,
    copy,
    full,
    if_greater,
    intrinsic,
    keep_rolled,
    lane_numbers,
    lanes,
    load,
    multiply_add,
    pointer,
    store,
    total,
    transpose,
)

LINE = 64  # floats: whole blocks on every processor, and the most patches in a group
_FAR = np.float32(1e30)
_FLAT = 0.6  # of the ridge: a pilot's group that varies less shows only the pilot's error
_CONDITION = np.float32(2e-6)  # of the Gram matrix's trace: the least ridge that float32 can invert


@exact_kernel
def find_similar(
    guide: np.ndarray,
    size: int,
    radius: int,
    rows: np.ndarray,
    columns: np.ndarray,
    distances: np.ndarray,
    groups: np.ndarray,
) -> None:
    """Fill each row of `groups` with the flat positions of one patch, then of those most like it nearby.

    `guide` is H x (W + LINE), in units of the noise. The window must hold a whole group.
    """
    height, stride = guide.shape
    width, count = stride - LINE, groups.shape[1]
    pixels, window = pointer(guide), aligned(pointer(distances))
    zero = full(np.float32(0))
    for group in range(len(groups)):
        row, column = rows[group], columns[group]
        lines, span = min(2 * radius + 1, height - size + 1), min(2 * radius + 1, width - size + 1)
        top = min(max(row - radius, 0), height - size + 1 - lines)
        left = min(max(column - radius, 0), width - size + 1 - span)
        for line in range(lines):
            for base in range(0, LINE, lanes(pixels)):
                # The nearer patch wins a tie.
                across = lane_numbers(pixels) + (base + left - column)
                away = multiply_add(across, across, full(np.float32((top + line - row) ** 2 + 1)))
                even, odd = away * 1e-4, zero
                for down in range(size if base < span else 0):
                    own = at(pixels, (row + down) * stride + column)
                    other = at(pixels, (top + line + down) * stride + left + base)
                    for step in range(size):
                        keep_rolled()
                        difference = load(other, step) + -own[step]
                        even, odd = odd, multiply_add(difference, difference, even)
                outside = lane_numbers(pixels) + (base + 1)
                store(window, line * LINE + base, if_greater(outside, span, _FAR, even + odd))
        window[(row - top) * LINE + column - left] = _FAR
        bound = _bound_of_least(window, lines * LINE, count - 1)
        groups[group, 0], found = row * width + column, 1
        for line in range(lines):
            for place in range(span):
                if window[line * LINE + place] < bound and found < count:
                    groups[group, found] = (top + line) * width + left + place
                    found += 1


@inlined
def _bound_of_least(values: Pointer, length: int, count: int) -> np.float32:
    """A number that `count` of the values are below, or more if they tie. By bisection of its logarithm."""
    low, high = np.float32(1e-5), np.float32(1e16)
    for _ in range(24):
        middle, below = np.sqrt(low * high), full(np.float32(0))
        for base in range(0, length, lanes(values)):
            below = if_greater(full(middle), load(values, base), below + 1, below)
        if total(below) == count:
            return middle
        low, high = (low, middle) if total(below) > count else (middle, high)
    return high


def filter_groups(
    noisy: np.ndarray, pilot: np.ndarray, size: int, groups: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sum of each group's Wiener estimate, and the weights at the patches' corners.

    With the centred patches of the pilot as the rows of X, and the noisy ones as those of Y, the estimate
    is Y - ridge (X X' + ridge I)^-1 Y. Where X is nearly zero, it is the mean patch.
    Pictures are H x W, and groups hold flat positions in them.
    """
    planes = np.zeros((4, noisy.size + SQUARE), np.float32)  # patches' rows are moved SQUARE values at a time
    planes[0, : noisy.size], planes[1, : noisy.size] = noisy.ravel(), pilot.ravel()
    scratch = np.zeros(LINE * (3 * (size + SQUARE) * size + 3 * SQUARE + LINE + 16), np.float32)
    corners = np.zeros(LINE, np.int64)
    _filter_groups(*planes, noisy.shape[1], size, groups, ridge, scratch, corners)
    sums, weights = planes[2:, : noisy.size].reshape(2, *noisy.shape)
    return sums, weights


@exact_kernel
def _filter_groups(
    noisy: np.ndarray,
    pilot: np.ndarray,
    sums: np.ndarray,
    corner_weights: np.ndarray,
    width: int,
    size: int,
    groups: np.ndarray,
    ridge: float,
    scratch: np.ndarray,
    members: np.ndarray,
) -> None:
    count, features, corners = groups.shape[1], size * size, pointer(members)
    length = (features + (size + 1) * SQUARE) * LINE
    clean = aligned(pointer(scratch))
    given, mixed, gram = at(clean, length), at(clean, 2 * length), at(clean, 3 * length)
    means = at(gram, LINE * LINE)
    weights, spare = at(means, 4 * LINE), at(means, 5 * LINE)
    for group in range(len(groups)):
        copy(corners, at(pointer(groups), group * count), count)
        _gather(clean, pointer(pilot), width, size, corners, spare)
        _gather(given, pointer(noisy), width, size, corners, spare)
        trace = _centre(clean, features, count, means)
        _centre(given, features, count, means)
        is_flat = trace < _FLAT * ridge
        if not is_flat:
            _multiply(gram, clean, 1, LINE, clean, LINE, features)
            for member in range(LINE):
                gram[member * LINE + member] += max(np.float32(ridge), _CONDITION * trace)
            _invert(gram, spare)
            _multiply(mixed, given, LINE, 1, gram, features, LINE)
        for member in range(count):
            # The estimate is a mix of the noisy patches. The less noise that keeps, the more it counts.
            kept = 0.0 if is_flat else 1 - ridge * gram[member * LINE + member]
            weights[member] = np.float32(1) / np.float32(kept + 2 / count)
            pointer(corner_weights)[corners[member]] += weights[member]
        for feature in range(features):
            for base in range(0, LINE, lanes(given)):
                place, estimate = feature * LINE + base, full(means[feature])
                if not is_flat:
                    estimate = estimate + multiply_add(-ridge, load(mixed, place), load(given, place))
                store(given, place, estimate * load(weights, base))
        _scatter(given, pointer(sums), width, size, corners, mixed)


@inlined
def _gather(
    matrix: Pointer, picture: Pointer, width: int, size: int, corners: Pointer, square: Pointer
) -> None:
    """What a square takes from beyond a patch's edge is overwritten by the next row of the patch."""
    for down in range(size):
        for across in range(0, size, SQUARE):
            pixels, rows = at(picture, down * width + across), at(matrix, (down * size + across) * LINE)
            for first in range(0, LINE, SQUARE):
                keep_rolled()
                for member in range(SQUARE):
                    copy(at(square, member * SQUARE), at(pixels, corners[first + member]), SQUARE)
                transpose(at(rows, first), LINE, square, SQUARE)


@inlined
def _scatter(
    matrix: Pointer, picture: Pointer, width: int, size: int, corners: Pointer, rows: Pointer
) -> None:
    """The inverse of `_gather`, but it adds."""
    for across in range(0, size, SQUARE):
        steps = min(SQUARE, size - across)
        for down in range(size):
            source = at(matrix, (down * size + across) * LINE)
            for first in range(0, LINE, SQUARE):
                keep_rolled()
                transpose(at(rows, (first * size + down) * SQUARE), size * SQUARE, at(source, first), LINE)
        for member in range(LINE):
            for down in range(size):
                keep_rolled()
                pixels = at(picture, corners[member] + down * width + across)
                _add_first(pixels, at(rows, (member * size + down) * SQUARE), steps)


@intrinsic
def _add_first(_: Any, target: Any, source: Any, count: Any) -> Any:
    """Add the first `count` of SQUARE floats at once. The others are written back as they were."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        line, places = ir.VectorType(ir.FloatType(), SQUARE), ir.VectorType(values[2].type, SQUARE)
        addresses = [builder.bitcast(start, line.as_pointer()) for start in values[:2]]
        before, added = (builder.load(address, align=1) for address in addresses)
        bound = builder.insert_element(places(None), values[2], ir.IntType(32)(0))
        bound = builder.shuffle_vector(bound, bound, ir.VectorType(ir.IntType(32), SQUARE)(None))
        is_wanted = builder.icmp_signed("<", places(list(range(SQUARE))), bound)
        builder.store(builder.select(is_wanted, builder.fadd(before, added), before), addresses[0], align=1)
        return context.get_dummy_value()

    return types.void(target, source, types.intp), generate


@inlined
def _centre(matrix: Pointer, features: int, count: int, means: Pointer) -> np.float32:
    """Subtract the mean patch, and clear the unused columns. Returns the sum of the squares."""
    squares = full(np.float32(0))
    for feature in range(features):
        row, values = at(matrix, feature * LINE), full(np.float32(0))
        for base in range(0, LINE, lanes(row)):
            values = values + if_greater(lane_numbers(row), count - base - 1, 0, load(row, base))
        mean = means[feature] = total(values) / np.float32(count)
        for base in range(0, LINE, lanes(row)):
            centred = if_greater(lane_numbers(row), count - base - 1, 0, load(row, base) + -mean)
            store(row, base, centred)
            squares = multiply_add(centred, centred, squares)
    return total(squares)


@inlined
def _multiply(
    product: Pointer, left: Pointer, down: int, across: int, right: Pointer, rows: int, inner: int
) -> None:
    """`down` and `across` are the strides of `left`. Four rows at a time share each load."""
    for row in range(0, rows, 4):
        for base in range(0, LINE, lanes(right)):
            first = second = third = fourth = full(np.float32(0))
            for index in range(inner):
                keep_rolled()
                block, factors = load(right, index * LINE + base), at(left, row * down + index * across)
                first = multiply_add(factors[0], block, first)
                second = multiply_add(factors[down], block, second)
                third = multiply_add(factors[2 * down], block, third)
                fourth = multiply_add(factors[3 * down], block, fourth)
            store(product, row * LINE + base, first)
            store(product, (row + 1) * LINE + base, second)
            store(product, (row + 2) * LINE + base, third)
            store(product, (row + 3) * LINE + base, fourth)


@inlined
def _invert(matrix: Pointer, factors: Pointer) -> None:
    """Gauss-Jordan in place, four pivots to a pass. A positive definite matrix needs no pivoting."""
    for top in range(0, LINE, 4):
        panel = at(matrix, top * LINE)
        for pivot in range(4):
            _eliminate_in_panel(panel, pivot, top + pivot, factors)
        for row in range(LINE):
            copy(at(factors, 4 * row), at(matrix, row * LINE + top), 4)
        for base in range(0, LINE, lanes(matrix)):
            away = abs(lane_numbers(matrix) + (base - top - 1.5))
            first, second = load(panel, base) * -1, load(panel, LINE + base) * -1
            third, fourth = load(panel, 2 * LINE + base) * -1, load(panel, 3 * LINE + base) * -1
            for other in range(top + 4, top + LINE):
                keep_rolled()
                row = other & (LINE - 1)
                own = at(factors, 4 * row)
                block = multiply_add(own[0], first, if_greater(away, 2, load(matrix, row * LINE + base), 0))
                block = multiply_add(own[2], third, multiply_add(own[1], second, block))
                store(matrix, row * LINE + base, multiply_add(own[3], fourth, block))


@inlined
def _eliminate_in_panel(panel: Pointer, pivot: int, column: int, factors: Pointer) -> None:
    inverse = np.float32(1) / panel[pivot * LINE + column]
    for row in range(4):
        factors[row] = -panel[row * LINE + column]
    for base in range(0, LINE, lanes(panel)):
        away = abs(lane_numbers(panel) + (base - column))
        scaled = if_greater(away, 0, load(panel, pivot * LINE + base), 1) * inverse
        for row in range(4):
            others = if_greater(away, 0, load(panel, row * LINE + base), 0)
            store(panel, row * LINE + base, multiply_add(factors[row], scaled, others))
        store(panel, pivot * LINE + base, scaled)
