"""Masked sums: exact totals, what a coalition can see, and nodes that drop out."""

from itertools import combinations

import networkx as nx
import numpy as np
import pytest
from sklearn.datasets import load_digits

from benchmarks.privacy import classifier_on
from ddl_mpi import LocalityADLClassifier
from ddl_mpi.errors import InputError
from ddl_mpi.methods.block_node import Sums
from ddl_mpi.methods.secure_tree import covered_sums
from ddl_mpi.privacy.masks import KeyAgreement
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.privacy.settings import PrivacySettings
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.verdict import describe_run
from tests.learning.helpers import SMALL, config_of, mixtures, network_of, run, unit

SECURE = "privacy.secure_sums=true"


def secure_sum(keys="", nodes=12, **settings):
    network = network_of(keys, nodes)
    return network, SecureSum(network.neighbourhood, nodes, PrivacySettings(**settings), 2**15)


def enter(network, secure, iteration):
    network.enter(iteration)
    network.neighbourhood.survey.update(iteration)
    secure.agree()


def overhear(network):
    """From now on, every payload that any node sends."""
    payloads, send = [], network.neighbourhood.send

    def listen(stream, mail, *rest):
        payloads.extend(payload for _, payload in mail.payloads())
        return send(stream, mail, *rest)

    network.neighbourhood.send = listen
    return payloads


@pytest.mark.parametrize(
    "keys", ["", "network.topology=star", "network.topology=random faults.link_loss=0.3 faults.delay=2"]
)
def test_totals_are_exact_in_every_width(keys):
    network, secure = secure_sum(keys)
    enter(network, secure, 0)
    rng, widths = np.random.default_rng(0), range(1, 9)
    parts = np.hstack([rng.integers(-(2 ** (8 * w - 5)), 2 ** (8 * w - 5), (12, 5)) for w in widths])
    (total,) = secure.to_root(dict(enumerate(parts)), [(5, width) for width in widths]).values()
    assert np.array_equal(total, parts.sum(axis=0))


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 1e-6), (np.float64, 1e-13)])
@pytest.mark.parametrize("scale", [1e-3, 1e8])
def test_every_node_gets_the_total_of_floats(dtype, error, scale):
    network, secure = secure_sum()
    enter(network, secure, 0)
    values = (scale * np.random.default_rng(0).standard_normal((12, 40))).astype(dtype)
    expected = values.sum(axis=0, dtype=float)
    secure.total(values)
    assert np.abs(values - expected).max() < 10 * error * scale


def test_messages_are_uniform_and_never_repeat_though_every_part_is_zero():
    messages = []
    for _ in range(2):  # with the same seed
        network, secure = secure_sum("network.topology=star")
        enter(network, secure, 0)
        heard = overhear(network)
        for _ in range(2):
            assert not secure.to_root(dict(enumerate(np.zeros((12, 4000)))), [(4000, 1)])[0].any()
        messages += [np.frombuffer(payload[-4000:], np.uint8) for payload in heard if len(payload) > 4000]
    assert len(messages) == 44
    assert all(len(np.unique(message)) > 250 for message in messages)
    assert np.abs(np.corrcoef(messages) - np.eye(44)).max() < 0.12


@pytest.mark.parametrize("topology", ["ring", "star", "random"])
@pytest.mark.parametrize(("nodes", "colluders"), [(3, 1), (4, 2), (9, 1), (9, 2), (9, 3), (10, 4), (6, 4)])
def test_no_coalition_holds_the_keys_that_part_the_others(topology, nodes, colluders):
    network = network_of(f"network.topology={topology}", nodes, surveyed=True)
    members = KeyAgreement(network.neighbourhood, nodes, colluders).run()
    holders = {}
    for node, member in members.items():
        for _, key in member.keys:
            holders.setdefault(key, []).append(node)
    assert {len(pair) for pair in holders.values()} == {2}
    graph = nx.Graph(list(holders.values()))
    for coalition in combinations(range(nodes), colluders):
        assert nx.is_connected(graph.subgraph(set(range(nodes)) - set(coalition)))
    assert network.bytes_sent.sum() > 32 * nodes


@pytest.mark.parametrize("gone", [0, 5, 13])
def test_a_dropout_gives_no_wrong_total_and_shows_no_single_node(gone):
    network, secure = secure_sum(f"faults.leave=[{gone}] faults.leave_at=1", nodes=14)
    totals = []
    for iteration in range(6):
        enter(network, secure, iteration)
        totals.append(list(secure.to_root(dict(enumerate(np.eye(14))), [(14, 1)]).values()))
    cohort = next(each for each in (range(4), range(4, 8), range(8, 14)) if gone in each)
    without = [int(node not in cohort) for node in range(14)]
    assert totals[0][0].tolist() == [1] * 14 and not totals[1] and totals[-1]
    assert all(total.tolist() == without for opened in totals[1:] for total in opened)


def test_a_node_that_gives_nothing_or_another_label_keeps_the_total_shut():
    network, secure = secure_sum()
    parts = dict(enumerate(np.ones((12, 1))))
    enter(network, secure, 0)
    assert not secure.to_root(parts, [(1, 1)], np.arange(12) == 7)
    enter(network, secure, 1)
    assert not secure.to_root({node: parts[node] for node in range(11)}, [(1, 1)])
    enter(network, secure, 2)
    assert secure.to_root(parts, [(1, 1)])[0] == 12


def test_bare_sums_go_out_only_as_far_as_others_cover_them():
    nothing, bare = (Sums(np.full((3, 2), value), np.full(3, value), np.zeros(6)) for value in (0.0, 1.0))
    users, typical = np.array([100, 14, 30]), np.array([[1, 100, 0.5]] * 2)
    assert covered_sums(nothing, bare, users, typical).gradients[:, 0].tolist() == [1, 0, 0.5]


def test_experiment_1_takes_fewer_bytes_than_pooling():
    summary = run(f"{SECURE} network.topology=random observe=false").summary
    assert summary["method"] == "block-tree" and summary["converged"] and summary["recovery"] >= 0.98
    assert summary["bytes_sent"] < 0.8 * summary["centre"]["bytes_sent"]


def test_nodes_of_a_few_samples_count():
    keys = f"{SMALL} data.samples=5 network.nodes=120 network.topology=random observe=false"
    summary = run(f"{keys} {SECURE}").summary
    assert summary["recovery"] > 0.9 and summary["withheld"] < 0.05


@pytest.mark.parametrize("holders", [1, 5])
def test_a_loud_repeated_record_does_not_become_an_atom(holders):
    rng = np.random.default_rng(1)
    atoms, record = unit(rng.standard_normal((16, 40))), unit(rng.standard_normal(40))
    parts = [mixtures(atoms, 2, 10, rng) for _ in range(40)]
    for part in parts[:holders]:
        part[: 5 // holders] = 100 * (record + 0.005 * rng.standard_normal((5 // holders, 40)))
    model = run(f"{SECURE} model.atoms=20 model.sparsity=2 observe=false", parts).model
    assert np.abs(model @ record).max() < 0.7
    assert np.median(np.abs(atoms @ model.T).max(axis=1)) > 0.98


@pytest.mark.parametrize(
    ("faults", "silenced"),
    [
        ("faults.leave=[0] faults.leave_at=7", [1, 2, 3]),
        ("faults.join=[6] faults.join_at=7", []),
        ("faults.partition=[4,5,6,7] faults.partition_at=5 faults.heal_at=12", []),
        ("faults.link_loss=0.3 faults.delay=2 faults.sleep=0.1", []),
    ],
)
def test_learning_outlasts_faults(faults, silenced):
    summary = run(f"{SMALL} network.nodes=12 {SECURE} {faults} observe=false").summary
    assert summary["converged"] and summary["recovery"] > 0.9
    assert summary["secure_sums"]["silenced_nodes"] == silenced
    assert any("Left out" in line for line in describe_run(summary)) == bool(silenced)


def test_a_run_without_a_whole_cohort_is_an_error():
    with pytest.raises(InputError, match="no secure sum could be opened"):
        run(f"{SMALL} {SECURE} faults.leave=[2] faults.leave_at=0 iterations=5")


def test_fresh_keys_change_no_bit_of_a_resumed_run(tmp_path):
    keys = f"{SMALL} {SECURE}"
    run(f"{keys} iterations=8", folder=RunFolder(tmp_path))
    resumed = run(f"{keys} iterations=14", folder=RunFolder(tmp_path, resume=True))
    assert np.array_equal(resumed.model, run(f"{keys} iterations=14").model)


def digits():
    samples, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return samples[order[:200]], labels[order[:200]], samples[order[200:]], labels[order[200:]]


CLASSIFIER = {"privacy.secure_sums": True, "method.n_components": 300}


@pytest.mark.parametrize("faults", [{}, {"faults.link_loss": 0.3, "faults.join": [3], "faults.join_at": 2}])
def test_the_classifier_on_small_nodes_is_as_good_as_pooled(faults):
    samples, labels, tests, truth = digits()
    model, result = classifier_on(samples, labels, 10, CLASSIFIER | faults)
    pooled = LocalityADLClassifier(n_components=300).fit(samples, labels).score(tests, truth)
    assert result.summary["converged"] and result.summary["classifier"]["withheld"] < 5
    assert np.mean(model.predict(tests) == truth) > pooled - 0.02


def test_the_classifiers_totals_hold_no_lone_class_and_no_lone_feature(monkeypatch):
    samples, labels, *_ = digits()
    samples[7, 0], labels[150] = 16, 10  # no other digit has ink in the first pixel
    totals, to_root = [], SecureSum.floats_to_root

    def record(self, parts):
        totals.append(to_root(self, parts))
        return totals[-1]

    monkeypatch.setattr(SecureSum, "floats_to_root", record)
    for least, is_shown in ((3, False), (1, True)):
        classifier_on(samples, labels, 10, CLASSIFIER | {"method.min_samples": least})
        (moments,) = totals[-2].values()
        class_totals = moments[11 : 11 + 11 * 65].reshape(11, 65)
        assert class_totals[10].any() == class_totals[:, 0].any() == is_shown


def test_the_classifier_refuses_epsilon():
    with pytest.raises(InputError, match="classifier cannot keep"):
        classifier_on(*digits()[:2], 50, {"privacy.epsilon": 1})


def test_too_few_nodes_are_refused():
    with pytest.raises(InputError, match=r"need 4 nodes.*privacy\.colluders"):
        run(f"{SMALL} {SECURE} network.nodes=3")


@pytest.mark.parametrize("key", ["method.name=block-admm", "faults.slow=1", "faults.bits=8", "method.bits=4"])
def test_what_masks_cannot_do_is_refused_by_name(key):
    name, value = key.split("=")
    with pytest.raises(InputError, match=value if name == "method.name" else name):
        config_of(f"{SECURE} {key}")
