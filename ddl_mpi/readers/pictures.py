"""Users' pictures: TIFF and whatever Pillow reads, upright, and written back at their own depth."""

import math
import warnings
from io import BytesIO
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.readers.bit_depth import decode_native_depth
from ddl_mpi.readers.pixels import (
    ORIENTATION_TAG,
    Picture,
    join_pages,
    require_readable_size,
    upright,
)
from ddl_mpi.storage.atomic import atomic_path

_JPEG, _TIFF = (".jpg", ".jpeg"), (".tif", ".tiff")
WRITTEN_SUFFIXES = (".png", *_JPEG, *_TIFF)
_NETPBM = (".pbm", ".pgm", ".ppm", ".pnm", ".pfm")
_OTHERS = (".bmp", ".gif", ".webp", ".avif", ".jp2", ".j2k", ".jfif", ".tga", ".pcx", ".qoi", ".ras", ".sgi")
PICTURE_SUFFIXES = (*WRITTEN_SUFFIXES, *_NETPBM, *_OTHERS)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def read_picture(path: str | Path) -> Picture:
    """Read a picture by its content, whatever its suffix."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            is_tiff = file.read(4) in _TIFF_SIGNATURES
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes below our own limit
            if not is_tiff:
                return _read_with_pillow(path)
            from ddl_mpi.readers.tiff import read_tiff

            return read_tiff(path, _read_with_pillow)
    except ReportedError, MemoryError, ImportError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} is too large: {error}") from error
    except Exception as error:  # each decoder has its own exceptions
        raise InputError(f"{path} is truncated, damaged, or not a picture ({error})") from error


def _read_with_pillow(path: Path, frames: list[int] | None = None) -> Picture:
    from PIL import Image

    with Image.open(path) as image:
        if image.format in ("EPS", "FITS"):  # Pillow runs one as a program, and swaps the other's bytes
            raise InputError(f"{path} is in the {image.format} format; save it as a PNG or TIFF")
        # A phone's JPEG and a Photoshop file have further frames, but they are not pages.
        frames = frames or [*range(1 if image.format in ("MPO", "PSD") else getattr(image, "n_frames", 1))]
        pages, first = [], image.tell()
        for frame in frames:
            image.seek(first + frame)
            is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "PA"
            require_readable_size(path, len(frames) * math.prod(image.size) * (1 if is_grey else 3))
            values, max_value = decode_native_depth(path, image) if len(frames) == 1 else (None, None)
            if values is None:
                mode = ("L" if is_grey else "RGB") + ("A" if image.has_transparency_data else "")
                values = np.asarray(image if image.mode[0] in "IF" else image.convert(mode))
            # Pillow turns a TIFF while it loads, and then drops the tag.
            pages.append(upright(np.atleast_3d(values), image.getexif().get(ORIENTATION_TAG, 1)))
        profile = None if image.mode == "CMYK" else image.info.get("icc_profile")
        lossy = image.format in ("JPEG", "MPO", "WEBP", "AVIF", "JPEG2000")
    alpha_index = -1 if pages[0].shape[2] in (2, 4) else None
    return join_pages(path, pages, alpha_index, max_value, colour_profile=profile, lossy=lossy)


def check_format(path: Path, picture: Picture) -> None:
    """Refuse a file name whose format would lose the picture's depth, bands, transparency or no-data."""
    suffix, dtype = path.suffix.lower(), picture.values.dtype
    if suffix not in WRITTEN_SUFFIXES:
        raise InputError(f"{path} must end in one of {', '.join(WRITTEN_SUFFIXES)}")
    losses = {
        f"{picture.pages} pages": picture.pages > 1,
        f"{picture.channels} bands": picture.channels not in (1, 3),
        f"{dtype} values": dtype not in ((np.uint8,) if suffix in _JPEG else (np.uint8, np.uint16)),
        "transparency": suffix in _JPEG and picture.alpha is not None,
        "no-data marks": picture.no_data is not None,
    }
    if suffix not in _TIFF and any(losses.values()):
        raise InputError(f"{path} cannot hold {' or '.join(filter(losses.get, losses))}; write a .tif")


def write_picture(path: Path, picture: Picture) -> None:
    """Write the format that the suffix names, whole or not at all."""
    check_format(path, picture)
    suffix, buffer = path.suffix.lower(), BytesIO()
    if suffix in _TIFF:
        from ddl_mpi.readers.tiff import write_tiff

        write_tiff(buffer, picture)
    elif picture.values.dtype == np.uint16:
        from imagecodecs import png_encode

        buffer.write(png_encode(picture.scale_to_dtype().interleaved()[0]))
    else:
        from PIL import Image

        options = {"quality": 95, "subsampling": 0} if suffix in _JPEG else {"compress_level": 3}
        kind = "JPEG" if suffix in _JPEG else "PNG"
        Image.fromarray(picture.scale_to_dtype().interleaved()[0]).save(
            buffer, kind, icc_profile=picture.colour_profile, **options
        )
    with atomic_path(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())
