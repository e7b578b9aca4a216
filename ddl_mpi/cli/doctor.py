"""`ddl-mpi doctor`."""

import sys
from argparse import ArgumentParser, Namespace

from ddl_mpi.errors import InputError
from ddl_mpi.runtime.launcher import launch
from ddl_mpi.runtime.world import World


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--compile",
        action="store_true",
        help="compile every kernel for this processor now, and check nothing",
    )
    parser.epilog = (
        "Run it alone, or under the launcher that you mean to use. It exits with 1 if it finds a problem."
    )


def main(args: Namespace, world: World) -> int:
    """`world` is this process alone: joining the others is one of the things to check."""
    from ddl_mpi.runtime.doctor import PROBLEM, examine

    if args.compile:
        return _compile()
    findings = examine()
    if not ((launched := launch()) and launched.rank):
        for finding in findings:
            print(f"{finding.level:8}{finding.topic:10}{finding.text}")
            if finding.cure:
                print(f"{'':18}Cure: {finding.cure}")
        sys.stdout.flush()
    return int(any(finding.level == PROBLEM for finding in findings))


def _compile() -> int:
    from ddl_mpi.cli.warm_up import compile_all
    from ddl_mpi.runtime.doctor import PROBLEM, kernel_cache

    if (cache := kernel_cache()).level == PROBLEM:
        raise InputError(f"kernels: {cache.text}; {cache.cure}")
    print("Compiling kernels for this processor. The first time takes about a minute.", flush=True)
    for feature in compile_all():
        print(f"Ready: {feature}", flush=True)
    return 0
