"""The page of one run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.config.parsing import flatten, read_toml
from ddl_mpi.errors import InputError
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.report import network
from ddl_mpi.report.atoms import atoms_chart
from ddl_mpi.report.chart import Chart
from ddl_mpi.report.labels import Labels, settings_in_words
from ddl_mpi.report.lines import Series, by_node_panel, curves_panel, nodes_panel, varies
from ddl_mpi.report.page import Page, Section, Table
from ddl_mpi.report.pictures import confusion_panel, picture_panel
from ddl_mpi.report.style import Style, method_style
from ddl_mpi.runs.folder import StoredRun, load_run
from ddl_mpi.runs.verdict import describe_run, is_sound, readable_bytes
from ddl_mpi.storage.dictionaries import load_dictionary
from ddl_mpi.studies.costs import to_the_end

PROGRESS = {
    "error": "The RMS error of the nodes' dictionaries on their own samples",
    "recovery": "The worst node's share of the true atoms",
    "disagreement": "The worst node's mean difference from the others",
}
POOLING = "sending the data to a centre"

_MOST_PICTURES = 12
_MOST_NODE_ROWS = 1000
_NODE_MEASURES = ("node_explained", "node_error", "node_energy")
_PICTURE_SCORES = ("PSNR", "SSIM", "QABF", "EN", "OCE", "sigma")


def run_page(folder: Path, own_labels: Mapping[str, str] | None = None) -> Page:
    run, labels = load_run(folder), Labels(own_labels or {})
    keys = flatten(read_toml(folder / "config.toml"))
    summary = run.summary
    headline, *rest = describe_run(summary)
    verdict = [headline, *_scores(summary), *rest]
    sections = [
        Section("Pictures", _pictures(folder, summary)),
        Section("Classes", _confusion(summary)),
        Section(
            "Progress", [*_progress(run, labels), *_nodes(run, labels)] if summary["iterations"] > 1 else []
        ),
        Section("Nodes", [*_fit(summary, labels), *_energy(run, labels)], _node_table(summary, labels)),
        Section("Network", _network(run)),
        Section("Atoms", _atoms(folder, run, labels)),
        Section("Settings", tables=_settings(keys, summary)),
    ]
    title, footer = (
        labels.of("title", folder.resolve().name),
        f"{', '.join(settings_in_words(summary, keys))}.",
    )
    labels.require_used(own_labels or {})
    return Page(title, verdict, is_sound(summary), [section.with_footer(footer) for section in sections])


def _scores(summary: Mapping[str, Any]) -> list[str]:
    """How good a picture or a classifier is, where the run measured that."""
    lines = []
    if scores := summary.get("classification"):
        samples = int(np.sum(scores["confusion"]))
        lines.append(
            f"Accuracy: {scores['accuracy']:.2%} of {samples:,} samples in {len(scores['classes'])} classes."
        )
    facts = summary.get("picture_metrics", {})
    if figures := [f"{name} {facts[name]:.4g}" for name in _PICTURE_SCORES if facts.get(name) is not None]:
        lines.append(f"The picture: {', '.join(figures)}.")
    if "fusion_rounds" in facts:
        sent = readable_bytes(facts["fusion_bytes_sent"])
        lines.append(
            f"Fusing took {facts['fusion_rounds']:,} rounds and {sent}, beside the cost of learning."
        )
    return lines


def _style(summary: Mapping[str, Any]) -> Style:
    return method_style(summary.get("method", "block-admm"))


def _progress(run: StoredRun, labels: Labels) -> list[Chart]:
    history, summary = run.history, run.summary
    places = {
        cost: steps
        for cost in ("iteration", "rounds", "bytes_sent", "joules")
        if cost in history and varies(steps := to_the_end(summary, history, cost))
    }
    charts = []
    for name, caption in PROGRESS.items():
        if name not in history:
            continue
        values = to_the_end(summary, history, name)
        if name == "error" or summary["rounds"] == history["rounds"][-1]:
            values[-1] = np.nan  # the summary's error is on more samples
        else:
            caption += ", with the closing rounds as the last point"
        limit = ("tolerance", summary["tolerance"]) if name == "disagreement" else None
        panels = [
            curves_panel(
                [Series("", _style(summary), steps, values)],
                labels.quantity(cost)._replace(log=False),
                labels.quantity(name),
                limit=limit,
            )
            for cost, steps in places.items()
        ]
        if varies(values):
            layout = (2, 0.5) if len(panels) == 4 else (3, 0.8)
            charts.append(Chart(name, f"{caption}.", panels, *layout))
    return charts


def _nodes(run: StoredRun, labels: Labels) -> list[Chart]:
    across, colour = labels.quantity("iteration"), _style(run.summary).color
    panels = [
        nodes_panel(run.history["iteration"], values, across, labels.quantity(name), colour)
        for name in ("disagreement", "change")
        if varies(values := run.details.get(f"node_{name}", np.empty(0)))
    ]
    caption = "Node by node: the mean difference from the other nodes, or the change in each iteration."
    return [Chart("nodes", caption, panels, aspect=0.65)] if panels and run.summary["rounds"] else []


def _fit(summary: Mapping[str, Any], labels: Labels) -> list[Chart]:
    found, nodes = summary.get("diagnosis", {}), np.arange(summary["nodes"])
    panels = [
        by_node_panel(
            [Series("", _style(summary), nodes, values)],
            labels.quantity("node"),
            labels.quantity(name),
            ("poor fit", found["misfit_nodes"]),
        )
        for name in _NODE_MEASURES
        if varies(values := np.array(found.get(name, []), float))
    ]
    caption = "How the dictionary fits each node's data. The largest tenth of a node's samples are capped."
    return [Chart("fit", caption, panels)] if panels else []


def _node_table(summary: Mapping[str, Any], labels: Labels) -> list[Table]:
    if not (found := summary.get("diagnosis")):
        return []
    columns = [(labels.quantity(name), np.array(found[name], float)) for name in _NODE_MEASURES]
    nodes = np.argsort(np.array(found["node_explained"], float), kind="stable")[:_MOST_NODE_ROWS]
    rows = [[str(node), *(what.write(values[node]) for what, values in columns)] for node in nodes]
    which = "Every node" if len(nodes) == summary["nodes"] else f"{len(nodes):,} nodes"
    return [
        Table(f"{which}, the worst fit first", ["Node", *(what.label for what, _ in columns)], rows, True)
    ]


def _energy(run: StoredRun, labels: Labels) -> list[Chart]:
    if not run.summary["rounds"] or run.summary["nodes"] == 1 or run.summary.get("epsilon"):
        return []
    nodes, method = np.arange(run.summary["nodes"]), labels.of(run.summary["method"])
    series = [
        Series(method, _style(run.summary), nodes, run.details["node_joules"]),
        Series(labels.of("pooling", POOLING), method_style("ksvd"), nodes, run.details["node_centre_joules"]),
    ]
    panel = by_node_panel(series, labels.quantity("node"), labels.quantity("joules"))
    return [Chart("energy", "Each node's radio energy. The busiest node's battery ends first.", [panel])]


def _network(run: StoredRun) -> list[Chart]:
    nodes, panel = run.summary["nodes"], network.network_panel(run.summary, run.details)
    caption = " ".join(network.notes(run.summary, run.details))
    return [Chart("network", caption, [panel], aspect=0.85, wide=nodes > 100)] if nodes > 1 else []


def _atoms(folder: Path, run: StoredRun, labels: Labels) -> list[Chart]:
    if "atoms" not in run.summary:
        return []
    atoms, attributes = load_dictionary(folder)
    named = {labels.of(run.summary["method"]): atoms}
    return [atoms_chart(named, attributes.get("patch_shape"), run.details.get("true_atoms"))]


def _pictures(folder: Path, summary: Mapping[str, Any]) -> list[Chart]:
    entries = list(summary.get("pictures", {}).items())
    if len(entries) > _MOST_PICTURES:
        entries[_MOST_PICTURES - 1 : -1] = []
    panels, aspect = [], 0.0
    for caption, name in entries:
        # A folder may come from someone else, and the page may go to someone else.
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"{folder / 'summary.json'} names a picture outside its folder: {name}")
        pixels = read_picture(folder / name).pixels
        panels.append(picture_panel(pixels, caption))
        aspect = max(aspect, min(2, pixels.shape[0] / pixels.shape[1]))
    columns = 2 if len(panels) in (2, 4) else 3
    return [Chart("pictures", "Before and after.", panels, columns, aspect + 0.08)] if panels else []


def _confusion(summary: Mapping[str, Any]) -> list[Chart]:
    if not (scores := summary.get("classification")):
        return []
    panel = confusion_panel(scores["classes"], np.array(scores["confusion"], int))
    caption = "The confusion matrix. A cell's shade shows its share of the true class."
    return [Chart("confusion", caption, [panel], aspect=1, wide=len(scores["classes"]) > 12)]


def _settings(keys: Mapping[str, Any], summary: Mapping[str, Any]) -> list[Table]:
    rows = [[key, str(value)[:500]] for key, value in keys.items()]
    versions = [[name, str(number)] for name, number in summary["versions"].items()]
    return [
        Table("The config", ["Key", "Value"], rows, True),
        Table("Versions", ["Package", "Version"], versions, True),
    ]
