"""The reference pages name every key, option and Python name that the code has, and no key or option more."""

import argparse
import inspect
import re
import tomllib
from functools import reduce
from importlib import import_module
from pkgutil import resolve_name
from typing import Literal, get_args, get_origin

import msgspec
import numpy as np
import pytest

import ddl_mpi
from ddl_mpi.cli.main import COMMANDS
from ddl_mpi.config.schema import Config
from ddl_mpi.methods import METHODS, find_method
from ddl_mpi.runs.summary import Diagnosis, SecureSums, Summary
from ddl_mpi.studies.plan import StudySettings
from ddl_mpi.tasks.images.training import picture_config
from tests.program import ROOT


def sections(page):
    parts = re.split(r"(?m)^## (.*)$", (ROOT / "docs" / page).read_text(encoding="utf-8"))
    return dict(zip(["", *parts[1::2]], parts[::2], strict=True))


def quoted(text):
    return re.findall(r"`([^`]+)`", text)


def names_in(text):
    return set(re.findall(r"\w+", " ".join(quoted(text))))


def first_column(text):
    return quoted(" ".join(re.findall(r"(?m)^\|([^|]*)\|", text)))


def config_fields():
    """By heading. Methods may share a key."""
    top = msgspec.structs.fields(Config)
    nested = [field for field in top if isinstance(field.default, msgspec.Struct)]
    found = {f"`[{field.name}]`": msgspec.structs.fields(field.type) for field in nested}
    found["Top level"] = [field for field in top if field not in nested and field.name != "method"]
    found["`[method]`"] = [
        each for name in METHODS for each in msgspec.structs.fields(find_method(name).Settings)
    ]
    return found


@pytest.mark.parametrize(("heading", "fields"), config_fields().items(), ids=list(config_fields()))
def test_config_keys_and_defaults(heading, fields):
    text = sections("config.md")[heading]
    entries = dict(entry.partition(" = ")[::2] for entry in first_column(text))
    assert entries.keys() - {"name"} == {field.name for field in fields}
    for field in fields:
        defaults = {other.default for other in fields if other.name == field.name}
        if entries[field.name]:
            assert {tomllib.loads(f"value = {entries[field.name]}")["value"]} == defaults, field.name
        else:
            assert defaults & {None, ()} or len(defaults) > 1, f"{field.name} has a default to show"
        if get_origin(field.type) is Literal:
            assert not [choice for choice in get_args(field.type) if f'"{choice}"' not in text]


def test_study_keys_and_methods():
    assert set(StudySettings.__struct_fields__) <= names_in(sections("config.md")["Studies"])
    assert set(METHODS) == set(first_column(sections("methods.md")["Which method"])) - {"method.name"}


def options_by_command():
    def leaves(name, parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                return {f"{name} {word}": leaves("", inner)[""] for word, inner in action.choices.items()}
        return {
            name: {option for action in parser._actions for option in action.option_strings}
            - {"-h", "--help"}
        }

    found = {}
    for name in COMMANDS:
        import_module(f"ddl_mpi.cli.{name}").add_arguments(parser := argparse.ArgumentParser())
        found |= leaves(name, parser)
    return found


@pytest.mark.parametrize(("command", "options"), options_by_command().items(), ids=list(options_by_command()))
def test_options(command, options):
    """A row holds for all commands of its heading, unless it begins with the name of one."""
    texts = [text for heading, text in sections("commands.md").items() if command in quoted(heading)]
    entries = (re.match(r"(.*?) ?(--[\w-]+)", entry) for entry in first_column("\n".join(texts)))
    assert {entry[2] for entry in entries if entry[1] in ("", command)} == options


def own_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return {each.name for each in parameters if each.kind != each.VAR_KEYWORD} - {"self", "y"}


@pytest.mark.parametrize("name", dir(ddl_mpi))
def test_python_names(name):
    page, thing = sections("python.md"), getattr(ddl_mpi, name)
    if name in ("InputError", "__version__"):
        assert name in names_in(page[""])
        return
    (text,) = (text for heading, text in page.items() if name in quoted(heading))
    if inspect.ismodule(thing):
        members = {each: getattr(thing, each) for each in thing.__all__}
    else:
        members = {name: thing} | {each: getattr(thing, each) for each in vars(thing) if each[0] != "_"}
    members = {each: member for each, member in members.items() if not each.endswith("_request")}
    wanted = reduce(set.union, map(own_parameters, filter(callable, members.values())), set(members))
    if name in ("inpaint", "denoise", "fuse"):
        wanted |= own_parameters(picture_config)
    assert not wanted - {name} - names_in(text)


def test_import_paths_exist():
    paths = re.findall(r"`(ddl_mpi(?:\.\w+)+)`", "".join(sections("python.md").values()))
    assert paths
    assert all(map(resolve_name, paths))


def test_what_a_fit_leaves():
    samples = np.random.default_rng(0).normal(size=(400, 6))
    learner = ddl_mpi.DistributedKSVD(8, 2, n_nodes=2, max_iter=6).fit(samples)
    keys = {*Summary.__annotations__, *Diagnosis.__annotations__, *SecureSums.__annotations__}
    assert not {*keys, *learner.summary_, *learner.history_} - names_in(
        sections("files.md")["The run folder"]
    )
    for model in (learner, ddl_mpi.LocalityADLClassifier().fit(samples, samples[:, 0] > 0)):
        attributes = {name for name in vars(model) if name[-1] == "_" and name[0] != "_"}
        assert not attributes - names_in(sections("python.md")[f"`{type(model).__name__}`"])
