"""The pictures of Experiments 2 and 3: public ones from a folder, or scikit-image's samples."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.pictures import read_picture, write_picture
from ddl_mpi.readers.pixels import Picture

_SITES = 6
_SIDE, _QUICK_SIDE = 256, 72
_MISSING = 0.7


@dataclass(frozen=True)
class Pictures:
    """All are H x W x C."""

    sites: list[np.ndarray]
    target: np.ndarray
    mask: np.ndarray
    sources: list[np.ndarray]
    origin: str

    def digest(self) -> str:
        arrays = [*self.sites, self.target, self.mask, *self.sources]
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:12]

    def save_sites(self, out: Path) -> list[Path]:
        """As files, which is what a study reads."""
        files = [
            out.absolute() / f"sites-{self.digest()}" / f"site{k + 1}.png" for k in range(len(self.sites))
        ]
        for file, values in zip(files, self.sites, strict=True):
            if not file.exists():
                write_picture(file, Picture(values))
        return files


def gather_pictures(data: Path | None, quick: bool) -> Pictures:
    pictures = _from_folder(data) if data else _samples()
    if not quick:
        return pictures
    sites, sources = (
        [_middle(one, _QUICK_SIDE) for one in many] for many in (pictures.sites, pictures.sources)
    )
    target, mask = (_middle(one, _QUICK_SIDE) for one in (pictures.target, pictures.mask))
    return replace(pictures, sites=sites, target=target, mask=mask, sources=sources)


def _middle(values: np.ndarray, side: int) -> np.ndarray:
    top, left = (max(0, length - side) // 2 for length in values.shape[:2])
    return values[top : top + side, left : left + side].copy()


def _from_folder(data: Path) -> Pictures:
    murals = [data / "murals" / f"{name}.png" for name in ("target", "mask")]
    murals += [data / "murals" / f"site{number + 1}.png" for number in range(_SITES)]
    scenes = sorted((data / "landsat7").glob("*.tif"))
    if len(scenes) != 1 or not all(file.is_file() for file in murals):
        raise InputError(
            f"{data} must hold murals/ with target.png, mask.png and site1.png to site{_SITES}.png, "
            "and landsat7/ with one .tif of several bands"
        )
    target, mask, *sites = (read_picture(file).values for file in murals)
    scene = read_picture(scenes[0]).values
    bands = [band.copy() for band in np.split(scene, scene.shape[2], axis=2)]
    return Pictures(sites, target, mask, bands, "those in murals/ and landsat7/, not the paper's")


def _samples() -> Pictures:
    from skimage import data
    from skimage.filters import gaussian

    photographs = [data.astronaut(), data.chelsea(), data.rocket(), data.immunohistochemistry()]
    photographs += [data.retina()[::3, ::3], data.stereo_motorcycle()[0]]
    mask = np.random.default_rng(0).random((_SIDE, _SIDE, 1)) < _MISSING
    sharp = _middle(data.camera(), _SIDE)
    blurred = gaussian(sharp, 2.5, preserve_range=True).round().astype(np.uint8)
    rows, columns = np.indices(sharp.shape)
    in_focus = (rows * 2 // _SIDE) * 3 + columns * 3 // _SIDE
    return Pictures(
        [_middle(photograph, _SIDE) for photograph in photographs],
        _middle(data.coffee(), _SIDE),
        255 * mask.astype(np.uint8),
        [np.where(in_focus == region, sharp, blurred)[..., None] for region in range(_SITES)],
        "scikit-image's samples, not the paper's; each source for fusion is sharp in one sixth of the frame",
    )
