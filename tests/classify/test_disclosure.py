"""No message, total, checkpoint or model depends on a value that sets one or two samples apart."""

from pathlib import Path

import h5py
import numpy as np
import pytest

from benchmarks.attacks import RECORDING, attack_count_table, draw_count_table
from ddl_mpi import InputError, LocalityADLClassifier
from ddl_mpi.network.recording import read_messages
from ddl_mpi.privacy.blending import Blender
from ddl_mpi.privacy.rare_values import suppress_rare_values
from ddl_mpi.privacy.secure_sum import SecureSum
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.tasks.classify.contribution import Contribution, select_distinct_samples
from tests.classify.test_across_nodes import fit

SMALL = {"method.n_components": 20}
COLUMNS = ["zero", "constant", "class indicator", "of another class"]


def make_table_pair(column, row_count=240):
    """Return a table, the same with exceptions in column 0 of rows 0 and 4, and the labels."""
    samples, labels = draw_count_table(np.random.default_rng(1), row_count)
    labels[[0, 4]] = 0
    samples[:, 0] = {
        "zero": 0,
        "constant": 7,
        "class indicator": labels == 1,
        "of another class": (labels == 1) * (np.arange(row_count) % 5 < 2) * 2,
    }[column]
    changed = samples.copy()
    changed[[0, 4], 0] = 3, 9
    return samples, changed, labels


def collect_outputs(samples, labels, directory, keys):
    directory.mkdir()
    keys = SMALL | keys | {"record": str(directory)}
    model, _ = fit((samples, labels), np.arange(len(labels)) % 2, keys, folder=RunFolder(directory / "run"))
    with h5py.File(max(directory.glob("run/checkpoints/*.h5"))) as file:
        state = [
            dataset[()].tobytes() for name, dataset in file.items() if name != "run" and "losses" not in name
        ]
    # The held-out losses are sums of scalars, of samples that are suppressed without regard to their class.
    messages = [each.payload for each in read_messages(directory / RECORDING) if len(each.values) != 442]
    return messages, state, model.weights.tobytes(), model.banks[1].basis.tobytes()


@pytest.mark.parametrize(("column", "min_samples"), [*((column, 3) for column in COLUMNS), ("zero", 1)])
def test_outputs_do_not_depend_on_rare_values(column, min_samples, tmp_path):
    *tables, labels = make_table_pair(column)
    plain, changed = (
        collect_outputs(table, labels, tmp_path / str(index), {"method.min_samples": min_samples})
        for index, table in enumerate(tables)
    )
    assert [one == other for one, other in zip(plain, changed, strict=True)] == [min_samples > 1] * 4


@pytest.mark.parametrize("column", COLUMNS)
def test_secure_totals_do_not_depend_on_rare_values(column, monkeypatch):
    *tables, labels = make_table_pair(column)
    totals, floats_to_root = [], SecureSum.floats_to_root

    def record_total(self, parts):
        opened = floats_to_root(self, parts)
        totals.extend(opened.values())
        return opened

    monkeypatch.setattr(SecureSum, "floats_to_root", record_total)
    for table in tables:
        fit((table, labels), np.arange(len(labels)) % 4, SMALL | {"privacy.secure_sums": True})
    for plain, changed in zip(totals[: len(totals) // 2], totals[len(totals) // 2 :], strict=True):
        is_count_of_exceptions = np.isin(np.abs(plain - changed), [0, 1, 2]).all()
        assert is_count_of_exceptions or np.allclose(plain, changed, atol=1e-5)


@pytest.mark.parametrize("owner_count", [1, 2])
def test_rare_feature_reveals_no_other_column(owner_count):
    guarded, unguarded = (
        np.mean(
            [
                attack_count_table(SMALL | {"method.min_samples": k}, 30, owner_count, seed)["columns found"]
                for seed in range(3)
            ]
        )
        for k in (3, 1)
    )
    assert guarded < 2 < 3 < unguarded


@pytest.mark.parametrize("seed", range(8))
def test_no_sample_dominates_a_feature(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(6, 80), 30
    samples = rng.standard_cauchy(shape) * (rng.random(shape) < rng.random(30)) + rng.integers(3, size=30)
    suppressed = suppress_rare_values(samples, 3, rng.integers(3, size=shape[0]))
    squares = np.square(suppressed - np.median(suppressed, axis=0))
    assert squares.any() and (3 * squares.max(axis=0) <= squares.sum(axis=0) * (1 + 1e-9)).all()


def test_common_values_are_unchanged():
    samples = np.random.default_rng(0).standard_normal((200, 10))
    np.testing.assert_array_equal(suppress_rare_values(samples, 3, np.arange(200) % 4), samples)


def test_blends_estimate_second_moments_without_bias():
    rows, groups = np.random.default_rng(0).standard_normal((60, 4)), np.arange(60) // 20
    blends = [Blender(3, seed).blend_rows(rows, groups) for seed in range(200)]
    np.testing.assert_allclose(np.mean([each.T @ each for each in blends], axis=0), rows.T @ rows, atol=5)


@pytest.mark.parametrize("neighbour_count", [3, 20])
def test_moments_of_a_small_node_do_not_span_its_samples(neighbour_count):
    samples = np.random.default_rng(0).standard_normal((24, 80))
    sums = Contribution(samples, np.zeros(24, int), 2, 3).moments(None, neighbour_count, True)
    assert np.linalg.matrix_rank(sums.products + sums.local, rtol=1e-6) == 2 * (1 + 24 // 3)


def test_class_of_two_samples_is_not_learned():
    samples, labels = draw_count_table(np.random.default_rng(0), 120)
    labels[:2] = 3
    model, result = fit((samples, labels), np.arange(120) % 3, SMALL | {"method.class_weight": "balanced"})
    assert not model.weights[:, 3].any() and result.summary["classifier"]["withheld"] == 2
    assert np.mean(model.predict(samples) == 3) < 0.02
    with pytest.raises(InputError, match="no class has 3 different samples"):
        fit((samples, np.arange(120) // 2), np.arange(120) % 3, SMALL)


def test_checkpoint_has_no_checksum_of_a_small_node(tmp_path):
    fit(
        draw_count_table(np.random.default_rng(0), 62), np.arange(62) // 30, SMALL, folder=RunFolder(tmp_path)
    )
    content = max(Path(tmp_path).glob("checkpoints/*.h5")).read_bytes()
    assert b"the data of node 1" in content and b"the data of node 2" not in content


def test_count_table_accuracy_stays_near_pooled():
    samples, labels = draw_count_table(np.random.default_rng(2), 1900)
    model, _ = fit((samples[:900], labels[:900]), np.arange(900) % 3)
    pooled = LocalityADLClassifier(200).fit(samples[:900], labels[:900]).score(samples[900:], labels[900:])
    assert np.mean(model.predict(samples[900:]) == labels[900:]) > pooled - 0.04 > 0.6


@pytest.mark.parametrize(("spread", "expected_counts"), [(0.05, [40, 40, 40]), (1e-4, [1, 1, 1])])
def test_compact_class_counts_unless_it_is_one_record(spread, expected_counts):
    rng, labels = np.random.default_rng(0), np.arange(120) % 3
    samples = rng.standard_normal((3, 6))[labels] + spread * rng.standard_normal((120, 6))
    kept = select_distinct_samples(samples, labels, 3)
    assert np.bincount(labels[kept]) == pytest.approx(expected_counts, rel=0.1)
