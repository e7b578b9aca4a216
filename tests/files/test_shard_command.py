import json
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pytest
from PIL import Image

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.readers import samples
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.storage.shards import list_files, list_shards

ROWS = np.random.default_rng(0).normal(size=(103, 4))


def stored(folder="out", name="Y"):
    found = []
    for shard in list_files(Path(folder)):
        with h5py.File(Path(folder, shard)) as file:
            found.append(file[name][()])
    return found


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(samples, "_BLOCK_VALUES", 64)


def test_a_random_deal_keeps_every_sample_with_its_label(command):
    np.savez("a.npz", X=ROWS[:50], labels=np.arange(50))
    np.savez("b.npz", X=ROWS[50:], labels=np.arange(50, 103))
    command("shard a.npz b.npz --out out --nodes 12")
    order = np.concatenate(stored(name="labels"))
    assert sorted(order) == list(range(103)) != list(order)
    assert np.array_equal(np.concatenate(stored()), ROWS[order])
    assert {len(shard) for shard in stored()} == {8, 9}
    command("shard out --out again --nodes 2 --in-order")
    assert np.array_equal(np.concatenate(stored("again")), ROWS[order])


def test_one_shard_per_picture(command):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 15, 3), np.uint8)
    Path("photos").mkdir()
    Image.fromarray(pixels).save("photos/p10.png")
    Image.fromarray(pixels[:9]).save("photos/p2.png")
    assert "8 x 8 x 3 patches at step 2" in command("shard photos --out out")
    for shard, picture in zip(stored(), (pixels[:9], pixels), strict=True):
        np.testing.assert_allclose(shard, extract_patches(picture / 255, 8, 2), atol=1e-6)


def test_windows_stay_within_a_sensor_and_avoid_gaps(command):
    lines = [
        f"2024-01-0{day},{name},{day + base}"
        for day in range(1, 6)
        for name, base in (("s10", 10), ("s2", 0))
    ]
    Path("log.csv").write_text("\n".join(["date,sensor,value", *lines]).replace(",15", ","))
    assert "row 10, column 'value'" in command("shard log.csv --out out --by sensor --window 3", 2)
    command("shard log.csv --out out --by sensor --window 3 --drop-missing")
    assert [shard.tolist() for shard in stored()] == [
        [[1, 2, 3], [2, 3, 4], [3, 4, 5]],
        [[11, 12, 13], [12, 13, 14]],
    ]
    assert json.loads(Path("out/shards.json").read_text())["shards"]["node-1.h5"]["source"] == "s10"


def test_windows_of_all_channels_or_of_each(command):
    np.save("a.npy", ROWS)
    command("shard a.npy --out out --window 5 --step 50")
    assert np.array_equal(stored()[0], [ROWS[:5].ravel(), ROWS[50:55].ravel()])
    command("shard a.npy --out each --window 5 --step 50 --each-column")
    assert np.array_equal(stored("each"), np.stack([ROWS[:5].T, ROWS[50:55].T], axis=1))


def test_earlier_shards_and_inputs_are_safe(command):
    np.save("a.npy", ROWS)
    np.save("bad.npy", np.vstack([ROWS, [[np.nan] * 4]]))
    command("shard a.npy --out out --nodes 5")
    assert "--overwrite" in command("shard a.npy --out out", 2)
    assert "input" in command("shard out --out out --overwrite", 2)
    assert "row 104" in command("shard a.npy bad.npy --out out --overwrite", 2)
    assert len(stored()) == 5
    command("shard a.npy --out out --nodes 2 --overwrite")
    assert len(stored()) == 2
    command("shard bad.npy --out fresh", 2)
    assert not Path("fresh").exists()


@pytest.mark.parametrize("earlier", [0, 2, 5])
def test_a_kill_among_the_last_renames_leaves_no_folder_that_passes_for_whole(command, monkeypatch, earlier):
    np.save("a.npy", ROWS)
    if earlier:
        command(f"shard a.npy --out out --nodes {earlier}")
        Path("out/shards.json").unlink()
    states = []

    def watched(change):
        def call(*args, **options):
            change(*args, **options)
            with suppress(InputError):
                states.append(len(list_shards(Path("out"))) and sum(map(len, stored())))

        return call

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, watched(getattr(Path, name)))
    command("shard a.npy --out out --nodes 3 --overwrite")
    assert set(states) == {len(ROWS)}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a.npy narrow.npy", "has 3 features, but a.npy has 4"),
        ("a.npy --nodes 104", "more than the 103 samples"),
        ("a.npy --nodes 0", "above 0"),
        ("a.npy --window 200", "longer than"),
        ("absent.csv", "does not exist"),
        ("huge.h5", "limit"),
    ],
)
def test_bad_input(command, words, message):
    np.save("a.npy", ROWS)
    np.save("narrow.npy", ROWS[:, :3])
    with h5py.File("huge.h5", "w") as file:
        file.create_dataset("Y", (10**12, 64), "f4", chunks=(16, 64))
    assert message in command(f"shard {words} --out out", 2)


@pytest.mark.parametrize("gone", ["node-0.h5", "node-2.h5"])
def test_a_listed_shard_that_is_gone_is_named(command, gone):
    np.savez("a.npz", X=ROWS, labels=np.arange(103) % 2)
    command("shard a.npz --out shards --nodes 3")
    Path("shards", gone).unlink()
    Path("r.toml").write_text("iterations = 2")
    for line in ("run r.toml", "shard shards", "classify fit shards"):
        assert gone in command(f"{line} --out out", 2)
    with pytest.raises(InputError, match=gone):
        DistributedKSVD().fit("shards")
    Path("shards/shards.json").unlink()
    command("run r.toml --out out")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1,2\n,\n\n3,NA\n,\n", [[1, 2], [np.nan, np.nan], [3, np.nan]]),
        ('a\n1\n\n3\n""\n5\n\n\n', [[1], [np.nan], [3], [np.nan], [5]]),
    ],
)
def test_a_time_step_without_values_keeps_its_place(command, tmp_path, text, expected):
    (tmp_path / "log.csv").write_text(text)
    command("shard log.csv --allow-missing --window 1 --out shards")
    with h5py.File(tmp_path / "shards" / "node-0.h5") as file:
        np.testing.assert_array_equal(file["Y"], expected)
