"""Quality of inpainting, fusion and denoising on public pictures, beside rivals and published figures."""

import csv
from functools import partial
from io import BytesIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image
from scipy.io import loadmat
from scipy.ndimage import gaussian_filter, laplace, uniform_filter
from skimage import data as samples

import ddl_mpi
from benchmarks.common import arguments, publish
from ddl_mpi import metrics
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.readers.pixels import to_values
from ddl_mpi.runtime.threads import coding_threads, usable_cores
from ddl_mpi.tasks.images import fusion, inpainting
from ddl_mpi.tasks.images.inpainting import run_inpainting
from ddl_mpi.tasks.images.tables import biharmonic, fusion_table, inpainting_table
from ddl_mpi.tasks.images.training import PatchDictionary, run_alone

PUBLISHED_KSVD = {"test005": 27.15, "test006": 31.77, "test007": 27.91, "test008": 25.74}


def read(path: Path) -> np.ndarray:
    return read_picture(path).values


def with_noise(clean: np.ndarray, sigma: float = 25) -> np.ndarray:
    """Neither rounded nor clipped, as in the denoising literature."""
    return (clean + sigma * np.random.default_rng(0).standard_normal(clean.shape)).astype(np.float32)


def with_mean(rows: list[dict]) -> list[dict]:
    means = {key: float(np.mean([row[key] for row in rows])) for key in list(rows[0])[1:]}
    return [*rows, {"picture": "mean", **means}]


def murals(data: Path) -> list[dict]:
    folder = data / "murals"
    return inpainting_table(folder / "target.png", folder / "mask.png", sorted(folder.glob("site*.png"))).rows


def sample_sites() -> list[np.ndarray]:
    # None of these is in Set12. scikit-image's cameraman is left out, since Set12 has a namesake.
    return [
        getattr(samples, name)() for name in ("astronaut", "chelsea", "coffee", "rocket", "coins", "brick")
    ]


def set12(data: Path) -> list[dict]:
    """The middle of each picture, with scattered pixels missing."""
    pictures, sites, rows = (
        [read(path) for path in sorted((data / "set12").glob("*.png"))],
        sample_sites(),
        [],
    )
    learned: dict = {}
    for side, share in ((256, 0.7), (256, 0.8), (256, 0.9), (64, 0.7)):
        scores = []
        for seed, whole in enumerate(pictures):
            clean = whole[(len(whole) - side) // 2 :, (len(whole) - side) // 2 :][:side, :side]
            known = np.random.default_rng(seed).random(clean.shape[:2]) >= share
            damaged = clean * known[..., None]
            shared = run_alone(partial(run_inpainting, damaged, ~known, sites, None, learned=learned), {})
            cosines = PatchDictionary.of_cosines(256, 8, 1)
            with patch.object(inpainting, "learn_own", lambda *_, atoms=cosines: atoms):
                fixed = ddl_mpi.inpaint(damaged, ~known)
            results = shared, ddl_mpi.inpaint(damaged, ~known), fixed, biharmonic(clean, known)
            scores.append([metrics.psnr(clean, result) for result in results])
        means = zip(
            ("sites", "picture alone", "DCT alone", "biharmonic"), np.mean(scores, axis=0), strict=True
        )
        worst = min(each[0] - max(each[1:3]) for each in scores)
        rows.append({"side": side, "missing": share, **dict(means), "sites' least lead": worst})
    return rows


def _published(path: Path, pictures: list[str]) -> dict[str, dict[str, float]]:
    """The QABF of each method, by picture."""
    scores: dict[str, dict[str, float]] = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        if row["image"] in pictures:
            scores.setdefault(row["method"], {})[row["image"]] = float(row["Qabf"])
    return scores


def guided_filtering(sources: list[np.ndarray]) -> np.ndarray:
    """Li, Kang and Hu's fusion (2013), with each source's brightness as its guide."""
    pixels = np.array(np.broadcast_arrays(*sources)) / 255
    greys = pixels.mean(axis=3)
    saliency = [gaussian_filter(np.abs(laplace(grey)), 5, radius=5) for grey in greys]
    winners = np.argmax(saliency, axis=0) == np.arange(len(greys))[:, None, None]

    def weights(radius: int, ridge: float) -> np.ndarray:
        box = partial(uniform_filter, size=2 * radius + 1, axes=(1, 2))
        mean, share = box(greys), box(winners / 1.0)
        slope = (box(greys * winners) - mean * share) / (box(greys**2) - mean**2 + ridge)
        smooth = (box(slope) * greys + box(share - slope * mean)).clip(1e-9, 1)
        return (smooth / smooth.sum(axis=0))[..., None]

    bases = uniform_filter(pixels, 31, axes=(1, 2))
    return to_values((weights(45, 0.3) * bases + weights(7, 1e-6) * (pixels - bases)).sum(axis=0), np.uint8)


def fuse_with_cosines(sources: list[np.ndarray]) -> np.ndarray:
    with patch.object(fusion, "learn_patches", lambda *_: PatchDictionary.of_cosines(128, 8, 1)):
        return ddl_mpi.fuse(sources)


FUSIONS = {
    "ddl-mpi": ddl_mpi.fuse,
    "ddl-mpi with a DCT": fuse_with_cosines,
    "guided filtering": guided_filtering,
    "pyramid": partial(ddl_mpi.fuse, rule="pyramid"),
    "mean": lambda sources: np.uint8(sum(each / len(sources) for each in sources).round()),
    "first source, unfused": lambda sources: np.broadcast_arrays(*sources)[0],
}


def warmth_kept(thermal: np.ndarray, fused: np.ndarray) -> float:
    """The share of the warmest 1%'s contrast, against a Gaussian blur of 25 pixels, that the result has."""
    warm, kept = (grey - gaussian_filter(grey, 25) for grey in (thermal.mean(axis=2), fused.mean(axis=2)))
    warmest = warm >= np.quantile(warm, 0.99)
    return float(kept[warmest].mean() / warm[warmest].mean())


def as_jpeg(values: np.ndarray) -> np.ndarray:
    Image.fromarray(values.squeeze()).save(file := BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(file))


def _fusion_scores(sources: list[np.ndarray], fused: np.ndarray, vifb: bool) -> dict[str, float]:
    scores = {
        "QABF": metrics.qabf(sources, fused, vifb=vifb),
        "MI": metrics.mutual_information(sources, fused),
        "SSIM": np.mean([metrics.ssim(*np.broadcast_arrays(source, fused)) for source in sources]),
    }
    if vifb:  # its published scores are those of JPEG files
        scores["QABF as JPEG"] = metrics.qabf(sources, as_jpeg(fused), vifb=True)
        scores["warmth"] = warmth_kept(sources[1], fused)
    return scores


def _fusion_rows(
    pairs: dict[str, list[Path]], table: Path, rival: str, outputs: str, vifb: bool
) -> list[dict]:
    """Also scores a published method's outputs, which checks the metric."""
    published, rows = _published(table, list(pairs)), []
    sources = {name: [read(path) for path in paths] for name, paths in pairs.items()}
    results = {method: list(map(fuse, sources.values())) for method, fuse in FUSIONS.items()}
    results[rival] = [read(table.parent / "fused" / outputs.format(name)) for name in pairs]
    for method, pictures in results.items():
        scores = [_fusion_scores(*both, vifb) for both in zip(sources.values(), pictures, strict=True)]
        rows.append({"method": method} | {key: np.mean([each[key] for each in scores]) for key in scores[0]})
        if vifb:
            rows[-1]["least warmth"] = min(each["warmth"] for each in scores)
    means = {method: np.mean(list(scores.values())) for method, scores in published.items()}
    best = max(means, key=means.get)
    return rows + [
        {"method": f"{name}, published", "QABF": means[name]} for name in dict.fromkeys([rival, best])
    ]


def mfif(data: Path) -> list[dict]:
    folder = data / "mfif" / "source"
    names = sorted(path.stem[:-2] for path in folder.glob("*_1.tif"))
    pairs = {name: [folder / f"{name}_{side}.tif" for side in (1, 2)] for name in names}
    return _fusion_rows(pairs, data / "mfif" / "published_qabf.csv", "sr", "{}_sr.tif", vifb=False)


def vifb(data: Path) -> list[dict]:
    folder = data / "vifb"
    pairs = {path.stem: [path, folder / "IR" / path.name] for path in sorted((folder / "VI").glob("*.jpg"))}
    return _fusion_rows(pairs, folder / "published_metrics.csv", "LP_SR", "{}_LP_SR.jpg", vifb=True)


def landsat(data: Path) -> list[dict]:
    return fusion_table([data / "landsat7" / "L7_ETMs.tif"]).rows


def bsd68(data: Path) -> list[dict]:
    rows = []
    for name, published in PUBLISHED_KSVD.items():
        clean = read(data / "bsd68" / f"{name}.png")
        given, blind = (ddl_mpi.denoise(with_noise(clean), sigma).clip(0, 255) for sigma in (25, None))
        scores = {"PSNR": metrics.psnr(clean, given), "sigma estimated": metrics.psnr(clean, blind)}
        rows.append({"picture": name, **scores, "published K-SVD": published})
    return with_mean(rows)


def photons(data: Path) -> list[dict]:
    rows = []
    for peak in (4, 30, 200):
        scores = []
        for name in PUBLISHED_KSVD:
            clean = read(data / "bsd68" / f"{name}.png")
            noisy = np.random.default_rng(0).poisson(clean / 255 * peak) * 255 / peak
            cleaned = (ddl_mpi.denoise(noisy, noise=noise).clip(0, 255) for noise in ("auto", "gaussian"))
            scores.append([metrics.psnr(clean, each) for each in cleaned])
        rows.append(
            {
                "photons at white": peak,
                **dict(zip(("auto", "gaussian"), np.mean(scores, axis=0), strict=True)),
            }
        )
    return rows


def low_counts(data: Path) -> list[dict]:
    """Flux, and mean squared error as a fraction of the noisy image's, beside the best Gaussian blur."""
    rows = []
    for mean in (0.01, 0.1, 1):
        scores = []
        for name in PUBLISHED_KSVD:
            clean = read(data / "bsd68" / f"{name}.png")[..., 0]
            rates = clean * (mean / clean.mean())
            counts = np.random.default_rng(0).poisson(rates)
            floats, integers = (ddl_mpi.denoise(counts.astype(dtype)) for dtype in (np.float32, np.uint16))
            blurred = (gaussian_filter(counts / 1.0, sigma) for sigma in (1, 2, 3, 4, 6, 8, 12, 16, 24))
            errors = [np.mean((each - rates) ** 2) / mean for each in (floats, integers, *blurred)]
            scores.append(
                [floats.mean() / counts.mean(), integers.sum() / counts.sum(), *errors[:2], min(errors[2:])]
            )
        columns = "float32 flux", "uint16 flux", "float32 error", "uint16 error", "best blur's error"
        rows.append({"photons per pixel": mean, **dict(zip(columns, np.mean(scores, axis=0), strict=True))})
    return rows


def bands(data: Path) -> list[dict]:
    jasper = loadmat(data / "jasper" / "jasperRidge2_R198.mat")["Y"].T.reshape(100, 100, -1)
    cubes, rows = (
        {"Landsat": read(data / "landsat7" / "L7_ETMs.tif"), "Jasper": jasper * 255.0 / jasper.max()},
        [],
    )
    for name, clean in cubes.items():
        noisy = with_noise(clean)
        alone = np.dstack([ddl_mpi.denoise(band, 25) for band in np.moveaxis(noisy, 2, 0)])
        results = {
            "jointly": ddl_mpi.denoise(noisy, 25),
            "sigma estimated": ddl_mpi.denoise(noisy),
            "one by one": alone,
        }
        rows.append(
            {"cube": name} | {key: metrics.psnr(clean, each.clip(0, 255)) for key, each in results.items()}
        )
    return rows


def main() -> None:
    parts = {
        part.__name__: part
        for part in (murals, set12, mfif, vifb, landsat, bsd68, photons, low_counts, bands)
    }
    parser = arguments(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    if not args.data:
        parser.error("these scores need --data")
    with coding_threads(usable_cores()):
        for name in args.only:
            publish(f"images-{name}", parts[name](args.data))


if __name__ == "__main__":
    main()
