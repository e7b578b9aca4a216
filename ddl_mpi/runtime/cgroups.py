"""The control groups through which SLURM and containers limit a process, in versions 1 and 2."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def limits(controller: str, *layouts: list[str]) -> Iterator[list[int]]:
    """The numbers in each list of files, for this process's group and its ancestors, where a limit is set."""
    folders = []
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders += [_ROOT / controllers / level for level in (group, *group.parents)]
    for folder in folders:
        for files in layouts:
            with suppress(OSError):
                words = " ".join((folder / file).read_text() for file in files).split()
                if words and all(map(str.isdecimal, words)):  # not "max" or -1
                    yield list(map(int, words))
