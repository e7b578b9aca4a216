"""Repeated records count once, and patterns and continua keep their samples."""

import numpy as np
import pytest
import skimage.data
from numpy.lib.stride_tricks import sliding_window_view

from ddl_mpi.privacy.guard import different_samples
from ddl_mpi.readers.patches import extract_patches
from tests.learning.helpers import DECENTRALISED, mixtures, run, unit


def draw_sparse_rows(rng, count, sparsity=3):
    return mixtures(unit(np.random.default_rng(99).normal(size=(24, 20))), sparsity, count, rng)


def repeat_with_jitter(rng, records, count, jitter):
    rows = np.repeat(np.atleast_2d(records), count, axis=0)
    return rows * (1 + jitter * rng.normal(size=rows.shape))


@pytest.mark.parametrize("count", [3, 6, 50, 5000])
@pytest.mark.parametrize("jitter", [1e-6, 1e-3, 0.05])
@pytest.mark.parametrize("sparsity", [1, 3])
def test_repeated_record_counts_once(count, jitter, sparsity):
    rng = np.random.default_rng(count)
    copies = repeat_with_jitter(rng, rng.normal(size=20), count, jitter) * rng.choice([-1, 1], (count, 1))
    kept = different_samples(np.vstack([draw_sparse_rows(rng, 600, sparsity), copies]), 3, sparsity > 1)
    assert kept[600:].sum() == 1
    assert kept[:600].mean() > 0.9


@pytest.mark.parametrize("count", [3, 50, 1000])
def test_copies_are_compared_on_common_features(count):
    rng = np.random.default_rng(count)
    rows = np.vstack([draw_sparse_rows(rng, 500), repeat_with_jitter(rng, rng.normal(size=20), count, 0.01)])
    kept = different_samples(np.where(rng.random(rows.shape) < 0.25, np.nan, rows), 3)
    assert kept[500:].sum() == 1
    assert kept[:500].mean() > 0.95


@pytest.mark.parametrize(("record_count", "count"), [(1, 2000), (3, 40), (20, 6), (20, 400)])
def test_shard_of_only_copies_keeps_first_of_each_record(record_count, count):
    rng = np.random.default_rng(0)
    rows = repeat_with_jitter(rng, rng.normal(size=(record_count, 30)), count, 0.02)
    assert np.flatnonzero(different_samples(rows, 3)).tolist() == list(range(0, len(rows), count))


@pytest.mark.parametrize("count", [6, 3000])
def test_repeated_record_on_offset_counts_once(count):
    rng = np.random.default_rng(0)
    rows = np.vstack([draw_sparse_rows(rng, 500), rng.normal(rng.normal(size=20), 0.02, (count, 20))])
    kept = different_samples(1000 * rng.random(20) + rows, 3)
    assert kept[500:].sum() == 1
    assert kept[:500].mean() > 0.9


CONTINUA = {
    "offset": lambda rng: 1000 * rng.random(20) + draw_sparse_rows(rng, 1000),
    "three offsets": lambda rng: 100 * rng.random((3, 20)).repeat(300, axis=0) + draw_sparse_rows(rng, 900),
    "independent columns": lambda rng: rng.normal([20, 1013, 50], [2, 5, 10], (500, 3)),
    "two dimensions": lambda rng: rng.normal(size=(1000, 2)),
    "smooth series": lambda rng: sliding_window_view(290 + 0.1 * rng.normal(size=2000).cumsum(), 32),
    "spectra": lambda rng: rng.dirichlet([0.3] * 4, 1000) @ rng.random((4, 50)),
    "patches": lambda rng: extract_patches(skimage.data.camera()[..., None], 8, 8),
    "pattern": lambda rng: rng.normal(rng.uniform(0.5, 1.5, (4000, 1)) * rng.normal(size=20), 0.02),
}


@pytest.mark.parametrize("kind", CONTINUA)
def test_continuum_keeps_its_samples(kind):
    assert different_samples(CONTINUA[kind](np.random.default_rng(0)), 3).mean() > 0.85


@pytest.mark.parametrize(
    ("method", "sparsity", "count"),
    [*((method, 2, 50) for method in DECENTRALISED), ("block-admm", 1, 50), ("block-tree", 2, 9000)],
)
def test_repeated_record_does_not_become_atom(method, sparsity, count):
    rng = np.random.default_rng(0)
    record, shards = unit(rng.normal(size=20)), [draw_sparse_rows(rng, 300, sparsity) for _ in range(3)]
    shards[0] = np.vstack([shards[0], repeat_with_jitter(rng, record, count, 0.03)])
    keys = f"model.atoms=30 model.sparsity={sparsity} method.name={method} iterations=25 observe=false"
    keys += " method.rounds=10 tolerance=1" * (method == "atom-admm")
    guarded, unguarded = (run(f"{keys} method.min_samples={size}", shards).model for size in (3, 1))
    assert np.abs(guarded @ record).max() < 0.85
    assert np.abs(unguarded @ record).max() > 0.9


@pytest.mark.parametrize(("count", "n_features"), [(33, 30), (70, 64)])
def test_spare_atom_does_not_memorize_sample(count, n_features):
    records = np.random.default_rng(1).normal(size=(3 * count, n_features))
    result = run("observe=false", np.split(records, 3))
    assert result.summary["withheld"] < 0.8
    assert np.abs(result.model @ unit(records).T).max() < 0.92


def test_noisy_patterns_with_thousands_of_samples_are_recovered():
    rng = np.random.default_rng(0)
    truth = unit(rng.normal(size=(6, 20)))
    samples = mixtures(truth, 1, 30_000, rng) + 0.01 * rng.normal(size=(30_000, 20))
    atoms = run("model.atoms=6 model.sparsity=1 observe=false", np.split(samples, 3)).model
    assert np.abs(truth @ atoms.T).max(axis=1).min() > 0.999


@pytest.mark.parametrize("kind", ["drift", "gain", "rounding"])
def test_stuck_sensor_counts_once_with_any_small_jitter(kind):
    rng = np.random.default_rng(0)
    record, noise = rng.standard_normal(20), rng.standard_normal((600, 20))
    copies = {
        "drift": record + 1e-3 * noise.cumsum(axis=0),
        "gain": record * (1 + 0.01 * noise[:, :1]) + 1e-3 * noise,
        "rounding": np.round(record + 0.003 * noise, 2),
    }[kind]
    is_kept = different_samples(np.vstack([rng.standard_normal((500, 20)), copies]), 3)
    assert is_kept[:500].all() and is_kept[500:].sum() == 1
