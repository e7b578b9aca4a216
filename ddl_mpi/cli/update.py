"""`ddl-mpi update`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ddl_mpi.cli.run import add_run_arguments, run_config
from ddl_mpi.runtime.world import World


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a finished run, which stays as it is")
    parser.add_argument("shards", type=Path, metavar="SHARDS", help="a folder with the new samples alone")
    parser.add_argument(
        "--forget", type=float, metavar="SHARE", help="of their weight that earlier samples lose; default 0.2"
    )
    add_run_arguments(parser)


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.config.parsing import parse_assignments
    from ddl_mpi.runs.streams import config_after

    return run_config(
        lambda: config_after(args.run, args.shards, parse_assignments(args.set), args.forget), args, world
    )
