"""The options that several commands share, most of which say how users' files are read."""

import argparse
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddl_mpi.errors import InputError
from ddl_mpi.runtime import input_files

if TYPE_CHECKING:
    from ddl_mpi.readers.samples import Reading


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _names(text: str) -> list[str]:
    return text.split(",")


def add_set_argument(parser: argparse._ActionsContainer, meaning: str) -> None:
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE", help=meaning)


def add_files_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "files", type=Path, nargs="+", metavar="FILE", help="tables, arrays, pictures, or folders of them"
    )


def add_reading_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "tables and arrays", "A COLUMN is a name, a number from 1, or `last`."
    ).add_argument
    add("--samples", choices=("rows", "columns"), help="where the samples are (default: rows)")
    add("--array", metavar="NAME", help="the array to read from a file that holds several")
    lists: dict[str, Any] = {"type": _names, "action": "extend", "default": [], "metavar": "COLUMN,..."}
    add("--columns", **lists, help="the features; ranges like 3-10 work (default: the columns of numbers)")
    add("--ignore", **lists, help="columns to leave out")
    add("--label", metavar="COLUMN", help="the column or array of class labels")
    add("--label-file", type=Path, metavar="FILE", help="a separate file with one label per sample")
    add("--header", choices=("yes", "no"), help="whether a table has column names (default: detect)")
    add("--decimal", choices=("point", "comma"), help="a table's decimal mark (default: detect)")
    add("--drop-missing", action="store_true", help="leave out samples with missing or infinite values")
    add = parser.add_argument_group("time series and pictures").add_argument
    add("--window", type=positive, metavar="STEPS", help="rows are time steps: cut windows of this length")
    add("--patch", type=positive, metavar="PIXELS", help="the side of the patches to cut from pictures")
    add("--step", type=positive, help="between windows (default: 1) or patches (default: a quarter side)")
    add("--keep-mean", action="store_true", help="do not subtract each patch's mean")


def reading_from(args: argparse.Namespace, **overrides: Any) -> Reading:
    from ddl_mpi.readers.samples import Reading

    given = {field.name: getattr(args, field.name) for field in fields(Reading) if field.name in args}
    given["header"] = {"yes": True, "no": False}.get(args.header)
    given["decimal"] = {"point": ".", "comma": ","}.get(args.decimal)
    return Reading(**given | overrides)


def check_output(
    out: Path, inputs: Sequence[Path], overwrite: bool, suffixes: Sequence[str], option: str = "out"
) -> None:
    """Refuse, before any work, an output file of an unknown kind or one that would replace something."""
    from ddl_mpi.storage.atomic import refuse_overwrite

    if out.suffix.lower() not in suffixes or out.is_dir():
        raise InputError(f"--{option} {out} must be a file that ends in {' or '.join(suffixes)}")
    input_files.note(inputs)
    refuse_overwrite(out, overwrite)
