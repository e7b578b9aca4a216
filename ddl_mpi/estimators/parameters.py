"""From `DistributedKSVD`'s parameters to a `Config`, and back."""

import os
import zlib
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.utils.validation import check_array, check_random_state

from ddl_mpi.allow_list import redact_message
from ddl_mpi.config.parsing import anchor_paths, build_config, flatten, nest
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, parameter_names
from ddl_mpi.features import Features, unmasked
from ddl_mpi.runtime.world import World

# The section and field of `Config` that each parameter sets.
_FIELDS = {
    "n_components": ("model", "atoms"),
    "n_nonzero_coefs": ("model", "sparsity"),
    "coder": ("model", "coder"),
    "alpha": ("model", "alpha"),
    "positive": ("model", "positive"),
    "allow_missing": ("data", "allow_missing"),
    "method": ("method", "name"),
    "topology": ("network", "topology"),
    "max_iter": ("", "iterations"),
    "tol": ("", "tolerance"),
    "random_state": ("", "seed"),
}
_NAMES = {".".join(filter(None, field)): name for name, field in _FIELDS.items()}


def in_parameters_words(topology: Any) -> AbstractContextManager[None]:
    """Within it, errors name the parameters rather than the keys of a config."""
    return parameter_names(_NAMES | ({} if isinstance(topology, str) else {"network.edges": "topology"}))


def plain_parameters(given: Mapping[str, Any]) -> dict[str, Any]:
    """As JSON's types. A graph becomes its edges, and a setting that says whether they are one-way."""
    params, graph = plain({**given, "dict_init": None}), given["topology"]
    if not isinstance(params["settings"], dict | None):
        raise InputError(f"settings must be a dict of config keys, not {given['settings']!r}")
    if hasattr(graph, "is_directed"):
        settings, is_directed = flatten(params["settings"] or {}), graph.is_directed()
        if settings.get("network.directed", is_directed) != is_directed:
            raise InputError("settings holds 'network.directed', which the graph in topology decides")
        if is_directed:
            params["settings"] = settings | {"network.directed": True}
    return params


def agreed_config(given: Mapping[str, Any], world: World) -> Config:
    """Every rank must call this, with the same parameters."""
    with world.together():
        params = plain_parameters(given)
        settings = flatten(params["settings"] or {})
    first, *others = world.allgather(settings | {name: params[name] for name in _FIELDS})
    for rank, theirs in enumerate(others, 1):
        for name in sorted(first.keys() | theirs.keys()):
            if (ours := first.get(name)) != (other := theirs.get(name)):
                raise InputError(f"{name} = {ours!r} on rank 0, but {other!r} on rank {rank}")

    def build() -> Config:
        if params["random_state"] is None:
            params["random_state"] = int(check_random_state(given["random_state"]).randint(2**31))
        return _config(params, settings)

    return world.on_root(build)


def agreed_start(dict_init: Any, world: World) -> tuple[np.ndarray, Features] | None:
    """Every rank must call this, with the same atoms."""
    with world.together():
        try:
            atoms = None if dict_init is None else check_array(unmasked(dict_init, "it"), dtype=np.float64)
        except (TypeError, ValueError) as error:
            cause = redact_message(str(error))  # it may be made of samples, and all ranks get this message
            raise InputError(f"dict_init must be an array with one atom per row: {cause}") from error
    if len(set(world.allgather(atoms is not None and zlib.crc32(atoms.tobytes())))) > 1:
        raise InputError("the atoms to go on from differ between the ranks")
    if atoms is None:
        return None
    return atoms, Features.of_table(dict_init) or Features(atoms.shape[1])


def _config(params: Mapping[str, Any], settings: Mapping[str, Any]) -> Config:
    is_graph = not isinstance(params["topology"], str)
    for key in settings:
        if key in _NAMES or _is_about_data(key) or (is_graph and key == "network.edges"):
            raise InputError(f"settings holds {key!r}, which a parameter or the data decides")
        if any(key == section for section, _ in _FIELDS.values()):
            raise InputError(f"settings holds {key!r}, which is a section and not a key")
    sections = nest(anchor_paths(settings, Path.cwd()))
    for name, (section, field) in _FIELDS.items():
        if params[name] is not None:
            (sections.setdefault(section, {}) if section else sections)[field] = params[name]
    if is_graph:
        sections.setdefault("network", {}).update(topology="edges", edges=params["topology"])
    return build_config(sections)


def parameters_of_run(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the `config.toml` of a run folder."""
    keys = flatten(config)
    params = {name: keys.pop(key) for key, name in _NAMES.items() if key in keys}
    if "model.remembered" in keys:  # the length and the start of one piece of a stream
        params.pop("max_iter", None)
        keys.pop("model.start")
    return params | {"settings": {key: value for key, value in keys.items() if _is_setting(key)}}


def _is_setting(key: str) -> bool:
    return not _is_about_data(key) and key != "model.remembered"


def _is_about_data(key: str) -> bool:
    return key == "network.nodes" or key.startswith("data.")


def plain(value: Any) -> Any:
    """As JSON's types: a grid search passes NumPy's numbers, and users pass paths and graphs."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.random.RandomState):
        return None
    items = value.edges() if hasattr(value, "edges") else value
    return list(map(plain, items)) if isinstance(items, Iterable) and not isinstance(items, str) else value
