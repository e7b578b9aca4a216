"""What HDF5 files say about their values holds for a user's array and for a shard alike."""

import h5py
import numpy as np
import pytest

from ddl_mpi.errors import InputError
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.readers.samples import Reading
from ddl_mpi.storage.shards import open_shard

COUNTS = np.random.default_rng(0).integers(-99, 99, (40, 3), np.int16)


@pytest.fixture(params=["array", "shard"])
def read(request):
    if request.param == "shard":
        return lambda path: open_shard(path).everything()
    return lambda path: read_samples([path], Reading()).whole()


def save(path, rows=COUNTS, fillvalue=None, **attributes):
    with h5py.File(path, "w") as file:
        file.create_dataset("Y", data=rows, fillvalue=fillvalue).attrs.update(attributes)
    return path


def save_virtual(path, sources, rows=None, **attributes):
    layout = h5py.VirtualLayout((rows or 40 * len(sources), 3), "i2")
    for number, source in enumerate(sources):
        layout[40 * number : 40 * number + 40] = h5py.VirtualSource(source, "Y", COUNTS.shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("Y", layout).attrs.update(attributes)
    return path


def test_packed_values_are_unpacked(tmp_path, read):
    path = save(tmp_path / "a.h5", scale_factor=[0.001], add_offset=1e6, _FillValue=np.int16(-32768))
    np.testing.assert_allclose(read(path), COUNTS / 1000 + 1e6, rtol=1e-14)
    assert np.array_equal(read(save(path, _Unsigned="true")), COUNTS.astype("u2"))
    with pytest.raises(InputError, match="scale_factor"):
        read(save(path, scale_factor="tenths"))


@pytest.mark.parametrize(
    ("dtype", "mark", "options"),
    [
        ("i2", -9999, {"_FillValue": -9999, "scale_factor": 0.5}),
        ("f4", -999.9, {"missing_value": [1e20, -999.9]}),
        ("f4", 500, {"valid_range": [-100, 100]}),
        ("f8", -500, {"valid_min": -100}),
        ("f4", 9.96921e36, {"fillvalue": 9.96921e36}),
    ],
)
def test_marked_values_are_missing(tmp_path, read, dtype, mark, options):
    rows = COUNTS.astype(dtype)
    rows[7, 1] = mark
    path = save(tmp_path / "a.h5", rows, **options)
    with pytest.raises(InputError, match=r"row [78], column [12].*missing"):
        read(path)
    kept = read_samples([path], Reading(drop_missing=True)).whole()
    assert np.array_equal(kept, np.delete(COUNTS, 7, axis=0) * options.get("scale_factor", 1))


def test_a_virtual_dataset_follows_its_sources(tmp_path, read):
    path = save_virtual(tmp_path / "v.h5", ["a.h5", "b.h5"])
    save(tmp_path / "a.h5", scale_factor=0.5)
    with pytest.raises(InputError, match=r"b\.h5 does not exist"):
        read(path)
    save(tmp_path / "b.h5", scale_factor=2)
    with pytest.raises(InputError, match="differ in their scales"):
        read(path)
    save(tmp_path / "b.h5", scale_factor=0.5)
    assert np.array_equal(read(path), np.vstack([COUNTS, COUNTS]) / 2)
    assert np.array_equal(read(save_virtual(path, ["a.h5"], add_offset=1)), COUNTS / 2 + 1)
    with pytest.raises(InputError, match="no source"):
        read(save_virtual(path, ["a.h5"], rows=50))
    save(tmp_path / "b.h5", COUNTS[:30])
    with pytest.raises(InputError):
        read(save_virtual(path, ["b.h5"]))


def test_files_that_this_process_has_open(tmp_path, read):
    path, virtual = save(tmp_path / "a.h5"), save_virtual(tmp_path / "v.h5", ["a.h5"])
    with h5py.File(tmp_path / "link.h5", "w") as file:
        file["Y"] = h5py.ExternalLink("a.h5", "Y")
    for mode in ("r", "r+"):
        with h5py.File(path, mode):
            assert all(np.array_equal(read(name), COUNTS) for name in (path, virtual, tmp_path / "link.h5"))


def test_a_missing_filter_is_named(tmp_path, read):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset(
            "Y", (40, 3), "i2", chunks=(40, 3), compression=300, allow_unknown_filter=True
        )
        rows.id.write_direct_chunk((0, 0), COUNTS.tobytes())
    with pytest.raises(InputError, match="filter 300, which is not installed"):
        read(tmp_path / "a.h5")
