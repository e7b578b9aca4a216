"""A figure as a list of panels, which can be laid out for paper or for a narrow screen."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib.style
import numpy as np
from fontTools.subset import Options
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.transforms import Bbox, ScaledTranslation

from ddl_mpi.report.style import SETTINGS, shown

Panel = Callable[[Axes], None]

# Inches: one column of a journal, and both.
_COLUMN, _PAGE = 3.5, 7.2
# No dates, so that the same results give the same files.
_METADATA: dict[str, Any] = {
    "pdf": {"Creator": "ddl-mpi", "CreationDate": None},
    "svg": {"Date": None},
    "png": {"Software": "ddl-mpi"},
}
_LEGEND_ROW = 0.19
_LETTERS_PER_INCH = 15
_FOOTER_POINTS, _FOOTER_ROW, _FOOTER_LETTERS_PER_INCH, _FOOTER_LETTERS = 6, 0.105, 20, 1200


class _MeasuredOnce(Axes):
    """Laying out measures all labels twice, but our ticks do not depend on a panel's size."""

    _margins: np.ndarray | None = None

    def get_tightbbox(self, *args: Any, **options: Any) -> Any:
        if self.get_aspect() != "auto":
            return super().get_tightbbox(*args, **options)
        if self._margins is None and (box := super().get_tightbbox(*args, **options)):
            self._margins = box.get_points() - self.bbox.get_points()
            self._pin_labels()
        return Bbox(self.bbox.get_points() + self._margins)

    def _pin_labels(self) -> None:
        """Or every file would measure the ticks again, to place the axes' labels beside them."""
        inches = self.figure.dpi_scale_trans
        below = (self.xaxis.label.get_position()[1] - self.bbox.y0) / self.figure.dpi
        beside = (self.yaxis.label.get_position()[0] - self.bbox.x0) / self.figure.dpi
        self.xaxis.set_label_coords(0.5, 0, self.transAxes + ScaledTranslation(0, below, inches))
        self.yaxis.set_label_coords(0, 0.5, self.transAxes + ScaledTranslation(beside, 0, inches))


@dataclass(frozen=True)
class Chart:
    name: str
    """Of its PDF file."""
    caption: str
    panels: Sequence[Panel]
    columns: int = 3
    aspect: float = 0.8
    """A panel's height over its width."""
    wide: bool = False
    """Whether a single panel takes the page's width."""
    footer: str = ""
    """The settings that it holds fixed, so that its PDF can stand alone."""

    @property
    def is_wide(self) -> bool:
        return self.wide or min(self.columns, len(self.panels)) > 1

    def render(self, *formats: str, with_narrow: bool = False) -> list[bytes]:
        """The figure in each of matplotlib's formats and, if asked, as an SVG for a narrow screen."""
        with _house_style():
            figure = Figure(layout="constrained")
            # Making axes and their ticks takes longer than drawing them, so both layouts use the same.
            all_axes = [figure.add_subplot(axes_class=_MeasuredOnce) for _ in self.panels]
            for panel, axes in zip(self.panels, all_axes, strict=True):
                panel(axes)
            width = _PAGE if self.is_wide else _COLUMN
            self._lay_out(figure, all_axes, min(self.columns, len(all_axes)), width)
            files = [_saved(figure, kind) for kind in formats]
            if with_narrow:
                self._lay_out(figure, all_axes, 1, _COLUMN)
                files.append(_saved(figure, "svg"))
            return files

    def _lay_out(self, figure: Figure, all_axes: list[Axes], columns: int, width: float) -> None:
        rows = math.ceil(len(all_axes) / columns)
        grid = figure.add_gridspec(rows, columns)
        for place, axes in enumerate(all_axes):
            axes.set_subplotspec(grid[place])
        labelled = ((str(line.get_label()), line) for axes in all_axes for line in axes.lines)
        entries = {label[1:]: line for label, line in labelled if label.startswith(" ")}
        figure.legends.clear()
        legend_rows = 0
        if entries:
            fitting = max(1, int(width * _LETTERS_PER_INCH / (max(map(len, entries)) + 7)))
            legend_rows = math.ceil(len(entries) / fitting)
            per_row = math.ceil(len(entries) / legend_rows)
            figure.legend(list(entries.values()), list(entries), loc="outside upper center", ncols=per_row)
        footer = textwrap.wrap(shown(self.footer, _FOOTER_LETTERS), int(width * _FOOTER_LETTERS_PER_INCH))
        if footer:
            figure.supxlabel("\n".join(footer), x=0.01, ha="left", size=_FOOTER_POINTS, color="#555555")
        margins = _LEGEND_ROW * legend_rows + _FOOTER_ROW * len(footer) + 0.1
        figure.set_size_inches(width, rows * self.aspect * width / columns + margins)
        # With a layout engine, even an idle one, every file would first be drawn on trial.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)


def _saved(figure: Figure, kind: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=kind, metadata=_METADATA.get(kind))
    return file.getvalue()


def in_legend(label: str) -> str:
    """Mark a line's label for the chart's legend. matplotlib would drop one that begins with `_`."""
    return f" {label}"


@contextmanager
def _plain_fonts() -> Iterator[None]:
    """A PDF places each glyph itself, and cutting down a font's rules for that takes longer than drawing."""
    dropped = getattr(Options, "_drop_tables_default", [])
    count = len(dropped)
    dropped += ["GSUB", "GPOS", "GDEF", "MATH", "kern"]
    try:
        yield
    finally:
        del dropped[count:]


@contextmanager
def _house_style() -> Iterator[None]:
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings(), _plain_fonts():
        # The page's figures use the browser's fonts, which have more scripts than matplotlib's.
        warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from")
        yield
