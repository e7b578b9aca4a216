import struct

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse
from PIL import Image

from ddl_mpi.errors import InputError
from ddl_mpi.readers import samples
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading
from ddl_mpi.storage import datasets

ROWS = np.random.default_rng(0).normal(size=(90, 6))
LABELS = np.arange(90) % 3


def save_hdf5(path, **named):
    with h5py.File(path, "w") as file:
        file.update(named)


def save_new_matlab(path, **named):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, values in named.items():
            file[name] = np.atleast_2d(values).T.astype(float)
            file[name].attrs["MATLAB_class"] = np.bytes_("double")


WRITERS = {
    "a.npz": np.savez_compressed,
    "a.h5": save_hdf5,
    "old.mat": lambda path, **named: scipy.io.savemat(path, named),
    "new.mat": save_new_matlab,
}


def read(path, **options):
    return read_samples([path], Reading(**options))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(samples, "_BLOCK_VALUES", 100)


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_reads_the_same(tmp_path, name):
    path, write = tmp_path / name, WRITERS[name]
    write(path, fea=ROWS, gnd=LABELS)
    found = read(path, needs_labels=True)
    assert np.array_equal(found.whole(), ROWS) and np.array_equal(found.labels, LABELS)

    write(path, fea=ROWS.T, gnd=LABELS)
    with pytest.raises(InputError, match=r"6 x 90.*--samples columns"):
        read(path)
    assert np.array_equal(read(path, samples="columns").whole(), ROWS)
    assert np.array_equal(read(path, samples="rows").whole(), ROWS.T)
    assert "one per column" in read(path, label="gnd").summary()

    write(path, train=ROWS, test=ROWS[:40])
    with pytest.raises(InputError, match=r"(?=.*train \(90 x 6\))(?=.*test \(40 x 6\)).*--array"):
        read(path)
    assert read(path, array="test").count == 40

    path.write_bytes(path.read_bytes()[:700])
    with pytest.raises(InputError, match="cut short"):
        read(path, array="train").whole()


def test_a_missing_value_is_named_as_the_file_has_it(tmp_path):
    turned = ROWS.T.copy()
    turned[4, 70] = np.nan
    np.save(tmp_path / "a.npy", turned)
    with pytest.raises(InputError, match="row 5, column 71"):
        read(tmp_path / "a.npy", samples="columns").whole()
    kept = read(tmp_path / "a.npy", samples="columns", drop_missing=True)
    assert np.array_equal(kept.whole(), np.delete(ROWS, 70, axis=0))


def test_pickles_are_never_loaded(tmp_path):
    objects = np.array([[{}, {}], [{}, {}]])
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", X=ROWS, labels=np.array([{}] * 90))
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="pickled"):
            read(tmp_path / name)


def test_labels_from_a_column_or_another_file(tmp_path):
    np.save(tmp_path / "both.npy", np.column_stack([ROWS, LABELS]))
    np.save(tmp_path / "X.npy", ROWS)
    np.savetxt(tmp_path / "y.txt", LABELS)
    np.save(tmp_path / "short.npy", LABELS[1:])
    for found in (
        read(tmp_path / "both.npy", label="last"),
        read(tmp_path / "X.npy", label_file=tmp_path / "y.txt"),
    ):
        assert np.array_equal(found.whole(), ROWS) and found.labels.tolist() == LABELS.tolist()
    with pytest.raises(InputError, match="90 samples, but there are 89 labels"):
        read(tmp_path / "X.npy", label_file=tmp_path / "short.npy")


def test_stacks_and_sparse_matrices(tmp_path):
    np.save(tmp_path / "stack.npy", ROWS.reshape(90, 2, 3))
    save_new_matlab(tmp_path / "stack.mat", faces=ROWS.T.reshape(2, 3, 90, order="F"))
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csr_matrix(ROWS))
    assert np.array_equal(read(tmp_path / "stack.npy").whole(), ROWS)
    assert np.array_equal(read(tmp_path / "stack.mat", samples="columns").whole(), ROWS)
    assert np.array_equal(read(tmp_path / "sparse.npz").whole(), ROWS)


def test_only_formats_without_slices_are_held(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_HELD_VALUES", 200)
    np.save(tmp_path / "a.npy", ROWS)
    np.savez(tmp_path / "a.npz", ROWS)
    assert max(block.size for block in read(tmp_path / "a.npy").blocks()) <= 100
    with pytest.raises(InputError, match="at most 200"):
        list(read(tmp_path / "a.npz").blocks())


def test_a_folder_of_classes(tmp_path):
    for label, grey in (("cat", 0), ("dog", 255)):
        (tmp_path / label).mkdir()
        for name in ("1.png", "2.png"):
            Image.new("L", (3, 2), grey).save(tmp_path / label / name)
    found = read(tmp_path)
    assert found.labels.tolist() == ["cat", "cat", "dog", "dog"]
    assert found.whole().tolist() == [[0] * 6] * 2 + [[1] * 6] * 2
    Image.new("L", (2, 3)).save(tmp_path / "dog" / "3.png")
    with pytest.raises(InputError, match="differ in size"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["old.mat", "new.mat"])
def test_matlab_stacks_are_flattened_as_matlab_does(tmp_path, name):
    WRITERS[name](tmp_path / name, P=ROWS.T.reshape(2, 3, 90, order="F"))
    assert np.array_equal(read(tmp_path / name, samples="columns").whole(), ROWS)
    WRITERS[name](tmp_path / name, P=ROWS.reshape(90, 2, 3, order="F"))
    assert np.array_equal(read(tmp_path / name, samples="rows").whole(), ROWS)
    with pytest.raises(InputError, match="--samples columns if the last axis"):
        read(tmp_path / name)


def test_a_sparse_matrix_of_matlab_7_3(tmp_path):
    path, sparse = tmp_path / "a.mat", scipy.sparse.csc_array(ROWS * (ROWS > 1))
    save_new_matlab(path, onehot=np.eye(3)[LABELS], when=[[3707764736, 2, 1], [1, 1, 1]])
    with h5py.File(path, "r+") as file:
        file["when"].attrs["MATLAB_class"] = np.bytes_("datetime")
        group = file.create_group("X")
        group.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(90))
        group.update(data=sparse.data, ir=sparse.indices.astype("u8"), jc=sparse.indptr.astype("u8"))
    with pytest.raises(InputError, match=r"X \(90 x 6\).*not numbers.*--array"):
        read(path)
    assert np.array_equal(read(path, array="X").whole(), sparse.toarray())
    with h5py.File(path, "r+") as file:
        file["X/ir"][0] = 10**6
    with pytest.raises(InputError, match="damaged"):
        read(path, array="X")


def test_matlab_objects_and_structs(tmp_path):
    def element(kind, content):
        return struct.pack("<II", kind, len(content)) + content + bytes(-len(content) % 8)

    path = tmp_path / "a.mat"
    scipy.io.savemat(path, {"run": {"X": ROWS, "note": "ok"}})
    opaque = element(6, struct.pack("<II", 17, 0)) + b"".join(
        element(1, t) for t in (b"t", b"MCOS", b"datetime")
    )
    path.write_bytes(path.read_bytes() + element(14, opaque + element(14, b"")))
    assert np.array_equal(read(path).whole(), ROWS)
    scipy.io.savemat(path, {"X": ROWS}, format="4")
    assert np.array_equal(read(path).whole(), ROWS)


def test_an_npy_that_happens_to_end_like_a_zip_file(tmp_path):
    rows = np.zeros((40, 8), np.uint8)
    rows.flat[-22:-18] = list(b"PK\x05\x06")
    np.save(tmp_path / "a.npy", rows)
    assert np.array_equal(read(tmp_path / "a.npy").whole(), rows)


def test_links_are_followed(tmp_path):
    save_hdf5(tmp_path / "raw.h5", x=ROWS)
    path = tmp_path / "a.h5"
    save_hdf5(path, raw=ROWS, data=h5py.SoftLink("/raw"), loop=h5py.SoftLink("/"))
    assert all(np.array_equal(read(path, array=name).whole(), ROWS) for name in (None, "raw", "data"))
    save_hdf5(path, data=h5py.ExternalLink("raw.h5", "x"), dark=ROWS[:5])
    assert np.array_equal(read(path, array="data").whole(), ROWS)
    for _ in range(2):
        with pytest.raises(InputError, match="--array"):
            read(path)
        (tmp_path / "raw.h5").unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"link to x in raw\.h5"):
        read(path, array="data")


def test_a_pandas_frame_keeps_its_columns_of_every_type(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        frame = file.create_group("df")
        frame.attrs.update(pandas_type=np.bytes_("frame"), nblocks=3)
        frame.update(axis0=np.array([b"a", b"n", b"when", b"label", b"b"]), axis1=np.arange(90))
        frame.update(block0_items=np.array([b"a", b"b"]), block0_values=ROWS[:, :2])
        frame.update(block1_items=np.array([b"n", b"label"]), block1_values=np.c_[7 * LABELS, LABELS])
        frame.update(block2_items=np.array([b"when"]), block2_values=np.c_[LABELS])
        frame["block2_values"].attrs["value_type"] = np.bytes_("datetime64[ns]")
    found = read(tmp_path / "a.h5")
    assert np.array_equal(found.whole(), np.c_[ROWS[:, 0], 7 * LABELS, ROWS[:, 1]])
    assert found.features.names == ("a", "n", "b") and np.array_equal(found.labels, LABELS)


def test_arrays_with_named_fields_are_tables(tmp_path):
    table = np.array([(b"x", 1.5, 2), (b"y", 3, 4)], [("label", "S1"), ("a", ">f4"), ("b", "i2")])
    np.save(tmp_path / "a.npy", table)
    save_hdf5(tmp_path / "a.h5", log=table)
    for found in (read(tmp_path / "a.npy"), read(tmp_path / "a.h5")):
        assert found.whole().tolist() == [[1.5, 2], [3, 4]] and found.labels.tolist() == ["x", "y"]
