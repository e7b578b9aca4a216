"""Heart monitors, one per patient, learn a dictionary together, and use it to compress and to flag beats.

They learn from the first half of each record. Everything is measured on the second half.

The data are ten minutes of lead MLII from records 100, 106, 109, 116, 119, 200, 203, 208, 213, 221, 228 and
233 of the MIT-BIH Arrhythmia Database, which PhysioNet publishes. Each patient's .npz file holds `signal`
(360 Hz, in 1/200 mV), and the annotations as `beat_at` (indices) and `beat_kind` (N, V and others).
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import pywt
from matplotlib.figure import Figure
from numpy.lib.stride_tricks import sliding_window_view
from scipy.fft import dct
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from ddl_mpi import DistributedKSVD, sparse_encode
from ddl_mpi.sparse.packing import pack_codes, unpack_codes

RATE, RAW_BITS = 360, 11
WINDOW, STEP = 128, 8
ATOMS, SPARSITY, BEAT_ATOMS = 512, 8, 64
FOLDS = 4
MEAN_BITS = 11  # each window's mean is sent beside its code
BUDGETS = np.arange(80, 321, 8)
"""Bits per window."""
SHOWN_BUDGETS = (96, 160, 256)
FEWEST_BEATS = 5


def centred(windows: np.ndarray) -> np.ndarray:
    return windows - windows.mean(axis=1, keepdims=True)


def learn(parts: list[np.ndarray], atoms: int = ATOMS) -> DistributedKSVD:
    return DistributedKSVD(atoms, SPARSITY, method="block-tree").fit(parts)


def wavelets() -> np.ndarray:
    return np.hstack(pywt.wavedec(np.eye(WINDOW), "db4", mode="periodization", level=4)).T


def error(windows: np.ndarray, codes: Any, atoms: np.ndarray) -> float:
    return float(100 * np.linalg.norm(windows - codes @ atoms) / np.linalg.norm(windows))


def errors_by_budget(windows: np.ndarray, atoms: np.ndarray) -> np.ndarray:
    """With the best number of coefficients and the best precision for each budget."""
    points = []
    for sparsity in (2, 3, 4, 6, 8, 11, 16, 22, 32, 45):
        codes = sparse_encode(windows, atoms, sparsity)
        for bits in (4, 5, 6, 7, 8, 10):
            packed = pack_codes(codes, bits=bits)
            points.append((8 * len(packed) / len(windows), error(windows, unpack_codes(packed), atoms)))
    sizes, errors = np.array(sorted(points)).T
    is_best = errors == np.minimum.accumulate(errors)
    return np.interp(BUDGETS, sizes[is_best] + MEAN_BITS, errors[is_best])


def beats(record: Any, kind: str, half: int) -> np.ndarray:
    """Windows around the beats of one kind, in the first half (0) or the second (1)."""
    signal, starts = record["signal"], record["beat_at"][record["beat_kind"] == kind] - WINDOW // 2
    middle = len(signal) // 2
    starts = starts[(starts >= half * middle) & (starts + WINDOW <= (half + 1) * middle)]
    return centred(sliding_window_view(signal, WINDOW)[starts].astype(float))


def detection(records: list[Any]) -> dict[str, list[float]]:
    """For each patient with both kinds, the area under the ROC curve of ventricular against normal beats."""
    normal = [beats(record, "N", 0) for record in records]
    model, pca = learn(normal, BEAT_ATOMS), PCA(SPARSITY).fit(np.concatenate(normal))
    areas: dict[str, list[float]] = {"dictionary": [], "pooled PCA": []}
    for record in records:
        kinds = [beats(record, kind, 1) for kind in "NV"]
        if min(map(len, kinds)) >= FEWEST_BEATS:
            X, is_ventricular = np.concatenate(kinds), np.repeat([0, 1], [len(kind) for kind in kinds])
            misfit = np.linalg.norm(X - pca.inverse_transform(pca.transform(X)), axis=1)
            areas["dictionary"].append(roc_auc_score(is_ventricular, -model.score_samples(X)))
            areas["pooled PCA"].append(roc_auc_score(is_ventricular, misfit))
    return areas


def draw(curves: dict[str, np.ndarray], windows: np.ndarray, shown: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(12, 4.5), layout="constrained")
    rates, trace = figure.subplots(1, 2)
    colours = {name: rates.plot(BUDGETS, curve, label=name)[0].get_color() for name, curve in curves.items()}
    rates.set(xlabel=f"bits per window (raw: {RAW_BITS * WINDOW})", ylabel="error, %", ylim=0)
    rates.set_title("Later minutes, mean over the patients")
    rates.legend()
    window = windows[[np.abs(windows[:, WINDOW // 2]).argmax()]]
    times = 1000 * np.arange(WINDOW) / RATE
    trace.plot(times, window[0] / 200, color="0.75", linewidth=4, label="signal")
    for name, atoms in shown.items():
        trace.plot(
            times, (sparse_encode(window, atoms, SPARSITY) @ atoms)[0] / 200, color=colours[name], label=name
        )
    trace.set(xlabel="ms", ylabel="mV", title=f"One beat from {SPARSITY} coefficients")
    trace.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with one .npz file per patient")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    args = parser.parse_args()
    records = [dict(np.load(path)) for path in sorted(args.data.glob("*.npz"))]
    if len(records) < FOLDS:
        parser.error(f"{args.data} must hold at least {FOLDS} .npz files")
    halves = [np.array_split(record["signal"].astype(np.float32), 2) for record in records]
    early = [centred(sliding_window_view(first, WINDOW)[::STEP]) for first, _ in halves]
    later = [centred(sliding_window_view(second, WINDOW)[::WINDOW]) for _, second in halves]

    model, patients = learn(early), range(len(records))
    others = [learn([early[node] for node in patients if node % FOLDS != fold]) for fold in range(FOLDS)]
    dictionaries = {
        "network": [model.components_] * len(records),
        "network, patient left out": [others[node % FOLDS].components_ for node in patients],
        "each monitor alone": [learn([part]).components_ for part in early],
        "db4 wavelets": [wavelets()] * len(records),
        "DCT": [dct(np.eye(WINDOW), norm="ortho").T] * len(records),
    }
    curves = {}
    print(f"Error in % at {SPARSITY} coefficients, and at {SHOWN_BUDGETS} bits per window")
    for name, each in dictionaries.items():
        pairs = list(zip(later, each, strict=True))
        curves[name] = np.mean([errors_by_budget(*pair) for pair in pairs], axis=0)
        plain = np.mean([error(X, sparse_encode(X, atoms, SPARSITY), atoms) for X, atoms in pairs])
        print(
            f"{name:26}",
            *(f"{value:5.1f}" for value in (plain, *np.interp(SHOWN_BUDGETS, BUDGETS, curves[name]))),
        )

    # Both are compared at the error that the wavelets reach with the largest budget.
    target, sent = curves["db4 wavelets"][-1], model.summary_["bytes_sent"]
    bits = np.interp(-target, -curves["network"], BUDGETS)
    print(
        f"Learning sent {sent / 1e6:.1f} MB. An error of {target:.1f}% then takes {bits:.0f} bits per window."
    )
    for name, theirs in (("raw samples", RAW_BITS * WINDOW), ("db4 wavelets", BUDGETS[-1])):
        saved = (theirs - bits) / 8 * len(records) * 60 * RATE / WINDOW
        print(f"Against {name} ({theirs} bits), that has paid after {sent / saved:.0f} minutes")
    for name, areas in detection(records).items():
        print(f"Ventricular beats, {name}: AUC {np.mean(areas):.3f}, least {min(areas):.3f} of {len(areas)}")
    args.out.mkdir(parents=True, exist_ok=True)
    shown = {name: dictionaries[name][0] for name in ("network", "db4 wavelets")}
    draw(curves, later[0], shown).savefig(args.out / "heart-monitors.png", dpi=110)


if __name__ == "__main__":
    main()
