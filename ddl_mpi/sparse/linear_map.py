"""Many rows times one small matrix, which is packed once. BLAS would pack it again at every call."""

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel
from ddl_mpi.sparse.products import TILE_ROWS, multiply
from ddl_mpi.sparse.simd import BLOCK_BYTES, LINE_BYTES, aligned, at, copy, pointer

_LANES, _LINE = BLOCK_BYTES // 4, LINE_BYTES // 4
_BATCH = 4 * TILE_ROWS


class LinearMap:
    """`rows @ matrix`, in float32."""

    def __init__(self, matrix: np.ndarray) -> None:
        self._shape = matrix.shape
        padded = np.pad(matrix.astype(np.float32), ((0, 0), (0, -matrix.shape[1] % _LANES)))
        self._packed = np.empty(padded.size + _LINE, np.float32)
        first = -self._packed.ctypes.data % LINE_BYTES // 4
        panels = padded.reshape(len(matrix), -1, _LANES).swapaxes(0, 1)
        self._packed[first : first + padded.size] = panels.ravel()
        self._stride = padded.shape[1]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if rows.shape[1:] != self._shape[:1]:  # the kernel checks no bounds
            raise ValueError(f"rows of shape {rows.shape} do not fit a matrix of shape {self._shape}")
        results = np.empty((len(rows), self._shape[1]), np.float32)
        scratch = np.empty(_BATCH * self._stride + _LINE, np.float32)
        _apply(np.ascontiguousarray(rows, np.float32), self._packed, self._stride, scratch, results)
        return results


@exact_kernel
def _apply(
    rows: np.ndarray, packed: np.ndarray, stride: int, scratch: np.ndarray, results: np.ndarray
) -> None:
    (count, depth), width = rows.shape, results.shape[1]
    panels, products = aligned(pointer(packed)), aligned(pointer(scratch))
    for first in range(0, count, _BATCH):
        size, target = min(_BATCH, count - first), at(pointer(results), first * width)
        batch = at(pointer(rows), first * depth)
        multiply(batch, size, depth, panels, stride, target if stride == width else products, stride)
        for row in range(size if stride > width else 0):
            copy(at(target, row * width), at(products, row * stride), width)
