"""The values of `--by`, where one group may be spelled in several ways."""

from contextlib import suppress
from dataclasses import replace
from decimal import Decimal, InvalidOperation

import numpy as np

from ddl_mpi.errors import InputError
from ddl_mpi.names import normalize_node_name
from ddl_mpi.readers.samples import Samples


def merge_group_spellings(samples: Samples) -> Samples:
    """Give each group its first spelling. Reject values that may or may not name the same group."""
    if samples.groups is None or samples.groups.dtype.kind != "U":
        return samples
    distinct, first_rows, inverse = np.unique(samples.groups, return_index=True, return_inverse=True)
    first_spellings: dict[str | Decimal, str] = {}
    merged, notes = distinct.copy(), []
    for index in np.argsort(first_rows):
        spelling = str(distinct[index])
        name = normalize_node_name(spelling)
        merged[index] = first = first_spellings.setdefault(_compute_similarity_key(name), spelling)
        if normalize_node_name(first) != name:
            raise InputError(
                f"{samples.source}: the --by values {first!r} and {spelling!r} may be one group or two; "
                "spell them alike, or pass --by-exact to make a group of every spelling"
            )
        if first != spelling:
            notes.append(f"--by value {spelling!r} read as {first!r}")
    return replace(samples, groups=merged[inverse], notes=(*samples.notes, *notes[:5]))


def _compute_similarity_key(name: str) -> str | Decimal:
    """Equal for names such as 07 and 7, 1.1 and 1.10, site 1 and site1, or north. and north."""
    name = name.replace(" ", "").rstrip(".,;")
    with suppress(InvalidOperation):
        if not any(map(str.isalpha, name)) and "_" not in name:
            return Decimal(name.replace(",", "."))
    return name
