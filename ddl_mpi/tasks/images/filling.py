"""Filling missing pixels with a given dictionary.

1. Holes wider than a patch start from the filled half-size picture, so edges carry across them.
2. Each patch is coded on its known pixels alone, and the estimates are averaged.
3. The filled picture is coded again and again with a falling tolerance. Each pass feeds back what it got
   wrong on the known pixels (plug-and-play ADMM with a leaky multiplier).
4. Kriging carries the surround's stripes and edges across the wider gaps.
"""

import functools
from collections.abc import Callable

import numpy as np

from ddl_mpi.readers.patches import extract_patches, patches_at, window_sums
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.runtime.jit import exact_kernel
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.masked import MaskedCoder
from ddl_mpi.sparse.omp import omp
from ddl_mpi.tasks.images.inputs import Range
from ddl_mpi.tasks.images.kriging import krige
from ddl_mpi.tasks.images.patch_kernels import cut_patches
from ddl_mpi.tasks.images.pipeline import (
    Progress,
    approximate_patches,
    average_patches,
    energies,
    grid,
)
from ddl_mpi.tasks.images.pyramid import expand, reduce
from ddl_mpi.tasks.images.training import PatchDictionary

Filler = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From pixels and where they are known to filled pixels."""

_MASKED_SPARSITY, _TYPICAL_SPARSITY = 5, 8
_LEAST_KNOWN_SHARE = 0.05
_SMOOTH = 0.35  # of the RMS contrast: in a patch with less, interpolation does as well as a code
_RIDGE = 0.02
_SPARSITY = 12
_TOLERANCES = 0.75, 0.18  # of the first pass and the last, as shares of the patches' RMS contrast
_FEEDBACK_MEMORY = np.float32(0.8)
_COARSE_WEIGHT = 0.05  # below what one known pixel gives its nearest coarse pixel, so none is lost


def fill_values(values: np.ndarray, known: np.ndarray, how: Filler | None = None) -> np.ndarray:
    """A picture filled in its own type and range, by default with `rough_fill`."""
    scale = Range.of(values, known)
    pixels = scale.to_pixels(values, known, blank=0)
    filled = scale.to_values(
        (how or rough_fill)(pixels, known | ~known.any(axis=(0, 1)))
    )  # an empty band stays blank
    np.copyto(filled, values, where=known)
    return filled


def without_gaps(picture: Picture) -> np.ndarray:
    """The values, with no-data interpolated, so that filters meet no edge there."""
    return picture.values if picture.no_data is None else fill_values(picture.values, ~picture.no_data)


def fill(
    pixels: np.ndarray,
    known: np.ndarray,
    dictionary: PatchDictionary,
    world: World,
    progress: Progress,
    passes: int,
) -> np.ndarray:
    """`pixels` is H x W x C, and zero where `known` (H x W x 1, or x C) is false."""
    if known.all():
        return pixels
    if (known == known[..., :1]).all():
        known = known[..., :1]
    size, atoms = dictionary.size, dictionary.atoms
    counts = (window_sums(known[..., band].astype(np.uint16), size) for band in range(known.shape[2]))
    shares = functools.reduce(np.minimum, counts) / np.float32(size * size)  # of a patch's worst channel
    has_holes = shares.min() == 0 and min(known.shape[:2]) >= 2 * size
    halved = functools.partial(
        fill, dictionary=dictionary, world=world, progress=progress.part(0, 0.1), passes=passes
    )
    estimate = rough_fill(pixels, known, halved if has_holes else None)
    typical = extract_patches(estimate, size, limit=4000)
    mask = np.repeat(known, dictionary.channels // known.shape[2], axis=2)
    estimate = _code_known(estimate, mask, shares, dictionary, typical, world, progress.part(0.1, 0.25))
    damaged = shares < 1
    np.copyto(estimate, pixels, where=mask)
    energy = float(energies(typical).mean())
    tolerances = np.geomspace(*_TOLERANCES, passes)
    for shift, part in enumerate(progress.part(0.25, 0.75).split(passes)):
        approximate = approximate_patches(estimate, size, atoms, _SPARSITY, energy * tolerances[shift] ** 2)
        corners = grid(pixels.shape, size, 3 * size // 8, shift)
        coded = average_patches(
            estimate, size, corners, approximate, wanted=damaged, world=world, progress=part
        )
        _feed_back(estimate.reshape(-1), coded.ravel(), pixels.ravel(), mask.ravel())
        del coded
    np.copyto(estimate, pixels, where=mask)
    parts = progress.part(0.75, 1).split(known.shape[2])
    for band, (planes, part) in enumerate(zip(np.split(estimate, len(parts), axis=2), parts, strict=True)):
        krige(planes, known[..., band], world, part)
    return estimate


def rough_fill(pixels: np.ndarray, known: np.ndarray, how: Filler | None = None) -> np.ndarray:
    """Interpolate from the half-size picture, itself filled as `how` says, or else in this way."""
    if known.all():
        return pixels
    weights = reduce(known.astype(np.float32))
    coarse_known = weights >= np.minimum(_COARSE_WEIGHT, weights.max(axis=(0, 1)))
    coarse = reduce(pixels) / np.where(coarse_known, weights, np.inf)
    filled = expand((how or rough_fill)(coarse, coarse_known), pixels.shape)
    np.copyto(filled, pixels, where=known)
    return filled


@exact_kernel
def _feed_back(estimate: np.ndarray, coded: np.ndarray, pixels: np.ndarray, known: np.ndarray) -> None:
    """Gaps take the coded values. Known pixels overshoot by what this pass and earlier ones got wrong."""
    for place in range(len(estimate)):
        pixel = pixels[place]
        overshot = pixel + _FEEDBACK_MEMORY * (estimate[place] - pixel) + (pixel - coded[place])
        estimate[place] = overshot if known[place] else coded[place]


def _code_known(
    start: np.ndarray,
    mask: np.ndarray,
    shares: np.ndarray,
    dictionary: PatchDictionary,
    typical: np.ndarray,
    world: World,
    progress: Progress,
) -> np.ndarray:
    size, channels = dictionary.size, dictionary.channels
    # The mean of a few known pixels is a poor guess, so each channel's mean is fitted with the atoms.
    flat_atoms = np.tile(np.eye(channels, dtype=np.float32), size * size) / size
    atoms = np.vstack([flat_atoms, dictionary.atoms])
    ridge = np.concatenate([np.zeros(channels), _RIDGE / _relative_variances(typical, dictionary.atoms)])
    code = MaskedCoder(atoms, _MASKED_SPARSITY + channels, ridge, forced=channels)
    smooth = energies(typical).mean() * _SMOOTH**2

    def estimate(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        patches = patches_at(start, size, rows, columns)
        rough = np.flatnonzero(energies(cut_patches(start, size, rows, columns)[0]) > smooth)
        seen = patches_at(mask, size, rows[rough], columns[rough])
        patches[rough] = code(patches[rough], seen).reconstruct(atoms)
        return patches, shares[rows, columns] ** 2

    wanted = (shares >= _LEAST_KNOWN_SHARE) & (shares < 1)
    # At the rim of a hole every patch counts. Scattered gaps are in all patches, and fewer do as well.
    corners = grid(start.shape, size, size // 4 if wanted.mean() < 0.5 else 3 * size // 8)
    return average_patches(start, size, corners, estimate, wanted=wanted, world=world, progress=progress)


def _relative_variances(patches: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """How large each atom's coefficients are in this picture. Atoms with small ones are shrunk more."""
    indices, values = (array.ravel() for array in omp(patches, atoms, _TYPICAL_SPARSITY))
    energies, uses = (np.bincount(indices, weights, len(atoms)) for weights in (values**2, values != 0))
    variances = (energies + 1e-12) / (uses + 1)
    return variances / variances.mean() + 0.01
