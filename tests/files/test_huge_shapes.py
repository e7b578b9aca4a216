"""Tiny files that declare huge shapes, in a process with little memory and time."""

import json
import zipfile

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from ddl_mpi import LocalityADLClassifier

DRIVER = """
import contextlib, io, json, resource, sys
from ddl_mpi.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**25,) * 2)
for line in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 20, -1))
    with contextlib.redirect_stderr(io.StringIO()) as said, contextlib.redirect_stdout(io.StringIO()):
        status = main(line.split())
    print(json.dumps([status, said.getvalue()]), flush=True)
"""
SHAPES = {
    "wide": (4, 10**9),
    "long": (10**12, 8),
    "tall": (2**28, 8),
    "square": (2**14, 2**14),
    "lengthy": (2**24, 8),
}
HDF5 = [f"{name}.h5" for name in (*SHAPES, "virtual", "blank")]
OTHERS = ["header.npy", "header.npz", "sparse.npz", "sparse.mat"]
LINES = [
    *(f"run r.toml --set data.path={name} --out out" for name in HDF5),
    *(f"run r.toml --set model.start={name} --out out" for name in HDF5 + OTHERS),
    *(f"shard {name} --array Y --samples rows --nodes 2 --out out" for name in HDF5),
    *(f"shard {name} --samples rows --nodes 2 --out out" for name in OTHERS),
    *(f"encode small.h5 --dictionary {name} --sparsity 1 --out c.npz" for name in HDF5 + OTHERS),
    "classify fit labelled.h5 --out out",
    "classify predict small.h5 --model model.h5 --out labels.csv",
]


def declare(file, name, shape):
    file.create_dataset(name, shape, "f8", chunks=(1, 8)[-len(shape) :])[(0,) * len(shape)] = 1


@pytest.fixture(scope="module")
def answers(ddl, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("huge"), np.random.default_rng(0).normal(size=(50, 8))
    (folder / "r.toml").write_text("data.path = 'small.h5'")
    for name in ("small.h5", "labelled.h5"):
        with h5py.File(folder / name, "w") as file:
            file["Y"] = rows
            if name == "labelled.h5":
                declare(file, "labels", (2**28,))
    layout = h5py.VirtualLayout((2**27, 8), float)
    layout[:50] = h5py.VirtualSource("small.h5", "Y", rows.shape)
    for name in HDF5:
        with h5py.File(folder / name, "w") as file:
            for dataset in "YD":
                if name == "virtual.h5":
                    file.create_virtual_dataset(dataset, layout, fillvalue=np.nan)
                elif name == "blank.h5":
                    file.create_dataset(dataset, (2**14, 8), float)
                else:
                    declare(file, dataset, SHAPES[name[:-3]])
    with (folder / "header.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (2**25, 8)}
        )
    with zipfile.ZipFile(folder / "header.npz", "w") as archive:
        archive.write(folder / "header.npy", "X.npy")
    sparse = scipy.sparse.csc_array(([1.0], ([0], [0])), (2**28, 8))
    scipy.sparse.save_npz(folder / "sparse.npz", sparse)
    scipy.io.savemat(folder / "sparse.mat", {"X": sparse})
    LocalityADLClassifier(4).fit(rows, np.arange(50) % 2).save(folder / "model.h5")
    with h5py.File(folder / "model.h5", "r+") as file:
        del file["W"]
        declare(file, "W", (2**25, 8))
    lines = ddl(*LINES, program=("-c", DRIVER), cwd=folder, status=None).stdout.splitlines()
    return dict(zip(LINES, map(json.loads, lines), strict=False))


@pytest.mark.parametrize("line", LINES)
def test_a_huge_shape_is_refused_at_once(answers, line):
    status, said = answers[line]
    assert status == 2, said
    assert any(cause in said for cause in ("limit", "written", "at most", "cannot hold"))
