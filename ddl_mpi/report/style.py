"""What all figures share: colours, names of measures, and axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axis import Axis, XAxis
from matplotlib.colors import to_hex
from matplotlib.ticker import (
    EngFormatter,
    FixedLocator,
    FuncFormatter,
    LogLocator,
    MaxNLocator,
    NullLocator,
)

from ddl_mpi.runs.verdict import readable_bytes

ALERT = "#D55E00"
INK = "#222222"

SETTINGS: dict[Any, Any] = {
    "font.size": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.titlesize": 8.5,
    "axes.titley": 1.0,  # a fixed place saves measuring every label again
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "legend.handlelength": 3,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "savefig.dpi": 200,
    "text.parse_math": False,  # names from users' files stay text
    "svg.fonttype": "none",
    "svg.hashsalt": "ddl-mpi",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}


class Style(NamedTuple):
    """Markers and dashes repeat what the colour says, for readers and printers without it."""

    color: str
    marker: Any
    linestyle: Any
    markerfacecolor: str = "auto"


# Okabe and Ito's palette, and after it colours from Paul Tol's.
_METHOD_STYLES = {
    "block-admm": Style("#0072B2", "o", "-"),
    "block-tree": Style("#56B4E9", "*", "-"),
    "block-push": Style("#332288", "h", "-"),
    "walk": Style("#882255", "p", "-"),
    "atom-admm": Style("#D55E00", "s", "--"),
    "cloud-ksvd": Style("#009E73", "^", "-."),
    "diffusion": Style("#CC79A7", "D", ":"),
    "ksvd": Style("#000000", "v", (0, (1, 1))),
    "mod": Style("#E69F00", "P", (0, (5, 1, 1, 1, 1, 1))),
    "local": Style("#999999", "X", (0, (2, 2))),
}
_OTHER_STYLES = (("#999933", "<"), ("#44AA99", ">"), ("#661100", "d"), ("#AA4499", "1"), ("#117733", "x"))
_MARKERS = "*h<>pd"
DASHES = ("-", "--", "-.", ":")


def method_styles(names: Iterable[str]) -> dict[str, Style]:
    """A built-in method's is the same in every report. Users' own take further ones, in turn."""
    others = [name for name in dict.fromkeys(names) if name not in _METHOD_STYLES]

    def further(number: int) -> Style:
        if number < len(_OTHER_STYLES):
            return Style(*_OTHER_STYLES[number], DASHES[number % 4])
        # Hues a golden angle apart never repeat; the markers are stars with ever more points.
        colour = to_hex(colormaps["turbo"](number * 0.618 % 1))
        return Style(colour, (number // 2 + 2, 1 + number % 2, 15), DASHES[number % 4])

    return _METHOD_STYLES | {name: further(number) for number, name in enumerate(others)}


def method_style(name: str) -> Style:
    return method_styles([name])[name]


def ordered_styles(count: int) -> list[Style]:
    """For the values of a key, from dark to light."""
    colours = colormaps["viridis"](np.linspace(0, 0.85, count))
    return [Style(to_hex(colour), _MARKERS[i % 6], DASHES[i % 4]) for i, colour in enumerate(colours)]


class Quantity(NamedTuple):
    label: str
    kind: str = "plain"
    """One of plain, count, share and bytes."""
    log: bool = False

    def write(self, value: float) -> str:
        if not math.isfinite(value):
            return ""
        if self.kind == "bytes":
            return readable_bytes(value)
        return format(value, {"share": ".1%", "count": ",.0f", "plain": ".3g"}[self.kind])


_QUANTITIES = {
    "converged": Quantity("Trials with consensus", "share"),
    "recovery": Quantity("Recovered atoms", "share"),
    "true_distance": Quantity("Distance from the truth (CDE)"),
    "error": Quantity("RMS error"),
    "disagreement": Quantity("Disagreement (ACDE)", log=True),
    "change": Quantity("Change (DE)", log=True),
    "accuracy": Quantity("Accuracy", "share"),
    "iteration": Quantity("Iterations", "count"),
    "iterations": Quantity("Iterations", "count"),
    "rounds": Quantity("Rounds", "count", log=True),
    "bytes_sent": Quantity("Bytes sent", "bytes", log=True),
    "joules": Quantity("Radio energy (J)", log=True),
    "busiest_node_joules": Quantity("Busiest node's energy (J)", log=True),
    "reached": Quantity("Trials on target", "share"),
    "bytes_to_target": Quantity("Bytes to the target", "bytes", log=True),
    "joules_to_target": Quantity("Energy to the target (J)", log=True),
    "budget.bytes": Quantity("Budget", "bytes"),
    "budget.joules": Quantity("Budget (J)"),
    "node": Quantity("Node", "count"),
    "node_error": Quantity("RMS error", log=True),
    "node_energy": Quantity("Signal energy per value", log=True),
    "node_explained": Quantity("Energy explained", "share"),
    "learn_seconds": Quantity("Seconds", log=True),
    "faults.link_loss": Quantity("Link loss", "share"),
    "faults.sleep": Quantity("Time asleep", "share"),
    "faults.delay": Quantity("Longest delay (rounds)", "count"),
    "faults.leave": Quantity("Nodes that leave", "count"),
    "network.nodes": Quantity("Nodes", "count"),
    "data.samples": Quantity("Samples per node", "count"),
    "data.snr_db": Quantity("Signal to noise (dB)"),
    "model.atoms": Quantity("Atoms", "count"),
    "model.sparsity": Quantity("Sparsity", "count"),
    "method.rounds": Quantity("Rounds (method.rounds)", "count"),
}


def quantity(name: str) -> Quantity:
    return _QUANTITIES.get(name, Quantity(name))


def shown(text: Any, length: int = 60) -> str:
    """A user's text as it may stand in a figure: on one line, and cut in the middle if it is long."""
    line = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return line if len(line) <= length else f"{line[: length // 3]}…{line[1 - length + length // 3 :]}"


def format_axis(
    axis: Axis, what: Quantity, values: Sequence[float] | np.ndarray, is_wide: bool = False
) -> None:
    """Label an axis and pick its ticks. It is logarithmic only where the values span a wide range."""
    axis.set_label_text(what.label)
    positive = np.asarray(values)[np.asarray(values) > 0]
    span = positive.max() / positive.min() if len(positive) else 1
    bins = 9 if is_wide else 3 if what.kind == "bytes" and isinstance(axis, XAxis) else 6
    if what.log and span > 20:
        set_scale = getattr(axis.axes, f"set_{axis.axis_name}scale")  # type: ignore[attr-defined]
        if (np.asarray(values) == 0).any():  # zero gets a place of its own, below the powers of ten
            low, high = (math.floor(math.log10(value)) for value in (positive.min(), positive.max()))
            step = (high - low) // min(bins, 5) + 1
            set_scale("symlog", linthresh=10.0**low, linscale=0.8 * step)
            axis.set_major_locator(FixedLocator([0, *10.0 ** np.arange(low, high + 2, step)]))
        else:
            set_scale("log")
            axis.set_major_locator(LogLocator(subs=(1,) if span > 50 else (1, 3), numticks=max(bins, 5)))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(_power_of_ten))
    else:
        axis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 5, 10], integer=what.kind == "count"))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.6g}"))
    if what.kind == "share":
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{round(100 * value, 6) + 0:g}%"))
    elif what.kind == "bytes":
        axis.set_major_formatter(EngFormatter("B", useMathText=False))


def _power_of_ten(value: float, _: Any) -> str:
    if not value or abs(math.log10(value) - (power := round(math.log10(value)))) > 0.1:
        return f"{value:,g}"
    return f"{10**power:,}" if 0 <= power < 4 else "10" + str(power).translate(_RAISED)


_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
