import json
import signal
import tomllib

import h5py
import numpy as np
import pytest
import skimage.data
from PIL import Image

from ddl_mpi.cli.main import main
from ddl_mpi.config.parsing import load_config
from ddl_mpi.runs.folder import load_run
from tests.learning.test_shards import save
from tests.program import ROOT


@pytest.fixture
def command(tmp_path, capsys):
    """Runs `ddl-mpi run` in this process, on four good shards. Returns its status and its output."""
    (tmp_path / "shards").mkdir()
    for node, rows in enumerate(np.random.default_rng(0).normal(size=(4, 100, 8))):
        save(tmp_path / "shards" / f"node-{node}.h5", rows)
    (tmp_path / "run.toml").write_text("iterations = 6\n[model]\natoms = 10\nsparsity = 2\n")

    def call(keys="", *flags, config=tmp_path / "run.toml", out=tmp_path / "out"):
        status = main(
            ["run", str(config), "--out", str(out), *flags, *(f"--set={key}" for key in keys.split())]
        )
        return status, "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGUSR1)
    yield call
    signal.signal(signal.SIGUSR1, handler)


def atoms_in(path):
    with h5py.File(path) as file:
        assert file.attrs["format_version"] == 1
        return file["D"][()]


def test_experiment_1_leaves_a_whole_run_folder(command, tmp_path):
    status, said = command(config=ROOT / "configs/synthetic.toml")
    out = tmp_path / "out"
    run, summary = load_run(out), json.loads((out / "summary.json").read_text())
    copies = np.array([atoms_in(path) for path in (out / "nodes").glob("*.h5")])
    assert (status, summary["converged"], summary["recovery"]) == (0, True, 1)
    assert "Consensus: 30 nodes agree" in said
    assert copies.shape == (30, 50, 20)
    assert np.allclose(np.linalg.norm(atoms_in(out / "dictionary.h5"), axis=1), 1, atol=1e-12)
    acde = np.abs(copies[:, None] - copies).mean(axis=(2, 3)).sum(axis=1).max() / 29
    assert acde == pytest.approx(summary["disagreement"], rel=0.01)
    assert run.details["link_bytes"].sum() == summary["bytes_sent"]
    assert {"error", "recovery", "disagreement", "true_distance", "change"} <= run.history.keys()
    assert len(list((out / "synthetic-shards").glob("*.h5"))) == 30

    assert command(config=out / "config.toml", out=tmp_path / "again")[0] == 0
    assert np.array_equal(atoms_in(out / "dictionary.h5"), atoms_in(tmp_path / "again/dictionary.h5"))


def test_an_earlier_result_is_kept_unless_asked(command, tmp_path):
    assert command()[0] == 0
    first = atoms_in(tmp_path / "out/dictionary.h5")
    assert command("model.atoms=9")[0] == command("model.sparsity=9", "--overwrite")[0] == 2
    assert np.array_equal(atoms_in(tmp_path / "out/dictionary.h5"), first)
    assert command("model.atoms=9", "--overwrite")[0] == 0
    assert len(atoms_in(tmp_path / "out/dictionary.h5")) == 9


@pytest.mark.parametrize(
    ("keys", "expected", "words"),
    [
        ("method.name=ksvd", 0, "POOLED"),
        ("method.name=mod", 0, "POOLED"),
        ("method.name=local", 1, "NO CONSENSUS"),
        ("method.name=atom-admm method.rounds=2", 1, "NO CONSENSUS"),
        ("faults.link_loss=1", 1, "NO CONSENSUS"),
    ],
)
def test_the_verdict_is_plain(command, tmp_path, keys, expected, words):
    status, said = command(keys)
    summary = load_run(tmp_path / "out").summary
    assert (status, summary["converged"], summary["pooled"]) == (expected, not expected, words == "POOLED")
    assert words in said


def test_pictures_as_nodes(command, tmp_path):
    (tmp_path / "pictures").mkdir()
    Image.fromarray(skimage.data.astronaut()[:64, :64]).save(tmp_path / "pictures/a.PNG")
    Image.fromarray(skimage.data.camera()[200:264, 200:280]).save(tmp_path / "pictures/b.jpg")
    keys = f"data.source=images data.path={tmp_path}/pictures data.patch=4"
    status, said = command(keys)
    assert status == 2
    assert "data.grey" in said
    assert command(f"{keys} data.grey=true")[0] == 0
    assert load_run(tmp_path / "out").summary["samples"] == 31 * 31 + 31 * 39


def cut_short(path):
    path.write_bytes(path.read_bytes()[:3000])


def without_y(path):
    with h5py.File(path, "w") as file:
        file["X"] = np.ones((3, 8))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: path.unlink(), "is node-2.h5 missing?"),
        (cut_short, "cut short"),
        (lambda path: path.write_text("1,2,3"), "not HDF5"),
        (without_y, "no dataset Y; it holds ['X']"),
        (lambda path: save(path, np.full((5, 8), np.nan)), "NaN at row 0"),
        (lambda path: save(path, np.full((5, 8), -np.inf)), "infinity"),
        (lambda path: save(path, np.ones((5, 9))), "has 9 features"),
        (lambda path: save(path, np.ones((8, 100))), "transposed"),
        (lambda path: save(path, np.ones(8)), "one sample per row"),
        (lambda path: save(path, np.ones((5, 8), complex)), "not real numbers"),
    ],
)
def test_bad_shards_are_named(command, tmp_path, damage, words):
    damage(tmp_path / "shards/node-2.h5")
    status, said = command("network.nodes=4")
    assert (status, said.count("\n")) == (2, 1)
    assert "node-2.h5" in said
    assert words in said


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("model.atom=5", "did you mean 'model.atoms'"),
        ("modle.atoms=5", "did you mean 'model'"),
        ("sparsity=5", "'model.sparsity'"),
        ("method.name=blockadmm", "did you mean 'block-admm'"),
        ("method.round=3", "did you mean 'method.rounds'"),
        ("network.topology=rign", "did you mean 'ring'"),
        ("model.atoms=many", "model.atoms = 'many': expected a whole number"),
        ("faults.link_loss=30", "faults.link_loss = 30"),
        ("tolerance=nan", "tolerance"),
        ("model.sparsity=9", "above the 8 features"),
        ("model.atoms=1", "above the 1 atoms"),
        ("model.atoms=1000000", "model.atoms"),
        ("model.start=nowhere.h5", "nowhere.h5 does not exist"),
        ("data.path=nowhere", "nowhere does not exist"),
        ("data.source=synthetic data.samples=0", "every shard is empty"),
        ("network.topology=edges", "needs either network.path or network.edges"),
        ("network=3", "network"),
        ("seed.x=3", "seed"),
    ],
)
def test_bad_keys_are_named(command, keys, words):
    status, said = command(keys)
    assert (status, said.count("\n")) == (2, 1)
    assert words in said


def test_a_config_as_people_type_it(tmp_path):
    clean, typed = tmp_path / "clean.toml", tmp_path / "typed.toml"
    clean.write_text('[network]\ntopology = "erdos-renyi"\n[faults]\nlink_loss = 0.5\n[model]\natoms = 8\n')
    text = (
        '[Network]\r\nTopology = "Erdos_Renyi"\r\n\r\n[FAULTS]\r\nlink-loss = "0.5"\r\n[model]\r\natoms = 8.0'
    )
    typed.write_bytes(text.encode("utf-8-sig"))
    assert load_config(typed) == load_config(clean)


def test_the_stored_config_is_resolved(command, tmp_path):
    (tmp_path / "run.toml").write_text("iterations = 2")
    command()
    stored = tomllib.loads((tmp_path / "out/config.toml").read_text())
    assert (stored["network"]["nodes"], stored["model"]["atoms"], stored["model"]["sparsity"]) == (4, 32, 1)
