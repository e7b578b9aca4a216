"""Every interface passes on its nodes' paths, its output options and its run directory."""

from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ddl_mpi import DistributedKSVD
from ddl_mpi.network import topologies

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

RANDOM = np.random.default_rng(0)
SITES, PAIRS = ("west", "north", "south"), [("north", "west"), ("north", "south")]
EDGE_KEYS = "--set network.topology=edges --set network.path=edges.csv"
IMAGE_KEYS = f"--atoms 16 --patch 4 --iterations 2 --out result.png {EDGE_KEYS}"
TABLES, IMAGES = (" ".join(site + suffix for site in SITES) for suffix in (".csv", ".png"))


@pytest.fixture(autouse=True)
def write_inputs(command):
    for site in SITES:
        table = pd.DataFrame(RANDOM.laplace(size=(80, 6))).add_prefix("x")
        table.assign(label=table["x0"] > 0).to_csv(f"{site}.csv", index=False)
        Image.fromarray(RANDOM.integers(0, 256, (32, 32), np.uint8)).save(f"{site}.png")
    Image.fromarray(np.eye(32, dtype=np.uint8)).save("mask.png")
    pd.DataFrame(PAIRS, columns=["source", "target"]).to_csv("edges.csv", index=False)
    Path("run.toml").write_text("iterations = 2\n")
    command(f"shard {TABLES} --out shards")


@pytest.fixture
def hubs(monkeypatch):
    """The node with most links in each graph of several nodes."""
    found, build_graph = set(), topologies.build_graph

    def build_and_record(*arguments):
        graph = build_graph(*arguments)
        found.update([np.bincount(graph.source).argmax()] if graph.nodes > 1 else [])
        return graph

    monkeypatch.setattr(topologies, "build_graph", build_and_record)
    return found


@pytest.mark.parametrize(
    "command_line",
    [
        f"run run.toml --out run {EDGE_KEYS}",
        f"run run.toml --out run {EDGE_KEYS} --set data.source=images --set data.patch=4 "
        "--set data.path=['west.png','north.png','south.png']",
        f"classify fit shards --out model --set method.n_components=20 {EDGE_KEYS}",
        f"classify fit {TABLES} --out model --set method.n_components=20 {EDGE_KEYS}",
        f"inpaint west.png --mask mask.png --train {IMAGES} {IMAGE_KEYS}",
        f"fuse {IMAGES} {IMAGE_KEYS}",
        f"fuse {IMAGES} --rule codes {IMAGE_KEYS}",
    ],
)
def test_command_makes_named_site_the_hub(command, hubs, command_line):
    command(command_line)
    assert hubs == {1}


@pytest.mark.parametrize("topology", [PAIRS, nx.Graph(PAIRS)])
@pytest.mark.parametrize("X", ["shards", TABLES.split()])
def test_estimator_makes_named_site_the_hub(hubs, topology, X):
    DistributedKSVD(max_iter=2, topology=topology).fit(X, out="run").save("model.h5")
    for path in ("run", "model.h5"):
        DistributedKSVD.load(path).partial_fit(X)
    assert hubs == {1}


@pytest.mark.parametrize("option", ["--scores", "--reconstructed", "--filled"])
def test_encode_overwrites_own_output_but_no_input(command, option):
    np.save("atoms.npy", np.eye(6))
    encode = f"encode west.csv --dictionary atoms.npy --out codes.npz --overwrite {option}"
    command(f"{encode} extra.csv --sparsity 1")
    before = Path("extra.csv").read_text()
    command(f"{encode} extra.csv --sparsity 2")
    assert (Path("extra.csv").read_text() == before) == (option == "--filled")
    assert "is an input" in command(f"{encode} west.csv --sparsity 2", 2)


def test_private_fit_resumes_with_node_count_of_checkpoint():
    """Version 0.2.0 chose the default from the number of rows."""
    rows = RANDOM.laplace(size=(1200, 6))
    model = DistributedKSVD(max_iter=2, method="block-tree", settings={"privacy.epsilon": 1}, n_nodes=2)
    expected = model.fit(rows, out="run").components_.copy()
    model.set_params(n_nodes=None).fit(rows, out="run", resume=True)
    np.testing.assert_array_equal(model.components_, expected)
