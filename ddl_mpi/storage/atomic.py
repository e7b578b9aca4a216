"""Writing and deleting files so that no crash, full disk or slip harms what is stored, or an input."""

import errno
import fcntl
import os
import re
import secrets
import socket
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

from ddl_mpi.errors import InputError, StorageError
from ddl_mpi.runtime import input_files, interrupts

PARTIAL = ".partial-"
"""How the name of an unfinished file begins."""

# Whether a process on another host is alive cannot be told, but none leaves its file alone for this long.
_SECONDS_UNTIL_ABANDONED = 24 * 3600

_held_back: ContextVar[dict[Path, Path] | None] = ContextVar("held_back", default=None)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """A temporary path to write to. It becomes `path` only when the block ends without an error."""
    temporary = path.with_name(f"{PARTIAL}{_host()}-{os.getpid()}-{secrets.token_hex(4)}-{path.name[-50:]}")
    input_files.refuse_changing([path])
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"cannot write {path}: it exists, and is not an ordinary file")
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep_once(path.parent.absolute())
        try:
            with interrupts.never_lost():
                yield temporary
            _flush(temporary)
        except BaseException:
            temporary.unlink(missing_ok=True)
            raise
    held_back = _held_back.get()
    if held_back is None:
        _publish({path: temporary})
    else:
        held_back[path] = temporary


@contextmanager
def all_or_none(obsolete: Iterable[Path] = (), index: Path | None = None) -> Iterator[None]:
    """Hold back the block's atomic writes until all have succeeded.

    Then the `obsolete` files go, and the new ones appear, each in their order. An `index` of the new
    files appears before all that, so that what a kill leaves cannot pass for complete.
    """
    files: dict[Path, Path] = {}
    token = _held_back.set(files)
    try:
        yield
    except BaseException:
        _drop(files.values())
        raise
    finally:
        _held_back.reset(token)
    _publish(files, obsolete, index)


def _publish(files: dict[Path, Path], obsolete: Iterable[Path] = (), index: Path | None = None) -> None:
    def rename(paths: Iterable[Path]) -> None:
        for path in paths:
            with writing(path):
                files[path].replace(path)
            input_files.note_output(path)

    try:
        obsolete = list(obsolete)
        input_files.refuse_changing([*files, *obsolete])
        with interrupts.postponed():
            rename(path for path in files if path == index)
            _drop(obsolete)
            rename(path for path in files if path != index)
    except BaseException:
        _drop(files.values())
        raise
    for folder in {path.parent for path in files}:
        with suppress(OSError):  # some network file systems cannot flush a folder
            _flush(folder)


def discard(paths: Iterable[Path]) -> None:
    """Delete stored files in their order, or none if one of them is an input."""
    paths = list(paths)
    input_files.refuse_changing(paths)
    _drop(paths)


def _drop(paths: Iterable[Path]) -> None:
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)


@cache
def _host() -> str:
    """Differs wherever process numbers mean something else, as they do in a container."""
    space = Path("/proc/self/ns/pid")
    return f"{zlib.crc32(f'{socket.gethostname()} {space.exists() and space.stat().st_ino}'.encode()):08x}"


def sweep(folder: Path) -> None:
    """Delete the unfinished files that killed processes have left."""
    for path in folder.glob(f"{PARTIAL}{'[0-9a-f]' * 8}-*"):
        with suppress(OSError):
            owner = re.match(rf"{PARTIAL}{_host()}-(\d{{1,9}})-", path.name)
            if (
                _is_dead(int(owner[1]))
                if owner
                else time.time() - path.stat().st_mtime > _SECONDS_UNTIL_ABANDONED
            ):
                path.unlink()


_sweep_once = cache(sweep)


def _is_dead(process: int) -> bool:
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise StorageError(f"cannot write {path}: {reason}") from error


def _flush(path: Path) -> None:
    with input_files.reading_own_output():
        descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def refuse_overwrite(path: Path, overwrite: bool = False) -> None:
    """Refuse, before any work, an output that is an input, or that exists and was not to be replaced."""
    input_files.refuse_changing([path])
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists already; choose another name, or pass --overwrite")


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold `folder` against other runs. If this creates it and nothing is stored, it goes again.

    The lock ends with the process, however that ends.
    """
    path = folder / ".lock"
    try:
        is_new = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    except OSError as error:
        raise InputError(f"cannot use {folder} as the output folder: {error.strerror}") from error
    with lock:
        if not _take_lock(lock.fileno(), path):
            raise InputError(f"another run is using {folder}; wait for it, or choose another folder")
        try:
            sweep(folder)
            yield
        finally:
            with suppress(OSError):
                path.unlink()
                if is_new:
                    folder.rmdir()


def _take_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Its last holder may have removed the file since it was opened.
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except BlockingIOError, FileNotFoundError:
        return False
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            return True  # some cluster file systems are mounted without locks
        raise
