"""`shard --by` makes one node of a group, however it is spelled."""

import json
from pathlib import Path

import h5py
import pandas as pd
import pytest


def write_log(path, sites):
    pd.DataFrame({"site": sites, "level": range(10, 10 + len(sites))}).to_csv(path, index=False)


def read_sample_counts():
    entries = json.loads(Path("shards/shards.json").read_text())["shards"].values()
    return {entry["source"]: entry["samples"] for entry in entries}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("North", "north"),
        ("North Gate", " north \xa0GATE"),
        ("Z\u00fcrich", "ZU\u0308RICH"),
        ("Stra\u00dfe", "STRASSE"),
        ("a1", "\uff21\uff11\u200b"),
        ("1", "1.00"),
        ("12", "1.200000000000000000e+01"),
    ],
)
@pytest.mark.parametrize("files", ["both.csv", "first.csv second.csv"])
def test_spellings_of_one_group_make_one_shard(command, first, second, files):
    write_log("first.csv", [first, "other"])
    write_log("second.csv", [second, "other", second])
    write_log("both.csv", [first, "other", second, "other", second])
    assert "read as" in command(f"shard {files} --by site --out shards")
    assert read_sample_counts() == {first: 3, "other": 2}


def test_windows_span_spellings_in_row_order(command):
    write_log("log.csv", ["north", "North", "south", "NORTH", "south"])
    command("shard log.csv --by site --window 2 --out shards")
    with h5py.File("shards/node-0.h5") as file:
        assert file["Y"][()].tolist() == [[10, 11], [11, 13]]


@pytest.mark.parametrize("sites", [["07", "7"], ["1.1", "1.10"], ["site 1", "Site1"], ["north.", "north"]])
def test_ambiguous_spellings_require_by_exact(command, sites):
    write_log("log.csv", sites * 2)
    assert "may be one group or two" in command("shard log.csv --by site --out shards", 2)
    command("shard log.csv --by site --by-exact --out shards")
    assert read_sample_counts() == dict.fromkeys(sites, 2)


@pytest.mark.parametrize("options", ["--by-exact", "--hash", "--hash --nodes 2 --in-order"])
def test_option_without_its_prerequisite_is_rejected(command, options):
    write_log("log.csv", ["a", "b"])
    assert "requires" in command(f"shard log.csv --out shards {options}", 2)
