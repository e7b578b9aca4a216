import numpy as np
import pytest

from ddl_mpi import InputError, LocalityADLClassifier
from ddl_mpi.errors import ReportedError
from ddl_mpi.readers.samples import Samples
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.classify import methods
from ddl_mpi.tasks.classify.across_nodes import classifier_config, fit_across_nodes

ATOMS = 200


def fit(digits, owners, keys=(), nodes=None, **options):
    def load(node):
        rows, labels = digits[0][owners == node], digits[1][owners == node]
        return Samples.of_rows(f"node {node}", rows, labels)

    config = classifier_config({"method.n_components": ATOMS} | dict(keys))
    return fit_across_nodes(config, nodes or int(owners.max()) + 1, load, World(), **options)


def accuracy(model, digits):
    return np.mean(model.predict(digits[2]) == digits[3])


def test_nodes_that_hold_whole_classes_get_the_pooled_model(digits):
    model, result = fit(digits, digits[1] % 4, {"method.min_samples": 1}, nodes=5)  # and one is empty
    pooled = LocalityADLClassifier(ATOMS).fit(*digits[:2])
    assert result.summary["converged"]
    # Only the width of the heat kernel, which is each node's own, differs.
    expected = pooled.decision_function(digits[2]) - pooled.intercept_  # which is calibrated on other folds
    np.testing.assert_allclose(model.scores(digits[2]) - model.intercepts, expected, atol=0.02)


def test_small_shards_are_blended_and_still_teach(digits):
    model, result = fit(digits, np.arange(600) % 20, {"network.topology": "grid"})
    assert result.summary["converged"] and result.summary["classifier"]["blended"] > 100
    assert accuracy(model, digits) > accuracy(LocalityADLClassifier(ATOMS).fit(*digits[:2]), digits) - 0.015


@pytest.mark.parametrize(
    "faults",
    [
        {"link_loss": 0.3},
        {"delay": 2, "sleep": 0.1},
        {"bits": 8},
        {"partition": 2, "partition_at": 0, "heal_at": 1},
    ],
)
def test_faults_do_not_change_the_model(digits, faults):
    owners, keys = np.arange(600) % 4, {"method.n_components": 60}
    sound, _ = fit(digits, owners, keys)
    model, result = fit(digits, owners, keys | {"faults": faults})
    assert result.summary["converged"]
    np.testing.assert_allclose(model.scores(digits[2]), sound.scores(digits[2]), atol=0.01)


def test_a_split_or_silent_network_is_no_consensus(digits):
    for faults in ({"partition": 1, "partition_at": 0}, {"link_loss": 1.0}):
        _, result = fit(
            digits, np.arange(600) % 3, {"method.n_components": 20, "iterations": 1, "faults": faults}
        )
        assert not result.summary["converged"]


def test_averaging_models_from_unfinished_sums_is_no_consensus(digits, monkeypatch):
    monkeypatch.setattr(methods, "SOLVED_WITHIN", 0)
    _, result = fit(digits, np.arange(600) % 3, {"iterations": 1})
    assert result.summary["disagreement"] <= 1e-5 and not result.summary["converged"]


def test_resuming_gives_the_same_bits(digits, tmp_path):
    owners, keys = np.arange(600) % 3, {"faults.link_loss": 0.2}
    whole, _ = fit(digits, owners, keys | {"iterations": 2})
    fit(digits, owners, keys | {"iterations": 1}, folder=RunFolder(tmp_path))
    resumed, _ = fit(digits, owners, keys | {"iterations": 2}, folder=RunFolder(tmp_path, resume=True))
    assert np.array_equal(resumed.weights, whole.weights)
    with pytest.raises(ReportedError, match="the data of node"):
        fit(digits, owners[::-1], keys | {"iterations": 3}, folder=RunFolder(tmp_path, resume=True))


def test_nodes_with_five_samples_say_nothing(digits):
    with pytest.raises(InputError, match="no node has 6 different samples"):
        fit(tuple(part[:20] for part in digits), np.arange(20) % 4)
