import os
import threading

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from ddl_mpi.runtime import cgroups, threads
from ddl_mpi.runtime.threads import coding_threads, default_threads, own_cores, parallel_map, usable_cores


@pytest.fixture(autouse=True)
def machine(monkeypatch, tmp_path):
    """Eight cores of a launcher's 32, with no quota and no launcher in sight."""
    for name in [name for name in os.environ if name.startswith(("OMP", "PMI", "MPI_", "SLURM"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(32 if process else 8), raising=False)
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    threads._quota.cache_clear()
    yield
    threads._quota.cache_clear()


def meet(function=lambda: None):
    """Ends only if two threads work at once."""
    barrier = threading.Barrier(2, timeout=30)
    return parallel_map(lambda _: (barrier.wait(), function())[1], range(2))


def workers():
    return set(parallel_map(lambda _: threading.Event().wait(0.001) or threading.get_ident(), range(20)))


@pytest.mark.parametrize(("setting", "cores"), [("3", 3), ("2,4", 2), ("99", 8), ("0", 8), ("", 8), ("x", 8)])
def test_omp_num_threads_is_a_cap(monkeypatch, setting, cores):
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({"membership": "0::/a/b\n", "a/b/cpu.max": "max 100000\n", "a/cpu.max": "350000 100000\n"}, 3),
        ({"membership": "0::/\n", "cpu.max": "50000 100000\n"}, 1),
        (
            {
                "membership": "3:cpu,cpuacct:/job\n",
                "cpu,cpuacct/cpu.cfs_quota_us": "200\n",
                "cpu,cpuacct/cpu.cfs_period_us": "100\n",
            },
            2,
        ),
        ({"membership": "3:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100\n"}, 8),
    ],
)
def test_the_tightest_cgroup_quota_counts(tmp_path, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores() == cores


@pytest.mark.parametrize(
    ("environment", "cores"),
    [
        ({}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "5"}, 1),
        ({"MPI_LOCALNRANKS": "30"}, 1),
        ({"PMI_SIZE": "2"}, 1),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_CPUS_PER_TASK": "4"}, 4),
    ],
)
def test_ranks_that_may_share_cores_get_one_thread(monkeypatch, environment, cores):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert own_cores() == cores


def test_threads_are_used_only_when_asked_for_and_available(monkeypatch):
    alone = {threading.get_ident()}
    assert workers() == alone
    with default_threads():
        assert len(set(meet(threading.get_ident))) == 2
    with coding_threads(1), default_threads():
        assert workers() == alone
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with coding_threads(8):
        assert workers() == alone


def test_nested_maps_keep_order_and_add_no_threads():
    with coding_threads(2):
        table = parallel_map(lambda row: parallel_map(lambda column: (row, column), range(5)), range(7))
        assert [len(inner) for inner in meet(workers)] == [1, 1]
        parallel_map(lambda _: meet(), ["a lone item leaves the threads to the map inside it"])
    assert table == [[(row, column) for column in range(5)] for row in range(7)]


def test_the_earliest_error_is_raised():
    with coding_threads(2), pytest.raises(IndexError, match=r"^5$"):
        parallel_map(lambda item: item < 5 or fail(item), range(100))


def fail(item):
    raise IndexError(item)


def test_helpers_share_the_callers_numpy_error_state():
    with coding_threads(2), np.errstate(over="raise"):
        assert meet(lambda: np.geterr()["over"]) == ["raise", "raise"]


def test_blas_is_held_until_the_outermost_context_ends():
    def counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with threadpool_limits(2, "blas"):
        before = counts()
        with pytest.raises(IndexError), coding_threads(2):
            with coding_threads(1):
                pass
            assert counts() <= {1}
            fail(0)
        assert counts() == before
