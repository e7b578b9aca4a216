"""From TOML and `--set` to a checked `Config`."""

import re
import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import msgspec

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError, called, unknown
from ddl_mpi.methods import DEFAULT_METHOD, MASKED_METHOD, find_method, spelled_plainly
from ddl_mpi.sparse.starts import STARTS

_MAX_BYTES = 2**24
_PATH_KEYS = ("record", "data.path", "data.truth", "network.path", "model.start")
_PLAIN_TYPES = {"`int`": "a whole number", "`float`": "a number", "`str`": "text", "`object`": "a section"}


def load_config(path: Path, assignments: Iterable[str] = ()) -> Config:
    """Read a config file, then apply `SECTION.KEY=VALUE` assignments."""
    keys = anchor_paths(flatten(read_toml(path)), path.parent) | parse_assignments(assignments)
    if any(key.startswith(("study.", "sweep.", "case.")) for key in keys):
        raise InputError(f"{path} describes a study; run it with `ddl-mpi study`")
    if "data.path" not in keys and spelled_plainly(str(keys.get("data.source", "shards"))) == "shards":
        keys |= anchor_paths({"data.path": "shards"}, path.parent)
    try:
        return parse_config(keys)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise InputError(f"{path} is over {_MAX_BYTES >> 20} MB, so it is not a config")
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the config {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def flatten(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """One level of dotted, lower-case keys."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        name = prefix + key.strip().lower().replace("-", "_")
        entries = flatten(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
        if twice := entries.keys() & flat.keys():
            raise InputError(f"the key {min(twice)} is given twice")
        flat |= entries
    return flat


def anchor_paths(keys: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Make the paths among dotted keys absolute, taking them as relative to `folder`."""

    def anchor(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [anchor(key, item) for item in value]
        if key == "model.start" and str(value).lower() in STARTS:
            return value.lower()
        return str(folder.absolute() / Path(value).expanduser()) if isinstance(value, str) else value

    return {key: anchor(key, value) if key in _PATH_KEYS else value for key, value in keys.items()}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Values are TOML, but text needs no quotes. Paths are relative to the current folder."""
    keys: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes SECTION.KEY=VALUE, not {assignment!r}")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text.strip()
        keys |= flatten({key: value})
    return anchor_paths(keys, Path.cwd())


def parse_config(table: Mapping[str, Any]) -> Config:
    """Check sections, or dotted keys. A value of None stands for the default."""
    return build_config(nest(table))


def nest(table: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys as sections."""
    nested: dict[str, Any] = {}
    for key, value in flatten(table).items():
        section, _, name = key.partition(".")
        if value is None:
            continue
        if not name:
            nested[section] = value
        elif isinstance(nested.setdefault(section, {}), dict):
            nested[section][name] = value
    return nested


def build_config(sections: Mapping[str, Any]) -> Config:
    """Check the values, which are laid out as the fields of `Config`."""
    config = convert(sections, Config)
    _check_network(config)
    if config.model.alpha is not None and config.model.coder != "lasso":
        raise InputError(
            f'{called("model.alpha")} is the penalty of the lasso; set {called("model.coder")} = "lasso" too'
        )
    default = MASKED_METHOD if config.privacy.is_masked else DEFAULT_METHOD
    name = spelled_plainly(str(config.method.get("name", default)))
    config = msgspec.structs.replace(config, method=config.method | {"name": name})
    _check_privacy(config)
    return msgspec.structs.replace(
        config, method={"name": name} | msgspec.to_builtins(method_settings(config))
    )


def method_settings(config: Config) -> Any:
    """The `[method]` section as the chosen method's own `Settings`."""
    keys = dict(config.method)
    name = keys.pop("name")
    try:
        return convert(keys, find_method(name).Settings, "method.", also=("name",))
    except InputError as error:
        raise InputError(f"{error} (the method is {name})") from error


def convert[Section: msgspec.Struct](
    table: Mapping[str, Any], kind: type[Section], prefix: str = "", also: Iterable[str] = ()
) -> Section:
    """A section as its struct. Errors name the key in full."""
    types = {field.name: field.type for field in msgspec.structs.fields(kind)}
    values = {}
    for key, value in table.items():
        if key not in types:
            raise _unknown_key(prefix + key, [prefix + name for name in (*types, *also)])
        wanted = types[key]
        if isinstance(wanted, type) and issubclass(wanted, msgspec.Struct) and isinstance(value, dict):
            values[key] = convert(value, wanted, f"{key}.")
            continue
        if get_origin(wanted) is Literal:
            value = spelled_plainly(str(value))
            if value not in get_args(wanted):
                raise unknown(called(prefix + key), value, get_args(wanted))
        try:
            values[key] = msgspec.convert(value, wanted, strict=False)
        except msgspec.ValidationError as error:
            reason = re.sub(r" \| null", "", str(error))
            reason = re.sub(r"`\w+`", lambda match: _PLAIN_TYPES.get(match[0], match[0]), reason)
            raise InputError(
                f"{called(prefix + key)} = {reprlib.repr(value)}: {reason[0].lower()}{reason[1:]}"
            ) from error
    return kind(**values)


def _unknown_key(key: str, siblings: list[str]) -> InputError:
    # A right key in the wrong section is a commoner slip than a misspelling.
    homes = [
        name for name in flatten(msgspec.to_builtins(Config())) if name.split(".")[-1] == key.split(".")[-1]
    ]
    if homes and key not in homes:
        return InputError(f"unknown key {key!r}; did you mean {' or '.join(map(repr, homes))}?")
    return unknown("key", key, siblings)


def _check_privacy(config: Config) -> None:
    privacy, name = config.privacy, config.method["name"]
    key = "privacy.epsilon" if privacy.epsilon else "privacy.secure_sums"
    if not privacy.is_masked:
        if privacy != Config().privacy:
            raise InputError(
                "privacy.delta and privacy.colluders need privacy.epsilon or privacy.secure_sums"
            )
        return
    if name != MASKED_METHOD:
        raise InputError(f'{name} cannot keep {key}; set {called("method.name")} = "{MASKED_METHOD}"')
    for unfit, is_set in {
        "method.bits": config.method.get("bits"),
        "faults.bits": config.faults.bits,
        "method.batch": privacy.epsilon and config.method.get("batch"),
        "model.coder": privacy.epsilon and config.model.coder != "omp",
        "model.remembered": privacy.epsilon and config.model.remembered is not None,
        "model.positive": privacy.epsilon and config.model.positive,
        "data.allow_missing": privacy.epsilon and config.data.allow_missing,
        # A total without one node's sums, beside one with them, would show them.
        "faults.slow": not privacy.epsilon and config.faults.slow,
    }.items():
        if is_set:
            raise InputError(f"{unfit} cannot be combined with {key}")
    if privacy.epsilon and config.data.source == "images" and config.data.step < config.data.patch:
        raise InputError(
            f"{key} protects one sample, but patches that overlap share their pixels; "
            f"set data.step = {config.data.patch}"
        )


def _check_network(config: Config) -> None:
    network = config.network
    if network.topology == "edges" and (network.path is None) == (network.edges is None):
        raise InputError('the topology "edges" needs either network.path or network.edges')
    if network.topology == "positions" and not (network.path and network.radius):
        raise InputError('the topology "positions" needs network.path and network.radius')
    if network.topology == "timetable" and (not network.path or network.edges):
        raise InputError('the topology "timetable" needs network.path')
    if network.topology not in ("edges", "positions", "timetable") and (network.path or network.edges):
        raise InputError(
            f'network.path and network.edges belong to the topologies "edges", "positions" and "timetable", '
            f'but network.topology is "{network.topology}"'
        )
