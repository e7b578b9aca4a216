"""What a run found: its verdict, its cost, and its history."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.network.energy import Meter, link_metres, radio_joules, traffic_to_centre
from ddl_mpi.runs.summary import Summary
from ddl_mpi.sparse.distances import disagreement
from ddl_mpi.training.loop import Training
from ddl_mpi.training.observer import collect
from ddl_mpi.training.session import Session


@dataclass
class Result:
    """Every rank has all of it, except `copies` and `details`, which only the root has."""

    config: Config
    summary: Summary
    history: dict[str, np.ndarray]
    """One value per iteration, by column."""
    model: np.ndarray
    """The copy of the first node of the largest part: for a learner, the dictionary."""
    copies: dict[int, np.ndarray]
    """Each node's own model, unless its rank died."""
    details: dict[str, np.ndarray]
    """Arrays over nodes and links, for reports."""
    attributes: dict[str, Any] = field(default_factory=dict)


def gather_result(
    config: Config, session: Session, meter: Meter, training: Training, node_bytes: list[int]
) -> Result:
    """`node_bytes` is what each hosted node would have to send to a centre."""
    network, graph, method, pooled = (
        session.network,
        session.network.graph,
        session.method,
        session.method.pooled,
    )
    models, sizes = collect(network, method.model), collect(network, np.asarray(node_bytes))
    sent, joules = collect(network, network.bytes_sent, True), collect(network, meter.node_joules())
    records = training.history
    blanks = {name: np.full(np.shape(value), np.nan) for record in records for name, value in record.items()}
    series = {
        name: np.array([record.get(name, blank) for record in records]) for name, blank in blanks.items()
    }
    history = {name: values for name, values in series.items() if values.ndim == 1}
    copies, details, shared = {}, {}, None
    if network.world.is_root:
        to_centre = traffic_to_centre(graph, sizes)
        centre_joules = radio_joules(graph, to_centre, link_metres(graph, config.network))
        if pooled:
            sent, joules = to_centre, centre_joules
        parts = network.parts()
        copies = {node: models[node] for node in np.flatnonzero(~network.lost).tolist()}
        details = {name: values for name, values in series.items() if values.ndim == 2} | {
            "link_source": graph.source,
            "link_target": graph.target,
            "link_bytes": sent,
            "node_joules": joules,
            "node_centre_joules": centre_joules,
        }
        if graph.directed:
            details["link_can_send"] = graph.can_send
        if graph.positions is not None:
            details["node_positions"] = graph.positions
        agree = len(parts) == 1 and training.final["disagreement"] <= config.tolerance
        summary: Summary = {
            "method": config.method["name"],
            "converged": agree and training.settled is not False,
            "settled": training.settled,
            "disagreement": training.final["disagreement"],
            "tolerance": config.tolerance,
            "pooled": pooled,
            "nodes": graph.nodes,
            "ranks": network.world.launched,
            "topology": config.network.topology,
            "iterations": len(records),
            "rounds": network.rounds,
            "bytes_sent": int(sent.sum()),
            "learn_seconds": training.final["seconds"],
            "parts": [
                {"nodes": part, "disagreement": float(disagreement(models[part]).max())} for part in parts
            ],
            "absent_nodes": np.flatnonzero(~network.present & ~network.lost).tolist(),
            "lost_nodes": np.flatnonzero(network.lost).tolist(),
            "joules": float(joules.sum()),
            "busiest_node_joules": float(joules.max()),
            "centre": {
                "bytes_sent": int(to_centre.sum()),
                "joules": float(centre_joules.sum()),
                "busiest_node_joules": float(centre_joules.max()),
            },
        }
        if training.before_closing:
            summary["before_closing"] = training.before_closing
        if "recovery" in training.final:
            summary |= {
                "recovery": training.final["recovery"],
                "true_distance": training.final["true_distance"],
            }
        shared = summary, models[parts[0][0]].copy()
    summary, model = network.world.broadcast(shared)  # type: ignore[misc]
    if pooled:
        history["bytes_sent"] = np.full(len(records), summary["bytes_sent"])
        history["joules"] = np.full(len(records), summary["joules"])
    return Result(config, summary, history, model, copies, details)
