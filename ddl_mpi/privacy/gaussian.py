"""The Gaussian mechanism, and its exact accounts.

A release of sensitivity 1 with noise of deviation s costs 1 / s^2. Costs add up, also when each release is
chosen in the light of the earlier ones: a total cost c is sqrt(c)-Gaussian differential privacy (Dong, Roth
and Su 2022).
"""

import math
import os

import numpy as np
from scipy.optimize import brentq
from scipy.special import log_ndtr, ndtr, ndtri


def _delta(cost: float, epsilon: float) -> float:
    mu = math.sqrt(cost)
    return float(ndtr(mu / 2 - epsilon / mu) - math.exp(epsilon + log_ndtr(-mu / 2 - epsilon / mu)))


def allowed_cost(epsilon: float, delta: float) -> float:
    """A hair below the most that the promise allows, so that rounding cannot break it."""
    exponent = brentq(lambda exponent: _delta(math.exp(exponent), epsilon) - delta, -30, 10, xtol=1e-13)
    return math.exp(exponent) * (1 - 1e-9)


def epsilon_of(cost: float, delta: float) -> float:
    if not cost or _delta(cost, 0) <= delta:
        return 0.0
    return brentq(lambda epsilon: _delta(cost, epsilon) - delta, 0, cost + 10 * math.sqrt(cost), xtol=1e-15)


def standard_noise(length: int) -> np.ndarray:
    """From the operating system's entropy. No seed can repeat it."""
    words = np.frombuffer(os.urandom(8 * length), np.int64)
    return np.copysign(ndtri(((words & 2**63 - 1) + 0.5) / 2.0**64), words)
