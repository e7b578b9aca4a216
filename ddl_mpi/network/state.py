"""Declared state, which makes checkpoints generic and free of the placement."""

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np


class Entry(NamedTuple):
    name: str
    per_link: bool
    array: np.ndarray


class Stateful:
    """Names the attributes that must outlive an iteration.

    They are arrays of a fixed shape, with the hosted nodes or their links on the first axis. The names
    that base classes declare count too, as does the state of any attribute that is itself `Stateful`.
    """

    per_node: ClassVar[tuple[str, ...]] = ()
    per_link: ClassVar[tuple[str, ...]] = ()

    def state(self, prefix: str = "", seen: set[int] | None = None) -> Iterator[Entry]:
        seen = set() if seen is None else seen
        seen.add(id(self))
        for kind in ("per_node", "per_link"):
            for owner in type(self).__mro__:
                for name in vars(owner).get(kind, ()):
                    yield Entry(prefix + name, kind == "per_link", getattr(self, name))
        for name, part in vars(self).items():
            if isinstance(part, Stateful) and id(part) not in seen:
                yield from part.state(f"{prefix}{name}.", seen)
