import networkx as nx
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ddl_mpi.config.parsing import parse_config
from ddl_mpi.network.energy import traffic_to_centre
from ddl_mpi.network.settings import NetworkSettings
from ddl_mpi.network.topologies import build_graph
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.verdict import describe_run
from ddl_mpi.studies.costs import cost_of_target
from ddl_mpi.studies.plan import Setting
from ddl_mpi.studies.store import Outcome
from ddl_mpi.studies.tables import Cell, Study

KEYS = {"network.nodes": 3, "data.source": "synthetic", "data.features": 8, "model.atoms": 10}


def run(keys, **options):
    return learn(parse_config(KEYS | keys), **options)


@pytest.mark.parametrize(
    ("key", "column", "limit"), [("bytes", "bytes_sent", 25000), ("joules", "joules", 0.04)]
)
def test_a_budget_ends_the_learning_and_the_closing_is_counted(key, column, limit):
    result = run({f"budget.{key}": limit})
    spent, summary = result.history[column], result.summary
    assert spent[-2] < limit <= spent[-1] == summary["before_closing"][column] < summary[column]
    assert summary["converged"] and "The budget ended" in " ".join(describe_run(summary))
    assert np.array_equal(run({f"budget.{key}": limit, "observe": False}).model, result.model)


def test_a_run_goes_on_with_a_larger_budget(tmp_path):
    first = run({"budget.bytes": 20000}, folder=RunFolder(tmp_path))
    resumed, whole = (
        run({"budget.bytes": 35000}, folder=RunFolder(tmp_path, True)),
        run({"budget.bytes": 35000}),
    )
    assert np.array_equal(resumed.model, whole.model) and not np.array_equal(first.model, whole.model)
    assert np.array_equal(resumed.history["joules"], whole.history["joules"])


def test_the_energy_curve_follows_the_radio_model():
    history = run({"iterations": 3, "network.link_metres": 10}).history
    assert history["joules"] == pytest.approx(8 * history["bytes_sent"] * (100e-9 + 100e-12 * 10**2))


def test_a_broadcast_must_reach_the_farthest_neighbour(tmp_path):
    (tmp_path / "places.csv").write_text("x,y\n0,0\n1000,0\n101000,0\n")
    keys = {
        "topology": "positions",
        "path": str(tmp_path / "places.csv"),
        "radius": 100_500,
        "broadcast": True,
    }
    details = run({"network": keys, "iterations": 2}).details
    sent = np.bincount(details["link_source"], details["link_bytes"])
    assert details["node_joules"] == pytest.approx(8 * sent * 100e-12 * np.square([1e3, 1e5, 1e5]), rel=0.01)


@pytest.mark.parametrize(
    ("topology", "nodes", "directed"), [("grid", 49, False), ("erdos-renyi", 20, True), ("grid", 400, False)]
)
def test_the_centre_is_where_pooling_costs_least(topology, nodes, directed):
    graph = build_graph(NetworkSettings(topology=topology, directed=directed), nodes, 0)
    sizes, network = np.random.default_rng(0).integers(1, 100, nodes), graph.to_networkx()
    hops = (nx.shortest_path_length(network, target=centre) for centre in network)
    least = min(sum(sizes[node] * count for node, count in each.items()) for each in hops)
    sent = traffic_to_centre(graph, sizes)
    assert least <= sent.sum() <= least * (1.03 if nodes > 200 else 1) and not sent[~graph.can_send].any()


def test_a_centre_gets_pixels_and_not_patches(tmp_path):
    for node in range(3):
        pixels = np.random.default_rng(node).integers(0, 256, (30, 40, 3), np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{node}.png")
    keys = {"data.source": "images", "data.path": str(tmp_path), "data.patch": 4, "iterations": 1}
    assert run(keys).summary["centre"]["bytes_sent"] == 2 * 30 * 40 * 3
    assert run(keys | {"data.grey": True}).summary["centre"]["bytes_sent"] == 2 * 30 * 40


def trial(costs, values):
    history = {"iteration": np.arange(1, len(costs)), "bytes_sent": costs[:-1], "recovery": values[:-1]}
    return {"bytes_sent": costs[-1], "recovery": values[-1]}, history


def test_the_cost_of_a_target_includes_the_closing_if_it_took_that():
    outcome = trial([10, 20, 30, 35], [0.1, 0.6, 0.5, 0.9])
    costs = [cost_of_target(*outcome, {"recovery": level})["bytes_to_target"] for level in (0.6, 0.8, 1)]
    assert costs == [20, 35, None]


def test_seeds_are_averaged_at_equal_cost():
    trials = trial([10, 20, 100], [0, 0.5, 1]), trial([5, 50, 60], [0.2, 0.4, 0.6])
    cell = Cell(Setting("id", {}, {}), {seed: Outcome(*each) for seed, each in enumerate(trials)})
    budgets, found = cell.at_equal_cost("recovery", "bytes_sent")
    means = np.interp([10, 30, 55, 80, 100], budgets, found.mean)
    assert means == pytest.approx([0.1, 0.35, 0.45, 0.55, 0.8]) and (budgets[0], budgets[-1]) == (10, 100)


def test_the_tables_give_the_cost_of_a_target(finished):
    folder = finished(
        '[study]\nseeds = 1\ntarget_error = 0.15\n[sweep]\nmethod.name = ["block-admm", "ksvd"]'
    )
    study = Study.load(folder)
    study.write_tables()
    trials = pd.read_csv(folder.path / "trials.csv").set_index("method.name")
    history = study.cells[0].outcomes[0].history
    assert trials.joules_to_target["block-admm"] == pytest.approx(
        history["joules"][history["error"] <= 0.15][0]
    )
    assert trials.bytes_to_target["ksvd"] == (1 + 1 + 2) * 150 * 8 * 4
    assert study.cells[1].outcomes[0].history["error"][-1] == pytest.approx(trials.error["ksvd"])
