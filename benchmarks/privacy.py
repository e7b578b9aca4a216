"""What secure sums and differential privacy cost, and a membership audit of the latter."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy import stats
from scipy.io import loadmat

from benchmarks.common import arguments, over_seeds, publish, synthetic_summary
from ddl_mpi import DistributedKSVD, LocalityADLClassifier, sparse_encode
from ddl_mpi.methods.bounded_sums import Stage, bounded_sums
from ddl_mpi.methods.private_tree import ITERATIONS, PrivateTree
from ddl_mpi.privacy.gaussian import allowed_cost
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.readers.samples import Samples
from ddl_mpi.runs.results import Result
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.starts import dct_atoms, random_atoms
from ddl_mpi.tasks.classify.across_nodes import classifier_config, fit_across_nodes
from ddl_mpi.tasks.classify.model import Model

Row = dict[str, Any]
EPSILONS, DELTA = (0.25, 0.5, 1, 2, 4, 8), 1e-5


def recovery(name: str, keys: str, seeds: int) -> Row:
    runs = over_seeds(synthetic_summary, f"network.topology=random {keys}", range(seeds))
    shares, sent = np.array([[run["recovery"], run["bytes_sent"]] for run in runs]).T
    return {
        "run": name,
        "seeds": seeds,
        "recovery": shares.mean(),
        "least": shares.min(),
        "MB": sent.mean() / 1e6,
    }


def experiment_1(seeds: int) -> Iterator[Row]:
    small = "network.nodes=300 data.samples=10"
    yield recovery("no masks", "method.name=block-tree", seeds)
    yield recovery("secure sums", "privacy.secure_sums=true", seeds)
    yield recovery("300 nodes of 10, secure sums", f"{small} privacy.secure_sums=true", max(1, seeds // 4))
    for epsilon in EPSILONS:
        yield recovery(f"epsilon {epsilon}", f"privacy.epsilon={epsilon}", seeds)


def patches(data: Path | None) -> Iterator[Row]:
    """Of 8 x 8 pixels, without overlap. A node has one photograph of Set12. The error is on four of BSD68."""
    if not data:
        return
    parts, others = (
        [
            extract_patches(255 * read_picture(path).pixels, 8, 8)
            for path in sorted(data.glob(f"{name}/*.png"))
        ]
        for name in ("set12", "bsd68")
    )
    held_out = np.concatenate(others[:4])

    def error(atoms: np.ndarray) -> float:
        return math.sqrt(np.mean(np.square(held_out - sparse_encode(held_out, atoms, 5) @ atoms)))

    for n_atoms in (64, 256):
        row: Row = {"atoms": n_atoms, "patches": sum(map(len, parts)), "DCT": error(dct_atoms(n_atoms, 64))}
        for epsilon in (*EPSILONS, None):
            model = DistributedKSVD(n_atoms, 5, method="block-tree", settings={"privacy.epsilon": epsilon})
            row[f"epsilon {epsilon}" if epsilon else "no noise"] = error(model.fit(parts).components_)
        yield row


def classifier_on(samples: np.ndarray, labels: np.ndarray, each: int, keys: Row) -> tuple[Model, Result]:
    """Fitted across nodes that get `each` samples in turn."""

    def load(node: int) -> Samples:
        rows, own = samples[node * each :][:each], labels[node * each :][:each]
        return Samples.of_rows(f"node {node}", rows, own)

    return fit_across_nodes(classifier_config(keys), -(-len(labels) // each), load, World())


def faces(data: Path | None, splits: int = 3) -> Iterator[Row]:
    """Extended YaleB, dealt at random, 20 to a node."""
    found = loadmat(data / "yaleb/YaleB_32x32.mat") if data else None
    for per_class in (5, 30) if found else ():
        samples, labels, scores = found["fea"].astype(float), found["gnd"].ravel().astype(int), []
        for seed in range(splits):
            order = np.random.default_rng(seed).permutation(len(labels))
            chosen = np.concatenate([order[labels[order] == each][:per_class] for each in np.unique(labels)])
            train = order[np.isin(order, chosen)]
            test, given = np.setdiff1d(order, train), (samples[train], labels[train])
            secure, _ = classifier_on(*given, 20, {"privacy.secure_sums": True, "observe": False})
            models = LocalityADLClassifier().fit(*given), secure
            scores.append([100 * np.mean(model.predict(samples[test]) == labels[test]) for model in models])
        yield {"per class": per_class, "nodes": -(-len(train) // 20)} | dict(
            zip(("pooled", "secure sums"), np.mean(scores, axis=0), strict=True)
        )


def _evidence(
    parts: list[np.ndarray], canary: np.ndarray, is_member: bool, epsilon: float, noise: float
) -> float:
    """In one run: the log-likelihood ratio for an attacker who has all totals, and all other samples."""
    release, terms = PrivateTree.release, []

    def overheard(self: PrivateTree, iteration: int, stage: Stage, deviation: float) -> dict[int, np.ndarray]:
        totals = release(self, iteration, stage, noise * deviation)
        for root, total in totals.items():
            rows = np.concatenate([self.atoms[root], self.candidates[root]])[: len(total)]
            known, own = (bounded_sums(each, rows, self.n_atoms, stage) for each in (parts, [canary]))
            terms.append(np.vdot(total - known - own / 2, own) / deviation**2)
        return totals

    given = [np.concatenate([parts[0], canary[:is_member]]), *parts[1:]]
    settings = {"privacy.epsilon": epsilon, "privacy.colluders": 1, "observe": False}
    with mock.patch.object(PrivateTree, "release", overheard):
        DistributedKSVD(8, 2, method="block-tree", max_iter=3, settings=settings).fit(given)
    return sum(terms)


def audit(epsilon: float, runs: int, noise: float = 1.0) -> Row:
    """So many runs with a planted sample, and as many without. `noise` scales that of the runs."""
    parts, canary = np.split(random_atoms(100, 12, 0), 10), random_atoms(1, 12, 1)
    outside, inside = (
        np.array([_evidence(parts, canary, is_member, epsilon, noise) for _ in range(runs)])
        for is_member in (False, True)
    )
    found, false = (
        stats.binomtest(int(np.sum(each > 0)), runs).proportion_ci(0.95) for each in (inside, outside)
    )
    return {
        "noise": noise,
        "AUC": float(np.mean(inside[:, None] > outside)),
        "AUC allowed": float(stats.norm.cdf(math.sqrt(allowed_cost(epsilon, DELTA) / 2))),
        "epsilon at least": math.log(max(1.0, (found.low - DELTA) / false.high)),
    }


def accounts() -> Iterator[Row]:
    from dp_accounting import GaussianDpEvent
    from dp_accounting.pld import PLDAccountant

    for epsilon in EPSILONS:
        deviation = math.sqrt(ITERATIONS / allowed_cost(epsilon, DELTA))
        theirs = PLDAccountant().compose(GaussianDpEvent(deviation), ITERATIONS).get_epsilon(DELTA)
        yield {"epsilon": epsilon, "deviation": deviation, "by dp-accounting": f"{theirs:.6f}"}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--only", help="the name of one table")
    args = parser.parse_args()
    tables = {
        "accounts": accounts(),
        "recovery": experiment_1(args.seeds),
        "patches": patches(args.data),
        "faces": faces(args.data),
        "audit": (audit(1.0, 25 * args.seeds, noise) for noise in (1.0, 1e-6)),
    }
    for name in [args.only] if args.only else tables:
        publish(f"privacy-{name}", list(tables[name]))


if __name__ == "__main__":
    main()
