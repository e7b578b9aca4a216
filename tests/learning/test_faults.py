import numpy as np
import pytest

from ddl_mpi.consensus.admm import AdmmAverage
from ddl_mpi.errors import InputError
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.mail import ACKNOWLEDGEMENT_BYTES, HEADER
from ddl_mpi.runs.verdict import describe_run
from tests.learning.helpers import BLOCK_METHODS, DECENTRALISED, EVERY_FAULT, SMALL, network_of, run


def listen(network, rounds):
    """Each message holds its round and its sender. Returns those as heard, and NaN where nothing came."""
    channel, heard = Channel(network.neighbourhood, 1, 2, float), []
    for now in range(rounds):
        channel.outgoing[:, 0, 0], channel.outgoing[:, 0, 1] = now, network.graph.source
        incoming, arrived = channel.exchange(channel.outgoing)
        heard.append(np.where(arrived[:, None], incoming[:, 0], np.nan))
    return np.moveaxis(heard, 2, 0)


def test_messages_come_from_the_neighbour_and_are_counted():
    network = network_of("network.topology=random")
    _, senders = listen(network, 3)
    assert (senders == network.graph.target).all()
    assert network.rounds == 3
    assert (network.bytes_sent == 3 * (16 + HEADER.itemsize + ACKNOWLEDGEMENT_BYTES)).all()


@pytest.mark.parametrize(("burst", "repeats"), [(1, 0.3), (10, 0.93)])
def test_loss_has_its_rate_and_its_bursts(burst, repeats):
    network = network_of(f"faults.link_loss=0.3 faults.burst_rounds={burst}")
    lost = np.isnan(listen(network, 3000)[0])
    assert lost.mean() == pytest.approx(0.3, abs=0.03)
    assert lost[1:][lost[:-1]].mean() == pytest.approx(repeats, abs=0.03)
    assert network.neighbourhood.quality.slowdown.mean() == pytest.approx(1.43 if burst == 1 else 2, rel=0.3)


def test_delays_are_bounded_and_never_reorder():
    stamps, _ = listen(network_of("faults.delay=3"), 300)
    ages = np.arange(300)[:, None] - stamps
    assert set(ages[~np.isnan(ages)]) == {0, 1, 2, 3}
    assert all((np.diff(link[~np.isnan(link)]) > 0).all() for link in stamps.T)


def test_sleeping_nodes_neither_send_nor_hear():
    network = network_of("faults.sleep=0.25")
    lost = np.isnan(listen(network, 2000)[0])
    assert (lost == lost[:, network.graph.reverse]).mean() > 0.95
    assert lost.mean() == pytest.approx(1 - 0.75**2, abs=0.04)
    assert network.bytes_sent.mean() / 2000 == pytest.approx(0.75 * 28 + 0.75**2 * 4, rel=0.05)


@pytest.mark.parametrize("keys", ["", EVERY_FAULT, "faults.leave=[0,1,2] faults.leave_at=3"])
def test_average_is_the_survivors_mean(keys):
    network = network_of(keys, surveyed=True)
    average = AdmmAverage(network.neighbourhood, 2, 3)
    average.targets[:] = np.random.default_rng(0).normal(size=(8, 2, 3))
    average.run(20)
    network.enter(5)
    network.neighbourhood.survey.update(5)
    present = network.present
    assert np.abs(average.run(1500)[present] - average.targets[present].mean(axis=0)).max() < 1e-8


@pytest.mark.parametrize(
    "keys",
    [
        "faults.link_loss=0.3",
        "faults.delay=3",
        "faults.bits=8",
        "faults.leave=5",
        "faults.join=5",
        "faults.sleep=0.2",
        "faults.slow=6 faults.link_loss=0.2",
        "faults.partition=10 faults.partition_at=5 faults.heal_at=30",
    ],
)
@pytest.mark.parametrize("method", ["block-admm", "block-tree", "walk"])
def test_block_methods_recover_despite(method, keys):
    summary = run(
        f"network.topology=random network.nodes=16 observe=false method.name={method} {keys}"
    ).summary
    assert summary["converged"]
    assert summary["recovery"] >= 0.95
    assert len(summary["absent_nodes"]) == (5 if "leave" in keys else 0)


@pytest.mark.parametrize("method", DECENTRALISED)
def test_every_method_meets_every_fault(method):
    keys = f"{SMALL} method.name={method}" + " iterations=6" * (method not in BLOCK_METHODS)
    sound, faulty = (run(f"{keys} {faults}").summary for faults in ("", EVERY_FAULT))
    assert faulty["converged"]
    assert faulty["rounds"] > sound["rounds"]
    assert faulty["error"] < 1.5 * sound["error"] + 0.02  # samples have a root mean square of 0.24


def test_a_partition_is_never_called_consensus():
    result = run(f"{SMALL} faults.partition=[1,2] faults.partition_at=4 iterations=10 tolerance=0.9")
    assert not result.summary["converged"]
    assert [part["nodes"] for part in result.summary["parts"]] == [[0, 3, 4, 5], [1, 2]]
    assert result.history["parts"].tolist() == [1] * 4 + [2] * 6
    assert "split into 2 parts" in describe_run(result.summary)[0]


def test_energy_follows_the_stated_model():
    summary = run(
        f"{SMALL} network.nodes=3 network.topology=star network.link_metres=10 iterations=2"
    ).summary
    joules_per_byte = 8 * (2 * 50e-9 + 100e-12 * 10**2)
    assert summary["joules"] == pytest.approx(summary["bytes_sent"] * joules_per_byte)
    assert summary["centre"]["bytes_sent"] == 2 * 150 * 12 * 4
    assert summary["centre"]["joules"] == pytest.approx(2 * 150 * 12 * 4 * joules_per_byte)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("faults.leave=[8]", "faults.leave names node 8"),
        ("faults.leave=8", "leaves none"),
        ("faults.partition=2 faults.heal_at=3", "faults.heal_at"),
    ],
)
def test_impossible_faults_are_refused(keys, words):
    with pytest.raises(InputError, match=words):
        network_of(keys)
