"""`ddl-mpi fuse`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ddl_mpi.cli.pictures import add_shared_arguments, run_command
from ddl_mpi.runtime.world import World


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "images",
        type=Path,
        nargs="+",
        metavar="IMAGE",
        help="pictures, one TIFF of bands or pages, or folders",
    )
    parser.add_argument(
        "--rule",
        default="auto",
        help="focus, exposure, bands, or auto (the default); centralised: codes, wavelet, pyramid, hosvd",
    )
    parser.add_argument(
        "--no-align", dest="align", action="store_false", help="never shift a source onto the first"
    )
    add_shared_arguments(parser)


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.tasks.images.fusion import run_fusion

    return run_command(args, world, lambda one: partial(run_fusion, one.images, one.rule, align=one.align))
