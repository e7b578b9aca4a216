"""A fitted estimator's prepared dictionary, kept between calls."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ddl_mpi.sparse.coding import Coding
from ddl_mpi.sparse.encode import Encoder

_MANY_SAMPLES = 2**20


class Compression(NamedTuple):
    """Bits are per sample. The packed ones include the atoms' indices and the header."""

    packed: bytes
    bits: float
    raw_bits: float
    relative_error: float


class KeptAtoms:
    """Atoms, and their encoder. Users may change the array that they are lent, or any view of it.

    So it is compared with a copy at each call, but only until they have let go of it.
    """

    def __init__(self, atoms: ArrayLike) -> None:
        self.array = np.array(atoms, order="C")
        self._loan: Callable[[], np.ndarray | None] = lambda: None
        self._content = bytearray()
        self._may_differ = True
        self._last: tuple[tuple[Any, ...], Encoder, bool] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return KeptAtoms, (self.array,)

    def lend(self) -> np.ndarray:
        if (lent := self._loan()) is None:
            lent = np.asarray(self.array.data)  # views of it keep it alive, since its base is no array
            self._loan = weakref.ref(lent)
        self._may_differ = True
        return lent

    def encoder(self, coding: Coding, allow_missing: bool, rows: np.ndarray) -> Encoder:
        if self._may_differ:
            self._may_differ = self._loan() is not None
            if self._content != self.array.data:
                self._content, self._last = bytearray(self.array.data), None
        is_single, last = rows.dtype.char == "f", self._last
        choices = coding, allow_missing, is_single
        is_repeated = last is not None and last[0] == choices
        if last and is_repeated and last[2]:
            return last[1]
        # A second call promises more, which repay the Gram matrix.
        encoder = Encoder(
            coding._replace(allow_missing=allow_missing),
            self.array,
            np.dtype(np.float32 if is_single else np.float64),
            _MANY_SAMPLES if is_repeated else len(rows),
        )
        self._last = choices, encoder, is_repeated
        return encoder
