"""Where a table starts in a text file and how it is written, judged from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO

from ddl_mpi.errors import InputError

MISSING = ("", "NA", "N/A", "n/a", "na", "NaN", "nan", "NAN", "-nan", "null", "NULL", "None", "#N/A", "?")
DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}|\d{1,2}:\d\d|\d{4}-(\d\d|[QW]\d+)$|\d{1,2}[ -][^\W\d]{3,9}\.?[ -]\d{2,4}"
)

STRAY_QUOTE = "a quote opens here and swallows the next rows; close it, or remove it"

_COMMENT = ("#", "%", "sep=")  # the last is a hint for Excel
_SEPARATORS = ("\t", ";", "|", ",", " ")  # a comma may be a decimal mark, so the others go first
_HEAD_LINES, _HEAD_CHARACTERS, _LONGEST_LINE = 200, 2**14, 2**24
_NUMBER = re.compile(r"[-+]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf)", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+(e[-+]?\d+)?", re.IGNORECASE)
_CORNER = re.compile(
    r"(time|date|datetime|timestamp|id|name|sample|index)([ _]?id| ?[(\[].*)?", re.IGNORECASE
)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Rows = dict[int, list[str]]
"""Each record's cells, by the number of its first line, from 1."""


@dataclass(frozen=True)
class Layout:
    separator: str
    """A space stands for any run of blanks."""
    decimal: str
    first_line: int
    """Of the data, from 1."""
    names: list[str] | None
    skipped: int
    """Lines of text above the data, other than the header."""
    is_header_assumed: bool = False
    """Whether nothing in the file shows that `names` are a header, so that they may be a row of data."""


def find_layout(
    path: Path, file: IO[str], header: bool | None, decimal: str | None, wanted: Collection[str]
) -> Layout:
    """`wanted` holds column names, in lower case, that mark a line as the header."""
    lines = _head(path, file)
    separator, rows = _separate(lines, wanted)
    if not rows:
        raise InputError(f"{path} is empty")
    body = list(rows.values())[len(rows) // 2 :]
    width = Counter(map(len, body)).most_common(1)[0][0]
    numeric = _numeric_columns(body, width)
    first, names, is_assumed = _find_data(path, rows, numeric, width, header, wanted)
    for number, cells in rows.items():
        swallowed = (line for cell in cells for line in cell.split("\n")[1:]) if number < first else ()
        if any(is_row(line, separator, width, len(numeric)) for line in swallowed):
            raise InputError(f"{path}, line {number}: {STRAY_QUOTE}")
    while first > 1 and _only_looks_like_a_comment(lines[first - 2], separator, width, numeric):
        first -= 1
    if names is None and header is not False and first > 1:
        names = _informal_header(lines[first - 2], separator, width)
        rows |= {first - 1: names} if names else {}
    data = {number: cells for number, cells in rows.items() if number >= first}
    above = [cells for number, cells in rows.items() if number < first]
    if separator == "," and all(_is_plain_number(",".join(cells)) for cells in data.values()):
        one_name = above[-1] if above and len(above[-1]) == 1 else None
        if decimal == ",":
            return Layout(";", ",", first, one_name, max(0, len(above) - 1), is_assumed)
        if decimal is None and one_name:
            raise InputError(
                f"{path}, line {first}: {lines[first - 1].strip()!r} may be two numbers, or one with a "
                "decimal comma; pass --decimal point or --decimal comma"
            )
    skipped = sum(cells != names and ["", *cells] != names for cells in above)
    return Layout(separator, decimal or _decimal_mark(path, data), first, names, skipped, is_assumed)


def _only_looks_like_a_comment(line: str, separator: str, width: int, numeric: list[int]) -> bool:
    """A row that starts with a spreadsheet's error value, like #N/A, or with an id like #12."""
    if not line.startswith(_COMMENT) or len(cells := _split(line, separator)) != width:
        return False
    has_id = bool(numeric and numeric[0]) and is_row(line, separator, width, len(numeric))
    return has_id or cells[0] in MISSING or cells[0].endswith(("!", "?"))


def _informal_header(line: str, separator: str, width: int) -> list[str] | None:
    """NumPy writes its header as a comment. Between blanks, names that hold blanks are set further apart."""
    bare = line.lstrip("#% ").strip()
    if line.startswith(_COMMENT):
        # A remark of two or three words may have a word for each column by chance.
        is_telling = width > 3 or len(_split(line, separator)) == width
        ways = [_split(bare, separator)] * is_telling
    else:
        ways = [re.split(r"\s{2,}|\t", bare), bare.split()] * (separator == " ")
    return next((names for names in ways if len(names) == width and not any(map(_is_number, names))), None)


def _head(path: Path, file: IO[str]) -> list[str]:
    lines, filled, characters = [], 0, 0
    for line in iter(lambda: file.readline(_LONGEST_LINE), ""):
        lines.append(line)
        if "\0" in line or len(line) == _LONGEST_LINE:
            raise InputError(f"{path} is not a table in UTF-8 text (see line {len(lines)})")
        if line.strip() and not line.startswith(_COMMENT):
            filled, characters = filled + 1, characters + len(line)
        if filled == _HEAD_LINES or (characters > _HEAD_CHARACTERS and len(line) * 6 < characters):
            break
    return lines


def records(
    lines: Iterable[str], separator: str, strict: bool = False
) -> Iterator[tuple[list[str], list[str]]]:
    """Each record's cells and its lines, by the rules that pandas follows too."""
    taken: list[str] = []

    def feed() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line.replace("\t", " ").strip(" \n") + "\n" if separator == " " else line

    for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=strict):
        yield [cell.strip() for cell in cells], taken.copy()
        taken.clear()


def _split(line: str, separator: str) -> list[str]:
    return next(records([line], separator))[0]


def is_row(line: str, separator: str, width: int, numbers: int) -> bool:
    """Whether a line, without its quotes, has the cells of a whole row and so many numbers among them."""
    cells = _split(line.replace('"', ""), separator)
    found, gaps = sum(map(_is_number, cells)), sum(cell in MISSING for cell in cells)
    return len(cells) >= width and found + (gaps if found else 0) >= numbers


def _rows(lines: list[str], separator: str) -> Rows:
    rows, start = {}, 0
    while start < len(lines):
        cells: list[str] = []
        taken = [lines[start]]
        if taken[0].strip() and not taken[0].startswith(_COMMENT):
            rest = (lines[index] for index in range(start, len(lines)))
            try:
                cells, taken = next(records(rest, separator, strict=True))
            except csv.Error:  # a stray quote, which must not hide what kind of line this is
                cells = _split(taken[0].replace('"', "") if taken[0].count('"') % 2 else taken[0], separator)
        if any(cells):
            rows[start + 1] = cells
        start += len(taken)
    return rows


def _separate(lines: list[str], wanted: Collection[str]) -> tuple[str, Rows]:
    """The separator that splits most of the later records and finds most digits, and the records."""
    text = "".join(lines)
    found: dict[str, tuple[Rows, list[list[str]]]] = {}
    is_one_column = text.lstrip().partition("\n")[0].strip().lower() in wanted  # labels may hold blanks
    for separator in _SEPARATORS:
        if separator not in text or (separator == " " and (found or is_one_column)):
            continue
        rows = _rows(lines, separator)
        body = list(rows)[len(rows) // 2 :][-15:]
        # In "1,5 2,5" the blanks separate.
        words = (lines[number - 1].split() for number in body)
        if separator == "," and all(len(line) > 1 and all(map(_is_plain_number, line)) for line in words):
            continue
        if 2 * sum(len(rows[number]) > 1 for number in body) > len(body):
            found[separator] = rows, [rows[number] for number in body]
    if not found:
        return ";", _rows(lines, ";")  # one column: any separator that is absent will do
    best = max(found, key=lambda mark: len("".join(filter(_is_number, chain(*found[mark][1])))))
    return best, found[best][0]


def _is_plain_number(cell: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(cell)) or cell.lstrip("-").isdigit()


def _is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _numeric_columns(body: list[list[str]], width: int) -> list[int]:
    full = list(islice((cells for cells in reversed(body) if len(cells) == width), 5))
    return [column for column in range(width) if any(_is_number(cells[column]) for cells in full)]


def _find_data(
    path: Path, rows: Rows, numeric: list[int], width: int, header: bool | None, wanted: Collection[str]
) -> tuple[int, list[str] | None, bool]:
    """The first line of data, the column names, and whether only `header` makes them names."""

    def picked(number: int) -> list[str]:
        return [rows[number][column] for column in numeric if column < len(rows[number])]

    def is_text(number: int) -> bool:
        cells = picked(number) if numeric else rows[number]
        words = any(cell not in MISSING for cell in cells) or not any(cells)
        return words and not any(map(_is_number, cells))

    def naming_power(number: int) -> tuple[int, int, int]:
        names = {cell.lower() for cell in rows[number] if cell and cell[0] not in "([-"}
        return len(names.intersection(wanted)), len(names), number

    if not numeric:
        filled = (number for number, cells in rows.items() if sum(map(bool, cells)) >= min(2, width))
        start = next(filled, min(rows))
        if header or naming_power(start)[0] >= min(2, width):
            return _after(path, rows, start), rows[start], bool(header)
        return start, None, False
    mostly_numbers = (number for number in rows if 2 * sum(map(_is_number, picked(number))) > len(numeric))
    start = next(mostly_numbers, max(rows))
    above = [number for number in rows if number < start]
    titles = [n for n in above if is_text(n) and 2 * sum(map(bool, rows[n][: width + 1])) > width]
    titles = [n for n in titles if max(2, width - 1) <= len(rows[n]) <= width + 1 or len(rows[n]) == width]
    if titles and header is not False:
        line = max(titles, key=naming_power)
        first = next((number for number in above if number > line and not is_text(number)), start)
        names = rows[line]
        if len(names) == width - 1 and any(rows[start][-1:]):  # R leaves out the name of its row names
            names = ["", *names]
        return first, names, False
    first = next((number for number in above if not is_text(number)), start)
    try:
        is_detected = header is not False and _numbers_are_names(path, rows, first, wanted)
    except InputError:  # the row is ambiguous, which `header` decides
        if header is None:
            raise
        is_detected = False
    if header or is_detected:
        return _after(path, rows, first), rows[first], not is_detected
    return first, None, False


def _after(path: Path, rows: Rows, line: int) -> int:
    if line == max(rows):
        raise InputError(f"{path} has a header but no rows of data")
    return min(number for number in rows if number > line)


def _values(cells: list[str]) -> list[float]:
    try:
        return [float(cell.replace(",", ".")) for cell in cells if _is_number(cell)]
    except ValueError:
        return []


def _step(cells: list[str]) -> float | None:
    """The common difference of the numbers among these cells, if they have one."""
    steps = {round(after - before, 6) for before, after in pairwise(_values(cells))}
    return steps.pop() if len(steps) == 1 else None


def _are_ordered(numbers: list[str]) -> bool:
    """As wavelengths are, and so many that chance would not do it."""
    values = _values(numbers)
    return len(values) >= 8 and sorted(values) in (values, values[::-1])


def _numbers_are_names(path: Path, rows: Rows, line: int, wanted: Collection[str]) -> bool:
    """Whether a first row of numbers is a header: pandas' 0, 1, 2, sensors' ids, or wavelengths."""
    cells, below = rows[line], [cells for number, cells in rows.items() if number > line]
    numbers = [cell for cell in cells if _is_number(cell)]
    if any(cell.lower() in wanted and not _is_number(cell) for cell in cells):
        return True
    # "date, 101, 107" above dates, or an empty corner above row names, heads columns named by numbers.
    others = [row[0] for row in below]
    if others and cells[0] not in others and len(numbers) > 1:
        is_dated = cells[0][:1].isalpha() and all(DATE.match(cell) for cell in others)
        is_corner = not cells[0] and not any(map(_is_number, others))
        if is_corner and not all(map(str.isdigit, numbers)) and not _are_ordered(numbers):
            raise _names_or_data(path, line, numbers)
        if (is_dated and cells[0] not in MISSING) or is_corner or _CORNER.fullmatch(cells[0]):
            return True
    if not below or not _step(cells):
        return False
    counts = numbers == [str(count) for count in range(len(numbers))]
    if counts and not cells[0] and below[0][0]:
        return True
    if len(numbers) > 2 and _step(below[0]) == _step(cells):
        return False
    if counts and len(numbers) >= 8:
        return True
    if len(numbers) >= 8 or (counts and all("." in cell for cell in below[0])):
        raise _names_or_data(path, line, numbers)
    return False


def _names_or_data(path: Path, line: int, numbers: list[str]) -> InputError:
    return InputError(
        f"{path}, line {line}: the numbers {', '.join(numbers[:3])} may be column names or data; "
        "pass --header yes or --header no"
    )


def _decimal_mark(path: Path, rows: Rows) -> str:
    commas = [
        (number, cell)
        for number, cells in rows.items()
        if "," in "".join(cells)
        for cell in cells
        if _DECIMAL_COMMA.fullmatch(cell)
    ]
    if commas and all(_THOUSANDS.fullmatch(cell) for _, cell in commas):
        raise InputError(
            f"{path}, line {commas[0][0]}: the comma in {commas[0][1]!r} may mark decimals or thousands; "
            "pass --decimal comma, or save the table without thousands separators"
        )
    return "," if commas else "."
