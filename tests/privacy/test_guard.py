"""The guard's rules, one by one."""

import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.network.hosting import Network
from ddl_mpi.privacy.guard import different_samples, hidden_in_scatter, shareable_terms, shareable_weights
from tests.learning.helpers import BLOCK_METHODS, DECENTRALISED, mixtures, run, unit


@pytest.fixture
def overheard(monkeypatch):
    """Runs a ring of three, and returns what node 0 said to node 1."""
    messages, carry = [], Network._carry
    rng = np.random.default_rng(1)
    others = list(mixtures(unit(rng.normal(size=(40, 30))), 3, 600, rng).reshape(2, 300, 30))

    def tapped(self, stream, mail, *rest):
        messages.extend(payload for link, payload in mail.payloads() if link == 0)
        return carry(self, stream, mail, *rest)

    def listen(secret, keys):
        messages.clear()
        run(f"model.atoms=40 model.sparsity=3 tolerance=1 {keys}", [secret, *others])
        return list(messages)

    monkeypatch.setattr(Network, "_carry", tapped)
    return listen


@pytest.mark.parametrize("method", DECENTRALISED)
@pytest.mark.parametrize(
    "arrange",
    [
        lambda few: few[:3],
        lambda few: np.tile(few, (20, 1)) * np.arange(1, 101)[:, None],
        lambda few: np.tile(few, (5, 1)) + 0.05 * np.random.default_rng(0).normal(size=(25, 30)),
    ],
    ids=["three samples", "twenty multiples of five", "five near-copies of five"],
)
def test_messages_do_not_depend_on_a_few_samples(overheard, method, arrange):
    one, other = map(arrange, np.random.default_rng(2).normal(size=(2, 5, 30)))
    length = "iterations=17" if method in BLOCK_METHODS else "iterations=2 method.rounds=2"
    keys = f"method.name={method} {length}"
    assert overheard(one, keys) == overheard(other, keys)
    keys += " method.min_samples=1"
    assert overheard(one, keys) != overheard(other, keys)


def test_an_outlier_and_its_residual_do_not_show(overheard):
    samples = np.random.default_rng(3).normal(size=(100, 30))
    samples[0] *= 1000

    def likeness(keys):
        messages = overheard(samples, f"iterations=20 method.name=diffusion method.rounds=1 {keys}")
        rows = np.frombuffer(b"".join(each for each in messages if len(each) == 8 * 40 * 30)).reshape(-1, 30)
        return np.abs(unit(rows) @ unit(samples[0])).max()

    assert likeness("") < 0.8 < likeness("method.min_samples=1")


@pytest.mark.parametrize("seed", range(20))
def test_no_term_outweighs_the_others(seed):
    rng = np.random.default_rng(seed)
    indices = rng.random((25, 16)).argsort(axis=1)[:, :2].astype(np.int32)
    values, errors = rng.standard_cauchy((25, 2)), rng.standard_cauchy(25) ** 2
    weights = shareable_weights(indices, values, errors, 16, 3, True)
    for atom in range(16):
        users, slots = np.nonzero(indices == atom)
        shared, x = weights[users, slots], values[users, slots]
        assert (shared > 0).sum() == (len(users) if len(users) >= 3 else 0)
        gradients = (shared * x) ** 2 * errors[users]
        assert (gradients <= 1.0001 * gradients.sum() / 3).all()


def test_a_network_that_can_share_nothing_says_so():
    parts = list(np.random.default_rng(0).normal(size=(8, 2, 6)))
    with pytest.raises(InputError, match="no node could share anything"):
        run("model.atoms=8", parts)


def test_a_lone_nodes_stored_dictionary_holds_no_sample():
    rng = np.random.default_rng(0)
    few, many = rng.normal(size=(6, 30)), rng.normal(size=(400, 30))
    atoms = run("method.name=local model.atoms=40 model.sparsity=3 iterations=5", [few, many]).copies[0]
    assert np.abs(atoms @ unit(few).T).max() < 0.95


@pytest.mark.parametrize(("count", "features"), [(300, 20), (20_000, 64), (400, 1000)])
@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_near_copies_count_once_at_any_loudness(count, features, scale):
    rng = np.random.default_rng(0)
    rows, places = unit(rng.normal(size=(count, features))), rng.permutation(count)[:200].reshape(40, 5)
    rows[places] = rows[places[:, :1]] + 0.05 * unit(rng.normal(size=(40, 5, features)))
    rows[places] *= rng.standard_cauchy((40, 5, 1))
    kept = different_samples(scale * rows, 3)
    assert (kept[places].sum(axis=1) == 1).all() and kept.sum() == count - 160


def test_a_crowd_stays_but_copies_within_it_count_once():
    rows = 100 + np.random.default_rng(0).normal(size=(200, 30))
    rows[1:5] = rows[0] + 0.05 * (rows[1:5] - 100)
    assert np.flatnonzero(~different_samples(rows, 3)).tolist() == [1, 2, 3, 4]


def test_exactly_fitted_samples_are_not_copies():
    values = np.random.default_rng(0).uniform(0.9, 1, (20, 2))
    assert (
        shareable_weights(np.tile(np.int32([0, 1]), (20, 1)), values, np.zeros(20), 2, 3, True) == 1
    ).all()


@pytest.mark.parametrize("method", ["block-admm", "block-tree"])
def test_the_direction_of_many_samples_is_learned_at_sparsity_one(method):
    rng = np.random.default_rng(0)
    truth = unit(rng.normal(size=(12, 20)))
    parts = list(mixtures(truth, 1, 1200, rng).reshape(4, 300, 20))
    atoms = run(f"model.atoms=12 model.sparsity=1 method.name={method}", parts).model
    assert np.abs(truth @ atoms.T).max(axis=1).min() > 0.99


@pytest.mark.parametrize("alone", [1, 2])
def test_a_direction_of_few_samples_stays_out_of_the_scatter(alone):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(300, 10))
    rows[alone:, 0] = 0
    turned = rows @ np.linalg.qr(rng.normal(size=(10, 10)))[0]
    assert hidden_in_scatter(turned, 3).tolist() == list(range(alone, 300))
    assert hidden_in_scatter(rows, 3, np.eye(10)[:, 1:]).tolist() == list(range(alone, 300))


def test_a_total_does_not_show_its_two_largest_terms():
    assert shareable_terms(np.array([1.0, 2, -50, 900]), 3).tolist() == [1, 2, -3, 3]


@pytest.mark.parametrize(("offset", "unit_of_first"), [(1e4, 1), (0, 1e9)])
def test_an_offset_or_one_large_feature_makes_no_copies(offset, unit_of_first):
    rows = offset + np.random.default_rng(0).normal(size=(500, 12)) * np.r_[unit_of_first, np.ones(11)]
    assert different_samples(rows, 3).mean() > 0.98
