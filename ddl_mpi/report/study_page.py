"""The page of a study."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from ddl_mpi.report import network
from ddl_mpi.report.arrangement import Arrangement, panel_title
from ddl_mpi.report.atoms import atoms_chart
from ddl_mpi.report.chart import Chart, Panel
from ddl_mpi.report.labels import Labels, common_settings, settings_in_words
from ddl_mpi.report.lines import Series, curves_panel, points_panel, values_of, varies
from ddl_mpi.report.page import Page, Section, Table
from ddl_mpi.report.run_page import POOLING, PROGRESS
from ddl_mpi.report.style import Style
from ddl_mpi.studies.costs import COSTS, describe_target
from ddl_mpi.studies.store import StudyFolder
from ddl_mpi.studies.tables import FLAGS, TARGET_MEASURES, Cell, Study, contenders
from ddl_mpi.studies.verdict import all_agree, communicates, describe_study, is_complete, pooling_cost

_MOST_ROWS_OF_RESULTS = 8
_MOST_ROWS_OF_CURVES = 4
_MOST_LINES = 16
_MOST_TABLE_ROWS = 2000
_TABLE_MEASURES = (
    "converged",
    "recovery",
    "error",
    "disagreement",
    "iterations",
    "rounds",
    "bytes_sent",
    "joules",
    "busiest_node_joules",
    *TARGET_MEASURES,
    "learn_seconds",
)


def study_page(folder: Path, x: str | None = None, own_labels: Mapping[str, str] | None = None) -> Page:
    study = Study.load(StudyFolder(folder))
    sections, labels = [], Labels(study.plan.labels, own_labels or {})
    if cells := [cell for cell in study.cells if cell.summaries]:
        arrangement = Arrangement.of(cells, x, labels)
        sliced, note = arrangement.without_x()
        qualities = list(study.plan.target) or [_quality(cells)]
        sections = [
            Section("Results", _results(arrangement, study.plan.target), [_table(study, labels)]),
            Section(
                "Cost",
                [chart for name in qualities for cost in COSTS for chart in _cost(sliced, name, cost, note)],
            ),
            Section("Progress", [chart for name in PROGRESS for chart in _progress(sliced, name, note)]),
            Section("Network", _networks(study, sliced, note)),
            Section("Atoms", _atoms(study, sliced, note)),
        ]
        footer = fixed_settings(cells, labels)
        sections = [section.with_footer(footer) for section in sections]
    sections.append(Section("Settings", tables=[_shared_keys(study)]))
    title = labels.of("title", study.plan.title)
    labels.require_used(own_labels or {})
    return Page(title, describe_study(study), is_complete(study) and all_agree(study), sections)


def fixed_settings(cells: Sequence[Cell], labels: Labels) -> str:
    groups: dict[str, list[list[str]]] = {}
    factor = contenders(cells)
    for cell in cells:
        words = settings_in_words(cell.summaries[cell.example().seed], cell.setting.keys)
        groups.setdefault(labels.of(cell.levels[factor]), []).append(words)
    return common_settings(groups)


def _quality(cells: Sequence[Cell]) -> str:
    return "recovery" if any(cell.measure("recovery").n for cell in cells) else "error"


def _rows(arrangement: Arrangement, most: int) -> tuple[dict[str, dict[str, list[Cell]]], str]:
    """Cells by panel and by line, as many as stay readable, and a sentence if that is not all."""
    panels = {title: arrangement.by_line(cells) for title, cells in arrangement.by_panel().items()}
    kept = {title: dict(islice(lines.items(), _MOST_LINES)) for title, lines in islice(panels.items(), most)}
    count = sum(len(cells) for lines in kept.values() for cells in lines.values())
    total = len(arrangement.cells)
    return (
        kept,
        f"Only {count:,} of {total:,} settings are drawn; the CSV files have all." if count < total else "",
    )


def _caption(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _seeds(cells: Sequence[Cell]) -> str:
    counts = sorted({len(cell.summaries) for cell in cells})
    if counts == [1]:
        return "One seed each."
    seeds = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return f"Means over {seeds} seeds, with 95% confidence intervals."


def _results(arrangement: Arrangement, target: Mapping[str, float]) -> list[Chart]:
    quality, talks = _quality(arrangement.cells), any(map(communicates, arrangement.cells))
    other = "error" if quality == "recovery" else "learn_seconds"
    charts = [
        (
            "results",
            [quality, *["rounds", "bytes_sent"] * talks],
            "The final quality, and the traffic that it took.",
        ),
        (
            "energy",
            ["joules", "busiest_node_joules"] * talks,
            "Radio energy, in all and at the busiest node.",
        ),
        (
            "target",
            list(TARGET_MEASURES * bool(target)),
            f"The cost of first reaching {describe_target(target)}, in the trials that did.",
        ),
        ("consensus", [*["converged", "disagreement"] * talks, other], "More of how the trials ended."),
    ]
    return [chart for about in charts if (chart := _results_chart(arrangement, *about)).panels]


def _results_chart(arrangement: Arrangement, name: str, measures: list[str], caption: str) -> Chart:
    rows, left_out = _rows(arrangement, _MOST_ROWS_OF_RESULTS)
    style, labels = arrangement.styles(), arrangement.labels
    series = {
        (title, measure): [
            _measure_series(label, style(cells[0]), cells, arrangement.x, measure)
            for label, cells in lines.items()
        ]
        for title, lines in rows.items()
        for measure in measures
    }
    spans, constants = {}, []
    for measure in measures:
        lines, what = [line for title in rows for line in series[title, measure]], labels.quantity(measure)
        if varies(means := np.concatenate([line.y for line in lines])):
            spans[measure] = values_of(lines)
        elif np.isfinite(means).any():
            constants.append(f"{what.label}: {what.write(np.nanmax(means))} throughout.")
    panels: list[Panel] = []
    for title in rows:
        for measure, span in spans.items():
            lines, what, heading = series[title, measure], labels.quantity(measure), panel_title(title)
            if arrangement.x:
                panels.append(curves_panel(lines, arrangement.across(), what, title=heading, span=span))
            else:
                panels.append(points_panel(lines, what, title=heading, span=span))
    notes = _caption(*constants, _seeds(arrangement.cells), left_out)
    footer = _caption(caption * (name == "target"), notes)
    return Chart(name, _caption(caption, notes), panels, *_layout(len(spans), len(rows)), footer=footer)


def _layout(columns: int, rows: int) -> tuple[int, float]:
    """The columns and the aspect of a chart. Rows of one panel each are set side by side."""
    columns = columns if columns > 1 else min(rows, 2)
    return columns, 0.65 if columns == 2 else 0.8


def _measure_series(label: str, style: Style, cells: Sequence[Cell], x: str | None, measure: str) -> Series:
    """A final measure against the factor `x`."""
    rows = sorted((cell.levels[x] if x else 0, *map(float, cell.measure(measure))) for cell in cells)
    places, _, mean, _, low, high = np.array(rows, float).T
    return Series(label, style, places, mean, low, high)


def curve_series(label: str, style: Style, cell: Cell, measure: str, cost: str = "iteration") -> Series:
    """A measure's mean in each iteration, against the mean cost up to then."""
    curve = cell.curve(measure)
    places = np.arange(1, len(curve.mean) + 1) if cost == "iteration" else cell.curve(cost).mean
    return Series(label, style, places[: len(curve.mean)], curve.mean, curve.ci_low, curve.ci_high)


def _cost(arrangement: Arrangement, measure: str, cost: str, note: str) -> list[Chart]:
    """The quality within equal budgets, beside the cost of pooling the data."""
    rows, left_out = _rows(arrangement, _MOST_ROWS_OF_CURVES)
    style, labels = arrangement.styles(), arrangement.labels
    series: dict[str, list[Series]] = {title: [] for title in rows}
    pooling = {}
    for title, lines in rows.items():
        for label, (cell, *_) in lines.items():
            budgets, found = cell.at_equal_cost(measure, cost)
            if len(budgets):
                series[title].append(
                    Series(label, style(cell), budgets, found.mean, found.ci_low, found.ci_high)
                )
        costs = np.array(pooling_cost([cell for cell, *_ in lines.values()], cost))
        # Lines with other data or graphs have no one cost of pooling.
        has_one = len(costs) and not varies(costs)
        pooling[title] = (labels.of("pooling", POOLING), costs[0]) if has_one else None
    drawn = [line for lines in series.values() for line in lines]
    if not (any(map(communicates, arrangement.cells)) and varies(span := values_of(drawn))):
        return []
    x_span = np.concatenate([*(line.x for line in drawn), [mark[1] for mark in pooling.values() if mark]])
    axes, is_alone = (labels.quantity(cost), labels.quantity(measure)), len(rows) == 1
    panels = [
        curves_panel(
            lines,
            *axes,
            title=panel_title(title),
            span=span,
            x_span=x_span,
            x_limit=pooling[title],
            is_wide=is_alone,
        )
        for title, lines in series.items()
    ]
    notes = _caption(note, _seeds(arrangement.cells), left_out)
    caption = (
        f"{PROGRESS[measure]}, within equal budgets. A line ends where its last trial did, closing included."
    )
    name = f"{measure}-{cost.removesuffix('_sent')}"
    return [Chart(name, _caption(caption, notes), panels, 2, 0.42 if is_alone else 0.7, True, notes)]


def _progress(arrangement: Arrangement, measure: str, note: str) -> list[Chart]:
    rows, left_out = _rows(arrangement, _MOST_ROWS_OF_CURVES)
    style, labels = arrangement.styles(), arrangement.labels
    talks = any(communicates(cell) and len(cell.curve("bytes_sent").mean) for cell in arrangement.cells)
    costs = ["iteration", *["rounds", "bytes_sent"] * talks]
    series = {
        (title, cost): [
            curve_series(label, style(cell), cell, measure, cost)
            for label, (cell, *_) in lines.items()
            if cost == "iteration" or communicates(cell)
        ]
        for title, lines in rows.items()
        for cost in costs
    }
    span = values_of([line for lines in series.values() for line in lines])
    if all(len(line.x) < 2 for lines in series.values() for line in lines) or not varies(span):
        return []
    panels = []
    for (title, cost), lines in series.items():
        places = np.concatenate([np.empty(0), *(line.x for other in rows for line in series[other, cost])])
        axes = labels.quantity(cost), labels.quantity(measure)
        panels.append(
            curves_panel(lines, *axes, title=panel_title(title), span=span, x_span=places[places > 0])
        )
    notes = _caption(note, _seeds(arrangement.cells), left_out)
    caption = _caption(f"{PROGRESS[measure]}, before the closing rounds.", notes)
    return [Chart(measure, caption, panels, *_layout(len(costs), len(rows)), footer=notes)]


def _networks(study: Study, arrangement: Arrangement, note: str) -> list[Chart]:
    """One panel for each kind of graph in each row of the other figures."""
    examples: dict[tuple[str, str, int], tuple[str, Cell]] = {}
    for title, lines in _rows(arrangement, _MOST_ROWS_OF_CURVES)[0].items():
        for label, (cell, *_) in sorted(lines.items(), key=lambda line: not communicates(line[1][0])):
            summary = cell.summaries[cell.example().seed]
            heading = ", ".join(filter(None, [title, label]))
            examples.setdefault((title, summary["topology"], summary["nodes"]), (heading, cell))
    panels, captions = [], []
    for heading, cell in islice(examples.values(), _MOST_ROWS_OF_CURVES):
        trial = cell.example()
        summary, details = cell.summaries[trial.seed], study.folder.arrays(trial)[2]
        panels.append(network.network_panel(summary, details, panel_title(heading)))
        captions += network.notes(summary, details)
    notes = _caption("The first seed.", note)
    return [Chart("network", _caption(*dict.fromkeys(captions), notes), panels, 2, 0.85, footer=notes)]


def _atoms(study: Study, arrangement: Arrangement, note: str) -> list[Chart]:
    title, lines = next(iter(_rows(arrangement, 1)[0].items()))
    trials = {label: cells[0].example() for label, cells in islice(lines.items(), 7)}
    stored = {label: study.folder.arrays(trial) for label, trial in trials.items()}
    first, attributes, details = next(iter(stored.values()))
    truth, seed = details.get("true_atoms"), next(iter(trials.values())).seed
    # Settings that change the data have no common truth to be compared with.
    alike = {
        label: atoms
        for label, (atoms, _, own) in stored.items()
        if atoms.shape[1] == first.shape[1]
        and np.array_equal(own.get("true_atoms", 0), details.get("true_atoms", 0))
    }
    where = _caption(f"Seed {seed}{', ' * bool(title)}{title}.", note)
    return [replace(atoms_chart(alike, attributes.get("patch_shape"), truth, note=where), footer=where)]


def _table(study: Study, labels: Labels) -> Table:
    cells = study.cells[:_MOST_TABLE_ROWS]
    measures = [name for name in _TABLE_MEASURES if any(cell.measure(name).n for cell in cells)]

    def written(cell: Cell, name: str) -> str:
        found, write = cell.measure(name), labels.quantity(name).write
        has_width = found.ci_high > found.ci_low and name not in FLAGS
        return write(found.mean) + (
            f" ({write(found.ci_low)} to {write(found.ci_high)})" if has_width else ""
        )

    rows = [
        [
            *("" if level is None else str(level) for level in cell.levels.values()),
            str(len(cell.summaries)),
            *(written(cell, name) for name in measures),
        ]
        for cell in cells
    ]
    header = [*study.plan.factors, "Seeds", *(labels.quantity(name).label for name in measures)]
    which = "Every setting" if len(cells) == len(study.cells) else f"The first {len(cells):,} settings"
    return Table(f"{which}: means and 95% confidence intervals", header, rows, len(rows) > 12)


def _shared_keys(study: Study) -> Table:
    values: dict[str, dict[str, list[str]]] = {}
    for setting in study.plan.settings:
        for key, value in setting.keys.items():
            if key != "data.path" or setting.keys.get("data.source") != "synthetic":
                values.setdefault(key, {}).setdefault(str(value)[:500], []).append(
                    setting.levels["method.name"]
                )
    methods = {cell.method for cell in study.cells}

    def written(key: str, value: str, users: list[str]) -> str:
        is_partial = key != "method.name" and set(users) != methods
        return f"{value} ({', '.join(dict.fromkeys(users))})" if is_partial else value

    rows = [[key, ", ".join(written(key, *entry) for entry in own.items())] for key, own in values.items()]
    seeds = study.plan.seeds
    return Table("The config", ["Key", "Values"], [["seeds", f"{seeds[0]} to {seeds[-1]}"], *rows], True)
