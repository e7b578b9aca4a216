"""`shards.json`: which shards a folder was given, and where each came from."""

import json
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path

import msgspec

from ddl_mpi.errors import InputError
from ddl_mpi.runtime.input_files import SHARD_INDEX_NAME
from ddl_mpi.storage.atomic import write_text

INDEX_NAME = SHARD_INDEX_NAME
FORMAT_VERSION = 1
GROUP_SEPARATOR = ", "
"""Between the groups in the source of a shard that holds several."""


class Entry(msgspec.Struct):
    source: str
    samples: int


class Index(msgspec.Struct):
    format_version: int
    features: tuple[str, ...] | None
    shards: dict[str, Entry]


def write_index(folder: Path, names: Sequence[str] | None, shards: dict[str, Entry]) -> None:
    index = Index(FORMAT_VERSION, tuple(names) if names else None, shards)
    write_text(
        folder / INDEX_NAME, json.dumps(msgspec.to_builtins(index), indent=1, ensure_ascii=False) + "\n"
    )


def read_index(folder: Path) -> Index | None:
    path = folder / INDEX_NAME
    try:
        return _parsed(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InputError(f"cannot read {path} ({error}); delete it to take the shards as they are") from error


@lru_cache(1)  # each of thousands of shards may ask
def _parsed(content: bytes) -> Index:
    index = msgspec.json.decode(content.decode("utf-8-sig"), type=Index)
    if index.format_version > FORMAT_VERSION:
        raise ValueError(f"it has format version {index.format_version}; upgrade ddl-mpi")
    return index


def listed_shards(folder: Path) -> list[str]:
    index = read_index(folder)
    return list(index.shards) if index else []


def require_listed(folder: Path, listed: Collection[str], found: Collection[str]) -> None:
    """Without one of its shards, a folder would pass for a smaller network."""
    present = set(found)
    if gone := [name for name in listed if name not in present]:
        raise InputError(
            f"{folder / INDEX_NAME} lists {', '.join(gone[:5])}{', ...' * (len(gone) > 5)}, missing from the "
            f"folder; put it back, make the shards again, or delete {INDEX_NAME} to go on without it"
        )
