import numpy as np
import pandas as pd
import pytest
from scipy import stats

from ddl_mpi.runs.learning import learn
from ddl_mpi.studies.plan import Setting
from ddl_mpi.studies.store import Outcome
from ddl_mpi.studies.tables import Cell, Study, estimate
from ddl_mpi.studies.verdict import describe_study

SWEEP = """
[study]
seeds = 3
[sweep]
method.name = ["block-admm", "diffusion", "local"]
[case."=1+1"]
network.topology = "random"
faults.leave = 1
faults.leave_at = 2
"""


@pytest.fixture(scope="module")
def study(finished):
    study = Study.load(finished(SWEEP))
    study.write_tables()
    return study


def cell_of(outcomes):
    return Cell(Setting("id", {}, {}), dict(enumerate(outcomes)))


def test_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=(7, 5))
    values[2, 1] = np.nan
    wanted = stats.ttest_1samp(values, 0, nan_policy="omit").confidence_interval()
    assert np.allclose(estimate(values)[-2:], wanted)
    assert np.isnan(estimate(np.ones(1))[-3:]).all()


@pytest.mark.parametrize("agreed", [0, 3, 10])
def test_the_share_with_consensus_has_wilsons_interval(agreed):
    cell = cell_of(Outcome({"converged": trial < agreed}) for trial in range(10))
    wanted = stats.binomtest(agreed, 10).proportion_ci(method="wilson")
    assert np.allclose(cell.measure("converged")[-2:], wanted)


def test_a_short_trial_keeps_its_last_value_in_the_mean_curve():
    cell = cell_of(Outcome({}, {"error": np.array(errors, float)}) for errors in ([4, 2], [8, 6, 4]))
    assert cell.curve("error").mean.tolist() == [6, 4, 3]


def test_the_summary_holds_the_means_of_the_trials(study):
    trials, summary = (pd.read_csv(study.folder.path / name) for name in ("trials.csv", "summary.csv"))
    wanted = trials.groupby("method.name", sort=False)["error"].agg(["count", "mean", "std"])
    assert np.allclose(summary.query("measure == 'error'")[["n", "mean", "sd"]], wanted)
    assert set(trials["case"]) == set(summary["case"]) == {"'=1+1"}


def test_a_trial_is_the_run_of_its_config(study):
    trial = study.plan.trials()[4]
    assert np.array_equal(study.folder.arrays(trial)[0], learn(trial.config()).model)


def test_methods_meet_the_same_data_graph_and_faults(study):
    def met(trial):
        details = study.folder.arrays(trial)[2]
        away = study.folder.outcome(trial).summary["absent_nodes"]
        return details["true_atoms"].tobytes(), details["node_positions"].tobytes(), away

    first, second, _, next_seed, *_ = map(met, study.plan.trials())
    assert first == second and first[2]
    assert first[0] != next_seed[0] and first[1] != next_seed[1]


def test_the_verdict_counts_only_trials_that_try_for_consensus(study):
    assert describe_study(study)[0] == "Consensus in all 6 decentralised trials."


def test_the_verdict_owns_up_to_failed_consensus_and_damaged_files(finished):
    folder = finished("[study]\nseeds = 2\n[sweep]\nfaults.partition = [0, 2]\n[faults]\npartition_at = 1")
    (folder.path / "trials" / f"{folder.plan().trials()[0].name}.h5").write_bytes(b"cut")
    headline, progress, failure, *_ = describe_study(Study.load(folder))
    assert headline == "NO CONSENSUS in 2 of 3 decentralised trials."
    assert "3 finished, 1 failed" in progress and "to run it again" in failure
