"""Differential privacy: the accounts, the mechanism, and everything else that leaves a node."""

import json
import math
import os

import h5py
import numpy as np
import pytest
from scipy import integrate, stats

from benchmarks.privacy import audit
from ddl_mpi import DistributedKSVD
from ddl_mpi.errors import InputError
from ddl_mpi.methods import private_tree
from ddl_mpi.methods.bounded_sums import Stage, bounded_sums
from ddl_mpi.methods.private_tree import PrivateTree
from ddl_mpi.privacy.gaussian import allowed_cost, epsilon_of, standard_noise
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.tasks.images.training import picture_config
from tests.learning.helpers import SMALL, config_of, mixtures, run, unit
from tests.program import ROOT

PRIVATE = f"{SMALL} privacy.epsilon=1"
RNG = np.random.default_rng(0)
ATOMS = unit(RNG.standard_normal((16, 12)))
PARTS = [mixtures(ATOMS, 2, 200, RNG) for _ in range(5)]
OWN = "model.atoms=16 model.sparsity=2 privacy.epsilon=1"


@pytest.fixture(autouse=True)
def seeded_noise(monkeypatch):
    monkeypatch.setattr(private_tree, "standard_noise", np.random.default_rng(0).standard_normal)


@pytest.fixture
def releases(monkeypatch):
    """Each release's cost, and its totals."""
    found, release = [], PrivateTree.release

    def record(self, iteration, stage, deviation):
        found.append((deviation**-2, release(self, iteration, stage, deviation)))
        return found[-1][1]

    monkeypatch.setattr(PrivateTree, "release", record)
    return found


class CrashError(Exception):
    pass


def crash_after(iteration):
    def report(done, *_):
        if done == iteration:
            raise CrashError

    return report


@pytest.mark.parametrize(("epsilon", "delta"), [(0.25, 1e-5), (1, 1e-5), (8, 1e-9), (0.01, 0.1)])
def test_the_allowed_cost_gives_delta_by_its_definition(epsilon, delta):
    shift = math.sqrt(cost := allowed_cost(epsilon, delta))
    start = epsilon / shift + shift / 2  # where the first density passes e^epsilon times the second
    excess = integrate.quad(
        lambda x: stats.norm.pdf(x, shift) - math.exp(epsilon) * stats.norm.pdf(x), start, 40, epsabs=0
    )[0]
    assert excess == pytest.approx(delta, rel=1e-5)
    assert epsilon * (1 - 1e-6) < epsilon_of(cost, delta) <= epsilon


@pytest.mark.parametrize(
    ("deviation", "count", "epsilon"),
    [(24, 40, 0.98147), (4, 40, 7.51128), (1, 1, 4.37718), (80, 40, 0.26373)],
)
def test_the_accounts_agree_with_dp_accounting(deviation, count, epsilon):
    """The values are those of its PLDAccountant at delta 1e-5, in version 0.7.0."""
    assert epsilon_of(count / deviation**2, 1e-5) == pytest.approx(epsilon, rel=1e-4)


def test_noise_is_normal_and_comes_from_the_operating_system(monkeypatch):
    assert not np.array_equal(standard_noise(4), standard_noise(4))
    draws = []
    for _ in range(2):
        monkeypatch.setattr(os, "urandom", np.random.default_rng(0).bytes)
        draws.append(standard_noise(100_000))
    assert np.array_equal(*draws) and stats.kstest(draws[0], "norm").pvalue > 0.01


def test_the_seed_does_not_repeat_a_run(monkeypatch):
    monkeypatch.undo()
    assert not np.allclose(*(run(f"{PRIVATE} iterations=2").model for _ in range(2)), atol=0.01)


@pytest.mark.parametrize("progress", [0, 0.2, 0.5, 1])
def test_one_sample_of_any_kind_moves_the_sums_by_at_most_1(progress):
    rng, stage = np.random.default_rng(1), Stage.at(progress, 3, False, True)
    rows = unit(rng.standard_normal((22, 12)))
    rows[1] = unit(rows[0] + 1e-3 * rows[1])  # twins make huge coefficients
    rows = rows[: 22 if stage.is_renewing else 16]
    odd = [*rng.standard_normal((60, 12)), *rows, rows[0] - rows[1], np.zeros(12), *(rows[:5] + rows[5:10])]
    base, moves = bounded_sums(PARTS[:1], rows, 16, stage), []
    for sample, scale in zip(odd, rng.choice([1e-300, 1, 1e300], len(odd)), strict=True):
        moves.append(
            np.linalg.norm(bounded_sums([np.r_[[scale * sample], PARTS[0]]], rows, 16, stage) - base)
        )
    assert 0.8 < max(moves) <= 1 + 1e-9


@pytest.mark.parametrize(("nodes", "excess"), [(1, 1), (2, 2), (6, 6 / 4), (30, 30 / 28)])
def test_the_noise_is_whole_without_the_colluders_shares(releases, nodes, excess):
    run(f"{OWN} iterations=30", [np.zeros((3, 12))] * nodes)
    noise = np.concatenate(
        [total.ravel() * cost**0.5 for cost, opened in releases for total in opened.values()]
    )
    assert len(noise) > 7000 and noise.var() == pytest.approx(excess * 1.025, rel=0.05)
    assert sum(cost for cost, _ in releases) == pytest.approx(allowed_cost(1, 1e-5))


def test_a_total_that_may_have_overflowed_is_dropped(releases):
    parts = [*(part[:2] for part in PARTS), np.tile(ATOMS[0], (200_000, 1))]
    run(f"{OWN} privacy.epsilon=8 iterations=8 faults.join=[5] faults.join_at=2", parts)
    assert not releases[3][1] and releases[1][1]
    assert all(total[:, -1].sum() > 10_000 for _, opened in releases[4:] for total in opened.values())
    assert releases[-1][1]


def test_experiment_1_at_epsilon_1():
    summary = run("privacy.epsilon=1 network.topology=random observe=false").summary
    assert summary["recovery"] >= 0.94 and summary["converged"] and summary["bytes_sent"] < 5e6
    assert 0.999 < summary["epsilon"] <= 1 and summary["delta"] == 1e-5


def contents(folder):
    found = {}
    for path in sorted(filter(lambda path: path.is_file(), folder.rglob("*"))):
        name = str(path.relative_to(folder))
        if path.suffix != ".h5":
            found[name] = path.read_bytes()
            continue
        with h5py.File(path) as file:
            found[name] = repr(dict(file.attrs))
            found |= {f"{name}/{key}": data[()].tobytes() for key, data in file.items()}
    return found


def test_given_the_noisy_totals_nothing_in_the_run_folder_depends_on_the_samples(tmp_path, monkeypatch):
    """Two unlike data sets, whose totals are replaced by the same ones on opening."""
    to_root = private_tree.SecureSum.to_root

    def alike(self, parts, *rest):
        opened = to_root(self, parts, *rest)
        return {root: np.arange(len(total)) % 97 for root, total in opened.items()}

    monkeypatch.setattr(private_tree.SecureSum, "to_root", alike)
    other = [np.zeros((1, 12)), 1e30 * PARTS[0][:7], *(np.ones((900, 12), np.float32) for _ in range(3))]
    for name, parts in (("one", PARTS), ("other", other)):
        run(f"{OWN} iterations=6", parts, folder=RunFolder(tmp_path / name))
    one, two = contents(tmp_path / "one"), contents(tmp_path / "other")
    assert {"summary.json", "history.csv", "checkpoints/iteration-0000006.h5/run"} <= one.keys()
    assert [name for name in one | two if one[name] != two[name]] == []


def test_iterations_lost_in_a_crash_are_paid_for(tmp_path, releases):
    keys = f"{PRIVATE} iterations=12"
    for done, resume in ((1, False), (3, True), (5, True), (5, True)):
        with pytest.raises(CrashError):
            run(keys, folder=RunFolder(tmp_path, resume), report=crash_after(done))
    summary = run(f"{keys} iterations=20", folder=RunFolder(tmp_path, resume=True)).summary
    assert len(releases) == 24 and summary["iterations"] == 20 and summary["epsilon"] <= 1
    assert epsilon_of(sum(cost for cost, _ in releases), 1e-5) == pytest.approx(summary["epsilon"])


def test_a_crash_in_the_last_iteration_loses_only_that(tmp_path, releases):
    with pytest.raises(CrashError):
        run(f"{PRIVATE} iterations=4", folder=RunFolder(tmp_path), report=crash_after(4))
    assert run(f"{PRIVATE} iterations=4", folder=RunFolder(tmp_path, resume=True)).summary["converged"]
    assert len(releases) == 4


def test_a_finished_run_cannot_spend_more(tmp_path, releases):
    def resume(keys):
        return run(f"{PRIVATE} iterations=4 {keys}", folder=RunFolder(tmp_path, resume=True))

    first = resume("")
    assert not (tmp_path / "synthetic-shards").exists()
    assert np.array_equal(resume("").model, first.model)
    for keys, words in (("iterations=5", "have spent all"), ("privacy.epsilon=2", "epsilon was 1")):
        with pytest.raises(InputError, match=words):
            resume(keys)
    (tmp_path / "checkpoints/privacy-ledger.json").unlink()
    with pytest.raises(InputError, match="spent is unknown"):
        resume("")
    assert len(releases) == 4


def test_a_run_that_a_byte_budget_ends_has_spent_less():
    assert 0 < run(f"{PRIVATE} budget.bytes=50000").summary["epsilon"] < 0.7


@pytest.mark.parametrize(
    "faults",
    [
        "faults.leave=[0] faults.leave_at=7",
        "faults.join=[3] faults.join_at=7 faults.slow=[1]",
        "faults.partition=[2,3] faults.partition_at=5 faults.heal_at=12",
        "faults.link_loss=0.3 faults.delay=2 faults.sleep=0.1",
    ],
)
def test_learning_outlasts_faults(faults):
    summary = run(f"{PRIVATE} privacy.epsilon=8 data.samples=1000 {faults} observe=false").summary
    assert summary["converged"] and summary["recovery"] > 0.8 and summary["epsilon"] <= 8


def test_an_audit_stays_within_epsilon_and_catches_a_run_without_noise():
    assert audit(1.0, runs=25)["epsilon at least"] < 1
    assert audit(1.0, runs=25, noise=1e-6)["epsilon at least"] > 1.5


def test_from_python(tmp_path):
    model = DistributedKSVD(16, 2, method="block-tree", settings={"privacy.epsilon": 1}).fit(PARTS)
    model.save(tmp_path / "model.h5")
    summary = DistributedKSVD.load(tmp_path / "model.h5").summary_
    assert summary["epsilon"] == pytest.approx(1) and not {"samples", "diagnosis"} & summary.keys()
    assert model.transform(PARTS[0]).shape == (200, 16)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("method.name=block-admm", 'block-admm cannot keep privacy.epsilon.*"block-tree"'),
        ("method.name=ksvd", "ksvd cannot keep"),
        ("method.batch=10", "method.batch"),
        ("model.coder=lasso", "model.coder"),
        ("data.allow_missing=true", "data.allow_missing"),
        ("data.source=images", "set data.step = 8"),
        ("privacy.epsilon=0", "privacy.epsilon"),
        ("privacy.epsilon=nan", "privacy.epsilon"),
        ("privacy.delta=0", "privacy.delta"),
    ],
)
def test_what_cannot_be_kept_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        config_of(f"privacy.epsilon=1 {keys}")


def test_streams_and_the_picture_tasks_patches_are_refused():
    with pytest.raises(InputError, match=r"model\.remembered cannot"):
        run(f"{PRIVATE} model.remembered=10")
    with pytest.raises(InputError, match="patches overlap"):
        picture_config(settings={"privacy": {"epsilon": 1}, "method": {"name": "block-tree"}})


def test_delta_alone_is_refused():
    with pytest.raises(InputError, match=r"need privacy\.epsilon"):
        config_of("privacy.delta=1e-6")


DYING = """
import os, signal, sys
from ddl_mpi.cli.main import main
from ddl_mpi.methods.private_tree import PrivateTree

release = PrivateTree.release

def dying(self, iteration, stage, deviation):
    totals = release(self, iteration, stage, deviation)
    if 5 in self.network.nodes:
        print("cost", deviation**-2, flush=True)
    if iteration == 4 and 0 in self.network.nodes:
        os.kill(os.getpid(), signal.SIGKILL)
    return totals

PrivateTree.release = dying
sys.exit(main(sys.argv[1:]))
"""


def command(folder):
    keys = f"{PRIVATE} method.name=block-tree iterations=12".split()
    return ["run", ROOT / "configs/synthetic.toml", "--out", folder, *(f"--set={key}" for key in keys)]


def test_under_mpirun_and_in_a_report(ddl, tmp_path):
    assert "it spent epsilon 1 at delta 1e-05" in ddl(*command(tmp_path), ranks=2).stdout
    ddl("report", tmp_path)
    assert "differential privacy" in (tmp_path / "report.html").read_text()


def test_under_ulfm_a_rewound_iteration_is_paid_twice(ddl, tmp_path):
    options = {"ranks": 3, "launcher_options": ("--with-ft", "ulfm"), "program": ("-c", DYING)}
    done = ddl(*command(tmp_path), "--set=network.topology=ring", **options)
    costs = [float(line.split()[1]) for line in done.stdout.splitlines() if line.startswith("cost ")]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["lost_nodes"] == [0, 1] and summary["epsilon"] <= 1
    # The survivor may not have got to print the iteration in which the other died.
    assert epsilon_of(sum(costs), 1e-5) <= 1 and costs[-1] == pytest.approx(costs[0] * 7 / 8)
