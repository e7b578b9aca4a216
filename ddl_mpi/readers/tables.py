"""Users' text tables, read by pandas: their columns, and their cells as checked numbers or as text."""

import csv
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np

from ddl_mpi.errors import InputError, unknown
from ddl_mpi.names import is_possible_sample
from ddl_mpi.readers.table_layout import DATE, MISSING, STRAY_QUOTE, Layout, find_layout, is_row, records

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".tab", ".data")
MAX_TABLE_BYTES = 2**31
UNREAD = "(not read)"
"""Stands for the cells of a column that pandas stored in a form of its own."""

_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\s*:?", re.IGNORECASE)
_LIKE_A_NUMBER = re.compile(r"[-+(\u2212$€£<>~ ]*[.,]?\d")


def column_numbers(choices: Iterable[str], names: Sequence[str] | None, width: int, source: Any) -> list[int]:
    """The columns, from 0, that a user means by names, numbers from 1, ranges like 3-10, or `last`."""
    lowered = [name.lower() for name in names or []]
    columns: list[int] = []
    for choice in choices:
        key = choice.strip().lower()
        if lowered.count(key) > 1:
            raise InputError(f"{source} has several columns named {choice!r}; give its number instead")
        if key in lowered:
            columns.append(lowered.index(key))
        elif span := re.fullmatch(r"(\d+)(?:-(\d+))?", key.replace("last", str(width))):
            first, last = int(span[1]), int(span[2] or span[1])
            if not 1 <= first <= last <= width:
                raise InputError(f"{source} has no column {choice}; its columns are 1 to {width}")
            columns.extend(range(first - 1, last))
        elif names:
            raise InputError(f"{source}: {unknown('column', choice, filter(None, names[:200]))}")
        else:
            raise InputError(f"{source} has no column names, so give a number from 1 in place of {choice!r}")
    return columns


class Table:
    """A table's rows. Columns are numbered from 0."""

    def __init__(
        self,
        path: Path,
        layout: Layout,
        frame: Any,
        reopen: Callable[[], IO[str]] | None = None,
        counts_blanks: bool = False,
    ) -> None:
        self._counts_blanks = counts_blanks
        self.path, self.layout, self._frame, self._reopen = path, layout, frame, reopen
        self.count, self.width = frame.shape
        self.names = layout.names and [*layout.names, *[""] * self.width][: self.width]
        self._is_parsed = [dtype.kind in "iufb" for dtype in frame.dtypes]

    @classmethod
    def of_records(cls, path: Path, array: np.ndarray) -> Table:
        """From an array with named fields."""
        import pandas as pd

        names, columns = list(array.dtype.names or ()), []
        for name in names:
            if array[name].ndim > 1 or array[name].dtype.kind in "cV":
                raise InputError(f"the field {name!r} in {path} is not one number or word per row")
            cells = array[name].astype(array[name].dtype.newbyteorder("="))
            if cells.dtype.kind in "SO":
                cells = np.array(
                    [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]
                )
            columns.append(cells)
        return cls(path, Layout("", ".", 1, names, 0, True), pd.DataFrame(dict(enumerate(columns))))

    @cached_property
    def public_names(self) -> list[str] | None:
        """The names for files and messages: None if the header may be a row of data."""
        if not (self.names and self.layout.is_header_assumed):
            return self.names
        columns = [c for c in range(self.width) if not self.holds_words(c) and not self.is_empty(c)]
        parsed = [column for column in columns if self._is_parsed[column]]
        # NumPy deletes the decimal point from the name of a field, so those integers prove nothing.
        get_values = (lambda: self.numbers(parsed)) if self._reopen else None
        return None if is_possible_sample([self.names[c] for c in columns], get_values) else self.names

    def title(self, column: int) -> str:
        names = self.public_names
        return repr(names[column]) if names and names[column] else str(column + 1)

    def place(self, row: int, column: int) -> str:
        """A cell's address as an editor or a spreadsheet shows it."""
        index = int(self._frame.index[row])
        line = next(islice(self._records(), index, None), (index + 1,))[0]
        return f"{self.path}, row {line}, column {self.title(column)}"

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """The lines of each of pandas' rows, after the number of the first."""
        blanks = " \t\n".replace(self.layout.separator, "") + " "
        found = _numbered_records(self.path, self._reopen, self.layout) if self._reopen else ()
        return ((number, lines) for number, lines in found if self._counts_blanks or lines[0].strip(blanks))

    def refuse_stray_quotes(self) -> None:
        """A cell may hold line breaks, but not whole rows."""
        with self.path.open("rb") as file:
            if not any(b'"' in block for block in iter(lambda: file.read(2**20), b"")):
                return
        texts = (self._frame[column] for column in range(self.width) if not self._is_parsed[column])
        if any("\n" in "".join(map(str, cells.unique())) for cells in texts):
            shape = self.layout.separator, self.width, sum(self._is_parsed)
            for number, lines in self._records():
                if len(lines) > 1 and sum(is_row(line, *shape) for line in lines) > 1:
                    raise InputError(f"{self.path}, line {number}: {STRAY_QUOTE}")

    def is_empty(self, column: int) -> bool:
        return bool(self._frame[column].isna().all())

    def has_missing(self, column: int) -> bool:
        return self._frame[column].hasnans

    def holds_words(self, column: int) -> bool:
        """Whether a column is names or dates, rather than numbers with or without mistakes."""
        if self._is_parsed[column]:
            return False
        cells = self._frame[column]
        some = cells.iloc[:: max(1, len(cells) // 500)].dropna().unique()
        if len(some) < 20:  # rare readings among marks such as "-" still make a column of numbers
            some = cells.dropna().unique()[:500]
        texts = [text for cell in some if (text := str(cell).strip()) not in MISSING]
        return bool(texts) and all(DATE.match(text) or not _LIKE_A_NUMBER.match(text) for text in texts)

    def text(self, column: int) -> np.ndarray:
        """A column in which no cell may be empty."""
        codes, values = self._frame[column].factorize()
        cells = np.array([*(str(value).strip() for value in values), ""])[codes]
        if cells[0] == UNREAD:
            raise InputError(
                f"pandas pickled the column {self.title(column)} of {self.path}, which is never loaded; "
                "save the table with to_csv, or --ignore the column"
            )
        if (cells == "").any():
            raise InputError(f"{self.place(int(np.argmax(cells == '')), column)}: the value is missing")
        return cells

    def numbers(self, columns: Sequence[int]) -> np.ndarray:
        """These columns as float64, with NaN for a missing value."""
        frame = self._frame if list(columns) == list(range(self.width)) else self._frame[list(columns)]
        for column in columns:
            if not self._is_parsed[column]:
                frame = frame.copy(deep=False)
                frame[column] = self._parse(column)
        return frame.to_numpy(np.float64)

    def _parse(self, column: int) -> Any:
        import pandas as pd

        cells = self._frame[column]
        text = cells.astype(str).str.strip().str.replace("\u2212", "-")
        if self.layout.decimal == ",":
            # pandas reads in pieces, and has already made numbers of the pieces that were clean.
            is_raw = cells.map(lambda cell: isinstance(cell, str))
            text = text.where(~is_raw, text.str.translate(str.maketrans(",.", ".,")))
        values = pd.to_numeric(text, errors="coerce")
        wrong = (values.isna() & cells.notna() & ~text.isin(MISSING)).to_numpy()
        if wrong.any():
            row = int(wrong.argmax())
            cell = str(cells.iloc[row])
            raise InputError(f"{self.place(row, column)}: {cell[:40]!r} is not a number; {self._cure(cell)}")
        return values

    def _cure(self, cell: str) -> str:
        if re.fullmatch(r"-?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?", cell):
            return "save the table without thousands separators"
        if re.fullmatch(r"-?\d*[.,]\d+", cell):
            mark = "comma" if self.layout.decimal == "," else "point"
            return f"the table is read with a decimal {mark} (see --decimal)"
        return "correct it, or name the column with --ignore or --label"

    def refuse_footer(self) -> None:
        for column in np.flatnonzero(np.logical_not(self._is_parsed)).tolist():
            cells = self._frame[column]
            last = cells.iloc[-1]
            if last == "```":
                raise InputError(f"{self.place(-1, column)}: a Markdown fence is no data; delete that row")
            if _SUMMARY.fullmatch(str(last).strip()) and (cells == last).sum() == 1:
                raise InputError(f"{self.place(-1, column)}: {last!r} marks a totals row; delete that row")


@contextmanager
def _named_failures(path: Path, line_of: Callable[[int], int] = int) -> Iterator[None]:
    import pandas as pd

    try:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    except (pd.errors.ParserError, csv.Error) as error:
        if "EOF inside string" in str(error):
            raise InputError(f"{path} has a quote that is never closed; close it, or remove it") from error
        reason = re.sub(r"(?<=in line )\d+", lambda record: str(line_of(int(record[0]))), str(error))
        raise InputError(f"{path} is not an even table: {reason.split('error: ')[-1].strip()}") from error


def _numbered_records(
    path: Path, reopen: Callable[[], IO[str]], layout: Layout
) -> Iterator[tuple[int, list[str]]]:
    number = layout.first_line
    with _named_failures(path), reopen() as file:
        for _, lines in records(islice(file, number - 1, None), layout.separator):
            yield number, lines
            number += len(lines)


def read_table(
    path: Path,
    header: bool | None = None,
    decimal: str | None = None,
    text_columns: Sequence[str] = (),
    all_text: bool = False,
    clean: Callable[[str], str] | None = None,
    keep_empty: bool = False,
) -> Table:
    """Columns that are named in `text_columns` keep their spelling: 007 stays 007, and NA stays NA.

    `clean` may change the text first, if it keeps the lines in their places. Empty rows are left out
    unless `keep_empty`, and always at the end. A blank line is a row only in a table of one column.
    """
    import pandas as pd

    def reopen() -> IO[str]:
        return (
            StringIO(clean(path.read_text(encoding="utf-8-sig")))
            if clean
            else path.open(encoding="utf-8-sig")
        )

    with _named_failures(path):
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise InputError(f"{path} is above the limit of 2 GB for a table; split it, or use .npy or HDF5")
        wanted = {name.strip().lower() for name in text_columns}
        with reopen() as file:
            layout = find_layout(path, file, header, decimal, wanted)
        verbatim = [column for column, name in enumerate(layout.names or []) if name.lower() in wanted]
        verbatim += [int(name) - 1 for name in wanted if name.isdigit() and not verbatim]

    def line_of(record: int) -> int:
        return next(islice(_numbered_records(path, reopen, layout), record - 1, None), (record,))[0]

    def parse(**options: Any) -> Any:
        with _named_failures(path, line_of), reopen() as file:
            for _ in range(layout.first_line - 1):  # pandas' skiprows would count records, not lines
                file.readline()
            return pd.read_csv(
                file,
                sep=r"\s+" if layout.separator == " " else layout.separator,
                decimal=layout.decimal,
                header=None,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                dtype=str if all_text else dict.fromkeys(verbatim, str) or None,
                **options,
            )

    frame = parse()
    if counts_blanks := keep_empty and frame.shape[1] == 1:
        frame = parse(skip_blank_lines=False, names=[0])
    if keep_empty:
        frame = frame.loc[: frame.last_valid_index()]
    elif frame[0].hasnans:  # only a row whose first cell is empty can be empty
        suspects = frame[frame[0].isna()]
        frame = frame.drop(suspects.index[suspects.isna().all(axis=1)])
    if frame.empty:
        raise InputError(f"{path} has no rows of data")
    table = Table(path, layout, frame, reopen, counts_blanks)
    table.refuse_stray_quotes()
    if layout.names and any(layout.names[table.width :]):
        raise InputError(f"{path} has {len(layout.names)} column names, but {table.width} columns of data")
    table.refuse_footer()
    return table
