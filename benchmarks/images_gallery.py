"""Draws the before-and-after pictures of docs/pictures from scikit-image's public-domain and CC0 samples."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter
from skimage import data as samples

import ddl_mpi

FOLDER = Path(__file__).parent.parent / "docs" / "pictures"


def save(name: str, *panels: np.ndarray) -> None:
    spaced = [np.pad(panel, ((0, 0), (0, 6), (0, 0)), constant_values=255) for panel in panels]
    Image.fromarray(np.hstack(spaced)[:, :-6]).save(FOLDER / f"{name}.jpg", quality=90)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    random = np.random.default_rng(0)

    portrait = samples.astronaut()[20:260, 70:390]
    writing = Image.new("L", (320, 240))
    ImageDraw.Draw(writing).text(
        (168, 6), "No site shows\nits pictures\n" * 3, 255, ImageFont.load_default(22)
    )
    mask = np.where(np.arange(320) < 160, random.random((240, 320)) < 0.7, np.asarray(writing) > 0)
    mask[196:220, 212:236] = mask[190:214, 290:314] = True
    damaged = portrait * ~mask[..., None]
    save(
        "inpaint",
        damaged,
        ddl_mpi.inpaint(damaged, mask, [samples.coffee(), samples.chelsea(), samples.rocket()]),
    )

    cup = samples.coffee()[40:280, 150:470]
    noisy = (cup + random.normal(0, 25, cup.shape)).round().clip(0, 255).astype(np.uint8)
    save("denoise", noisy, ddl_mpi.denoise(noisy))

    cat = samples.chelsea()[40:280, 120:380]
    soft, left = gaussian_filter(cat, (3, 3, 0)), (np.arange(260) < 130)[:, None]
    sources = [np.where(left, cat, soft), np.where(left, soft, cat)]
    save("fuse", *sources, ddl_mpi.fuse(sources))


if __name__ == "__main__":
    main()
