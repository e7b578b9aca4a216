"""The patch pipeline: walk over a picture in bands, so that memory does not grow with its patches."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ddl_mpi.readers.patches import patch_starts, window_sums
from ddl_mpi.runtime.threads import parallel_map
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.omp import Coder
from ddl_mpi.tasks.images.patch_kernels import add_patches, cut_patches, normalise_sums, rebuild_patches

Estimate = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From the rows and columns of patches' corners to better patches, and a weight for each."""

_BAND_ROWS = 32
_BANDS_AT_ONCE = 16
_CHUNK = 2048  # patches that stay in cache between cutting, coding and adding


@dataclass(frozen=True)
class Progress:
    """A stretch of one progress bar, which runs from 0 to 100."""

    report: Callable[[int, int, str], None] | None = None
    start: float = 0.0
    length: float = 100.0
    note: str = ""

    def __call__(self, done: int, total: int, note: str = "") -> None:
        if self.report:
            self.report(round(self.start + self.length * done / total), 100, f"{self.note}  {note}".strip())

    def part(self, start: float, stop: float, note: str = "") -> Progress:
        """The stretch between two fractions of this one."""
        begin, length = self.start + start * self.length, (stop - start) * self.length
        return replace(self, start=begin, length=length, note=note or self.note)

    def split(self, count: int) -> list[Progress]:
        return [self.part(index / count, (index + 1) / count) for index in range(count)]


SILENT = Progress()


def grid(shape: tuple[int, ...], size: int, step: int, shift: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Rows and columns of corners that cover a picture. Successive shifts visit every position."""
    offsets = shift % step, (shift + shift // step) % step
    rows, columns = (
        np.union1d(0, patch_starts(length - offset, size, step) + offset)
        for length, offset in zip(shape[:2], offsets, strict=True)
    )
    return rows, columns


def energies(patches: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->i", patches, patches)


def patch_coder(
    pixels: np.ndarray, size: int, atoms: np.ndarray, sparsity: int, max_error: float = 0.0
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray, Codes]]:
    """A function from corners to the mean-free patches there, their means, and their codes."""
    coder = Coder(atoms, pixels.dtype, min(sparsity, len(atoms)), pixels.size, max_error, False)

    def code(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, Codes]:
        patches, means = cut_patches(pixels, size, rows, columns)
        codes = coder.blank(len(patches))
        # Most patches are within the error as they are, and need no product with the atoms.
        rough = np.flatnonzero(energies(patches) > max_error)
        own = coder.blank(len(rough))
        coder.fill(patches.take(rough, axis=0), *own)
        codes.indices[rough], codes.values[rough] = own
        return patches, means, codes

    return code


def approximate_patches(
    pixels: np.ndarray, size: int, atoms: np.ndarray, sparsity: int, max_error: float
) -> Estimate:
    """Replace each patch by the fewest atoms that leave a squared error of at most `max_error`."""
    code = patch_coder(pixels, size, atoms, sparsity, max_error)

    def estimate(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        patches, means, codes = code(rows, columns)
        rebuild_patches(patches, means, *codes, atoms, max_error)
        return patches, np.ones(len(rows), np.float32)

    return estimate


def average_patches(
    pixels: np.ndarray,
    size: int,
    corners: tuple[np.ndarray, np.ndarray],
    estimate: Estimate,
    *,
    wanted: np.ndarray | None = None,
    world: World | None = None,
    progress: Progress = SILENT,
) -> np.ndarray:
    """The weighted average of overlapping estimates. Pixels that none covers keep their value.

    Only corners where `wanted` is true are visited. The ranks of a `world` share the work.
    """
    height, width, channels = pixels.shape

    def add_band(band: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
        top, depth = band[0], band[-1] - band[0] + size
        sums, weights = np.zeros((depth, width * channels), np.float32), np.zeros((depth, width), np.float32)
        for rows, columns in chunks(band, corners[1], wanted):
            add_patches(*estimate(rows, columns), rows - top, columns, size, sums, weights)
        return top, sums, window_sums(np.pad(weights, (size - 1, 0)), size)

    total, coverage = np.zeros_like(pixels, order="C"), np.zeros((height, width), np.float32)
    for top, sums, weights in map_bands(add_band, corners[0], world or World(), progress):
        total[top : top + len(sums)] += sums.reshape(-1, width, channels)
        coverage[top : top + len(sums)] += weights
    normalise_sums(total, coverage, np.ascontiguousarray(pixels))
    return total


def measure_patches(
    corners: tuple[np.ndarray, np.ndarray],
    measure: Callable[[np.ndarray, np.ndarray], np.ndarray],
    progress: Progress = SILENT,
) -> np.ndarray:
    """One number for each corner of a grid."""

    def measure_band(band: np.ndarray) -> np.ndarray:
        return np.concatenate([measure(*chunk) for chunk in chunks(band, corners[1], None)])

    bands = list(map_bands(measure_band, corners[0], World(), progress))
    return np.concatenate(bands).reshape(len(corners[0]), -1)


def map_bands[T](
    work: Callable[[np.ndarray], T],
    rows: np.ndarray,
    world: World,
    progress: Progress,
    depth: int = _BAND_ROWS,
) -> Iterator[T]:
    """Results come in order, so that sums of them do not depend on threads or ranks.

    Neighbouring bands take about equally long, so they are dealt to the ranks in turn.
    """
    bands = np.split(rows, np.flatnonzero(np.diff(rows // depth)) + 1)
    group_size = world.size * -(-_BANDS_AT_ONCE // world.size)
    for first in range(0, len(bands), group_size):
        group = bands[first : first + group_size]
        results = world.allgather(parallel_map(work, group[world.rank :: world.size]))
        for place in range(len(group)):
            yield results[place % world.size][place // world.size]
        progress(first + len(group), len(bands))


def chunks(
    band: np.ndarray, columns: np.ndarray, wanted: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rows, columns = np.repeat(band, len(columns)), np.tile(columns, len(band))
    if wanted is not None:
        keep = wanted[rows, columns]
        rows, columns = rows[keep], columns[keep]
    for start in range(0, len(rows), _CHUNK):
        yield rows[start : start + _CHUNK], columns[start : start + _CHUNK]
