"""Ten nodes, each with a strip of a hyperspectral scene, find the spectra of its materials."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.io import loadmat
from scipy.optimize import linear_sum_assignment

from ddl_mpi import DistributedKSVD

NODES = 10
MATERIALS = ("tree", "water", "soil", "road")


def load(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The scene as columns x rows x bands, and the reference spectra as rows."""
    pixels = loadmat(folder / "jasperRidge2_R198.mat")["Y"].T / 5000
    side = round(len(pixels) ** 0.5)
    return pixels.reshape(side, side, -1), loadmat(folder / "end4.mat")["M"].T


def matched(references: np.ndarray, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each reference, its atom and the angle between the two."""
    cosines = references @ atoms.T / np.linalg.norm(references, axis=1, keepdims=True)
    angles = np.arccos(cosines.clip(-1, 1))
    rows, order = linear_sum_assignment(angles)
    return order, angles[rows, order]


def draw(references: np.ndarray, atoms: np.ndarray, angles: np.ndarray, shares: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 5.8), layout="constrained")
    plots, maps = figure.subplots(2, len(atoms))
    for index, (name, plot, image) in enumerate(zip(MATERIALS, plots, maps, strict=True)):
        reference = references[index] / np.linalg.norm(references[index])
        plot.plot(reference, "--", color="0.35", label="reference")
        plot.plot(atoms[index], label="learned")
        plot.set(title=f"{name}: {angles[index]:.3f} rad", xlabel="band", ylim=0)
        shown = image.imshow(shares[:, :, index].T, vmin=0, vmax=1)
        image.set_axis_off()
    plots[0].set_ylabel("spectrum of unit length")
    plots[1].legend()
    figure.colorbar(shown, ax=maps, label="share of the pixel's code")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with jasperRidge2_R198.mat and end4.mat")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    scene, references = load(args.data)
    strips = [strip.reshape(-1, scene.shape[2]) for strip in np.array_split(scene, NODES)]

    model = DistributedKSVD(len(references), coder="lasso", positive=True).fit(strips)
    codes = model.transform(strips).reshape(*scene.shape[:2], -1)

    order, angles = matched(references, model.components_)
    shares = codes[:, :, order] / codes.sum(axis=2, keepdims=True).clip(1e-12)
    args.out.mkdir(parents=True, exist_ok=True)
    draw(references, model.components_[order], angles, shares).savefig(args.out / "unmixing.png", dpi=110)
    for name, angle in (*zip(MATERIALS, angles, strict=True), ("mean", angles.mean())):
        print(f"{name:6} {angle:.4f} rad")
    sent, pooled = model.summary_["bytes_sent"], model.summary_["centre"]["bytes_sent"]
    print(f"{model.n_iter_} iterations and {sent / 1e6:.1f} MB; pooling would send {pooled / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
