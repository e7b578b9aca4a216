"""Matching the names in an edge list, a timetable or a table of positions to nodes, by their sources."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ddl_mpi.errors import InputError
from ddl_mpi.names import normalize_node_name
from ddl_mpi.storage.shard_index import read_index
from ddl_mpi.storage.shards import natural_order

_NUMBERED_PATTERN = re.compile(r"(\D*)(\d{1,9})\D*")
_ARRAY_PREFIX_PATTERN = re.compile(r"^\S+ in (?=.*\.\w+$)")  # as in the source "Y in north.npz"
_MAX_LISTED_NAMES = 5


class NodeOrigin(NamedTuple):
    """Where a node's samples come from."""

    path: Path
    source: str | None
    """The file or `--by` value that `shards.json` gives."""

    @property
    def name(self) -> str:
        return self.source or str(self.path)

    def list_aliases(self) -> list[str]:
        """Return the names that a graph may use, from the most specific to the least."""
        paths = Path(_ARRAY_PREFIX_PATTERN.sub("", self.name)), self.path
        file_names = ((str(path), f"{path.parent.name}/{path.name}", path.name, path.stem) for path in paths)
        return [self.name, *(name for names in file_names for name in names), *(p.parent.name for p in paths)]


def read_origins(paths: Sequence[Path | None]) -> list[NodeOrigin | None]:
    """Return each node's origin, with the source that an index beside its shard gives."""
    get_index = cache(read_index)

    def read_origin(path: Path) -> NodeOrigin:
        index = get_index(path.parent) if path.suffix.lower() == ".h5" else None
        entry = index.shards.get(path.name) if index else None
        return NodeOrigin(path, entry.source if entry else None)

    return [read_origin(path) if path else None for path in paths]


class NodeMatcher:
    """Finds the nodes that labels name. `graph_name` is the file or key that holds the labels."""

    def __init__(self, node_count: int, origins: Sequence[NodeOrigin | None], graph_name: str) -> None:
        self.node_count, self._graph_name = node_count, graph_name
        known = {node: origin for node, origin in enumerate(origins) if origin}
        self._names = {node: origin.name for node, origin in known.items()}
        self._lookups: list[tuple[Callable[[str], str], dict[str, list[int]]]] = []
        for aliases in zip(*(origin.list_aliases() for origin in known.values()), strict=True):
            for normalize in (str, normalize_node_name):
                nodes_by_alias = defaultdict(list)
                for node, alias in zip(known, aliases, strict=True):
                    nodes_by_alias[normalize(alias)].append(node)
                self._lookups.append((normalize, nodes_by_alias))

    def find_nodes(self, label: str) -> list[int]:
        """Return the nodes that have the most specific alias equal to `label`."""
        matches = (nodes_by_alias.get(normalize(label)) for normalize, nodes_by_alias in self._lookups)
        return next(filter(None, matches), [])

    def match(self, labels: Collection[str], *, allow_unmatched: bool = True) -> dict[str, int]:
        """Return each label's node: by name, or else in natural order where that contradicts no name.

        Without `allow_unmatched`, only numbers may go by their order.
        """
        if self.node_count == 1:
            return dict.fromkeys(labels, 0)
        ordered = natural_order(set(labels))
        matches = {label: nodes for label in ordered if (nodes := self.find_nodes(label))}
        unique = {label: nodes[0] for label, nodes in matches.items() if len(nodes) == 1}
        if len(unique) == len(ordered) and len(set(unique.values())) == self.node_count:
            return unique
        numbers = _parse_numbers(ordered)
        is_sequence = numbers is not None and numbers[0] in (0, 1) and _is_consecutive(numbers)
        is_indices = is_sequence and _are_node_numbers(ordered, unique)
        if matches and not is_indices:
            raise InputError(self._describe_partial_match(ordered, matches))
        if len(ordered) != self.node_count:
            raise InputError(
                f"{self._graph_name} links {len(ordered)} nodes, but there are {self.node_count}"
                + ("; the graph is disconnected" if len(ordered) < self.node_count else "")
            )
        names = list(self._names.values())
        if is_sequence:  # unless the same numbers are in the file names, as in site-1, site-10, site-2
            name_numbers = _parse_numbers([Path(name).stem for name in names]) or []
            is_order_valid = name_numbers == numbers or sorted(name_numbers) != numbers
        else:
            is_order_valid = names == natural_order(names)
        if not is_order_valid or not (allow_unmatched or all(map(str.isdecimal, ordered))):
            raise InputError(
                f"{self._graph_name} names the nodes {_format_names(ordered)}, but {self._describe_sources()}"
            )
        return {label: node for node, label in enumerate(ordered)}

    def _describe_sources(self) -> str:
        if not self._names:
            return "the nodes have no file names to match; use node numbers from 0, or pass files"
        names = _format_names(list(self._names.values()))
        return f"their sources are {names}, in that order; use the names of the sources"

    def _describe_partial_match(self, labels: list[str], matches: dict[str, list[int]]) -> str:
        for label, nodes in matches.items():
            if len(nodes) > 1:
                sources = _format_names([self._names[node] for node in nodes])
                return f"{self._graph_name}: the name {label!r} is ambiguous, since it matches {sources}"
        matched_nodes = {nodes[0] for nodes in matches.values()}
        unnamed = [self._names.get(n, f"node {n}") for n in range(self.node_count) if n not in matched_nodes]
        causes = [f"it omits {_format_names(unnamed)}"] if unnamed else []
        if unknown := [label for label in labels if label not in matches]:
            causes.insert(0, f"no node has the source {_format_names(unknown)}")
        return f"{self._graph_name} matches the nodes' sources only in part: {', and '.join(causes)}"


def _parse_numbers(names: Sequence[str]) -> list[int] | None:
    """Return the number in each name, if all have exactly one after the same prefix."""
    matches = [match for name in names if (match := _NUMBERED_PATTERN.fullmatch(name))]
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return None
    return [int(match[2]) for match in matches]


def _is_consecutive(numbers: list[int]) -> bool:
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _are_node_numbers(labels: list[str], matched_nodes: dict[str, int]) -> bool:
    """Whether consecutive labels number the nodes, even though some may equal a source or a shard's name."""
    if labels[0] == "0":  # as in a config
        return True
    is_plain = re.fullmatch(r"(node\D?)?0*1", labels[0], re.IGNORECASE)
    # Numbers from 1 may overlap names from 0, as node-1 to node-3 do the shards node-0 to node-2.
    numbers = {label: number for number, label in enumerate(labels, 1)}
    return bool(is_plain) and all(numbers[label] == node for label, node in matched_nodes.items())


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + ", ..." * (len(names) > _MAX_LISTED_NAMES)
