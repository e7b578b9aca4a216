"""How whole jobs scale: with ranks, with nodes and with the size of a shard."""

import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.common import arguments, best_time, measure_command, mpirun, publish, synthetic_run
from ddl_mpi.config.parsing import load_config
from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.storage.shards import write_shard

EXPERIMENT_1 = Path(__file__).parents[1] / "configs/synthetic.toml"
IMPORTS = "import numpy, h5py, numba, msgspec, mpi4py.MPI"  # the least that a rank needs
NO_CARDS = "OMPI_MCA_btl=^ofi,openib,uct,usnic"  # which ddl-mpi sets for itself on one host


def run(ranks: int, keys: str = "", threads: int = 1) -> dict[str, Any]:
    """A whole `ddl-mpi run`: its summary, with its wall time and the peak memory of its largest process."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "ddl_mpi", "run", EXPERIMENT_1, "--out", out]
        command += [f"--set={key}" for key in keys.split()]
        launcher = ["env", f"OMP_NUM_THREADS={threads}", *(mpirun(ranks) if ranks > 1 else [])]
        wall, megabytes = measure_command([*launcher, *command])
        return json.loads(Path(out, "summary.json").read_text()) | {"wall": wall, "peak MB": megabytes}


def thirty_ranks() -> list[dict[str, Any]]:
    imports = [*mpirun(30), sys.executable, "-c", IMPORTS]
    commands = {
        "the imports": imports,
        "the imports, with no search for network cards": ["env", NO_CARDS, *imports],
    }
    walls: dict[str, list[float]] = {name: [] for name in ("Experiment 1", *commands)}
    for _ in range(3):
        walls["Experiment 1"].append(run(30)["wall"])
        for name, command in commands.items():
            walls[name].append(measure_command(command)[0])
    ours = min(walls["Experiment 1"])
    return [
        {"30 ranks": name, "seconds": min(times), "ours over this": ours / min(times)}
        for name, times in walls.items()
    ]


def two_cores() -> list[dict[str, Any]]:
    keys = "network.nodes=8 network.topology=ring data.features=192 data.samples=8000 model.atoms=512"
    keys += " model.sparsity=10 iterations=80"
    ways = {"1 rank": (1, 1), "2 ranks": (2, 1), "1 rank, 2 threads": (1, 2)}
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in ways}
    for _ in range(3):  # in turns, so that a slow spell of the machine hits all
        for name, (ranks, threads) in ways.items():
            runs[name].append(run(ranks, keys, threads))
    best = {
        name: {key: min(one[key] for one in repeats) for key in ("learn_seconds", "wall")}
        for name, repeats in runs.items()
    }
    return [
        {"cores": name, **times} | {f"speed-up, {key}": best["1 rank"][key] / times[key] for key in times}
        for name, times in best.items()
    ]


def many_nodes(counts: tuple[int, ...]) -> list[dict[str, Any]]:
    """In one process, on one core. Synthetic shards are made in memory, outside the timed part."""
    rows = []
    for topology in ("ring", "grid"):
        for nodes in counts:
            keys = f"method.name=block-tree network.topology={topology} network.nodes={nodes}"
            with coding_threads(1):
                done = synthetic_run(keys).summary
            rows.append(
                {"topology": topology, "nodes": nodes, "ms per node": 1e3 * done["learn_seconds"] / nodes}
                | {"kB per node": done["bytes_sent"] / nodes / 1e3}
                | {
                    key: done[key]
                    for key in ("iterations", "rounds", "recovery", "converged", "learn_seconds")
                }
            )
    return rows


def bytes_read() -> int:
    """By this process, and by the children that it has waited for."""
    return psutil.Process().io_counters().read_chars


def large_shard(gigabytes: float) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        block = Synthetic(random_atoms(128, 64, 0), 5, [2**19], 1, 30, 0)
        rows = np.concatenate(list(block.blocks(0)))
        write_shard(Path(folder, "node-0.h5"), [rows] * round(gigabytes * 1e9 / rows.nbytes), 64, np.float64)
        write_shard(Path(folder, "node-1.h5"), [rows[:5000]], 64, np.float64)
        size, rows = Path(folder, "node-0.h5").stat().st_size, rows[:0].copy()
        before = bytes_read()
        done = run(
            1, f"data.source=shards data.path={folder} network.nodes=2 model.atoms=128 model.sparsity=5"
        )
    return [
        {"shard GB": size / 1e9, "GB read": (bytes_read() - before) / 1e9}
        | {key: done[key] for key in ("wall", "learn_seconds", "peak MB", "error")}
    ]


def atom_admm() -> list[dict[str, Any]]:
    from dictlearn import DictionaryLearning

    warnings.simplefilter("ignore")
    data, iterations = Synthetic.of(load_config(EXPERIMENT_1)), 10
    samples = np.concatenate([block for node in range(30) for block in data.blocks(node)])
    peer = DictionaryLearning(50, n_nonzero_coefs=3, max_iter=iterations, random_state=0)
    with coding_threads(1):
        theirs = best_time(lambda: peer.fit(samples), 1)[0]
    rows = [{"learner": "dictlearn AK-SVD, pooled", "seconds per iteration": theirs / iterations}]
    for topology in ("ring", "random"):
        keys = f"method.name=atom-admm network.topology={topology} iterations={iterations}"
        ours = synthetic_run(keys).summary["learn_seconds"]
        rows.append(
            {
                "learner": f"atom-admm, {topology}",
                "seconds per iteration": ours / iterations,
                "ratio": ours / theirs,
            }
        )
    return rows


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--gigabytes", type=float, default=10, help="the size of the streamed shard")
    tables = {
        "ranks": thirty_ranks,
        "cores": two_cores,
        "nodes": lambda: many_nodes((30, 300, 3000)),
        "most-nodes": lambda: many_nodes((10_000,)),
        "shard": lambda: large_shard(args.gigabytes),
        "atom-admm": atom_admm,
    }
    parser.add_argument(
        "--tables", nargs="+", choices=tables, default=[name for name in tables if name != "most-nodes"]
    )
    args = parser.parse_args()
    run(1)  # warms the kernel cache
    for name in args.tables:
        publish(f"scaling-{name}", tables[name]())


if __name__ == "__main__":
    main()
