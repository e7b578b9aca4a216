"""`ddl-mpi report`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ddl_mpi.cli.progress import progress
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.input_files import reading_own_output
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    from ddl_mpi.report.page import Page


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run's or a study's folder")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where to write, if not in that folder")
    parser.add_argument("--x", metavar="KEY", help="the swept key to put along a study's x axes")
    parser.add_argument(
        "--label",
        action="append",
        default=[],
        metavar="NAME=TEXT",
        help="what figures call a method, case, key or measure; or the title",
    )
    parser.add_argument("--png", action="store_true", help="write each figure as a PNG too")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace like-named files from other programs"
    )


def main(args: Namespace, world: World) -> int:
    def write() -> None:
        page, out = _page(args.folder, args.x, _labels(args.label)), args.out or args.folder
        from ddl_mpi.report.page import FIGURES, write_page

        with progress(world, "figure") as report, reading_own_output():
            path = write_page(page, out, args.overwrite, report, args.png)
        print(page.verdict[0], f"The report is {path}, and its figures are in {out / FIGURES}", sep="\n")

    world.on_root(write)
    return 0


def _labels(assignments: list[str]) -> dict[str, str]:
    labels = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not (name and equals):
            raise InputError(f"--label takes NAME=TEXT, not {assignment!r}")
        labels[name] = text.strip()
    return labels


def _page(folder: Path, x: str | None, labels: dict[str, str]) -> Page:
    if (folder / "study.json").is_file():
        from ddl_mpi.report.study_page import study_page

        return study_page(folder, x, labels)
    if (folder / "summary.json").is_file():
        from ddl_mpi.report.run_page import run_page

        if x:
            raise InputError(f"--x is for studies, and {folder} holds a run")
        try:
            return run_page(folder, labels)
        except KeyError as error:
            raise InputError(f"cannot read {folder} as a finished run: it lacks {error}") from error
    if (folder / "checkpoints").is_dir():
        raise InputError(f"the run in {folder} has not finished; continue it with --resume")
    fault = "holds no finished run and no study" if folder.is_dir() else "is not a folder"
    raise InputError(f"{folder} {fault}; give the --out folder of a run or a study")
