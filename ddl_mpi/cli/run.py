"""`ddl-mpi run`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ddl_mpi.cli.inputs import add_set_argument
from ddl_mpi.cli.progress import progress
from ddl_mpi.runtime.memory import lasting_objects
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    from ddl_mpi.config.schema import Config


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", type=Path, metavar="CONFIG", help="a TOML file; `ddl-mpi examples` has some"
    )
    add_run_arguments(parser)


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run folder")
    add_set_argument(parser, "change a key of the config")
    parser.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier run in the folder")


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.config.parsing import load_config

    return run_config(lambda: load_config(args.config, args.set), args, world)


def run_config(load: Callable[[], Config], args: Namespace, world: World) -> int:
    with lasting_objects():
        from ddl_mpi.runs.folder import RunFolder
        from ddl_mpi.runs.learning import learn
        from ddl_mpi.runs.verdict import describe_run

    config = world.survive(lambda: world.on_root(load))
    with progress(world, "iteration") as report:
        result = learn(
            config, world=world, folder=RunFolder(args.out, args.resume, args.overwrite), report=report
        )
    if world.is_root:
        print(*describe_run(result.summary), f"Results are in {args.out}", sep="\n", flush=True)
    world.survive(world.wait_for_all)  # a rank that left with status 1 would have the launcher end the root
    return 0 if result.summary["converged"] else 1
