"""Running a study's trials: on MPI ranks, or in worker processes. Each trial has one process."""

import multiprocessing
import signal
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

from ddl_mpi.errors import InputError, ReportedError, StoppedError
from ddl_mpi.runs.learning import learn
from ddl_mpi.runtime import stop_signal
from ddl_mpi.runtime.threads import usable_cores
from ddl_mpi.runtime.world import World
from ddl_mpi.studies.method_code import find_changed_file
from ddl_mpi.studies.plan import METHOD, Plan, Trial
from ddl_mpi.studies.store import PLAN_FILE, Claims, Failure, StudyFolder
from ddl_mpi.training.loop import Report

_SECONDS_BETWEEN_LOOKS = 0.5


class Part(NamedTuple):
    number: int = 0
    total: int = 1

    def of(self, plan: Plan) -> list[Trial]:
        """Dealt setting by setting, so that every part gets its share of the slow ones."""
        trials = plan.trials()
        settings = len(trials) // len(plan.seeds)
        dealt = (seed * settings + setting for setting in range(settings) for seed in range(len(plan.seeds)))
        return [trials[place] for place in sorted(list(dealt)[self.number :: self.total])]


WHOLE = Part()


class _Alone(World):
    """The world of one trial, which shares the cores with other trials."""

    def __init__(self, sharers: int) -> None:
        self._sharers = sharers

    def core_sharers(self) -> int:
        return self._sharers


def run_study(
    plan: Plan,
    folder: StudyFolder,
    world: World,
    *,
    part: Part = WHOLE,
    jobs: int | None = None,
    overwrite: bool = False,
    report: Report | None = None,
) -> bool:
    """Run the part's unfinished trials. False if a signal stopped that. Every rank must call this."""
    trials = part.of(plan)

    def prepare() -> tuple[Path, list[Trial]]:
        folder.adopt(plan, overwrite, is_whole=part is WHOLE)
        outdated = Counter(trial.setting.levels[METHOD] for trial in folder.find_outdated(plan.trials()))
        for method, count in outdated.items():
            scope = "" if part is WHOLE else " in their parts"
            print(f"{count} trials of {method} were not run with its current code, and run again{scope}.")
        return folder.path, folder.reopen(trials)

    folder.path, waiting = world.on_root(prepare)
    names = {trial.name for trial in trials}

    def tell() -> None:
        if report and world.is_root:
            failed = len(names & folder.failed())
            report(len(names & folder.finished()) + failed, len(names), f"{failed} failed" if failed else "")

    with world.together():
        if not (folder.path / PLAN_FILE).exists():
            raise InputError(f"rank {world.rank} cannot see {folder.path}; the ranks must share that folder")
    sharers = world.core_sharers()
    with world.together(), folder.claims() as claims, suppress(StoppedError):
        if world.size > 1:
            _run_on_rank(waiting, folder, claims, world, sharers, _seldom(tell))
        else:
            _run_in_workers(waiting, folder, claims, min(jobs or usable_cores(), len(waiting)), _seldom(tell))
    if waiting:
        tell()
    world.on_root(lambda: folder.conclude(plan))
    return not any(world.allgather(stop_signal.received()))


def _seldom(action: Callable[[], None]) -> Callable[[], None]:
    """Listing a folder of many trials takes time, so do it for at most a fiftieth of the time."""
    due = 0.0

    def perhaps() -> None:
        nonlocal due
        if (start := time.monotonic()) >= due:
            action()
            due = start + 50 * (time.monotonic() - start)

    return perhaps


def _check_signal() -> None:
    if stop_signal.received():
        raise StoppedError


def _check_method_code(trial: Trial) -> None:
    """A worker imports the method after the plan is made, and must not store other code's result under it."""
    if path := find_changed_file(trial.setting.code_files):
        raise ReportedError(f"{path} changed while the study was running; run the same command again")


def attempt(
    trial: Trial, folder: StudyFolder, sharers: int = 1, check: Callable[[], None] = _check_signal
) -> None:
    """Store the trial's result, or why it failed. `check` may raise `StoppedError` after any iteration."""
    check()
    folder.start(trial)
    began = time.process_time()
    try:
        _check_method_code(trial)
        result = learn(trial.config(), world=_Alone(sharers), report=lambda *_: check())
        _check_method_code(trial)  # a function may have imported a module since
    except StoppedError:
        raise
    except ReportedError as error:
        folder.fail(trial, Failure(str(error), isinstance(error, InputError)))
    except (Exception, SystemExit) as error:
        folder.fail(trial, Failure(f"{type(error).__name__}: {error}", trace=traceback.format_exc()))
    else:
        folder.save(trial, result, time.process_time() - began)


def _run_on_rank(
    trials: list[Trial],
    folder: StudyFolder,
    claims: Claims,
    world: World,
    sharers: int,
    tell: Callable[[], None],
) -> None:
    """A rank runs its own share, and then takes the others' trials from the far end."""
    own = trials[world.rank :: world.size]
    for trial in [*own, *reversed(trials)]:
        if claims.take(trial):
            attempt(trial, folder, sharers)
            claims.release(trial)
            tell()


class _Worker:
    """A process for trials, so that one that crashes or runs out of memory takes no others with it."""

    def __init__(self, folder: StudyFolder, sharers: int) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, folder, sharers), daemon=True)
        self.process.start()
        theirs.close()

    def end(self) -> None:
        self.process.kill()
        self.process.join()
        self.pipe.close()


def _serve(pipe: Connection, folder: StudyFolder, sharers: int) -> None:
    for number in (signal.SIGINT, signal.SIGUSR1):  # the parent decides what they mean
        signal.signal(number, signal.SIG_IGN)

    def check() -> None:
        if pipe.poll():  # during a trial, only the parent's death makes the pipe readable
            raise StoppedError

    with suppress(EOFError, OSError, StoppedError):
        while True:
            try:
                attempt(pipe.recv(), folder, sharers, check)
            except StoppedError:
                raise
            except ReportedError as error:
                pipe.send(error)
            else:
                pipe.send(None)


def _run_in_workers(
    trials: list[Trial], folder: StudyFolder, claims: Claims, jobs: int, tell: Callable[[], None]
) -> None:
    queue: Iterator[Trial] = (trial for trial in trials if claims.take(trial))
    idle: list[_Worker] = []
    busy: dict[_Worker, Trial] = {}
    try:
        while True:
            while len(busy) < jobs and (trial := next(queue, None)):
                worker = idle.pop() if idle else _Worker(folder, usable_cores())
                busy[worker] = trial
                with suppress(BrokenPipeError):  # a dead worker shows below
                    worker.pipe.send(trial)
            if not busy:
                return
            ready = wait([worker.pipe for worker in busy], _SECONDS_BETWEEN_LOOKS)
            _check_signal()
            for worker in [worker for worker in busy if worker.pipe in ready]:
                trial = busy.pop(worker)
                if _collect(worker, trial, folder):
                    idle.append(worker)
                claims.release(trial)
                tell()
    finally:
        for worker in [*idle, *busy]:
            worker.end()


def _collect(worker: _Worker, trial: Trial, folder: StudyFolder) -> bool:
    """Take a worker's answer. False if it has died instead."""
    try:
        error = worker.pipe.recv()
    except EOFError, ConnectionError:
        worker.process.join(_SECONDS_BETWEEN_LOOKS)
        worker.end()
        status = worker.process.exitcode or 0
        how = f"on {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        hint = "; it may have run out of memory" if status == -signal.SIGKILL else ""
        if not folder.is_settled(trial):
            folder.fail(trial, Failure(f"the trial's process ended {how}{hint}"))
        return False
    if error:  # the folder cannot be written, so no later trial would fare better
        worker.end()
        raise error
    return True
