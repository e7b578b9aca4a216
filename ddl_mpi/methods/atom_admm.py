"""The method of Liang et al. (2014): each atom by ADMM, with the exact local solution on the sphere.

Per link (the default), with z starting at rho d less the multiplier that the atom last had:

    d = argmin of -d'Ad - (sum of z)'d on the sphere
    lambda = rho d - z, and send d and lambda
    z += 0.8 (lambda' + rho d' - z), if the neighbour's d' and lambda' arrived

As printed, (15) and (16): b = (lambda - rho * sum of d') / 2, then lambda += 2 rho * sum of (d - d').
"""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from ddl_mpi.methods.atomwise import AtomwiseMethod
from ddl_mpi.methods.base import Rounds
from ddl_mpi.methods.rivals import RivalSettings
from ddl_mpi.network.channel import Channel
from ddl_mpi.network.codec import Quantiser, Section
from ddl_mpi.runtime.jit import kernel
from ddl_mpi.sparse.sphere import decompose, solve_on_sphere

_RELAXATION = 0.8
_ROUNDS_PER_CHECK = 8
# A node that hardly uses an atom must still relay it, so it takes this share of a neighbour's scale.
_INHERITED_SCALE = 0.7


class Settings(RivalSettings, frozen=True, kw_only=True):
    form: Literal["per-link", "printed"] = "per-link"
    rounds: Rounds = 1000
    """The paper's T: the most rounds for one atom."""
    stop_early: bool = True
    """Whether an atom's rounds end once the nodes agree on it."""
    rho: Annotated[float, Meta(gt=0, le=1e300)] = 1.0
    """The penalty of the printed form. The per-link form finds its own."""


@kernel
def _solve_all(
    gaps: np.ndarray, bases: np.ndarray, z: np.ndarray, offsets: np.ndarray, atoms: np.ndarray
) -> None:
    b, work = np.empty(atoms.shape[1]), np.empty((2, atoms.shape[1]))
    for node in range(len(atoms)):
        b[:] = 0
        for link in range(offsets[node], offsets[node + 1]):
            for feature in range(len(b)):
                b[feature] -= z[link, feature] / 2
        solve_on_sphere(gaps[node], bases[node], b, atoms[node], work)


@kernel
def _speak(
    atoms: np.ndarray,
    scales: np.ndarray,
    rho: np.ndarray,
    z: np.ndarray,
    owner: np.ndarray,
    outgoing: np.ndarray,
) -> None:
    """A message is the atom, the multiplier over the penalty, the node's scale and the penalty."""
    features = z.shape[1]
    for link, node in enumerate(owner):
        message = outgoing[link, 0]
        for feature in range(features):
            message[feature] = atoms[node, feature]
            message[features + feature] = atoms[node, feature] - z[link, feature] / rho[link]
        message[-2], message[-1] = scales[node], rho[link]


@kernel
def _listen(
    incoming: np.ndarray,
    arrived: np.ndarray,
    alive: np.ndarray,
    atoms: np.ndarray,
    scales: np.ndarray,
    rho: np.ndarray,
    z: np.ndarray,
    owner: np.ndarray,
    change: np.ndarray,
) -> None:
    for link, node in enumerate(owner):
        if arrived[link]:
            theirs, features = incoming[link, 0], z.shape[1]
            scale, their_rho = theirs[-2], theirs[-1]
            scales[node] = max(scales[node], _INHERITED_SCALE * scale)
            penalty = max(scales[node], scale)
            square = 0.0
            for feature in range(z.shape[1]):
                z[link, feature] += (penalty - rho[link]) * atoms[node, feature]
                move = their_rho * theirs[features + feature] + penalty * theirs[feature] - z[link, feature]
                z[link, feature] += _RELAXATION * move
                square += (move / penalty) ** 2 + (theirs[feature] - atoms[node, feature]) ** 2
            rho[link], change[link] = penalty, square
        elif not alive[link]:
            for feature in range(z.shape[1]):
                z[link, feature] = rho[link] * atoms[node, feature]
            change[link] = 0


class AtomAdmm(AtomwiseMethod):
    Settings = Settings
    per_link = ("multipliers",)

    def prepare(self) -> None:
        super().prepare()
        self.network.require(two_way=True, fixed=True)
        self._printed = self.settings.form == "printed"
        sections = [Section(2 - self._printed, self.features, self.bits), Section(1, 2 * (not self._printed))]
        codec = Quantiser(*sections, dtype=self.message_type)
        self.channel = Channel(self.network, 1, codec.length, self.message_type, codec)
        self.multipliers = np.zeros((len(self.network.links), self.n_atoms, self.features))

    def step(self, iteration: int) -> None:
        survey, owner = self.network.survey, self.network.link_node
        self._stiffness = np.maximum(4.0, survey.mixing_rounds)
        # Gaps between neighbours add up along a path.
        self._small_change = (self.tolerance * math.sqrt(self.features) / (2 * np.maximum(survey.depth, 10)))[
            owner
        ] ** 2
        self._depth = survey.depth[owner]
        super().step(iteration)

    def agree_on_atom(self, index: int, atoms: np.ndarray, scatters: np.ndarray) -> None:
        self.channel.restart()
        largest, gaps, bases = decompose(scatters)
        if self._printed:
            self._as_printed(atoms, gaps, bases)
        else:
            self._per_link(atoms, largest, gaps, bases, self.multipliers[:, index])

    def _per_link(
        self,
        atoms: np.ndarray,
        largest: np.ndarray,
        gaps: np.ndarray,
        bases: np.ndarray,
        multipliers: np.ndarray,
    ) -> None:
        owner, channel = self.network.link_node, self.channel
        scales = self._stiffness * largest / np.maximum(self.network.degree, 1) + 1e-36
        rho = scales[owner]
        # Old multipliers are a good guess only while they are small beside the new penalty.
        trusted = np.linalg.norm(multipliers, axis=1) < rho / 2
        z = rho[:, None] * atoms[owner] - multipliers * trusted[:, None]
        change = np.ones(len(owner))
        for done in range(1, self.settings.rounds + 1):
            _solve_all(gaps, bases, z, self.network.offsets, atoms)
            _speak(atoms, scales, rho, z, owner, channel.outgoing)
            _listen(*channel.exchange(channel.outgoing), channel.alive, atoms, scales, rho, z, owner, change)
            if self._is_checked(done) and self._all_agree(done, change * self.network.present[owner]):
                break
        multipliers[:] = rho[:, None] * atoms[owner] - z

    def _as_printed(self, atoms: np.ndarray, gaps: np.ndarray, bases: np.ndarray) -> None:
        owner, rho = self.network.link_node, self.settings.rho
        heard = atoms[owner]
        shares = np.zeros_like(heard)  # each link's term of the node's multiplier
        for done in range(1, self.settings.rounds + 1):
            before = atoms[owner]
            _solve_all(gaps, bases, rho * heard - shares, self.network.offsets, atoms)
            own = atoms[owner]
            incoming, arrived = self.channel.exchange(own[:, None])
            heard[arrived] = incoming[arrived, 0]
            silent = ~self.channel.alive
            heard[silent], shares[silent] = own[silent], 0
            shares += 2 * rho * (own - heard)
            if self._is_checked(done):
                change = (np.square(own - heard) + np.square(own - before)).sum(axis=1)
                if self._all_agree(done, change):
                    break

    def _is_checked(self, done: int) -> bool:
        return self.settings.stop_early and done % _ROUNDS_PER_CHECK == 0

    def _all_agree(self, done: int, change: np.ndarray) -> bool:
        """The paper's global stop test. It waits until every node could have heard of every other."""
        return self.network.poll((done < self._depth) | (change >= self._small_change))
