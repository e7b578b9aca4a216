"""`ddl-mpi classify fit`, `predict` and `score`."""

import argparse
import csv
import io
import itertools
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from ddl_mpi.cli.inputs import (
    add_files_argument,
    add_reading_arguments,
    add_set_argument,
    check_output,
    reading_from,
)
from ddl_mpi.cli.progress import progress
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    from ddl_mpi.readers.samples import Samples
    from ddl_mpi.tasks.classify.model import Model

_PURPOSES = {
    "fit": "learn from labelled samples; each file is a node that keeps its own",
    "predict": "label samples",
    "score": "print the accuracy on labelled samples, and each class's results",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
    fit, predict, score = (
        actions.add_parser(name, help=text, description=text) for name, text in _PURPOSES.items()
    )
    fit.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run folder")
    fit.add_argument("--pool", action="store_true", help="read all files in one place, as one node")
    add_set_argument(fit, "such as method.n_components=2000, network.topology=grid or faults.link_loss=0.3")
    fit.add_argument("--resume", action="store_true", help="go on from the folder's last checkpoint")
    predict.add_argument("--out", type=Path, required=True, metavar="FILE", help="a .csv of labels")
    predict.add_argument("--scores", action="store_true", help="add a column with each class's probability")
    score.add_argument("--run-dir", type=Path, metavar="DIR", help="the run to store the scores in")
    for action in (predict, score):
        action.add_argument("--model", type=Path, required=True, help="a fit's run folder, or its .h5 file")
    for action in (fit, predict):
        action.add_argument("--overwrite", action="store_true", help="replace an earlier result")
    for action in (fit, predict, score):
        add_files_argument(action)
        add_reading_arguments(action)


def main(args: argparse.Namespace, world: World) -> int:
    from ddl_mpi.readers.reader import expand

    files = world.survive(lambda: world.on_root(lambda: expand(args.files)))
    if args.label_file and len(files) > 1:
        raise InputError(f"--label-file goes with one file of samples, not {len(files)}")
    if args.action == "score":
        world.survive(lambda: _score(args, files, world))
    elif args.action == "predict":
        world.on_root(lambda: _predict(args, files))
    elif args.pool or len(files) == 1:
        return world.on_root(lambda: _fit(args, [files], World()))
    else:
        return _fit(args, [[file] for file in files], world)
    return 0


def _read(args: argparse.Namespace, files: list[Path], is_shown: bool, model: Model | None) -> Samples:
    from ddl_mpi.readers.reader import read_samples

    reading = reading_from(args, like=model and model.features, needs_labels=args.action != "predict")
    samples = read_samples(files, reading)
    if is_shown:
        print(samples.summary(), flush=True)
    return samples


def _fit(args: argparse.Namespace, nodes: list[list[Path]], world: World) -> int:
    from ddl_mpi.config.parsing import parse_assignments
    from ddl_mpi.runs.folder import RunFolder
    from ddl_mpi.runs.verdict import describe_run
    from ddl_mpi.tasks.classify.across_nodes import classifier_config, fit_across_nodes

    config = classifier_config(parse_assignments(args.set))
    with progress(world, "iteration") as report:
        _, result = fit_across_nodes(
            config,
            len(nodes),
            lambda node: _read(args, nodes[node], node == 0, None),
            world,
            paths=[files[0] for files in nodes],
            folder=RunFolder(args.out, args.resume, args.overwrite),
            report=report if len(nodes) > 1 else None,
        )
    summary = result.summary
    about, least = summary["classifier"], config.method["min_samples"]
    lines = [
        f"Fitted {about['atoms']:,} atoms to {about['samples']:,} samples of {about['classes']} classes "
        f"in {summary['learn_seconds']:.3g} s."
    ]
    if len(nodes) > 1:
        lines += describe_run(summary)
        if not about["solved"]:
            lines.append("The nodes' sums were still apart in the last iteration; raise `iterations`.")
        if about["blended"] or about["withheld"]:
            lines.append(
                f"Privacy: {about['blended']:,} samples were blended and {about['withheld']:,} "
                f"withheld, so that no sum covers fewer than {least} different samples (method.min_samples)."
            )
    elif len(nodes[0]) > 1:
        lines.append(f"POOLED: the samples of {len(nodes[0])} files were read in one place.")
    if world.is_root:
        print(*lines, f"The model is in {args.out}", sep="\n", flush=True)
    world.survive(world.wait_for_all)  # a rank that left with status 1 would have the launcher end the root
    return 0 if summary["converged"] else 1


def _load(path: Path) -> Model:
    from ddl_mpi.tasks.classify.model_file import load_model

    model, converged = load_model(path)
    if not converged:
        print(f"ddl-mpi: the nodes that fitted {path} did not agree on it", file=sys.stderr)
    return model


def _predict(args: argparse.Namespace, files: list[Path]) -> None:
    from ddl_mpi.storage.atomic import write_text
    from ddl_mpi.storage.rows import spreadsheet_cell
    from ddl_mpi.tasks.classify.scoring import score_blocks

    if args.drop_missing:
        raise InputError("--drop-missing would leave the labels out of step with the rows; fill the gaps")
    check_output(args.out, [*files, args.label_file or files[0]], args.overwrite, (".csv",))
    model, text, total = _load(args.model), io.StringIO(), 0
    table = csv.writer(text, lineterminator="\n")
    table.writerow(["file", "sample", "label", *(f"p({label})" for label in model.classes if args.scores)])
    for file in files:
        name, numbers = spreadsheet_cell(str(file)), itertools.count(1)
        for scores in score_blocks(model, _read(args, [file], file == files[0], model)):
            labels = model.classes[scores.argmax(axis=1)].tolist()
            chances = model.probabilities(scores) if args.scores else scores[:, :0]
            for label, row in zip(labels, chances, strict=True):
                table.writerow([name, next(numbers), spreadsheet_cell(label), *map("{:.6g}".format, row)])
            total += len(labels)
    write_text(args.out, text.getvalue())
    print(f"Wrote {total:,} labels to {args.out}")


def _score(args: argparse.Namespace, files: list[Path], world: World) -> None:
    from ddl_mpi.runs.folder import load_run
    from ddl_mpi.tasks.classify.scoring import describe_scores, store_scores, summarise, tally

    def begin() -> tuple[Model, Path | None]:
        if args.run_dir:
            load_run(args.run_dir)  # refused before any work
        return _load(args.model), args.run_dir or (args.model if args.model.is_dir() else None)

    model, folder = world.on_root(begin)
    mine = files[world.rank * len(files) // world.size : (world.rank + 1) * len(files) // world.size]
    with world.together():
        own = sum((tally(model, _read(args, [file], file == files[0], model)) for file in mine), Counter())
    counts = sum(world.gather(own), Counter())

    def finish() -> None:
        scores = summarise(model, counts) | {"files": [str(path) for path in args.files]}
        print(*describe_scores(scores), sep="\n", flush=True)
        if folder:
            store_scores(folder, scores)

    world.on_root(finish)
