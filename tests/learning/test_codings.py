"""Gaps, the lasso and non-negative atoms, in every block method."""

import h5py
import numpy as np
import pytest
from sklearn.decomposition import sparse_encode as sklearn_encode

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from tests.learning.helpers import BLOCK_METHODS, EVERY_FAULT, mixtures, run, unit

RANDOM = np.random.default_rng(0)
TRUTH = unit(RANDOM.normal(size=(20, 16)))
SITES = [mixtures(TRUTH, 2, 600, RANDOM) for _ in range(6)]
GAPPY = [np.where(RANDOM.random(site.shape) < 0.3, np.nan, site) for site in SITES]
PARTS = unit(RANDOM.random((10, 24)) * (RANDOM.random((10, 24)) < 0.4))
MIXED = [mixtures(PARTS, 2, 600, RANDOM, low=0) for _ in range(6)]
CASES = {
    "gaps": (TRUTH, GAPPY, "data.allow_missing=true"),
    "lasso": (TRUTH, SITES, "model.coder=lasso"),
    "lasso with gaps": (TRUTH, GAPPY, "model.coder=lasso model.alpha=0.05 data.allow_missing=true"),
    "positive": (PARTS, MIXED, "model.positive=true"),
    "positive lasso": (PARTS, MIXED, "model.positive=true model.coder=lasso"),
}


def recovery(truth, atoms):
    return np.mean(np.abs(truth @ atoms.T).max(axis=1) > 0.99)


def learned(case, keys=""):
    truth, parts, own = CASES[case]
    result = run(f"model.atoms={len(truth)} model.sparsity=2 {own} {keys}", parts)
    assert result.summary["converged"]
    assert (result.model.min() >= 0) == ("positive" in case)
    return recovery(truth, result.model)


@pytest.mark.parametrize("method", BLOCK_METHODS)
@pytest.mark.parametrize("case", CASES)
def test_true_atoms_are_found(case, method):
    assert learned(case, f"method.name={method}") >= 0.8


@pytest.mark.parametrize("case", ["gaps", "positive lasso"])
def test_true_atoms_are_found_under_faults(case):
    assert learned(case, EVERY_FAULT) >= 0.8


@pytest.mark.parametrize("case", ["gaps", "positive lasso"])
def test_true_atoms_are_found_with_secure_sums(case):
    assert learned(case, "privacy.secure_sums=true") >= 0.8


def test_nodes_may_lack_whole_features():
    parts = [np.where(np.arange(16) // 4 == node % 4, np.nan, site) for node, site in enumerate(SITES)]
    assert recovery(TRUTH, DistributedKSVD(20, 2, allow_missing=True).fit(parts).components_) >= 0.9


def test_a_feature_that_no_node_knows_is_refused():
    with pytest.raises(InputError, match="no node knows any value of column 3"):
        DistributedKSVD(allow_missing=True).fit(
            [np.where(np.arange(16) == 3, np.nan, site) for site in SITES]
        )


def test_masked_entries_are_gaps_whatever_lies_under_them():
    masked = [np.ma.array(np.nan_to_num(part, nan=1e9), mask=np.isnan(part)) for part in GAPPY]
    first, second = (DistributedKSVD(20, 2, allow_missing=True, max_iter=3).fit(X) for X in (masked, GAPPY))
    assert np.array_equal(first.components_, second.components_)


def test_allowing_gaps_changes_nothing_without_them():
    first, second = (DistributedKSVD(20, 2, allow_missing=on, max_iter=8).fit(SITES) for on in (True, False))
    assert np.array_equal(first.components_, second.components_)


@pytest.mark.parametrize("X", [GAPPY, GAPPY[0]])
def test_gaps_are_refused_with_the_name_of_the_setting(X):
    with pytest.raises(InputError, match=r"NaN at row \d+, column \d+.*allow_missing"):
        DistributedKSVD().fit(X)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "ksvd", "coder": "lasso"}, "ksvd .* coder"),
        ({"method": "atom-admm", "positive": True}, "atom-admm .* positive"),
        ({"alpha": 0.1}, "alpha is the penalty of the lasso"),
        ({"coder": "lasso", "alpha": 1e3}, "exceeds every sample"),
        ({"coder": "lars"}, "coder"),
        ({"positive": True, "dict_init": TRUTH}, "negative entries"),
    ],
)
def test_what_cannot_be_followed_is_refused_by_name(options, words):
    with pytest.raises(InputError, match=words):
        DistributedKSVD(**options).fit(SITES)


def test_a_given_penalty_is_in_the_units_of_the_samples(tmp_path):
    parts = [1024 * site for site in SITES]
    small = DistributedKSVD(20, coder="lasso", alpha=0.125, max_iter=20).fit(SITES)
    large = DistributedKSVD(20, coder="lasso", alpha=128, max_iter=20).fit(parts, out=tmp_path)
    assert np.allclose(small.components_, large.components_, atol=1e-3)
    X, atoms = np.concatenate(parts), large.components_
    codes = sklearn_encode(X, atoms, algorithm="lasso_cd", alpha=128)
    assert np.allclose(DistributedKSVD.load(tmp_path).transform(X), codes, atol=1)
    assert large.summary_["error"] == pytest.approx(np.sqrt(np.mean((X - codes @ atoms) ** 2)), rel=0.01)


def test_the_commands_learn_from_gaps_and_fill_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()
    for node, part in enumerate(GAPPY):
        with h5py.File(f"shards/node-{node}.h5", "w") as file:
            file["Y"] = part
    (tmp_path / "gaps.toml").write_text("[model]\natoms = 20\nsparsity = 2\n")
    assert main(["run", "gaps.toml", "--out", "run"]) == 2
    assert main(["run", "gaps.toml", "--out", "run", "--set", "data.allow_missing=true"]) == 0
    model = DistributedKSVD.load("run")
    errors = np.abs(model.inverse_transform(model.transform("shards")) - np.concatenate(SITES))
    assert np.median(errors[np.isnan(np.concatenate(GAPPY))]) < 0.01


def test_spectra_are_unmixed_from_nodes_that_see_different_materials():
    random = np.random.default_rng(0)
    spectra = unit(1 + 0.8 * np.sin(np.outer([1, 2, 3], np.linspace(0, 4, 40))))
    parts = [random.dirichlet(0.15 + 0.5 * (np.arange(3) == node % 3), 500) @ spectra for node in range(6)]
    atoms = DistributedKSVD(3, coder="lasso", positive=True).fit(parts).components_
    assert np.arccos((spectra @ atoms.T).max(axis=1)).max() < 0.03
