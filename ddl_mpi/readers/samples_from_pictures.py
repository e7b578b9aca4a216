"""Pictures as samples: the patches of each, or each one whole."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.patches import complete_patches, extract_patches, patch_starts, require_one_patch
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.readers.samples import Reading, Samples, checked, spans


def picture_samples(path: Path, reading: Reading) -> Samples:
    picture = read_picture(path)
    pixels, raw_bytes = picture.pixels, picture.values.nbytes
    shape = height, width, channels = pixels.shape
    if not reading.patch:
        row = pixels.reshape(1, -1)
        note = f"each a whole picture of {width} x {height} x {channels}"
        whole = Samples(
            str(path),
            1,
            Features(row.size, pixels=shape),
            row.dtype,
            lambda: iter([row]),
            (note,),
            raw_bytes_each=raw_bytes,
        )
        return checked(
            whole, lambda _, feature: f"{path}, pixel row {feature // channels // width + 1}", reading
        )

    size, step = reading.patch, reading.step or max(1, reading.patch // 4)
    require_one_patch(pixels, size, str(path))
    rows, complete = patch_starts(height, size, step), complete_patches(pixels, size, step)
    features, count = Features.of_patches(size, channels, not reading.keep_mean), int(complete.sum())
    if np.isinf(pixels).any():
        raise InputError(f"{path} holds infinity; mark such pixels as NaN")
    if not count:
        raise InputError(f"every {size} x {size} patch of {path} touches a no-data pixel")
    if count < complete.size and reading.width and not reading.drop_missing:  # codes go by position
        raise InputError(f"{path} has no-data pixels; leave out the patches there with --drop-missing")
    strips = [rows[span] for span in spans(len(rows), complete.shape[1] * features.width)]

    def blocks() -> Iterator[np.ndarray]:
        pixels = read_picture(path).pixels  # again, so that a folder of photographs is never held at once
        if pixels.shape != shape or complete_patches(pixels, size, step).sum() != count:
            raise InputError(f"{path} changed while it was read")
        for tops in strips:
            yield extract_patches(pixels[tops[0] : tops[-1] + size], size, step, not reading.keep_mean)

    means = "kept" if reading.keep_mean else "removed"
    notes = [f"{size} x {size} x {channels} patches at step {step}, means {means}"]
    notes += [f"left out {complete.size - count:,} that touch no-data"] if count < complete.size else []
    return Samples(
        str(path), count, features, pixels.dtype, blocks, tuple(notes), raw_bytes_each=raw_bytes / count
    )
