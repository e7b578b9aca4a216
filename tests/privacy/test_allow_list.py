"""The statistics and error messages that a node may report."""

import re

import numpy as np
import pytest

from ddl_mpi.allow_list import redact_error, redact_message
from ddl_mpi.config.parsing import parse_config
from ddl_mpi.errors import InputError
from ddl_mpi.methods.block_tree import BlockTree
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.verdict import describe_run
from ddl_mpi.sparse.omp import omp
from ddl_mpi.training.checkpoints import Checkpoints
from tests.learning.helpers import mixtures, run, unit

KEYS = "model.atoms=16 model.sparsity=2 method.name=block-tree iterations=5"
ATOMS = unit(np.random.default_rng(0).standard_normal((16, 12)))
SHARDS = [mixtures(ATOMS, 2, 150, np.random.default_rng(node)) for node in range(3)]
RECORD = np.random.default_rng(9).standard_normal((1, 12))


@pytest.mark.parametrize(
    "message",
    [
        "node 12's array holds NaN at row 1,024, column 3 (from 0)",
        "shard /data/2024/site-3.h5 has 20 features; the limit is 16,384",
        "7.csv, row 5, column 'level 2': the value is missing",
        "X must have one sample per row, but its shape is (50, 3, 2)",
        "site-1.png is 4 x 4 pixels, of the type float32, and not UTF-8",
    ],
)
def test_redact_message_keeps_positions_counts_and_paths(message):
    assert redact_message(message) == message


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (
            "Expected 2D array, got 1D array instead:\narray=[7.5 1.5]",
            "Expected 2D array, got 1D array instead:",
        ),
        (
            "a.csv, row 3, column 2: 'Ann' is not a number",
            "a.csv, row 3, column 2: <withheld> is not a number",
        ),
        ("""node 1's cell "O'Hara" or b'x' is bad""", "node 1's cell <withheld> or <withheld> is bad"),
        ("the text 'never closed 5", "the text <withheld>"),
        ("values up to 1.5e+20, or -3", "values up to <withheld>, or <withheld>"),
        ("got [Ann 4] here", "got <withheld>"),
        ("on 2024-01-31 at 12:30", "on <withheld> at <withheld>"),
    ],
)
def test_redact_message_withholds_values(message, expected):
    assert redact_message(message) == expected


def test_redact_message_leaves_no_digit_of_formatted_number():
    rng = np.random.default_rng(0)
    formats = (
        "{}",
        "{:g}",
        "{:.3e}",
        "{:,.2f}",
        "{:+.0f}",
        "{!r}",
        "x={}",
        "({})",
        "{0},{0}",
        "{0}+{0}j",
        "{}.",
    )
    for number in rng.standard_normal(50) * 10.0 ** rng.integers(-12, 12, 50):
        for text in (pattern.format(number) for pattern in formats):
            assert not re.search(r"\d", redact_message(f"got {text} instead").replace("float64", "")), text


def test_redact_error_keeps_message_of_sample_free_module():
    with pytest.raises(InputError) as raised:
        parse_config({"model.atom": 5})
    assert "'model.atom'" in str(raised.value)
    assert str(redact_error(raised.value, 0)) == str(raised.value)


def test_redact_error_redacts_unknown_module():
    with pytest.raises(InputError) as raised:
        raise InputError("the value 7.5 is wrong")
    redacted = redact_error(raised.value, 3)
    assert (type(redacted), str(redacted)) == (
        InputError,
        "the value <withheld> is wrong (the values stay on rank 3)",
    )


@pytest.mark.parametrize("small_shard", [RECORD, RECORD.repeat(50, axis=0), SHARDS[0][:5]])
def test_node_with_few_distinct_samples_reports_no_statistic(small_shard):
    results = [run(KEYS, [gain * small_shard, *SHARDS]) for gain in (1, 7)]
    for key in ("node_energy", "node_error", "node_explained"):
        assert results[0].summary["diagnosis"][key][0] is None
    assert results[0].summary["diagnosis"] == results[1].summary["diagnosis"]
    assert results[0].summary["error"] == results[1].summary["error"] > 0
    np.testing.assert_array_equal(results[0].history["error"], results[1].history["error"])


def test_error_is_not_dominated_by_one_sample():
    shards = [np.vstack([1e6 * RECORD, SHARDS[0]]), *SHARDS[1:]]
    result = run(KEYS, shards)
    assert max(result.summary["error"], *result.history["error"]) < np.std(SHARDS)


def test_error_counts_zero_samples():
    shards = [np.vstack([rows, np.zeros((450, 12))]) for rows in SHARDS]
    result, samples = run(KEYS, shards), np.vstack(shards)
    residuals = samples - omp(samples, result.model, 2).reconstruct(result.model)
    assert result.summary["error"] == pytest.approx(np.sqrt(np.mean(residuals**2)), rel=0.05)


def test_describe_run_reports_withheld_error():
    summary = run(f"{KEYS} privacy.secure_sums=true", np.split(np.vstack(SHARDS), 150)).summary
    assert summary["diagnosis"]["gained"] is None
    assert "withheld, since every node has too few samples" in " ".join(describe_run(summary))


def test_checkpoint_omits_checksum_of_small_shard(tmp_path, monkeypatch):
    identities, initialize = [], Checkpoints.__init__

    def record_identity(self, directory, identity, *args):
        identities.append(identity)
        initialize(self, directory, identity, *args)

    monkeypatch.setattr(Checkpoints, "__init__", record_identity)
    run(KEYS, [RECORD, *SHARDS], folder=RunFolder(tmp_path))
    assert [key for key, value in identities[0].items() if "samples with checksum" in str(value)] == [
        f"the data of node {node}" for node in (1, 2, 3)
    ]


def test_history_omits_unlisted_counter(monkeypatch):
    step = BlockTree.step

    def step_and_report_value(self, iteration):
        step(self, iteration)
        self.note("first_value", 0, SHARDS[0][0, 0], 1)

    monkeypatch.setattr(BlockTree, "step", step_and_report_value)
    history = run(KEYS, SHARDS).history
    assert "shared" in history and "first_value" not in history
