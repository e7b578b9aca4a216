"""Denoising beside BM3D, and holes beside OpenCV's fast FSR: quality, and CPU time on one thread."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import ddl_mpi
from benchmarks.common import arguments, on_one_core, publish
from benchmarks.images import read, with_noise
from ddl_mpi import metrics
from ddl_mpi.runtime.threads import coding_threads

SETS = {"Set12": "set12/*.png", "BSD68": "bsd68/*.png", "murals": "murals/site*.png"}


def timed(work: Callable, *inputs: object) -> tuple[np.ndarray, float]:
    began = time.process_time()
    return np.atleast_3d(work(*inputs)), time.process_time() - began


def by_bm3d(noisy: np.ndarray, sigma: float) -> tuple[np.ndarray, float]:
    import bm3d

    profile = bm3d.BM3DProfile()
    profile.num_threads = 1
    denoise = bm3d.bm3d_rgb if noisy.shape[2] == 3 else bm3d.bm3d
    return timed(lambda: 255 * denoise(noisy.squeeze() / 255, sigma / 255, profile))


def by_fsr(damaged: np.ndarray, holes: np.ndarray) -> tuple[np.ndarray, float]:
    import cv2

    cv2.setNumThreads(1)
    filled = np.zeros_like(damaged.squeeze())
    seconds = timed(cv2.xphoto.inpaint, damaged, np.uint8(255) * ~holes, filled, cv2.xphoto.INPAINT_FSR_FAST)[
        1
    ]
    return np.atleast_3d(filled), seconds


def noise_case(clean: np.ndarray, sigma: int) -> tuple:
    return with_noise(clean, sigma), sigma


def hole_case(clean: np.ndarray, side: int) -> tuple:
    """A grid of square holes, whose period puts them on no grid of blocks."""
    period = 5 * side // 2 + 5
    rows, columns = (np.arange(length) - period // 2 for length in clean.shape[:2])
    holes = np.outer(
        *((at >= 0) & (at % period < side) & (at - at % period + side < at[-1] - 8) for at in (rows, columns))
    )
    return clean * ~holes[..., None], holes


def compare(data: Path, case: Callable, levels: Sequence[int], ours: Callable, peer: Callable) -> list[dict]:
    rows = []
    for name, pattern in SETS.items():
        pictures = [read(path) for path in sorted(data.glob(pattern))]
        ours(*case(pictures[0], levels[0]))  # loads the kernels
        for level in levels:
            scores = np.empty((len(pictures), 2, 3))
            for clean, pair in zip(pictures, scores, strict=True):
                for number, program in enumerate((partial(timed, ours), peer)):
                    result, seconds = program(*case(clean, level))
                    result = result.clip(0, 255)
                    pair[number] = metrics.psnr(clean, result), metrics.ssim(clean, result), seconds
            own, other = scores.mean(axis=0)
            rows.append(
                {
                    "set": name,
                    "pictures": len(pictures),
                    "level": level,
                    "PSNR": own[0],
                    "peer's": other[0],
                    "least lead": (scores[:, 0, 0] - scores[:, 1, 0]).min(),
                    "SSIM": own[1],
                    "peer's SSIM": other[1],
                    "speed-up": other[2] / own[2],
                }
            )
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--only", choices=("bm3d", "fsr"))
    parser.add_argument("--sigmas", type=int, nargs="+", default=[25])
    args = parser.parse_args()
    if not args.data:
        parser.error("these scores need --data")
    on_one_core()
    with coding_threads(1):
        if args.only != "fsr":
            publish(
                "images-bm3d",
                compare(args.data, noise_case, args.sigmas, ddl_mpi.denoise, by_bm3d),
            )
        if args.only != "bm3d":
            publish("images-fsr", compare(args.data, hole_case, (16, 32), ddl_mpi.inpaint, by_fsr))


if __name__ == "__main__":
    main()
