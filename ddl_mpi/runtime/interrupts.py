"""Ctrl-C that can be neither lost nor badly timed.

Python drops a KeyboardInterrupt that is raised in a finaliser or in a callback from C, and numba and h5py
run many of both. Some libraries turn it into another error.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SECONDS_BETWEEN_TRIES = 0.1

_pressed = False


def _handle(number: int, handler: Any, restore: ExitStack) -> None:
    """Handlers belong to the main thread, and one that was not set from Python could not be put back."""
    if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is not None:
        restore.callback(signal.signal, number, signal.signal(number, handler))


@contextmanager
def never_lost() -> Iterator[None]:
    """After Ctrl-C the block ends in a KeyboardInterrupt, which is raised again until it gets through."""
    global _pressed

    def press(*_: object) -> None:
        global _pressed
        if not _pressed:
            _pressed = True
            _handle(signal.SIGALRM, insist, restore)
            restore.callback(signal.setitimer, signal.ITIMER_REAL, 0)
            signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_TRIES)
        raise KeyboardInterrupt

    def insist(*_: object) -> None:
        if sys.exception() is None:  # or else a clean-up is under way
            raise KeyboardInterrupt

    is_outermost = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with ExitStack() as restore:
        if is_outermost:
            _handle(signal.SIGINT, press, restore)
        try:
            yield
        finally:
            if _pressed:
                _pressed = not is_outermost
                if not isinstance(sys.exception(), KeyboardInterrupt):
                    raise KeyboardInterrupt


@contextmanager
def postponed() -> Iterator[None]:
    """Ctrl-C and SIGTERM take effect after the block, which must be short."""
    arrived: list[int] = []
    try:
        with ExitStack() as restore:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM):
                _handle(number, lambda number, _: arrived.append(number), restore)
            yield
    finally:
        for late in arrived:
            signal.raise_signal(late)
