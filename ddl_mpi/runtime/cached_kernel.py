"""Kernels with a disk cache of our own. Only this module and `machine_code` build on numba's internals.

numba's own cache lets every rank compile at once, fails on a read-only install or a damaged file, and
misses changes in the files that a kernel calls into. Here one checksummed file holds one signature.
"""

import fcntl
import hashlib
import inspect
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import compiler, serialize, sigutils
from numba.core.caching import NullCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.extending import _Intrinsic
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys

from ddl_mpi import __version__
from ddl_mpi.runtime import interrupts
from ddl_mpi.runtime.jit_cache import cache_folder, config, folders, is_safe, is_safe_folder
from ddl_mpi.runtime.machine_code import MachineCode

_FORMAT = 2
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_POLL_SECONDS = 0.05


class CachedKernel(CPUDispatcher):
    def __init__(self, py_func: Callable[..., Any], locals: Any = None, targetoptions: Any = None) -> None:
        super().__init__(py_func, locals or {}, targetoptions)
        self._cache = KernelCache(py_func, targetoptions)
        self._loaded: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def _compile_for_args(self: Any, *args: Any, **keywords: Any) -> Any:
        """A call from Python needs only machine code. Another kernel's call goes through `compile`."""
        with interrupts.never_lost(), global_compiler_lock:
            kinds = tuple(map(self.typeof_pyval, args))
            self._types_active_call.clear()
            if kinds in self._loaded:  # by another thread
                return self._loaded[kinds]
            if kinds not in self.overloads and (function := self._cache.load(kinds, self.targetctx)):
                self._insert([kind._code for kind in kinds], function, False)
                self._loaded[kinds] = function
                self._cache_hits[kinds] += 1
                return function
        return super()._compile_for_args(*args, **keywords)  # type: ignore[misc]

    def add_overload(self, cres: Any) -> None:
        if (kinds := tuple(cres.signature.args)) in self._loaded:
            self.overloads[kinds] = cres
        else:
            super().add_overload(cres)

    def compile(self, sig: Any) -> Any:
        with interrupts.never_lost(), global_compiler_lock, self._cache.turn(sig, self.targetctx):
            return super().compile(sig)


class KernelCache(NullCache):
    """Stands in for a numba dispatcher's cache. When the disk fails it, the kernel is compiled instead."""

    patience = 60.0  # seconds to wait for another process's compilation

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        self._function = function
        self._options = {
            key: sorted(value) if isinstance(value, set) else value for key, value in options.items()
        }
        self._source = Path(inspect.getfile(function))
        # Read now: the file may be edited between this import and the first call.
        _source_digest(self._source)

    @contextmanager
    def turn(self, signature: Any, context: Any) -> Iterator[None]:
        """Wait until the entry exists or this process is the one to compile it."""
        name = self._name(signature, context.codegen())
        with ExitStack() as held:
            if self._read(name) is None and (folder := cache_folder(self._source)):
                # Where locks are unsupported, everybody compiles.
                with suppress(OSError):
                    lock = held.enter_context((folder / f"{name}.lock").open("ab"))
                    deadline = time.monotonic() + KernelCache.patience
                    while not _try_lock(lock.fileno()) and self._read(name) is None:
                        if time.monotonic() > deadline:
                            KernelCache.patience = 0  # the holder is stuck; do not wait for it again
                            break
                        time.sleep(_POLL_SECONDS)
            yield

    def load(self, signature: Any, context: Any) -> Callable[..., Any] | None:
        payload = self._read(self._name(signature, context.codegen()))
        module = sys.modules.get(self._function.__module__)
        return pickle.loads(payload)[0].load(module, self._function.__name__) if payload and module else None

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        payload = self._read(self._name(sig, target_context.codegen()))
        if payload is None:
            return None
        # Running needs only numba's runtime. Refreshing the whole context would import scipy.linalg too.
        rtsys.initialize(target_context)
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(pickle.loads(payload)[1]))

    def save_overload(self, sig: Any, cres: Any) -> None:
        folder = cache_folder(self._source)
        if folder is None or cres.library.has_dynamic_globals or _source_digest(self._source) is None:
            return
        name = self._name(sig, cres.codegen)
        payload = serialize.dumps((MachineCode.of(cres), serialize.dumps(cres._reduce())))
        with suppress(OSError):
            draft = folder / f".{name}"  # reused after a kill; two writers at once only spoil the checksum
            draft.write_bytes(self._checksum(name, payload) + payload)
            draft.chmod(0o644)
            draft.replace(folder / name)

    def _name(self, signature: Any, codegen: Any) -> str:
        function = self._function
        identity = (
            (_FORMAT, __version__, sys.implementation.cache_tag),
            (numba.__version__, llvmlite.__version__, np.__version__),
            (codegen.magic_tuple(), config.BOUNDSCHECK, self._options),
            (str(self._source), sigutils.normalize_signature(signature)[0]),
            [serialize.dumps(cell.cell_contents) for cell in function.__closure__ or ()],
        )
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:24]
        return f"{self._source.stem}.{function.__qualname__}-{digest}"

    def _checksum(self, name: str, payload: bytes) -> bytes:
        """Covers the sources too, so that a stale entry is replaced like a damaged one."""
        sources = [_source_digest(path) for path in _sources(self._function)]
        return hashlib.sha256(repr((name, sources)).encode() + payload).digest()

    def _read(self, name: str) -> bytes | None:
        for folder in folders(self._source):
            with suppress(OSError):
                if not is_safe_folder(folder):
                    continue
                with (folder / name).open("rb") as file:
                    # The open file is checked too, in case the folder was swapped meanwhile.
                    if not is_safe(os.fstat(file.fileno())):
                        continue
                    checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == self._checksum(name, payload):
                    return payload
        return None


def _try_lock(descriptor: int) -> bool:
    """The system frees this lock when its holder dies."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@cache
def _source_digest(path: Path) -> str | None:
    """None for a function that has no file, such as one typed at the prompt."""
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError:
        return None


def _sources(function: Callable[..., Any]) -> list[Path]:
    """The files of `function` and of every kernel or intrinsic that its module can reach."""
    seen: set[str] = set()
    waiting = [function]
    while waiting:
        current = waiting.pop()
        if current.__code__.co_filename not in seen:
            seen.add(current.__code__.co_filename)
            names = list(current.__globals__.values())
            waiting += [
                inspect.unwrap(value)
                for value in names
                if type(value) in (CachedKernel, CPUDispatcher, _Intrinsic)
            ]
    return [Path(name) for name in sorted(seen)]
