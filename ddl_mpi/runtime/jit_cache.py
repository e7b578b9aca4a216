"""Where compiled kernels are kept. They are code, so only places that nobody else can write will do."""

import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba

config: Any = numba.config  # its settings are made at import, out of a type checker's sight


def folders(source: Path) -> Iterator[Path]:
    if config.CACHE_DIR:
        yield Path(config.CACHE_DIR, "ddl-mpi")
    else:
        yield source.parent / "__pycache__" / "kernels"
        with suppress(RuntimeError):  # a user without a home
            yield Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ddl-mpi")
    with suppress(FileNotFoundError):  # no temporary folder can be written
        yield Path(tempfile.gettempdir(), f"ddl-mpi-kernels-{os.geteuid()}")


def cache_folder(source: Path = Path(__file__)) -> Path | None:
    """Where the kernels of a source file are written, or None if there is no safe place."""
    for folder in folders(source):
        with suppress(OSError):
            folder.mkdir(mode=0o755, parents=True, exist_ok=True)
            if is_safe_folder(folder) and os.access(folder, os.W_OK):
                return folder
    return None


def is_safe(status: os.stat_result) -> bool:
    """An entry is code that will be run, so nobody but this user and root may be able to write it."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def is_safe_folder(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and is_safe(status)
