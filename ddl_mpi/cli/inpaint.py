"""`ddl-mpi inpaint`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ddl_mpi.cli.pictures import add_shared_arguments, run_command
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.world import World


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="the damaged picture, or a folder of them")
    parser.add_argument(
        "--mask", type=Path, required=True, help="a picture in which non-zero pixels are missing, or a folder"
    )
    parser.add_argument(
        "--train",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="IMAGE",
        help="one picture, or folder of pictures, per node (default: the damaged picture itself)",
    )
    parser.add_argument(
        "--dictionary", type=Path, metavar="FILE", help="a saved dictionary, or its run folder"
    )
    add_shared_arguments(parser)


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.tasks.images.inpainting import run_inpainting

    if args.dictionary and args.run_dir:
        raise InputError("--run-dir stores what is learned, but with --dictionary nothing is")
    task = partial(run_inpainting, learned={})  # the sites learn once for a whole folder
    return run_command(args, world, lambda one: partial(task, one.image, one.mask, one.train, one.dictionary))
