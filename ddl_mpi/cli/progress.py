"""Progress from one rank, on standard error: a bar on a terminal, plain lines in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from ddl_mpi.runtime.world import World

_SECONDS_BETWEEN_LINES = 5.0


class Report(Protocol):
    def __call__(self, done: int, total: int, note: str = "") -> None: ...


@contextmanager
def progress(world: World, label: str) -> Iterator[Report]:
    if not world.is_root:
        yield lambda done, total, note="": None
    elif sys.stderr.isatty():
        yield from _bar(label)
    else:
        yield _lines(label)


def _bar(label: str) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    title, details = (
        TextColumn(text, markup=False) for text in ("{task.description}", "{task.fields[note]}")
    )
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), details)
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task(label, total=None, note="")

    def report(done: int, total: int, note: str = "") -> None:
        bar.update(task, completed=done, total=total, note=note)
        bar.start()  # not before: its thread would keep the work from forking

    try:
        yield report
    finally:
        bar.stop()


def _lines(label: str) -> Report:
    last_time, last_tenth = time.monotonic(), 0

    def report(done: int, total: int, note: str = "") -> None:
        nonlocal last_time, last_tenth
        tenth = 10 * done // max(total, 1)
        if tenth != last_tenth or time.monotonic() - last_time > _SECONDS_BETWEEN_LINES:
            last_time, last_tenth = time.monotonic(), tenth
            print(f"{label} {done}/{total}  {note}".rstrip(), file=sys.stderr, flush=True)

    return report
