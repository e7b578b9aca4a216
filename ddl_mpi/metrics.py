"""Measures of picture quality: QABF, EN, OCE and MI for fusion, PSNR and SSIM against a known original.

Pictures are H x W or H x W x C. A measure of several channels is the mean over them, and a grey source
is compared with each channel of a colour result. NaN or masked pixels of the original, or of any source,
are left out.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from ddl_mpi.errors import InputError
from ddl_mpi.readers.pixels import Picture, white_level

__all__ = ["entropy", "fusion_scores", "mutual_information", "overall_cross_entropy", "psnr", "qabf", "ssim"]

ImageLike = ArrayLike | Picture

SSIM_WINDOW = 11
_STRIP_ROWS = 128  # keeps QABF's temporaries small on large pictures


def qabf(sources: Sequence[ImageLike], fused: ImageLike, *, vifb: bool = False) -> float:
    """How much of the sources' edges the fused picture keeps, from 0 to 0.975 (Xydeas and Petrovic 2000).

    `vifb` follows the VIFB benchmark, which gives a purely vertical gradient the same angle whatever its
    sign. The default follows the MFIF benchmark. Sources without any edge give NaN.
    """
    return float(np.mean([_plane_qabf(*planes, vifb) for planes in _planes(sources, fused)]))


def entropy(picture: ImageLike) -> float:
    """EN: the entropy in bits of the histogram of 256 grey levels."""
    histograms = [_histogram(plane) for _, plane in _planes([picture], picture)]
    return float(np.mean([0 - _divergence(counts / counts.sum(), np.ones(256)) for counts in histograms]))


def overall_cross_entropy(sources: Sequence[ImageLike], fused: ImageLike) -> float:
    """OCE: the mean Kullback-Leibler divergence in bits between each source's histogram and the result's.

    It is 0 for equal histograms, and never negative. A level of the source that the result lacks counts as
    half a pixel there, since it would make the divergence infinite.
    """
    divergences = []
    for source_planes, fused_plane in _planes(sources, fused):
        counts = _histogram(fused_plane)
        for source in map(_histogram, source_planes):
            result = np.maximum(counts, 0.5 * (source > 0))
            divergences.append(_divergence(source / source.sum(), result / result.sum()))
    return float(np.mean(divergences))


def mutual_information(sources: Sequence[ImageLike], fused: ImageLike) -> float:
    """MI: the bits that the result's 256 grey levels share with each source's, summed over the sources.

    An unchanged source scores its whole entropy, so this measure alone rewards not fusing at all.
    """
    sums = []
    for source_planes, fused_plane in _planes(sources, fused):
        known, bits = ~np.isnan(fused_plane), 0.0
        for source in source_planes:
            pairs = _grey_levels(source[known]).astype(np.int32) * 256 + _grey_levels(fused_plane[known])
            joint = np.bincount(pairs, minlength=256**2).reshape(256, 256) / len(pairs)
            bits += _divergence(joint, np.outer(joint.sum(axis=1), joint.sum(axis=0)))
        sums.append(bits)
    return float(np.mean(sums))


def fusion_scores(sources: Sequence[ImageLike], fused: ImageLike) -> dict[str, float]:
    """The three measures of the paper's Table II."""
    return {"QABF": qabf(sources, fused), "EN": entropy(fused), "OCE": overall_cross_entropy(sources, fused)}


def psnr(original: ImageLike, result: ImageLike) -> float:
    """Peak signal-to-noise ratio in dB. The peak is the original's white."""
    error = np.nanmean(np.square(np.subtract(*_pair(original, result))))
    return float(10 * np.log10(255**2 / error)) if error else float("inf")


def ssim(original: ImageLike, result: ImageLike) -> float:
    """Structural similarity as Wang et al. (2004) define it: a Gaussian window of 11 pixels, sigma 1.5."""
    from skimage.metrics import structural_similarity

    pair, edge = _pair(original, result), SSIM_WINDOW // 2
    if min(pair[0].shape[:2]) < SSIM_WINDOW:
        raise InputError(f"SSIM needs pictures of at least {SSIM_WINDOW} x {SSIM_WINDOW} pixels")
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    local = structural_similarity(*pair, data_range=255, channel_axis=2, full=True, **window)[1]
    local = local[edge:-edge, edge:-edge]
    return float(np.nanmean(local)) if np.isfinite(local).any() else float("nan")


def _levels(references: Sequence[ImageLike], result: ImageLike) -> list[np.ndarray]:
    """The references, then the result, on the scale 0 to 255, and with NaN where a reference has no data.

    White is a file's declared `max_value`, or the largest value of an unsigned 8- or 16-bit type. Other types
    name no scale: theirs is 1 if such references stay below 2 (noise and ringing overshoot), 255 if below
    510, else their peak.
    """
    *arrays, last = pictures = [_checked(picture) for picture in (*references, result)]
    if not arrays:
        raise InputError("there are no sources")
    for array in arrays:
        if array.shape[:2] != last.shape[:2]:
            raise InputError(f"the pictures differ in size: {array.shape[:2]} and {last.shape[:2]}")
    gaps = reduce(np.logical_or, (np.ma.getmaskarray(array).any(axis=2, keepdims=True) for array in arrays))
    if gaps.all() or (np.ma.getmaskarray(last) & ~gaps).any():
        raise InputError("a picture holds only NaN or no-data, or the result does where the others do not")
    named = [
        (image.max_value if isinstance(image, Picture) else None)
        or (white_level(array.dtype) if array.dtype in (np.uint8, np.uint16) else None)
        for image, array in zip((*references, result), pictures, strict=True)
    ]
    unnamed = [array for array, white in zip(arrays, named, strict=False) if not white]
    peak = max((max(float(array.max()), -float(array.min())) for array in unnamed), default=0)
    whites = [white or (1 if peak < 2 else 255 if peak < 510 else peak) for white in named[:-1]]

    def scaled(array: np.ndarray, white: float) -> np.ndarray:
        array = np.where(gaps, np.nan, np.ma.getdata(array)) if gaps.any() else np.ma.getdata(array)
        return array if white == 255 else array * np.float64(255 / white)

    def misfit(white: float) -> float:
        """Capped, so that a few wild pixels cannot choose the scale."""
        difference = scaled(last, white).mean(axis=2) - levels[0].mean(axis=2)
        return float(np.nanmean(np.abs(difference).clip(max=255)))

    levels = list(map(scaled, arrays, whites, strict=False))
    # A result of another kind of type may be in the references' units, or in its own.
    alike = [white for white, name in zip(whites, named, strict=False) if name == named[-1]]
    options = alike[:1] or [*whites, *([named[-1]] if named[-1] else [1, 255])]
    return [*levels, scaled(last, min(options, key=misfit) if len(set(options)) > 1 else options[0])]


def _checked(picture: ImageLike) -> np.ma.MaskedArray:
    if isinstance(picture, Picture):
        picture = np.ma.masked_array(picture.values, False if picture.no_data is None else picture.no_data)
    array: np.ma.MaskedArray = np.ma.asanyarray(picture)
    if array.ndim not in (2, 3) or array.size == 0 or array.dtype.kind not in "buif":
        raise InputError(f"a picture is H x W or H x W x C numbers, not {array.dtype} {array.shape}")
    if np.isinf(array).any():
        raise InputError("a picture holds infinity")
    return np.ma.masked_array(array, np.isnan(array.data)).reshape(*array.shape[:2], -1)


def _pair(original: ImageLike, result: ImageLike) -> list[np.ndarray]:
    first, second = _levels([original], result)
    if first.shape != second.shape:
        raise InputError(f"the pictures have {first.shape[2]} and {second.shape[2]} channels")
    return [first.astype(np.float64), second.astype(np.float64)]


def _planes(sources: Sequence[ImageLike], fused: ImageLike) -> Iterator[tuple[list[np.ndarray], np.ndarray]]:
    *inputs, result = _levels(list(sources), fused)
    channels = result.shape[2]
    if any(source.shape[2] not in (1, channels) for source in inputs):
        raise InputError(f"each source must be grey, or have the fused picture's {channels} channels")
    for channel in range(channels):
        yield [source[..., channel % source.shape[2]] for source in inputs], result[..., channel]


def _histogram(plane: np.ndarray) -> np.ndarray:
    return np.bincount(_grey_levels(plane[~np.isnan(plane)]), minlength=256)


def _divergence(shares: np.ndarray, others: np.ndarray) -> float:
    """Kullback and Leibler's, in bits."""
    used = shares > 0
    return float(shares[used] @ np.log2(shares[used] / others[used]))


def _grey_levels(values: np.ndarray) -> np.ndarray:
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _edges(padded: np.ndarray, vifb: bool) -> tuple[np.ndarray, np.ndarray]:
    """Sobel strength and angle. Rounding keeps zero gradients zero in pictures that were rescaled."""
    padded = padded.astype(np.float64).round(3)
    across, down = padded[:, 2:] - padded[:, :-2], padded[2:] - padded[:-2]
    across = (across[:-2] + 2 * across[1:-1] + across[2:]).round(6)
    down = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    angle = np.arctan(down / np.where(across == 0, 1e-5, across))
    if vifb:
        angle[across == 0] = -np.pi / 2  # its +pi/2, with one axis mirrored
    return np.hypot(across, down), angle


def _plane_qabf(sources: list[np.ndarray], fused: np.ndarray, vifb: bool) -> float:
    padded = [np.pad(plane, 1) for plane in (fused, *sources)]
    kept = total = 0.0
    for top in range(0, len(fused), _STRIP_ROWS):
        edges = (_edges(plane[top : top + _STRIP_ROWS + 2], vifb) for plane in padded)
        fused_strength, fused_angle = next(edges)
        for strength, angle in edges:
            ratio = np.minimum(strength, fused_strength) / np.maximum(strength, fused_strength).clip(1e-9)
            if vifb:  # it scores equal strengths by their size, which saturates the sigmoid
                ratio = np.where(strength == fused_strength, 255 * strength, ratio)
            alignment = 1 - np.abs(angle - fused_angle) / (np.pi / 2)
            quality = 0.9994 / (1 + np.exp(-15 * (ratio - 0.5)))
            quality *= 0.9879 / (1 + np.exp(-22 * (alignment - 0.8)))
            kept += float(np.nansum(quality * strength))
            total += float(np.nansum(strength))
    return kept / total if total else float("nan")
