"""What the benchmarks share: arguments, timing, peak memory and saved tables."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from threadpoolctl import threadpool_limits

from benchmarks.program import LAUNCHER_SETTINGS, PATH

RESULTS = Path(__file__).parent / "results"
_STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:], stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


def arguments(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="folder of public data sets; see docs/benchmarks.md")
    return parser


def best_time(work: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    """The shortest wall time of several calls, and the last call's result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure_command(command: Sequence[Any], **options: Any) -> tuple[float, float]:
    """Wall seconds of a command that must succeed, and the peak megabytes of its largest process."""
    # A child inherits its parent's peak memory, so a small process stands between.
    words = [sys.executable, "-S", "-c", _STOPWATCH, *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    seconds, kilobytes = map(float, done.stdout.split())
    return seconds, kilobytes / 1024


def on_one_core() -> None:
    """A job takes every core that its process may use, whatever `coding_threads` says."""
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


@cache
def _workers() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), get_context("spawn"), _use_one_thread)


def _use_one_thread() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)


def over_seeds(work: Callable[[str], Any], keys: str, seeds: Iterable[int]) -> list[Any]:
    """One process per core, so for results that are not timed."""
    return list(_workers().map(work, (f"{keys} seed={seed}" for seed in seeds)))


def mpirun(ranks: int) -> list[str]:
    """The start of a command for this environment's launcher, allowed as root and on too few cores."""
    settings = [f"{name}={value}" for name, value in LAUNCHER_SETTINGS.items()]
    return ["env", *settings, f"PATH={PATH}", "mpirun", "-n", str(ranks)]


def synthetic_run(keys: str) -> Any:
    """The result of Experiment 1 in this process, with keys changed as by --set."""
    from ddl_mpi.config.parsing import parse_assignments, parse_config
    from ddl_mpi.runs.learning import learn

    return learn(parse_config(parse_assignments(["data.source=synthetic", *keys.split()])))


def synthetic_summary(keys: str) -> dict[str, Any]:
    return synthetic_run(f"observe=false {keys}").summary


def publish(name: str, rows: list[dict[str, Any]]) -> None:
    """Print a table, and save it as results/NAME.json."""
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1, default=float))
    columns = list(dict.fromkeys(key for row in rows for key in row))
    table = Table(*columns, title=name)
    for row in rows:
        cells = (row.get(column, "") for column in columns)
        table.add_row(*(Text(f"{cell:.4g}" if isinstance(cell, float) else str(cell)) for cell in cells))
    Console(width=170).print(table)
