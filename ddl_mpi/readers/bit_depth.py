"""Decoding PNG, JPEG 2000 and Netpbm files in their own units, where Pillow rescales or truncates them."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.readers.pixels import to_pixels, to_values

Decoded = tuple[np.ndarray | None, int | None]
"""The values, or None if Pillow's are the file's own; and the white level, or None for the dtype's."""

_JPEG2000_MARKERS = b"\xff\x4f\xff\x51"  # SOC and SIZ, which start the codestream
_COMPONENT_COUNT_OFFSET = 40  # of SIZ's Csiz field; three bytes per component follow (ITU-T T.800, A.5.1)
_SIGNED_FLAG = 0x80


def decode_native_depth(path: Path, image: Any) -> Decoded:
    """Decode the file at `path`, which Pillow has opened as `image` but not loaded."""
    decode = {"PNG": _decode_png, "JPEG2000": _decode_jpeg2000, "PPM": _decode_netpbm}.get(image.format)
    return decode(path, image) if decode else (None, None)


def _decode_png(path: Path, image: Any) -> Decoded:
    raw_mode = image.tile[0][3]
    max_value = {"L;2": 3, "L;4": 15}.get(raw_mode)
    if not max_value and ";16" not in raw_mode:
        return None, None
    from imagecodecs import png_decode

    values = png_decode(path.read_bytes())  # libpng scales 2 and 4 bits to 8
    return (values // (255 // max_value) if max_value else values), max_value


def _decode_jpeg2000(path: Path, image: Any) -> Decoded:
    from imagecodecs import jpeg2k_decode

    encoded = path.read_bytes()
    offset = encoded.index(_JPEG2000_MARKERS) + _COMPONENT_COUNT_OFFSET
    component_count = int.from_bytes(encoded[offset : offset + 2])
    precision, *other_precisions = set(encoded[offset + 2 : offset + 2 + 3 * component_count : 3])
    bit_depth = (precision & ~_SIGNED_FLAG) + 1
    if bit_depth == 8 or other_precisions or image.mode in ("P", "PA", "CMYK"):
        return None, None
    values = jpeg2k_decode(encoded)
    if precision & _SIGNED_FLAG:  # the most negative value is black, as in Pillow
        values = values.astype(f"u{values.itemsize}") + 2 ** (bit_depth - 1)
    return values, 2**bit_depth - 1


def _decode_netpbm(path: Path, image: Any) -> Decoded:
    decoder, _, offset, arguments = image.tile[0]
    if decoder == "raw" or image.mode == "1":
        return (np.asarray(image).astype(np.uint16) if image.mode == "I" else None), None
    max_value = arguments[1]
    dtype = np.dtype(np.uint8 if max_value < 256 else np.uint16)
    if decoder == "ppm_plain":  # Pillow scales text samples to 8 bits, or to 16 if they are grey
        pixels = to_pixels(np.asarray(image), 65535 if image.mode == "I" else 255)
        return to_values(pixels, dtype, max_value), max_value
    shape = image.height, image.width, len(image.getbands())
    values = np.fromfile(path, dtype.newbyteorder(">"), math.prod(shape), offset=offset)
    return values.reshape(shape).clip(max=max_value).astype(dtype), max_value
