"""Which of a study's factors goes along the x axis, which makes the lines, and which the panels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ddl_mpi.errors import InputError, unknown
from ddl_mpi.report.labels import Labels
from ddl_mpi.report.style import DASHES, Quantity, Style, method_styles, ordered_styles, shown
from ddl_mpi.studies.plan import CASE, METHOD
from ddl_mpi.studies.tables import Cell, contenders


def _levels(cells: Iterable[Cell], factor: str) -> list[Any]:
    return list({repr(value): value for cell in cells if (value := cell.levels[factor]) is not None}.values())


def _grouped(cells: Iterable[Cell], factors: Sequence[str], labels: Labels) -> dict[str, list[Cell]]:
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        groups.setdefault(repr([cell.levels[factor] for factor in factors]), []).append(cell)
    named: dict[str, list[Cell]] = {}
    for group in groups.values():
        levels = group[0].levels
        name = ", ".join(labels.level(key, levels[key]) for key in factors if levels[key] is not None)
        named[f"{name} ({len(named) + 1})" if name in named else name] = group
    return named


@dataclass(frozen=True)
class Arrangement:
    cells: Sequence[Cell]
    x: str | None
    lines: str
    panels: Sequence[str]
    labels: Labels

    @classmethod
    def of(cls, cells: Sequence[Cell], x: str | None = None, labels: Labels | None = None) -> Arrangement:
        """By default the numeric factor with most values is x, and methods make the lines."""
        levels = {factor: _levels(cells, factor) for factor in cells[0].levels}
        varied = [factor for factor, values in levels.items() if len(values) > 1]
        numeric = [
            factor for factor in varied if all(type(cell.levels[factor]) in (int, float) for cell in cells)
        ]
        if x is not None and x not in numeric:
            if x in levels:
                raise InputError(f"--x needs a key with several numbers for values, and {x} is not one")
            raise unknown("swept key", x, levels)
        x = x or max(reversed(numeric), key=lambda factor: len(levels[factor]), default=None)
        first = contenders(cells)
        # Cases that are methods also account for the method.
        rest = [factor for factor in varied if factor != x and (first, factor) != (CASE, METHOD)]
        lines, *panels = sorted(rest, key=first.__ne__) or [METHOD]
        return cls(cells, x, lines, panels, labels or Labels())

    def across(self) -> Quantity:
        assert self.x
        values = _levels(self.cells, self.x)
        return self.labels.quantity(self.x)._replace(log=min(values) > 0 and max(values) > 20 * min(values))

    def by_panel(self) -> dict[str, list[Cell]]:
        return _grouped(self.cells, self.panels, self.labels)

    def by_line(self, cells: Iterable[Cell]) -> dict[str, list[Cell]]:
        return _grouped(cells, [self.lines], self.labels)

    def styles(self) -> Callable[[Cell], Style]:
        if self.lines == contenders(self.cells):
            return self._style_of_method
        values = list(dict.fromkeys(repr(cell.levels[self.lines]) for cell in self.cells))
        styles = dict(zip(values, ordered_styles(len(values)), strict=True))
        return lambda cell: styles[repr(cell.levels[self.lines])]

    def _style_of_method(self, cell: Cell) -> Style:
        """A further case of the same method has hollow markers, and other dashes."""
        style = method_styles(other.method for other in self.cells)[cell.method]
        variants = _levels((other for other in self.cells if other.method == cell.method), self.lines)
        if not (place := variants.index(cell.levels[self.lines])):
            return style
        dashes = [dash for dash in DASHES if dash != style.linestyle]
        return style._replace(linestyle=dashes[(place - 1) % len(dashes)], markerfacecolor="white")

    def without_x(self) -> tuple[Arrangement, str]:
        """For figures that need the x axis for something else, and a sentence on what they leave out."""
        if self.x is None:
            return self, ""
        if len(self.by_line(self.cells)) == 1:
            return replace(self, x=None, lines=self.x), ""
        last = max(_levels(self.cells, self.x))
        kept = [cell for cell in self.cells if cell.levels[self.x] == last]
        return replace(self, cells=kept, x=None), f"At {self.labels.level(self.x, last)}."


def panel_title(name: str) -> str:
    return "\n".join(shown(part, 30) for part in name.split(", ")) if len(name) > 30 else shown(name)
