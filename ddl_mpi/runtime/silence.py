"""Naming the ranks that keep the others waiting. MPI itself waits for ever, and says nothing."""

import atexit
import sys
import threading
import time
from contextlib import suppress
from typing import Any

SECONDS = 60.0
_LOOKS = 12  # in that time


class Watch:
    """Enter it around each call that waits for other ranks.

    A thread tells the first and the last rank when its own rank has been waiting for a while. Once they have
    waited for a minute themselves, they name the ranks that have not said so. A healthy job sends nothing.
    """

    def __init__(self) -> None:
        self._since: float | None = None
        self._thread: threading.Thread | None = None
        self._ended = threading.Event()

    def __enter__(self) -> None:
        self._since = time.monotonic()

    def __exit__(self, *_: object) -> None:
        self._since = None

    def start(self, communicator: Any, names: list[str]) -> None:
        """`names` describes each rank of the communicator."""
        self._ended.clear()
        self._thread = threading.Thread(target=self._watch, args=(communicator, names), daemon=True)
        self._thread.start()
        atexit.register(self.stop)  # before MPI ends

    def stop(self) -> None:
        if self._thread:
            self._ended.set()
            self._thread.join()
            self._thread = None
            atexit.unregister(self.stop)

    def _watch(self, communicator: Any, names: list[str]) -> None:
        rank, size, pause = communicator.rank, communicator.size, SECONDS / _LOOKS
        heard, reported = [0.0] * size, None
        with suppress(RuntimeError):  # an MPI error, which the main thread meets too
            while not self._ended.wait(pause):
                since, now = self._since, time.monotonic()
                while message := communicator.improbe():
                    heard[message.recv()] = now
                if since is None or now - since < SECONDS / 2:
                    continue
                heard[rank] = now
                for watcher in {0, size - 1} - {rank}:
                    communicator.isend(rank, watcher).Free()
                silent = [other for other in range(size) if now - heard[other] > SECONDS / 3]
                speaks = rank == (size - 1 if 0 in silent else 0)
                if silent and speaks and now - since > SECONDS and reported != since:
                    reported = since
                    _say([names[other] for other in silent], now - since)


def _say(names: list[str], seconds: float) -> None:
    shown = ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
    with suppress(OSError):
        message = f"ddl-mpi: still waiting for {shown}, silent for {seconds:.0f} s: busy, stopped or stuck"
        print(message, file=sys.stderr, flush=True)
