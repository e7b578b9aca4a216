"""Filling a picture's missing pixels with a dictionary that several sites learn together."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.features import unmasked
from ddl_mpi.network.hosting import hosted_nodes
from ddl_mpi.readers.atoms import read_atoms
from ddl_mpi.readers.patches import extract_patches, window_sums
from ddl_mpi.readers.pictures import PICTURE_SUFFIXES
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.runs.sources import get_paths
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.shards import list_files
from ddl_mpi.tasks.images.adapting import fill_bands, learn_own, with_cosines
from ddl_mpi.tasks.images.filling import Filler, fill_values
from ddl_mpi.tasks.images.inputs import (
    PictureLike,
    Range,
    as_list,
    brightness,
    known_values,
    load_picture,
    name_of,
    shaped_like,
    with_values,
)
from ddl_mpi.tasks.images.masks import missing_values
from ddl_mpi.tasks.images.pipeline import SILENT, Progress
from ddl_mpi.tasks.images.training import (
    PATCH_SIZES,
    Check,
    Outcome,
    PatchDictionary,
    for_own_atoms,
    learn_patches,
    patches_per_node,
    picture_config,
    run_alone,
    with_batch,
    with_defaults,
)

Site = PictureLike | Sequence[PictureLike]
"""What one node holds: a picture, a folder of pictures, or a list of them."""

_THIN_SHARE = 0.22
# Patches per iteration. More give no better fill, but with fewer at a site its guard withholds too much.
_NETWORK_BATCH, _LEAST_BATCH = 24_000, 6000


def inpaint(
    image: PictureLike,
    mask: PictureLike,
    train: Sequence[Site] = (),
    *,
    dictionary: str | PathLike[str] | np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    """The picture with the pixels filled where `mask` is not zero, in the same shape and number type.

    Each entry of `train` is one node. `dictionary` is a saved one, or an array of atoms, to use instead.
    Atoms that are learned from the picture itself join either, or serve alone. Further keywords are
    patch, atoms, sparsity, iterations, method, topology, seed and settings.
    """
    return shaped_like(
        run_alone(partial(run_inpainting, image, mask, as_list(train), dictionary), options), image
    )


def run_inpainting(
    image: PictureLike,
    mask: PictureLike,
    sites: Sequence[Site],
    saved: str | PathLike[str] | np.ndarray | None,
    config: Config,
    world: World,
    progress: Progress = SILENT,
    check: Check = lambda blank: None,
    learned: dict[tuple[int, bool], PatchDictionary] | None = None,
) -> Outcome:
    """Only the root reads the damaged picture. It hands it to the other ranks, which share the filling.

    `learned` keeps the sites' dictionaries from one picture to the next.
    """
    if sites and saved is not None:
        raise InputError("give training pictures or a dictionary, not both")

    def load() -> tuple[Picture, np.ndarray, PatchDictionary | None]:
        given = None if saved is None else _saved_dictionary(saved)
        picture, missing = load_damaged(image, mask, given.size if given else config.data.patch or 8)
        check(replace(picture, mark=None, masked=~known_values(picture) & ~missing))
        return picture, missing, given

    picture, missing, given = world.on_root(load)
    known = known_values(picture) & ~missing
    size = given.size if given else config.data.patch or _patch_size(known)
    if sites:
        learned, is_colour = {} if learned is None else learned, picture.channels == 3
        if (size, is_colour) not in learned:
            shared = with_defaults(config, patch=size, atoms=512, sparsity=4, iterations=12)
            shared = with_batch(shared, max(_LEAST_BATCH, _NETWORK_BATCH // len(sites)))
            learned[size, is_colour] = _learn_from_sites(
                sites, is_colour, shared, world, progress.part(0, 0.2, "learning")
            )
        given, progress = learned[size, is_colour], progress.part(0.2, 1)
    # The options are for the learner whose run is kept.
    own_config = for_own_atoms(picture_config() if given else config, size)
    outcome = Outcome(facts={"missing_share": float(missing.mean())})

    def fill_adapted(pixels: np.ndarray, seen: np.ndarray) -> np.ndarray:
        own = learn_own(
            pixels, seen, picture.channels, given, own_config, world, progress.part(0, 0.2, "adapting")
        )
        outcome.learned = (given or own).learned
        joined = [*with_cosines(given, size, picture.channels), own] if given else [own]
        return fill_bands(joined, picture.channels, world, progress.part(0.2, 1, "filling"), pixels, seen)

    outcome.picture = _restore(picture, missing, fill_adapted)
    outcome.before = [np.where(known, picture.values, 0)]
    return outcome


def _patch_size(known: np.ndarray) -> int:
    """Larger if the known pixels are so thinly scattered that a patch would hold only a dozen."""
    counts = window_sums(known[..., 0].astype(np.uint16), 8)
    is_thin = counts.any() and counts[counts > 0].mean() < _THIN_SHARE * 8**2
    return min(10 if is_thin else 8, *known.shape[:2])


def load_damaged(image: PictureLike, mask: PictureLike, patch: int) -> tuple[Picture, np.ndarray]:
    """The picture, and the values to fill."""
    picture, name = load_picture(image, "the picture", patch, finite=False), name_of(image, "the picture")
    missing = missing_values(mask, picture, name)
    known = known_values(picture) & ~missing
    if missing.all(axis=(0, 1)).any():
        raise InputError(
            f"{name_of(mask, 'the mask')} hides every pixel{'' if missing.all() else ' of a band'}; "
            "it must be zero (black) where pixels are known"
        )
    if (np.isinf(picture.values) & known).any():
        raise InputError(f"{name} holds infinity outside the mask")
    if not known.any() or (missing.any(axis=(0, 1)) & ~known.any(axis=(0, 1))).any():
        raise InputError(f"a band of {name} holds only NaN or no-data outside the mask")
    return picture, missing


def _saved_dictionary(saved: str | PathLike[str] | np.ndarray) -> PatchDictionary:
    """How its samples were cut is taken from the file, and else from the atoms' width."""
    atoms, features = read_atoms(Path(saved))[:2] if isinstance(saved, str | PathLike) else (saved, None)
    name, atoms = name_of(saved, "the dictionary"), np.asarray(unmasked(atoms), np.float64)
    if atoms.ndim != 2 or not np.isfinite(atoms).all() or not atoms.any():
        raise InputError(f"{name} must hold one atom of finite numbers per row")
    shapes = [(size, size, channels) for size in PATCH_SIZES for channels in (1, 3)]
    shape = next((shape for shape in shapes if math.prod(shape) == atoms.shape[1]), None)
    if shape is None or (features and features.cut and features.pixels != shape):
        what = (features and features.cut) or f"{atoms.shape[1]} features"
        raise InputError(
            f"the atoms of {name} ({what}) are not square grey or colour patches with a side of "
            f"{PATCH_SIZES[0]} to {PATCH_SIZES[-1]}"
        )
    return PatchDictionary.of(atoms, shape[0])


def site_pictures(site: Site) -> list[PictureLike]:
    if isinstance(site, str | PathLike) and Path(site).is_dir():
        names = list_files(Path(site), PICTURE_SUFFIXES)
        if not names:
            raise InputError(f"{site} holds no picture")
        return [Path(site) / name for name in names]
    pictures = as_list(site)
    if not pictures:
        raise InputError("a node's list of training pictures is empty")
    return pictures


def _learn_from_sites(
    sites: Sequence[Site], is_colour: bool, config: Config, world: World, progress: Progress
) -> PatchDictionary:
    size, patches, has_colour = config.data.patch, {}, False
    raw_bytes = dict.fromkeys(hosted_nodes(len(sites), world), 0)
    with world.together():
        for node in hosted_nodes(len(sites), world):
            pictures, blocks = site_pictures(sites[node]), []
            for given in pictures:
                picture = load_picture(given, f"a training picture of node {node}", size)
                raw_bytes[node] += picture.values.nbytes
                known = known_values(picture)
                whole = Range.of(picture.values, known).to_pixels(picture.values, known)
                share = math.ceil(patches_per_node(len(sites)) / len(pictures) / picture.pages)
                for pixels in np.split(whole, picture.pages, axis=2):
                    if is_colour and picture.channels == 3:
                        has_colour = True
                    else:
                        pixels = np.repeat(brightness(pixels)[..., None], 3 if is_colour else 1, axis=2)
                    blocks.append(extract_patches(pixels, size, limit=share))
            patches[node] = np.vstack(blocks)
    if is_colour and not any(world.allgather(has_colour)):
        patches = {node: rows[:, ::3] for node, rows in patches.items()}
    return learn_patches(patches, len(sites), config, world, progress, raw_bytes, get_paths(sites))


def _restore(picture: Picture, missing: np.ndarray, how: Filler) -> Picture:
    """No-data outside the mask is as unknown as the rest while filling, but stays what it was."""
    values = fill_values(picture.values, known_values(picture) & ~missing, how)
    masked = None if picture.masked is None else picture.masked & ~missing
    alpha, holes = picture.alpha, missing.min(axis=2, keepdims=True)
    if alpha is not None:  # a hole that was cut out must not stay transparent
        alpha = fill_values(np.atleast_3d(alpha), ~holes).reshape(alpha.shape)
    return with_values(replace(picture, masked=masked, alpha=alpha), values, keep=~missing)
