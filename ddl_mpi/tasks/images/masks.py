"""What a mask means, as arrays and as editors save them."""

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.tasks.images.inputs import (
    PictureLike,
    brightness,
    describe_size,
    known_values,
    load_picture,
    name_of,
)


def missing_values(mask: PictureLike, picture: Picture, name: str) -> np.ndarray:
    """What is to be filled in the picture called `name`: H x W x 1, or x C for a mask per channel."""
    marks, mask_name = load_picture(mask, "the mask", finite=False), name_of(mask, "the mask")
    shape = picture.values.shape
    if marks.values.shape[:2] != shape[:2]:
        sizes = describe_size(marks.values.shape), describe_size(shape)
        raise InputError(f"{mask_name} is {sizes[0]} pixels, but {name} is {sizes[1]}")
    if marks.pages > 1 and marks.values.shape != shape and marks.pages != picture.pages:
        raise InputError(f"{mask_name} has {marks.pages} pages, but {name} has {picture.pages}")
    if marks.lossy:  # its ringing would count as marks
        levels = brightness(marks.values / 1.0)[..., None]
        missing = levels > levels.max() / 2
    else:
        missing = marks.values != 0
    if marks.alpha is not None and not marks.alpha.all():
        missing = missing & (marks.broadcast_alpha() != 0)
        if marks.alpha.any() and not missing.any():
            raise InputError(f"{mask_name} is black on transparent; paint the missing pixels white")
    if _shows_the_picture(marks, picture):
        erased = ~known_values(marks) | (marks.broadcast_alpha() < marks.white)
        if not erased.any():
            raise InputError(
                f"{mask_name} shows the picture itself, with no transparent hole; a mask is white where "
                "pixels are missing, and black elsewhere"
            )
        return erased if erased.shape == shape else erased.max(axis=2, keepdims=True)
    if np.isnan(marks.values).any():
        raise InputError(f"{mask_name} holds NaN; it must be zero where pixels are known")
    if missing.shape == shape and not _is_paint(marks, picture, np.asarray(mask).dtype == bool):
        return missing
    by_page = missing.reshape(*shape[:2], marks.pages if not marks.lossy else 1, -1).any(axis=3)
    return by_page if by_page.shape[2] == 1 else np.repeat(by_page, picture.channels, axis=2)


def _shows_the_picture(marks: Picture, picture: Picture) -> bool:
    """Whether most of the mask is a copy of the picture, as when a hole was erased in an editor."""
    ours, theirs = brightness(picture.pixels), brightness(marks.pixels)
    shown = (theirs != 0) & np.isfinite(ours + theirs) & marks.broadcast_alpha().any(axis=2)
    if shown.mean() < 0.5 and not np.array_equal(ours, theirs, equal_nan=True):
        return False
    pair = ours[shown], theirs[shown]
    return bool(shown.any() and all(map(np.ptp, pair)) and np.corrcoef(pair)[0, 1] > 0.99)


def _is_paint(marks: Picture, picture: Picture, is_boolean: bool) -> bool:
    """Whether a colour mask is strokes of, say, red, which mean whole pixels and not their red channel.

    It is not if it holds only 0 and 1, or if the picture is blank in just the marked channels.
    """
    if marks.channels != 3 or is_boolean or marks.values.max() <= 1:
        return False
    marked, blank = marks.values != 0, (picture.values == 0) | ~known_values(picture)
    return not blank[marked].all() or bool(blank[marked.any(axis=2)].all())
