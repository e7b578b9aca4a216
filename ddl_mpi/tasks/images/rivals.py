"""The centralised fusion methods of the paper's Table II. Each fuses one channel at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.readers.patches import extract_patches, patches_at
from ddl_mpi.runs.results import Result
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.inputs import brightness
from ddl_mpi.tasks.images.pipeline import Progress, average_patches, grid, patch_coder
from ddl_mpi.tasks.images.pyramid import collapse, details
from ddl_mpi.tasks.images.training import (
    PatchDictionary,
    learn_patches,
    patches_per_node,
)

_LEVELS = 4
_STEP = 2
_HOSVD_SHARPNESS = 200


def fuse_pooled(
    sources: Sequence[np.ndarray],
    rule: str,
    config: Config,
    progress: Progress,
    paths: Sequence[Path | None] = (),
) -> tuple[np.ndarray, Result | None]:
    """The fused pixels, and what was learned on the way."""
    size, learned = config.data.patch, None
    if rule == "codes":
        count = patches_per_node(len(sources))
        greys = (brightness(source)[..., None] for source in sources)
        patches = {node: extract_patches(grey, size, limit=count) for node, grey in enumerate(greys)}
        dictionary = learn_patches(
            patches, len(sources), config, World(), progress.part(0, 0.5, "learning"), paths=paths
        )
        learned, progress = dictionary.learned, progress.part(0.5, 1)
    channels = []
    for channel, part in enumerate(progress.part(0, 1, "fusing").split(sources[0].shape[2])):
        planes = [source[..., channel : channel + 1].copy() for source in sources]
        if rule == "codes":
            channels.append(_by_codes(planes, dictionary, config.model.sparsity or 1, part))
        elif rule == "hosvd":
            channels.append(_by_hosvd(planes, size, part))
        else:
            channels.append(_by_wavelets(planes) if rule == "wavelet" else _by_pyramid(planes))
        part(1, 1)
    return np.dstack(channels), learned


def _largest(coefficients: Sequence[np.ndarray]) -> np.ndarray:
    return np.take_along_axis(np.array(coefficients), np.abs(coefficients).argmax(axis=0)[None], axis=0)[0]


def _by_pyramid(planes: list[np.ndarray]) -> np.ndarray:
    """The largest Laplacian coefficients, on the mean of the coarsest level."""
    *bands, base = zip(*(details(plane, _LEVELS) for plane in planes), strict=True)
    return collapse([*map(_largest, bands), np.mean(base, axis=0)])


def _by_wavelets(planes: list[np.ndarray]) -> np.ndarray:
    """The largest Daubechies-4 coefficients, on the mean approximation."""
    import pywt

    height, width, _ = planes[0].shape
    levels = min(_LEVELS, pywt.dwtn_max_level((height, width), "db4"))
    base, *bands = pywt.wavedec2(np.array(planes)[..., 0], "db4", level=levels)
    fused = [base.mean(axis=0), *(tuple(map(_largest, band)) for band in bands)]
    return pywt.waverec2(fused, "db4")[:height, :width]


def _by_hosvd(planes: list[np.ndarray], size: int, progress: Progress) -> np.ndarray:
    """The sources' patches form a tensor. Its slices are weighted by the L1 norms of their HOSVD cores."""

    def estimate(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        slices = np.array([patches_at(plane, size, rows, columns) for plane in planes], np.float64)
        tensor = slices.reshape(len(planes), -1, size, size)
        left = np.linalg.eigh((tensor @ tensor.mT).sum(axis=0))[1]
        right = np.linalg.eigh((tensor.mT @ tensor).sum(axis=0))[1]
        norms = np.abs(left.mT @ tensor @ right).sum(axis=(2, 3)) + 1e-300
        weights = (norms / norms.max(axis=0)) ** _HOSVD_SHARPNESS
        fused = np.einsum("kn,knf->nf", weights / weights.sum(axis=0), slices)
        return fused.astype(np.float32), np.ones(len(rows), np.float32)

    return average_patches(planes[0], size, grid(planes[0].shape, size, _STEP), estimate, progress=progress)


def _by_codes(
    planes: list[np.ndarray], dictionary: PatchDictionary, sparsity: int, progress: Progress
) -> np.ndarray:
    """The usual sparse fusion: the code with the largest L1 norm wins each patch, and brings its mean."""
    size, atoms = dictionary.size, dictionary.atoms
    coders = [patch_coder(plane, size, atoms, sparsity) for plane in planes]

    def estimate(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        coded = [code(rows, columns)[1:] for code in coders]
        best = np.argmax([np.abs(codes.values).sum(axis=1) for _, codes in coded], axis=0)
        patches = np.array([codes.reconstruct(atoms) + means for means, codes in coded])
        return patches[best, np.arange(len(rows))], np.ones(len(rows), np.float32)

    return average_patches(planes[0], size, grid(planes[0].shape, size, _STEP), estimate, progress=progress)
