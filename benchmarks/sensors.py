"""Gaps, the lasso, unmixing and streams."""

import time
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.decomposition import MiniBatchDictionaryLearning

from benchmarks.common import arguments, on_one_core, publish
from benchmarks.learning import ATOMS, SPARSITY, photographs, pooled
from ddl_mpi import DistributedKSVD, sparse_encode
from ddl_mpi.sparse.statistics import unit_rows
from examples import unmixing

Rows = Iterator[dict[str, Any]]
SEEDS = range(100, 103)
ALPHA = 0.1
CHANGED, CALLS, DRIFT = 13, 30, 0.01


def true_atoms(random: np.random.Generator, count: int = 50) -> np.ndarray:
    return unit_rows(random.normal(size=(count, 20)))


def shards(truth: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Experiment 1: nodes x samples x features."""
    chosen = random.random((30, count, len(truth))).argsort(axis=2)[:, :, :3]
    return np.einsum("kns,knsf->knf", random.uniform(-1, 1, chosen.shape), truth[chosen])


def recovery(truth: np.ndarray, model: DistributedKSVD) -> float:
    return float(100 * np.mean(np.abs(truth @ model.components_.T).max(axis=1) > 0.99))


def learner(seed: int, **options: Any) -> DistributedKSVD:
    return DistributedKSVD(50, 3, topology="random", random_state=seed, **options)


def gaps() -> Rows:
    for name, share in (
        ("30% of the values", 0.3),
        ("50% of the values", 0.5),
        ("a quarter of the features", 0),
    ):
        found = []
        for seed in SEEDS:
            random = np.random.default_rng(seed)
            parts = shards(truth := true_atoms(random), 1000, random)
            for part in parts:
                part[random.random(part.shape) < share] = np.nan
                part[:, random.permutation(20)[: 0 if share else 5]] = np.nan
            found.append(recovery(truth, learner(seed, allow_missing=True).fit(list(parts))))
        yield {"missing at each node": name, "recovery": np.mean(found), "worst seed": min(found)}


def streams() -> Rows:
    for name, drift in (("a quarter of the atoms change", 0), (f"all drift {DRIFT} rad per call", DRIFT)):
        for seed in SEEDS:
            random = np.random.default_rng(seed)
            truth, heading = true_atoms(random), true_atoms(random)
            model, found, kept = learner(seed).fit(list(shards(truth, 1000, random))), [], []
            truth[: 0 if drift else CHANGED] = heading[: 0 if drift else CHANGED]
            for _ in range(CALLS):
                truth = unit_rows(truth + drift * heading)
                model.partial_fit(list(shards(truth, 100, random)))
                found.append(recovery(truth, model))
                kept.append(recovery(truth[CHANGED:], model))
            first = next((call for call, value in enumerate(found, 1) if value >= 99), None)
            yield {"stream": name, "calls to 99%": first, "at the end": found[-1], "others, least": min(kept)}


def measure_retention() -> Rows:
    """The lowest recovery during ten calls with batches that say little about most atoms."""
    for forget in (0.0, 0.2, 1.0):
        random = np.random.default_rng(SEEDS[0])
        truth = true_atoms(random)
        fitted = learner(SEEDS[0], forget=forget).fit(list(shards(truth, 1000, random)))
        for name, atom_count, noise_level in (
            ("five atoms", 5, 0),
            ("faint noise", 0, 0.01),
            ("large noise", 0, 100),
        ):
            model, recoveries = deepcopy(fitted), []
            for _ in range(10):
                signal = shards(truth[:atom_count], 100, random)
                model.partial_fit(list(signal + noise_level * random.normal(size=signal.shape)))
                recoveries.append(recovery(truth, model))
            yield {"batches": name, "forget": forget, "lowest recovery": min(recoveries)}


def one_pass(parts: list[np.ndarray], test: np.ndarray) -> Rows:
    whole = 1 - DistributedKSVD(ATOMS, SPARSITY).fit(parts).score(test)
    for calls in (10, 50):
        model = DistributedKSVD(ATOMS, SPARSITY)
        for piece in zip(*(np.array_split(part, calls) for part in parts), strict=True):
            model.partial_fit(piece)
        yield {"calls": calls, "error over fit's": np.sqrt((1 - model.score(test)) / whole)}


def spams_atoms(samples: np.ndarray, count: int, **options: Any) -> np.ndarray:
    import spams

    fixed = {"mode": 2, "lambda1": ALPHA, "iter": 1000, "batchsize": 512, "numThreads": 1, "verbose": False}
    return unit_rows(spams.trainDL(np.asfortranarray(samples.T, np.float32), K=count, **fixed, **options).T)


def lasso(parts: list[np.ndarray], test: np.ndarray) -> Rows:
    *parts, test = (unit_rows(part[np.linalg.norm(part, axis=1) > 1e-3]) for part in (*parts, test))
    pool, peer = pooled(parts), MiniBatchDictionaryLearning(ATOMS, alpha=ALPHA, max_iter=1, random_state=0)
    DistributedKSVD(ATOMS, coder="lasso", max_iter=2).fit(parts)  # loads the kernels
    for name, learn in {
        "block-admm": lambda: DistributedKSVD(ATOMS, coder="lasso", alpha=ALPHA).fit(parts).components_,
        "SPAMS trainDL, 1,000 x 512": lambda: spams_atoms(pool, ATOMS),
        "scikit-learn, 10,000 patches": lambda: peer.fit(pool[:10_000]).components_,
    }.items():
        start = time.process_time()
        atoms, seconds = learn(), time.process_time() - start
        codes = sparse_encode(test, atoms, algorithm="lasso", alpha=ALPHA)
        objective = (np.square(test - codes @ atoms).sum() / 2 + ALPHA * abs(codes).sum()) / len(test)
        yield {"learner": name, "held-out objective": float(objective), "CPU seconds": seconds}


def spectra(folder: Path) -> Rows:
    scene, references = unmixing.load(folder)
    pixels, count = scene.reshape(-1, scene.shape[2]), len(references)
    found = {"pooled SPAMS": spams_atoms(unit_rows(pixels), count, posAlpha=True, posD=True)}
    for seed in range(10):
        model = DistributedKSVD(count, coder="lasso", positive=True, random_state=seed)
        found[f"block-admm, seed {seed}"] = model.fit(np.array_split(pixels, unmixing.NODES)).components_
    for name, atoms in found.items():
        yield {"learner": name, "mean angle": float(unmixing.matched(references, atoms)[1].mean())}


def main() -> None:
    data = arguments(__doc__).parse_args().data
    publish("sensors-gaps", list(gaps()))
    publish("sensors-streams", list(streams()))
    publish("sensors-retention", list(measure_retention()))
    publish("sensors-one-pass", list(one_pass(*photographs(data))))
    on_one_core()
    publish("sensors-lasso", list(lasso(*photographs(data))))
    if data and (data / "jasper").is_dir():
        publish("sensors-unmixing", list(spectra(data / "jasper")))


if __name__ == "__main__":
    main()
