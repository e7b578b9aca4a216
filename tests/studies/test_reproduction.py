import numpy as np
import pytest

from ddl_mpi.studies.plan import Setting
from ddl_mpi.studies.store import Outcome
from ddl_mpi.studies.tables import Cell
from examples import sensor_network
from reproduce.claims import FAILS, HOLDS, OPEN, paired_gap, within
from reproduce.experiments import plans
from reproduce.pictures import gather_pictures


def test_the_full_form_has_the_papers_sizes(tmp_path):
    plan = plans(gather_pictures(None, False).save_sites(tmp_path), None, False)["recovery"]
    configs = [trial.config() for trial in plan.trials() if trial.seed == 49]
    papers = [config for config in configs if config.method["name"] == "atom-admm"]
    assert [(c.network.nodes, c.data.samples, c.data.groups) for c in papers] == [
        (30, 1000, 1),
        (40, 750, 1),
        (30, 1000, 3),
    ]
    assert {(c.iterations, c.model.atoms, c.model.sparsity, c.data.features) for c in configs} == {
        (100, 50, 3, 20)
    }


@pytest.mark.parametrize(
    ("gaps", "verdict"), [([1, 1.1, 0.9], HOLDS), ([-1, -1.1, -0.9], FAILS), ([-1, 1, 3], OPEN)]
)
def test_a_claim_is_judged_on_paired_runs(gaps, verdict):
    base = np.array([10, 50, 90, 1000.0])
    one, other = (
        Cell(Setting("id", {}, {}), {seed: Outcome({"x": value}) for seed, value in enumerate(values)})
        for values in (base[:3] + gaps, base)
    )
    assert within(paired_gap(one, other, "x"), 0, np.inf) == verdict


def test_a_gap_in_a_wave_is_filled_without_a_look_at_it():
    series = 20 + np.sin(np.arange(480) / 3)
    known = sensor_network.hide((1, 480), 8, 0.25, np.random.default_rng(0))[0]
    phases = np.arange(sensor_network.WINDOW) / 3 + np.array([[0], [np.pi / 2]])
    atoms = np.sin(phases) / np.linalg.norm(np.sin(phases), axis=1, keepdims=True)
    filled = sensor_network.fill([atoms], 2, 0, 0, np.where(known, series, np.nan), known)
    assert np.abs(filled - series).max() < 0.02
    assert np.abs(sensor_network.interpolate(0, series, known) - series).max() > 0.5
