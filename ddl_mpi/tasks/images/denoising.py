"""Removing noise: sparse codes in the picture's own dictionary (Elad and Aharon 2006) give a first
estimate, which steers the filtering of similar patches together."""

import math
from functools import partial
from typing import Any

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, unknown
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.filling import without_gaps
from ddl_mpi.tasks.images.flux import correct_photon_estimate, round_conserving_sums
from ddl_mpi.tasks.images.groups import filter_similar_patches
from ddl_mpi.tasks.images.inputs import (
    PictureLike,
    Range,
    as_array,
    known_values,
    load_picture,
    shaped_like,
    with_values,
)
from ddl_mpi.tasks.images.low_counts import estimate_low_count_poisson
from ddl_mpi.tasks.images.noise import (
    LEAST_NOISE,
    GaussianNoise,
    PoissonNoise,
    assume_poisson,
    block_means,
    estimate_poisson,
    estimate_sigma,
    principal_axes,
)
from ddl_mpi.tasks.images.pipeline import (
    SILENT,
    Progress,
    approximate_patches,
    average_patches,
    energies,
    grid,
)
from ddl_mpi.tasks.images.training import (
    Check,
    Outcome,
    PatchDictionary,
    for_own_atoms,
    learn_patches,
    run_alone,
)

NOISE_MODELS = ("auto", "gaussian", "poisson")
_MAX_SPARSITY = 16
# The norm of M values of unit noise is sqrt(M) +- 0.7. These margins add to sqrt(M).
_CODING_MARGIN = 0.7
_TRAINING_MARGIN = 2.0
_OUTLIER_MARGIN = 3.0
_TRAINING_PATCHES = 30_000
_STRIP_VALUES = 2**18
_LOW_COUNT = 1  # photons per pixel: with a lower median, most blocks are too empty for `estimate_poisson`
_MOST_BANDS = 1024  # that are rotated together; the time for that grows with their square


def denoise(
    image: PictureLike, sigma: float | None = None, *, noise: str = "auto", **options: Any
) -> np.ndarray:
    """The picture without its noise, in the same shape and number type.

    `sigma` is the standard deviation of Gaussian noise in the picture's own units. Without it the noise is
    measured, as "gaussian" or "poisson" `noise`, or as whichever fits. Further keywords are patch, atoms,
    sparsity, iterations, method, seed and settings.
    """
    return shaped_like(run_alone(partial(run_denoising, image, sigma, noise=noise), options), image)


def run_denoising(
    image: PictureLike,
    sigma: float | None,
    config: Config,
    world: World,
    progress: Progress = SILENT,
    check: Check = lambda blank: None,
    noise: str = "auto",
) -> Outcome:
    """The picture is one node, so the root learns alone. Then the ranks share the coding and filtering."""
    if noise not in NOISE_MODELS:
        raise unknown("noise", noise, NOISE_MODELS)
    if sigma is not None and not 0 <= sigma < math.inf:
        raise InputError(f"sigma must be a number from 0 up, not {sigma}")
    if sigma is not None and noise == "poisson":
        raise InputError("Poisson noise has no single sigma; leave it out, and the noise is measured")
    with world.together():
        picture = load_picture(image, "the picture", config.data.patch or 8)
        if world.is_root:
            check(picture)
    known = known_values(picture)
    scale = Range.of(picture.values, known)
    pixels = scale.to_pixels(picture.values, known)
    if picture.channels == 3 and all(_is_grey(page) for page in np.split(pixels, picture.pages, axis=2)):
        pixels = pixels[..., ::3].copy()  # the channels share their noise too
    pieces = picture.pages * math.ceil(picture.channels / _MOST_BANDS)
    model = world.on_root(lambda: _noise_model(pixels, pieces, scale, sigma, noise))
    if isinstance(model, PoissonNoise):
        facts = {"gain": model.gain * scale.span}
    else:
        facts = {"sigma": model.sigma * scale.span if sigma is None else sigma}
    outcome = Outcome(picture, [as_array(picture)], facts=facts)
    if isinstance(model, GaussianNoise) and model.sigma < LEAST_NOISE:
        return outcome

    pixels = model.stabilise(pixels)
    pages, copies = np.array_split(pixels, pieces, axis=2), picture.values.shape[2] // pixels.shape[2]
    size = _patch_size(pixels)
    config = for_own_atoms(config, size)

    def learn_alone() -> PatchDictionary:
        patches = _training_patches(pages, config.data.patch)
        return learn_patches({0: patches}, 1, config, World(), progress.part(0, 0.05, "learning"))

    dictionary = world.on_root(learn_alone)
    if picture.no_data is not None:
        pixels[:] = model.stabilise(scale.to_pixels(without_gaps(picture))[..., ::copies])
    for page, part in zip(pages, progress.part(0.05, 1, "filtering").split(pieces), strict=True):
        means = page.mean(axis=(0, 1), dtype=np.float64)
        _clean(page, dictionary, (size + 7) // 2, world, part)
        if isinstance(model, GaussianNoise):  # patch matching shifts the mean if the noise is in fact skewed
            page += means - page.mean(axis=(0, 1), dtype=np.float64)
    for strip in np.array_split(pixels, 1 + pixels.size // _STRIP_VALUES):
        strip[:] = model.restore(strip)
    values = np.repeat(_convert_conserving_flux(pixels, picture, scale, model), copies, axis=2)
    outcome.picture, outcome.learned = with_values(picture, values, picture.no_data), dictionary.learned
    return outcome


def _convert_conserving_flux(
    pixels: np.ndarray, noisy: Picture, scale: Range, model: GaussianNoise | PoissonNoise
) -> np.ndarray:
    """Return the denoised `pixels` in the dtype and units of `noisy`."""
    values = np.empty(pixels.shape, scale.dtype)
    known = np.broadcast_to(known_values(noisy), noisy.values.shape)
    for channel, plane in enumerate(np.moveaxis(pixels, 2, 0)):
        index = np.s_[..., channel * known.shape[2] // pixels.shape[2]]
        if isinstance(model, PoissonNoise):
            counts = (scale.to_pixels(noisy.values[index], known[index]) - model.dark) / model.gain
            plane = (
                correct_photon_estimate(counts, (plane - model.dark) / model.gain) * model.gain + model.dark
            )
        plane = scale.to_floats(plane * known[index])
        values[..., channel] = plane if scale.dtype.kind == "f" else round_conserving_sums(plane)
    return values


def _is_grey(page: np.ndarray) -> bool:
    return all(np.array_equal(page[..., 0], page[..., channel], equal_nan=True) for channel in (1, 2))


def _noise_model(
    pixels: np.ndarray, pieces: int, scale: Range, sigma: float | None, noise: str
) -> GaussianNoise | PoissonNoise:
    if sigma is not None:
        return GaussianNoise.of(pixels, min(sigma / (scale.span or 1), 1.0))
    gaussian = GaussianNoise.of(pixels, estimate_sigma(np.array_split(pixels, pieces, axis=2)))
    if noise == "gaussian":
        return gaussian
    poisson = estimate_low_count_poisson(pixels)
    is_low_count = poisson and np.nanmedian(pixels[::3, ::3]) < poisson.dark + _LOW_COUNT * poisson.gain
    if not is_low_count and (gaussian.sigma >= LEAST_NOISE or noise == "poisson"):
        poisson = estimate_poisson(pixels) or poisson
    if noise == "poisson" and not poisson:
        poisson = assume_poisson(pixels, min(0, -scale.low / (scale.span or 1)))
    return poisson if poisson and poisson.gain > LEAST_NOISE**2 else gaussian


def _patch_size(pixels: np.ndarray) -> int:
    """From 7 to 11: the less the picture stands out from its noise, the more pixels it takes to see it."""
    variance = np.mean([np.nanvar(plane) for plane in np.moveaxis(pixels, 2, 0) if np.isfinite(plane).any()])
    contrast = math.sqrt(max(float(variance) - 1, 1))
    return min(max(7, round(6 + 6 / contrast)), 11, *pixels.shape[:2])


def _noise_energy(features: int, margin: float) -> float:
    return (math.sqrt(features) + margin) ** 2


def _training_patches(pages: list[np.ndarray], size: int) -> np.ndarray:
    """Of each page's first principal component. Atoms would fit patches of mere noise, so none is kept."""
    blocks = []
    for page in pages:
        bands = page[..., np.isfinite(page).any(axis=(0, 1))]
        if bands.size:
            main = bands @ principal_axes(np.nan_to_num(bands[::2, ::2], nan=np.nanmean(bands)))[1][:, :1]
            blocks.append(extract_patches(main, size, limit=math.ceil(_TRAINING_PATCHES / len(pages))))
    patches = np.vstack(blocks)
    return patches[energies(patches) > _noise_energy(size * size, _TRAINING_MARGIN)]


def _clean(
    page: np.ndarray, dictionary: PatchDictionary, group_size: int, world: World, progress: Progress
) -> None:
    """In place, on the principal components of the channels, in which the noise is as white as before."""
    variances, axes = world.on_root(lambda: principal_axes(page))
    mean = page.mean(axis=(0, 1), dtype=np.float64).astype(np.float32)
    page -= mean
    noisy = np.empty((page.shape[2], *page.shape[:2]), np.float32)
    for row, line in enumerate(page):
        noisy[:, row] = (line @ axes).T
    kept = _components_with_signal(noisy, variances)
    size, pilot = dictionary.size, np.empty_like(noisy[:kept])
    corners, max_error = grid(page.shape, size, 2), _noise_energy(size * size, _CODING_MARGIN)
    for component, part in enumerate(progress.part(0, 0.2).split(kept)):
        plane = noisy[component, :, :, None]
        estimate = approximate_patches(plane, size, dictionary.atoms, _MAX_SPARSITY, max_error)
        pilot[component] = average_patches(plane, size, corners, estimate, world=world, progress=part)[..., 0]
    filter_similar_patches(noisy[:kept], pilot, group_size, world, progress.part(0.2, 1))
    limit = _noise_energy(len(noisy), _OUTLIER_MARGIN)
    for row, line in enumerate(page):
        cleaned = (axes[:, :kept] @ pilot[:, row]).T
        if len(noisy) > 3:  # a rare spectrum leaves one pixel with far more than the noise
            removed = line - cleaned
            cleaned += removed * (1 - limit / np.square(removed).sum(axis=1, keepdims=True).clip(limit))
        line[:] = cleaned + mean


def _components_with_signal(components: np.ndarray, variances: np.ndarray) -> int:
    """Three, or up to the last that varies more than noise would, in its pixels or in blocks of them."""
    count, pixels = len(components), components[0].size
    most = 1.1 * (1 + math.sqrt(count / pixels)) ** 2  # the Marchenko-Pastur edge, with a margin for sigma
    most_in_blocks = 1.1 * (1 + 3 * math.sqrt(16 / pixels)) ** 2 / 16
    while count > 3 and variances[count - 1] < most:
        if np.mean(block_means(components[count - 1], 4) ** 2) > most_in_blocks:
            break
        count -= 1
    return count
