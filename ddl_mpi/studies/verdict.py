"""A study's results in plain words."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ddl_mpi.runs.verdict import readable_bytes
from ddl_mpi.studies.costs import describe_target
from ddl_mpi.studies.plan import describe_levels
from ddl_mpi.studies.tables import Cell, Study, contenders

_FAILURES_SHOWN = 5


def describe_study(study: Study) -> list[str]:
    """Sentences on consensus, on trials that are missing, and on each method's quality and cost."""
    cells = [cell for cell in study.cells if cell.summaries]
    factor, target = contenders(study.cells), describe_target(study.plan.target)
    names = dict.fromkeys(cell.levels[factor] for cell in cells)
    groups = {name: [cell for cell in cells if cell.levels[factor] == name] for name in names}
    return [
        _consensus(cells),
        *_progress(study),
        *(f"{name}: {_performance(own)}{_to_target(own, target)}." for name, own in groups.items()),
        *_pooling(cells),
    ]


def pooling_cost(cells: Sequence[Cell], cost: str) -> list[float]:
    """Each setting's mean cost of sending the data to a centre. A private run does not tell it."""
    means = (np.mean([summary["centre"][cost] for summary in cell.summaries.values()]) for cell in cells)
    return [float(mean) for mean in means if mean]


def communicates(cell: Cell) -> bool:
    return any(summary["rounds"] for summary in cell.summaries.values())


def _agreed(cells: Sequence[Cell]) -> np.ndarray:
    return np.concatenate([np.empty(0), *(cell.values("converged") for cell in cells if communicates(cell))])


def _consensus(cells: Sequence[Cell]) -> str:
    agreed = _agreed(cells)
    if unsettled := sum(each.get("settled") is False for cell in cells for each in cell.summaries.values()):
        return (
            f"NOT SETTLED in {unsettled:,} trials: the stop rule did not hold in time. "
            f"{agreed.sum():,.0f} of {len(agreed):,} decentralised trials settled with consensus."
        )
    if not len(agreed):
        return "No trial of a decentralised method has finished." if cells else "No trial has finished."
    if agreed.all():
        return f"Consensus in all {len(agreed):,} decentralised trials."
    return f"NO CONSENSUS in {np.count_nonzero(agreed == 0):,} of {len(agreed):,} decentralised trials."


def is_complete(study: Study) -> bool:
    return all(outcome.summary for *_, outcome in study.outcomes())


def all_agree(study: Study) -> bool:
    return bool(_agreed(study.cells).all())


def _progress(study: Study) -> list[str]:
    settings, seeds = len(study.cells), len(study.plan.seeds)
    size = f"{settings:,} setting{'s' * (settings > 1)} with {seeds:,} seed{'s' * (seeds > 1)}"
    if is_complete(study):
        return [f"Every trial has finished: {size}. Figures are means over the seeds."]
    failures = [(cell, seed, outcome.failure) for cell, seed, outcome in study.outcomes() if outcome.failure]
    done = sum(len(cell.summaries) for cell in study.cells)
    lines = [
        f"INCOMPLETE: of {settings * seeds:,} trials ({size}), {done:,} finished, "
        f"{len(failures):,} failed and {settings * seeds - done - len(failures):,} have yet to run. "
        "Means cover the finished ones."
    ]
    first = {failure.message: (cell, seed) for cell, seed, failure in reversed(failures)}
    for message, count in Counter(failure.message for *_, failure in failures).most_common(_FAILURES_SHOWN):
        cell, seed = first[message]
        lines.append(f"{count:,} failed, first at {describe_levels(cell.levels)}, seed {seed}: {message}")
    return lines


def _range(values: Iterable[float], write: Callable[[float], str]) -> str:
    known = [value for value in values if np.isfinite(value)]
    return " to ".join(dict.fromkeys(write(pick(known)) for pick in (min, max))) if known else ""


def _span(cells: Sequence[Cell], name: str, write: Callable[[float], str]) -> str:
    return _range((cell.measure(name).mean for cell in cells), write)


def _pooling(cells: Sequence[Cell]) -> list[str]:
    talking = list(filter(communicates, cells))
    if not pooling_cost(talking, "bytes_sent"):
        return []
    sent = _range(pooling_cost(talking, "bytes_sent"), readable_bytes)
    joules = _range(pooling_cost(talking, "joules"), "{:.3g}".format)
    return [f"Sending the data to a centre would take {sent} and {joules} J."]


def _to_target(cells: Sequence[Cell], target: str) -> str:
    if not target:
        return ""
    reached = np.concatenate([cell.values("reached") for cell in cells])
    sent = _span(cells, "bytes_to_target", readable_bytes)
    joules = _span(cells, "joules_to_target", "{:.3g}".format)
    costs = " and ".join(filter(None, [sent, joules and f"{joules} J"]))
    return f"; {reached.sum():,.0f} of {len(reached):,} reached {target}{costs and f', with {costs}'}"


def _performance(cells: Sequence[Cell]) -> str:
    span = partial(_span, cells)
    agreed, recovery = _agreed(cells), span("recovery", "{:.1%}".format)
    quality = f"recovery {recovery}" if recovery else f"RMS error {span('error', '{:.3g}'.format)}"
    sent = span("bytes_sent", readable_bytes)
    if len(agreed):
        rounds = span("rounds", "{:,.0f}".format)
        consensus = f"consensus in {agreed.sum():,.0f} of {len(agreed):,} trials"
        return f"{consensus}; {quality}; {rounds} rounds; {sent} sent"
    if any(summary["pooled"] for cell in cells for summary in cell.summaries.values()):
        return f"{quality}; pools the raw samples, with {sent} sent"
    return f"{quality}; nothing sent"
