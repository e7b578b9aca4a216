"""The pipeline's inner loops. Unsigned indices spare them numba's check for negative ones."""

import numpy as np

from ddl_mpi.runtime.jit import exact_kernel


def cut_patches(
    pixels: np.ndarray, size: int, rows: np.ndarray, columns: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean-free patches of a C-contiguous float32 picture at these corners, and each channel's mean."""
    channels = pixels.shape[2]
    patches = np.empty((len(rows), size * size * channels), np.float32)
    means = np.empty((len(rows), channels), np.float32)
    _cut(pixels.reshape(len(pixels), -1), size, rows, columns, patches, means)
    return patches, means


@exact_kernel
def _cut(
    lines: np.ndarray,
    size: int,
    rows: np.ndarray,
    columns: np.ndarray,
    patches: np.ndarray,
    means: np.ndarray,
) -> None:
    channels = means.shape[1]
    side, run = np.uint64(size), np.uint64(size * channels)
    sums = np.empty(size * channels, np.float32)
    for patch in range(len(patches)):
        top, left = np.uint64(rows[patch]), np.uint64(columns[patch] * channels)
        for place in range(run):
            total = np.float32(0)
            for line in range(side):
                total += lines[top + line, left + place]
            sums[place] = total
        for channel in range(channels):
            total = np.float32(0)
            for column in range(size):
                total += sums[np.uint64(column * channels + channel)]
            means[patch, channel] = mean = total / np.float32(size * size)
            for column in range(size):
                sums[np.uint64(column * channels + channel)] = mean
        for line in range(side):
            for place in range(run):
                patches[patch, line * run + place] = lines[top + line, left + place] - sums[place]


@exact_kernel
def rebuild_patches(
    patches: np.ndarray,
    means: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    atoms: np.ndarray,
    max_error: float,
) -> None:
    """Replace mean-free patches by what their codes stand for, plus their means.

    Where a code ran out of atoms, the residual still holds picture: its share above `max_error` is kept.
    """
    features, channels = patches.shape[1], means.shape[1]
    fit = np.empty(features, np.float32)
    for patch in range(len(patches)):
        for feature in range(features):
            fit[feature] = 0
        for slot in range(indices.shape[1]):
            value, atom = values[patch, slot], np.uint64(indices[patch, slot])
            if value == 0:
                break
            for feature in range(features):
                fit[feature] += value * atoms[atom, feature]
        share = np.float32(0)
        if values[patch, -1] != 0:
            error = 1e-30
            for feature in range(features):
                error += (patches[patch, feature] - fit[feature]) ** 2
            share = np.float32(max(0.0, 1 - max_error / error))
        first = means[patch, 0]
        for feature in range(features):
            patches[patch, feature] = first + fit[feature] + share * (patches[patch, feature] - fit[feature])
        for channel in range(1, channels):
            offset = means[patch, channel] - first
            for pixel in range(features // channels):
                patches[patch, np.uint64(pixel * channels + channel)] += offset


@exact_kernel
def add_patches(
    patches: np.ndarray,
    patch_weights: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    size: int,
    sums: np.ndarray,
    corner_weights: np.ndarray,
) -> None:
    channels = sums.shape[1] // corner_weights.shape[1]
    side, run = np.uint64(size), np.uint64(size * channels)
    for patch in range(len(patches)):
        weight, column = patch_weights[patch], np.uint64(columns[patch])
        left = column * np.uint64(channels)
        for line in range(side):
            row = np.uint64(rows[patch]) + line
            for place in range(run):
                sums[row, left + place] += weight * patches[patch, line * run + place]
        corner_weights[np.uint64(rows[patch]), column] += weight


@exact_kernel
def normalise_sums(sums: np.ndarray, weights: np.ndarray, pixels: np.ndarray) -> None:
    """Divide H x W x C sums by their H x W weights. Where those are zero, take the pixels."""
    for row in range(sums.shape[0]):
        for column in range(sums.shape[1]):
            weight = weights[row, column]
            for channel in range(sums.shape[2]):
                place = row, column, channel
                sums[place] = sums[place] / weight if weight else pixels[place]
