"""Names that users give to columns and nodes: which spellings are equal, and which may be sample values."""

import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

# Data frame libraries add a suffix to a repeated header cell, and invent a name for an empty one.
_VALUE_PATTERN = re.compile(
    r"([-+\u2212]?((\d[\d.,]*|[.,]\d+)(e[-+]?\d+)?|inf|nan)|n/?a|#n/a|null|none|true|false|\??|unnamed: \d+)"
    r"(\.\d+|_duplicated_\d+)?",
    re.IGNORECASE,
)
_WHOLE_FLOAT_PATTERN = re.compile(r"([-+]?(?:0|[1-9]\d{0,99}))(?:[.,]0{0,2}|\.0+)")
_SCIENTIFIC_PATTERN = re.compile(r"[-+]?\d\.\d+e[-+]?\d{1,2}")


def normalize_text(text: str) -> str:
    """Return `text` without differences in case, runs of whitespace, Unicode form or invisible characters."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return " ".join("".join(char for char in text if unicodedata.category(char) != "Cf").split())


def normalize_node_name(name: str) -> str:
    """As `normalize_text`, and with a whole number that was written as a float, like 1.0, as an integer."""
    name = normalize_text(name)
    if match := _WHOLE_FLOAT_PATTERN.fullmatch(name):
        return str(int(match[1]))
    if _SCIENTIFIC_PATTERN.fullmatch(name) and float(name).is_integer():
        return str(int(float(name)))
    return name


def is_possible_sample(names: Sequence[str], get_values: Callable[[], np.ndarray] | None = None) -> bool:
    """Whether column `names` may be the first row of a table without a header, and so must stay local.

    Integers are identifiers if they count the columns, stand beside words, or are above fractional values.
    `get_values` returns those columns as floats.
    """
    values = [name for name in names if _VALUE_PATTERN.fullmatch(name.strip())]
    if 2 * len(values) <= len(names):
        return False
    if not all(map(str.isdecimal, values)):
        return True
    if len(values) < len(names) or set(names) == set(map(str, range(len(names)))):
        return False
    if get_values is None:
        return True
    has_fractions = (np.abs(np.modf(get_values())[0]) > 0).any(axis=0)
    return 2 * int(has_fractions.sum()) <= len(names)
