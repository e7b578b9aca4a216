"""Pairwise masks, and the keys from which they come.

The nodes that the root can reach form a circle, in the order of a walk around the tree. Each agrees a key
with the next few and the last few. It adds a mask for each of the former and subtracts one for each of the
latter, so the masks cancel in the total over all. They cancel in no smaller sum, unless enough nodes
collude to cut the circle twice.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec import msgpack

from ddl_mpi.consensus.tree import Tree
from ddl_mpi.network.neighbourhood import Neighbourhood

_KEY_BYTES = 32
CIRCLE_NAME_BYTES = 8


class Membership(NamedTuple):
    """One node's place in a circle. It lives in memory alone, and is no part of any declared state."""

    circle: bytes
    """A name that the root has drawn."""
    roll: int
    """Bit i is set if node i is a member."""
    keys: list[tuple[bool, bytes]]
    """For each partner, whether its mask is added, and the key."""

    def mask(self, length: int, number: int, label: int) -> np.ndarray:
        """No two sums of a circle may have the same `number`."""
        nonce = bytes(4) + number.to_bytes(8) + label.to_bytes(4)
        mask, zeros = np.zeros(length, np.uint64), bytes(8 * length)
        for is_added, key in self.keys:
            stream = np.frombuffer(Cipher(ChaCha20(key, nonce), None).encryptor().update(zeros), "<u8")
            mask += stream if is_added else -stream
        return mask


class _Arc(NamedTuple):
    """A subtree's stretch of the circle, by the public keys at its ends."""

    roll: bytes
    first: list[bytes]
    last: list[bytes]


class KeyAgreement:
    """A message holds a roll and a few keys, however large the subtree that it speaks for."""

    def __init__(self, network: Neighbourhood, nodes: int, colluders: int) -> None:
        self._reach, self._roll_bytes = colluders // 2 + 1, -(-nodes // 8)
        capacity = 32 + self._roll_bytes + 2 * self._reach * (_KEY_BYTES + 2)
        self.network, self.tree = network, Tree(network, capacity, capacity)

    def run(self) -> dict[int, Membership]:
        """With fresh keys. Hosted nodes that did not reach the root, or hear from it, are left out."""
        reach, members = self._reach, {}
        secrets: dict[int, X25519PrivateKey] = {}
        arcs: dict[int, dict[int, _Arc]] = {}  # by link, after the node's own
        joined: dict[int, _Arc] = {}

        def report(node: int, reports: dict[int, bytes]) -> bytes:
            secrets[node] = X25519PrivateKey.from_private_bytes(os.urandom(_KEY_BYTES))
            own = [secrets[node].public_key().public_bytes_raw()]
            arcs[node] = {-1: _Arc((1 << self.network.nodes[node]).to_bytes(self._roll_bytes), own, own)}
            arcs[node] |= {link: msgpack.decode(payload, type=_Arc) for link, payload in reports.items()}
            parts = arcs[node].values()
            joined[node] = _Arc(
                sum(int.from_bytes(arc.roll) for arc in parts).to_bytes(self._roll_bytes),
                [key for arc in parts for key in arc.first][:reach],
                [key for arc in parts for key in arc.last][-reach:],
            )
            return msgpack.encode(joined[node])

        def relay(node: int, payload: bytes | None) -> Callable[[int], bytes]:
            if payload == b"" or node not in arcs:
                return lambda link: b""
            circle, roll, after, before = (
                msgpack.decode(payload) if payload else (os.urandom(CIRCLE_NAME_BYTES), *joined[node])
            )
            afters, befores = {}, {}
            for link, arc in arcs[node].items():
                befores[link], before = before, (before + arc.last)[-reach:]
            for link, arc in reversed(arcs[node].items()):
                afters[link], after = after, (arc.first + after)[:reach]
            others = int.from_bytes(roll).bit_count() - 1
            keys = [(True, _pair_key(secrets[node], key, True)) for key in afters[-1][:others]]
            keys += [(False, _pair_key(secrets[node], key, False)) for key in befores[-1][::-1][:others]]
            members[node] = Membership(circle, int.from_bytes(roll), keys)
            return lambda link: (
                msgpack.encode((circle, roll, afters[link], befores[link])) if link in afters else b""
            )

        self.tree.up(report)
        self.tree.down(relay)
        return members


def _pair_key(secret: X25519PrivateKey, partner: bytes, is_first: bool) -> bytes:
    # In a small circle two nodes meet from both sides. The order keeps those two masks from cancelling.
    own = secret.public_key().public_bytes_raw()
    derivation = HKDF(
        SHA256(), _KEY_BYTES, None, b"ddl-mpi mask" + (own + partner if is_first else partner + own)
    )
    return derivation.derive(secret.exchange(X25519PublicKey.from_public_bytes(partner)))
