"""A network as users write it down: a table of links, or of node positions."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.table_layout import MISSING
from ddl_mpi.readers.tables import Table, read_table
from ddl_mpi.storage.shards import natural_order

_NUMBERED = [f"node{gap}{{}}" for gap in ("", "_", " ")]
_SOURCES = ("source", "from", "src", "start", *(name.format(end) for name in _NUMBERED for end in "1a"))
_TARGETS = ("target", "to", "dst", "dest", "destination", "end")
_END_NAMES = (*_SOURCES, *_TARGETS, *(name.format(end) for name in _NUMBERED for end in "2b"))
_AXIS = re.compile(r"(?:.*[_ ])?([xyz])(?:[_ (\[].*)?")
_ID = re.compile(r"|.*(id|node|name|sensor|mote|index)")
_SITE = re.compile(r"site|station|device|source|label")


def _without_remarks(text: str) -> str:
    """Without networkx's {attributes}, a leading count, and the comments after the first row."""
    text = re.sub(r"""(?m)(?<=\S)([ \t]+# .*|[ \t,;|]{1,9}"?\{.*\}"? *)$""", "", text)
    top = re.match(r"((?:[ \t]*(?:[#%].*)?\n)*+)(\d+[ \t,;]*(?=\n))?", text)
    assert top
    return top[1] + re.sub(r"(?m)^ *#(?!\S*[!?]|N/A).*", "", text[top.end() :])


def _label(cell: str) -> str:
    """Programs that save floats write node 1 as 1.0 or 1.000e+00."""
    if re.fullmatch(r"\d+(\.\d*)?e[-+]?\d+|\d+\.0*", cell, re.IGNORECASE) and float(cell).is_integer():
        return str(int(float(cell)))
    return cell


def node_names(table: Table, column: int) -> list[str]:
    cells = table.text(column).tolist()
    for row, cell in enumerate(cells):
        if cell in MISSING or cell == "inf" or cell.startswith("#"):
            raise InputError(f"{table.place(row, column)}: {cell!r} is not the name of a node")
    return [_label(cell) for cell in cells]


def _filled_columns(table: Table) -> list[int]:
    return [column for column in range(table.width) if not table.is_empty(column)]


def read_edges(path: Path) -> list[tuple[str, str]]:
    """The two ends of each link. Further columns, such as weights, are not used."""
    table = read_table(path, decimal=".", text_columns=_END_NAMES, all_text=True, clean=_without_remarks)
    columns = [column for column, name in enumerate(table.names or []) if name.lower() in _END_NAMES]
    columns.sort(key=lambda column: (table.names or [])[column].lower() not in _SOURCES)
    if len(columns) != 2:
        columns = [column for column in _filled_columns(table) if not table.names or table.names[column]]
    if len(columns) < 2:
        raise InputError(f"{path} must have two columns: the nodes at the ends of each link")
    is_square = not table.names and table.count == table.width > 3
    if is_square and all(set(table.text(column)) <= {"0", "1"} for column in columns):
        raise InputError(f"{path} is an adjacency matrix; list one link per row instead")
    pairs = list(zip(node_names(table, columns[0]), node_names(table, columns[1]), strict=True))
    return pairs[1:] if not table.names and _starts_with_sizes(path, pairs) else pairs


def _starts_with_sizes(path: Path, pairs: list[tuple[str, str]]) -> bool:
    """Whether the first row is the numbers of nodes and of links, as many programs write them."""
    first, *links = pairs
    nodes = {label for link in links for label in link}
    if first != (str(len(nodes)), str(len(links))):
        return False
    if set(first) <= nodes and first[0] != first[1] and first not in links:
        raise InputError(
            f"the first row of {path}, {' '.join(first)}, may be a link or the numbers of nodes and links; "
            "delete it, or put the header `source target` above it"
        )
    return True


class PositionTable(NamedTuple):
    points: np.ndarray
    """Two or three coordinates per row."""
    ids: list[str] | None
    name_columns: list[list[str]]
    """Columns of distinct values, which may name the nodes whatever their headers are."""


def read_positions(path: Path) -> np.ndarray:
    """Two or three coordinates per node. With an id column, the nodes are in the natural order of the ids."""
    points, ids, _ = read_position_table(path)
    rows = {label: row for row, label in enumerate(ids or ())}
    return points[[rows[label] for label in natural_order(rows)]] if ids else points


def read_position_table(path: Path) -> PositionTable:
    table = read_table(path, clean=_without_remarks)
    names = [name.lower() for name in table.names or []]
    columns = _filled_columns(table)
    axes = {match[1]: column for column, name in enumerate(names) if (match := _AXIS.fullmatch(name))}
    if names:
        ids = [column for column in columns if _ID.fullmatch(names[column])]
    else:
        ids = columns[:1] if _starts_with_ids(table, columns) else []
    if {"x", "y"} <= axes.keys():
        columns = [axes[axis] for axis in sorted(axes)]
    else:
        columns = [column for column in columns if column not in ids and not table.holds_words(column)]
    if len(columns) not in (2, 3):
        raise InputError(f"{path} has {len(columns)} columns of coordinates; name them x, y and perhaps z")
    points = table.numbers(columns)
    for row, column in np.argwhere(~np.isfinite(points))[:1]:
        raise InputError(f"{table.place(row, columns[column])}: the coordinate is missing or infinite")
    name_columns = [
        labels
        for column in _filled_columns(table)
        if table.holds_words(column) or (names and _SITE.fullmatch(names[column]))
        if not table.has_missing(column)
        and len(set(labels := list(map(_label, table.text(column).tolist())))) == table.count
    ]
    if not ids:
        return PositionTable(points, None, name_columns)
    rows: dict[str, int] = {}
    for row, label in enumerate(node_names(table, ids[0])):
        if rows.setdefault(label, row) != row:
            raise InputError(f"{table.place(row, ids[0])}: node {label} is listed twice")
    return PositionTable(points, list(rows), name_columns)


def _starts_with_ids(table: Table, columns: list[int]) -> bool:
    if len(columns) > 3 or table.holds_words(columns[0]):
        return True
    first = table.numbers(columns[:1])[:, 0]
    if len(columns) < 3 or len(set(first)) < len(first) or (first % 1).any():
        return False
    if first.min() in (0, 1) and np.ptp(first) == len(first) - 1:
        return True
    raise InputError(f"the first column of {table.path} may be ids or x; add a header: id x y, or x y z")
