"""The failures that are reported as one message, without a traceback."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_parameters: ContextVar[Mapping[str, str]] = ContextVar("parameters")


class ReportedError(Exception):
    """A failure whose message says all that the user needs."""

    status = 1


class InputError(ReportedError, ValueError):
    """A file, key or argument is wrong."""

    status = 2


class StorageError(ReportedError):
    """A result could not be written."""


class StoppedError(ReportedError):
    """The run was asked to stop, and has saved a checkpoint."""

    status = 75


def called(key: str) -> str:
    """For a message: a key of the config, or the Python parameter that set it."""
    return _parameters.get({}).get(key, key)


@contextmanager
def parameter_names(by_key: Mapping[str, str]) -> Iterator[None]:
    token = _parameters.set(by_key)
    try:
        yield
    finally:
        _parameters.reset(token)


def unknown(what: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a hint."""
    choices = sorted(known)
    from difflib import get_close_matches  # only a failing start pays for it

    nearest = get_close_matches(name.lower(), choices, n=1)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {what} {name!r}; {hint}")
