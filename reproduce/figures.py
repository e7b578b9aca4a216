"""The paper's figures, by its numbers."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ddl_mpi.readers.pixels import to_pixels
from ddl_mpi.report.atoms import atoms_chart
from ddl_mpi.report.chart import Chart
from ddl_mpi.report.labels import Labels
from ddl_mpi.report.lines import Series, curves_panel, nodes_panel, values_of
from ddl_mpi.report.pictures import picture_panel
from ddl_mpi.report.study_page import curve_series, fixed_settings
from ddl_mpi.report.style import Quantity, Style, method_style, quantity
from ddl_mpi.studies.tables import Study
from ddl_mpi.tasks.images.tables import Table
from reproduce.experiments import case, find
from reproduce.image_tables import PAPER_ROW

PAPER_ACDE = 7.3e-5
POOLED_ROW = "K-SVD, pooled"

_ITERATIONS = Quantity("Iterations P", "count")
_CASES = ("30 nodes", "40 nodes", "unlike groups")
_METHODS = ("atom-admm", "block-admm", "ksvd", "mod")


def synthetic_figures(recovery: Study, rounds: Study) -> list[Chart]:
    charts = [
        _means(recovery, "recovery", "fig-2", "Fig. 2. The worst node's recovery against P."),
        _dictionaries(recovery),
        _against_rounds(rounds),
        _by_node(recovery, "disagreement", "fig-5", "Fig. 5. Each node's ACDE against P"),
        _means(recovery, "true_distance", "fig-6", "Fig. 6. CDE against P."),
        _by_node(recovery, "change", "fig-7", "Fig. 7. Each node's DE against P"),
    ]
    studies = [rounds if chart.name == "fig-4" else recovery for chart in charts]
    return [
        replace(chart, footer=fixed_settings([cell for cell in study.cells if cell.summaries], Labels()))
        for chart, study in zip(charts, studies, strict=True)
    ]


def _means(study: Study, measure: str, name: str, caption: str) -> Chart:
    cells = {title: find(study, {"case": title}) for title in _CASES}
    series = {
        title: [curve_series(cell.method, method_style(cell.method), cell, measure) for cell in own]
        for title, own in cells.items()
    }
    span, what = values_of([line for lines in series.values() for line in lines]), quantity(measure)
    what = what._replace(log=measure == "true_distance")
    panels = [
        curves_panel(lines, _ITERATIONS, what, title=title, span=span) for title, lines in series.items()
    ]
    counts = sorted({len(cell.summaries) for cell in study.cells})
    runs = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
    return Chart(name, f"{caption} Means over {runs} runs, with 95% confidence intervals.", panels, aspect=1)


def _dictionaries(study: Study) -> Chart:
    stored = {method: study.folder.arrays(case(study, method).example()) for method in _METHODS}
    atoms = {method: arrays[0] for method, arrays in stored.items()}
    return atoms_chart(
        atoms, None, stored["ksvd"][2]["true_atoms"], name="fig-3", note="Fig. 3, from one run."
    )


def _against_rounds(study: Study) -> Chart:
    styles = {"per-link": method_style("atom-admm"), "printed": Style("#661100", "d", "-")}
    series = []
    for form, style in styles.items():
        cells = find(study, {"method.form": form})
        rounds = np.array([cell.levels["method.rounds"] for cell in cells])
        # Runs differ by orders of magnitude, so a mean would show only the worst.
        spread = np.array([np.percentile(cell.values("disagreement"), [50, 0, 100]) for cell in cells])
        series.append(Series(form, style, rounds, *spread.T))
    panel = curves_panel(
        series,
        Quantity("Rounds per atom T", "count"),
        quantity("disagreement"),
        limit=("paper, T = 1,000", PAPER_ACDE),
    )
    caption = (
        "Fig. 4. The worst node's ACDE after the first iteration of atom-admm, against T: "
        f"the median and the range of {len(study.plan.seeds)} runs."
    )
    return Chart("fig-4", caption, [panel])


def _by_node(study: Study, measure: str, name: str, caption: str) -> Chart:
    panels = []
    for method in _METHODS[:2]:
        values = study.folder.arrays(case(study, method).example())[2][f"node_{measure}"]
        steps, colour = np.arange(1, len(values) + 1), method_style(method).color
        panels.append(nodes_panel(steps, values, _ITERATIONS, quantity(measure), colour, method))
    return Chart(name, f"{caption}, in one run.", panels, aspect=0.65)


def _gallery(name: str, caption: str, pictures: Mapping[str, np.ndarray]) -> Chart:
    panels = [picture_panel(to_pixels(values), title) for title, values in pictures.items()]
    return Chart(name, caption, panels, aspect=1.08)


def _against_pooled(table: Table, name: str, number: int) -> Chart:
    pooled, own = table.dictionaries[POOLED_ROW], {"atom-admm": table.dictionaries[PAPER_ROW]}
    channels = 3 if pooled.shape[1] % 3 == 0 else 1
    side = round((pooled.shape[1] // channels) ** 0.5)
    shape = (side, side, channels)
    return atoms_chart(own, shape, pooled, name=name, truth_name="atoms of K-SVD", note=f"Fig. {number}.")


def inpainting_figures(sites: list[np.ndarray], table: Table) -> list[Chart]:
    shown = {row: values for row, values in table.pictures.items() if not row.startswith("Site")}
    return [
        _gallery(
            "fig-8", "Fig. 8. The sites' pictures.", {f"Site {k + 1}": site for k, site in enumerate(sites)}
        ),
        _gallery("fig-9", "Fig. 9. The damaged picture, and how each method fills it.", table.inputs | shown),
        _against_pooled(table, "fig-10", 10),
    ]


def fusion_figures(table: Table) -> list[Chart]:
    return [
        _gallery("fig-11", "Fig. 11. The pictures to fuse.", table.inputs),
        _against_pooled(table, "fig-12", 12),
        _gallery("fig-13", "Fig. 13. The fused pictures.", table.pictures),
    ]
