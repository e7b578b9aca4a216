"""A table of links with their times."""

from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.readers.edge_lists import node_names
from ddl_mpi.readers.tables import read_table

_COLUMNS = (("source", "from", "src"), ("target", "to", "dst"), ("start",), ("end", "stop"))
_LAST_ROUND = 10**9


def read_timetable(path: Path) -> tuple[list[tuple[str, str]], np.ndarray]:
    """The two ends of each link, and the rounds at which it starts and ends."""
    table = read_table(path, decimal=".", text_columns=_COLUMNS[0] + _COLUMNS[1], all_text=True)
    names = [name.lower() for name in table.names or []]
    columns = [names.index(name) for choices in _COLUMNS for name in choices if name in names]
    if not names:
        columns = [column for column in range(table.width) if not table.is_empty(column)]
    if len(columns) != len(_COLUMNS):
        raise InputError(f"{path} must have the four columns source, target, start and end")
    times = table.numbers(columns[2:])
    is_sound = (times % 1 == 0).all(axis=1) & (times[:, 0] >= 0) & (np.diff(times)[:, 0] > 0)
    for row in np.flatnonzero(~is_sound | (times[:, 1] > _LAST_ROUND))[:1]:
        raise InputError(
            f"{table.place(row, columns[2])}: start and end must be whole numbers of rounds from 0 to "
            f"{_LAST_ROUND:,}, with the end after the start"
        )
    ends = (node_names(table, column) for column in columns[:2])
    return list(zip(*ends, strict=True)), times.astype(np.int64)
