"""The files that a job reads, which it must never replace or delete.

Python tells an audit hook of every file that it opens, so readers and commands need not declare theirs.
HDF5 opens files behind Python's back, and those are passed to `note`.
"""

import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ddl_mpi.errors import InputError

SHARD_INDEX_NAME = "shards.json"
SHARD_NAME_PATTERN = re.compile(r"node-\d+\.h5")


@dataclass
class _Record:
    seen: set[Path] = field(default_factory=set)
    unshared: list[Path] = field(default_factory=list)
    """Those that the other ranks have not been told of."""
    unexamined: list[Path] = field(default_factory=list)
    by_inode: dict[tuple[int, int], Path] = field(default_factory=dict)
    marks: set[bytes] = field(default_factory=set)
    """Of the other ranks' inputs, whose names are their own business."""
    directory_suffixes: dict[str, set[str]] = field(default_factory=dict)
    """By a directory's real path: the endings that make a file in it an input."""


_record: ContextVar[_Record | None] = ContextVar("input_files", default=None)


@contextmanager
def _using(record: _Record | None) -> Iterator[None]:
    token = _record.set(record)
    try:
        yield
    finally:
        _record.reset(token)


@contextmanager
def protected() -> Iterator[None]:
    """The span of one job. Inside another, it is a part of that one."""
    _listen()
    with _using(_record.get() or _Record()):
        yield


def reading_own_output() -> AbstractContextManager[None]:
    """For looking at an earlier output, which does not make it an input."""
    return _using(None)


@cache
def _listen() -> None:
    def hook(event: str, details: tuple[Any, ...]) -> None:
        if event == "open" and _record.get() and not isinstance(details[0], int):
            name = os.fsdecode(details[0])
            if not details[2] & (os.O_WRONLY | os.O_CREAT) and not name.endswith((".py", ".pyc")):
                note([Path(name)])

    sys.addaudithook(hook)


def note(paths: Iterable[Path]) -> None:
    if record := _record.get():
        new = {path.absolute() for path in paths} - record.seen
        record.seen |= new
        record.unexamined += new
        record.unshared += new


def note_directory(directory: Path, suffixes: Iterable[str]) -> None:
    """Record that every visible file in `directory` with one of the `suffixes` is an input."""
    if record := _record.get():
        record.directory_suffixes.setdefault(os.path.realpath(directory), set()).update(suffixes)


def note_marks(marks: Iterable[bytes]) -> None:
    if record := _record.get():
        record.marks.update(marks)


def _marks(path: Path) -> set[bytes]:
    """Digests by which another host knows the same file: under its real name, or unchanged under any."""
    with suppress(OSError, ValueError):
        status = path.stat()
        traits = os.path.realpath(path), (status.st_size, status.st_mtime_ns)
        return {hashlib.sha256(ascii((status.st_ino, trait)).encode()).digest() for trait in traits}
    return set()


def note_output(path: Path) -> None:
    """A file that the job itself has written is no input, even if the job then reads it."""
    if record := _record.get():
        record.seen.add(path.absolute())


@contextmanager
def sharing() -> Iterator[set[bytes]]:
    """Marks of the inputs to tell the other ranks of. They count as told unless the block fails."""
    unshared = (_record.get() or _Record()).unshared
    told = list(unshared)
    yield {mark for path in told for mark in _marks(path)}
    del unshared[: len(told)]


def refuse_changing(paths: Iterable[Path]) -> None:
    """Refuse to replace or delete any of `paths` that is an input, under whichever name or link.

    Likewise, reject a new file that would be an input next time.
    """
    record = _record.get() or _Record()
    for path in paths:
        if not os.path.lexists(path):
            _check_new_file(path, record)
        with suppress(OSError):
            inode = _inode(path)
            while record.unexamined:
                with suppress(OSError, ValueError):
                    name = record.unexamined.pop()
                    record.by_inode[_inode(name)] = name
            # Asked again, since the number of a deleted file is given to new ones.
            is_theirs = bool(record.marks and record.marks & _marks(path))
            if is_theirs or (inode in record.by_inode and _inode(record.by_inode[inode]) == inode):
                raise InputError(f"{path} is an input, and would be lost; choose another --out")


def _check_new_file(path: Path, record: _Record) -> None:
    name, directory = path.name.lower(), os.path.realpath(path.parent)
    if name.startswith("."):
        return
    is_foreign = name.endswith(".h5") and not SHARD_NAME_PATTERN.fullmatch(name)
    is_beside_shards = is_foreign and os.path.lexists(Path(directory, SHARD_INDEX_NAME))
    # The empty suffix marks a directory whose subdirectories are inputs.
    is_in_subdirectory = "" in record.directory_suffixes.get(str(Path(directory).parent), ())
    suffixes = tuple(filter(None, record.directory_suffixes.get(directory, ())))
    if is_beside_shards or is_in_subdirectory or name.endswith(suffixes):
        raise InputError(
            f"{path} would later be read as a shard or another input of its directory; "
            "write it to another directory"
        )


def _inode(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino
