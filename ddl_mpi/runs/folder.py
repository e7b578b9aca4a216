"""The folder of one run: claiming it, its checkpoints, and replacing an earlier run in it."""

import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ddl_mpi.config.parsing import flatten
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.store import JSON, StoredRun, load_run, save_result, versions
from ddl_mpi.runtime import input_files
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.atomic import PARTIAL, all_or_none, discard, locked_folder, write_text
from ddl_mpi.storage.dictionaries import save_dictionary
from ddl_mpi.storage.replacement import Replacement
from ddl_mpi.storage.shards import list_files
from ddl_mpi.training.checkpoints import Checkpoints, read_checkpoint_metadata

__all__ = ["RunFolder", "StoredRun", "is_signed", "load_run"]

_CHECKPOINTS = "checkpoints/iteration-*.h5"
_SYNTHETIC = "synthetic-shards/node-*.h5"
_PREVIEWS = ("previews/before.png", "previews/after.png", "previews/source-*.png")
# What a run stores, and what shows near its beginning that a run wrote it. They go in this order, and the
# summary is the last to be written: a folder that has one is complete.
_RESULTS = {
    "summary.json": rb'\A\{\s*"format_version": *\d+,',
    "dictionary.h5": rb"ddl-mpi dictionary",
    "classifier.h5": rb"ddl-mpi classifier",
    "nodes/node-*.h5": rb"ddl-mpi dictionary",
    "history.csv": rb"\Aiteration,.*\brounds\b",
    "details.h5": rb"ddl-mpi run details",
    "report.html": rb'<meta name="generator" content="ddl-mpi',
    "config.toml": rb"\A# ddl-mpi \S+\n# python ",
}
_SIGNED_BYTES = 2**16
# These may differ on resuming. Files are compared by content, not by where they are.
_FREE_KEYS = (
    "iterations",
    "observe",
    "record",
    "checkpoint.",
    "data.path",
    "network.path",
    "model.start",
    "budget.",
    "data.truth",
)
_IDENTITY_FILE = ".identity"
_NODE_COUNT_KEY = "the number of nodes"


def _stored_files(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files with the names of results: those that a run has written, and the others."""
    summary, config = folder / "summary.json", folder / "config.toml"
    signed = {file: is_signed(file, pattern) for pattern in _RESULTS for file in folder.glob(pattern)}
    with input_files.reading_own_output():
        listed = summary.read_bytes() if signed.get(summary) else b""
    for file in (file for pattern in _PREVIEWS for file in folder.glob(pattern)):
        signed[file] = f'"previews/{file.name}"'.encode() in listed
    # Alone, a dictionary or a model may have been saved from Python.
    has_run = signed.get(summary) or signed.get(config) or any(folder.glob(_CHECKPOINTS))
    ours = {file: None for file, is_ours in signed.items() if is_ours and has_run}
    others = [file for file in signed if file not in ours and file.name != "report.html"]
    return list(ours), [*others, *folder.glob("synthetic-shards/shards.json")]


def is_signed(file: Path, pattern: str) -> bool:
    """Whether the file looks like the result of that name."""
    with input_files.reading_own_output(), suppress(OSError):
        if file.is_file():
            with file.open("rb") as stream:
                return bool(re.search(_RESULTS[pattern], stream.read(_SIGNED_BYTES)))
    return False


class RunFolder:
    """Only the root rank touches it, apart from synthetic shards."""

    def __init__(self, path: Path, resume: bool = False, overwrite: bool = False) -> None:
        if resume and overwrite:
            raise InputError("--resume and --overwrite exclude each other")
        self._home, self._resume, self._overwrite = path, resume, overwrite
        self._replacement = Replacement(path, "summary.json")
        self.path = path
        """Where the run writes. While it replaces an earlier run, that is a folder inside the user's."""
        self.has_checkpoint = False
        self._is_replacing: bool | None = None  # None until the folder is claimed
        self._has_begun = self._keeps_checkpoints = False

    @contextmanager
    def claim(self, world: World) -> Iterator[None]:
        """Hold the folder against other runs, and refuse it if that would lose anything."""
        # The survivors of a dead rank come here again, and find their own files.
        decided = next((known for known in world.allgather(self._is_replacing) if known is not None), None)

        def take() -> tuple[bool, bool]:
            held.enter_context(locked_folder(self._home))
            self._tidy_after_a_kill(is_first_try=decided is None)
            is_replacing = self._must_replace() if decided is None else decided
            return is_replacing, self._resume and not is_replacing and any(self._home.glob(_CHECKPOINTS))

        with ExitStack() as held, input_files.protected():
            self._is_replacing, self.has_checkpoint = world.on_root(take)
            self.path = self._replacement.path if self._is_replacing else self._home
            try:
                yield
            except ReportedError, KeyboardInterrupt:
                if world.is_root and not any(self._replacement.path.glob(_CHECKPOINTS)):
                    with suppress(ReportedError):
                        self._replacement.abandon()
                raise
            finally:
                self.path = self._home

    def read_resumed_node_count(self) -> int | None:
        """Return the number of nodes in the newest valid checkpoint, if the run resumes from one."""
        for path in sorted(self._home.glob(_CHECKPOINTS), reverse=True) if self._resume else ():
            with suppress(InputError):
                return read_checkpoint_metadata(path)["identity"][_NODE_COUNT_KEY]
        return None

    def _tidy_after_a_kill(self, is_first_try: bool) -> None:
        self._replacement.finish_moving()
        if (self._replacement.path / "summary.json").exists():
            self._replace_earlier_run()
        if is_first_try:  # of an unfinished replacement, only the checkpoints are of use
            for pattern in (*_RESULTS, *_PREVIEWS, _SYNTHETIC, f"**/{PARTIAL}*"):
                self._replacement.abandon(pattern)
        for part in ("checkpoints", "nodes", "previews", "synthetic-shards"):
            discard(self._home.glob(f"{part}/{PARTIAL}*"))

    def _must_replace(self) -> bool:
        results, others = _stored_files(self._home)
        if others:
            raise InputError(
                f"the run would write over {others[0]}, which is not from a run; move it, or choose "
                "another --out"
            )
        # Results appear only at the end, which is too late to reject their location.
        new_files = (self._home / name for name in (*_RESULTS, _CHECKPOINTS))
        input_files.refuse_changing(file for file in new_files if not file.exists())
        checkpoints = list(self._home.glob(_CHECKPOINTS))
        is_pending = any(self._replacement.path.glob(_CHECKPOINTS))
        if (results or checkpoints) and not (
            self._overwrite or (self._resume and (checkpoints or is_pending))
        ):
            choices = "--resume to continue it, --overwrite" if checkpoints else "--overwrite"
            raise InputError(
                f"{self._home} holds an earlier run; pass {choices} to replace it, or another --out"
            )
        input_files.refuse_changing(file for file in results if file.name != "config.toml")
        return bool(results or checkpoints) and (self._overwrite or is_pending)

    def begin(self, config: Config, network: Network, identity: dict[str, Any]) -> Checkpoints | None:
        """Call once the input is known to be good. `identity` describes the data, for resuming."""
        if self._resume and not config.checkpoint.enabled:
            raise InputError("--resume needs checkpoint.enabled = true")
        keys = flatten(msgspec.to_builtins(config))
        settings = {key: value for key, value in keys.items() if not key.startswith(_FREE_KEYS)}
        links = zlib.crc32(np.stack([network.graph.source, network.graph.target]).data)
        identity = settings | {_NODE_COUNT_KEY: network.graph.nodes, "the graph's checksum": links} | identity
        is_first_try = not any(network.world.allgather(self._has_begun))

        def prepare() -> bool:
            self._protect_inputs(config, keys)
            if not self._is_replacing:
                return False
            marker, text = self.path / _IDENTITY_FILE, JSON.encode(identity).decode()
            if self._resume:  # of the unfinished replacement or of the earlier run, whichever it describes
                with input_files.reading_own_output():
                    is_other = not marker.exists() or marker.read_text(encoding="utf-8") != text
                return is_other and any(self._home.glob(_CHECKPOINTS))
            if is_first_try:
                self._replacement.abandon(_CHECKPOINTS)
                write_text(marker, text)
            return False

        self._keeps_checkpoints, self._has_begun = network.world.on_root(prepare), True
        if not config.checkpoint.enabled:
            return None
        place = self._home if self._keeps_checkpoints else self.path
        return Checkpoints(place, identity, self._resume, config.checkpoint.seconds)

    def _protect_inputs(self, config: Config, keys: dict[str, Any]) -> None:
        for key, value in keys.items():
            names = [
                name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)
            ]
            for path in filter(Path.is_absolute, map(Path, names)):
                is_shard_directory = key == "data.path" and config.data.source == "shards" and path.is_dir()
                inside = list_files(path) if is_shard_directory else ["dictionary.h5"]
                input_files.note([path, *(path / name for name in inside)])
        input_files.refuse_changing(self._obsolete(config))
        shards = config.data.path if config.data.source == "shards" else None
        written = [(self._home / part).resolve() for part in ("", "nodes", "checkpoints")]
        if isinstance(shards, str) and Path(shards).resolve() in written:
            raise InputError(
                f"{shards} holds the shards, and results would pass for more; choose another --out"
            )
        result_directories = [(self._home / name).resolve() for name in ("nodes", "synthetic-shards")]
        if config.record and Path(config.record).resolve() in result_directories:
            raise InputError(f"record = {config.record} is reserved for one file per node; choose another")

    def _obsolete(self, config: Config) -> list[Path]:
        """The earlier results. A config.toml that would not change stays, so that it can be the input."""
        same = self._has_same(config) and self._home / "config.toml"
        return [file for file in _stored_files(self._home)[0] if file != same]

    def _has_same(self, config: Config) -> bool:
        with input_files.reading_own_output(), suppress(OSError):
            return (self._home / "config.toml").read_bytes() == _as_toml(config).encode()
        return False

    def _replace_earlier_run(self) -> None:
        new = self._replacement.path
        obsolete = _stored_files(self._home)[0]
        if not (new / "config.toml").exists():
            obsolete = [file for file in obsolete if file.name != "config.toml"]
        if any(new.glob(_SYNTHETIC)):  # any other run may be reading them
            obsolete += self._home.glob(_SYNTHETIC)
        if not self._keeps_checkpoints:
            obsolete += self._home.glob(_CHECKPOINTS)
        self._replacement.complete(obsolete)

    def save(self, world: World, result: Result, save_models: Callable[[], None] | None = None) -> None:
        """Write the results. `save_models` replaces the writing of dictionaries."""

        def store() -> None:
            if self._is_replacing and (self._keeps_checkpoints or not self._has_begun):
                self._replacement.abandon(_CHECKPOINTS)  # of a replacement that this run has overtaken
            obsolete = [] if self._is_replacing else self._obsolete(result.config)
            with all_or_none(obsolete):
                write()
            if self._is_replacing:
                self._replace_earlier_run()

        def write() -> None:
            (save_models or (lambda: self._save_dictionaries(result)))()
            if not self._has_same(result.config):
                write_text(self.path / "config.toml", _as_toml(result.config))
            save_result(self.path, result)

        world.on_root(store)
        # A host with a disk of its own still has its synthetic shards there.
        for file in list(self._replacement.path.glob(_SYNTHETIC)) if self._is_replacing else []:
            with suppress(OSError):
                (self._home / file.parent.name).mkdir(exist_ok=True)
                file.replace(self._home / file.parent.name / file.name)

    def _save_dictionaries(self, result: Result) -> None:
        for node, atoms in result.copies.items():
            save_dictionary(self.path / "nodes" / f"node-{node}.h5", atoms, **result.attributes)
        save_dictionary(self.path / "dictionary.h5", result.model, **result.attributes)


def _as_toml(config: Config) -> str:
    header = "".join(f"# {name} {number}\n" for name, number in versions().items())
    return f"{header}\n{msgspec.toml.encode(_without_none(msgspec.to_builtins(config))).decode()}"


def _without_none(table: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_none(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if value is not None
    }
