"""How every numba kernel of the package is compiled."""

import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

import numba
from numba.core import event

from ddl_mpi.errors import InputError
from ddl_mpi.runtime.jit_cache import config

# Our own cache builds on numba's internals, and is used with the version that it is known to suit.
HAS_OWN_CACHE = numba.version_info.short == (0, 68)

_OPTIONS: dict[str, Any] = {
    "nopython": True,
    "nogil": True,
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}
# Sums may be reordered so that they vectorise. NaN and infinity keep their meaning. The compiler then orders
# each copy of a function in its own way, and a call reaches whichever copy the process loaded first, which
# depends on what the cache held. Inlined, with all that it calls, a kernel always runs its own copy.
_FAST = {"fastmath": {"reassoc", "contract", "nsz", "arcp"}, "forceinline": True}


class _Stopwatch(event.Listener):
    """Times numba's outermost compiler lock, which covers loading and waiting for another process too."""

    seconds, _depth = 0.0, 0

    def on_start(self, _: Any) -> None:
        if not self._depth:
            self._began = time.perf_counter()
        self._depth += 1

    def on_end(self, _: Any) -> None:
        self._depth -= 1
        if not self._depth:
            self.seconds += time.perf_counter() - self._began


class _Announcer(event.Listener):
    """Says what is being compiled, once for each module whose kernels are called from Python."""

    def __init__(self) -> None:
        self._named: set[str] = set()
        self._depth = 0

    def on_start(self, started: Any) -> None:
        module = started.data["dispatcher"].py_func.__module__
        if not self._depth and module.startswith("ddl_mpi.") and module not in self._named:
            advice = "" if self._named else "; `ddl-mpi doctor --compile` does all such work in advance"
            logging.getLogger("ddl_mpi").warning("ddl-mpi: compiling %s for this processor%s", module, advice)
            self._named.add(module)
        self._depth += 1

    def on_end(self, _: Any) -> None:
        self._depth -= 1


_stopwatch = _Stopwatch()
event.register("numba:compile", _Announcer())
event.register("numba:compiler_lock", _stopwatch)


def loading_seconds() -> float:
    """The time that this process has spent on compiling kernels, or on loading them."""
    return _stopwatch.seconds


def _refuse_without_jit(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "NUMBA_DISABLE_JIT is set, but the kernels use vector instructions that plain Python lacks; unset it"
    )


def _compiled(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    if config.DISABLE_JIT:
        return _refuse_without_jit
    if HAS_OWN_CACHE:
        from ddl_mpi.runtime.cached_kernel import CachedKernel

        return CachedKernel(function, targetoptions=_OPTIONS | options)
    try:
        return numba.jit(cache=True, **_OPTIONS, **options)(function)
    except RuntimeError:  # numba found no folder that it can write
        return numba.jit(**_OPTIONS, **options)(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on first use, and keep the machine code on disk."""
    return _compiled(function, _FAST)


def exact_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose arithmetic stays in the written order, so that it rounds alike wherever data lies."""
    return _compiled(function, {"fastmath": False})


def inlined(function: Callable[..., Any]) -> Any:
    """A part of an exact kernel. It cannot be called from Python, and is cached with its callers."""
    options: dict[str, Any] = _OPTIONS | {"fastmath": False, "forceinline": True, "no_cpython_wrapper": True}
    return numba.jit(**options)(function)
