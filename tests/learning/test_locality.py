"""Nothing travels faster than one hop a round."""

import numpy as np
import pytest

from ddl_mpi.network.faults import Faults, FaultSettings
from ddl_mpi.network.graph import Graph
from ddl_mpi.network.hosting import Network
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.runtime.world import World
from ddl_mpi.training.observer import Observer
from ddl_mpi.training.session import Session
from tests.learning.helpers import DECENTRALISED, EVERY_FAULT, SMALL, mixtures, run, unit


def messages_by_round(keys, parts, monkeypatch):
    """For each node, everything that it has sent, with the round."""
    said, carry = [[] for _ in parts], Network._carry

    def tapped(self, stream, mail, sequences, is_new_round):
        for link, payload in mail.payloads():
            said[self.graph.source[link]].append((self.rounds + is_new_round, link, payload))
        return carry(self, stream, mail, sequences, is_new_round)

    with monkeypatch.context() as patch:
        patch.setattr(Network, "_carry", tapped)
        assert run(keys, parts).summary["converged"]
    return said


@pytest.mark.parametrize("loudness", [3, 1e37])
@pytest.mark.parametrize("method", ["block-admm", "block-tree", "block-push", "walk"])
def test_light_cone_of_whole_runs(method, loudness, monkeypatch):
    """Through the stop rule and the closing, no node says anything else before news can have come."""
    rng, keys = np.random.default_rng(0), f"model.atoms=8 model.sparsity=2 method.name={method}"
    parts = list(mixtures(unit(rng.normal(size=(8, 6))), 2, 16 * 200, rng).reshape(16, 200, 6))
    changed = parts[5][::-1].copy()
    changed[:, 0] *= loudness if loudness < 10 else 1
    changed[100, 0] = loudness
    first = messages_by_round(keys, parts, monkeypatch)
    second = messages_by_round(keys, [*parts[:5], changed, *parts[6:]], monkeypatch)
    departs = [min(set(one) ^ set(other))[0] for one, other in zip(first, second, strict=True)]
    hops = np.minimum((np.arange(16) - 5) % 16, (5 - np.arange(16)) % 16)
    assert (np.array(departs) >= departs[5] + hops).all()


@pytest.mark.parametrize("method", ["atom-admm", "atom-admm method.form=printed", "cloud-ksvd", "diffusion"])
def test_light_cone_of_the_rivals(method, monkeypatch):
    rng = np.random.default_rng(0)
    parts, keys = list(rng.normal(size=(16, 80, 6))), f"model.atoms=4 model.sparsity=2 method.name={method}"
    keys += " iterations=4 method.rounds=2 tolerance=1"
    first = messages_by_round(keys, parts, monkeypatch)
    second = messages_by_round(keys, [1e9 * rng.normal(size=(500, 6)), *parts[1:]], monkeypatch)
    departs = [min(set(one) ^ set(other))[0] for one, other in zip(first, second, strict=True)]
    assert all(departs[node] >= departs[0] + min(node, 16 - node) for node in range(16))


@pytest.mark.parametrize("method", DECENTRALISED)
def test_methods_cannot_reach_the_simulator(method, monkeypatch):
    seen, step = {}, Session.step

    def walk(value):
        if id(value) not in seen and not callable(value):
            seen[id(value)] = value
            inside = (
                value.values()
                if isinstance(value, dict)
                else value
                if isinstance(value, list | tuple)
                else ()
            )
            for part in [*inside, *getattr(value, "__dict__", {}).values()]:
                walk(part)

    def searched(self, iteration):
        step(self, iteration)
        walk(self.method)
        assert not any(
            np.shares_memory(array, self.network.graph.target)
            for array in seen.values()
            if isinstance(array, np.ndarray)
        )

    monkeypatch.setattr(Session, "step", searched)
    run(f"{SMALL} {EVERY_FAULT} method.name={method} iterations=1")
    kinds = {type(value) for value in seen.values()}
    assert Neighbourhood in kinds
    assert not kinds & {Network, Graph, Faults, FaultSettings, World, Observer}


@pytest.mark.parametrize("method", ["block-admm", "block-tree", "walk", "diffusion iterations=5"])
def test_the_observer_only_listens(method):
    keys = f"{SMALL} faults.link_loss=0.2 method.name={method}"
    watched, sampled, unwatched = (
        run(f"{keys} {more}") for more in ("", "observed_nodes=2", "observe=false")
    )
    for other in (sampled, unwatched):
        assert np.array_equal(watched.model, other.model)
        assert all(watched.summary[key] == other.summary[key] for key in ("rounds", "bytes_sent", "error"))
    assert np.isfinite(sampled.details["node_change"][0]).sum() == 2
    assert "disagreement" not in unwatched.history
