import numpy as np
import pytest

from ddl_mpi.network import recording
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.network.hosting import Network
from ddl_mpi.network.mail import ACKNOWLEDGEMENT_BYTES, HEADER
from ddl_mpi.network.transport import Transport
from tests.learning.helpers import DECENTRALISED, SMALL, network_of, run


@pytest.mark.parametrize("seed", range(12))
def test_each_row_is_within_half_a_step_of_its_own_scale(seed):
    rng = np.random.default_rng(seed)
    rows, columns, bits = rng.integers(1, 30), rng.integers(1, 70), int(rng.integers(2, 17))
    values = (rng.normal(size=(rows, columns)) * 10 ** rng.uniform(-6, 6, (rows, 1))).astype(np.float32)
    codec = Quantiser(Section(rows, columns, bits), Section(1, 2))
    payload = codec.encode(np.r_[values.ravel(), np.pi, -1])
    decoded = codec.decode(payload)
    half_steps = 1.22 * np.abs(values).max(axis=1, keepdims=True) / (2**bits - 2)
    assert (np.abs(decoded[:-2].reshape(values.shape) - values) <= half_steps).all()
    assert decoded[-2:].tolist() == [np.float32(np.pi), -1]
    assert len(payload) == 3 + rows + bits * -(-values.size // 8) + 8


def test_dithered_rounding_has_no_bias():
    rng, codec = np.random.default_rng(0), Quantiser(Section(3, 20, 2))
    values = rng.normal(size=60)
    mean = np.mean(
        [codec.decode(codec.encode(values, 0, int(d))) for d in rng.integers(1, 2**32, 2000)], axis=0
    )
    assert np.abs(mean - values).max() < 0.15 < np.abs(codec.decode(codec.encode(values)) - values).max()


def test_rows_within_the_dead_band_cost_one_byte():
    values = np.array([[1.0] * 16, [0.01] * 16, [0.0] * 16])
    codec = Quantiser(Section(3, 16, 4), dead_band=0.02)
    assert len(codec.encode(values)) == 3 + 3 + 8
    assert np.allclose(codec.decode(codec.encode(values)), np.repeat([1, 0, 0], 16))


@pytest.mark.parametrize("faults", ["", "faults.link_loss=0.4 faults.delay=3 faults.sleep=0.1"])
def test_both_ends_stay_in_step_and_the_error_vanishes(faults):
    network = network_of(f"faults.bits=3 {faults}")
    channel = Channel(network.neighbourhood, 2, 30, np.float64)
    for seed in range(3):
        sent = np.random.default_rng(seed).normal(size=channel.outgoing.shape)
        for _ in range(120):
            heard, _ = channel.exchange(sent)
        assert np.abs(heard[network.graph.reverse] - sent).max() < 1e-9


def test_a_node_pays_only_for_the_links_that_it_uses():
    network = network_of()
    channel, sending = Channel(network.neighbourhood, 1, 5, np.float64), np.arange(16) == 3
    _, arrived = channel.exchange(channel.outgoing, sending)
    assert np.array_equal(arrived, sending[network.graph.reverse])
    assert np.array_equal(
        network.bytes_sent, (40 + HEADER.itemsize) * sending + ACKNOWLEDGEMENT_BYTES * arrived
    )


def test_a_broadcast_is_paid_once():
    network = network_of("network.topology=star network.broadcast=true", 5)
    channel = Channel(network.neighbourhood, 1, 5, np.float64)
    channel.exchange(np.ones_like(channel.outgoing))
    once = network.bytes_sent[:4].sum()
    channel.exchange(np.arange(40.0).reshape(8, 1, 5))
    assert (once, network.bytes_sent[:4].sum() - once) == (52 + 4 * 4, 4 * 52 + 4 * 4)


@pytest.mark.parametrize("method", DECENTRALISED)
def test_the_bytes_counted_are_those_handed_to_the_transport(method, monkeypatch):
    handed, move, poll = [], Transport.move, Network._poll

    def counted(self, mail, *rest):
        handed.append(mail.sizes.sum() + len(mail.links) * (HEADER.itemsize + ACKNOWLEDGEMENT_BYTES))
        return move(self, mail, *rest)

    monkeypatch.setattr(Transport, "move", counted)
    monkeypatch.setattr(
        Network, "_poll", lambda self, *rest: handed.append(len(self.links)) or poll(self, *rest)
    )
    assert run(f"{SMALL} method.name={method} iterations=3").summary["bytes_sent"] == sum(handed)


@pytest.mark.parametrize("top", [-(2**15), -601, 600, 2**15 - 1])
def test_a_scale_beyond_float32_is_neither_looked_up_nor_taken_for_a_block(top):
    codec = Quantiser(Section(2, 8, 3))
    sound = np.frombuffer(codec.encode(np.ones((2, 8))), np.uint8)
    damaged = np.r_[sound[:1], np.array([top], "<i2").view(np.uint8), sound[3:]]
    assert (codec.decode(damaged.tobytes()) == (0 if top < 0 else np.inf)).all()
    layout = recording._Layout([Section(2, 8, 3)], "<f4")
    assert (layout.end(sound, 0), layout.end(damaged, 0)) == (len(sound), -1)
