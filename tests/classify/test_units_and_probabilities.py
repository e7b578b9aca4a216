import csv

import h5py
import numpy as np
import pytest
from sklearn.datasets import load_wine, make_classification
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

from ddl_mpi import InputError, LocalityADLClassifier
from tests.classify.test_across_nodes import fit

WINE = load_wine(return_X_y=True)


def test_unlike_units_cost_nothing_and_are_stored(tmp_path):
    samples, labels = WINE
    assert cross_val_score(LocalityADLClassifier(), samples, labels).mean() > 0.96
    other = (samples + 7) * np.geomspace(1e6, 1e-6, 13)
    one, two = (LocalityADLClassifier(100).fit(rows[::2], labels[::2]) for rows in (samples, other))
    two.save(tmp_path / "model.h5")
    found = LocalityADLClassifier.load(tmp_path / "model.h5").predict_proba(other)
    np.testing.assert_allclose(found, one.predict_proba(samples), atol=0.01)


@pytest.mark.parametrize("change", [lambda rows: rows, lambda rows: 16 - rows, lambda rows: 15 * rows + 1])
def test_pictures_are_not_standardised(digits, change):
    assert LocalityADLClassifier(20).fit(change(digits[0]), digits[1]).model_.scaling is None


@pytest.mark.parametrize(
    "keys", [{}, {"privacy.secure_sums": True}, {"faults.bits": 8, "faults.link_loss": 0.2}]
)
def test_nodes_find_the_networks_units_though_each_has_one_class(keys):
    samples, labels = WINE[0] * np.geomspace(1e-9, 1e9, 13), WINE[1]
    model, result = fit((samples, labels), 2 * labels + np.arange(178) % 2, keys)
    assert result.summary["converged"] and np.mean(model.predict(samples) == labels) > 0.97
    np.testing.assert_allclose(model.scaling.gains * samples.std(axis=0), 1, atol=0.25)


def both_fits(samples, labels, class_weight=None):
    keys = {"method.class_weight": class_weight} if class_weight else {}
    alone = LocalityADLClassifier(200, class_weight=class_weight).fit(samples, labels).model_
    return alone, fit((samples, labels), np.arange(len(labels)) % 3, keys)[0]


@pytest.mark.parametrize("separation", [0.7, 2.5])
def test_confidence_matches_accuracy(separation):
    data = make_classification(5000, 30, n_informative=6, n_classes=3, class_sep=separation, random_state=0)
    train, test, labels, truth = train_test_split(*data, train_size=2000, random_state=0)
    for model in both_fits(train, labels):
        chances = model.probabilities(model.scores(test))
        assert chances.max(axis=1).mean() == pytest.approx(np.mean(chances.argmax(axis=1) == truth), abs=0.06)


def test_balanced_weights_find_a_small_minority():
    data = make_classification(6000, 20, n_informative=6, weights=[0.97], flip_y=0, random_state=0)
    train, test, labels, truth = train_test_split(*data, train_size=2000, random_state=0)
    peer = balanced_accuracy_score(truth, SVC(class_weight="balanced").fit(train, labels).predict(test))
    for plain, weighted in zip(both_fits(train, labels), both_fits(train, labels, "balanced"), strict=True):
        before, after = (balanced_accuracy_score(truth, model.predict(test)) for model in (plain, weighted))
        assert after > max(before + 0.03, peer - 0.02)


def test_a_weight_for_no_class_is_refused():
    with pytest.raises(InputError, match="'9', which is not a class"):
        LocalityADLClassifier(class_weight={9: 2}).fit(*WINE)


def test_a_model_of_version_1_predicts_but_has_no_probabilities(digits, tmp_path):
    model = LocalityADLClassifier(40).fit(*digits[:2])
    model.save(path := tmp_path / "model.h5")
    with h5py.File(path, "r+") as file:
        del file.attrs["sharpness"]
        file.attrs["format_version"] = 1
    old = LocalityADLClassifier.load(path)
    assert np.array_equal(old.decision_function(digits[2]), model.decision_function(digits[2]))
    with pytest.raises(InputError, match="fit it again"):
        old.predict_proba(digits[2])


def test_the_command_writes_probabilities(command, tmp_path):
    np.savez(tmp_path / "wine.npz", X=WINE[0], labels=WINE[1])
    command(f"classify fit {tmp_path}/wine.npz --out {tmp_path}/run --set method.class_weight.2=3")
    command(f"classify predict {tmp_path}/wine.npz --model {tmp_path}/run --scores --out {tmp_path}/out.csv")
    header, *rows = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    expected = LocalityADLClassifier(class_weight={2: 3}).fit(*WINE).predict_proba(WINE[0])
    assert header[3:] == ["p(0)", "p(1)", "p(2)"]
    np.testing.assert_allclose(np.array(rows)[:, 3:].astype(float), expected, atol=1e-3)
