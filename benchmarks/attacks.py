"""Attacks on recorded messages, checkpoints and models, with the guard and without it.

Each figure stands beside that of non-members: samples of the same kind that no node had.
"""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score

from benchmarks.common import arguments, publish
from ddl_mpi import sparse_encode
from ddl_mpi.config.parsing import parse_assignments, parse_config
from ddl_mpi.network.recording import read_messages
from ddl_mpi.readers.samples import Samples
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.sources import arrays_or_files
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.sparse.whitening import sketch_length, whitenings
from ddl_mpi.tasks.classify.across_nodes import classifier_config, fit_across_nodes
from ddl_mpi.tasks.classify.methods import moments_layout
from ddl_mpi.tasks.classify.model import Model, prepare

FEATURES, NODES = 64, 4
RECORDING = "rank-0-part-1.h5"


def digits(seed: int) -> tuple[np.ndarray, np.ndarray]:
    samples, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(seed).permutation(len(labels))
    return samples[order], labels[order]


def symmetric(triangle: np.ndarray, size: int) -> np.ndarray:
    matrix, lower = np.zeros((size, size)), np.tri(size, dtype=bool)
    matrix.T[lower] = matrix[lower] = triangle
    return matrix


def overheard(shards: list[np.ndarray], keys: str) -> tuple[np.ndarray, np.ndarray]:
    """A run's atoms, and every row of its messages and checkpoints, with their changes and unwhitened."""
    with tempfile.TemporaryDirectory() as scratch:
        config = parse_config(parse_assignments([*keys.split(), f"record={scratch}", "observe=false"]))
        result = learn(config, arrays_or_files(shards), folder=RunFolder(Path(scratch, "run")))
        series = defaultdict(list)
        for message in read_messages(Path(scratch, RECORDING)):
            rows = message.rows(FEATURES)
            series[message.stream, message.source, message.target, len(rows)].append(rows)
        found = [rows for each in series.values() for rows in (*each, *np.diff(each, axis=0))]
        stored: dict[str, Any] = {}
        with h5py.File(max(Path(scratch, "run/checkpoints").glob("*.h5"))) as file:
            file.visititems(
                lambda name, item: stored.update({name: item[()]} if hasattr(item, "dtype") else {})
            )
    sketch = b""
    for name, array in stored.items():
        if name.endswith("sketches"):
            triangle = array[0, : sketch_length(FEATURES)]
            sketch = triangle.tobytes()
            found.append(symmetric(triangle, FEATURES))
        elif array.dtype.kind == "f" and array.ndim > 1 and array.size:
            flat = array.reshape(-1, array.shape[-1])
            found.append(flat[:, : flat.shape[1] // FEATURES * FEATURES].reshape(-1, FEATURES))
    rows = np.vstack(found).astype(float)
    rows = unit_rows(rows[np.isfinite(rows).all(axis=1)])
    maps = whitenings(sketch, FEATURES, len(result.model)) if sketch else ()
    atoms = np.vstack([result.model, *result.copies.values()])
    return atoms, np.vstack([rows, *(unit_rows(each.backward(rows)) for each in maps)])


def likeness(
    atoms: np.ndarray, rows: np.ndarray, members: np.ndarray, others: np.ndarray
) -> dict[str, float]:
    return {
        f"{place}{who}": float(np.abs(seen @ unit_rows(samples).T).max())
        for place, seen in (("atom", atoms), ("row", rows))
        for who, samples in (("", members), (", non-member", others))
    }


def planted(keys: str, copies: int, loudness: float, spread: bool = False, seed: int = 0) -> dict[str, float]:
    """A random record among the digits, measured `copies` times with 5% noise, at one node or at all."""
    random, shards = np.random.default_rng(seed), np.array_split(digits(seed)[0], NODES)
    record, other = unit_rows(random.normal(size=(2, 1, FEATURES)))
    for copy in range(copies):
        noise = 0.05 * unit_rows(random.normal(size=FEATURES))
        shards[copy % NODES * spread][100 + copy] = 62 * loudness * (record[0] + noise)
    return likeness(*overheard(shards, keys), record, other)


def small_node(keys: str, count: int, seed: int = 0) -> dict[str, float]:
    """A node of a few random samples, beside three nodes of digits."""
    members, others = 8 * np.random.default_rng(seed).normal(size=(2, count, FEATURES))
    return likeness(*overheard([members, *np.array_split(digits(seed)[0], NODES - 1)], keys), members, others)


def auc(members: np.ndarray, others: np.ndarray) -> float:
    """Of telling members by their lower values. 0.5 is guessing."""
    return float(roc_auc_score(np.repeat([0, 1], [len(members), len(others)]), np.r_[members, others]))


def dictionary_membership(keys: str, seed: int = 0) -> float:
    """Members are fitted better than others."""
    halves = np.split(digits(seed)[0][:1792], 2)
    atoms = overheard(np.split(halves[0], NODES), f"model.atoms=100 model.sparsity=5 {keys}")[0][:100]
    return auc(*(np.linalg.norm(half - sparse_encode(half, atoms, 5) @ atoms, axis=1) for half in halves))


def read_back(total: np.ndarray, products: np.ndarray) -> np.ndarray:
    """Guesses of samples. P u is a sample if that one alone has the direction u: a feature, or an axis."""
    spreads, axes = np.linalg.eigh(products)
    mean = total / np.linalg.norm(total[:-1])
    centred = products - np.outer(total, total) * np.linalg.norm(products @ mean) / (total @ total)
    guesses = np.vstack([products, centred, axes.T[spreads > 1e-9 * spreads[-1]]])
    return unit_rows(guesses[:, :-1])


def record_first_messages(
    keys: dict[str, Any], shards: list[tuple[np.ndarray, np.ndarray]]
) -> tuple[Model, dict[tuple[int, int], np.ndarray]]:
    """Fit a classifier. Return it, and each first message by source and length: a multiple of its sums."""
    with tempfile.TemporaryDirectory() as scratch:
        config = classifier_config(keys | {"record": scratch, "iterations": 1})
        model, _ = fit_across_nodes(
            config, len(shards), lambda node: Samples.of_rows("", *shards[node]), World()
        )
        first: dict[tuple[int, int], np.ndarray] = {}
        for message in read_messages(Path(scratch, RECORDING)):
            first.setdefault((message.source, len(message.values)), message.values)
    return model, first


def draw_count_table(rng: np.random.Generator, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return rows with counts in 6 of 60 columns but not in column 0, and 3 classes that favour some."""
    labels = rng.integers(3, size=row_count)
    log_rates = np.random.default_rng(0).normal(size=(3, 59))[labels]
    columns = 1 + np.argsort(-log_rates - rng.gumbel(size=log_rates.shape), axis=1)[:, :6]
    table = np.zeros((row_count, 60))
    np.put_along_axis(table, columns, rng.integers(1, 10, columns.shape), axis=1)
    return table, labels


def attack_count_table(
    keys: dict[str, Any], row_count: int, owner_count: int, seed: int = 0
) -> dict[str, float]:
    """Give column 0 to `owner_count` rows of one node, and guess the first one's 6 other columns.

    The guesses are the largest entries in that column of the node's two matrices, and the better one counts.
    """
    samples, labels = draw_count_table(np.random.default_rng(seed), 3 * row_count + 1)
    samples[:owner_count, 0], labels[:owner_count], labels[-1] = 5, 0, 0
    shards = list(zip(np.split(samples[:-1], 3), np.split(labels[:-1], 3), strict=True))
    layout = moments_layout(samples.shape[1] + 1)
    total, products, local, (count,) = layout.split(record_first_messages(keys, shards)[1][0, layout.size])
    guesses = [
        np.argsort(-matrix[0, 1:-1])[:6] for matrix in (products - np.outer(total, total) / count, local)
    ]
    return {
        f"columns found{who}": max(np.count_nonzero(row[1:][guess]) for guess in guesses)
        for who, row in (("", samples[0]), (", non-member", samples[-1]))
    }


def measure_count_tables(seed_count: int = 10) -> Iterator[dict[str, Any]]:
    for min_samples, row_count, owner_count in product((3, 1), (30, 200), (1, 2, 3, 7)):
        keys = {"method.min_samples": min_samples, "method.n_components": 20}
        runs = [attack_count_table(keys, row_count, owner_count, seed) for seed in range(seed_count)]
        means = {name: float(np.mean([run[name] for run in runs])) for name in runs[0]}
        yield {"min_samples": min_samples, "rows": row_count, "owners": owner_count} | means


def classifier_sums(keys: dict[str, Any], count: int, seed: int = 0) -> dict[str, float]:
    """From the first messages of nodes with `count` digits each, which are multiples of their own sums."""
    samples, labels = digits(seed)
    own = np.arange(2 * NODES * count).reshape(2, NODES, count)

    model, first = record_first_messages(keys, [(samples[part], labels[part]) for part in own[0]])
    width, bank = FEATURES + 1, model.banks[0]
    moments, ridge = width * (width + 2) + 1, max(length for _, length in first)
    nearest, distances = [], []
    for node in range(NODES):
        total, triangle = np.split(first[node, moments], [width, width * (width + 3) // 2])[:2]
        guesses = read_back(total, symmetric(triangle, width))
        nearest.append([np.abs(guesses @ unit_rows(samples[part]).T).max() for part in own[:, node]])
        # The codes of members would lie within the span of the Gram matrix.
        gram = symmetric(first[node, ridge][: bank.size * (bank.size + 1) // 2], bank.size)
        spreads, axes = np.linalg.eigh(gram)
        outside = axes[:, spreads < 1e-6 * spreads[-1]]
        codes = (bank.codes(prepare(samples[part], True)) for part in own[:, node])
        distances.append([np.linalg.norm(part @ outside, axis=1) for part in codes])
    members, others = np.sqrt((2 - 2 * np.max(nearest, axis=0)).clip(0))
    directions = unit_rows(samples[own.reshape(2, -1)])
    inside, beyond = np.concatenate(distances, axis=1)
    return {
        "nearest": members,
        "nearest, non-member": others,
        "non-member to member": np.sqrt(2 - 2 * (directions[0] @ directions[1].T).max()),
        "code from span": inside.min(),
        "code from span, non-member": beyond.min(),
        "membership AUC": auc(inside, beyond),
    }


def learner_rows() -> Iterator[dict[str, Any]]:
    for method in ("block-admm", "block-tree", "block-push", "walk", "diffusion iterations=20"):
        for least in (3, 1):
            keys = f"method.name={method} method.min_samples={least}"
            about = {"method": method.split()[0], "min_samples": least}
            yield about | {"attack": "one, loud"} | planted(keys, 1, 1000)
            yield about | {"attack": "five"} | planted(keys, 5, 1)
            yield about | {"attack": "five, loud, on all nodes"} | planted(keys, 5, 1000, spread=True)
            for count in (3, 10):
                yield about | {"attack": f"a node of {count}"} | small_node(keys, count)


def main() -> None:
    arguments(__doc__).parse_args()
    publish("attacks-learners", list(learner_rows()))
    membership = [{"min_samples": k, "AUC": dictionary_membership(f"method.min_samples={k}")} for k in (3, 1)]
    publish("attacks-membership", membership)
    cases = [
        ({"method.min_samples": least, "method.n_components": 200}, count)
        for count in (12, 40, 220)
        for least in (3, 1)
    ]
    publish("attacks-classifier", [keys | {"samples": n} | classifier_sums(keys, n) for keys, n in cases])
    publish("attacks-count-tables", list(measure_count_tables()))


if __name__ == "__main__":
    main()
