import zlib
from pathlib import Path

import h5py
import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.storage import shards
from ddl_mpi.storage.shards import Shard, natural_order, open_shard, spread_order, write_shard
from tests.learning.helpers import run


def save(path, rows, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("Y", data=rows, **options)
    return path


def test_natural_order():
    assert natural_order(["node-10", "Node-3", "node-2"]) == ["node-2", "Node-3", "node-10"]


@pytest.mark.parametrize("count", [1, 2, 30, 1000, 1024])
def test_each_lap_visits_every_sample_once(count):
    assert sorted(spread_order(count, 12345, count)) == list(range(count))
    assert np.array_equal(spread_order(count, 0, 9)[4:], spread_order(count, 4, 5))


@pytest.mark.parametrize(
    "options",
    [{"dtype": ">f4"}, {"dtype": "f2"}, {"dtype": "i1"}, {"dtype": "u8"}, {"compression": "gzip"}],
    ids=str,
)
def test_any_way_of_storing_gives_the_same_dictionary(tmp_path, options):
    rows = np.random.default_rng(0).integers(0, 100, (200, 8)).astype(float)
    empties = [save(tmp_path / f"{n}.h5", empty) for n, empty in enumerate([[], h5py.Empty("f"), rows[:0]])]
    stored = run("iterations=3", [save(tmp_path / "a.h5", rows, **options), *empties])
    assert np.array_equal(stored.model, run("iterations=3", [rows, [], [], []]).model)


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(shards, "WINDOW_VALUES", 4096)
    monkeypatch.setattr(shards, "_CHUNK_VALUES", 1000)


def test_a_streamed_file_gives_the_bits_of_the_array(tmp_path, small_window, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(5001, 8))
    path = save(tmp_path / "large.h5", rows, compression="lzf")
    monkeypatch.setattr(type(open_shard(path)), "everything", None)  # so that it cannot be loaded whole
    streamed, held = (run("iterations=12 model.sparsity=3", [part, rows[:50]]) for part in (path, rows))
    assert np.array_equal(streamed.model, held.model)
    assert open_shard(path).checksum() == Shard(rows, "").checksum()


def test_windows_reach_every_sample(small_window):
    shard = Shard(np.arange(3001.0)[:, None] * np.ones(8), "")
    assert len(np.unique([shard.draw(start, 128) for start in range(0, 4096, 128)])) == 3001


def test_a_late_nan_is_found_and_placed(tmp_path, small_window):
    rows = np.ones((5000, 8))
    rows[4321, 5] = np.nan
    with pytest.raises(InputError, match=r"large\.h5 holds NaN at row 4321, column 5"):
        open_shard(save(tmp_path / "large.h5", rows))


@pytest.mark.parametrize("count", [300, 5000])
def test_a_shard_that_may_not_be_held_gives_the_same_batches(tmp_path, small_window, count):
    path = save(tmp_path / "a.h5", np.random.default_rng(0).normal(size=(count, 8)))
    held, released = open_shard(path), open_shard(path)
    assert held.hold_within(10**6) > 0 == released.hold_within(100)
    assert np.array_equal(held.draw(7, 50), released.draw(7, 50))
    path.unlink()
    assert len(held.draw(7, 50)) == 50
    with pytest.raises(InputError, match="does not exist"):
        released.draw(7, 50)


def test_a_streamed_shard_gives_its_columns_in_the_common_order(tmp_path, small_window):
    rows, names = np.random.default_rng(0).normal(size=(5000, 3)), Features(3, ("a", "b", "c"))
    write_shard(tmp_path / "a.h5", [rows[:, [1, 2, 0]]], 3, float, features=Features(3, ("b", "c", "a")))
    shard = open_shard(tmp_path / "a.h5")
    shard.match(names, "the others")
    assert np.array_equal(shard.draw(7, 50), Shard(rows, "").draw(7, 50))
    assert np.array_equal(np.concatenate(list(shard.chunks())), rows)


@pytest.mark.parametrize("how", ["replaced", "edited", "its source is replaced"])
def test_a_streamed_shard_that_changes_is_noticed(tmp_path, small_window, how):
    rows = np.random.default_rng(0).normal(size=(5000, 8))
    path = stored = save(tmp_path / "a.h5", rows)
    if "source" in how:
        layout, path = h5py.VirtualLayout(rows.shape, float), tmp_path / "virtual.h5"
        layout[:] = h5py.VirtualSource("a.h5", "Y", rows.shape)
        with h5py.File(path, "w") as file:
            file.create_virtual_dataset("Y", layout)
    shard = open_shard(path)
    save(tmp_path / "copy.h5", rows, compression="gzip").replace(stored)
    assert np.array_equal(shard.draw(0, 9), Shard(rows, "").draw(0, 9))
    if how == "edited":
        with h5py.File(stored, "r+") as file:
            file["Y"][4000, 2] = 0
    else:
        save(tmp_path / "other.h5", rows[::-1]).replace(stored)
    with pytest.raises(InputError, match="changed during the run"):
        shard.draw(1000, 9)


def test_a_shard_is_read_once_for_its_check_and_its_checksum(tmp_path, small_window, monkeypatch):
    rows, sizes, read = np.random.default_rng(0).normal(size=(5000, 8)), [], h5py.Dataset.__getitem__
    path = save(tmp_path / "a.h5", rows)
    monkeypatch.setattr(
        h5py.Dataset, "__getitem__", lambda *args: sizes.append(read(*args).size) or read(*args)
    )
    assert open_shard(path).checksum() == zlib.crc32(rows.tobytes())
    assert sum(sizes) == rows.size


@pytest.mark.parametrize("layout", [{}, {"chunks": (1024, 8)}], ids=str)
def test_a_run_reads_the_bytes_of_a_large_shard_about_once(tmp_path, monkeypatch, layout):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    monkeypatch.setattr(shards, "WINDOW_VALUES", 2**15)
    path = save(tmp_path / "a.h5", np.random.default_rng(0).normal(size=(2**21, 8)), **layout)
    run("iterations=1", [np.random.default_rng(1).normal(size=(9000, 8))])  # loads modules and kernels
    before = bytes_read()
    run("iterations=1", [path])
    assert 1 <= (bytes_read() - before) / (2**21 * 64) < 1.5
