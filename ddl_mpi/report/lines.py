"""Panels of curves and of points, with their confidence intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection

from ddl_mpi.report.chart import Panel, in_legend
from ddl_mpi.report.style import ALERT, INK, Quantity, Style, format_axis, shown

_MOST_POINTS = 1000
_MOST_NODE_LINES = 60
_MARKERS_PER_LINE = 12


class Series(NamedTuple):
    label: str
    style: Style
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def values_of(series: Sequence[Series]) -> np.ndarray:
    """The values that an axis must show: the means, and the intervals as far as they stay near them."""
    parts = [np.empty(0)]
    for line in series:
        bounds = (bound for bound in (line.low, line.high) if bound is not None)
        parts += [line.y, *(np.clip(bound, line.y / 2, line.y * 2) for bound in bounds)]
    values = np.concatenate(parts)
    return values[np.isfinite(values)]


def varies(values: np.ndarray) -> bool:
    """Whether a panel of these values would show more than one number does."""
    known = values[np.isfinite(values)]
    return bool(len(known)) and np.ptp(known) > 1e-9 * np.abs(known).max()


def _thinned(count: int) -> np.ndarray:
    """Even on a linear axis and on a logarithmic one."""
    if count <= _MOST_POINTS:
        return np.arange(count)
    places = np.concatenate([spread(1, count, _MOST_POINTS // 2) for spread in (np.linspace, np.geomspace)])
    return np.unique(places.round().astype(int)) - 1


def _frame(axis: Axis, what: Quantity, values: np.ndarray) -> None:
    """Format the axis of a measure, and fix its limits so that like panels compare."""
    format_axis(axis, what, values)
    if not len(values):
        return
    if axis.get_scale() == "log":
        low, high = values[values > 0].min() / 1.5, values.max() * 1.5
    elif axis.get_scale() == "symlog":
        low, high = -0.2 * axis.get_transform().linthresh, values.max() * 1.5  # type: ignore[attr-defined]
    else:
        low, high = (0 if what.log else values.min()), values.max()
        margin = 0.06 * (high - low) or 0.05 * abs(high) or 1
        low, high = (0 if what.log and values.min() else low - margin), high + margin
    getattr(axis.axes, f"set_{axis.axis_name}lim")(low, high)  # type: ignore[attr-defined]
    if what.kind == "share":
        axis.set_ticks(
            [tick for tick in axis.get_majorticklocs() if max(low, -1e-9) <= tick <= min(high, 1 + 1e-9)]
        )


def curves_panel(
    series: Sequence[Series],
    x: Quantity,
    y: Quantity,
    *,
    title: str = "",
    span: np.ndarray | None = None,
    x_span: np.ndarray | None = None,
    limit: tuple[str, float] | None = None,
    x_limit: tuple[str, float] | None = None,
    is_wide: bool = False,
) -> Panel:
    """The spans hold the values that the axes must cover, and the limits are named levels to mark."""

    def draw(axes: Axes) -> None:
        values = values_of(series) if span is None else span
        places = np.unique(np.concatenate([np.empty(0), *(line.x for line in series)]))
        across = places if x_span is None else x_span
        format_axis(axes.xaxis, x, across[across > 0] if x.log else across, is_wide)
        if x_span is not None and len(x_span):
            axes.update_datalim([(x_span.min(), 0), (x_span.max(), 0)], updatey=False)
        if 1 < len(places) <= 6 and x.kind == "share" and np.diff(places).min() > np.ptp(places) / 6:
            axes.set_xticks(places)
        _frame(axes.yaxis, y, np.append(values, limit[1]) if limit else values)
        for line in series:
            kept = _thinned(len(line.x))
            kept = kept[np.isfinite(line.y[kept])]
            for axis, coordinates in ((axes.xaxis, line.x), (axes.yaxis, line.y)):
                if axis.get_scale() == "log":
                    kept = kept[coordinates[kept] != 0]
            style = line.style._asdict()
            if len(kept) > _MARKERS_PER_LINE:
                style |= {"markevery": [-1]} if len(series) > 1 else {"marker": ""}
            label = in_legend(shown(line.label)) if line.label else None
            axes.plot(line.x[kept], line.y[kept], label=label, **style)
            if line.low is not None and line.high is not None:
                band = (line.x[kept], line.low[kept], line.high[kept])
                axes.fill_between(*band, color=line.style.color, alpha=0.14, linewidth=0)
        if limit:
            axes.axhline(limit[1], color="#777777", linewidth=0.8, linestyle=":", label=in_legend(limit[0]))
        if x_limit:
            axes.axvline(
                x_limit[1], color=INK, linewidth=1, linestyle=(0, (4, 2)), label=in_legend(x_limit[0])
            )
        axes.set_title(title)

    return draw


def _few(axis: Axis) -> list[float]:
    low, high = axis.get_view_interval()
    ticks = [tick for tick in axis.get_majorticklocs() if low <= tick <= high]
    return ticks[:: len(ticks) // 4 + 1]


def points_panel(series: Sequence[Series], what: Quantity, *, title: str, span: np.ndarray) -> Panel:
    """One row per series, each with a single value."""

    def draw(axes: Axes) -> None:
        _frame(axes.xaxis, what, span)
        for row, line in enumerate(series):
            axes.hlines(row, line.low, line.high, color=line.style.color)  # type: ignore[arg-type]
            axes.plot(line.y, [row], **line.style._replace(linestyle="")._asdict())
        axes.set_yticks(range(len(series)), [shown(line.label, 24) for line in series])
        axes.xaxis.set_ticks(_few(axes.xaxis))
        axes.set(ylim=(len(series) - 0.5, -0.5), title=title)

    return draw


def nodes_panel(
    x: np.ndarray, values: np.ndarray, across: Quantity, what: Quantity, colour: str, title: str = ""
) -> Panel:
    """A line per column of `values`. Of many nodes, their range and median."""

    def draw(axes: Axes) -> None:
        format_axis(axes.xaxis, across, x)
        _frame(axes.yaxis, what, values[np.isfinite(values)])
        axes.set_title(title)
        kept = _thinned(len(x))
        places, rows = x[kept], values[kept][:, np.isfinite(values).any(axis=0)]
        is_observed = np.isfinite(rows).any(axis=1)
        places, rows = places[is_observed], rows[is_observed]
        if rows.shape[1] <= _MOST_NODE_LINES:
            lines = [np.column_stack([places, column]) for column in rows.T]
            axes.add_collection(LineCollection(lines, colors=colour, linewidths=0.6, alpha=0.5))
            axes.autoscale_view(scaley=False)
        else:
            low, middle, high = np.nanpercentile(rows, [0, 50, 100], axis=1)
            axes.fill_between(places, low, high, color=colour, alpha=0.25, linewidth=0)
            axes.plot(
                places,
                middle,
                color=colour,
                label=in_legend("median node, within the range of those observed"),
            )

    return draw


def by_node_panel(
    series: Sequence[Series], across: Quantity, what: Quantity, marked: tuple[str, Sequence[int]] = ("", ())
) -> Panel:
    """A point per node for each series. The `marked` nodes of the first are ringed, under that name."""

    def draw(axes: Axes) -> None:
        nodes = series[0].x
        format_axis(axes.xaxis, across, nodes)
        _frame(axes.yaxis, what, values_of(series))
        look = {
            "markersize": np.clip(30 / np.sqrt(len(nodes)), 1, 4.5),
            "rasterized": len(nodes) > _MOST_POINTS,
        }
        for line in series:
            label = in_legend(shown(line.label)) if line.label else None
            axes.plot(line.x, line.y, label=label, **line.style._replace(linestyle="")._asdict(), **look)
        if chosen := list(marked[1]):
            axes.plot(
                chosen, series[0].y[chosen], "o", ms=8, mfc="none", mec=ALERT, label=in_legend(marked[0])
            )

    return draw
