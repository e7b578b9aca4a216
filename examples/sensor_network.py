"""The motes of the Intel Berkeley lab learn one dictionary over their radio graph, and fill gaps with it.

Each mote learns from windows of its own first day. Readings of its second day are then hidden and filled in.

`mote_locs.txt` has each mote's number and position in metres. `subsfin.txt` has 5,760 unnamed readings of 52
motes, apparently two days in degrees Celsius, without motes 5 and 15.
"""

import argparse
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ddl_mpi.config.parsing import parse_config
from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.readers.edge_lists import read_positions
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.sources import arrays_or_files
from ddl_mpi.runs.verdict import describe_run
from ddl_mpi.sparse.masked import MaskedCoder
from ddl_mpi.sparse.starts import dct_atoms
from ddl_mpi.storage.atomic import write_text
from ddl_mpi.studies.tables import as_csv

WINDOW, STEP = 48, 4
ATOMS, SPARSITY = 96, 4
SILENT_MOTES = (5, 15)
"""These have a position but no column of readings."""
GAPS = {"single readings": (1, 0.5), "gaps of 8": (8, 0.25), "gaps of 24": (24, 0.25)}
"""A gap's length, and the share of the readings that is hidden."""
CODINGS = list(itertools.product((2, 4), (0.01, 0.1, 0.3)))
"""The sparsities and ridge penalties among which each dictionary's best is picked on the first day."""

Filler = Callable[[int, np.ndarray, np.ndarray], np.ndarray]


def training_windows(series: np.ndarray) -> np.ndarray:
    """Mean-free and of unit norm, so that a few steep or faulty windows do not take all the atoms."""
    windows = sliding_window_view(series, WINDOW)
    windows = windows - windows.mean(axis=1, keepdims=True)
    norms = np.linalg.norm(windows, axis=1, keepdims=True)
    return windows / np.where(norms > 1e-9, norms, np.inf)


def hide(shape: tuple[int, int], length: int, share: float, random: np.random.Generator) -> np.ndarray:
    """Which readings stay known, motes x time: one gap at a random place in each stretch."""
    known, stretch = np.ones(shape, bool), round(length / share)
    for row in known:
        starts = np.arange(WINDOW, shape[1] - WINDOW - stretch, stretch)
        starts += random.integers(stretch - length + (length == 1), size=len(starts))
        row[starts[:, None] + np.arange(length)] = False
    return known


def interpolate(mote: int, series: np.ndarray, known: np.ndarray) -> np.ndarray:
    times = np.arange(len(series))
    return np.interp(times, times[known], series[known])


def fill(
    dictionaries: Sequence[np.ndarray],
    sparsity: int,
    ridge: float,
    mote: int,
    series: np.ndarray,
    known: np.ndarray,
) -> np.ndarray:
    """Code overlapping windows from their known readings, and average what they say of each gap."""
    windows, masks = (
        sliding_window_view(values, WINDOW)[::STEP] for values in (np.where(known, series, 0), known)
    )
    means = windows.sum(axis=1, keepdims=True) / masks.sum(axis=1, keepdims=True)
    atoms = np.vstack([np.full(WINDOW, WINDOW**-0.5), dictionaries[mote]]).astype(np.float32)
    penalties = np.append(0, np.full(len(atoms) - 1, ridge))
    codes = MaskedCoder(atoms, sparsity + 1, penalties, forced=1)(windows - means, masks)
    # A window is trusted as far as it has known readings on both sides of the gap.
    weights = np.minimum(masks.cumsum(axis=1), masks[:, ::-1].cumsum(axis=1)[:, ::-1]) + 1e-6
    times = (STEP * np.arange(len(windows))[:, None] + np.arange(WINDOW)).ravel()
    total = np.bincount(times, ((codes.reconstruct(atoms) + means) * weights).ravel(), len(series))
    model = total / np.maximum(np.bincount(times, weights.ravel(), len(series)), 1e-30)
    # What the model misses at a gap's two ends is carried across it, or the filled piece would not join up.
    return model + interpolate(mote, series - model, known)


def errors(filler: Filler, readings: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each mote's mean absolute error on its hidden readings."""
    pairs = enumerate(zip(readings, known, strict=True))
    return np.array(
        [np.abs(filler(mote, series, mask) - series)[~mask].mean() for mote, (series, mask) in pairs]
    )


def best_filler(dictionaries: Sequence[np.ndarray], readings: np.ndarray, known: np.ndarray) -> Filler:
    fillers = [partial(fill, dictionaries, *coding) for coding in CODINGS]
    return min(fillers, key=lambda filler: errors(filler, readings, known).mean())


def learn_from(
    readings: np.ndarray, method: str, network: dict[str, Any], folder: RunFolder | None = None
) -> Result:
    keys = {"model.atoms": ATOMS, "model.sparsity": SPARSITY, "method.name": method, "iterations": 30}
    source = arrays_or_files([training_windows(series)[::2] for series in readings])
    return learn(parse_config(keys | network), source, folder=folder)


def compare(
    first: np.ndarray, second: np.ndarray, steps: int, shared: Result, network: dict[str, Any]
) -> Iterator[list[Any]]:
    """Rows of the table, for dictionaries learned from the last `steps` readings of the first day."""
    dictionaries = {
        "network": shared.copies,
        "each mote alone": learn_from(first[:, -steps:], "local", network).copies,
        "DCT": [dct_atoms(ATOMS, WINDOW)[1:]] * len(first),
    }
    for seed, (name, gaps) in enumerate(GAPS.items()):
        random = np.random.default_rng(seed)
        practice, known = hide(first.shape, *gaps, random), hide(second.shape, *gaps, random)
        fillers = {label: best_filler(atoms, first, practice) for label, atoms in dictionaries.items()}  # type: ignore[arg-type]
        found = {
            label: errors(filler, second, known)
            for label, filler in (fillers | {"linear": interpolate}).items()
        }
        for label, own in found.items():
            yield [steps, name, label, round(own.mean(), 4), np.count_nonzero(found["network"] < own)]


def load(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The motes' positions, and their readings with one mote per row."""
    positions = read_positions(folder / "mote_locs.txt")
    readings = read_samples([folder / "subsfin.txt"], Reading(samples="rows")).whole().T.astype(float)
    if len(positions) == len(readings) + len(SILENT_MOTES):
        positions = np.delete(positions, np.subtract(SILENT_MOTES, 1), axis=0)
    if len(positions) != len(readings) or readings.shape[1] < 16 * WINDOW:
        raise InputError(
            f"{folder} needs at least {16 * WINDOW} readings for each of its {len(positions)} motes"
        )
    return positions, readings


def run(args: argparse.Namespace) -> None:
    positions, readings = load(args.data)
    first, second = np.array_split(readings, 2, axis=1)
    rows = [
        ["readings learned from", "hidden", "filled by", "mean error", "motes where the network is better"]
    ]
    for steps in (first.shape[1], first.shape[1] // 6):
        out = args.out / f"from-{steps}"
        if not (out / "positions.csv").exists() or args.overwrite:
            write_text(out / "positions.csv", as_csv([["x", "y"], *positions.tolist()]))
        network = {
            "topology": "positions",
            "path": str(out.absolute() / "positions.csv"),
            "radius": args.radius,
        }
        shared = learn_from(
            first[:, -steps:], "block-admm", {"network": network}, RunFolder(out, overwrite=args.overwrite)
        )
        print(*describe_run(shared.summary), sep="\n", end="\n\n", flush=True)
        rows += compare(first, second, steps, shared, {"network": network})
    write_text(args.out / "errors.csv", as_csv(rows))
    for row in rows:
        print("{:>21}  {:15}  {:15}  {:>10}  {}".format(*row))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with mote_locs.txt and subsfin.txt")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--radius", type=float, default=8.0, metavar="METRES", help="how far a radio reaches")
    parser.add_argument("--overwrite", action="store_true", help="replace earlier results")
    try:
        run(parser.parse_args())
    except ReportedError as error:
        print(f"sensor_network: {error}", file=sys.stderr)
        return error.status
    return 0


if __name__ == "__main__":
    sys.exit(main())
