"""Ways for neighbours to agree on a value."""

from typing import NamedTuple, Protocol

import numpy as np


class Stamps(NamedTuple):
    """Per link. With these, a message's last value is not averaged, but says how new its sender's view is."""

    sent: np.ndarray
    required: np.ndarray
    """A message with a lower stamp is about values that have been replaced."""


class Averager(Protocol):
    """`Gossip`, `AdmmAverage` and `PushSum` can stand in for each other."""

    def mix(self, values: np.ndarray, rounds: int | np.ndarray) -> None:
        """Move each hosted node's matrix towards the network's mean, in place."""
