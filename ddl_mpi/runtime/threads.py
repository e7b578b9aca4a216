"""Threads for coding: BLAS stays at one, and whole pieces of work go to a Python pool."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, lru_cache
from typing import Any

from ddl_mpi.runtime import cgroups
from ddl_mpi.runtime.launcher import launch, setting

_OWN_CORES = -1  # counted only if there is work for a second thread, as counting takes microseconds

_threads: ContextVar[int | None] = ContextVar("threads", default=None)


def usable_cores() -> int:
    """The cores that affinity, the cgroup's quota and OMP_NUM_THREADS leave to this process."""
    return min(limit for limit in (_affinity(0), _quota(), setting("OMP_NUM_THREADS")) if limit)


def own_cores() -> int:
    """`usable_cores()`, but 1 for an MPI rank that may share its cores with other ranks."""
    cores, launched = usable_cores(), launch()
    if launched is None:
        return cores
    if not launched.ranks_on_host:
        return min(cores, setting("SLURM_CPUS_PER_TASK") or 1)
    # Ranks that are bound to their own cores fit side by side into the launcher's.
    with suppress(OSError):
        if _affinity(0) * launched.ranks_on_host <= _affinity(os.getppid()):
            return cores
    return 1


@contextmanager
def coding_threads(count: int) -> Iterator[None]:
    """Hold BLAS at one thread, and let `parallel_map` use `count` threads, or as many as there are cores."""
    with _blas.held(), _Using(max(1, min(count, usable_cores()))):
        yield


def default_threads() -> AbstractContextManager[None]:
    """Let `parallel_map` use this process's own cores, unless a caller has chosen. BLAS is left alone."""
    return _Using(_threads.get() or _OWN_CORES)


def parallel_map[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """`[function(item) for item in items]`, on the threads of the enclosing `coding_threads`.

    A map inside a threaded map runs on its caller's thread. If items fail, the earliest one's error is
    raised, once no thread is at work any more.
    """
    work = list(items)
    count = _threads.get() or 1
    count = min(own_cores() if count == _OWN_CORES and len(work) > 1 else count, len(work))
    if count <= 1:
        return [function(item) for item in work]

    results: list[Any] = [None] * len(work)
    errors: dict[int, BaseException] = {}
    waiting = list(reversed(range(len(work))))

    def drain() -> None:
        with _Using(1), suppress(IndexError):  # from pop(), which is atomic
            while True:
                position = waiting.pop()
                try:
                    results[position] = function(work[position])
                except BaseException as error:
                    errors[position] = error
                    waiting.clear()

    helpers = [_pool().submit(copy_context().run, drain) for _ in range(count - 1)]
    try:
        drain()
    finally:
        waiting.clear()
        wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[min(errors)]
    return results


class _Using:
    def __init__(self, count: int) -> None:
        self._count = count

    def __enter__(self) -> None:
        self._token = _threads.set(self._count)

    def __exit__(self, *_: object) -> None:
        _threads.reset(self._token)


@cache
def _pool() -> ThreadPoolExecutor:
    # The caller works too, and threads start only when needed.
    return ThreadPoolExecutor(max(1, (os.cpu_count() or 1) - 1), "ddl-mpi")


class _BlasLimit:
    """BLAS settings belong to the process: the first holder lowers them, and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._limiter: Any = None

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._limiter = _blas_libraries(len(sys.modules)).limit(limits=1)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._limiter.restore_original_limits()


@lru_cache(maxsize=1)
def _blas_libraries(n_modules: int) -> Any:
    """The search takes milliseconds, so it is repeated only after an import, which may load a BLAS."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


def _affinity(process: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


@cache
def _quota() -> int | None:
    """Whole cores in the tightest CPU quota of this process's cgroup and its ancestors."""
    quotas = cgroups.limits("cpu", ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"])
    return min((max(1, quota // period) for quota, period in quotas), default=None)


_blas = _BlasLimit()
os.register_at_fork(after_in_child=_pool.cache_clear)  # a forked child has none of the pool's threads
