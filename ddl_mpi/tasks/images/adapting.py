"""Filling with the sites' atoms, and with atoms that are learned from the damaged picture itself."""

import math

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.readers.patches import extract_patches, window_sums
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.filling import fill
from ddl_mpi.tasks.images.pipeline import Progress
from ddl_mpi.tasks.images.training import PatchDictionary, learn_patches

_SMOOTH_ATOMS = 64  # of the DCT, added to every dictionary: the sites may hold nothing as smooth
_OWN_PATCHES = 6000, 24_000  # between these, one for each missing pixel
_DRAFT_RUN = 112
_PASSES, _DRAFT_PASSES = 12, 5


def with_cosines(given: PatchDictionary | None, size: int, channels: int) -> list[PatchDictionary]:
    """The DCT has the fine stripes that the sites may lack, which their atoms alone would turn to moire."""
    return [*([given] if given else []), PatchDictionary.of_cosines(256, size, 3 if channels == 3 else 1)]


def learn_own(
    pixels: np.ndarray,
    known: np.ndarray,
    channels: int,
    given: PatchDictionary | None,
    config: Config,
    world: World,
    progress: Progress,
) -> PatchDictionary:
    """Atoms for what only this picture has: from its whole patches or, if those are few, from a draft.

    The draft is filled with the `given` dictionary, so that the sites' knowledge shapes these atoms too.
    """
    size, coded = config.data.patch, 3 if channels == 3 else 1
    gaps = ~known.min(axis=2)
    if window_sums(gaps, size).mean() < 0.5:
        draft = np.where(known, pixels, np.nan)
    else:
        rows, columns = map(_sample_runs, pixels.shape[:2])
        draft, seen = pixels[rows][:, columns], known[rows][:, columns]
        if not seen.any(axis=(0, 1)).all():
            draft, seen = pixels.copy(), known
        draft = fill_bands(
            with_cosines(given, size, coded),
            channels,
            world,
            progress.part(0, 0.8),
            draft,
            seen,
            _DRAFT_PASSES,
        )

    def learn_alone() -> PatchDictionary:
        planes = np.split(draft, draft.shape[2] // coded, axis=2)
        count = math.ceil(np.clip(np.count_nonzero(gaps), *_OWN_PATCHES) / len(planes))
        patches = [extract_patches(plane, size, limit=count) for plane in planes]
        return learn_patches({0: np.vstack(patches)}, 1, config, World(), progress.part(0.8, 1))

    return world.on_root(learn_alone)


def _sample_runs(length: int) -> np.ndarray:
    """All of a short side, or four runs along a long one. A draft of these holds patches enough."""
    starts = np.linspace(0, max(0, length - _DRAFT_RUN), 4).astype(int)
    return np.unique(starts[:, None] + np.arange(min(length, _DRAFT_RUN)))


def fill_bands(
    dictionaries: list[PatchDictionary],
    channels: int,
    world: World,
    progress: Progress,
    pixels: np.ndarray,
    known: np.ndarray,
    passes: int = _PASSES,
) -> np.ndarray:
    """With all the dictionaries' atoms. Colour is filled jointly, and other bands one by one."""
    size, channels = dictionaries[0].size, 3 if channels == 3 else 1
    smooth = PatchDictionary.of_cosines(4 * size * size * channels, size, channels).atoms[:_SMOOTH_ATOMS]
    atoms = np.vstack([*(each.for_channels(channels) for each in dictionaries), smooth])
    dictionary, count = PatchDictionary.of(atoms, size), pixels.shape[2] // channels
    masks = [known] * count if known.shape[2] == 1 else np.split(known, count, axis=2)
    for band, mask, part in zip(np.split(pixels, count, axis=2), masks, progress.split(count), strict=True):
        band[:] = fill(np.ascontiguousarray(band), mask, dictionary, world, part, passes)
    return pixels
