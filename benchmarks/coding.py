"""sparse_encode beside SPAMS, scikit-learn and dictlearn, on one core.

Each tool's public call is timed on arrays in the layout that it prefers, and its residual is checked.
On a processor with AVX-512, the main tables are measured again with all tools held to AVX2.
"""

import os
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import dictlearn
import numpy as np
import spams
from scipy.optimize import brentq
from sklearn import decomposition, linear_model
from threadpoolctl import threadpool_info

from benchmarks.common import arguments, best_time, publish
from ddl_mpi import DistributedKSVD, sparse_encode
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.runtime.threads import coding_threads, usable_cores
from ddl_mpi.sparse.omp import omp

Problem = tuple[np.ndarray, np.ndarray, int]  # samples, atoms, sparsity
Encoder = Callable[[np.ndarray, np.ndarray, int], Any]

# The number of samples, by features, atoms and sparsity.
SIZES = {(20, 50, 3): 100_000, (64, 256, 10): 20_000, (100, 400, 10): 10_000, (192, 512, 10): 10_000}
# Holds our kernels, OpenBLAS and NumPy to the instructions that most processors have.
AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}
PICTURES = {64: "set12/*.png", 192: "murals/site*.png"}
CORNERS = [(1, 1024, 4096, 32), (10, 1024, 4096, 32), (100, 1024, 4096, 32), (1000, 1024, 4096, 32)]
CORNERS += [(1, 1024, 4096, 1), (1, 20, 50, 3), (10, 20, 50, 3), (1, 64, 256, 10), (10_000, 4, 5, 2)]
FEW_SAMPLES = [(1, 4, 5, 2), (1, 20, 50, 3), (1, 64, 256, 10), (2, 64, 256, 10), (1, 192, 512, 10)]
FEW_SAMPLES += [(1, 1024, 4096, 1), (1, 1024, 4096, 32)]
LASSO_SIZES, LASSO_SAMPLES = [(64, 256), (192, 512)], 3000
_TURNS = 5
SLOW_PEER_SAMPLES = 1000  # scikit-learn and dictlearn get no more in the main table

SPAMS: Encoder = lambda X, D, s: spams.omp(X.T, D.T, L=s, eps=0.0, numThreads=1).T  # noqa: E731
SLOW_PEERS: dict[str, Encoder] = {
    "scikit-learn": lambda X, D, s: decomposition.sparse_encode(X, D, algorithm="omp", n_nonzero_coefs=s),
    "scikit-learn, no Gram": lambda X, D, s: linear_model.orthogonal_mp(D.T, X.T, n_nonzero_coefs=s).T,
    "dictlearn": lambda X, D, s: dictlearn.sparse_encode(X, D, n_nonzero_coefs=s),
}


def gaussian(n_samples: int, n_features: int, n_atoms: int, sparsity: int) -> Problem:
    rows = np.random.default_rng(0).standard_normal((n_samples + n_atoms, n_features), np.float32)
    return split(rows, n_atoms, sparsity)


def patches(paths: list[Path], n_samples: int, n_atoms: int, sparsity: int) -> Problem:
    rows = np.concatenate([extract_patches(read_picture(path).pixels, 8, 4) for path in paths])
    rows = np.random.default_rng(0).permutation(rows[rows.std(axis=1) > 1e-3])
    return split(rows[: n_samples + n_atoms], n_atoms, sparsity)


def split(rows: np.ndarray, n_atoms: int, sparsity: int) -> Problem:
    return rows[n_atoms:], rows[:n_atoms] / np.linalg.norm(rows[:n_atoms], axis=1, keepdims=True), sparsity


def in_double(problem: Problem) -> Problem:
    return problem[0].astype(np.float64), problem[1].astype(np.float64), problem[2]


def race(entries: dict[Any, Callable[[], Any]]) -> tuple[dict[Any, float], dict[Any, Any]]:
    """Each entry's least microseconds, and its result. Entries take turns, so a busy spell hits all."""
    costs, results = dict.fromkeys(entries, np.inf), {}
    for _ in range(_TURNS):
        for name, work in entries.items():
            deadline = time.perf_counter() + 0.05
            while (start := time.perf_counter()) < deadline:
                results[name] = work()
                costs[name] = min(costs[name], 1e6 * (time.perf_counter() - start))
    return costs, results


def compare(entries: dict[str, tuple[Encoder, Problem]]) -> tuple[dict[str, float], dict[str, float]]:
    """Microseconds per sample, and the residual's norm relative to the samples'."""
    costs, codes = race({name: partial(encode, *problem) for name, (encode, problem) in entries.items()})
    residuals = {}
    for name, (_, (samples, atoms, _)) in entries.items():
        costs[name] /= len(samples)
        residuals[name] = float(np.linalg.norm(samples - codes[name] @ atoms) / np.linalg.norm(samples))
        if not residuals[name] < 1:
            raise RuntimeError(f"{name} did not code {samples.shape} samples with {atoms.shape} atoms")
    return costs, residuals


def fastest(costs: dict[str, float], tool: str) -> float:
    return min(cost for name, cost in costs.items() if name.startswith(tool))


def at_usual_size(data: str, problem: Problem) -> tuple[dict[str, Any], dict[str, Any]]:
    samples, atoms, sparsity = problem
    label = {"size": f"{atoms.shape[1]} x {len(atoms)}, s = {sparsity}", "data": data}
    costs, residuals = compare(
        {
            "ours": (sparse_encode, problem),
            "recursive": (partial(sparse_encode, order_recursive=True), problem),
            "ours f64": (sparse_encode, in_double(problem)),
            "SPAMS f32": (SPAMS, problem),
            "SPAMS f64": (SPAMS, in_double(problem)),
        }
    )
    fewer = samples[:SLOW_PEER_SAMPLES], atoms, sparsity
    others, _ = compare({name: (encode, fewer) for name, encode in SLOW_PEERS.items()})
    costs |= {tool: fastest(others, tool) for tool in ("scikit-learn", "dictlearn")}
    chunk, columns = samples[:500], np.ascontiguousarray(atoms.T)
    costs["BLAS product"] = race({"": lambda: chunk @ columns})[0][""] / len(chunk)
    ratios = {"x SPAMS": fastest(costs, "SPAMS") / costs["ours"]}
    return label | costs | ratios, label | residuals


def spams_lasso(X: np.ndarray, D: np.ndarray, alpha: float, positive: bool) -> Any:
    return spams.lasso(X.T, D=D.T, lambda1=alpha, pos=positive, mode=2, numThreads=1).T


def our_lasso(X: np.ndarray, D: np.ndarray, alpha: float, positive: bool) -> Any:
    return sparse_encode(X, D, algorithm="lasso", alpha=alpha, positive=positive)


def lasso_race(data: str, problem: Problem, positive: bool) -> dict[str, Any]:
    """On unit samples, at the penalty that gives the problem's sparsity on average."""
    samples, atoms, sparsity = problem
    samples = samples[:LASSO_SAMPLES] / np.linalg.norm(samples[:LASSO_SAMPLES], axis=1, keepdims=True)
    few = samples[:200]
    alpha = brentq(lambda a: our_lasso(few, atoms, a, positive).nnz / len(few) - sparsity, 1e-4, 1, rtol=1e-3)
    X, D, _ = in_double((samples, atoms, sparsity))
    entries = {
        f"{tool} {precision}": partial(encode, *arrays, alpha, positive)
        for tool, encode in (("ours", our_lasso), ("SPAMS", spams_lasso))
        for precision, arrays in (("f32", (samples, atoms)), ("f64", (X, D)))
    }
    objectives, counts = {}, {}
    for name, work in entries.items():
        codes = work().astype(np.float64)
        objectives[name] = np.square(X - codes @ D).sum() / 2 + alpha * abs(codes).sum()
        counts[name] = codes.nnz / len(X)
    least = min(objectives.values())
    if wrong := [name for name, objective in objectives.items() if not objective <= 1.001 * least]:
        raise RuntimeError(f"{wrong} missed the lasso's minimum: {objectives}")
    costs = {name: cost / len(X) for name, cost in race(entries)[0].items()}
    label = {"size": f"{D.shape[1]} x {len(D)}", "data": data, "positive": positive, "alpha": alpha}
    ratios = {
        "x SPAMS": fastest(costs, "SPAMS") / costs["ours f32"],
        "excess": objectives["ours f32"] / least - 1,
    }
    return label | {"non-zeros": counts["ours f32"]} | costs | ratios


def lasso_table(folder: Path | None) -> list[dict[str, Any]]:
    rows = []
    for n_features, n_atoms in LASSO_SIZES:
        problems = {"Gaussian": gaussian(LASSO_SAMPLES, n_features, n_atoms, 0)}
        if folder:
            problems["patches"] = patches(
                sorted(folder.glob(PICTURES[n_features])), LASSO_SAMPLES, n_atoms, 0
            )
        for data, sparsity, positive in product(problems, (10, 25), (False, True)):
            rows.append(lasso_race(data, (*problems[data][:2], sparsity), positive))
    return rows


def at_any_size(n_samples: int, n_features: int, n_atoms: int, sparsity: int) -> dict[str, Any]:
    problem = gaussian(n_samples, n_features, n_atoms, sparsity)
    entries = {"ours": (sparse_encode, problem), "SPAMS": (SPAMS, problem)}
    if n_samples <= 30:  # with more, their cost per sample puts these behind SPAMS
        entries |= {name: (encode, problem) for name, encode in SLOW_PEERS.items()}
    costs, _ = compare(entries)
    row = {"samples": n_samples, "features": n_features, "atoms": n_atoms, "s": sparsity}
    tools = [tool for tool in ("SPAMS", "scikit-learn", "dictlearn") if tool in costs]
    ratios = {f"x {tool}": fastest(costs, tool) / costs["ours"] for tool in tools}
    return row | {"us per call": round(costs["ours"] * n_samples)} | ratios


def one_at_a_time(n_samples: int, n_features: int, n_atoms: int, sparsity: int) -> dict[str, Any]:
    """Microseconds per call of a fitted estimator's `transform`, which keeps its dictionary prepared."""
    samples, atoms, _ = problem = gaussian(n_samples, n_features, n_atoms, sparsity)
    models = {"transform": DistributedKSVD(), "atoms held by the user": DistributedKSVD()}
    for model in models.values():
        model._adopt(np.float64(atoms), {}, {"sparsity": sparsity, "converged": True, "iterations": 0}, {})
    _held = models["atoms held by the user"].components_
    ours = {name: lambda X, *_, model=model: model.transform(X) for name, model in models.items()}
    peers = {"SPAMS": SPAMS} | SLOW_PEERS
    costs, _ = compare({name: (encode, problem) for name, encode in (ours | peers).items()})
    row = {"samples": len(samples), "features": n_features, "atoms": n_atoms, "s": sparsity}
    return row | {
        tool: fastest(costs, tool) * n_samples for tool in (*ours, "SPAMS", "scikit-learn", "dictlearn")
    }


def random_sizes(count: int, seed: int) -> list[tuple[int, int, int, int]]:
    rng = np.random.default_rng(seed)
    sizes = []
    for _ in range(count):
        n_samples, n_features, n_atoms = (round(2**power) for power in rng.uniform((0, 2, 3), (13, 10, 12)))
        sparsity = int(rng.integers(1, min(32, n_features, n_atoms) + 1))
        sizes.append((n_samples, n_features, n_atoms, sparsity))
    return sorted(sizes)


def scaling(size: tuple[int, int, int], n_samples: int) -> dict[str, Any]:
    """The cost of a learner's small calls, of ten times the samples, and the gain from all the cores."""
    samples, atoms, sparsity = problem = gaussian(10 * n_samples, *size)
    work = partial(sparse_encode, *problem)
    costs, _ = race({"small": partial(omp, samples[:300], atoms, sparsity), "large": work})
    alone = best_time(work)[0]
    with coding_threads(usable_cores()):
        threaded = best_time(work)[0]
    return {
        "size": "{} x {}, s = {}".format(*size),
        "omp, us per call of 300": costs["small"],
        "samples": len(samples),
        "us per sample": costs["large"] / len(samples),
        "threads": usable_cores(),
        "wall speed-up": alone / threaded,
    }


def omp_tables(folder: Path | None) -> tuple[list[dict[str, Any]], ...]:
    """The costs, and the residuals."""
    rows = []
    for size, n_samples in SIZES.items():
        rows.append(at_usual_size("Gaussian", gaussian(n_samples, *size)))
        if folder and size[0] in PICTURES:
            problem = patches(sorted(folder.glob(PICTURES[size[0]])), n_samples, *size[1:])
            rows.append(at_usual_size("patches", problem))
    return tuple(map(list, zip(*rows, strict=True)))


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", type=int, default=20, help="how many sizes to draw at random")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lasso", action="store_true", help="time only the lasso")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Orthogonal matching pursuit ended prematurely")
    print("BLAS kernels:", *{pool["architecture"] for pool in threadpool_info() if "architecture" in pool})
    name = "coding-avx2" if AVX2.items() <= os.environ.items() else "coding"
    with coding_threads(1):
        publish(f"{name}-lasso", lasso_table(args.data))
        if args.lasso:
            return
        costs, residuals = omp_tables(args.data)
        publish(f"{name}-microseconds", costs)
        publish(f"{name}-one-at-a-time", [one_at_a_time(*size) for size in FEW_SAMPLES])
        if name != "coding":
            return
        publish("coding-residuals", residuals)
        publish(
            "coding-sizes", [at_any_size(*size) for size in random_sizes(args.sizes, args.seed) + CORNERS]
        )
        publish("coding-scaling", [scaling(size, n_samples) for size, n_samples in SIZES.items()])
    if "avx512f" in Path("/proc/cpuinfo").read_text():
        subprocess.run([sys.executable, *sys.orig_argv[1:]], env=os.environ | AVX2, check=True)


if __name__ == "__main__":
    main()
