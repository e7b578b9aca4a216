"""Python raises a warning for each finding that the command prints."""

import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import ddl_mpi
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.runs.verdict import describe_run
from tests.learning.helpers import mixtures, unit

RNG = np.random.default_rng(0)
ATOMS = unit(RNG.standard_normal((16, 12)))
SHARDS = [mixtures(ATOMS, 2, 400, RNG) for _ in range(4)]
NOISE = list(RNG.standard_normal((4, 400, 12)))


def fit_and_record_warnings(shards, **parameters):
    with warnings.catch_warnings(record=True, action="always") as recorded:
        model = ddl_mpi.DistributedKSVD(16, 2, **parameters).fit(shards)
    return model, recorded


def test_valid_fit_raises_no_warning():
    assert fit_and_record_warnings(SHARDS)[1] == []


@pytest.mark.parametrize(
    ("shards", "parameters", "category", "text"),
    [
        (NOISE, {}, UserWarning, "GAINED NOTHING"),
        ([*SHARDS, NOISE[0]], {}, UserWarning, "POOR FIT at node 4"),
        ([rows[:14] for rows in SHARDS], {"max_iter": 5}, UserWarning, "were withheld"),
        (SHARDS, {"settings": {"faults.leave": [2]}}, UserWarning, "Away at the end: node 2"),
        (SHARDS, {"method": "local", "max_iter": 3}, ConvergenceWarning, "NO CONSENSUS"),
        (SHARDS, {"settings": {"budget.bytes": 1e4}}, ConvergenceWarning, "The budget ended"),
    ],
)
def test_fit_warns_with_line_of_describe_run(shards, parameters, category, text):
    model, recorded = fit_and_record_warnings(shards, **parameters)
    (warning,) = (warning for warning in recorded if text in str(warning.message))
    assert (warning.category, warning.filename) == (category, __file__)
    assert str(warning.message) in describe_run(model.summary_)


def test_fit_warns_at_iteration_limit(monkeypatch):
    monkeypatch.setattr(BlockLearner, "max_iterations", 12)
    assert any(
        warning.category is ConvergenceWarning and "NOT SETTLED" in str(warning.message)
        for warning in fit_and_record_warnings(SHARDS)[1]
    )


def test_inpaint_warns_without_consensus():
    images = list(RNG.random((2, 32, 32)))
    with pytest.warns(ConvergenceWarning, match="NO CONSENSUS"):
        ddl_mpi.inpaint(images[0], np.eye(32), images, method="local", patch=4, atoms=16, iterations=2)
