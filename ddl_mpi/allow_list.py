"""The allow-list: all that a node may report about its samples, apart from its method's messages and state.

Summaries, histories, checkpoints and other ranks' error messages are built from these values alone.
docs/privacy.md lists them for users, and tests/privacy/test_canary.py checks that nothing else gets out.
The per-atom totals behind a dictionary's statistics are listed in `runs.atom_usage.UsageTotals`.
"""

import re
import traceback
from typing import TYPE_CHECKING, NamedTuple

from ddl_mpi.errors import ReportedError

if TYPE_CHECKING:  # the command must limit NumPy's threads before NumPy loads
    from ddl_mpi.features import Features


class ShardReport(NamedTuple):
    """What every non-empty node reports to the root before learning. It holds no sample value."""

    name: str
    sample_count: int
    columns: Features
    magnitude_bound: float
    """A power of two above the largest magnitude, which itself would be a value of one sample."""


class FitReport(NamedTuple):
    """How well atoms fit a node's samples. A node with too few distinct samples reports none.

    Each statistic is a mean over distinct samples in which no term exceeds 1 / `min_samples` of the total.
    """

    sample_count: int
    rms_value: float
    rms_error: float


HISTORY_COUNTERS = frozenset({"renewed", "shared", "sparsity"})
"""The counters that a method may add to the history: replaced atoms, sent coefficients, and code length."""

# These modules see settings, paths and reports, but no samples. Their error messages are sent unchanged.
_SAMPLE_FREE_MODULES = (
    "ddl_mpi.config",
    "ddl_mpi.estimators.parameters",
    "ddl_mpi.features",
    "ddl_mpi.network",
    "ddl_mpi.readers.edge_lists",
    "ddl_mpi.runs.census",
    "ddl_mpi.runs.folder",
    "ddl_mpi.training.checkpoints",
)
_QUOTED_TEXT = r"""(?<!\w)b?(?:'(?:\\.|[^'])*(?:'|$)|"(?:\\.|[^"])*(?:"|$))"""
_INTEGER = r"\d+(?:,\d{3})*(?![.,]?\d)"
# Of any other message, only the numbers and quoted texts that these phrases hold are sent.
_ALLOWED_PHRASES = (
    rf"\b(?:node|rank|row|line|column|version|dim|limit is|limit of) {_INTEGER}",
    rf"\bcolumn {_QUOTED_TEXT}",
    r"\(from [01]\)",
    rf"\b{_INTEGER} (?:sample|feature|row|column|field|band|atom|node|rank|value|classe|GB)s?\b",
    r"\bshape[ a-z=]{1,5}\([\d, ]*\)",
    r"\b\d+(?: x \d+)+\b",
    r"\b[0-3](?:-?D|-dimensional)\b",
    r"[\w./-]+\.[a-df-z]\w{1,4}\b",  # a file name; an e would be an exponent
)
_VALUE_PATTERNS = (_QUOTED_TEXT, r"\[.*", r"(?<![\w/.-])[-+]?\.?\d(?:[\w/+-]|[.,:]\w|\.(?=\s))*")
_PHRASE_OR_VALUE = re.compile(f"({'|'.join(_ALLOWED_PHRASES)})|{'|'.join(_VALUE_PATTERNS)}")


def redact_message(message: str) -> str:
    """The first line, without its lists, quoted texts and numbers, except for positions, counts and paths."""
    return _PHRASE_OR_VALUE.sub(lambda match: match[1] or "<withheld>", message.partition("\n")[0])


def redact_error(error: ReportedError, rank: int) -> ReportedError:
    """A copy of an error that `rank` has raised, which names the node and the cause but no sample value."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    message = str(error)
    if not frame.f_globals["__name__"].startswith(_SAMPLE_FREE_MODULES):
        redacted = redact_message(message)
        if redacted != message:
            message = f"{redacted.rstrip(':')} (the values stay on rank {rank})"
    return type(error)(message)
