"""Probabilities against the true frequencies, the class prior and logistic regression."""

import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from ddl_mpi import InputError, LocalityADLClassifier
from ddl_mpi.tasks.classify.class_weights import resolve_class_weight
from ddl_mpi.tasks.classify.duplicates import group_duplicates
from ddl_mpi.tasks.classify.overlap import has_shared_records
from tests.classify.test_across_nodes import fit

ALL_FORMS = pytest.mark.parametrize("form", ["banks", "paper", "network"])


def fit_probabilities(form, samples, labels, test_samples, class_weight=None):
    if form == "network":
        keys = {"method.class_weight": class_weight} if class_weight else {}
        model = fit((samples, labels), np.arange(len(labels)) % 3, keys)[0]
    else:
        atom_count = 200 if form == "banks" else None
        model = (
            LocalityADLClassifier(atom_count, form=form, class_weight=class_weight)
            .fit(samples, labels)
            .model_
        )
    probabilities = model.probabilities(model.scores(test_samples))
    np.testing.assert_array_equal(probabilities.argmax(axis=1), model.predict(test_samples))
    return probabilities


@ALL_FORMS
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_mean_probabilities_match_weighted_frequencies(form, class_weight):
    rng, frequencies = np.random.default_rng(5), np.array([0.9, 0.09, 0.01])
    labels = rng.choice(3, 7500, p=frequencies)
    samples = rng.standard_normal((7500, 8)) + np.eye(8)[labels]
    train, test = slice(1500), slice(1500, None)
    probabilities = fit_probabilities(form, samples[train], labels[train], samples[test], class_weight)
    weights = 1 / frequencies if class_weight else np.ones(3)
    expected, sample_weights = frequencies * weights / (frequencies @ weights), weights[labels[test]]
    np.testing.assert_allclose(np.average(probabilities, axis=0, weights=sample_weights), expected, rtol=0.5)
    baseline = LogisticRegression(class_weight=class_weight).fit(samples[train], labels[train])
    loss, baseline_loss = (
        log_loss(labels[test], each, sample_weight=sample_weights)
        for each in (probabilities, baseline.predict_proba(samples[test]))
    )
    assert loss < 1.25 * baseline_loss


@ALL_FORMS
@pytest.mark.parametrize("jitter", [0, 0.2])
def test_duplicates_of_random_labels_give_low_confidence(form, jitter):
    rng = np.random.default_rng(3)
    records, labels = rng.standard_normal((90, 16)), rng.integers(3, size=90)
    rows = rng.permutation(np.arange(90).repeat(8))
    samples = records[rows] + jitter * rng.standard_normal((len(rows), 16))
    probabilities = fit_probabilities(form, samples, labels[rows], rng.standard_normal((500, 16)))
    assert probabilities.max(axis=1).mean() < 0.5


def test_repeated_categories_and_tight_modes_keep_high_confidence():
    bits = np.random.default_rng(0).integers(2, size=(500, 4))
    blobs, modes = make_blobs(500, 10, centers=6, random_state=0)
    for samples, labels in ((bits, bits[:, 0] ^ bits[:, 1]), (blobs, modes % 2)):
        probabilities = fit_probabilities("banks", samples[:300], labels[:300], samples[300:])
        assert log_loss(labels[300:], probabilities) < 0.1


@pytest.mark.parametrize(
    ("record_count", "copy_count", "jitter"), [(60, 3, 0), (60, 20, 0.01), (600, 4, 0.05)]
)
def test_duplicate_groups_are_the_records(record_count, copy_count, jitter):
    rng = np.random.default_rng(record_count)
    records = rng.permutation(np.arange(record_count).repeat(copy_count))
    rows = rng.standard_normal((record_count, 24))[records] + jitter * rng.standard_normal((len(records), 24))
    expected = np.unique(records, return_index=True)[1][records]
    assert np.mean(group_duplicates(rows, rows.astype(np.float32), records % 2) == expected) > 0.99


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("first_other_row", "expected"), [(50, True), (200, False)])
def test_shared_records_are_detected_from_class_sums(seed, first_other_row, expected):
    codes, labels = np.random.default_rng(seed).exponential(size=(500, 60)), np.arange(500) % 2
    others = slice(first_other_row, first_other_row + 300)
    other_sums = np.eye(2)[labels[others]].T @ codes[others]
    assert has_shared_records(codes[:200], labels[:200], other_sums, np.array([150, 150])) == expected


@pytest.mark.parametrize("dtype", [float, np.float32, bool, np.uint8])
@pytest.mark.parametrize("key", [1, 1.0, True, np.float32(1), np.True_])
def test_class_weight_key_selects_equal_label(dtype, key):
    samples = np.random.default_rng(0).standard_normal((40, 3))
    labels = (samples[:, 0] > 0.5).astype(int)
    expected = LocalityADLClassifier(8, class_weight={1: 5}).fit(samples, labels)
    model = LocalityADLClassifier(8, class_weight={key: 5}).fit(samples, labels.astype(dtype))
    np.testing.assert_array_equal(model.coef_, expected.coef_)


@pytest.mark.parametrize(
    ("classes", "assignment"),
    [
        ([0.0, 1.0], "class_weight.1.0=5"),
        ([False, True], "class_weight={true=5}"),
        (["False", "True"], "class_weight.1=5"),
        ([-2, -1], "class_weight.-1=5"),
        (["Other", "Rare-Case"], "class_weight.Rare-Case=5"),
    ],
)
def test_command_line_class_weight_selects_label(command, classes, assignment):
    samples = np.random.default_rng(0).standard_normal((40, 3))
    indices = (samples[:, 0] > 0.5).astype(int)
    np.savez("train.npz", X=samples, labels=np.array(classes)[indices])
    command(f"classify fit train.npz --out run --set method.n_components=8 --set method.{assignment}")
    expected = LocalityADLClassifier(8, class_weight={1: 5}).fit(samples, indices)
    np.testing.assert_array_equal(LocalityADLClassifier.load("run").coef_, expected.coef_)


def test_ambiguous_class_weight_is_rejected():
    assert resolve_class_weight({"a": 2}, np.array(["A", "a"])) == {"a": 2}
    with pytest.raises(InputError, match="matches both 'A' and 'a'"):
        resolve_class_weight({"a": 2}, np.array(["A", "a"]), are_config_keys=True)
    with pytest.raises(InputError, match="class 1 twice"):
        resolve_class_weight({"1": 2, "1.0": 3}, np.arange(2))
