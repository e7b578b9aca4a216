"""Exact agreement: maxima, and sums along the survey's tree.

Arrays have the hosted nodes on the first axis. Long ones travel in pieces, which bounds the buffers.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ddl_mpi.consensus.tree import Tree
from ddl_mpi.network.mail import Mail
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.network.outbox import Outbox
from ddl_mpi.network.state import Stateful

_PIECE_VALUES = 2**16
_LINGER_ROUNDS = 100  # for which a value waits for links that are out of range


class Maximum(Stateful):
    """Max-consensus. A node speaks when one of its values has grown, until its neighbours have heard."""

    def __init__(self, network: Neighbourhood, length: int, dtype: Any) -> None:
        self.network, self.outbox = network, Outbox(network, length * np.dtype(dtype).itemsize)

    def run(self, values: np.ndarray) -> None:
        """In place: at each place, a node ends with the largest value of all nodes that it can reach."""
        network, began = self.network, self.network.now

        def exchange(links: np.ndarray) -> None:
            mail = self.outbox.send(Mail.of_rows(links, values, network.link_node[links]))
            for link, payload in mail.payloads():
                own, heard = values[network.link_node[link]], np.frombuffer(payload, values.dtype)
                if (heard > own).any():
                    np.maximum(own, heard, out=own)
                    self.outbox.post(network.links_of(network.link_node[link]))

        self.outbox.post(slice(None))
        self.outbox.drain(exchange, linger=_LINGER_ROUNDS)
        self.outbox.pending[:] = False
        # Silence proves nothing to a node until news could have crossed the network.
        crossing = network.survey.diameter
        network.wait(began + 1 + network.longest(network.paced(crossing) * (crossing > 0)))


def maximum(network: Neighbourhood, values: np.ndarray) -> np.ndarray:
    largest = values.copy()
    for piece in _pieces(largest):
        Maximum(network, piece.shape[1], piece.dtype).run(piece)
    return largest


def wins(network: Neighbourhood, scores: np.ndarray) -> np.ndarray:
    """Where each node has the highest of the non-negative scores. Exactly one node wins each place.

    The node's number replaces the last bits of its float32 score, so a tie goes to the first node.
    """
    keys = np.abs(scores, dtype=np.float32).view(np.int32)
    for key, node, size in zip(
        keys.reshape(len(keys), -1), network.nodes, network.survey.size.tolist(), strict=True
    ):
        key &= -1 << (size - 1).bit_length()
        key |= size - 1 - node
    return maximum(network, keys) == keys


def sum_to_first(network: Neighbourhood, values: np.ndarray) -> None:
    """Add in place along the tree to its root, node 0, which ends with the sum over all nodes."""
    for piece in _pieces(values):
        Tree(network, piece[0].nbytes, 0).sum_to_root(piece)


def _pieces(values: np.ndarray) -> Iterator[np.ndarray]:
    flat = values.reshape(len(values), -1)
    assert np.may_share_memory(flat, values), "the pieces must be views"
    return (flat[:, start : start + _PIECE_VALUES] for start in range(0, flat.shape[1], _PIECE_VALUES))
