import resource
import signal
import sys
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
import pytest
from msgspec.structs import replace

from ddl_mpi.cli.main import main
from ddl_mpi.errors import InputError, StorageError
from ddl_mpi.methods import METHODS
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.atomic import locked_folder
from ddl_mpi.storage.hdf5 import check_seal
from ddl_mpi.storage.shards import open_shard, write_shard
from tests.cluster.runs import CONFIG, arguments, config, contents, has_unbroken_bits, summary
from tests.program import wait_for

FAULTS = ("faults.link_loss=0.2", "faults.delay=1", "faults.bits=8", "faults.join=1", "faults.join_at=3")


def run(folder, *settings, flags=()):
    return main(["run", *arguments(folder, *settings), *flags])


def resume(folder, *settings):
    return run(folder, *settings, flags=["--resume"])


def checkpoints(folder):
    return sorted(folder.glob("checkpoints/*"))


@contextmanager
def files_limited_to(size):
    """To a writer, this limit looks like a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def shards(tmp_path):
    random = np.random.default_rng(0)
    for node in range(4):
        write_shard(tmp_path / "shards" / f"node-{node}.h5", [random.standard_normal((200, 8))], 8, float)
    return "data.source=shards", f"data.path={tmp_path / 'shards'}", "model.atoms=10"


@pytest.mark.parametrize("faults", [(), FAULTS], ids=["sound", "faults"])
@pytest.mark.parametrize("method", METHODS)
def test_a_resumed_run_has_the_bits_and_history_of_an_unbroken_one(tmp_path, method, faults):
    settings = (f"method.name={method}", "model.atoms=10", "data.features=8", "tolerance=1", *faults)
    for iterations in (2, 4, 5):
        last = config(*settings, f"iterations={iterations}")
        resumed = learn(last, folder=RunFolder(tmp_path, resume=True))
    unbroken = learn(last)
    np.testing.assert_equal(resumed.copies, unbroken.copies)
    for result in (resumed, unbroken):
        del result.history["seconds"], result.summary["learn_seconds"]
    np.testing.assert_equal(resumed.history, unbroken.history)
    np.testing.assert_equal(resumed.summary, unbroken.summary)


def test_the_stop_rule_ends_a_resumed_run_at_the_same_iteration(tmp_path):
    endless = replace(config(), iterations=None)
    unbroken = learn(endless)
    learn(config(f"iterations={unbroken.summary['iterations'] - 7}"), folder=RunFolder(tmp_path))
    for _ in range(2):  # the second finds the run finished
        assert np.array_equal(learn(endless, folder=RunFolder(tmp_path, resume=True)).model, unbroken.model)


def test_resuming_without_a_checkpoint_starts_over_and_says_so(tmp_path, capsys):
    assert resume(tmp_path) == 0
    assert "starting over" in capsys.readouterr().err
    assert has_unbroken_bits(tmp_path)


def test_every_flipped_bit_and_every_cut_is_noticed(tmp_path):
    run(tmp_path, "iterations=1", "model.atoms=4", "data.features=4")
    (path,) = checkpoints(tmp_path)
    sound, random = path.read_bytes(), np.random.default_rng(0)
    check_seal(path, "checkpoint")
    for place in [0, len(sound) - 1, *random.integers(len(sound), size=100)]:
        flipped = bytearray(sound)
        flipped[place] ^= 1 << random.integers(8)
        for damaged in (flipped, sound[:place]):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match="damaged"):
                check_seal(path, "checkpoint")


def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, capsys):
    run(tmp_path, "iterations=11", "checkpoint.seconds=0")
    older, newest = checkpoints(tmp_path)
    newest.write_bytes(newest.read_bytes()[:-100])
    assert resume(tmp_path) == 0
    said = capsys.readouterr().err
    assert f"{newest} is damaged" in said
    assert f"after iteration 10, from {older}" in said
    assert has_unbroken_bits(tmp_path)
    assert older.exists(), "a damaged checkpoint must not count as the spare"

    for path in checkpoints(tmp_path):
        path.write_bytes(b"")
    assert resume(tmp_path) == 2
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.sparsity=2", "model.sparsity was 3 and is now 2"),
        ("method.name=diffusion", "method.name was 'block-admm' and is now 'diffusion'"),
        ("network.topology=star", "network.topology"),
        ("seed=1", "seed was 0"),
        ("iterations=2", "has done 3 already"),
    ],
)
def test_a_changed_model_is_refused_by_name(tmp_path, capsys, change, message):
    run(tmp_path, "iterations=3")
    before = contents(tmp_path)
    assert resume(tmp_path, change) == 2
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_moved_data_resume_and_changed_data_do_not(tmp_path, shards, capsys):
    run(tmp_path / "run", *shards, "iterations=3")
    moved = (tmp_path / "shards").rename(tmp_path / "moved")
    assert resume(tmp_path / "run", *shards, f"data.path={moved}") == 0
    with h5py.File(moved / "node-2.h5", "r+") as file:
        file["Y"][17, 3] += 1e-9
    assert resume(tmp_path / "run", *shards, f"data.path={moved}") == 2
    assert "the data of node 2" in capsys.readouterr().err


def test_a_full_disk_at_a_checkpoint_harms_nothing(tmp_path, capsys):
    run(tmp_path, "iterations=3")
    before, size = contents(tmp_path), checkpoints(tmp_path)[0].stat().st_size
    for limit in (0, 3000, size // 2, size - 1):
        with files_limited_to(limit):
            status = resume(tmp_path, "iterations=4")
        assert status == 1
        assert f"cannot write {tmp_path}/checkpoints/iteration-0000004.h5" in capsys.readouterr().err
        assert contents(tmp_path) == before
    assert resume(tmp_path) == 0
    assert has_unbroken_bits(tmp_path)


def test_a_full_disk_at_the_results_keeps_the_earlier_ones(tmp_path):
    run(tmp_path)
    before, result, folder = contents(tmp_path), learn(config()), RunFolder(tmp_path, resume=True)
    result.details["large"] = np.ones(10**6)  # so that the dictionaries fit, and a later file does not
    with files_limited_to(10**6), pytest.raises(StorageError, match=r"details\.h5"), folder.claim(World()):
        folder.save(World(), result)
    assert contents(tmp_path) == before


def test_a_failed_write_of_a_chunked_file_is_an_error_and_no_crash(tmp_path):
    rows = np.ones((200, 30))
    for limit in range(0, rows.nbytes, 1999):
        with files_limited_to(limit), pytest.raises(StorageError):
            write_shard(tmp_path / "node.h5", [rows[:100], rows[100:]], 30, float)
    assert not contents(tmp_path)


def test_a_second_run_in_the_same_folder_is_refused(tmp_path, capsys):
    run(tmp_path)
    with locked_folder(tmp_path):
        before = contents(tmp_path)
        for flag in ("--resume", "--overwrite"):
            assert run(tmp_path, flags=[flag]) == 2
            assert "another run is using" in capsys.readouterr().err
        assert contents(tmp_path) == before


def test_an_earlier_run_goes_only_when_asked_and_only_for_good_input(tmp_path):
    run(tmp_path)
    before = contents(tmp_path)
    assert run(tmp_path) == 2
    assert run(tmp_path, "model.sparsity=99", "data.sparsity=3", flags=["--overwrite"]) == 2
    assert contents(tmp_path) == before
    assert run(tmp_path, "network.nodes=2", "iterations=11", flags=["--overwrite"]) == 0
    assert summary(tmp_path)["iterations"] == 11
    assert len(checkpoints(tmp_path)) == 1
    assert len(list(tmp_path.glob("nodes/*"))) == 2


def test_inputs_are_never_written_over(tmp_path, shards):
    run(tmp_path / "run")
    (tmp_path / "config.toml").write_text(CONFIG.read_text())
    before = contents(tmp_path)
    assert main(["run", str(tmp_path / "config.toml"), "--out", str(tmp_path), "--overwrite"]) == 2
    assert run(tmp_path / "run", f"model.start={tmp_path}/run/dictionary.h5", flags=["--overwrite"]) == 2
    assert run(tmp_path / "shards", *shards) == 2
    assert contents(tmp_path) == before


def test_a_refused_run_leaves_no_folder(tmp_path):
    assert run(tmp_path / "run", "data.source=shards", f"data.path={tmp_path / 'absent'}") == 2
    assert not (tmp_path / "run").exists()


def hold_open(ddl, path, mode, then=""):
    code = f"import h5py, time\nfile = h5py.File({str(path)!r}, {mode})\n{then}\n"
    code += "print(flush=True); time.sleep(200)"
    assert ddl.start_command(sys.executable, "-c", code).stdout.readline()


@pytest.mark.parametrize("mode", ["'r'", "'r+'"])
def test_a_shard_that_another_process_holds_open_is_read(ddl, tmp_path, shards, mode):
    hold_open(ddl, tmp_path / "shards" / "node-1.h5", mode)
    assert open_shard(tmp_path / "shards" / "node-1.h5").count == 200


def test_a_new_format_shard_is_read_only_if_its_writer_allows_readers(ddl, tmp_path):
    fill = "file['Y'] = [[1, 2]]; file.flush()"
    hold_open(ddl, tmp_path / "shared.h5", "'w', libver='latest'", f"{fill}; file.swmr_mode = True")
    hold_open(ddl, tmp_path / "private.h5", "'w', libver='latest'", fill)
    assert open_shard(tmp_path / "shared.h5").count == 1
    with pytest.raises(InputError, match="close it in the other program"):
        open_shard(tmp_path / "private.h5")


def test_a_signal_during_start_up_stops_the_run_at_its_first_iteration(ddl, tmp_path):
    def is_listening():
        caught = Path(f"/proc/{job.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
        return int(caught, 16) >> signal.SIGUSR1 - 1 & 1

    job = ddl.start("run", *arguments(tmp_path))
    wait_for(is_listening, job, pause=0.001)
    job.send_signal(signal.SIGUSR1)
    assert "stopped after iteration 1;" in ddl.finish(job, status=75).stderr
    assert resume(tmp_path) == 0
    assert has_unbroken_bits(tmp_path)
