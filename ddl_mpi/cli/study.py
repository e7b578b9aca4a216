"""`ddl-mpi study`."""

import re
import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from ddl_mpi.cli.inputs import add_set_argument
from ddl_mpi.cli.progress import progress
from ddl_mpi.errors import InputError, StoppedError
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    from ddl_mpi.studies.plan import Plan, Trial
    from ddl_mpi.studies.store import StudyFolder

_ANY = "any"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a run's config with a [sweep] section")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the study's folder; its finished trials are kept",
    )
    add_set_argument(parser, "change a key of the config, such as study.seeds=50")
    parser.add_argument(
        "--part",
        default="0/1",
        metavar="INDEX/COUNT",
        help=f"run one share of the trials, with INDEX from 0; `{_ANY}` takes all that are free",
    )
    parser.add_argument(
        "--jobs", type=int, metavar="N", help="trials at a time, without MPI (default: one per core)"
    )
    parser.add_argument("--resume", action="store_true", help="changes nothing: a study always resumes")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the folder's study, once this one is complete"
    )


def main(args: Namespace, world: World) -> int:
    from ddl_mpi.studies.plan import load_plan
    from ddl_mpi.studies.running import WHOLE, Part, run_study
    from ddl_mpi.studies.store import StudyFolder

    index, count = _check_options(args, world)
    part = WHOLE if count == 1 and args.part != _ANY else Part(index, count)
    plan, folder = world.on_root(lambda: load_plan(args.config, args.set)), StudyFolder(args.out)
    with progress(world, "trial") as report:
        went_through = run_study(
            plan, folder, world, part=part, jobs=args.jobs, overwrite=args.overwrite, report=report
        )
    if not went_through:
        command = "the same command" + " without --overwrite" * args.overwrite
        raise StoppedError(f"stopped; finished trials are kept, and {command} goes on from them")
    return world.on_root(lambda: _conclude(plan, folder, part.of(plan), None if part is WHOLE else args.part))


def _check_options(args: Namespace, world: World) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", "0/1" if args.part == _ANY else args.part.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--part takes INDEX/COUNT with INDEX from 0 to COUNT - 1, not {args.part!r}")
    if args.overwrite and (args.resume or int(match[2]) > 1 or args.part == _ANY):
        raise InputError("--overwrite replaces the trials of every part, so it excludes --part and --resume")
    if args.jobs is not None and (args.jobs < 1 or (args.jobs > 1 and world.size > 1)):
        raise InputError("--jobs must be at least 1, and under MPI each rank runs one trial at a time")
    return int(match[1]), int(match[2])


def _conclude(plan: Plan, folder: StudyFolder, own: list[Trial], part: str | None) -> int:
    from ddl_mpi.studies.tables import Study
    from ddl_mpi.studies.verdict import describe_study

    waiting = {trial.name for trial in plan.trials()} - folder.finished() - folder.failed()
    outcomes = [folder.outcome(trial) for trial in own]
    failures = [outcome.failure for outcome in outcomes if outcome.failure]
    if failures and len(failures) == len(own) and all(failure.bad_input for failure in failures):
        status = InputError.status
    else:
        status = int(bool(failures) or (part != _ANY and not all(outcome.summary for outcome in outcomes)))
    if part and waiting:
        print(f"Part {part}: {len(own)} trials, {len(failures)} failed. The last part writes the tables.")
        for message in list(dict.fromkeys(failure.message for failure in failures))[:5]:
            print(f"Failed: {message}", flush=True)
        return status
    study = Study.load(folder)
    study.write_tables()
    print(*describe_study(study), sep="\n")
    if folder.is_replacing:
        print("The earlier study is kept until every trial has finished. To go on, leave out --overwrite.")
    place = shlex.quote(str(folder.path))
    print(f"Tables are in {folder.path}. For figures, run: ddl-mpi report {place}", flush=True)
    return status
