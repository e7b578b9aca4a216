"""The network, with the traffic on its links and the nodes that are gone."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import EngFormatter, MaxNLocator

from ddl_mpi.report.chart import Panel, in_legend
from ddl_mpi.report.style import ALERT, INK

MOST_LINKS = 20_000

_NUMBERED_NODES = 60
_SPRING_NODES = 400
_VECTOR_LINKS = 1500


def notes(summary: Mapping[str, Any], details: Mapping[str, np.ndarray]) -> list[str]:
    """The sentences of a network's caption."""
    lines = ["A link's shade and width show the bytes that it carried, both ways together."]
    if "link_can_send" in details:
        lines.append("An arrowhead marks a one-way link.")
    if summary["topology"] == "mobile":
        lines.append("Moving nodes are drawn where they started; a link joins two that met and talked.")
    elif summary["topology"] == "timetable":
        lines.append("Of a timetable, every link that ever exists is drawn.")
    return lines


def _positions(topology: str, nodes: int, pairs: np.ndarray, details: Mapping[str, np.ndarray]) -> np.ndarray:
    if "node_positions" in details:
        return details["node_positions"][:, :2]
    if topology in ("ring", "complete", "star") or nodes < 4:
        hub = int(topology == "star")
        angles = 2 * np.pi * np.arange(nodes - hub) / max(1, nodes - hub)
        return np.vstack([np.zeros((hub, 2)), np.column_stack([np.sin(angles), np.cos(angles)])])
    import networkx as nx

    graph = nx.empty_graph(nodes)
    graph.add_edges_from(pairs.tolist())
    if nodes <= _SPRING_NODES:
        return np.array(list(nx.kamada_kawai_layout(graph).values()))
    # Classical scaling of the hops from a few nodes, which takes time linear in the links.
    pivots = np.linspace(0, nodes - 1, 30).astype(int).tolist()
    hops = [nx.single_source_shortest_path_length(graph, pivot) for pivot in pivots]
    squares = np.array([[lengths[node] for lengths in hops] for node in range(nodes)], float) ** 2
    squares -= squares.mean(axis=0)
    return np.linalg.svd(squares - squares.mean(axis=1, keepdims=True), full_matrices=False)[0][:, :2]


def network_panel(summary: Mapping[str, Any], details: Mapping[str, np.ndarray], title: str = "") -> Panel:
    nodes = summary["nodes"]
    source, target, sent = details["link_source"], details["link_target"], details["link_bytes"]
    forward = source < target
    pairs = np.column_stack([source, target])[forward]
    reverse = np.lexsort((source, target))
    traffic = (sent + sent[reverse])[forward]
    can_send = details.get("link_can_send", np.ones(len(sent), bool))
    is_one_way = (can_send != can_send[reverse])[forward]
    pairs = np.where(can_send[forward, None], pairs, pairs[:, ::-1])
    places = _positions(summary["topology"], nodes, pairs, details)
    order = np.argsort(traffic, kind="stable")
    if summary["topology"] == "mobile":  # any two nodes might have met
        order = order[traffic[order] > 0]
    drawn = order[np.linspace(0, len(order) - 1, min(len(order), MOST_LINKS)).astype(int)]
    if len(drawn) < len(order):
        title = f"{title}\n{len(drawn):,} of {len(order):,} links".strip()

    def draw(axes: Axes) -> None:
        most, fineness = max(1, traffic.max(initial=0)), min(1, 12 / np.sqrt(nodes))
        links = LineCollection(
            list(places[pairs[drawn]]),
            array=traffic[drawn],
            cmap=ListedColormap(colormaps["Blues"](np.linspace(0.25, 0.9, 64))),
            norm=Normalize(0, most),
            linewidths=(0.5 + 1.1 * traffic[drawn] / most) * min(1, max(0.15, 12 / np.sqrt(len(drawn) + 1))),
            rasterized=len(drawn) > _VECTOR_LINKS,
        )
        axes.add_collection(links)
        _draw_arrowheads(axes, places[pairs[drawn[is_one_way[drawn]]]])
        if traffic.any():
            bar = axes.figure.colorbar(links, ax=axes, shrink=0.7, aspect=30, ticks=MaxNLocator(4))
            bar.formatter = EngFormatter("B", useMathText=False)
            bar.outline.set_visible(False)
        _draw_nodes(axes, summary, places, fineness)
        axes.set(aspect="equal", adjustable="datalim", title=title)
        axes.set_axis_off()

    return draw


def _draw_arrowheads(axes: Axes, links: np.ndarray) -> None:
    if not len(links):
        return
    steps = links[:, 1] - links[:, 0]
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True).clip(1e-12)
    inches = np.clip(0.5 / np.sqrt(len(links)), 0.02, 0.08)
    head = {"headwidth": 7, "headlength": 10, "headaxislength": 9, "width": inches / 10, "units": "inches"}
    axes.quiver(
        *(links[:, 0] + 0.55 * steps).T,
        *directions.T,
        angles="xy",
        pivot="mid",
        scale=1 / inches,
        color=INK,
        zorder=2,
        **head,
        rasterized=len(links) > _VECTOR_LINKS,
    )


def _draw_nodes(axes: Axes, summary: Mapping[str, Any], places: np.ndarray, fineness: float) -> None:
    nodes = len(places)
    is_numbered = nodes <= _NUMBERED_NODES
    size = min(12, 60 / np.sqrt(nodes)) if is_numbered else max(0.6, 5 * fineness)
    main, *others = (part["nodes"] for part in summary["parts"])
    cut_off = [node for part in others for node in part]
    fill = "white" if is_numbered else INK
    many = nodes > _VECTOR_LINKS
    axes.plot(*places[main].T, "o", ms=size, mfc=fill, mec=INK, mew=0.6 * is_numbered, rasterized=many)
    groups = (
        (cut_off, "s", "#F0E442", "cut off"),
        (summary["absent_nodes"], "X", ALERT, "away at the end"),
        (summary["lost_nodes"], "P", ALERT, "lost with their rank"),
    )
    for group, marker, colour, fate in groups:
        if group:
            marked = max(size, min(7, 60 / np.sqrt(len(group))))
            label = in_legend(f"{fate} ({len(group):,})")
            axes.plot(*places[group].T, marker, ms=marked, mfc=colour, mec=INK, mew=0.4, label=label)
    if is_numbered:
        gone = {*summary["absent_nodes"], *summary["lost_nodes"]}
        for node, place in enumerate(places):
            shift, colour = ((0.7 * size, 0.7 * size), ALERT) if node in gone else ((0, -0.3), INK)
            font = {"size": 0.55 * size, "color": colour, "ha": "center", "va": "center"}
            axes.annotate(str(node), place, shift, textcoords="offset points", **font)  # type: ignore[arg-type]
