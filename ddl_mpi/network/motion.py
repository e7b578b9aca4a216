"""Graphs whose links come and go. Time is counted in rounds."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Wanderers:
    """Nodes that move in straight lines, bounce off the unit square's walls, and link within a radius."""

    starts: np.ndarray
    velocities: np.ndarray
    radius: float

    def positions(self, now: int) -> np.ndarray:
        return 1 - np.abs((self.starts + now * self.velocities) % 2 - 1)

    def __call__(self, source: np.ndarray, target: np.ndarray, now: int) -> np.ndarray:
        places = self.positions(now)
        return np.square(places[source] - places[target]).sum(axis=1) <= self.radius**2


@dataclass(frozen=True)
class Timetable:
    """Each row links two nodes from its start up to, but not including, its end. Then the table repeats."""

    source: np.ndarray
    target: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def __call__(self, source: np.ndarray, target: np.ndarray, now: int) -> np.ndarray:
        moment = now % self.end.max()
        holds = (self.start <= moment) & (moment < self.end)
        return np.isin(source << 32 | target, self.source[holds] << 32 | self.target[holds])
