"""The one training loop. It keeps the clock and the checkpoints; the nodes decide when they are done."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ddl_mpi.errors import InputError, ReportedError, StoppedError
from ddl_mpi.runtime import stop_signal
from ddl_mpi.training.budget import Budget
from ddl_mpi.training.checkpoints import Checkpoints, Rewind
from ddl_mpi.training.observer import Observer, Record
from ddl_mpi.training.session import Session

Report = Callable[[int, int, str], None]

# The clock of a run with no set length goes on for this long after the last simulated event, so that nodes
# which have stopped can notice it.
_ITERATIONS_AFTER_EVENT = 30


@dataclass(frozen=True)
class Training:
    """How a run went. Every rank has the same."""

    history: list[Record]
    final: Record
    """Measured at the end, on all nodes."""
    settled: bool | None
    """Whether the method's stop rule ended the run. None if it was not asked, or the budget ran out first."""
    before_closing: dict[str, float] | None = None
    """The traffic up to then, if the budget ended the run."""


def train(
    session: Session,
    observer: Observer,
    *,
    iterations: int | None = None,
    budget: Budget | None = None,
    checkpoints: Checkpoints | None = None,
    rewind: Rewind | None = None,
    report: Report | None = None,
) -> Training:
    """Run `iterations` iterations, or until the nodes have stopped. Every rank must call this."""
    network, method, world = session.network, session.method, session.network.world
    history = (
        (rewind and rewind.restore(session))
        or (checkpoints and checkpoints.restore(session, iterations))
        or []
    )
    earliest_end = max(network.faults.events(), default=-_ITERATIONS_AFTER_EVENT) + _ITERATIONS_AFTER_EVENT
    limit = iterations or method.max_iterations + earliest_end * method.has_stop_rule
    limit = limit if iterations else max(limit, earliest_end)
    if len(history) > limit:
        raise InputError(f"iterations is {limit}, but the checkpoint has done {len(history)} already")
    may_stop = method.has_stop_rule and not iterations
    shared_length = method.plan_for(iterations) if iterations else limit
    method.finished &= may_stop
    observer.begin(history[-1]["seconds"] if history else 0.0)

    def anywhere(*conditions: object) -> list[bool]:
        return world.maximum(np.array(conditions, np.int64)).astype(bool).tolist()

    def save() -> None:
        if checkpoints:
            checkpoints.save(session, history, iterations if len(history) > shared_length else None)

    def is_learning() -> bool:
        return bool((network.neighbourhood.present & ~method.finished).any())

    network.enter(max(0, len(history) - 1))
    spent, (is_proposed, goes_on) = None, anywhere(method.proposes_to_stop(), is_learning())
    while True:
        if may_stop and is_proposed:
            save()  # before the closing, so that a longer run can go on from here
            method.close(len(history), is_final=False)
            (goes_on,) = anywhere(is_learning())
        if len(history) == limit or (may_stop and len(history) >= earliest_end and not goes_on):
            break
        if history and budget and (spent := budget.exhausted()):
            save()  # so that a run with a larger budget can go on from here
            break
        session.step(len(history))
        history.append({"iteration": len(history) + 1} | observer.measure())
        is_proposed, goes_on, has_diverged, must_stop, is_due = anywhere(
            method.proposes_to_stop(),
            is_learning(),
            not np.isfinite(method.model).all(),
            bool(checkpoints) and stop_signal.received(),
            bool(checkpoints and world.is_root and checkpoints.is_due()),
        )
        if has_diverged:
            raise ReportedError(f"the method diverged in iteration {len(history)}: its model holds NaN")
        if report:
            report(len(history), limit, _describe(history[-1]))
        if rewind:
            rewind.keep(session, history)
        if is_due or must_stop or len(history) in (shared_length, limit):
            save()
        if must_stop:
            raise StoppedError(f"stopped after iteration {len(history)}; continue with --resume")

    session.leave_out_idle_nodes(len(history) - 1)
    settled = not anywhere(is_learning())[0] if may_stop and not spent else None
    if not settled:
        method.close(len(history), is_final=True)
    return Training(history, observer.measure(is_final=True), settled, spent)


def _describe(record: Record) -> str:
    words = [f"recovery {record['recovery']:.0%}"] if "recovery" in record else []
    if "disagreement" in record:
        words.append(f"disagreement {record['disagreement']:.1e}")
    if record["parts"] > 1:
        words.append(f"split into {record['parts']} parts")
    return "  ".join(words)
