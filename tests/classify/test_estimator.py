import h5py
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from ddl_mpi import InputError, LocalityADLClassifier

FORMS = pytest.mark.parametrize("form", ["banks", "paper"])


@FORMS
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks(form):
    check_estimator(LocalityADLClassifier(form=form))


def test_the_threshold_does_what_a_linear_classifier_cannot(digits):
    linear = RidgeClassifier().fit(*digits[:2]).score(*digits[2:])
    assert LocalityADLClassifier().fit(*digits[:2]).score(*digits[2:]) > max(0.975, linear + 0.03)


@FORMS
def test_scores_are_linear_in_sparse_codes_of_unit_atoms(digits, form):
    model = LocalityADLClassifier(form=form).fit(*digits[:2])
    codes = model.transform(digits[2])
    np.testing.assert_allclose(
        codes @ model.coef_.T + model.intercept_, model.decision_function(digits[2]), atol=1e-4
    )
    np.testing.assert_allclose(np.linalg.norm(model.components_, axis=1), 1, atol=1e-4)
    assert np.mean(codes == 0) > 0.25
    assert model.score(*digits[2:]) > 0.9


@FORMS
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_units_do_not_matter(digits, form, scale):
    plain = LocalityADLClassifier(form=form).fit(*digits[:2]).predict(digits[2])
    scaled = LocalityADLClassifier(form=form).fit(digits[0] * scale, digits[1]).predict(digits[2] * scale)
    assert np.mean(plain == scaled) > 0.995


@FORMS
def test_a_lone_sample_a_zero_sample_and_too_many_neighbours(digits, form):
    samples = np.vstack([digits[0], np.zeros(64), np.resize([16, 0, 0], 64)])
    labels = np.append(digits[1], [0, 10])
    model = LocalityADLClassifier(form=form, n_neighbors=200).fit(samples, labels)
    assert np.isfinite(model.decision_function(samples)).all()
    assert model.predict(samples[-1:]) == [10]
    assert model.score(*digits[2:]) > 0.88


@FORMS
@pytest.mark.parametrize("seed", range(12))
def test_degenerate_data_give_finite_scores(form, seed):
    random = np.random.default_rng(seed)
    count, width, rank = random.integers(2, 30), random.integers(1, 90), seed % 4
    samples = random.normal(size=(count, rank)) @ random.normal(size=(rank, width)) + seed % 3
    model = LocalityADLClassifier(40, form=form).fit(samples, np.arange(count) % 3)
    assert np.isfinite(model.decision_function(random.normal(size=(5, width)))).all()


def test_in_a_pipeline_and_a_search_with_text_labels(digits):
    pipeline = make_pipeline(StandardScaler(), LocalityADLClassifier())
    search = GridSearchCV(pipeline, {"localityadlclassifier__n_components": np.array([4, 300])}, cv=2)
    search.fit(digits[0], np.array(list("abcdefghij"))[digits[1]])
    assert search.best_params_ == {"localityadlclassifier__n_components": 300}


def test_bad_input():
    samples, labels = np.eye(4), [0, 1, 0, 1]
    for model, given, message in [
        (LocalityADLClassifier(), (samples, [1] * 4), "only one class"),
        (LocalityADLClassifier(), (samples * np.nan, labels), "NaN"),
        (LocalityADLClassifier(), (np.ma.masked_equal(samples, 1), labels), "missing"),
        (LocalityADLClassifier(), (samples, np.ma.masked_equal(labels, 1)), "masked"),
        (LocalityADLClassifier(), (samples, labels[1:]), "inconsistent numbers"),
        (LocalityADLClassifier(alpha=-1), (samples, labels), "alpha"),
        (LocalityADLClassifier(form="papr"), (samples, labels), "did you mean 'paper'"),
        (LocalityADLClassifier(4, form="paper", n_nonzero_coefs=5), (samples, labels), "only 4 atoms"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(*given)


@FORMS
def test_saving_and_loading(digits, tmp_path, form):
    frame, path = pd.DataFrame(digits[0]).add_prefix("p"), tmp_path / "model.h5"
    model = LocalityADLClassifier(form=form).fit(frame, np.where(digits[1] % 2, "ímpar", "par"))
    model.save(path)
    loaded = LocalityADLClassifier.load(path)
    assert np.array_equal(loaded.decision_function(frame), model.decision_function(frame))
    assert np.array_equal(loaded.predict(frame), model.predict(frame))
    with pytest.raises(InputError, match="exists"):
        model.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(InputError, match="upgrade"):
        LocalityADLClassifier.load(path)
