"""Panels that are pictures: atoms, photographs and confusion matrices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PatchCollection
from matplotlib.patches import Rectangle

from ddl_mpi.report.chart import Panel
from ddl_mpi.report.style import ALERT, INK, shown

MOST_ATOMS = 1024

_MOST_WAVES = 200
_LONGEST_SIDE = 900
_NAMED_CLASSES = 50
_COUNTED_CLASSES = 20


def _grid(count: int, is_patch: bool) -> tuple[int, int]:
    columns = min(count, math.ceil(math.sqrt(count * (1 if is_patch else 2))))
    return math.ceil(count / columns), columns


def mosaic_aspect(count: int, patch_shape: Sequence[int] | None) -> float:
    rows, columns = _grid(min(count, MOST_ATOMS), patch_shape is not None)
    return rows / columns + 0.1


def atoms_panel(
    atoms: np.ndarray, patch_shape: Sequence[int] | None, title: str, marked: np.ndarray | None = None
) -> Panel:
    """A mosaic of patches, or of small curves. The `marked` atoms get a box."""
    most = MOST_ATOMS if patch_shape is not None else _MOST_WAVES
    if len(atoms) > most:
        title = f"{title} (the first {most:,} of {len(atoms):,})"
    atoms = atoms[:most]
    atoms = atoms / np.maximum(np.abs(atoms).max(axis=1, keepdims=True), 1e-30)
    rows, columns = _grid(len(atoms), patch_shape is not None)
    corners = np.column_stack(np.divmod(np.arange(len(atoms)), columns)[::-1])

    def draw(axes: Axes) -> None:
        if patch_shape is not None:
            axes.imshow(
                _mosaic(atoms, patch_shape, rows, columns), extent=(0, columns, rows, 0), interpolation="none"
            )
        else:
            waves = atoms[:, :: math.ceil(atoms.shape[1] / 256)]
            steps = np.linspace(0.1, 0.9, waves.shape[1])
            lines = [
                np.column_stack([x + steps, y + 0.5 - 0.38 * wave])
                for (x, y), wave in zip(corners, waves, strict=True)
            ]
            axes.add_collection(_boxes(corners, facecolor="#f0f2f4", edgecolor="none"))
            axes.add_collection(LineCollection(lines, colors=INK, linewidths=0.5))
        if marked is not None:
            boxed = corners[marked[:most]]
            axes.add_collection(
                _boxes(boxed, facecolor="none", edgecolor=ALERT, linewidth=min(1.6, 16 / columns))
            )
        axes.set(xlim=(0, columns), ylim=(rows, 0), aspect="equal", title=title)
        axes.set_axis_off()

    return draw


def _boxes(corners: np.ndarray, **look: Any) -> PatchCollection:
    return PatchCollection([Rectangle(corner + 0.04, 0.92, 0.92) for corner in corners], **look)


def _mosaic(atoms: np.ndarray, patch_shape: Sequence[int], rows: int, columns: int) -> np.ndarray:
    patches = 0.5 + atoms.reshape(len(atoms), *patch_shape[:2], -1) / 2
    patches = patches if patches.shape[3] == 3 else patches[..., :1].repeat(3, axis=3)
    # Doubled, so that a margin of half a pixel can go on each side.
    patches = patches.repeat(2, axis=1).repeat(2, axis=2)
    tiles = np.pad(patches, ((0, rows * columns - len(atoms)), (1, 1), (1, 1), (0, 0)), constant_values=1)
    return tiles.reshape(rows, columns, *tiles.shape[1:]).swapaxes(1, 2).reshape(rows * tiles.shape[1], -1, 3)


def picture_panel(pixels: np.ndarray, title: str) -> Panel:
    """`pixels` is H x W x C. Values outside 0 to 1 are stretched to that range."""
    from skimage.transform import downscale_local_mean

    pixels = np.nan_to_num(pixels if pixels.shape[2] == 3 else pixels[..., :1], posinf=0, neginf=0)
    if (factor := min(math.ceil(max(pixels.shape[:2]) / _LONGEST_SIDE), *pixels.shape[:2])) > 1:
        height, width = (side // factor * factor for side in pixels.shape[:2])
        pixels = downscale_local_mean(pixels[:height, :width], (factor, factor, 1))
    low, high = float(pixels.min()), float(pixels.max())
    if low < -0.5 or high > 1.5:
        pixels = (pixels - low) / (high - low or 1)
    values = (255 * pixels.clip(0, 1)).round().astype(np.uint8)

    def draw(axes: Axes) -> None:
        axes.imshow(values, cmap="gray", vmin=0, vmax=255, interpolation="none")
        axes.set_title(shown(title, 44))
        axes.set_axis_off()

    return draw


def confusion_panel(classes: Sequence[Any], counts: np.ndarray) -> Panel:
    """Rows are true classes. A cell's shade is its share of its row."""
    shares = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    def draw(axes: Axes) -> None:
        # The power makes rare mistakes visible.
        axes.imshow(shares**0.5, cmap="Blues", vmin=0, vmax=1, interpolation="none")
        places = range(0, len(classes), math.ceil(len(classes) / _NAMED_CLASSES))
        names = [shown(classes[place], 18) for place in places]
        size = min(8, 22 * axes.figure.get_figwidth() / len(names) + 2)  # type: ignore[union-attr]
        axes.set_xticks(places, names, size=size, rotation=90 * (max(map(len, names)) > 2))
        axes.set_yticks(places, names, size=size)
        axes.set(xlabel="Predicted class", ylabel="True class")
        axes.grid(False)
        for row, column in np.argwhere(counts) if len(classes) <= _COUNTED_CLASSES else ():
            colour = "white" if shares[row, column] > 0.35 else INK
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=size - 1.5
            )

    return draw
