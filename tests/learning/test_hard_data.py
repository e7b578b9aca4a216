"""The block learner away from the paper's generator, and what it says when it fails."""

import numpy as np
import pytest
import skimage.data

from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_admm import BlockAdmm
from ddl_mpi.methods.schedule import Plan
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.sparse.distances import recoveries
from tests.learning.helpers import BLOCK_METHODS, SMALL, mixtures, relative_error, run, unit

KINDS = {
    "non-negative": "data.positive_atoms=true data.positive_codes=true",
    "smooth with outliers": "data.spectrum_ratio=22 data.outliers=0.02",
    "units with a noise node": "data.units_ratio=30 data.noise_nodes=[3]",
    "coherent in wild units": "data.common_part=2 data.units_ratio=1000",
    "heavy tails and a loud node": "data.coefficients=cauchy data.loud_nodes=[3]",
    "unequal": "data.imbalance=0.98",
    "sparsity 6": "data.sparsity=6 model.sparsity=6",
}


def mean_recovery(keys, seeds=2):
    summaries = [run(f"network.nodes=10 observe=false seed={seed} {keys}").summary for seed in range(seeds)]
    assert all(summary["converged"] for summary in summaries)
    return np.mean([summary["recovery"] for summary in summaries])


@pytest.mark.parametrize("method", ["block-admm", "block-tree"])
@pytest.mark.parametrize("kind", KINDS)
def test_defaults_recover(kind, method):
    assert mean_recovery(f"{KINDS[kind]} method.name={method}") > 0.97


@pytest.mark.parametrize("keys", ["data.sparsity=8 model.sparsity=8", "data.groups=10 data.group_share=0.1"])
def test_dense_codes_and_atoms_of_one_node(keys):
    assert mean_recovery(keys, seeds=3) > 0.83


def test_conditioning_is_what_tells_coherent_atoms_apart():
    assert (
        mean_recovery(f"{KINDS['coherent in wild units']} method.conditioning=false iterations=40", 1) < 0.6
    )


@pytest.mark.parametrize("change", ["huge value", "singular", "wide"])
def test_awkward_samples(change):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(30, 400 if change == "wide" else 16))
    truth = unit(truth - truth.mean(axis=1, keepdims=True) * (change == "singular"))
    samples = mixtures(truth, 3, 4000, rng).astype(np.float32)
    samples[77, 3] = 1e37 if change == "huge value" else samples[77, 3]
    result = run("model.atoms=30 model.sparsity=3", np.split(samples, 4))
    assert recoveries(truth, result.model[None])[0, 0] > 0.9


@pytest.fixture
def plans(monkeypatch):
    """The names of the changes of schedule that any node has made."""
    made = set()
    for name in ("natural", "searching_again"):
        change = getattr(Plan, name)
        monkeypatch.setattr(Plan, name, lambda plan, change=change: made.add(change.__name__) or change(plan))
    return made


@pytest.mark.parametrize("method", ["block-admm", "block-tree", "block-push"])
def test_photographs_take_a_shorter_way_to_the_same_error(plans, monkeypatch, method):
    pictures = skimage.data.camera(), skimage.data.coins(), skimage.data.astronaut()[..., 1]
    parts = [extract_patches(picture[..., None], 8, 3) for picture in pictures]
    keys = f"model.atoms=128 model.sparsity=6 method.name={method}"
    short = run(keys, parts).summary
    assert plans == {"natural"}
    monkeypatch.setattr("ddl_mpi.methods.conditioning._MILD_DISTORTION", 0)
    long = run(keys, parts).summary
    assert short["converged"] and short["iterations"] < long["iterations"]
    assert short["error"] < 1.04 * long["error"]


def test_heavy_tails_alone_are_not_taken_for_a_natural_signal(plans):
    run("network.nodes=4 data.coefficients=cauchy data.spectrum_ratio=5 iterations=1")
    assert not plans


def test_planted_waves_that_pass_for_a_natural_signal_are_still_found(plans):
    rng, steps = np.random.default_rng(0), np.arange(64)
    centres, widths, rates, phases = rng.uniform((0, 3, 0, 0), (64, 12, 1.5, 6), (128, 4)).T[..., None]
    truth = unit(np.exp(-(((steps - centres) / widths) ** 2) / 2) * np.cos(rates * steps + phases))
    samples = mixtures(truth, 4, 8000, rng) * rng.lognormal(size=(8000, 1))
    samples += 0.018 * samples.std() * rng.normal(size=samples.shape)
    result = run("model.atoms=128 model.sparsity=4", np.split(samples, 4))
    assert plans == {"natural", "searching_again"}
    assert recoveries(truth, result.model[None])[0, 0] > 0.85


@pytest.mark.parametrize("iterations", [1, 4, 20, 40])
def test_a_short_run_reaches_full_sparsity(iterations):
    keys = f"data.features=40 model.atoms=60 model.sparsity=10 network.nodes=2 iterations={iterations}"
    assert run(keys).history["sparsity"][-1] == 10


def test_a_warm_start_does_no_harm(tmp_path):
    keys = "network.nodes=4 data.snr_db=10"
    first = run(keys)
    np.save(tmp_path / "start.npy", first.model)
    more = run(f"{keys} iterations=5 model.start={tmp_path}/start.npy")
    assert more.summary["error"] < 1.02 * first.summary["error"]
    assert set(more.history["sparsity"]) == {3}


def test_too_many_atoms_do_about_as_well_as_ksvd():
    rng = np.random.default_rng(0)
    samples, keys = (
        mixtures(unit(rng.normal(size=(25, 14))), 3, 4000, rng),
        "model.atoms=100 model.sparsity=3",
    )
    ours, ksvd = (
        run(f"{keys} {more}", np.split(samples, 4)).model for more in ("", "method.name=ksvd iterations=15")
    )
    assert relative_error(samples, ours, 3) < 1.25 * relative_error(samples, ksvd, 3)


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_a_run_that_is_still_moving_at_its_limit_is_no_success(method, monkeypatch):
    monkeypatch.setattr(BlockLearner, "max_iterations", 8)
    monkeypatch.setattr("ddl_mpi.methods.walk.Walk.max_iterations", 8)
    summary = run(f"method.name={method} network.nodes=6").summary
    assert (summary["settled"], summary["converged"], summary["disagreement"]) == (False, False, 0)


def test_a_node_that_is_far_from_the_proposed_copy_objects(monkeypatch):
    close, proposals = BlockAdmm.close, []

    def with_a_stray(self, iteration, is_final):
        if not proposals:
            self.atoms[2] = self.atoms[2, ::-1]
        close(self, iteration, is_final)
        proposals.append((self.finished.all(), self.plan(0).effort))

    monkeypatch.setattr(BlockAdmm, "close", with_a_stray)
    assert run(SMALL).summary["converged"]
    assert not proposals[0][0] and proposals[0][1] and proposals[-1][0]


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_nodes_that_have_stopped_wake_for_one_that_joins(method):
    result = run(f"network.nodes=4 data.groups=4 faults.join=[3] faults.join_at=90 method.name={method}")
    assert result.summary["converged"]
    assert result.summary["recovery"] > 0.93 > result.history["recovery"][88]


def test_the_copies_of_a_tree_are_always_equal():
    assert (
        not run("network.nodes=9 network.topology=grid method.name=block-tree").history["disagreement"].any()
    )


def test_a_walk_outlives_the_holder_of_its_token():
    # On a ring, the token is at node 2 after its first iteration.
    summary = run("network.nodes=8 method.name=walk faults.leave=[2] faults.leave_at=1").summary
    assert summary["converged"]
    assert summary["recovery"] > 0.9
    assert summary["iterations"] > 45


def test_each_method_sends_less_than_the_last():
    summaries = [
        run(f"observe=false method.name={name}").summary for name in ("block-admm", "block-tree", "walk")
    ]
    sent = [summaries[0]["centre"]["bytes_sent"], *(summary["bytes_sent"] for summary in summaries)]
    assert (np.diff(np.log2(sent)) < -1).all()
    assert min(summary["recovery"] for summary in summaries) > 0.94
