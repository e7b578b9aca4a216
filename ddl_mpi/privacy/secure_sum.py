"""Totals over the spanning tree, of which no node sees another's part.

A total opens only if every member of the circle has added its masked part. Otherwise it is dropped, and the
nodes that remain agree new keys. Masks are never taken off in any other way.

Two totals that differ by one node would still show that node. So nodes speak in fixed cohorts: while one is
away, the others of its cohort add nothing.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ddl_mpi.consensus.tree import Tree
from ddl_mpi.errors import InputError, called
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.state import Stateful
from ddl_mpi.privacy.masks import CIRCLE_NAME_BYTES, KeyAgreement, Membership
from ddl_mpi.privacy.settings import PrivacySettings

Layout = Sequence[tuple[int, int]]
"""Stretches of signed integers: how many, and of how many bytes each."""

_HEAD = np.dtype([("circle", f"V{CIRCLE_NAME_BYTES}"), ("label", "<u4"), ("nodes", "<u4")])
_LEAST_PEAK = 2.0**-22


def _pack(values: np.ndarray, layout: Layout) -> bytes:
    parts = np.split(values.view(np.uint8).reshape(-1, 8), np.cumsum([count for count, _ in layout]))
    return b"".join(part[:, :width].tobytes() for part, (_, width) in zip(parts, layout, strict=False))


def _unpack(payload: bytes, layout: Layout) -> np.ndarray:
    parts, start = [], 0
    for count, width in layout:
        wide = np.zeros((count, 8), np.uint8)
        wide[:, 8 - width :] = np.frombuffer(payload, np.uint8, count * width, start).reshape(count, width)
        parts.append(wide.view("<i8")[:, 0] >> 8 * (8 - width))
        start += count * width
    return np.concatenate(parts)


class SecureSum(Stateful):
    """Every rank must make the same calls. `nodes` is the network's full size, with any that are away."""

    per_node = ("opened", "silenced")

    def __init__(self, network: Neighbourhood, nodes: int, settings: PrivacySettings, capacity: int) -> None:
        if nodes < settings.cohort:
            raise InputError(
                f"secure sums need {settings.cohort} nodes, and there are {nodes}: the total would show one "
                f"node's sums to the {settings.colluders} of {called('privacy.colluders')}"
            )
        self.network, self.nodes, self._cohort = network, nodes, settings.cohort
        self._agreement = KeyAgreement(network, nodes, settings.colluders)
        self.tree = Tree(network, _HEAD.itemsize + capacity, 1 + capacity)
        self._members: dict[int, Membership] = {}
        self._sums = 0
        self.labels: dict[int, int] = {}
        """By link, the label that each child gave in the last sum."""
        self.opened = np.zeros(len(network.nodes), bool)
        """Which nodes know that some total has opened."""
        self.silenced = np.zeros(len(network.nodes), bool)
        """Which nodes add nothing, since one of their cohort is away."""

    def agree(self) -> None:
        """Before an iteration's sums: new keys, if a node has come or gone. Otherwise this takes no round."""
        network = self.network
        has_keys = np.isin(np.arange(len(network.nodes)), list(self._members))
        if network.longest(network.present & (network.survey.has_news | ~has_keys)):
            self._members = self._agreement.run()
            for node, member in self._members.items():
                self.silenced[node] = not self._is_whole(network.nodes[node] // self._cohort, member.roll)

    def _is_whole(self, cohort: int, roll: int) -> bool:
        last = self.nodes // self._cohort - 1  # it takes the nodes that are left over
        first = min(cohort, last) * self._cohort
        bits = 2 ** (self._cohort if cohort < last else self.nodes - first) - 1
        return roll >> first & bits == bits

    def members(self, node: int) -> int:
        """How many nodes' parts the next total will hold, if it opens. 0 for a node without keys."""
        return self._members[node].roll.bit_count() if node in self._members else 0

    def to_root(
        self,
        parts: Mapping[int, np.ndarray],
        layouts: Layout | Callable[[int], Layout],
        labels: np.ndarray | None = None,
    ) -> dict[int, np.ndarray]:
        """The exact total of the hosted nodes' `parts`, for a hosted root at which it has opened.

        It stays shut if a member gives no part, or another label than the rest. The layout may follow it.
        """
        totals: dict[int, np.ndarray] = {}
        self.labels = {}
        self._sums += 1

        def report(node: int, reports: dict[int, bytes]) -> bytes:
            member, label = self._members.get(node), 0 if labels is None else int(labels[node])
            if member is None or node not in parts:
                return b""
            layout = layouts(label) if callable(layouts) else layouts
            total, count = member.mask(len(parts[node]), self._sums, label), 1
            if not self.silenced[node]:
                total += parts[node].astype(np.int64).view(np.uint64)
            for link, payload in reports.items():
                if payload:
                    circle, self.labels[link], nodes = np.frombuffer(payload, _HEAD, 1)[0].tolist()
                    if (circle, self.labels[link]) == (member.circle, label):
                        total += _unpack(payload[_HEAD.itemsize :], layout).view(np.uint64)
                        count += nodes
            packed = _pack(total, layout)
            if not is_root[node]:
                return np.array((member.circle, label, count), _HEAD).tobytes() + packed
            if count != self.members(node):
                del self._members[node]
            elif any(self._is_whole(cohort, member.roll) for cohort in range(self.nodes // self._cohort)):
                totals[node] = _unpack(packed, layout)
                self.opened[node] = True
            return b""

        is_root = self.network.survey.is_root
        self.tree.up(report)
        return totals

    def announce(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        """From hosted roots to all nodes: what each hosted node has heard, if anything."""
        heard = {}

        def relay(node: int, payload: bytes | None) -> Callable[[int], bytes]:
            message = (
                bytes([int(self.opened[node])]) + messages.get(node, b"") if payload is None else payload
            )
            self.opened[node] |= bool(message[0])
            if len(message) > 1:
                heard[node] = message[1:]
            return lambda link: message

        self.tree.down(relay)
        return heard

    def floats_to_root(self, parts: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """As `to_root`, in fixed point: a first sum of the parts' largest magnitudes gives the scale.

        The error is a few roundings of the largest value. Magnitudes must add up to less than 2^40.
        """
        peaks = {node: np.ceil([float(np.abs(part).max()) / _LEAST_PEAK]) for node, part in parts.items()}
        if not all(peak < 2**62 / self.nodes for peak in peaks.values()):
            raise OverflowError("a node's values are too large for a secure sum")
        heard = self.announce(
            {root: bound.tobytes() for root, bound in self.to_root(peaks, [(1, 8)]).items()}
        )
        like = next(iter(parts.values()), np.empty(0))
        width = min(8, like.itemsize + 1)
        steps = {
            node: (1 + int(np.frombuffer(bound, np.int64)[0])) * _LEAST_PEAK / 2 ** (8 * width - 2)
            for node, bound in heard.items()
        }
        # Scaled by a power of two, floats keep their digits, and need no more memory.
        steps = {node: 2.0 ** math.ceil(math.log2(step)) for node, step in steps.items()}
        whole = {node: np.rint(parts[node] / step) for node, step in steps.items()}
        return {
            root: total * steps[root] for root, total in self.to_root(whole, [(len(like), width)]).items()
        }

    def total(self, values: np.ndarray) -> None:
        """In place: each node's row of floats becomes the network's total, or zeros if that stayed shut."""
        self.agree()
        totals = self.floats_to_root(
            {node: values[node] for node in np.flatnonzero(self.network.present).tolist()}
        )
        heard = self.announce({root: total.astype(values.dtype).tobytes() for root, total in totals.items()})
        values[:] = 0
        for node, payload in heard.items():
            values[node] = np.frombuffer(payload, values.dtype)
