"""What a fitted estimator does with samples: codes, scores and packed bytes."""

import copy
import pickle

import h5py
import numpy as np
import pytest

from ddl_mpi import DistributedKSVD, InputError, sparse_encode

RNG = np.random.default_rng(0)
ATOMS = np.linalg.qr(RNG.normal(size=(24, 24)))[0][:10]
X = RNG.permuted(np.hstack([RNG.uniform(1, 2, (200, 2)), np.zeros((200, 8))]), axis=1) @ ATOMS
GAPPY = np.where(RNG.random(X.shape) < 0.1, np.nan, X)


@pytest.fixture(scope="module")
def fitted():
    model = DistributedKSVD(10, 2, n_nodes=1, max_iter=2).fit(X)
    model.components_ = ATOMS.copy()
    return model


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_the_score_is_minus_the_rms_error(model, scale):
    noise = RNG.normal(size=X.shape) * np.linspace(0, 0.01, len(X))[:, None]
    noise -= noise @ ATOMS.T @ ATOMS
    expected = -np.sqrt(np.mean(noise**2, axis=1))
    np.testing.assert_allclose(model.score_samples((X + noise) * scale) / scale, expected, atol=1e-12)


def test_gaps_need_the_setting_and_are_then_filled(model):
    for samples in (GAPPY, [GAPPY[:50], GAPPY[50:]]):
        with pytest.raises(InputError, match="allow_missing=True"):
            model.transform(samples)
    model.set_params(allow_missing=True)
    for samples in (GAPPY, [GAPPY[:50], np.ma.masked_array(X + 9 * np.isnan(GAPPY), np.isnan(GAPPY))[50:]]):
        np.testing.assert_allclose(model.inverse_transform(model.transform(samples)), X, atol=1e-9)
    assert model.score(GAPPY) == pytest.approx(1)
    assert np.isnan(model.score_samples(np.vstack([GAPPY[0], X[0] * np.nan]))).tolist() == [False, True]


def test_the_kept_dictionary_follows_changes_and_copies(model):
    expected = sparse_encode(X, ATOMS, 2).toarray()
    assert np.array_equal(np.vstack([model.transform(row[None]) for row in X]), expected)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).transform(X), expected)
    model.components_ *= -1
    assert np.array_equal(model.transform(X), -expected)
    model.components_ = ATOMS[::-1].copy()
    assert all(np.array_equal(model.transform(X), expected[:, ::-1]) for _ in range(3))
    assert model.transform(np.float32(X)).dtype == np.float32


def test_the_kept_dictionary_follows_changes_through_a_view_that_outlives_its_array(model):
    expected, view = model.transform(X), model.components_.T[:, :3][:, 0]
    for _ in range(3):
        assert np.array_equal(model.transform(X), expected)
        view *= -1
        expected[:, 0] *= -1
    del view
    assert all(np.array_equal(model.transform(X), expected) for _ in range(3))
    model.components_[1] *= -1
    assert np.array_equal(model.transform(X)[:, 1], -expected[:, 1])


def test_a_file_says_how_to_code(model, tmp_path):
    model.save(tmp_path / "a.h5")
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file.attrs.update(coder="lasso", alpha=0.25, positive=True)
    DistributedKSVD.load(tmp_path / "a.h5").save(tmp_path / "b.h5")
    samples = RNG.normal(size=X.shape)
    codes = DistributedKSVD.load(tmp_path / "b.h5").transform(samples)
    np.testing.assert_allclose(codes, np.maximum(samples @ ATOMS.T - 0.25, 0), atol=1e-9)


def test_compression_reports_what_its_bytes_give(model):
    result = model.compress(X, step=0.1, raw_bits=11)
    error = np.linalg.norm(model.decompress(result.packed) - X) / np.linalg.norm(X)
    assert result.relative_error == pytest.approx(error) and 0.01 < error < 0.03
    assert result.bits * len(X) == 8 * len(result.packed) and result.raw_bits == 11 * 24
    assert model.compress(np.int16(100 * X)).raw_bits == 16 * 24
