"""Column names come from data frames and headers, and never from sample values."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from ddl_mpi import DistributedKSVD, InputError, LocalityADLClassifier, sparse_encode
from ddl_mpi.features import Features

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NAMES, SHUFFLED = list("abcdef"), list("cafbed")
ROWS = np.random.default_rng(0).laplace(size=(240, 6)).round(4)
CONSTRUCTORS = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table, "batch": pa.record_batch}
FIRST_ROWS = {
    "fractions": "7.654321,-8.765432,9.876543e-01,6.543219,5.432198,4.321987",
    "repeats": "7.654321,7.654321,0,0,,765432",
    "counts": "765432,876543,987654,654321,543219,432198",
}


def make_table(kind, rows, names=NAMES):
    return CONSTRUCTORS[kind]({name: rows[:, NAMES.index(name)].copy() for name in names})


def make_learner(**parameters):
    return DistributedKSVD(8, 2, max_iter=2, **parameters)


def write_headerless_table(kind):
    rows = np.abs(ROWS * 1e4).round() if kind == "counts" else ROWS
    np.savetxt("headerless.csv", rows, "%.10g", ",", header=FIRST_ROWS[kind], comments="")


def read_all_bytes(directory):
    return b"".join(path.read_bytes() for path in Path(directory).rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_learner_matches_data_frame_columns_by_name(kind):
    tables = [make_table(kind, ROWS[:120]), make_table(kind, ROWS[120:], SHUFFLED)]
    model = make_learner(dict_init=make_table(kind, ROWS[:8] + 1, SHUFFLED)).fit(tables)
    expected = make_learner(dict_init=ROWS[:8] + 1).fit([ROWS[:120], ROWS[120:]])
    model.partial_fit(make_table(kind, ROWS, SHUFFLED))
    expected.partial_fit(ROWS)
    assert list(model.feature_names_in_) == NAMES
    np.testing.assert_array_equal(model.components_, expected.components_)
    for method in ("transform", "score", "score_samples"):
        np.testing.assert_allclose(getattr(model, method)(tables), getattr(expected, method)(ROWS))
    assert model.compress(make_table(kind, ROWS, SHUFFLED)).packed == expected.compress(ROWS).packed


@pytest.mark.parametrize("kind", CONSTRUCTORS)
def test_sparse_encode_and_classifier_match_data_frame_columns_by_name(kind):
    codes = sparse_encode(make_table(kind, ROWS), make_table(kind, ROWS[:8], SHUFFLED), 2)
    np.testing.assert_allclose(codes.toarray(), sparse_encode(ROWS, ROWS[:8], 2).toarray(), atol=1e-9)
    model = LocalityADLClassifier(n_components=20).fit(make_table(kind, ROWS), ROWS[:, 0] > 0)
    assert list(model.feature_names_in_) == NAMES
    for method in (model.predict_proba, model.transform, model.decision_function):
        np.testing.assert_array_equal(method(make_table(kind, ROWS, SHUFFLED)), method(ROWS))


def test_columns_attribute_of_other_object_supplies_no_names():
    class ColumnStore:
        columns = tuple(NAMES)

        def __array__(self, dtype=None, copy=None):
            return ROWS

    assert Features.of_table(ColumnStore()) is None
    assert not hasattr(make_learner().fit(ColumnStore()), "feature_names_in_")


def test_duplicate_column_names():
    duplicates = pd.DataFrame(np.eye(2), columns=["a", "a"])
    np.testing.assert_array_equal(sparse_encode(duplicates, duplicates, 1).toarray(), np.eye(2))
    with pytest.raises(InputError, match="duplicate column names"):
        sparse_encode(pa.table([[1], [2]], names=["a", "a"]), np.eye(2), 1)


@pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv])
@pytest.mark.parametrize("kind", FIRST_ROWS)
def test_first_row_of_headerless_data_frame_is_not_stored(command, kind, read_csv):
    write_headerless_table(kind)
    table = read_csv("headerless.csv")
    model = make_learner().fit([table[:120], table[120:]], out="run")
    model.save("run/saved.h5")
    LocalityADLClassifier(n_components=20).fit(table, ROWS[:, 0] > 0).save("run/labels.h5")
    assert not hasattr(model, "feature_names_in_")
    assert b"65432" not in read_all_bytes("run")


@pytest.mark.parametrize("options", ["", "--window 2", "--window 3 --each-column", "--label last"])
@pytest.mark.parametrize("kind", FIRST_ROWS)
def test_first_row_taken_as_header_is_not_stored_or_printed(command, kind, options):
    write_headerless_table(kind)
    output = command(f"shard headerless.csv --header yes --out shards {options}")
    assert "matched by position" in output
    assert b"65432" not in read_all_bytes("shards") + output.encode()


def test_error_gives_column_number_instead_of_first_row_value(command):
    Path("headerless.csv").write_text("7.654321,8.765432\n1.5,2.5\n1.5,\n")
    assert "row 3, column 2:" in command("shard headerless.csv --header yes --out shards", 2)


def test_record_array_with_first_row_as_field_names_is_not_stored(command):
    write_headerless_table("fractions")
    np.save("records.npy", np.genfromtxt("headerless.csv", delimiter=",", names=True))
    command("shard records.npy --out shards")
    assert b"65432" not in read_all_bytes("shards")


@pytest.mark.parametrize(
    ("names", "rows"),
    [([101, 107, 93], ROWS[:, :3]), ([2, 0, 1], np.eye(3)), (["age", "2019", "2020"], np.eye(3))],
)
def test_integer_identifiers_remain_names(names, rows):
    assert Features.of_table(pd.DataFrame(rows, columns=names)).names == tuple(map(str, names))


def test_numeric_names_in_different_orders_are_rejected():
    table = pd.DataFrame(ROWS, columns=400.5 + np.arange(6))
    with pytest.raises(InputError, match="order their columns differently"):
        make_learner().fit([table, table.iloc[:, ::-1]])


def test_detected_numeric_header_still_matches_data_frame(command):
    table = pd.DataFrame(ROWS, columns=[f"{400.5 + index}" for index in range(6)])
    table.to_csv("spectra.csv", index_label="id")
    model = make_learner().fit("spectra.csv")
    assert list(model.feature_names_in_) == list(table)
    np.testing.assert_array_equal(model.transform(table.iloc[:, ::-1]), model.transform(table))
