import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ddl_mpi.cli.main import main
from ddl_mpi.features import Features
from ddl_mpi.metrics import psnr
from ddl_mpi.readers.atoms import read_atoms
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.storage.dictionaries import load_dictionary, save_dictionary

QUICK = "--atoms 64 --iterations 3"
COMMANDS = {
    "inpaint": "inpaint sharp.png --mask mask.png --train site0.png site1.png album",
    "denoise": "denoise sharp.png --sigma 10",
    "fuse": "fuse focus0.png focus1.png focus2.png",
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, colour, sites, focus_stack):
    monkeypatch.chdir(tmp_path)
    Path("album").mkdir()
    pictures = {"sharp": colour, "mask": np.random.default_rng(0).random(colour.shape[:2]) < 0.5}
    pictures |= {"site0": sites[0], "site1": sites[1], "album/a": sites[2], "album/b": sites[2][..., 0]}
    pictures |= {f"focus{number}": each for number, each in enumerate(focus_stack(colour, 3))}
    for name, values in pictures.items():
        Image.fromarray(values).save(f"{name}.png")


def run(line):
    return main(shlex.split(line))


@pytest.mark.parametrize("command", COMMANDS)
def test_ranks_write_what_one_process_writes(ddl, colour, command):
    line = f"{COMMANDS[command]} {QUICK} --reference sharp.png"
    assert run(f"{line} --out alone.png --run-dir alone") == 0
    ddl(*shlex.split(f"{line} --out ranks.png --run-dir ranks"), ranks=2)
    assert Path("ranks.png").read_bytes() == Path("alone.png").read_bytes()
    alone, ranks = (json.loads(Path(name, "summary.json").read_text()) for name in ("alone", "ranks"))
    assert ranks["picture_metrics"] == alone["picture_metrics"]
    assert list(ranks["pictures"]) == list(alone["pictures"])
    after = read_picture(Path("ranks", ranks["pictures"]["After"])).values
    assert psnr(colour, after) == ranks["picture_metrics"]["PSNR"] > 28


def test_a_bad_file_on_one_rank_ends_all_with_status_2(ddl):
    Path("focus2.png").write_bytes(Path("focus2.png").read_bytes()[:999])
    result = ddl(*shlex.split(f"{COMMANDS['fuse']} --out a.png"), ranks=2, status=2)
    assert result.stderr.count("focus2.png is truncated") == 1


def test_a_stored_dictionary_fills_as_it_did_when_learned():
    assert run(f"{COMMANDS['inpaint']} {QUICK} --out a.png --run-dir run") == 0
    assert run("inpaint sharp.png --mask mask.png --dictionary run --out b.png") == 0
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_nodes_that_do_not_agree_give_status_1(capsys):
    assert run(f"{COMMANDS['fuse']} {QUICK} --patch 4 --method local --out a.png") == 1
    assert "NO CONSENSUS" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("denoise sharp.png --out ./album/../sharp.png --overwrite", "is an input"),
        (f"{COMMANDS['inpaint']} --out mask.png --overwrite", "is an input"),
        (f"{COMMANDS['inpaint']} --out album/a.png --overwrite", "is an input"),
        (f"{COMMANDS['fuse']} --out focus2.png --overwrite", "is an input"),
        ("denoise sharp.png --out mask.png", "exists already"),
        ("denoise sharp.png --out mask.png/a.png", "not a writable folder"),
        ("denoise sharp.png --out a.gif", "must end in"),
        ("denoise absent.png --out a.png --run-dir run", "cannot read absent.png"),
        ("denoise sharp.png --out a.png --reference site0.png", "has shape"),
        ("inpaint sharp.png --mask site0.png --out a.png", "pixels, but sharp.png is"),
    ],
)
def test_bad_input_changes_no_file(capsys, line, cause):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    before = contents()
    assert run(line) == 2
    assert cause in capsys.readouterr().err
    assert contents() == before


def test_set_gives_what_the_options_give():
    assert run(f"{COMMANDS['fuse']} {QUICK} --patch 6 --topology star --out a.png --run-dir a") == 0
    keys = "--set model.atoms=64 --set iterations=3 --set data.patch=6 --set network.topology=star"
    assert run(f"{COMMANDS['fuse']} {keys} --out b.png --run-dir b") == 0
    np.testing.assert_array_equal(*(load_dictionary(Path(name))[0] for name in "ab"))
    assert read_atoms(Path("b"))[1] == Features.of_patches(6, 1)


@pytest.mark.parametrize(
    "features", [Features(64, window=64), Features.of_patches(4, 4), Features(64, pixels=(4, 16, 1))]
)
def test_a_dictionary_of_other_samples_is_refused(capsys, features):
    save_dictionary(Path("other.h5"), np.eye(64), **features.attributes())
    assert run("inpaint sharp.png --mask mask.png --dictionary other.h5 --out a.png") == 2
    assert f"({features.cut}) are not square" in capsys.readouterr().err


def test_an_earlier_run_is_replaced_but_never_an_input_among_its_previews(capsys):
    line = f"denoise sharp.png --sigma 10 {QUICK} --out a.png --run-dir run --overwrite"
    assert run(line) == run(f"{line} --seed 1") == 0
    preview = Path("run/previews/after.png").read_bytes()
    assert run(line.replace("sharp.png", "run/previews/after.png")) == 2
    assert "is an input" in capsys.readouterr().err
    assert Path("run/previews/after.png").read_bytes() == preview


@pytest.fixture
def folders(colour, focus_stack):
    """Two small scenes, laid out in each of the ways that a command takes."""
    for name, scene in (("a", colour[:32, :40]), ("b.v2", colour[40:, 50:, 0])):
        near, far = focus_stack(scene)
        files = {
            f"near/{name}.png": near,
            f"far/{name}.bmp": far,
            f"masks/{name}.png": np.eye(*scene.shape[:2]) > 0,
        }
        for path, values in (files | {f"stacks/{name}/1.png": near, f"stacks/{name}/2.png": far}).items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(path)
    Path("near/notes.txt").write_text("not a picture")


@pytest.mark.parametrize(
    ("whole", "single"),
    [
        ("denoise near --sigma 9 --reference far", "denoise near/{}.png --sigma 9"),
        (
            "inpaint near --mask masks --train site0.png",
            "inpaint near/{0}.png --mask masks/{0}.png --train site0.png",
        ),
        ("fuse near far", "fuse near/{0}.png far/{0}.bmp"),
        ("fuse stacks", "fuse stacks/{}"),
    ],
)
def test_a_folder_gives_what_its_files_give(folders, whole, single):
    assert run(f"{whole} {QUICK} --out results") == 0
    assert sorted(path.name for path in Path("results").iterdir()) == ["a.png", "b.v2.png"]
    for name in ("a", "b.v2"):
        assert run(f"{single.format(name)} {QUICK} --out {name}.png") == 0
        assert Path(f"{name}.png").read_bytes() == Path("results", f"{name}.png").read_bytes()


def test_a_bad_picture_does_not_stop_its_folder_on_any_rank(ddl, folders):
    Path("far/a.bmp").write_bytes(b"BM cut short")
    result = ddl(*shlex.split(f"fuse near far {QUICK} --out results --run-dir runs"), ranks=2, status=2)
    assert result.stderr.count("a.bmp is truncated") == result.stderr.count("1 of 2 results") == 1
    assert [path.name for path in Path("results").iterdir()] == ["b.v2.png"]
    assert Path("runs/b.v2/summary.json").exists()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("denoise near --out near --overwrite", "is an input"),
        ("inpaint near --mask masks --out masks --overwrite", "is an input"),
        ("denoise near --out masks", "exists already"),
        ("denoise near --out a.png", "must name a folder"),
        ("denoise stacks --out results", "holds no picture"),
        ("inpaint near --mask album --out results", "no picture called b.v2"),
        ("fuse near album --out results", "no picture called b"),
        ("fuse . --out results", "both pictures and folders"),
    ],
)
def test_a_bad_folder_is_refused_before_any_work(capsys, folders, line, cause):
    test_bad_input_changes_no_file(capsys, line, cause)
