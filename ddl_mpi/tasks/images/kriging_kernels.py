"""The inner loops of kriging. A tile is guessed within a square window that reaches beyond it."""

import math

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.simd import Pointer, aligned, at, full, lanes, load, multiply_add, pointer, store

REACH = 32  # from a tile's centre, for its rim
GUESSED = 14  # from a tile's centre, so that neighbours overlap
POINTS = 180  # of the rim, at most

_SIDE, _FIRST = 2 * REACH, REACH - GUESSED
_LAGS = 2 * _SIDE  # along a side of the table of covariances
_NO_LAG = _SIDE * _LAGS + _SIDE
_ROW = 192  # of the system: whole blocks that hold the points, and then up to three channels
_GUESS_ROW = 32  # whole blocks that hold a row of guesses
_SCRATCH = _LAGS * _LAGS + (POINTS + 5) * _ROW + 8
_NUGGET = 1e-3
# Kriging's share against the first fill, by the squared depth into a gap. Far inside, the rim tells nothing.
_DEEPEST = 28
_SHARES = np.interp(np.sqrt(np.arange(_DEEPEST**2 + 1)), (1, 3, 16, _DEEPEST), (0.5, 0.9, 0.9, 0))


def squared_distances(reach: int) -> np.ndarray:
    """From the centre of a square."""
    return np.square(np.indices((2 * reach, 2 * reach)) - (reach - 0.5)).sum(axis=0)


_NEAREST_FIRST = np.argsort(squared_distances(REACH), axis=None, kind="stable")
_OVERLAP = np.exp(-squared_distances(GUESSED) / (2 * 6**2))


def add_guesses(
    strip: np.ndarray,
    gaps: np.ndarray,
    rims: np.ndarray,
    lefts: np.ndarray,
    covariances: np.ndarray,
    sums: np.ndarray,
) -> None:
    """For the windows that begin at `lefts`, add weighted changes for the gaps, and their weights.

    Each window has a rim, and a periodic table of covariances by lag. `sums` has the guessed rows only.
    """
    scratch = np.zeros(_SCRATCH), np.empty((3, POINTS), np.int64), np.empty((_SIDE, _SIDE), np.int32)
    tables = _NEAREST_FIRST, _OVERLAP, _SHARES
    windows = map(np.ascontiguousarray, (strip, gaps, rims.view(np.uint8)))
    _add_guesses(*windows, lefts, covariances, *tables, *scratch, sums)


@exact_kernel
def _add_guesses(
    strip: np.ndarray,
    gaps: np.ndarray,
    rims: np.ndarray,
    lefts: np.ndarray,
    covariances: np.ndarray,
    nearest_first: np.ndarray,
    overlap: np.ndarray,
    shares: np.ndarray,
    floats: np.ndarray,
    points: np.ndarray,
    depths: np.ndarray,
    sums: np.ndarray,
) -> None:
    channels = strip.shape[2]
    table = aligned(pointer(floats))
    system = at(table, _LAGS * _LAGS)
    weights = at(system, POINTS * _ROW)  # a row for each channel
    means, guesses = at(weights, 3 * _ROW), at(weights, 4 * _ROW)
    rows, columns, offsets = pointer(points), at(pointer(points), POINTS), at(pointer(points), 2 * POINTS)
    for tile in range(len(lefts)):
        left, count = lefts[tile], 0
        for place in nearest_first:
            rows[count], columns[count] = place // _SIDE, place % _SIDE
            offsets[count] = rows[count] * _LAGS + columns[count]
            count += rims[rows[count], left + columns[count]]
            if count == POINTS:
                break
        _unroll(table, at(pointer(covariances), tile * covariances.shape[1] ** 2), covariances.shape[1])
        for point in range(count):
            lagged, equation = at(table, _NO_LAG - offsets[point]), at(system, point * _ROW)
            for other in range(point, count):
                equation[other] = lagged[offsets[other]]
            equation[point] += _NUGGET
        for channel in range(channels):
            total = 0.0
            for point in range(count):
                total += strip[rows[point], left + columns[point], channel]
            means[channel] = total / count
            for point in range(count):
                value = strip[rows[point], left + columns[point], channel]
                system[point * _ROW + count + channel] = value - means[channel]
        _solve(system, count, channels, weights)

        _vertical_depths(pointer(depths), at(pointer(rims), left), rims.shape[1])
        for row in range(_FIRST, _SIDE - _FIRST):
            _guess_row(guesses, at(table, _NO_LAG + row * _LAGS + _FIRST), offsets, weights, count)
            for column in range(_FIRST, _SIDE - _FIRST):
                if gaps[row, left + column]:
                    weight = overlap[row - _FIRST, column - _FIRST]
                    share = weight * shares[_squared_depth(at(pointer(depths), row * _SIDE), column)]
                    for channel in range(channels):
                        guess = means[channel] + guesses[channel * _GUESS_ROW + column - _FIRST]
                        change = guess - strip[row, left + column, channel]
                        sums[row - _FIRST, left + column, channel] += share * change
                    sums[row - _FIRST, left + column, channels] += weight


@inlined
def _unroll(table: Pointer, periodic: Pointer, period: int) -> None:
    """Then any lag within a window is one difference of flat positions. The constant frees the mean."""
    constant = 10 * periodic[0]
    for row in range(_LAGS):
        source = at(periodic, (row - _SIDE) % period * period)
        for base in range(0, _SIDE, lanes(table)):
            store(table, row * _LAGS + base, load(source, period - _SIDE + base) + constant)
            store(table, row * _LAGS + _SIDE + base, load(source, base) + constant)


@inlined
def _solve(system: Pointer, count: int, channels: int, solutions: Pointer) -> None:
    """By Cholesky's method, on the upper triangle. The right-hand sides follow it as further columns."""
    width = lanes(system)
    for row in range(count):
        equation, first = at(system, row * _ROW), row & -width
        for base in range(first, count + channels, width):
            taken = full(0.0)
            for earlier in range(row):
                taken = multiply_add(system[earlier * _ROW + row], load(system, earlier * _ROW + base), taken)
            store(equation, base, multiply_add(-1.0, taken, load(equation, base)))
        scale = 1 / math.sqrt(equation[row])
        for base in range(first, count + channels, width):
            store(equation, base, load(equation, base) * scale)
        # Lanes outside the triangle are computed too. Zeros there cannot grow from tile to tile.
        for column in range(first, row):
            equation[column] = 0
        for column in range(count + channels, (count + channels + width - 1) & -width):
            equation[column] = 0
    for channel in range(channels):
        solution = at(solutions, channel * _ROW)
        for row in range(count):
            solution[row] = system[row * _ROW + count + channel]
        for row in range(count - 1, -1, -1):
            value = solution[row] = solution[row] / system[row * _ROW + row]
            for earlier in range(row):
                solution[earlier] -= value * system[earlier * _ROW + row]


@inlined
def _guess_row(guesses: Pointer, lagged: Pointer, offsets: Pointer, weights: Pointer, count: int) -> None:
    """For three channels, which take no longer than one."""
    for base in range(0, _GUESS_ROW, lanes(lagged)):
        first = second = third = full(0.0)
        for point in range(count):
            block = load(lagged, base - offsets[point])
            first = multiply_add(weights[point], block, first)
            second = multiply_add(weights[_ROW + point], block, second)
            third = multiply_add(weights[2 * _ROW + point], block, third)
        store(guesses, base, first)
        store(guesses, _GUESS_ROW + base, second)
        store(guesses, 2 * _GUESS_ROW + base, third)


@inlined
def _vertical_depths(depths: Pointer, rim: Pointer, stride: int) -> None:
    """How far each pixel of a window is from the rim within its column."""
    for row in range(_SIDE):
        for column in range(_SIDE):
            above = depths[(row - 1) * _SIDE + column] if row else _DEEPEST
            depths[row * _SIDE + column] = 0 if rim[row * stride + column] else above + 1
    for place in range((_SIDE - 1) * _SIDE - 1, -1, -1):
        if depths[place + _SIDE] < depths[place]:
            depths[place] = depths[place + _SIDE] + 1


@inlined
def _squared_depth(depths: Pointer, column: int) -> int:
    """From the rim in any direction, given a row's vertical depths."""
    least, step = _DEEPEST**2, 0
    while step * step < least:
        for other in (column - step, column + step):
            if 0 <= other < _SIDE and depths[other] ** 2 + step * step < least:
                least = depths[other] ** 2 + step * step
        step += 1
    return least
