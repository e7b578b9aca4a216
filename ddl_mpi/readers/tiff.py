"""TIFF: any depth, pages, bands, and the no-data marks and masks of GeoTIFF."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from tifffile import (
    COMPRESSION,
    EXTRASAMPLE,
    FILETYPE,
    PHOTOMETRIC,
    SAMPLEFORMAT,
    TiffFile,
    TiffPage,
    TiffWriter,
)

from ddl_mpi.errors import InputError
from ddl_mpi.readers.pixels import (
    ORIENTATION_TAG,
    Picture,
    join_pages,
    require_readable_size,
    to_pixels,
    to_values,
    upright,
)

_PROFILE_TAG, _NO_DATA_TAG = 34675, 42113
_PLAIN = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.RGB
_ALPHA_KINDS = EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA
_get_page_layout = attrgetter("shaped", "dtype", "photometric", "bitspersample", "extrasamples")


def read_tiff(path: Path, render: Callable[[Path, list[int]], Picture]) -> Picture:
    """Every page but previews. `render` gives the colours of palette, CMYK and bilevel pages."""
    with TiffFile(path) as file:
        stored = [page.aspage() for page in file.pages]
        stored = [page for page in stored if not page.is_reduced] or stored[:1]
        pages = [page for page in stored if not page.is_mask]
        # ImageJ may describe only the first page of a stack.
        stacks: Any = file.series if len(file.pages) == 1 and file.series[0].is_truncated else pages
        sizes = [math.prod(shape) for page in stored for shape in (page.shape, page.chunks)]
        require_readable_size(path, max(sum(stack.size for stack in stacks), *sizes))
        _require_whole(path, file, stored)
        if len(set(map(_get_page_layout, pages))) > 1:
            raise InputError(f"the pages of {path} differ in size or type; save each on its own")
        first = pages[0]
        orientation, mark = first.tags.valueof(ORIENTATION_TAG, 1), None
        with suppress(ValueError):  # some writers spell the lack of a mark as "None"
            mark = float(first.tags.valueof(_NO_DATA_TAG, "").replace(",", "."))
        masks = [page.asarray() == 0 for page in stored if page.is_mask][: len(pages)]
        lossy = first.compression == COMPRESSION.JPEG
        is_plain = first.photometric in _PLAIN or (lossy and first.photometric == PHOTOMETRIC.YCBCR)
        if (first.bitspersample == 1 and first.samplesperpixel == 1) or not is_plain:
            picture = render(path, [page.treeindex[0] for page in pages])
            masks += [first.asarray() == mark] if mark is not None and first.ndim == 2 else []
        else:
            extra_samples = _get_extra_samples(first)
            # tifffile scales channels of unequal depths, such as RGB565, to the full range of the dtype.
            is_unscaled = isinstance(first.bitspersample, int) and first.sampleformat == SAMPLEFORMAT.UINT
            picture = join_pages(
                path,
                [upright(page, orientation) for stack in stacks for page in _decode(path, stack, first)],
                _find_alpha_index(extra_samples, first.samplesperpixel),
                2**first.bitspersample - 1 if is_unscaled else None,
                colour_profile=first.tags.valueof(_PROFILE_TAG),
                mark=mark,
                zero_is_white=first.photometric == PHOTOMETRIC.MINISWHITE,
                extra_samples=extra_samples,
                lossy=lossy,
            )
    masked = upright(np.dstack(masks), orientation).max(axis=2, keepdims=True) if masks else None
    return _restated(replace(picture, masked=masked), np.divide)


def _get_extra_samples(page: TiffPage) -> tuple[int, ...]:
    """The ExtraSamples tag with one entry per sample beyond grey or RGB. Some writers omit entries."""
    is_grey = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
    count = max(0, page.samplesperpixel - (1 if is_grey else 3))
    padded = (EXTRASAMPLE.UNSPECIFIED,) * count + tuple(page.extrasamples)
    return padded[len(padded) - count :]


def _find_alpha_index(extra_samples: tuple[int, ...], sample_count: int) -> int | None:
    """The index, among a pixel's `sample_count` samples, of the first extra sample that is alpha."""
    indexed = enumerate(extra_samples, sample_count - len(extra_samples))
    return next((index for index, kind in indexed if kind in _ALPHA_KINDS), None)


def _require_whole(path: Path, file: TiffFile, pages: list[TiffPage]) -> None:
    """tifffile only logs a lost page, and leaves a lost strip blank."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    if any(file.filehandle.read(file.tiff.offsetsize)) or any(
        len(page.dataoffsets) < math.prod(page.chunked)
        or np.add(page.dataoffsets, page.databytecounts).max() > file.filehandle.size
        for page in pages
    ):
        raise InputError(f"{path} is truncated")


def _decode(path: Path, stack: Any, first: TiffPage) -> np.ndarray:
    """Pages x H x W x C."""
    values = stack.asarray().reshape(-1, *first.shaped)  # pages, planes, depth, H, W, interleaved bands
    values = values.view(np.uint8) if values.dtype == bool else values
    if values.dtype.kind not in "uif" or (values.dtype.kind != "f" and values.itemsize > 4):
        raise InputError(f"{path} holds {values.dtype} values; use integers up to 32 bits, or floats")
    return np.moveaxis(values, 1, -1).reshape(-1, first.imagelength, first.imagewidth, first.samplesperpixel)


def _restated(picture: Picture, by_alpha: np.ufunc) -> Picture:
    """From a TIFF's conventions to ours with `np.divide`, and back with `np.multiply`."""
    values, mark = picture.values, picture.mark
    alpha_kind = next((kind for kind in picture.extra_samples if kind in _ALPHA_KINDS), None)
    if alpha_kind == EXTRASAMPLE.ASSOCALPHA:
        opacity = to_pixels(picture.broadcast_alpha(), picture.white)
        opacity = np.where(opacity, opacity, 1 if by_alpha is np.divide else 0)
        converted = to_values(by_alpha(values / picture.white, opacity), values.dtype, picture.white)
        # Only grey or RGB is premultiplied; the other extra samples are independent bands.
        is_colour = np.arange(picture.channels) <= picture.channels - len(picture.extra_samples)
        values = np.where(np.tile(is_colour, picture.pages), converted, values)
    if picture.zero_is_white:
        top = values.dtype.type(-1 if values.dtype.kind == "i" else picture.white)
        values, mark = top - values, None if mark is None else float(top) - mark
    return replace(picture, values=values, mark=mark)


def write_tiff(buffer: BytesIO, picture: Picture) -> None:
    """In the conventions of the file that the picture came from."""
    bit_depth = int(picture.white).bit_length()
    is_packed = picture.max_value == 2**bit_depth - 1 and picture.values.dtype.kind == "u"
    picture = _restated(picture if is_packed else picture.scale_to_dtype(), np.multiply)
    sample_count, extras = picture.channels + (picture.alpha is not None), picture.extra_samples
    if not extras:
        colour_count = 3 if picture.channels == 3 and not picture.zero_is_white else 1
        extras = (EXTRASAMPLE.UNSPECIFIED,) * (picture.channels - colour_count)
        extras += () if picture.alpha is None else (EXTRASAMPLE.UNASSALPHA,)
    is_colour = sample_count - len(extras) == 3
    pages = picture.interleaved(_find_alpha_index(extras, sample_count))
    with TiffWriter(buffer) as file:
        file.write(
            np.stack(pages) if len(pages) > 1 else pages[0],
            photometric="rgb" if is_colour else "miniswhite" if picture.zero_is_white else "minisblack",
            planarconfig="contig" if pages[0].ndim == 3 else None,
            extrasamples=extras,
            bitspersample=bit_depth if is_packed else None,
            compression=None if is_packed else "zlib",  # tifffile cannot compress packed samples
            iccprofile=picture.colour_profile,
            extratags=[] if picture.mark is None else [(_NO_DATA_TAG, "s", 0, f"{picture.mark:.17g}", False)],
        )
        if picture.masked is not None and picture.masked.any():
            file.write(~picture.masked.any(axis=2), photometric="mask", subfiletype=FILETYPE.MASK)
