"""The classifier beside its peers, across nodes, and at scale.

The peers take three minutes, so their accuracies are kept in results/classifier-peers.json. Delete that
file to measure them again. Times are always measured afresh.
"""

import json
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from dictlearn.classification import DPLClassifier
from scipy.io import loadmat
from skimage.data import camera
from sklearn.datasets import load_breast_cancer, load_digits, load_wine
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold, StratifiedShuffleSplit
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MaxAbsScaler, Normalizer, StandardScaler
from sklearn.svm import SVC, LinearSVC
from threadpoolctl import threadpool_limits

from benchmarks.common import RESULTS, arguments, best_time, measure_command, publish
from ddl_mpi import LocalityADLClassifier
from ddl_mpi.readers.samples import Samples
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.classify.across_nodes import classifier_config, fit_across_nodes

SPLITS, NODES = 10, 10
SLOW_SPLITS = 3  # for DPL, occlusions and networks
OURS = {
    "default": {},
    "paper": {"form": "paper"},
    "paper, R fixed": {"form": "paper", "update_r": False},
    "paper, alpha = 0": {"form": "paper", "alpha": 0},
}
PEERS = {
    "ridge": (RidgeClassifier(), {"model__alpha": [1e-4, 3e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1]}),
    "linear SVM": (LinearSVC(dual=True, tol=0.01, max_iter=5000, random_state=0), {"model__C": [1, 10, 100]}),
    "DPL": (DPLClassifier(15, random_state=0), {"model__n_components": [15, 30], "model__tau": [0.05, 0.5]}),
    "RBF SVM": (
        SVC(),
        [
            {"model__C": [10, 1000], "model__gamma": [0.03, 0.3, 1, 3]},
            {"scale": [MaxAbsScaler()], "model__C": [10, 1000], "model__gamma": ["scale", "auto"]},
        ],
    ),
}


class Split(NamedTuple):
    train: np.ndarray
    labels: np.ndarray
    test: np.ndarray
    truth: np.ndarray

    def accuracy(self, model: Any) -> float:
        return 100 * float(np.mean(model.predict(self.test) == self.truth))

    def run(self, model: Any) -> float:
        return self.accuracy(model.fit(self.train, self.labels))


def splits_of(
    samples: np.ndarray, labels: np.ndarray, choose: Callable[[np.ndarray, int], Any]
) -> list[Split]:
    samples, labels = samples.astype(float), labels.ravel().astype(int)
    masks = (np.isin(np.arange(len(labels)), choose(labels, split)) for split in range(SPLITS))
    return [Split(samples[mask], labels[mask], samples[~mask], labels[~mask]) for mask in masks]


def per_class(count: int, labels: np.ndarray, split: int) -> np.ndarray:
    random = np.random.default_rng(split)
    return np.concatenate(
        [random.permutation(np.flatnonzero(labels == c))[:count] for c in np.unique(labels)]
    )


def data_sets(folder: Path | None) -> Iterator[tuple[str, list[Split]]]:
    if folder:
        faces, objects = loadmat(folder / "yaleb/YaleB_32x32.mat"), loadmat(folder / "coil20/COIL20.mat")

        def published(_: np.ndarray, split: int) -> np.ndarray:
            return loadmat(folder / f"yaleb/30Train/{split + 1}.mat")["trainIdx"].ravel().astype(int) - 1

        yield "YaleB", splits_of(faces["fea"], faces["gnd"], published)
        yield "COIL-20", splits_of(objects["X"], objects["Y"], partial(per_class, 20))
    yield "digits", splits_of(*load_digits(return_X_y=True), partial(per_class, 90))


def peer_accuracy(data: str, name: str, splits: list[Split]) -> float:
    """Parameters are chosen once, within the first split's training samples."""
    path, key = RESULTS / "classifier-peers.json", f"{data}: {name}"
    known = json.loads(path.read_text()) if path.exists() else {}
    if key not in known:
        model, grid = PEERS[name]
        folds = StratifiedShuffleSplit(1, test_size=0.25, random_state=0) if name == "DPL" else None
        folds = folds or StratifiedKFold(4, shuffle=True, random_state=0)
        pipeline = Pipeline([("scale", Normalizer()), ("model", model)])
        chosen = GridSearchCV(pipeline, grid, cv=folds, refit=False).fit(*splits[0][:2]).best_params_
        pipeline.set_params(**chosen)
        splits = splits[: SLOW_SPLITS if name == "DPL" else SPLITS]
        known[key] = {"parameters": str(chosen), "accuracies": [split.run(pipeline) for split in splits]}
        RESULTS.mkdir(exist_ok=True)
        path.write_text(json.dumps(known, indent=1))
    return float(np.mean(known[key]["accuracies"]))


def speed(split: Split) -> dict[str, float]:
    ours, _ = best_time(lambda: split.run(LocalityADLClassifier()), 5)
    peer = Pipeline([("scale", Normalizer()), ("model", PEERS["DPL"][0])])
    theirs, _ = best_time(lambda: split.run(peer), 1 if ours > 0.1 else 5)
    return {"ours s": ours, "DPL s": theirs, "ratio": theirs / ours}


def over_ring(split: Split, owners: np.ndarray) -> tuple[float, int]:
    def load(node: int) -> Samples:
        rows, labels = split.train[owners == node], split.labels[owners == node]
        return Samples.of_rows(f"node {node}", rows, labels)

    model, result = fit_across_nodes(classifier_config({}), NODES, load, World())
    assert result.summary["converged"]
    return split.accuracy(model), result.summary["bytes_sent"]


def across_nodes(split: Split, seed: int) -> dict[str, float]:
    random = np.random.default_rng(seed)
    dealt = random.permutation(len(split.labels)) % NODES
    alone = (
        split._replace(train=split.train[dealt == k], labels=split.labels[dealt == k]) for k in range(NODES)
    )
    accuracy, sent = over_ring(split, dealt)
    return {
        "pooled": split.run(LocalityADLClassifier()),
        "random shards": accuracy,
        "best node alone": max(node.run(LocalityADLClassifier()) for node in alone),
        "MB sent": sent / 1e6,
    }


def halves(labels: np.ndarray, split: int) -> np.ndarray:
    return np.random.default_rng(split).permutation(len(labels))[: len(labels) // 2]


def tables() -> Iterator[dict[str, Any]]:
    """Features in unlike units, as they come; and one class cut down to 3% of the training samples."""
    for name, load, rare in (
        ("wine", load_wine, None),
        ("cancer", load_breast_cancer, 0),
        ("digits", load_digits, 8),
    ):
        found: dict[str, list[float]] = defaultdict(list)
        for split in splits_of(*load(return_X_y=True), halves):
            model = LocalityADLClassifier()
            found["accuracy"].append(split.run(model))
            found["confidence"].append(100 * model.predict_proba(split.test).max(axis=1).mean())
            found["standardised SVM"].append(split.run(make_pipeline(StandardScaler(), SVC())))
            if rare is None:
                continue
            is_rare = split.labels == rare
            kept = ~is_rare | (np.cumsum(is_rare) <= round(0.031 * (~is_rare).sum()))
            for who, kind in (("balanced", LocalityADLClassifier), ("balanced SVM", SVC)):
                chosen = (
                    kind(class_weight="balanced").fit(split.train[kept], is_rare[kept]).predict(split.test)
                )
                found[who].append(100 * balanced_accuracy_score(split.truth == rare, chosen))
        yield {"data": name} | {key: float(np.mean(values)) for key, values in found.items()}


def occlusions(splits: list[Split]) -> Iterator[dict[str, Any]]:
    """Squares pasted on the test faces, at random places."""
    random, photograph = np.random.default_rng(0), camera()[::4, ::4]
    fills = {
        "black": 0 * photograph,
        "noise": random.integers(256, size=photograph.shape),
        "photograph": photograph,
    }
    makers = {
        "ours": LocalityADLClassifier,
        "ridge": lambda: make_pipeline(Normalizer(), RidgeClassifier(0.01)),
    }
    models = {name: [make().fit(*split[:2]) for split in splits] for name, make in makers.items()}
    for (fill, source), side in product(fills.items(), (10, 14, 18)):
        spoilt = [split._replace(test=split.test.copy()) for split in splits]
        for face in (face for split in spoilt for face in split.test.reshape(-1, 32, 32)):
            (top, left), (row, column) = random.integers(33 - side, size=2), random.integers(100, size=2)
            face[top : top + side, left : left + side] = source[row : row + side, column : column + side]
        found = {
            name: float(np.mean(list(map(Split.accuracy, spoilt, each, strict=True))))
            for name, each in models.items()
        }
        yield {"square": fill, "side": side} | found


def scale(count: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    labels = random.integers(10, size=count)
    samples = random.normal(size=(10, 256))[labels] + 4 * random.normal(size=(count, 256))
    with tempfile.TemporaryDirectory() as scratch:
        np.savez(f"{scratch}/train.npz", X=samples, labels=labels)
        words = ["classify", "fit", f"{scratch}/train.npz", "--out", f"{scratch}/run"]
        seconds, peak = measure_command([sys.executable, "-m", "ddl_mpi", *words])
        fit = json.loads(Path(scratch, "run/summary.json").read_text())["learn_seconds"]
    return {"samples of 256": count, "fit s": fit, "command s": seconds, "peak MB": peak}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--network-splits", type=int, help="how many splits to run across nodes (default: 3; YaleB 1)"
    )
    args = parser.parse_args()
    accuracies, speeds, networks = [], [], []
    with threadpool_limits(1):
        for data, splits in data_sets(args.data):
            row: dict[str, Any] = {"data": data}
            for name, options in OURS.items():
                row[name] = float(np.mean([split.run(LocalityADLClassifier(**options)) for split in splits]))
            accuracies.append(row | {name: peer_accuracy(data, name, splits) for name in PEERS})
            speeds.append({"data": data} | speed(splits[0]))
            if data == "YaleB":
                publish("classifier-occlusions", list(occlusions(splits[:SLOW_SPLITS])))
            count = args.network_splits or (1 if data == "YaleB" else SLOW_SPLITS)
            runs = [across_nodes(split, seed) for seed, split in enumerate(splits[:count])]
            networks.append(
                {"data": data} | {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}
            )
    publish("classifier-accuracy", accuracies)
    publish("classifier-tables", list(tables()))
    publish("classifier-speed", speeds)
    publish("classifier-network", networks)
    publish("classifier-scale", [scale(count) for count in (2000, 20_000, 200_000)])


if __name__ == "__main__":
    main()
