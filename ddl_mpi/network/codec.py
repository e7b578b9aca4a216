"""Coding numbers with few bits each.

A message is a run of sections. Each row of a section has a one-byte scale, and its values are rounded to
even steps within that. A row that is zero, or within the dead band, costs only that byte.
"""

from typing import Any, NamedTuple

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel, kernel

MAX_BITS = 24

_PREFIX = 3  # bytes before a section's scales: its bits, and its largest scale
_STEPS_PER_OCTAVE = 4
LOWEST_EXPONENT = -150 * _STEPS_PER_OCTAVE
_SCALES = 2 ** (np.arange(LOWEST_EXPONENT, -LOWEST_EXPONENT) / _STEPS_PER_OCTAVE)  # all of float32's range
_ROUNDING = 1 + 2e-6  # so that a decoded peak gets its own scale again
_GOLDEN = 2654435769  # multiples of it, modulo 2**32, are evenly spread dithers


class Section(NamedTuple):
    """With no `bits`, the values are sent as they are."""

    rows: int
    columns: int
    bits: int = 0


@exact_kernel
def _scale(exponent: int) -> float:
    """Within the table, whatever a damaged message says: kernels check no bounds."""
    return _SCALES[min(max(exponent - LOWEST_EXPONENT, 0), len(_SCALES) - 1)]


@exact_kernel
def _exponent(peak: float) -> int:
    """Of the least scale that holds `peak`. A logarithm would take as long as coding the row."""
    octave = (np.float64(peak).view(np.int64) >> 52) - 1023
    exponent = first = _STEPS_PER_OCTAVE * octave
    for step in range(_STEPS_PER_OCTAVE):
        exponent += peak > _ROUNDING * _scale(first + step)
    return int(exponent)


@exact_kernel
def _middle(bits: int) -> float:
    """The code of zero. One code goes unused, so that small values are not rounded away from it."""
    return (1 << bits - 1) - 1.0


@kernel
def _peak(words: np.ndarray) -> float:
    """Of float32 values, given as bit patterns. Magnitudes order like those, whose maximum vectorises."""
    largest = np.int32(0)
    for word in range(len(words)):
        largest = max(largest, np.int32(words[word] & np.int32(0x7FFFFFFF)))
    return np.float64(np.int32(largest).view(np.float32))


@kernel
def _encode_section(
    change: np.ndarray, columns: int, bits: int, dead_band: float, dither: int, out: np.ndarray
) -> int:
    rows, words = len(change) // columns, change.view(np.int32)
    exponents, top = np.empty(rows, np.int64), -(2**15)
    for row in range(rows):
        peak = _peak(words[row * columns : (row + 1) * columns])
        is_sent = dead_band < peak < np.inf
        exponents[row] = _exponent(peak) if is_sent else -(2**16)
        top = max(top, exponents[row])
    out[0], out[1], out[2] = bits, top & 255, top >> 8 & 255
    codes, count = np.zeros(len(change) + 8, np.int32), 0
    middle = np.float32(_middle(bits))
    for row in range(rows):
        out[_PREFIX + row] = max(0, 255 - (top - exponents[row]))
        if out[_PREFIX + row]:
            factor = np.float32(middle / _scale(exponents[row]))
            values, slots = change[row * columns : (row + 1) * columns], codes[count : count + columns]
            phase = np.uint32(dither + count * _GOLDEN)
            for column in range(columns):
                draw = np.uint32(phase + np.uint32(column) * np.uint32(_GOLDEN)) >> np.uint32(8)
                shift = np.float32(np.int32(draw)) * np.float32(2.0**-24) if dither else np.float32(0.5)
                slots[column] = np.int32(
                    min(max(values[column] * factor + middle + shift, np.float32(0)), middle + middle)
                )
            count += columns
    # Each bit of the codes forms a plane of its own, so that packing vectorises at any width.
    length = -(-count // 8)
    for bit in range(bits):
        plane = out[_PREFIX + rows + bit * length :][:length]
        plane[:] = 0
        for place in range(8):
            part = codes[place * length :][:length]
            for byte in range(length):
                plane[byte] |= np.uint8((part[byte] >> np.int32(bit) & np.int32(1)) << np.int32(place))
    return _PREFIX + rows + bits * length


@exact_kernel
def _add_section(data: np.ndarray, columns: int, values: np.ndarray) -> int:
    rows, bits, top = len(values) // columns, np.int64(data[0]), np.int64(np.int16(data[1] + 256 * data[2]))
    length = -(-np.count_nonzero(data[_PREFIX : _PREFIX + rows]) * columns // 8)
    codes = np.zeros(8 * length, np.int32)
    for bit in range(bits):
        plane = data[_PREFIX + rows + bit * length :][:length]
        for place in range(8):
            part = codes[place * length :][:length]
            for byte in range(length):
                part[byte] |= np.int32(
                    (np.int32(plane[byte]) >> np.int32(place) & np.int32(1)) << np.int32(bit)
                )
    count, middle = 0, np.float32(_middle(bits))
    for row in range(rows):
        if data[_PREFIX + row]:
            step = np.float32(_scale(top - 255 + data[_PREFIX + row]) / middle)
            target, slots = values[row * columns : (row + 1) * columns], codes[count : count + columns]
            for column in range(columns):
                target[column] += (np.float32(slots[column]) - middle) * step
            count += columns
    return int(_PREFIX + rows + bits * length)


@kernel
def encode_change(
    values: np.ndarray,
    reference: np.ndarray,
    sections: np.ndarray,
    extra_bits: int,
    dead_band: float,
    dither: int,
    out: np.ndarray,
) -> int:
    """Write the difference of two flat arrays, and return its bytes. The dead band is the first section's."""
    first = size = 0
    for section in range(len(sections)):
        count, bits = sections[section, 0] * sections[section, 1], sections[section, 2]
        new, old = values[first : first + count], reference[first : first + count]
        if bits:
            change = np.empty(count, np.float32)
            for place in range(count):
                change[place] = new[place] - old[place]
            bits = min(MAX_BITS, bits + extra_bits * (section == 0))
            band = dead_band * (section == 0)
            size += _encode_section(change, sections[section, 1], bits, band, dither, out[size:])
        else:
            for byte in new.view(np.uint8):
                out[size], size = byte, size + 1
        first += count
    return size


@exact_kernel
def add_change(data: np.ndarray, sections: np.ndarray, values: np.ndarray) -> None:
    """Bring a reference up to date. Sender and receiver both do this, and get the same bits."""
    first = size = 0
    for section in range(len(sections)):
        part = values[first : first + sections[section, 0] * sections[section, 1]]
        if sections[section, 2]:
            size += _add_section(data[size:], sections[section, 1], part)
        else:
            room = part.view(np.uint8)
            for byte in range(len(room)):
                room[byte], size = data[size], size + 1
        first += len(part)


class Quantiser:
    """A codec for flat arrays made of these sections. Changes must lie within the range of float32.

    Rows of the first section are left out while they change by no more than `dead_band`.
    """

    def __init__(self, *sections: Section, dead_band: float = 0.0, dtype: Any = np.float32) -> None:
        self.sections = np.array(
            [section for section in sections if section.rows * section.columns], np.int64
        )
        self.dead_band, self.dtype = dead_band, np.dtype(dtype)
        rows, columns, bits = self.sections.T
        self.length = int(rows @ columns)
        coded = _PREFIX + rows + MAX_BITS * -(-rows * columns // 8)
        self.capacity = int(np.where(bits, coded, rows * columns * self.dtype.itemsize).sum())

    def encode(self, values: np.ndarray, extra_bits: int = 0, dither: int = 0) -> bytes:
        """`extra_bits` are for the first section. With a random `dither`, rounding has no bias."""
        flat, out = np.ascontiguousarray(values, self.dtype).reshape(-1), np.empty(self.capacity, np.uint8)
        size = encode_change(
            flat, np.zeros_like(flat), self.sections, extra_bits, self.dead_band, dither, out
        )
        return out[:size].tobytes()

    def decode(self, payload: bytes) -> np.ndarray:
        values = np.zeros(self.length, self.dtype)
        add_change(np.frombuffer(bytearray(payload), np.uint8), self.sections, values)
        return values
