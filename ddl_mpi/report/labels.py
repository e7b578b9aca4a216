"""The words in figures: a user's own labels, and the settings that a figure holds fixed."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PurePath
from typing import Any

from ddl_mpi.config.parsing import flatten, parse_config
from ddl_mpi.errors import unknown
from ddl_mpi.methods import DEFAULT_METHOD, METHODS
from ddl_mpi.report.style import Quantity, quantity, shown
from ddl_mpi.studies.plan import CASE, METHOD, config_values

_TOPOLOGIES = {"random": "random graph", "erdos-renyi": "Erdős-Rényi graph", "complete": "complete graph"}
_FACTS = {
    "method": "{}",
    "nodes": "{:,} nodes",
    "topology": "topology {}",
    "samples": "{:,} samples",
    "features": "{:,} features",
    "atoms": "{:,} atoms",
    "sparsity": "sparsity {}",
}
_SAID_OTHERWISE = (
    *(METHOD, "network.nodes", "network.topology", "data.features", "model.atoms", "model.sparsity"),
    "checkpoint.",
)


class Labels:
    """By the name of a method, case, key, value or measure. Names are compared as a config's keys are."""

    def __init__(self, *layers: Mapping[str, str]) -> None:
        self._texts = {name: text for layer in layers for name, text in flatten(layer).items()}
        self._asked: dict[str, str] = {}

    def of(self, name: Any, default: str | None = None) -> str:
        (key,) = flatten({str(name): None})
        self._asked[key] = str(name)
        return shown(self._texts[key]) if key in self._texts else default or str(name)

    def require_used(self, names: Mapping[str, str]) -> None:
        for key in flatten(names).keys() - self._asked.keys():
            raise unknown("name in --label", key, self._asked.values())

    def quantity(self, name: str) -> Quantity:
        return quantity(name)._replace(label=self.of(name, quantity(name).label))

    def level(self, factor: str, value: Any) -> str:
        if factor in (METHOD, CASE):
            return self.of(value)
        if factor == "network.topology":
            return self.of(value, _TOPOLOGIES.get(value))
        if quantity(factor).kind == "share":
            return f"{self.of(factor, quantity(factor).label.lower())} {100 * value:g}%"
        return f"{self.of(factor, factor.rpartition('.')[2])} = {_brief(value)}"


def _brief(value: Any) -> str:
    """Figures are passed on, so they give only the end of a path."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value[:4]))}{', …' * (len(value) > 4)}]"
    if isinstance(value, str) and PurePath(value).is_absolute():
        return "/".join(PurePath(value).parts[-2:])
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def _defaults(method: str) -> dict[str, Any]:
    return config_values(parse_config({METHOD: method}))


def settings_in_words(summary: Mapping[str, Any], keys: Mapping[str, Any]) -> list[str]:
    """A run's size, and the keys in which it departs from the defaults."""
    # A folder may come from someone else, so a method of their own is never imported.
    defaults = _defaults(keys[METHOD] if keys.get(METHOD) in METHODS else DEFAULT_METHOD)
    silent = _SAID_OTHERWISE + ("data.path",) * (keys.get("data.source") == "synthetic")
    facts = [words.format(summary[name]) for name, words in _FACTS.items() if name in summary]
    return facts + [
        f"{key}={_brief(value)}"
        for key, value in keys.items()
        if value != defaults.get(key) and not key.startswith(silent)
    ]


def common_settings(groups: Mapping[str, Sequence[Sequence[str]]]) -> str:
    """What all settings share, and then what each group's do. A setting is given by its words."""

    def shared(settings: Sequence[Sequence[str]]) -> list[str]:
        return [words for words in settings[0] if all(words in other for other in settings)]

    everywhere = shared([setting for group in groups.values() for setting in group])
    sentences = [", ".join(everywhere)]
    for name, group in groups.items():
        if own := [words for words in shared(group) if words not in everywhere and "=" in words]:
            sentences.append(f"{name}: {' '.join(words.removeprefix('method.') for words in own)}")
    return f"Fixed: {'; '.join(sentences)}."
