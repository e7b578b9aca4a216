"""A run's quality against what it has cost so far."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

COSTS = ("bytes_sent", "joules")
TO_TARGET = {"bytes_to_target": "bytes_sent", "joules_to_target": "joules"}


def to_the_end(summary: Mapping[str, Any], history: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    """A measure after each iteration, and then after the closing. It is NaN where it was not observed."""
    final = summary.get("iterations" if name == "iteration" else name)
    during = history.get(name, np.full(len(history["iteration"]), np.nan))
    return np.append(during, math.nan if final is None else final)


def cost_of_target(
    summary: Mapping[str, Any], history: Mapping[str, np.ndarray], target: Mapping[str, float]
) -> dict[str, Any]:
    """Whether the run reached the target, and its costs when it first did."""
    is_met = np.ones(len(history["iteration"]) + 1, bool)
    for name, level in target.items():
        values = to_the_end(summary, history, name)
        is_met &= values >= level if name == "recovery" else values <= level
    if not is_met.any():
        return {"reached": False} | dict.fromkeys(TO_TARGET)
    costs = {name: to_the_end(summary, history, cost)[is_met.argmax()] for name, cost in TO_TARGET.items()}
    return {"reached": True} | {name: float(value) for name, value in costs.items()}


def describe_target(target: Mapping[str, float]) -> str:
    words = {"recovery": "recovery {:.1%}", "error": "RMS error {:g}"}
    return " and ".join(words[name].format(level) for name, level in target.items())
