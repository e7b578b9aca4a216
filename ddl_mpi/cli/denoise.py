"""`ddl-mpi denoise`."""

from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path

from ddl_mpi.cli.pictures import add_shared_arguments, run_command
from ddl_mpi.runtime.world import World


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="the noisy picture, or a folder of them")
    parser.add_argument(
        "--sigma",
        type=float,
        metavar="S",
        help="the noise's standard deviation in the file's units, 0 to 255 for 8 bits (default: estimated)",
    )
    parser.add_argument(
        "--noise",
        default="auto",
        help="what is estimated: gaussian, poisson (with any read noise), or auto (the default) to choose",
    )
    add_shared_arguments(parser, has_network=False)


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.tasks.images.denoising import run_denoising

    return run_command(args, world, lambda one: partial(run_denoising, one.image, one.sigma, noise=one.noise))
