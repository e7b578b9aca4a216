"""The kernel of the lasso, of non-negative OMP, and of OMP with missing values.

It is Goldfarb and Idnani's active-set method. The atom whose correlation exceeds its penalty most comes in.
Its weight grows, while the active atoms make way so as to stay optimal, until it is optimal too; an atom
whose weight reaches zero on the way leaves. That also exchanges atoms that depend on each other. With no
penalty and one sign it is non-negative OMP, and if no atom ever leaves it is OMP.

Active atoms are taken with their signs, so that their weights are positive.
"""

import math

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, inlined
from ddl_mpi.sparse.inverse_factor import append, dot, project, remove
from ddl_mpi.sparse.products import copy_atom, multiply, rescale, restored
from ddl_mpi.sparse.simd import (
    BLOCK_BYTES,
    LINE_BYTES,
    Pointer,
    aligned,
    at,
    copy,
    full,
    if_greater,
    keep_largest,
    keep_rolled,
    lanes,
    largest,
    like,
    load,
    multiply_add,
    place_of_largest,
    pointer,
    store,
)

# In units of the precision's epsilon:
_TINY_PIVOT = 4  # an atom with less of its squared norm outside the active atoms' span depends on them
_NOISE = 8  # rounding in a correlation or in the squared error, relative to the sample

_FAINT = 1e-3  # OMP passes over an atom with less energy on the known features than this of the best one's
_MOST_ENTRIES = 50  # per slot. Each entry lowers the objective, so only rounding could go on for so long
_LANES = BLOCK_BYTES // 8


def workspace(
    dtype: np.dtype, n_features: int, stride: int, slots: int, batch: int
) -> tuple[np.ndarray, ...]:
    """The scratch arrays that `solve` divides up. A short code touches little of them."""
    pitch = (slots // _LANES + 1) * _LANES + LINE_BYTES // 8
    floats = (batch + slots + 5) * stride + (batch + 1) * n_features + pitch + BLOCK_BYTES
    return np.empty(floats, dtype), np.empty((4, pitch), np.intp), np.empty((slots + 7) * pitch + 3 * batch)


@exact_kernel
def solve(
    samples: np.ndarray,
    packed: np.ndarray,
    gains: np.ndarray,
    matrix: np.ndarray,
    stride: int,
    alphas: np.ndarray,
    relative: bool,
    greedy: bool,
    positive: bool,
    allow_missing: bool,
    max_error: float,
    epsilon: float,
    batch: int,
    floats: np.ndarray,
    integers: np.ndarray,
    doubles: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill zeroed codes. `greedy` is OMP, for which the samples' `alphas` are zero.

    A `relative` alpha is that for a unit sample and unit atoms. Gram rows are computed as they are needed if
    `matrix` is empty, and for a sample with gaps.
    """
    n_samples, n_features = samples.shape
    n_atoms, slots, pitch = gains.shape[0], indices.shape[1], integers.shape[1]
    panels, gram, gain = aligned(pointer(packed)), aligned(pointer(matrix)), pointer(gains)
    padded = (n_atoms + lanes(panels) - 1) & -lanes(panels)
    noise, keeps_signs = _NOISE * epsilon, positive or not greedy

    products = aligned(pointer(floats))
    correlations = at(products, batch * stride)
    penalties, merits = at(correlations, stride), at(correlations, 2 * stride)
    own_rows = at(correlations, 3 * stride)
    factors = at(own_rows, (slots + 1) * stride)
    atom = at(factors, pitch)
    signals = at(atom, n_features)
    # By slot; the atom that is coming in has the one after the active atoms'.
    members = pointer(integers)
    offsets, places, leavers = at(members, pitch), at(members, 2 * pitch), at(members, 3 * pitch)
    weights = aligned(pointer(doubles))
    signs, overlaps, projection = at(weights, pitch), at(weights, 2 * pitch), at(weights, 3 * pitch)
    work, factor = at(weights, 4 * pitch), at(weights, 5 * pitch)
    energies = at(factor, (slots + 1) * pitch)
    scales, n_known = at(energies, batch), at(energies, 2 * batch)
    for slot in range(pitch):
        weights[slot] = overlaps[slot] = 0
        places[slot] = slot * stride
    for other in range(n_atoms, padded):
        penalties[other] = 0

    for first in range(0, n_samples, batch):
        n_rows = batch if first + batch < n_samples else n_samples - first
        copy(signals, at(pointer(samples), first * n_features), n_rows * n_features)
        for row in range(n_rows):
            signal = at(signals, row * n_features)
            n_known[row] = _clear_gaps(signal, signal, n_features) if allow_missing else n_features
            energies[row], scales[row] = rescale(signal, n_features)
        multiply(signals, n_rows, n_features, panels, padded, products, stride)

        for row in range(n_rows):
            sample, energy, scale = (
                at(pointer(samples), (first + row) * n_features),
                energies[row],
                scales[row],
            )
            code, start = at(pointer(values), (first + row) * slots), at(products, row * stride)
            if not energy < math.inf:
                code[0] = math.nan
                continue
            has_gaps, room = n_known[row] < n_features, min(slots, int(n_known[row]))
            has_gram = matrix.shape[0] > 0 and not has_gaps
            rows = gram if has_gram else own_rows
            alpha = pointer(alphas)[first + row]
            alpha *= math.sqrt(energy * n_known[row] / n_features) if relative else scale
            for other in range(n_atoms):
                penalties[other] = alpha if relative else alpha * gain[other]
            if has_gaps:
                _inverse_norms(sample, n_features, panels, padded, _FAINT if greedy else 0.0, merits)
            else:
                for other in range(padded):
                    merits[other] = 1
            excess, floor = energy - max_error * scale * scale, noise * math.sqrt(energy)
            excess = excess + noise * energy if excess > 0 else 0.0

            count = n_leavers = 0
            for _ in range(_MOST_ENTRIES * room):
                if greedy and (count == room or excess <= 0):
                    break
                for slot in range(count):
                    factors[slot] = -weights[slot] * signs[slot]
                best = _most_violated(
                    start, rows, offsets, factors, count, correlations, penalties, merits, padded, positive
                )
                # OMP is optimal on all the atoms that it had before it looks at a new one.
                for leaver in range(n_leavers):
                    keep_rolled()
                    if correlations[leavers[leaver]] * merits[leavers[leaver]] > 2 * floor:
                        best = leavers[leaver]
                        break
                else:
                    n_leavers = 0
                sign = 1.0 if positive else math.copysign(1.0, correlations[best])
                if not (sign * correlations[best] - penalties[best]) * merits[best] > floor:
                    break

                offset = best * stride if has_gram else places[count]
                gram_row = at(rows, offset)
                if not has_gram:
                    copy_atom(atom, panels, best, n_features)
                    if has_gaps:
                        _clear_gaps(atom, sample, n_features)
                    multiply(atom, 1, n_features, panels, padded, gram_row, stride)
                for slot in range(count):
                    keep_rolled()
                    overlaps[slot] = gram_row[members[slot]] * signs[slot] * sign
                square, weight = gram_row[best] * 1.0, 0.0
                penalty = alpha if relative else alpha * gain[best]
                violation = sign * start[best] - penalty - dot(overlaps, weights, count)
                if not violation * merits[best] > floor:
                    break

                while True:
                    pivot = square - project(factor, pitch, count, overlaps, work, projection)
                    least = _TINY_PIVOT * epsilon * square * (1 + dot(projection, projection, count))
                    is_dependent = not pivot > least
                    pivot = least if is_dependent else pivot
                    step = violation / pivot
                    leaving = _first_to_vanish(weights, projection, count, step) if keeps_signs else -1
                    if leaving >= 0:
                        step = weights[leaving] / projection[leaving]
                    elif count == room or (is_dependent and not keeps_signs):
                        break
                    _make_way(weights, projection, count, step, 0.0 if keeps_signs else -math.inf)
                    weight += step
                    excess -= step * (2 * violation - step * pivot)
                    violation -= step * pivot
                    if leaving < 0:
                        break
                    remove(factor, pitch, count, leaving, work, projection)
                    gone = members[leaving]
                    merits[gone] = 1 / math.sqrt(rows[offsets[leaving] + gone]) if has_gaps else 1
                    if greedy and n_leavers < pitch:
                        leavers[n_leavers] = gone
                        n_leavers += 1
                    count -= 1
                    members[leaving], offsets[leaving] = members[count], offsets[count]
                    signs[leaving], overlaps[leaving] = signs[count], overlaps[count]
                    weights[leaving] = weights[count]
                    weights[count] = 0
                    freed = places[leaving]
                    places[leaving] = places[count]
                    places[count] = places[count + 1]
                    places[count + 1] = freed
                if count == room or (is_dependent and not keeps_signs):
                    break
                append(factor, pitch, count, projection, pivot)
                members[count], offsets[count], signs[count], weights[count] = best, offset, sign, weight
                merits[best] = 0
                count += 1

            for slot in range(count):
                keep_rolled()
                member = pointer(indices)[(first + row) * slots + slot] = members[slot]
                code[slot] = restored(code, weights[slot] * signs[slot], gain[member], 1 / scale, epsilon)
                weights[slot] = 0


@inlined
def _clear_gaps(row: Pointer, sample: Pointer, n_features: int) -> int:
    """Zero `row` where `sample` is NaN. Returns how many values are known."""
    known = 0
    for feature in range(n_features):
        is_known = sample[feature] == sample[feature]
        row[feature] = row[feature] if is_known else like(row, 0)
        known += is_known
    return known


@inlined
def _inverse_norms(
    sample: Pointer, n_features: int, panels: Pointer, padded: int, faint: float, out: Pointer
) -> None:
    """Of the atoms on the sample's known features, and zero for those that are `faint` there."""
    width, top = lanes(panels), full(like(panels, 0))
    for base in range(0, padded, width):
        squares = full(like(panels, 0))
        for feature in range(n_features):
            keep_rolled()
            block = load(panels, base * n_features + feature * width)
            squares = multiply_add(block * (sample[feature] == sample[feature]), block, squares)
        store(out, base, squares)
        top = if_greater(squares, top, squares, top)
    least = faint * largest(top) + 1e-30
    for other in range(padded):
        out[other] = like(out, 1) / math.sqrt(out[other]) if out[other] > least else like(out, 0)


@inlined
def _most_violated(
    start: Pointer,
    rows: Pointer,
    offsets: Pointer,
    factors: Pointer,
    count: int,
    correlations: Pointer,
    penalties: Pointer,
    merits: Pointer,
    padded: int,
    positive: bool,
) -> int:
    """Work out the residual's correlations afresh, so that no rounding builds up. Returns the next atom."""
    top = labels = full(like(start, 0))
    for base in range(0, padded, lanes(start)):
        columns, even = at(rows, base), load(start, base)
        odd = load(columns, offsets[0]) * factors[0] if count & 1 else full(like(start, 0))
        for slot in range(count & 1, count, 2):
            keep_rolled()
            even = multiply_add(factors[slot], load(columns, offsets[slot]), even)
            odd = multiply_add(factors[slot + 1], load(columns, offsets[slot + 1]), odd)
        correlation = even + odd
        store(correlations, base, correlation)
        strength = correlation if positive else abs(correlation)
        score = multiply_add(-1, load(penalties, base), strength) * load(merits, base)
        top, labels = keep_largest(if_greater(score, 0, score, 0), base, top, labels)
    return place_of_largest(top, labels)


@inlined
def _first_to_vanish(weights: Pointer, projection: Pointer, count: int, step: float) -> int:
    """The slot whose weight reaches zero first within `step`, or -1."""
    overshoot = full(0.0)
    for base in range(0, count, lanes(weights)):
        keep_rolled()
        overshoot = if_greater(load(projection, base) * step, load(weights, base), 1, overshoot)
    if not largest(overshoot):
        return -1
    top = labels = full(0.0)
    for base in range(0, count, lanes(weights)):
        keep_rolled()
        rate = load(projection, base) / load(weights, base)
        top, labels = keep_largest(if_greater(rate, 0, rate, 0), base, top, labels)
    return place_of_largest(top, labels)


@inlined
def _make_way(weights: Pointer, projection: Pointer, count: int, step: float, least: float) -> None:
    for base in range(0, count, lanes(weights)):
        keep_rolled()
        moved = multiply_add(-step, load(projection, base), load(weights, base))
        store(weights, base, if_greater(moved, least, moved, least))
