"""Which columns of a table are features, which are labels, and which are neither."""

import re
from pathlib import Path

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.samples import LABEL_NAMES, Reading, Samples, as_labels, checked, in_columns, spans
from ddl_mpi.readers.tables import Table, column_numbers, read_table

_NO_FEATURE = re.compile(
    r"(.*[_ .-]|sensor|node|mote|sample|device)?id|unnamed: 0|date|datetime|timestamp", re.IGNORECASE
)
_CLOCK_NAME = re.compile(
    r"(t|time|date|day|datetime|timestamp|epoch|index|row|no|#)([_ (\[].*)?", re.IGNORECASE
)


def text_table(path: Path, reading: Reading) -> Table:
    labels = [reading.label] if reading.label else [*LABEL_NAMES]
    # An empty row is a sample or a time step of which nothing is known, unless rows must say whose they are.
    keep_empty = bool(reading.allow_missing) and not (reading.label or reading.by)
    texts = labels + ([reading.by] if reading.by else [])
    return read_table(path, reading.header, reading.decimal, texts, keep_empty=keep_empty)


def table_samples(table: Table, reading: Reading, labels: np.ndarray | None) -> Samples:
    path, chosen = table.path, [name for name in (reading.label, reading.by) if name]

    def find(*choices: str) -> list[int]:
        return column_numbers(choices, table.names, table.width, path)

    features = find(*reading.columns)
    taken = {*find(*reading.ignore), *find(*chosen)}
    label = find(reading.label)[0] if reading.label else None
    if label is None and labels is None:
        label = _label_column(table, taken | set(features), reading.needs_labels)
    left_out: list[int] = []
    if not features:
        candidates = [
            c for c in range(table.width) if c not in taken and c != label and not _is_margin(table, c)
        ]
        left_out = [column for column in candidates if _is_no_feature(table, column, len(candidates) == 1)]
        features = sorted(set(candidates) - set(left_out))
    features = [column for column in features if column not in taken]
    if not features:
        raise InputError(f"{path} has no columns of numbers, or no rows below its header")

    values = table.numbers(features)
    named = Features(len(features), tuple(table.names[c] for c in features) if table.names else None)
    is_settled = reading.samples is None and (
        not named.is_numbered or label is not None or reading.by is not None
    )
    turned = not is_settled and in_columns(
        str(path), table.count, len(features), reading, None if labels is None else len(labels)
    )
    if turned and (label is not None or reading.by):
        raise InputError(f"{path} is read with one sample per column, so no column can label them")
    if label is not None:
        labels = as_labels(table.text(label))
    rows = values.T if turned else values
    samples = Samples(
        str(path),
        len(rows),
        Features(table.count) if turned else named if table.public_names else Features(named.width),
        rows.dtype,
        lambda: (rows[span] for span in spans(*rows.shape)),
        _notes(table, turned, label, left_out, features),
        labels,
        as_labels(table.text(find(reading.by)[0])) if reading.by else None,
    )

    def place(sample: int, feature: int) -> str:
        return table.place(feature, features[sample]) if turned else table.place(sample, features[feature])

    return checked(samples, place, reading)


def _label_column(table: Table, taken: set[int], is_needed: bool) -> int | None:
    free = [column for column in range(table.width) if column not in taken]
    named = [column for column in free if table.names and table.names[column].lower() in LABEL_NAMES]
    if len(named) > 1:
        raise InputError(
            f"{table.path} has {len(named)} columns that may be labels; see --label and --ignore"
        )
    if is_needed and not named:
        # One column of words that repeat can only be the classes.
        named = [column for column in free if table.holds_words(column)]
        if len(named) != 1 or 2 * len(set(table.text(named[0]))) > table.count:
            return None
    return named[0] if named else None


def _is_margin(table: Table, column: int) -> bool:
    """A nameless, empty column, as a separator at the start or end of each line leaves."""
    is_nameless = not table.names[column] if table.names else column in (0, table.width - 1)
    return is_nameless and table.is_empty(column)


def _is_no_feature(table: Table, column: int, is_alone: bool) -> bool:
    """Words, dates, ids, and row numbers or times that run one way."""
    name = table.names[column] if table.names else ""
    if _NO_FEATURE.fullmatch(name) or table.holds_words(column):
        return True
    if is_alone or not (_CLOCK_NAME.fullmatch(name) or (column == 0 and not name)):
        return False
    steps = np.diff(table.numbers([column])[:, 0])
    if not table.names:
        return len(steps) >= 8 and bool((steps == 1).all())
    # A log of several sensors starts its clock again for each.
    against, along = sorted(np.count_nonzero(moves) for moves in (steps < 0, steps > 0))
    return not name or bool(along and against <= len(steps) // 10)


def _notes(
    table: Table, turned: bool, label: int | None, left_out: list[int], features: list[int]
) -> tuple[str, ...]:
    notes = [f"one per {'column' if turned else 'row'}"]
    if table.names is None:
        notes.append("no header")
    elif table.public_names is None:
        notes.append("the header may be a sample, so it is not stored and columns are matched by position")
    elif len(features) <= 8:
        notes.append(f"numbers from {', '.join(map(table.title, features))}")
    if table.layout.skipped:
        notes.append(f"skipped {table.layout.skipped} more line(s) above the data")
    if table.layout.decimal == ",":
        notes.append("decimal commas")
    if label is not None:
        notes.append(f"labels from column {table.title(label)}")
    if left_out:
        titles = ", ".join(map(table.title, left_out[:10])) + (", ..." if len(left_out) > 10 else "")
        notes.append(f"left out as text, dates or ids: column {titles}")
    return tuple(notes)
