"""The entry point: picks a command, and turns failures into one message and an exit status."""

import argparse
import atexit
import gc
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from ddl_mpi import __version__
from ddl_mpi.errors import InputError, ReportedError, unknown
from ddl_mpi.runtime import input_files, interrupts, stop_signal
from ddl_mpi.runtime.launcher import join_world
from ddl_mpi.runtime.world import World

COMMANDS = {
    "run": "learn a dictionary as a config describes",
    "update": "go on from a run with new shards",
    "shard": "make shards from tables, arrays or pictures",
    "encode": "code samples with a dictionary",
    "study": "run a config over many settings and seeds",
    "report": "turn a run or a study into one HTML page",
    "inpaint": "fill the missing pixels of a picture",
    "denoise": "remove noise from a picture",
    "fuse": "merge pictures of one scene",
    "classify": "fit, apply or score the locality-constrained classifier",
    "examples": "copy the example configs and launch scripts to a folder",
    "doctor": "check MPI, the launcher, threads and caches",
}

_OUTPUT_OPTIONS = ("out", "run_dir", "reconstructed", "filled", "scores")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="ddl-mpi",
        description="Dictionary learning across a network whose nodes never share their data.",
        epilog="Exit status: 0 done, 2 bad input, 75 stopped with a checkpoint, 1 anything else.",
    )
    parser.add_argument("--version", action="version", version=f"ddl-mpi {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    if words and words[0] not in COMMANDS and not words[0].startswith("-"):
        raise unknown("command", words[0], COMMANDS)
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        if name in words[:1]:
            import_module(f"ddl_mpi.cli.{name}").add_arguments(command)
    return parser.parse_args(words)


def _named_inputs(args: argparse.Namespace) -> list[Path]:
    """Known before any is opened, so that an output which would replace one is refused before any work."""
    given = (value for name, value in vars(args).items() if name not in _OUTPUT_OPTIONS)
    items = (item for value in given for item in (value if isinstance(value, list) else [value]))
    return [item for item in items if isinstance(item, Path)]


def main(words: Sequence[str] | None = None) -> int:
    if words is None:
        words = sys.argv[1:]
        # The process is ours. Searching imported modules for garbage, at start and at exit, finds none.
        gc.set_threshold(50_000)
        atexit.register(gc.freeze)
    # Set before NumPy loads, or every rank starts a thread pool that it never uses.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    stop_signal.listen()
    world = World()
    try:
        with interrupts.never_lost(), input_files.protected():
            # The doctor must be able to describe a broken launch, and help needs none.
            if "doctor" not in words[:1] and not {"--version", "--help", "-h"} & set(words):
                world = join_world()
            args = _parse(words)
            input_files.note(_named_inputs(args))
            return import_module(f"ddl_mpi.cli.{args.command}").main(args, world)
    except ReportedError as error:
        return _leave(world, f"ddl-mpi: {error}", error.status, in_order=world.all_failed())
    except KeyboardInterrupt:
        return _leave(world, "ddl-mpi: interrupted", 1, in_order=False)
    except MemoryError as error:
        return _leave(world, f"ddl-mpi: out of memory. {error}", 1, in_order=False)
    except BrokenPipeError:  # the reader of the output has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        world.abort(1)
        return 1
    except Exception:
        return _leave(world, traceback.format_exc(), 1, in_order=False)


def _leave(world: World, message: str, status: int, in_order: bool) -> int:
    if world.is_root or not in_order:
        with suppress(OSError):  # a log on a full disk must not keep the other ranks waiting
            print(message, file=sys.stderr, flush=True)
    if not in_order:
        world.abort(status)
    return status
