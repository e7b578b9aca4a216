"""Square patches of a picture as samples: one per row, flattened by row, column, then channel."""

from functools import reduce

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ddl_mpi.errors import InputError
from ddl_mpi.storage.shards import spread_order

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # ITU-R BT.601


def patch_starts(length: int, size: int, step: int) -> np.ndarray:
    """Every `step`-th position along one side, and the last, so that no pixel is left out."""
    return np.unique(np.append(np.arange(0, length - size + 1, step), length - size))


def require_one_patch(pixels: np.ndarray, size: int, name: str = "the picture") -> None:
    height, width = pixels.shape[:2]
    if min(height, width) < size:
        raise InputError(f"{name} is {width} x {height} pixels, less than one {size} x {size} patch")


def patches_at(pixels: np.ndarray, size: int, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """The patches with these top-left corners (which broadcast), in the picture's own type."""
    height, _, channels = pixels.shape
    # A patch's row is one run of memory, which NumPy copies far faster than single pixels.
    windows = sliding_window_view(pixels.reshape(height, -1), (size, size * channels))
    return windows[rows, columns * channels].reshape(-1, size * size * channels)


def remove_means(patches: np.ndarray, channels: int) -> np.ndarray:
    """Subtract each channel's mean in place, and return the means."""
    area = patches.shape[1] // channels
    means = patches @ np.tile(np.eye(channels, dtype=patches.dtype) / area, (area, 1))
    patches -= means if channels == 1 else np.tile(means, area)
    return means


def window_sums(array: np.ndarray, size: int) -> np.ndarray:
    """The sum of each square window that lies within a 2-D array. For booleans, whether any is true."""
    for _ in range(2):
        array = reduce(np.add, (array[start : len(array) - size + 1 + start] for start in range(size))).T
    return array


def complete_patches(pixels: np.ndarray, size: int, step: int) -> np.ndarray:
    """For each patch of the grid, whether it is free of NaN."""
    rows, columns = (patch_starts(length, size, step) for length in pixels.shape[:2])
    if not np.isnan(pixels.min()):
        return np.ones((len(rows), len(columns)), bool)
    return ~window_sums(np.isnan(pixels).any(axis=2), size)[rows][:, columns]


def extract_patches(
    pixels: np.ndarray,
    size: int,
    step: int = 1,
    remove_mean: bool = True,
    *,
    grey: bool = False,
    limit: int | None = None,
    name: str = "the picture",
) -> np.ndarray:
    """The patches of an H x W x C picture on a grid, as float32, without those that touch no-data (NaN).

    With a `limit`, at most so many, spread evenly over the picture. `grey` turns colour into luma first.
    """
    require_one_patch(pixels, size, name)
    pixels = pixels @ _LUMA if grey and pixels.shape[2] == 3 else pixels
    rows, columns = (patch_starts(length, size, step) for length in pixels.shape[:2])
    places = np.flatnonzero(complete_patches(pixels, size, step))
    if limit is not None and limit < len(places):
        places = places[np.sort(spread_order(len(places), 0, limit))]
    patches = patches_at(pixels, size, rows[places // len(columns)], columns[places % len(columns)])
    patches = patches.astype(np.float32, copy=False)
    if remove_mean:
        remove_means(patches, pixels.shape[2])
    return patches
