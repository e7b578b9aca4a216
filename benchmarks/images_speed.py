"""Masked coding against SPAMS, and each command on big photographs."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import spams
from scipy.ndimage import gaussian_filter
from skimage import data as samples

from benchmarks.common import arguments, best_time, measure_command, on_one_core, publish
from benchmarks.images import with_noise
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pictures import write_picture
from ddl_mpi.readers.pixels import Picture, to_pixels
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse.masked import MaskedCoder
from ddl_mpi.tasks.images.training import PatchDictionary


def masked_coding() -> list[dict]:
    rows = []
    for picture, n_atoms in ((samples.camera()[..., None], 256), (samples.astronaut(), 512)):
        channels = picture.shape[2]
        patches = extract_patches(to_pixels(picture), 8, limit=6000)
        atoms = PatchDictionary.of_cosines(n_atoms, 8, channels).atoms[1:]
        for missing in (0.7, 0.2):
            known = np.repeat(np.random.default_rng(0).random((len(patches), 64)) > missing, channels, axis=1)
            seen = patches * known
            ours, codes = best_time(partial(lambda D, *data: MaskedCoder(D, 10)(*data), atoms, seen, known))
            theirs, sparse = best_time(
                partial(spams.ompMask, seen.T, atoms.T, known.T, L=10, eps=0.0, numThreads=1)
            )
            errors = [
                np.linalg.norm(seen - fit * known) for fit in (codes.reconstruct(atoms), sparse.T @ atoms)
            ]
            rows.append(
                {
                    "features": patches.shape[1],
                    "atoms": len(atoms),
                    "missing": missing,
                    "us per patch": 1e6 * ours / len(patches),
                    "SPAMS": 1e6 * theirs / len(patches),
                    "speed-up": theirs / ours,
                    "error / SPAMS's": float(errors[0] / errors[1]),
                }
            )
    return rows


def large_photographs(megapixels: list[float]) -> list[dict]:
    rows, random = [], np.random.default_rng(0)
    tile = samples.astronaut()
    blurred = gaussian_filter(tile, (2, 2, 0))
    for size in megapixels:
        height, width = (round(side * (size / 12) ** 0.5) for side in (3000, 4000))
        sharp, soft = (np.pad(each, ((0, 9000), (0, 0), (0, 0)), "wrap")[:height] for each in (tile, blurred))
        sharp, soft = (each[:, np.arange(width) % len(tile)] for each in (sharp, soft))
        left = (np.arange(width) < width // 2)[:, None]
        pictures = {
            "clean": sharp,
            "noisy": with_noise(sharp).round().clip(0, 255),
            "mask": 255 * (random.random((height, width, 1), np.float32) < 0.7),
            "near": np.where(left, sharp, soft),
            "far": np.where(left, soft, sharp),
            "site1": samples.chelsea(),
            "site2": samples.coffee(),
        }
        commands = (
            "inpaint clean.png --mask mask.png --train site1.png site2.png",
            "denoise noisy.png",
            "fuse near.png far.png",
        )
        with tempfile.TemporaryDirectory() as folder:
            for name in list(pictures):
                write_picture(Path(folder, f"{name}.png"), Picture(pictures.pop(name).astype(np.uint8)))
            for words in map(str.split, commands):
                command = [sys.executable, "-m", "ddl_mpi", *words, "--out", f"{words[0]}.png"]
                seconds, peak = measure_command(command, cwd=folder)
                rows.append({"command": words[0], "megapixels": size, "seconds": seconds, "peak MB": peak})
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--large", type=float, nargs="*", metavar="MEGAPIXELS", help="only the commands; default: 1.2 and 12"
    )
    args = parser.parse_args()
    on_one_core()
    if args.large is None:
        with coding_threads(1):
            publish("images-masked", masked_coding())
    publish("images-large", large_photographs(args.large or [1.2, 12]))


if __name__ == "__main__":
    main()
