"""Recovery, rounds and bytes on synthetic data: by setting, by method and by fault. Nothing here is timed."""

from typing import Any

import numpy as np

from benchmarks.common import arguments, over_seeds, publish, synthetic_summary

GRAPHS = ("ring", "random")
SETTINGS = {
    "Experiment 1": "",
    "20 dB SNR": "data.snr_db=20",
    "three unlike groups": "data.groups=3",
    "30% loss": "faults.link_loss=0.3",
    "5 nodes die": "faults.leave=5",
}
FAULTS = {
    "none": "",
    "30% loss": "faults.link_loss=0.3",
    "30% loss in bursts of 10": "faults.link_loss=0.3 faults.burst_rounds=10",
    "delay up to 3": "faults.delay=3",
    "8 bits": "faults.bits=8",
    "asleep 20%": "faults.sleep=0.2",
    "5 nodes die": "faults.leave=5",
    "5 nodes join late": "faults.join=5",
}
CHORDS = [[node, (node + 1) % 30] for node in range(30)] + [
    [node, (node + 7) % 30] for node in range(0, 30, 3)
]
NETWORKS = {
    "directed ring with chords, block-push": "method.name=block-push network.topology=edges "
    f"network.directed=true network.edges={str(CHORDS).replace(' ', '')}",
    "mobile": "network.topology=mobile",
    "mobile, block-push": "network.topology=mobile method.name=block-push",
    "a fifth 5 times slower": "network.topology=random faults.slow=6",
}
LEAN = ("block-admm", "block-tree", "walk")
AS_DEFAULT = "method.precision=single method.bits=3 method.renewal=true"


def means(keys: str, seeds: int) -> dict[str, Any]:
    summaries = over_seeds(synthetic_summary, keys, range(seeds))

    def column(key: str) -> list[float]:
        return [summary[key] for summary in summaries]

    return {
        "seeds": seeds,
        "recovery %": 100 * np.mean(column("recovery")),
        "consensus": sum(column("converged")),
        "worst ACDE": max(column("disagreement")),
        "rounds": round(np.mean(column("rounds"))),
        "most rounds": max(column("rounds")),
        "MB": np.mean(column("bytes_sent")) / 1e6,
    }


def drawn_sizes(count: int) -> list[str]:
    """Problems that sparse coding can solve: codes well below the width, and enough samples per atom."""
    rng, sizes = np.random.default_rng(1), []
    for _ in range(count):
        features, nodes = int(rng.integers(16, 100)), int(rng.integers(2, 60))
        atoms, sparsity = round(features * rng.uniform(1, 3)), int(rng.integers(2, features // 8 + 2))
        samples = max(1500 // nodes, 30) * atoms // sparsity
        topology = rng.choice([*GRAPHS, "grid", "star", "erdos-renyi"])
        sizes.append(
            f"data.features={features} model.atoms={atoms} model.sparsity={sparsity} network.nodes={nodes} "
            f"data.samples={samples} network.topology={topology}"
        )
    return sizes


def by_setting(seeds: int) -> list[dict[str, Any]]:
    return [
        {"method": method, "setting": name, "graph": graph}
        | means(f"{keys} network.topology={graph} method.name={method}", seeds)
        for method in LEAN
        for name, keys in SETTINGS.items()
        for graph in GRAPHS
    ]


def by_size(seeds: int) -> list[dict[str, Any]]:
    return [
        {key.split(".")[1]: value for key, value in (word.split("=") for word in keys.split())}
        | means(keys, seeds)
        for keys in drawn_sizes(12)
    ]


def by_rival(seeds: int) -> list[dict[str, Any]]:
    """The atom-wise rivals get 30 iterations: by then their recovery is nearly final."""
    rivals = ["atom-admm iterations=30", "cloud-ksvd iterations=30", "diffusion iterations=100"]
    methods = [
        *rivals,
        *(f"{rival} {AS_DEFAULT}" for rival in rivals),
        "ksvd iterations=30",
        "mod iterations=30",
    ]
    return [
        {"method": method} | means(f"method.name={method} network.topology=random", seeds)
        for method in methods
    ]


def by_fault(seeds: int) -> list[dict[str, Any]]:
    return [
        {"graph": graph, "fault": name} | means(f"network.topology={graph} {keys}", seeds)
        for graph in GRAPHS
        for name, keys in FAULTS.items()
    ]


def by_network(seeds: int) -> list[dict[str, Any]]:
    return [
        {"network": name, "loss": loss} | means(f"{keys} faults.link_loss={loss}", seeds)
        for name, keys in NETWORKS.items()
        for loss in (0, 0.2)
    ]


TABLES = {
    "settings": (by_setting, 10),
    "sizes": (by_size, 2),
    "rivals": (by_rival, 2),
    "faults": (by_fault, 10),
    "networks": (by_network, 10),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, help="fewer than usual, for a quick look")
    args = parser.parse_args()
    for name in args.tables:
        table, seeds = TABLES[name]
        publish(f"recovery-{name}", table(args.seeds or seeds))


if __name__ == "__main__":
    main()
