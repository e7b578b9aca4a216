import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.storage.shards import write_shard
from ddl_mpi.studies.plan import load_plan
from ddl_mpi.studies.running import Part

CONFIGS = Path(__file__).parents[2] / "configs"
SWEEP = '[sweep]\nmethod.name = ["Block_ADMM", "ksvd"]\nfaults.link_loss = [0, 0.1, 0.2]\n'


def test_a_sweep_is_every_combination_with_every_seed(config):
    plan = load_plan(config(SWEEP), ["study.seeds=2", "seed=7"])
    found = {(t.config().method["name"], t.config().faults.link_loss, t.config().seed) for t in plan.trials()}
    assert found == {(m, loss, s) for m in ("block-admm", "ksvd") for loss in (0, 0.1, 0.2) for s in (7, 8)}
    assert len({trial.name for trial in plan.trials()}) == 12


def test_later_layers_win(config):
    text = """
    [per_method.block-admm]
    rounds = 7
    iterations = 9
    [case.plain]
    [case.short]
    iterations = 2
    faults.link_loss = 0.5
    sweep.method.name = ["block-admm"]
    """
    configs = [
        (t.setting.levels["case"], t.config())
        for t in load_plan(config(SWEEP + text), ["study.seeds=1"]).trials()
    ]
    rows = [
        (case, c.method["name"], c.method.get("rounds"), c.iterations, c.faults.link_loss)
        for case, c in configs
    ]
    assert rows == [
        *(("plain", "block-admm", 7, 9, loss) for loss in (0, 0.1, 0.2)),
        *(("plain", "ksvd", None, 4, loss) for loss in (0, 0.1, 0.2)),
        ("short", "block-admm", 7, 2, 0.5),
    ]


def test_an_assignment_pins_a_swept_key_and_keeps_its_trials(config):
    whole, pinned = (load_plan(config(SWEEP), keys) for keys in ([], ["faults.link_loss=0.1"]))
    assert pinned.factors == ["method.name"]
    assert {trial.name for trial in pinned.trials()} < {trial.name for trial in whole.trials()}


def test_a_trial_is_named_by_its_data_and_not_by_their_place(tmp_path):
    def names(folder):
        (folder / "study.toml").write_text("[study]\nseeds = 1\n")
        return [trial.name for trial in load_plan(folder / "study.toml").trials()]

    write_shard(tmp_path / "a/shards/one.h5", [np.eye(3)], 3, float)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert names(tmp_path / "a") == names(tmp_path / "b")
    write_shard(tmp_path / "b/shards/one.h5", [2 * np.eye(3)], 3, float)
    assert names(tmp_path / "a") != names(tmp_path / "b")


@pytest.mark.parametrize("count", [1, 2, 5, 6, 100])
def test_parts_cover_each_trial_once_and_share_out_each_setting(config, count):
    plan = load_plan(config(SWEEP))
    parts = [Part(index, count).of(plan) for index in range(count)]
    assert sorted(t.name for part in parts for t in part) == sorted(t.name for t in plan.trials())
    shares = np.array([[sum(t.setting is s for t in part) for s in plan.settings] for part in parts])
    assert np.ptp(shares) <= 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[faults]\nlink_loss = [0, 0.1]", "put faults.link_loss under [sweep]"),
        ('[method]\nname = ["ksvd", "mod"]', "put method.name under [sweep]"),
        ("[sweep]\nfaults.link_loss = 0.1", "must be a list"),
        ("[sweep]\nfaults.link_loss = []", "must be a list"),
        ("[sweep]\nfaults.link_loss = [0, 0.0]", "lists a value twice"),
        ("[sweep]\nfaults.link_loss = [0, 50]", "faults.link_loss = 50"),
        ("[sweep]\nlink_loss = [0, 0.1]", "did you mean 'faults.link_loss'"),
        ("[sweep]\nseed = [1, 2]", "study.seeds"),
        ("[sweep]\nmodel.sparsity = [2, 9]", "model.sparsity = 9"),
        ("[swep]\nfaults.link_loss = [0, 0.1]", "did you mean [sweep]"),
        ("[study]\nseeds = 0", "study.seeds = 0"),
        ("[case.a]\nseed = 3", "share their seeds"),
        ("[per_method.kvsd]\niterations = 3", "did you mean 'ksvd'"),
        (SWEEP + "[method]\nrounds = 3", "[per_method.NAME]"),
        (SWEEP + "[study]\nseeds = 90000", "the limits are"),
    ],
)
def test_a_bad_config_is_refused_with_its_cause(config, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_plan(config(text))


def test_the_shipped_study_asks_the_question_of_the_guide():
    plan = load_plan(CONFIGS / "link-loss.toml")
    levels = {factor: {setting.levels[factor] for setting in plan.settings} for factor in plan.factors}
    assert levels["method.name"] == {"block-admm", "atom-admm", "cloud-ksvd", "diffusion"}
    assert levels["network.topology"] == {"ring", "random"}
    assert (min(levels["faults.link_loss"]), max(levels["faults.link_loss"])) == (0, 0.5)
