"""What a private run has spent. An iteration is on record before any of it is released."""

from pathlib import Path

import msgspec

from ddl_mpi.errors import InputError, called
from ddl_mpi.privacy.gaussian import allowed_cost, epsilon_of
from ddl_mpi.runtime.input_files import reading_own_output
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.atomic import discard, write_text
from ddl_mpi.training.checkpoints import Checkpoints

_FILE = "privacy-ledger.json"
_FORMAT_VERSION = 1
_ROUNDING = 1e-9


class _Entry(msgspec.Struct):
    format_version: int
    cost: float
    iterations: int


class Ledger:
    """It is no part of the state that a resumption or a rewind takes back, so lost iterations count too."""

    def __init__(self, epsilon: float, delta: float, iterations: int, world: World) -> None:
        self._delta, self._iterations, self._world = delta, iterations, world
        self._allowed, self._cost = allowed_cost(epsilon, delta), 0.0
        self._path: Path | None = None

    @property
    def epsilon(self) -> float:
        return epsilon_of(self._cost, self._delta)

    def open(self, checkpoints: Checkpoints | None, workplace: Path | None) -> None:
        """Before each attempt at the run. The record lies beside the checkpoints."""
        self._cost = max(self._world.allgather(self._cost))
        if checkpoints and workplace:
            self._path = checkpoints.folder / _FILE
            self._cost = max(self._cost, self._world.on_root(lambda: self._read(checkpoints, workplace)))

    def _read(self, checkpoints: Checkpoints, workplace: Path) -> float:
        path = checkpoints.folder / _FILE
        # That of an abandoned replacement would be moved over this one in the end.
        discard({workplace / checkpoints.folder.name / _FILE} - {path})
        if not (checkpoints.resumes and (path.exists() or checkpoints.files())):
            return 0.0
        try:
            with reading_own_output():
                entry = msgspec.json.decode(path.read_bytes(), type=_Entry)
        except (OSError, msgspec.DecodeError) as error:
            raise InputError(
                f"cannot resume: without {path}, the privacy spent is unknown ({error})"
            ) from error
        if entry.format_version > _FORMAT_VERSION:
            raise InputError(f"{path} has format version {entry.format_version}; upgrade ddl-mpi")
        if self._iterations > entry.iterations and not self._left(entry.cost):
            raise InputError(
                f"cannot extend the run: its {entry.iterations} iterations have spent all of "
                f"{called('privacy.epsilon')}"
            )
        return entry.cost

    def _left(self, cost: float) -> float:
        return self._allowed - cost if cost < self._allowed * (1 - _ROUNDING) else 0.0

    def spend(self, iteration: int) -> float:
        """An even share of what is left. Every rank must call this."""
        cost = self._left(self._cost) / (self._iterations - iteration)
        # No rank goes on before all know of it, so any survivor can tell.
        self._cost += cost
        self._world.allgather(None)
        if path := self._path:
            entry = _Entry(_FORMAT_VERSION, self._cost, self._iterations)
            self._world.on_root(lambda: write_text(path, msgspec.json.encode(entry).decode()))
        return cost
