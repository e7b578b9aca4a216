"""A study's folder: its plan, and one file per trial. Many processes may use it at once."""

import errno
import fcntl
import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.runs.folder import is_signed
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.store import load_packed_model, load_run, save_result
from ddl_mpi.runtime import input_files
from ddl_mpi.storage.atomic import discard, sweep, write_text
from ddl_mpi.storage.replacement import Replacement
from ddl_mpi.studies.plan import Plan, Trial, strip_code_digest

FORMAT_VERSION = 1
PLAN_FILE = "study.json"
TABLES = ("trials.csv", "summary.csv", "curves.csv")

_DONE, _FAILED, _STARTED = ".h5", ".failed", ".started"


class Failure(NamedTuple):
    message: str
    bad_input: bool = False
    trace: str = ""


@dataclass(frozen=True)
class Outcome:
    """What became of a trial. One that has not run has neither a summary nor a failure."""

    summary: dict[str, Any] | None = None
    history: dict[str, np.ndarray] | None = None
    failure: Failure | None = None


def _list_trial_keys(plan: Plan) -> set[str]:
    return {strip_code_digest(trial.name) for trial in plan.trials()}


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self._home, self._replacement = path, Replacement(path, PLAN_FILE)
        self.path = path
        """Where trials are written. While a study replaces another, that is a folder inside the user's."""

    def _file(self, trial: Trial, suffix: str) -> Path:
        return self.path / "trials" / (trial.name + suffix)

    def _names(self, suffix: str) -> set[str]:
        return {file.stem for file in self.path.glob(f"trials/[!.]*-seed-*{suffix}")}

    def finished(self) -> set[str]:
        return self._names(_DONE)

    def failed(self) -> set[str]:
        return self._names(_FAILED)

    def find_outdated(self, trials: list[Trial]) -> list[Trial]:
        """Return the trials that have finished only with other code of their method. Those files are kept."""
        finished = self.finished()
        finished_keys = set(map(strip_code_digest, finished))
        unfinished = (trial for trial in trials if trial.name not in finished)
        return [trial for trial in unfinished if strip_code_digest(trial.name) in finished_keys]

    def is_settled(self, trial: Trial) -> bool:
        return self._file(trial, _DONE).exists() or self._file(trial, _FAILED).exists()

    @property
    def is_replacing(self) -> bool:
        return self.path != self._home

    def adopt(self, plan: Plan, overwrite: bool = False, is_whole: bool = True) -> None:
        """Make `plan` the folder's, unless that would drop a finished trial.

        To overwrite such trials, the whole study is run beside them, and `conclude` replaces them.
        """
        self.path = self._home
        if (self.path / "summary.json").exists():
            raise InputError(f"{self.path} holds a run, not a study; choose another --out")
        self._replacement.finish_moving()
        tables, pending = [self.path / name for name in TABLES], StudyFolder(self._replacement.path)
        input_files.refuse_changing([*tables, self.path / PLAN_FILE, self._file(plan.trials()[0], _DONE)])
        if (self.path / PLAN_FILE).exists():
            self.plan()  # refuses another program's file
        elif taken := [table for table in tables if table.exists()]:
            raise InputError(f"{taken[0]} is not from a study; move it, or choose another --out")
        if overwrite:
            self._replacement.abandon()
        is_pending = (
            is_whole
            and (pending.path / PLAN_FILE).exists()
            and _list_trial_keys(pending.plan()) == _list_trial_keys(plan)
        )
        if is_pending or (overwrite and self.finished()):
            self.path = pending.path
        self._take(plan)

    def _take(self, plan: Plan) -> None:
        try:
            (self.path / "trials").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {self.path} as the output folder: {error.strerror}") from error
        if dropped := set(map(strip_code_digest, self.finished())) - _list_trial_keys(plan):
            raise InputError(
                f"{self.path} holds {len(dropped)} finished trials that this study lacks: its keys, its "
                "data or the version of ddl-mpi differ, or it has fewer seeds. Choose another --out, or "
                "pass --overwrite"
            )
        sweep(self.path / "trials")
        if not (self.path / PLAN_FILE).exists() or self.plan() != plan:
            discard(self.path / name for name in TABLES)
            stored = {"format_version": FORMAT_VERSION} | msgspec.to_builtins(plan)
            write_text(self.path / PLAN_FILE, json.dumps(stored, indent=1) + "\n")

    def conclude(self, plan: Plan) -> None:
        """Replace the earlier study, if there is one and every trial of the new one has finished."""
        if self.is_replacing and self.finished() >= {trial.name for trial in plan.trials()}:
            trials = self._home.glob(f"trials/{'[0-9a-f]' * 16}*-seed-*")
            page = [file for file in self._home.glob("report.html") if is_signed(file, "report.html")]
            self._replacement.complete([*(self._home / name for name in TABLES), *page, *trials])
            self.path = self._home

    def plan(self) -> Plan:
        file = self.path / PLAN_FILE
        try:
            with input_files.reading_own_output():
                stored = json.loads(file.read_bytes())
            if stored["format_version"] > FORMAT_VERSION:
                raise InputError(f"it has format version {stored['format_version']}; upgrade ddl-mpi")
            return msgspec.convert(stored, Plan)
        except (OSError, ValueError, KeyError, TypeError, msgspec.ValidationError) as error:
            raise InputError(f"cannot read {file} as a study's plan: {error}") from error

    def reopen(self, trials: list[Trial]) -> list[Trial]:
        """The unfinished trials. Those tried before come last, in case one of them ends its process."""
        finished, failed = self.finished(), self.failed()
        tried = failed | self._names(_STARTED)
        waiting = [trial for trial in trials if trial.name not in finished]
        for trial in waiting:
            if trial.name in failed:
                self._file(trial, _FAILED).unlink(missing_ok=True)
        return sorted(waiting, key=lambda trial: trial.name in tried)

    @contextmanager
    def claims(self) -> Iterator[Claims]:
        try:
            file = (self.path / ".claims").open("a")
        except OSError as error:
            raise InputError(f"cannot write in {self.path}: {error.strerror}") from error
        with file:
            yield Claims(self, file)

    def start(self, trial: Trial) -> None:
        write_text(self._file(trial, _STARTED), "")

    def save(self, trial: Trial, result: Result, cpu_seconds: float) -> None:
        save_result(self._file(trial, _DONE), result, packed=True, cpu_seconds=cpu_seconds)
        self._file(trial, _STARTED).unlink(missing_ok=True)

    def fail(self, trial: Trial, failure: Failure) -> None:
        stored = {"format_version": FORMAT_VERSION} | failure._asdict()
        write_text(self._file(trial, _FAILED), json.dumps(stored, indent=1) + "\n")
        self._file(trial, _STARTED).unlink(missing_ok=True)

    def outcome(self, trial: Trial) -> Outcome:
        if not self._file(trial, _DONE).exists():
            try:
                stored = json.loads(self._file(trial, _FAILED).read_bytes())
            except FileNotFoundError:
                return Outcome()
            return Outcome(failure=Failure(*(stored[name] for name in Failure._fields)))
        try:
            run = load_run(self._file(trial, _DONE), with_details=False)
            return Outcome(run.summary, run.history)
        except InputError as error:
            return Outcome(failure=Failure(f"{error}; delete {self._file(trial, _DONE)} to run it again"))

    def arrays(self, trial: Trial) -> tuple[np.ndarray, dict[str, Any], dict[str, np.ndarray]]:
        """A finished trial's dictionary, its attributes, and its arrays over nodes and links."""
        file = self._file(trial, _DONE)
        return *load_packed_model(file), load_run(file).details


class Claims:
    """Keeps two processes off one trial, with a lock on one byte each that ends with its process.

    Where a file system has no locks, a trial may run twice. That costs time only.
    """

    def __init__(self, folder: StudyFolder, file: IO[str]) -> None:
        self._folder, self._file = folder, file

    def _lock(self, trial: Trial, operation: int) -> bool:
        try:
            fcntl.lockf(
                self._file, operation, 1, (zlib.crc32(trial.name.encode()) << 16) + trial.seed % 2**16
            )
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)
        return True

    def take(self, trial: Trial) -> bool:
        """Whether the trial is this process's to run."""
        if not self._lock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        if self._folder.is_settled(trial):
            self.release(trial)
            return False
        return True

    def release(self, trial: Trial) -> None:
        self._lock(trial, fcntl.LOCK_UN)
