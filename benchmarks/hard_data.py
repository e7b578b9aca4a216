"""Recovery of a planted dictionary when one thing differs from the paper's generator. Nothing is timed."""

from functools import partial
from typing import Any

import numpy as np

from benchmarks.common import arguments, over_seeds, publish
from ddl_mpi.config.parsing import parse_assignments, parse_config
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.sparse.distances import recoveries
from ddl_mpi.sparse.statistics import unit_rows

KINDS = {
    "plain": "",
    "positive": "data.positive_atoms=true",
    "non-negative": "data.positive_atoms=true data.positive_codes=true",
    "smooth": "data.spectrum_ratio=22",
    "units": "data.units_ratio=30",
    "coherent": "data.common_part=2",
    "sparsity-6": "model.sparsity=6",
    "sparsity-8": "model.sparsity=8",
    "cauchy": "data.coefficients=cauchy",
    "outliers": "data.outliers=0.02",
    "loud-node": "data.loud_nodes=[3]",
    "noise-node": "data.noise_nodes=[3]",
    "spikes": "data.spiky_nodes=[3]",
    "unequal": "data.imbalance=0.98",
    "own-atoms": "data.groups={nodes} data.group_share={share}",
    "5 dB SNR": "data.snr_db=5",
}
# Nodes, seeds and the other keys.
SIZES = {
    "usual": (10, 10, ""),
    "larger": (16, 2, "data.features=32 model.atoms=80 data.samples=1200 network.topology=grid"),
    "fewer-nodes": (6, 2, "data.features=24 model.atoms=48 data.samples=2000 network.topology=random"),
}
OURS = {
    "block-admm": "",
    "block-tree": "method.name=block-tree",
    "block-push": "method.name=block-push",
    "walk": "method.name=walk",
    "pooled K-SVD": "method.name=ksvd iterations=30",
}
PEERS = ("SPAMS, l0", "SPAMS, l1")
FIRST_SEED = 1000


def recovered(learner: str, keys: str) -> float:
    words = f"data.source=synthetic observe=false {keys} {OURS.get(learner, '')}".split()
    config = parse_config(parse_assignments(words))
    if learner in OURS:
        return learn(config).summary["recovery"]
    import spams

    data = Synthetic.of(config)
    rows = np.concatenate([block for node in range(len(data.counts)) for block in data.blocks(node)])
    columns = np.random.default_rng(0).permutation(unit_rows(rows)).astype(np.float32).T
    penalty: dict[str, Any] = (
        {"mode": 3, "lambda1": data.sparsity} if "l0" in learner else {"mode": 2, "lambda1": 0.1}
    )
    atoms = spams.trainDL(
        columns, K=len(data.truth), iter=300, batchsize=512, numThreads=1, verbose=False, **penalty
    )
    return recoveries(data.truth, unit_rows(atoms.T)[None])[0, 0]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--learners", nargs="+", choices=[*OURS, *PEERS], default=[*OURS, *PEERS])
    parser.add_argument("--seeds", type=int, help="default: 10, and 2 for the further sizes")
    args = parser.parse_args()
    for size in args.sizes:
        (nodes, count, shape), rows = SIZES[size], []
        for kind, change in KINDS.items():
            keys = f"network.nodes={nodes} {shape} {change.format(nodes=nodes, share=1 / nodes)}"
            seeds = range(FIRST_SEED, FIRST_SEED + (args.seeds or count))
            rows.append(
                {"kind": kind}
                | {
                    name: 100 * np.mean(over_seeds(partial(recovered, name), keys, seeds))
                    for name in args.learners
                }
            )
        publish(f"hard-data-{size}", rows)


if __name__ == "__main__":
    main()
