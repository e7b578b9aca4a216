"""The page: one HTML file that holds all its figures, and a PDF of each beside it."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from ddl_mpi import __version__
from ddl_mpi.errors import InputError
from ddl_mpi.report.chart import Chart
from ddl_mpi.runtime.forks import forked_map
from ddl_mpi.storage.atomic import atomic_path, write_text

PAGE_FILE = "report.html"
FIGURES = "figures"

_SIGNATURES = {
    ".html": b'<meta name="generator" content="ddl-mpi',
    ".pdf": b"/Creator (ddl-mpi)",
    ".png": b"Software\0ddl-mpi",
}


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    folded: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()

    @property
    def is_filled(self) -> bool:
        return bool(self.charts or self.tables)

    def with_footer(self, text: str) -> Section:
        charts = [replace(chart, footer=f"{chart.footer} {text}".strip()) for chart in self.charts]
        return replace(self, charts=charts)


@dataclass(frozen=True)
class Page:
    title: str
    verdict: Sequence[str]
    """The first sentence is the headline."""
    is_good: bool
    sections: Sequence[Section]

    @property
    def charts(self) -> list[Chart]:
        return [chart for section in self.sections for chart in section.charts]


def write_page(
    page: Page,
    folder: Path,
    overwrite: bool = False,
    report: Callable[[int, int], None] | None = None,
    png: bool = False,
) -> Path:
    """Replaces an earlier report, which holds nothing that the stored results do not."""
    path = folder / PAGE_FILE
    kinds = ["pdf", *["png"] * png]
    figures = {folder / _file_name(chart, kind) for chart in page.charts for kind in kinds}
    for file in (path, *figures):
        if file.exists() and not (overwrite or _is_ours(file)):
            raise InputError(f"{file} exists and was not made by ddl-mpi; move it, or pass --overwrite")
    drawings = {}
    rendered = forked_map(partial(_render, kinds), page.charts)
    for done, (chart, (wide, narrow, contents)) in enumerate(rendered, 1):
        for kind, content in zip(kinds, contents, strict=True):
            with atomic_path(folder / _file_name(chart, kind)) as temporary:
                temporary.write_bytes(content)
        drawings[chart.name] = {"wide": wide, "narrow": narrow, "pdf": _file_name(chart, "pdf")}
        if report:
            report(done, len(page.charts))
    templates = Environment(
        loader=PackageLoader("ddl_mpi.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    write_text(
        path, templates.get_template("page.html").render(page=page, drawings=drawings, version=__version__)
    )
    return path


def _is_ours(file: Path) -> bool:
    return file.is_file() and _SIGNATURES[file.suffix] in file.read_bytes()


def _file_name(chart: Chart, kind: str) -> str:
    return f"{FIGURES}/{chart.name}.{kind}"


def _render(kinds: list[str], chart: Chart) -> tuple[str, str | None, list[bytes]]:
    """The figure for a wide screen, for a narrow one if that differs, and as a file of each kind."""
    wide, *contents = chart.render("svg", *kinds, with_narrow=chart.is_wide)
    narrow = _as_address(contents.pop()) if chart.is_wide else None
    return _as_address(wide), narrow, contents


def _as_address(svg: bytes) -> str:
    # Inside an <img>, an SVG can run no script and load nothing.
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
