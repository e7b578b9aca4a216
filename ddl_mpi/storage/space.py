"""Refusing at once what would fill the disk."""

import shutil
from pathlib import Path

from ddl_mpi.errors import InputError


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(
        next(path for path in (folder, *folder.absolute().parents) if path.exists())
    ).free
    if size > free:
        raise InputError(
            f"writing {folder} needs {size / 1e9:,.1f} GB, but its disk has {free / 1e9:,.1f} GB"
        )
