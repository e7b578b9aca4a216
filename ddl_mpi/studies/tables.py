"""A study's results: means with confidence intervals, and the tidy tables that hold them."""

import csv
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ddl_mpi.storage.atomic import write_text
from ddl_mpi.storage.rows import spreadsheet_cell
from ddl_mpi.studies.costs import TO_TARGET, cost_of_target, to_the_end
from ddl_mpi.studies.plan import CASE, METHOD, Plan, Setting, Trial
from ddl_mpi.studies.store import TABLES, Outcome, StudyFolder

MEASURES = (
    *("converged", "recovery", "true_distance", "error", "disagreement", "iterations", "rounds"),
    *("bytes_sent", "joules", "busiest_node_joules", "learn_seconds", "cpu_seconds"),
)
CURVES = ("recovery", "true_distance", "error", "disagreement", "change", "rounds", "bytes_sent", "joules")

TARGET_MEASURES = ("reached", *TO_TARGET)
FLAGS = ("converged", "reached")

_QUANTILE = 0.975
_BUDGETS = 300


class Estimate(NamedTuple):
    """A mean over seeds with its 95% confidence interval. Each part is NaN if there are too few."""

    n: Any
    mean: Any
    sd: Any
    ci_low: Any
    ci_high: Any


def estimate(values: np.ndarray, lowest: float = -math.inf, highest: float = math.inf) -> Estimate:
    """Student's interval along the first axis, cut to the possible range. NaN counts as not measured."""
    from scipy.special import stdtrit

    count = np.isfinite(values).sum(axis=0)
    with np.errstate(divide="ignore", invalid="ignore"):
        mean = np.nansum(values, axis=0) / count
        sd = np.sqrt(np.nansum((values - mean) ** 2, axis=0) / np.where(count > 1, count - 1, np.nan))
        half = stdtrit(count - 1, _QUANTILE) * sd / np.sqrt(count)
    return Estimate(count, mean, sd, np.maximum(mean - half, lowest), np.minimum(mean + half, highest))


def _estimate_share(flags: np.ndarray) -> Estimate:
    """Wilson's interval, which keeps its width when all seeds give the same answer."""
    from scipy.special import ndtri

    plain = estimate(flags)
    if not plain.n:
        return plain
    weight = ndtri(_QUANTILE) ** 2 / plain.n
    half = math.sqrt(weight * plain.mean * (1 - plain.mean) + weight**2 / 4)
    low, high = ((plain.mean + weight / 2 + side * half) / (1 + weight) for side in (-1, 1))
    return plain._replace(ci_low=np.clip(low, 0, plain.mean), ci_high=np.clip(high, plain.mean, 1))


def _estimate_measure(name: str, values: np.ndarray) -> Estimate:
    if name in FLAGS:
        return _estimate_share(values)
    return estimate(values, 0, 1 if name == "recovery" else math.inf)


@dataclass(frozen=True)
class Cell:
    """One setting's outcomes, by seed."""

    setting: Setting
    outcomes: dict[int, Outcome]

    @property
    def levels(self) -> dict[str, Any]:
        return self.setting.levels

    @property
    def method(self) -> str:
        return self.levels[METHOD]

    @cached_property
    def summaries(self) -> dict[int, dict[str, Any]]:
        return {seed: outcome.summary for seed, outcome in self.outcomes.items() if outcome.summary}

    def values(self, name: str) -> np.ndarray:
        return np.array([summary.get(name) for summary in self.summaries.values()], float)

    def measure(self, name: str) -> Estimate:
        return _estimate_measure(name, self.values(name))

    def curve(self, name: str) -> Estimate:
        """By iteration. A trial that ended early keeps its last value, so that every point has all seeds."""
        histories = [outcome.history for outcome in self.outcomes.values() if outcome.history]
        rows = [history[name] for history in histories if name in history]
        table = np.empty((len(rows), max(map(len, rows), default=0)))
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)], padded[len(row) :] = row, row[-1]
        return _estimate_measure(name, table)

    def at_equal_cost(self, name: str, cost: str) -> tuple[np.ndarray, Estimate]:
        """Budgets, and the measure that the trials had reached within each, closing included."""
        curves = []
        for outcome in self.outcomes.values():
            if outcome.summary and outcome.history:
                curve = np.array([to_the_end(outcome.summary, outcome.history, key) for key in (cost, name)])
                curves.append(curve[:, np.isfinite(curve).all(axis=0) & (curve[0] > 0)])
        if not (curves := [curve for curve in curves if curve.size]):
            return np.empty(0), _estimate_measure(name, np.empty((0, 0)))
        # From where every trial has a value.
        first, last = (max(costs[end] for costs, _ in curves) for end in (0, -1))
        budgets = np.unique(np.geomspace(first, last, _BUDGETS).clip(first, last))
        table = [values[np.searchsorted(costs, budgets, side="right") - 1] for costs, values in curves]
        return budgets, _estimate_measure(name, np.array(table))

    def example(self) -> Trial:
        """The finished trial with the lowest seed."""
        return Trial(self.setting, min(self.summaries))


def contenders(cells: Sequence[Cell]) -> str:
    """The factor that names what is compared: the case, if cases are methods or variants of them."""
    pairs = {(cell.levels.get(CASE), cell.method) for cell in cells}
    cases, methods = ({pair[side] for pair in pairs} for side in (0, 1))
    return CASE if len(pairs) == len(cases) and len(methods) > 1 else METHOD


@dataclass(frozen=True)
class Study:
    folder: StudyFolder
    plan: Plan
    cells: list[Cell]

    @classmethod
    def load(cls, folder: StudyFolder) -> Study:
        plan = folder.plan()

        def outcome(trial: Trial) -> Outcome:
            found = folder.outcome(trial)
            if not (plan.target and found.summary and found.history):
                return found
            costs = cost_of_target(found.summary, found.history, plan.target)
            return replace(found, summary=found.summary | costs)

        cells = [
            Cell(setting, {seed: outcome(Trial(setting, seed)) for seed in plan.seeds})
            for setting in plan.settings
        ]
        return cls(folder, plan, cells)

    @property
    def measures(self) -> tuple[str, ...]:
        return MEASURES + TARGET_MEASURES * bool(self.plan.target)

    def outcomes(self) -> Iterator[tuple[Cell, int, Outcome]]:
        return ((cell, seed, outcome) for cell in self.cells for seed, outcome in cell.outcomes.items())

    def write_tables(self) -> None:
        tables = (self._trial_rows(), self._summary_rows(), self._curve_rows())
        for name, rows in zip(TABLES, tables, strict=True):
            write_text(self.folder.path / name, as_csv(rows))

    def _trial_rows(self) -> Iterator[Sequence[Any]]:
        yield [*self.plan.factors, "seed", "status", *self.measures, "failure", "trial"]
        for cell, seed, outcome in self.outcomes():
            status = "done" if outcome.summary else "failed" if outcome.failure else "waiting"
            measures = [(outcome.summary or {}).get(name) for name in self.measures]
            failure = outcome.failure and outcome.failure.message
            yield [*cell.levels.values(), seed, status, *measures, failure, Trial(cell.setting, seed).name]

    def _summary_rows(self) -> Iterator[Sequence[Any]]:
        yield [*self.plan.factors, "measure", *Estimate._fields]
        measured = {name for cell in self.cells for summary in cell.summaries.values() for name in summary}
        for cell in self.cells:
            for name in self.measures:
                if name in measured:
                    yield [*cell.levels.values(), name, *(part.item() for part in cell.measure(name))]

    def _curve_rows(self) -> Iterator[Sequence[Any]]:
        yield [*self.plan.factors, "measure", "iteration", *Estimate._fields]
        for cell in self.cells:
            for name in CURVES:
                for iteration, row in enumerate(
                    zip(*(part.tolist() for part in cell.curve(name)), strict=True)
                ):
                    yield [*cell.levels.values(), name, iteration + 1, *row]


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(spreadsheet_cell, row) for row in rows)
    return text.getvalue()
