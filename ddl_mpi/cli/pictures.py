"""What `inpaint`, `denoise` and `fuse` share: options, and writing the results."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddl_mpi.cli.inputs import add_set_argument
from ddl_mpi.cli.progress import progress
from ddl_mpi.errors import InputError, ReportedError
from ddl_mpi.runtime import input_files
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    from ddl_mpi.config.schema import Config
    from ddl_mpi.readers.pixels import Picture
    from ddl_mpi.tasks.images.training import Outcome

Task = Callable[..., "Outcome"]
"""Takes the config, the world, a progress bar, and a check of the result's format."""

_LEARNING_OPTIONS = ("patch", "atoms", "sparsity", "iterations", "method", "topology", "seed")


def add_shared_arguments(parser: ArgumentParser, has_network: bool = True) -> None:
    parser.add_argument("--out", type=Path, required=True, help="a .png, .tif or .jpg; for folders, a folder")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    parser.add_argument(
        "--reference", type=Path, metavar="FILE", help="the true picture, to print PSNR and SSIM against"
    )
    parser.add_argument(
        "--run-dir", type=Path, metavar="DIR", help="also store the dictionary, and all for `ddl-mpi report`"
    )
    group = parser.add_argument_group("learning")
    group.add_argument("--patch", type=int, metavar="SIDE", help="side of a patch in pixels, 4 to 16")
    group.add_argument("--atoms", type=int, metavar="N", help="size of the dictionary")
    group.add_argument("--sparsity", type=int, metavar="S", help="atoms per patch while learning")
    group.add_argument("--iterations", type=int, metavar="P")
    group.add_argument("--method", metavar="NAME", help="the learner")
    if has_network:
        group.add_argument("--topology", choices=("ring", "grid", "star", "complete", "random"))
    group.add_argument("--seed", type=int)
    add_set_argument(group, "any key of a run's config")


def run_command(args: Namespace, world: World, task_for: Callable[[Namespace], Task]) -> int:
    """In a folder, a bad picture is reported and the others are still done."""
    from ddl_mpi.cli.picture_folders import single_commands
    from ddl_mpi.config.parsing import parse_assignments
    from ddl_mpi.tasks.images.training import picture_config

    options = {name: value for name, value in vars(args).items() if name in _LEARNING_OPTIONS}
    config = picture_config(**options, settings=parse_assignments(args.set))

    def plan() -> list[Namespace]:
        commands = single_commands(args)
        for command in commands:
            _note_inputs(command)
        for command in commands:
            _check_out(command)
        return commands

    commands, status, failed = world.on_root(plan), 0, []
    for command in commands:
        try:
            status = max(status, _run_one(command, config, world, task_for(command)))
        except InputError as error:
            if len(commands) == 1 or not world.all_failed():
                raise
            failed.append(command.name)
            if world.is_root:
                print(f"ddl-mpi: {command.name}: {error}", file=sys.stderr, flush=True)
    if failed:
        raise InputError(f"{len(failed)} of {len(commands)} results were not made; the first is {failed[0]}")
    return status


def _run_one(args: Namespace, config: Config, world: World, task: Task) -> int:
    from ddl_mpi.readers.pictures import check_format, write_picture
    from ddl_mpi.runs.folder import RunFolder
    from ddl_mpi.runs.job import run_job
    from ddl_mpi.tasks.images.inputs import load_picture
    from ddl_mpi.tasks.images.pipeline import Progress
    from ddl_mpi.tasks.images.records import score, store_run

    folder = RunFolder(args.run_dir, overwrite=args.overwrite) if args.run_dir else None
    with world.together():
        if world.is_root:
            reference = load_picture(args.reference, "") if args.reference else None

    def check(blank: Picture) -> None:
        check_format(args.out, blank)
        if reference is not None and reference.values.shape != blank.values.shape:
            raise InputError(f"{args.reference} has shape {reference.values.shape}, not {blank.values.shape}")

    def finish(outcome: Outcome) -> bool:
        assert outcome.picture
        write_picture(args.out, outcome.picture)
        outcome.facts |= score(outcome, reference, as_fusion=bool(folder) and args.command == "fuse")
        if folder:
            store_run(folder, outcome)
        print(*_describe(outcome, args), sep="\n", flush=True)
        return outcome.learned is None or outcome.learned.summary["converged"]

    def job(_: Any) -> bool:
        if world.size < world.launched:
            raise ReportedError("a rank died and took its pictures with it; run the command again")
        with progress(world, args.name or args.command) as report:
            outcome = task(config, world, Progress(report), check)
        if folder and args.command == "fuse":  # previews and scores need every source on the root
            outcome.before = [values for rank in world.gather(outcome.before) for values in rank]
        return world.on_root(lambda: finish(outcome))

    return 0 if run_job(world, folder, job) else 1


def _note_inputs(args: Namespace) -> None:
    from ddl_mpi.readers.pictures import PICTURE_SUFFIXES

    given = vars(args)
    for directory in given.get("train", []):
        input_files.note_directory(directory, PICTURE_SUFFIXES)
    folders = filter(None, [*given.get("train", []), given.get("dictionary")])
    input_files.note(path for folder in folders for path in folder.glob("*"))
    input_files.note(filter(None, [*given.get("images", []), given.get("mask"), args.reference]))


def _check_out(args: Namespace) -> None:
    """Found now, not after minutes of work."""
    from ddl_mpi.storage.atomic import refuse_overwrite
    from ddl_mpi.tasks.images.records import PREVIEWS

    if args.run_dir and args.out.resolve().is_relative_to((args.run_dir / PREVIEWS).resolve()):
        raise InputError(f"previews go to {args.run_dir / PREVIEWS}; choose another --out")
    if args.out.is_dir():
        raise InputError(f"--out must name a file, but {args.out} is a folder")
    parent = next(folder for folder in args.out.absolute().parents if folder.exists())
    if not (parent.is_dir() and os.access(parent, os.W_OK)):
        raise InputError(f"cannot write {args.out}: {parent} is not a writable folder")
    refuse_overwrite(args.out, args.overwrite)


def _describe(outcome: Outcome, args: Namespace) -> list[str]:
    from ddl_mpi.runs.verdict import describe_run, readable_bytes

    facts = outcome.facts
    lines = describe_run(outcome.learned.summary)[:1] if outcome.learned else []
    if "missing_share" in facts:
        lines.append(f"Filled {facts['missing_share']:.1%} of the pixels.")
    if "sigma" in facts:
        lines.append(f"Sigma {facts['sigma']:.4g}{' (estimated)' if args.sigma is None else ''}.")
    if "gain" in facts:
        lines.append(f"Poisson noise, {facts['gain']:.4g} per photon (estimated).")
    for name, (down, right) in facts.get("shifts", {}).items():
        lines.append(f"Moved {name} onto the first source: {right} pixels right, {down} down.")
    if "fusion_rounds" in facts:
        traffic = f"{facts['fusion_rounds']:,} rounds, {readable_bytes(facts['fusion_bytes_sent'])} sent"
        lines.append(f"Fused by the rule {facts['rule']!r}: {traffic}.")
    if scores := [f"{key} {facts[key]:.4f}" for key in ("PSNR", "SSIM", "QABF", "EN", "OCE") if key in facts]:
        lines.append("  ".join(scores))
    if args.run_dir:
        stored = f"The run is in {args.run_dir}"
        lines.append(stored if outcome.learned else "No run is stored, since there was nothing to learn.")
    return [*lines, f"Wrote {args.out}"]
