"""Attacks on recorded messages. Each must succeed without the guard, or its failure would show nothing."""

import numpy as np
import pytest

from benchmarks import attacks
from ddl_mpi import InputError
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.recording import read_messages
from ddl_mpi.runs.folder import RunFolder
from tests.learning.helpers import BLOCK_METHODS, SMALL, run

SHORT = "model.atoms=100 model.sparsity=5 iterations=20"


@pytest.mark.parametrize(
    ("method", "copies", "loudness", "spread"),
    [
        ("block-admm", 1, 1e6, False),
        ("block-admm", 5, 1, False),
        ("block-tree", 2, 1, False),
        ("block-push", 5, 1000, False),
        ("walk", 5, 1000, True),
    ],
)
def test_a_planted_record_shows_nowhere(method, copies, loudness, spread):
    keys = f"{SHORT} method.name={method}"
    found = attacks.planted(keys, copies, loudness, spread)
    assert found["atom"] < 0.7 and found["row"] < 0.8
    assert attacks.planted(f"{keys} method.min_samples=1", copies, loudness, spread)["row"] > 0.9


@pytest.mark.parametrize("count", [3, 6, 12])
def test_a_small_nodes_samples_show_nowhere(count):
    found = attacks.small_node(SHORT, count)
    assert found["atom"] < 0.7 and found["row"] < 0.8
    assert attacks.small_node(f"{SHORT} method.min_samples=1", count)["row"] > 0.9


@pytest.mark.parametrize("count", [12, 220])
def test_no_sample_is_read_back_from_the_classifiers_sums(count):
    keys = {"method.n_components": 200}
    found, unguarded = (attacks.classifier_sums(keys | {"method.min_samples": k}, count) for k in (3, 1))
    assert found["nearest"] > 0.15 > 100 * unguarded["nearest"]
    if count < 30:  # fewer samples than atoms
        assert found["code from span"] > 0.02 > 10 * unguarded["code from span"]
    else:
        assert found["nearest"] > found["non-member to member"]


def test_the_guard_does_not_hide_membership():
    """The manual says so, and must change if this does."""
    assert attacks.dictionary_membership("iterations=20") > 0.55


@pytest.mark.parametrize("method", ["block-admm", "atom-admm iterations=1 method.rounds=3 faults.bits=8"])
def test_a_recording_decodes_to_what_the_receivers_got(method, tmp_path, monkeypatch):
    got, exchange = [], Channel.exchange

    def tapped(self, *arguments):
        incoming, arrived = exchange(self, *arguments)
        got.extend(message.tobytes() for message in incoming[arrived])
        return incoming, arrived

    monkeypatch.setattr(Channel, "exchange", tapped)
    run(f"{SMALL} iterations=3 method.name={method} faults.link_loss=0.2 record={tmp_path}")
    decoded = {message.values.tobytes() for message in read_messages(tmp_path / attacks.RECORDING)}
    assert got and decoded.issuperset(got)


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_recording_changes_nothing_and_ends_with_the_dictionary(method, tmp_path):
    keys = f"{SMALL} iterations=6 method.name={method}"
    plain, recorded = run(keys), run(f"{keys} record={tmp_path}/new")
    assert np.array_equal(plain.model, recorded.model)
    rows = [message.rows(12) for message in read_messages(tmp_path / "new" / attacks.RECORDING)]
    np.testing.assert_allclose([each for each in rows if len(each)][-1], plain.model, atol=0.02)


def test_no_recording_is_replaced_and_no_other_file_is_read_as_one(tmp_path):
    for resume in (False, True):
        run(f"{SMALL} iterations={2 + resume} record={tmp_path}", folder=RunFolder(tmp_path / "run", resume))
    assert [path.name for path in sorted(tmp_path.glob("*.h5"))] == [attacks.RECORDING, "rank-0-part-2.h5"]
    with pytest.raises(InputError, match="not a recording"):
        next(read_messages(tmp_path / "run/dictionary.h5"))
