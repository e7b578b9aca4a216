import json
import pickle
import sys

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.linear_model import LogisticRegression, orthogonal_mp
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from ddl_mpi.estimators.parameters import agreed_config, plain_parameters
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.dictionaries import load_dictionary

RANDOM = np.random.default_rng(0)
ATOMS = RANDOM.standard_normal((12, 8))
USED = RANDOM.integers(12, size=(900, 2))
X = np.einsum("ns,nsf->nf", RANDOM.standard_normal((900, 2)), ATOMS[USED])
SHARDS = np.split(X, [200, 500])


def learner(**params):
    return DistributedKSVD(**{"n_components": 12, "n_nonzero_coefs": 2, "max_iter": 15} | params)


@pytest.fixture(scope="module")
def fitted():
    return learner().fit(SHARDS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "params", [{}, {"n_components": 3, "n_nodes": 2, "settings": {"method.min_samples": 1}}]
)
def test_follows_the_rules_of_scikit_learn(params):
    results = check_estimator(DistributedKSVD(max_iter=2, **params))
    assert sum(result["status"] == "passed" for result in results) > 40


def test_finds_the_atoms_that_made_the_data():
    # With as few features as `X`, rounding decides whether an atom or two are missed.
    random = np.random.default_rng(0)
    atoms = random.standard_normal((24, 20))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    rows = np.einsum(
        "ns,nsf->nf", random.standard_normal((3000, 2)), atoms[random.integers(24, size=(3000, 2))]
    )
    model = DistributedKSVD(24, 2).fit(np.split(rows, 3))
    assert (np.abs(atoms @ model.components_.T).max(axis=1) > 0.99).sum() >= 22
    assert model.converged_
    assert len(model.history_["error"]) == model.n_iter_


def test_one_array_gives_the_bits_of_shard_run_and_encode(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    (tmp_path / "c.toml").write_text("iterations = 15\n[model]\natoms = 12\nsparsity = 2\n")
    assert main(["shard", "x.npy", "--nodes", "3", "--out", "shards"]) == 0
    assert main(["run", "c.toml", "--out", "run"]) == 0
    assert main(["encode", "x.npy", "--dictionary", "run", "--out", "codes.npy"]) == 0
    atoms = load_dictionary(tmp_path / "run")[0]
    model = learner(n_nodes=3).fit(X)
    assert np.array_equal(model.components_, atoms)
    assert np.array_equal(model.transform(X), np.load("codes.npy"))
    for given in ("shards", sorted(tmp_path.glob("shards/*.h5"))):
        assert np.array_equal(learner().fit(given).components_, atoms)
    assert np.array_equal(clone(DistributedKSVD.load("run")).fit("shards").components_, atoms)


def test_shards_may_be_lists_tables_or_files(fitted, tmp_path):
    np.save(tmp_path / "last.npy", SHARDS[2])
    mixed = [SHARDS[0].tolist(), pd.DataFrame(SHARDS[1]), tmp_path / "last.npy"]
    assert np.array_equal(learner().fit(mixed).components_, fitted.components_)
    assert np.array_equal(learner().fit_transform(mixed), fitted.transform(X))
    assert learner().fit([[], *SHARDS]).summary_["nodes"] == 4


def test_codes_and_score_match_scikit_learn(fitted):
    codes = orthogonal_mp(fitted.components_.T, X.T, n_nonzero_coefs=2).T
    restored = codes @ fitted.components_
    assert np.allclose(fitted.transform(X), codes)
    assert np.allclose(fitted.inverse_transform(codes), restored)
    assert fitted.score(X) == pytest.approx(1 - np.sum((X - restored) ** 2) / np.sum(X**2))
    sparse = pickle.loads(pickle.dumps(fitted)).set_params(sparse_output=True).transform(X)
    assert issparse(sparse)
    assert np.allclose(fitted.inverse_transform(sparse), restored)


def test_is_tuned_inside_a_pipeline():
    labels = X @ ATOMS[0] > 0
    pipeline = make_pipeline(learner(n_nodes=2), LogisticRegression())
    grid = {"distributedksvd__n_nonzero_coefs": np.array([1, 4])}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(X, labels)
    assert search.best_params_ == {"distributedksvd__n_nonzero_coefs": 4}
    assert search.best_score_ > 0.85


def test_a_graph_is_taken_as_its_edges(fitted):
    for ring in (nx.cycle_graph(3), np.array([[0, 1], [1, 2], [2, 0]])):
        assert np.array_equal(learner(topology=ring).fit(SHARDS).components_, fitted.components_)


def test_a_directed_graph_keeps_its_directions():
    params = learner(topology=nx.DiGraph([(1, 0), (0, 2), (2, 1)])).get_params()
    for given in (params, plain_parameters(params)):  # the second is what `save` stores
        network = agreed_config(given, World()).network
        assert network.directed and network.edges == [(1, 0), (0, 2), (2, 1)]
    assert not agreed_config(params | {"topology": nx.cycle_graph(3)}, World()).network.directed


def test_a_path_that_is_spelled_like_a_key_stays_as_it_is():
    with pytest.raises(InputError, match=r"model\.atoms\.h5 does not exist"):
        learner().fit([X, "model.atoms.h5"])


def test_masked_values_are_never_used(fitted):
    masked = np.ma.masked_greater(X, 3)
    for call in (fitted.transform, fitted.score, lambda rows: fitted.transform([X, rows])):
        with pytest.raises(ValueError, match="missing"):
            call(masked)
    assert np.array_equal(fitted.transform(np.ma.array(X, mask=False)), fitted.transform(X))


def test_saving_keeps_everything(tmp_path):
    table = pd.DataFrame(X, columns=list("abcdefgh"))
    model = learner(n_nodes=2, settings={"faults.link_loss": 0.1}).fit(table)
    model.save(tmp_path / "model.h5")
    loaded = DistributedKSVD.load(tmp_path / "model.h5")
    assert loaded.get_params() == model.get_params()
    assert np.array_equal(loaded.transform(table), model.transform(table))
    assert np.array_equal(loaded.history_["error"], model.history_["error"])
    assert np.array_equal(loaded.transform(table[list("hgfedcba")]), model.transform(table))
    with pytest.raises(InputError, match="overwrite=True"):
        model.save(tmp_path / "model.h5")


def test_resumes_from_its_run_folder(fitted, tmp_path, capsys):
    learner(max_iter=5).fit(SHARDS, out=tmp_path)
    model = learner().fit(SHARDS, out=tmp_path, resume=True)
    assert "resuming after iteration" in capsys.readouterr().err
    assert np.array_equal(model.components_, fitted.components_)


def test_a_table_in_the_run_folder_is_not_replaced(tmp_path):
    np.savetxt(tmp_path / "history.csv", X, delimiter=",")
    with pytest.raises(InputError, match=r"history\.csv"):
        learner().fit([tmp_path / "history.csv"], out=tmp_path, overwrite=True)
    assert np.array_equal(np.loadtxt(tmp_path / "history.csv", delimiter=","), X)


def test_warns_without_consensus():
    with pytest.warns(ConvergenceWarning, match="NO CONSENSUS"):
        assert not learner(method="local").fit(SHARDS).converged_


@pytest.mark.parametrize(
    ("params", "given", "message"),
    [
        ({"n_nonzero_coefs": 9}, SHARDS, "n_nonzero_coefs = 9 is above the 8 features"),
        ({"n_components": 0}, SHARDS, "n_components = 0"),
        ({"n_components": 1}, SHARDS, r"above the 1 atoms \(n_components\)"),
        ({"method": "blok"}, SHARDS, "unknown method 'blok'"),
        ({"tol": 2}, SHARDS, "tol = 2"),
        ({"random_state": -1}, SHARDS, "random_state = -1"),
        ({"topology": [(0, 1, 2)]}, SHARDS, "^topology = "),
        ({"topology": nx.cycle_graph(3), "settings": {"network.directed": True}}, SHARDS, "the graph"),
        ({}, np.ma.masked_greater(X, 3), "missing"),
        ({}, [X, list(np.ma.masked_greater(X, 3))], "(?s)node 1.*missing"),
        ({"max_iter": 1.5}, SHARDS, "max_iter = 1.5"),
        ({"topology": "rnig"}, SHARDS, "did you mean 'ring'"),
        ({"settings": {"faults.link_los": 0.1}}, SHARDS, "faults.link_loss"),
        ({"settings": {"seed": 1}}, SHARDS, "a parameter"),
        ({"n_nodes": 2}, SHARDS, "3 shards"),
        ({"n_nodes": 0}, X, "n_nodes"),
        ({}, [X, X[:, 1:]], "node 1.* 7 features"),
        ({}, [X, X * np.nan], "node 1.*NaN"),
        ({}, [X, "absent.h5"], "absent.h5 does not exist"),
    ],
)
def test_bad_input_is_named_in_the_words_of_the_api(params, given, message):
    model = learner(**params)
    with pytest.raises(InputError, match=message):
        model.fit(given)
    with pytest.raises(NotFittedError):
        model.transform(X)


def test_importing_the_package_loads_nothing_heavy(ddl):
    code = "import ddl_mpi, json, sys; print(json.dumps(list(sys.modules)))"
    loaded = json.loads(ddl.command(sys.executable, "-c", code).stdout)
    assert not {"mpi4py", "numba", "numpy", "sklearn"} & set(loaded)
