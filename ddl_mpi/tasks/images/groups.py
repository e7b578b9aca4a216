"""Denoising similar patches together, each as a mix of the others in its group.

A first estimate, the pilot, says which mixes keep the picture. Every pass removes only part of the noise,
and gives the next a better pilot (iterated linear combinations of patches, Herbreteau and Kervrann).
"""

import numpy as np

from ddl_mpi.readers.patches import window_sums
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.group_kernels import LINE, filter_groups, find_similar
from ddl_mpi.tasks.images.pipeline import Progress, chunks, grid, map_bands

_RADIUS = 16
_STEP = 6
_NOISE_LEFT = 1.0, 0.55, 0.25  # before each pass
# Patches that are matched on the pilot alone share its errors, which their mean then keeps.
_NOISE_IN_GUIDE = 0.7, 0.4, 0.2
_CAUTION = 1.0, 1.0, 1.2  # overstates the last noise, or flat areas would keep a fine grain


def filter_similar_patches(
    noisy: np.ndarray, pilot: np.ndarray, first_size: int, world: World, progress: Progress
) -> None:
    """Improve the pilot in place, using up `noisy`. Both are C x H x W, in units of the noise.

    The first channel chooses the groups for all.
    """
    sizes = first_size, max(6, first_size - 2), 6
    for number, part in enumerate(progress.split(len(sizes))):
        left, size = _NOISE_LEFT[number], min(sizes[number], min(noisy.shape[1:]) // 2 + 1)
        if number:
            noisy -= pilot
            noisy *= left / _NOISE_LEFT[number - 1]
            noisy += pilot
        guide = np.pad(pilot[0] + _NOISE_IN_GUIDE[number] * (noisy[0] - pilot[0]), ((0, 0), (0, LINE)))
        corners = grid(noisy.shape[1:], size, min(_STEP, size), 2 * number)
        _filter_once(noisy, pilot, guide, size, corners, left * _CAUTION[number], world, part)


def _filter_once(
    noisy: np.ndarray,
    pilot: np.ndarray,
    guide: np.ndarray,
    size: int,
    corners: tuple[np.ndarray, np.ndarray],
    sigma: float,
    world: World,
    progress: Progress,
) -> None:
    channels, height, width = noisy.shape
    lines, span = (min(2 * _RADIUS + 1, length - size + 1) for length in (height, width))
    count = min(LINE, lines * span)

    def filter_band(band: np.ndarray) -> tuple[int, np.ndarray]:
        groups = []
        for rows, columns in chunks(band, corners[1], None):
            groups.append(np.empty((len(rows), count), np.int64))
            distances = np.empty((lines + 1) * LINE, np.float32)
            find_similar(guide, size, _RADIUS, rows, columns, distances, groups[-1])
        members = np.vstack(groups)
        top, bottom = members.min() // width, members.max() // width + size
        members -= top * width
        both = np.empty((2, channels, bottom - top, width), np.float32)
        for channel in range(channels):
            strips = noisy[channel, top:bottom], pilot[channel, top:bottom]
            both[0, channel], weights = filter_groups(*strips, size, members, count * sigma**2)
            both[1, channel] = window_sums(np.pad(weights, (size - 1, 0)), size)
        return top, both

    totals = np.zeros((2, *noisy.shape), np.float32)
    for top, both in map_bands(filter_band, corners[0], world, progress):
        totals[:, :, top : top + both.shape[2]] += both
    np.divide(totals[0], totals[1], out=pilot)
