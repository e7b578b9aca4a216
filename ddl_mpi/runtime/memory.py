"""How much memory this process may use, and what is not worth searching for garbage."""

import gc
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager

from ddl_mpi.runtime import cgroups


def machine_memory() -> int:
    """The least of the host's memory, the cgroup's limit (`sbatch --mem`, a container) and `ulimit`'s."""
    host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    groups = cgroups.limits("memory", ["memory.max"], ["memory.high"], ["memory.limit_in_bytes"])
    caps = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min([host, *(limit for (limit,) in groups), *(cap for cap in caps if cap > 0)])


@contextmanager
def lasting_objects() -> Iterator[None]:
    """For a command's imports: the garbage collector does not search what the block makes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > 10_000:  # or the imports had been done, and what exists is the caller's
            gc.freeze()
        if was_enabled:
            gc.enable()
