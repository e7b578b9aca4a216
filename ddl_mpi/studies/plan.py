"""From a study's config to its settings and trials."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from ddl_mpi import __version__
from ddl_mpi.config.parsing import (
    anchor_paths,
    convert,
    flatten,
    parse_assignments,
    parse_config,
    read_toml,
)
from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.methods import DEFAULT_METHOD, find_method, spelled_plainly
from ddl_mpi.network.motion import Timetable
from ddl_mpi.network.node_names import NodeOrigin, read_origins
from ddl_mpi.network.settings import NAMED_TOPOLOGIES, NetworkSettings
from ddl_mpi.runs.quality import FINAL_SAMPLES
from ddl_mpi.runs.recording import check_recording_directory
from ddl_mpi.runs.sources import node_files
from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.starts import STARTS
from ddl_mpi.studies.method_code import MethodCode, fingerprint_method

MAX_SETTINGS = 10_000
MAX_TRIALS = 100_000
METHOD = "method.name"
CASE = "case"

_SECTIONS = ("study", "sweep", "per_method", "labels", CASE)

Keys = dict[str, Any]


class StudySettings(Struct, frozen=True, kw_only=True):
    seeds: Annotated[int, Meta(ge=1, le=MAX_TRIALS)] = 10
    title: str | None = None
    target_error: Annotated[float, Meta(gt=0)] | None = None
    target_recovery: Annotated[float, Meta(gt=0, le=1)] | None = None


class Setting(Struct, frozen=True, omit_defaults=True):
    """One point of the sweep."""

    id: str
    """A digest of all that decides a result, apart from the seed. Files count by their content.

    For a user's method, a hyphen and the digest of its code follow.
    """
    levels: Keys
    """Its value for each of the plan's factors."""
    keys: Keys
    code_files: dict[str, str] = {}
    """The digest of each source file of a user's method."""


class Trial(NamedTuple):
    setting: Setting
    seed: int

    @property
    def name(self) -> str:
        return f"{self.setting.id}-seed-{self.seed}"

    def config(self) -> Config:
        """The error curve is on the samples of the summary's error, which is then its last point."""
        return parse_config({"observed_samples": FINAL_SAMPLES} | self.setting.keys | {"seed": self.seed})


def strip_code_digest(trial_name: str) -> str:
    """Return the part of a trial's name that an edit of its method leaves unchanged."""
    return re.sub(r"-[0-9a-f]+(?=-seed-)", "", trial_name)


class Plan(Struct, frozen=True):
    title: str
    seeds: list[int]
    settings: list[Setting]
    target: dict[str, float] = {}
    """The `error` or `recovery` whose cost the tables give."""
    labels: dict[str, str] = {}

    @property
    def factors(self) -> list[str]:
        """The keys that tell settings apart. The method is always one."""
        return list(self.settings[0].levels)

    def trials(self) -> list[Trial]:
        """Seed by seed, so that an unfinished study has met every setting equally often."""
        distinct = {setting.id: setting for setting in self.settings}.values()
        return [Trial(setting, seed) for seed in self.seeds for setting in distinct]


class _Layer(NamedTuple):
    """Keys with one value, and keys with several."""

    fixed: Keys
    swept: dict[str, list[Any]]

    def then(self, later: _Layer) -> _Layer:
        swept = {key: values for key, values in self.swept.items() if key not in later.fixed}
        return _Layer(self.fixed | later.fixed, swept | later.swept)


def load_plan(path: Path, assignments: Iterable[str] = ()) -> Plan:
    """Read and check a study's config. Assignments come last, so one can pin a swept key."""
    table, given = read_toml(path), parse_assignments(assignments)
    try:
        return _plan(
            {key.strip().lower().replace("-", "_"): value for key, value in table.items()}, given, path
        )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _plan(table: Keys, given: Keys, path: Path) -> Plan:
    folder = path.parent
    cases = {name: _layer(flatten(keys), folder) for name, keys in _sections(table, CASE).items()}
    per_method = {
        spelled_plainly(name): _method_keys(name, keys, folder)
        for name, keys in _sections(table, "per_method").items()
    }
    keys = {"data.path": "shards"} | flatten(table)
    study = convert(_take(keys, "study.") | _take(given, "study."), StudySettings, "study.")
    target = {"error": study.target_error, "recovery": study.target_recovery}
    labels = {name: str(text) for name, text in (_take(keys, "labels.") | _take(given, "labels.")).items()}
    base, last = _layer(keys, folder), _layer(given, Path.cwd())
    if any("seed" in layer.fixed for layer in cases.values()) or any(
        "seed" in k for k in per_method.values()
    ):
        raise InputError("all settings share their seeds, so `seed` belongs at the top of the file")
    first_seed = parse_config({"seed": base.then(last).fixed.get("seed")}).seed

    layers = {name: case.then(last) for name, case in cases.items()} or {"": last}
    sweeps = {name: base.then(layer).swept for name, layer in layers.items()}
    count = sum(math.prod(map(len, sweep.values())) for sweep in sweeps.values())
    if count > MAX_SETTINGS or count * study.seeds > MAX_TRIALS:
        raise InputError(
            f"the study has {count:,} settings and {count * study.seeds:,} trials; "
            f"the limits are {MAX_SETTINGS:,} and {MAX_TRIALS:,}"
        )
    factors = list(dict.fromkeys([METHOD, *(key for sweep in sweeps.values() for key in sweep)]))
    digests = _Digests(cache(_file_digest), cache(fingerprint_method), {})

    def settings() -> Iterator[Setting]:
        for name, sweep in sweeps.items():
            for values in itertools.product(*sweep.values()):
                own = layers[name].fixed | dict(zip(sweep, values, strict=True))
                method = spelled_plainly(str((base.fixed | own).get(METHOD, DEFAULT_METHOD)))
                keys = base.fixed | per_method.get(method, {}) | own
                yield _setting(keys, {CASE: name} if cases else {}, factors, digests)

    plan = Plan(
        study.title or path.stem,
        list(range(first_seed, first_seed + study.seeds)),
        list(settings()),
        {measure: level for measure, level in target.items() if level},
        labels,
    )
    if study.target_recovery and not any(_has_truth(parse_config(each.keys)) for each in plan.settings):
        raise InputError("study.target_recovery needs true atoms: synthetic data, or data.truth")
    _refuse_repeats(plan)
    return plan


def _has_truth(config: Config) -> bool:
    return config.data.source == "synthetic" or bool(config.data.truth)


def _sections(table: Keys, name: str) -> dict[str, Keys]:
    sections = table.pop(name, {})
    if not isinstance(sections, dict) or not all(isinstance(keys, dict) for keys in sections.values()):
        raise InputError(f"`{name}` takes sections with names, such as [{name}.NAME]")
    return sections


def _take(keys: Keys, prefix: str) -> Keys:
    return {key.removeprefix(prefix): keys.pop(key) for key in list(keys) if key.startswith(prefix)}


def _layer(keys: Keys, folder: Path) -> _Layer:
    swept = _take(keys, "sweep.")
    for key, values in swept.items():
        if key == "seed":
            raise InputError("sweep.seed: set the number of seeds with study.seeds, and the first with seed")
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{key} must be a list of the values to try, not {values!r}")
    if "seeds" in keys:
        raise InputError("unknown key 'seeds'; did you mean 'study.seeds'?")
    for section in {key.partition(".")[0] for key in keys if "." in key} - {
        *Config.__struct_fields__,
        *_SECTIONS,
    }:
        if nearest := get_close_matches(section, _SECTIONS, 1, 0.75):
            raise InputError(f"unknown section [{section}]; did you mean [{nearest[0]}]?")
    return _Layer(anchor_paths(keys, folder), anchor_paths(swept, folder))


def _method_keys(name: str, table: Keys, folder: Path) -> Keys:
    """A key with no section is the method's own, unless the config has it at its top."""
    find_method(spelled_plainly(name))
    keys = {
        key if key.partition(".")[0] in Config.__struct_fields__ else f"method.{key}": value
        for key, value in flatten(table).items()
    }
    if METHOD in keys:
        raise InputError(f"[per_method.{name}] cannot change method.name; use a [case.NAME] for that")
    return anchor_paths(keys, folder)


class _Digests(NamedTuple):
    """Caches for one plan, whose settings share most of their files."""

    digest_file: Callable[[Path], str]
    fingerprint_method: Callable[[str], MethodCode | None]
    graphs: dict[tuple[Any, ...], str | None]


def _setting(keys: Keys, case: Keys, factors: list[str], digests: _Digests) -> Setting:
    keys = {key: value for key, value in keys.items() if key != "seed"}
    config = _checked(keys)
    values, defaults = config_values(config), config_values(parse_config({METHOD: config.method["name"]}))
    # Only what differs from the default, so that spelling a default out changes nothing.
    decisive = {key: value for key, value in values.items() if value != defaults[key] or key == METHOD}
    decisive.pop("data.path", None)
    input_files = _input_files(config)
    for key, files in input_files.items():
        decisive[key] = [digests.digest_file(file) for file in files]
    check_recording_directory(config.record)
    if config.network.topology in NAMED_TOPOLOGIES and (paths := input_files.get("data.path")):
        if (cache_key := (repr(config.network), *paths)) not in digests.graphs:
            digests.graphs[cache_key] = _digest_matched_graph(config.network, paths)
        if graph_digest := digests.graphs[cache_key]:
            decisive["network.matched_graph"] = graph_digest
    text = json.dumps([__version__, decisive], sort_keys=True)
    levels = case | {factor: values.get(factor) for factor in factors}
    setting_id = hashlib.sha256(text.encode()).hexdigest()[:16]
    if code := digests.fingerprint_method(config.method["name"]):
        return Setting(f"{setting_id}-{code.digest}", levels, keys, code.file_digests)
    return Setting(setting_id, levels, keys)


def _digest_matched_graph(network: NetworkSettings, paths: list[Path]) -> str | None:
    """Return None if the shards' names do not affect the graph, which the keys and contents then decide."""
    from ddl_mpi.network.topologies import build_graph  # networkx is slow to import

    def digest_graph(origins: list[NodeOrigin | None]) -> str:
        try:
            graph = build_graph(network, len(paths), 0, origins)
        except InputError:  # the trials report it
            return "invalid"
        arrays = [graph.source, graph.target, graph.can_send]
        arrays += [] if graph.positions is None else [graph.positions]
        arrays += (
            [graph.in_range.source, graph.in_range.target] if isinstance(graph.in_range, Timetable) else []
        )
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()

    matched = digest_graph(read_origins(paths))
    return None if matched == digest_graph([]) else matched


def config_values(config: Config) -> Keys:
    return flatten(msgspec.json.decode(msgspec.json.encode(config)))


def _checked(keys: Keys) -> Config:
    try:
        config = parse_config(keys)
    except InputError as error:
        for key, value in keys.items():
            if isinstance(value, list) and (f"{key} = " in str(error) or f"unknown {key} " in str(error)):
                raise InputError(f"{error}. To try each value of a list, put {key} under [sweep]") from error
        if "(the method is " in str(error) and "unknown key" in str(error):
            raise InputError(f"{error}. Keys of one method go under [per_method.NAME]") from error
        raise
    if config.data.source == "synthetic":
        Synthetic.of(config, in_one_process=True)
    return config


def _input_files(config: Config) -> dict[str, list[Path]]:
    files = {}
    if config.data.source != "synthetic":
        from ddl_mpi.readers.pictures import PICTURE_SUFFIXES

        suffixes = PICTURE_SUFFIXES if config.data.source == "images" else (".h5",)
        files["data.path"] = node_files(config.data.path, suffixes, config.network.nodes, World())
    if config.network.path:
        files["network.path"] = [Path(config.network.path)]
    for key, name in (("model.start", config.model.start), ("data.truth", config.data.truth)):
        if name and name not in STARTS:
            files[key] = [Path(name) / "dictionary.h5" if Path(name).is_dir() else Path(name)]
    return files


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _refuse_repeats(plan: Plan) -> None:
    seen = set()
    for setting in plan.settings:
        if (words := describe_levels(setting.levels)) in seen:
            raise InputError(f"[sweep] lists a value twice, which repeats the setting {words}")
        seen.add(words)


def describe_levels(levels: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} = {value}" for key, value in levels.items() if value is not None)
