"""Work that holds Python's lock, such as drawing, spread over copies of this process."""

import itertools
import mmap
import multiprocessing
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from ddl_mpi.runtime.launcher import launch
from ddl_mpi.runtime.threads import usable_cores

_MOST_PROCESSES = 4


def forked_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, in no fixed order. Only results are pickled, and other effects are lost.

    Whatever a copy fails at is done again here, so errors are raised as they would be without copies.
    """
    # A copy would inherit the locks of other threads, and MPI's connections.
    is_safe = threading.active_count() == 1 and not (launch() or multiprocessing.parent_process())
    count = max(1, min(usable_cores(), _MOST_PROCESSES, len(items))) if is_safe else 1
    context, pipes = multiprocessing.get_context("fork"), []
    waiting = dict(enumerate(items))
    with ExitStack() as cleanup:
        taken = cleanup.enter_context(mmap.mmap(-1, len(items) + 1))  # a map cannot be empty

        def take_turns() -> Iterator[tuple[int, Result]]:
            """There is no lock that a killed copy could keep. At worst, an item is done twice."""
            for place, item in enumerate(items):
                if not taken[place]:
                    taken[place] = True
                    yield place, function(item)

        for _ in range(count - 1):
            receiver, sender = context.Pipe(duplex=False)
            pipes.append(cleanup.enter_context(receiver))
            copy = context.Process(target=_serve, args=(take_turns(), receiver, sender), daemon=True)
            with sender, suppress(OSError):
                copy.start()
                cleanup.callback(copy.join)
                cleanup.callback(copy.kill)
        for place, result in itertools.chain(take_turns(), *map(_received, pipes)):
            if place in waiting:
                yield waiting.pop(place), result
    yield from ((item, function(item)) for item in waiting.values())


def _received(pipe: Connection) -> Iterator[Any]:
    with suppress(EOFError, OSError):
        yield from pipe.recv()


def _serve(results: Iterator[Any], theirs: Connection, own: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its copies
    theirs.close()  # so that sending fails once the parent has died
    with suppress(Exception):
        own.send(list(results))
