import numpy as np
import pandas as pd
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.readers import tables
from ddl_mpi.readers.edge_lists import read_edges, read_positions
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading

CLEAN = [[1.5, -2], [3, 4.25], [5, 6]]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n3,4.25\n5,6",
        "\ufeff1.5,-2\r\n3,4.25\r\n5,6\r\n",
        "a,b\r1.5,-2\r3,4.25\r5,6\r",
        "\ufeffa;b\n1,5;-2\n3;4,25\n5;6\n",
        'a,b\n"1,5",-2\n3,"4,25"\n5,6\n',
        "1,5 -2\n3 4,25\n5,0 6\n",
        "  1.5   -2\n  3\t4.25\n  5   6 \n",
        "a\tb\n\n1.5\t\u22122\n\t\n3\t4.25\n  \n5\t6\n\n",
        "My readings,\n,\na,b\n(m),(s)\n1.5,-2\n3,4.25\n5,6\n,\n",
        'A 5" pipe\n\na,b\n1.5,-2\n3,4.25\n5,6\n',
        "# made today\n# a b\n1.5 -2\n3 4.25\n5 6\n",
        "Rate,100,,\nday,site,a,b\n1.2.2024,x,1.5,-2\n2.2.2024,y,3,4.25\n3.2.2024,x,5,6\n",
        "date,a,b,\n45000,1.5,-2,\n45001,3,4.25,\n45002,5,6,\n",
        "sensor_id,a,b\n7,1.5,-2\n3,3,4.25\n7,5,6\n",
        ",0,1\n0,1.5,-2\n1,3,4.25\n2,5,6\n",
        '"a" "b"\n"1" 1.5 -2\n"2" 3 4.25\n"3" 5 6\n',
        "when,101,107\n2024-01-01,1.5,-2\n2024-01-02,3,4.25\n2024-01-03,5,6\n",
        "time,101,107\n30,1.5,-2\n20,3,4.25\n10,5,6\n",
        ",101,107\nx,1.5,-2\ny,3,4.25\nz,5,6\n",
        "timestamp,a,b\n1700000009,1.5,-2\n1700000001,3,4.25\n1700000005,5,6\n",
        '"Temp\n(C)","Hum\r\n(%)"\n1.5,-2\n3,4.25\n5,6\n',
        '"My\nreadings"\n"open title\na,b\n1.5,-2\n3,4.25\n5,6\n',
        'a,note,b\n1.5,"one,\n\ntwo; 3",-2\n3,a 5" pipe,4.25\n5,"x\ny\nz\nw",6\n',
        "# my sites,,\nx,1.5,-2\ny,3,4.25\nz,5,6\n",
        "a,b,note\n1.5,-2,x;y\n3,4.25,x;y\n5,6,z;\n",
        "tag,a,b\n#1,1.5,-2\nx,3,4.25\ny,5,6\n",
        "# preamble\n" * 300 + "1.5,-2\n3,4.25\n5,6\n",
        "a,label,b\n1.5,0,-2\n3,1,4.25\n5,0,6\n",
    ],
)
def test_tables_as_people_save_them_give_the_clean_result(saved, text):
    assert read_samples([saved(text)], Reading()).whole().tolist() == CLEAN


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\na,b\n1,2\n\n3,\n5,6\n", "row 6, column 'b': the value is missing"),
        ("1,NA\n3,4\n5,6\n", "row 1, column 2: the value is missing"),
        ("a,b\nNA,NA\n3,4\n5,6\n", "row 2, column 'a': the value is missing"),
        ("#DIV/0!,2\n3,4\n5,6\n", "row 1, column 1: '#DIV/0!' is not a number"),
        ("a,b\n1,2\n3,inf\n", "row 3, column 'b': the value is infinite"),
        ("a,b\n1,2 kg\n3,4 kg\n", "'2 kg' is not a number"),
        ("a,b\n1,2\n3,4\na,b\n5,6\n7,8\n", "row 4, column 'a'"),
        ("a;b\n1,234;2\n3;4\n", "decimals or thousands"),
        ('a,b\n"1,234.5",2\n3,4\n', "thousands separators"),
        ("depth\n1,5\n2,25\n", "--decimal"),
        ("0,1,2\n0.5,0.1,0.9\n0.3,0.2,0.7\n", "--header"),
        ("n,a\nx,1\ny,2\nTotal,3\n", "totals row"),
        ("a,b\n1,2\n3,4,5\n6,7\n8,9\n", "line 3"),
        ('a,b,note\n1,2,"x\n3,4,y\n5,6,"z\n7,8,w\n', "line 2: a quote"),
        ('site,a,b\nx,1,2\n",3,4\n",5,6\ny,7,8\n', "line 3: a quote"),
        ('note,a,b\n"x,1,2\ny,3,4\nz,5,6\n', "never closed"),
        (",1.5,-2\nx,3,4.25\ny,5,6\n", "--header"),
        ("x;1,234,567\ny;2,345,678\n", "thousands separators"),
        ('a,b,"note\n1,2,x"\n3,4,y\n5,6,z\n', "line 1: a quote"),
        ('a,b,note\n1,2,x\n3,4,"y\n5,6,z\n', "never closed"),
        ('"a\n(m)",b,note\n1,2,"x\n\ny"\n3,,z\n5,6,z\n', "row 6, column 'b'"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        ("a,b\n1,2\n".encode("utf-16"), "UTF-8"),
        ("é,b\n1,2\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_doubtful_tables_are_refused_with_the_cause(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_samples([saved(text)], Reading()).whole()


def test_options_settle_what_is_ambiguous(saved):
    def read(text, **options):
        return read_samples([saved(text)], Reading(**options)).whole().tolist()

    assert read("depth\n1,5\n2,25\n", decimal=",") == [[1.5], [2.25]]
    assert read("0,1\n0.5,0.1\n", header=True) == [[0.5, 0.1]]
    assert read("0,1\n0.5,0.1\n", header=False) == [[0, 1], [0.5, 0.1]]
    assert read("id,a,b,c\n1,2,3,4\n", columns=["C", "1-2"]) == [[4, 1, 2]]
    assert read("a,b,c\n1,,3\n4,5,6\n", ignore=["b"]) == [[1, 3], [4, 6]]
    assert read("a,b,c\n1,,3\n4,5,6\n", drop_missing=True) == [[4, 5, 6]]
    assert read("x,1,7\ny,3,4\n", samples="columns") == [[1, 3], [7, 4]]


def test_labels_keep_their_spelling(saved):
    def labels(cells):
        text = "a,kind\n" + "".join(f"1.5,{cell}\n" for cell in cells)
        return read_samples([saved(text)], Reading(label="Kind")).labels.tolist()

    assert labels(["007", "7", "NA"]) == ["007", "7", "NA"]
    assert labels(["1", "2.0", "-3"]) == [1, 2, -3]


@pytest.mark.parametrize("seed", range(30))
def test_whatever_pandas_writes_comes_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=random.integers(2, 30, 2)) * 10.0 ** random.integers(-8, 8)
    separator = random.choice([",", ";", "\t", " "])
    decimal = "." if separator == "," else random.choice([".", ","])
    frame = pd.DataFrame(values).add_prefix("f")
    frame.to_csv(tmp_path / "t.csv", sep=separator, decimal=decimal, header=bool(seed % 2), index=False)
    np.testing.assert_allclose(read_samples([tmp_path / "t.csv"], Reading()).whole(), values, rtol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_no_text_in_a_cell_costs_a_row(tmp_path, seed):
    random = np.random.default_rng(seed)
    values = random.normal(size=(random.choice([3, 12, 300]), 3)).round(3)
    pieces = ["ok", "pump", " ", "\n", "\r\n", '"', ",", ";", "\t", "#", "%", "'"]
    frame = pd.DataFrame(values, columns=["a", "b\n(m)", "c"])
    notes = ["x" + "".join(random.choice(pieces, random.integers(5))) for _ in values]
    frame.insert(random.integers(4), "note", notes)
    frame.to_csv(tmp_path / "t.csv", sep=random.choice([",", ";", "\t"]), index=False)
    assert np.array_equal(read_samples([tmp_path / "t.csv"], Reading()).whole(), values)


def test_files_are_joined_by_column_name(saved):
    first = saved("a,b\n1,2\n", "1.csv")
    assert read_samples([first, saved("B,A\n4,3\n")], Reading()).whole().tolist() == [[1, 2], [3, 4]]
    with pytest.raises(InputError, match=r"different columns \('b', 'c'\)"):
        read_samples([first, saved("a,c\n4,3\n")], Reading())


def test_a_table_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 4)
    with pytest.raises(InputError, match="limit"):
        read_samples([saved("1,2\n3,4\n")], Reading())


@pytest.mark.parametrize(
    "text",
    [
        "1 2\n2 10\n",
        "# links\n1 2 {}\n# the far one\n2 10 {'weight': 2}\n",
        "1 2 {'weight': 0.5, 'length': 3}\n2 10 {'weight': 0.5, 'length': 3}\n",
        "1,2,{'a': 1, 'b': 'x y'}\n2,10,{}\n",
        "# nodes\n3\n1 2\n2 10\n",
        "3 2\n1 2\n2 10\n",
        "to,from\n2,1\n10,2\n",
        "weight;Source;Target\n0,5;1;2\n1,5;2;10\n",
        "1.000e+00,2.000e+00\n2.0,1.0e1\n",
    ],
)
def test_edge_lists(saved, text):
    assert read_edges(saved(text)) == [("1", "2"), ("2", "10")]


def test_a_first_row_that_may_be_sizes_or_a_link(saved):
    with pytest.raises(InputError, match="may be a link"):
        read_edges(saved("4 3\n3 2\n2 1\n1 4\n"))
    assert len(read_edges(saved("source target\n4 3\n3 2\n2 1\n1 4\n"))) == 4


@pytest.mark.parametrize(
    ("header", "names"), [("Temp (C)   Hum (%)", ("Temp (C)", "Hum (%)")), ("a\xa0b", ("a", "b"))]
)
def test_names_above_columns_set_apart_by_blanks(saved, header, names):
    found = read_samples([saved(f"{header}\n1.5 -2\n3 4.25\n5 6\n")], Reading())
    assert found.features.names == names and found.whole().tolist() == CLEAN


@pytest.mark.parametrize(
    "text",
    ["label\na b\nc d\na b\n", "file,label\nx,a b\ny,c d\nz,a b\n", "sep=,\nlabel,\na b,\nc d,\na b,\n"],
)
def test_label_files(saved, text):
    reading = Reading(label_file=saved(text, "labels.csv"))
    assert read_samples([saved("1,2\n3,5\n4,4\n")], reading).labels.tolist() == ["a b", "c d", "a b"]


def test_numpys_header_names_the_columns(tmp_path):
    np.savetxt(tmp_path / "t.txt", np.eye(4), header="a b c d")
    assert read_samples([tmp_path / "t.txt"], Reading()).features.names == tuple("abcd")


def test_edges_between_named_nodes(saved):
    assert read_edges(saved("hall,attic\nattic,roof\n")) == [("hall", "attic"), ("attic", "roof")]
    assert read_edges(saved("from,to\nhall,attic\n")) == [("hall", "attic")]
    with pytest.raises(InputError, match="row 2, column 1: '#REF!'"):
        read_edges(saved("1,2\n#REF!,3\n3,4\n"))
    with pytest.raises(InputError, match="adjacency"):
        read_edges(saved("0,1,0,1\n1,0,1,0\n0,1,0,1\n1,0,1,0\n"))


@pytest.mark.parametrize(
    "text",
    [
        "1.5 -2\n3 4.25\n5 6\n",
        "1 1.5 -2\n2 3 4.25\n3 5 6\n",
        "3\n1 1.5 -2\n# the far ones\n2 3 4.25\n3 5 6\n",
        "moteid x_location y_location\n1 1.5 -2\n10 5 6\n2 3 4.25\n",
        "y;x;name\n-2;1,5;n1\n4,25;3;n2\n6;5;n10\n",
    ],
)
def test_positions(saved, text):
    assert read_positions(saved(text)).tolist() == CLEAN


def test_doubtful_positions_are_refused(saved):
    with pytest.raises(InputError, match="ids or x"):
        read_positions(saved("4 1 2\n9 3 7\n"))
    with pytest.raises(InputError, match="listed twice"):
        read_positions(saved("id x y\n4 1 2\n4 3 7\n"))
