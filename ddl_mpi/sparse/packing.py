"""Sparse codes as a compact string of bytes, such as a sensor would send, and back.

Values are rounded to whole multiples of a step. After a header come three runs of whole numbers, each in the
exponential Golomb code whose order suits it: how far each sample is short of the longest code, the gaps
between a sample's atoms, and the multiples. Bits are laid out plane by plane. A CRC-32 ends the string.
"""

import struct
import zlib
from numbers import Integral, Real
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from ddl_mpi.errors import InputError

DEFAULT_BITS = 8
MAX_BITS = 32

_MAGIC, _VERSION = b"DDLC", 1
# Then the samples, the atoms, the longest code, the step, bytes per value, whether signed, and three orders.
_HEADER = struct.Struct("<4sBIIIdB?3B")
_CHECKSUM_BYTES = 4


def pack_codes(codes: Any, *, bits: int | None = None, step: float | None = None) -> bytes:
    """Samples x atoms, dense or sparse. No value moves by more than half a step; those that become 0 go.

    Args:
        bits: Choose the step so that the largest value fits a whole number of so many bits. By default 8.
        step: The step itself, in the codes' units.
    """
    matrix = csr_array(codes, copy=True)
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf" or not np.isfinite(matrix.data).all():
        raise InputError("codes must be a samples x atoms matrix of finite real numbers")
    matrix.sum_duplicates()
    size, is_signed = 4 if matrix.dtype == np.float32 else 8, bool((matrix.data < 0).any())
    values = matrix.data.astype(np.float64)
    step = _step(float(np.abs(values).max(initial=0)), is_signed, bits, step)
    matrix.data = np.rint(values / step).astype(np.int64)
    matrix.eliminate_zeros()

    counts = np.diff(matrix.indptr)
    longest, firsts = int(counts.max(initial=0)), matrix.indptr[:-1][counts > 0]
    gaps = np.diff(matrix.indices, prepend=0) - 1
    gaps[firsts] = matrix.indices[firsts]
    multiples = np.abs(matrix.data) - 1
    runs = [longest - counts, gaps, 2 * multiples + (matrix.data < 0) if is_signed else multiples]
    orders = [_best_order(run) for run in runs]
    planes = [plane for run, order in zip(runs, orders, strict=True) for plane in _planes(run, order)]
    header = _HEADER.pack(_MAGIC, _VERSION, *matrix.shape, longest, step, size, is_signed, *orders)
    content = header + np.packbits(np.concatenate([np.empty(0, bool), *planes])).tobytes()
    return content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def unpack_codes(packed: bytes) -> csr_array:
    """The rounded codes that `pack_codes` wrote."""
    content, checksum = packed[:-_CHECKSUM_BYTES], int.from_bytes(packed[-_CHECKSUM_BYTES:], "little")
    if len(content) < _HEADER.size or content[:4] != _MAGIC or zlib.crc32(content) != checksum:
        raise InputError("these bytes are damaged, cut short, or not packed codes")
    _, version, n_samples, n_atoms, longest, step, size, is_signed, *orders = _HEADER.unpack_from(content)
    if version > _VERSION:
        raise InputError(f"the packed codes have format version {version}; upgrade ddl-mpi to read them")
    stream = _Bits(content[_HEADER.size :])
    counts = longest - stream.numbers(n_samples, orders[0])
    starts = np.concatenate([[0], np.cumsum(counts)])
    gaps, multiples = (stream.numbers(starts[-1], order) for order in orders[1:])
    places = np.concatenate([[0], np.cumsum(gaps + 1)])
    indices = places[1:] - 1 - places[starts[:-1]].repeat(counts)
    levels = (multiples // 2 + 1) * (1 - 2 * (multiples % 2)) if is_signed else multiples + 1
    values = (levels * step).astype(np.float32 if size == 4 else np.float64)
    matrix = csr_array((values, indices, starts), shape=(n_samples, n_atoms))
    matrix.check_format()
    return matrix


def check_rounding(bits: Any, step: Any) -> None:
    if bits is not None and step is not None:
        raise InputError("give the bits per value or the step, not both")
    if bits is not None and not (isinstance(bits, Integral) and 2 <= int(bits) <= MAX_BITS):
        raise InputError(f"the bits per value must be a whole number from 2 to {MAX_BITS}, not {bits!r}")
    if step is not None and not (isinstance(step, Real) and 0 < float(step) < np.inf):
        raise InputError(f"the step must be a number above 0, not {step!r}")


def _step(peak: float, is_signed: bool, bits: int | None, step: float | None) -> float:
    check_rounding(bits, step)
    if step is None:
        return peak / (2 ** (int(bits or DEFAULT_BITS) - is_signed) - 1) or 1.0
    if peak / 2**MAX_BITS > step:
        raise InputError(f"a step of {step:g} needs over {MAX_BITS} bits for the value {peak:g}")
    return float(step)


def _best_order(numbers: np.ndarray) -> int:
    some = numbers[:: 1 + len(numbers) // 2**16].astype(np.int64)
    orders = range(int(some.max(initial=0)).bit_length() + 1)
    return min(orders, key=lambda order: 2 * np.frexp(some + 2**order)[1].sum() - order * len(some))


def _planes(numbers: np.ndarray, order: int) -> list[np.ndarray]:
    """Of number + 2^order: the lowest `order` bits, then for each further bit a flag that it is there."""
    rest = numbers.astype(np.int64) + 2**order
    planes = [rest & 2**place > 0 for place in range(order)]
    rest >>= order
    while len(rest):
        goes_on = rest > 1
        rest = rest[goes_on]
        planes += [goes_on, rest & 1 > 0]
        rest >>= 1
    return planes


class _Bits:
    def __init__(self, content: bytes) -> None:
        self._rest = np.unpackbits(np.frombuffer(content, np.uint8))

    def _take(self, count: int) -> np.ndarray:
        taken, self._rest = self._rest[:count], self._rest[count:]
        return taken.astype(np.int64)

    def numbers(self, count: int, order: int) -> np.ndarray:
        """Undoes `_planes`."""
        if not 0 <= count <= len(self._rest):
            raise InputError("the packed codes hold fewer values than their header says")
        numbers, unfinished = np.full(count, -(2**order)), np.arange(count)
        for place in range(order):
            numbers += self._take(count) << place
        while len(unfinished):
            goes_on = self._take(len(unfinished)) > 0
            numbers[unfinished[~goes_on]] += 2**order
            unfinished = unfinished[goes_on]
            numbers[unfinished] += self._take(len(unfinished)) << order
            order += 1
        return numbers
