"""Each limit of docs/files.md, in a process with little memory, time and disk."""

import json
import resource
import zlib
from functools import partial

import h5py
import numpy as np
import pytest

DRIVER = """
import contextlib, io, json, resource, sys
from ddl_mpi.cli.main import main
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_FSIZE, (2**25,) * 2)
for line in sys.argv[1:]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(0)[:2])) + 30, -1))
    command, *keys = line.split()
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main([command, "empty.toml", "--out", "out", *(f"--set={key}" for key in keys)])
    print(json.dumps([status, said.getvalue()]), flush=True)
"""
PAST_A_LIMIT = {
    "run network.nodes=20001": "network.nodes",
    "run network.nodes=2001 network.topology=complete data.samples=9": "2,000,000",
    "run network.nodes=5000 network.topology=erdos-renyi network.probability=0.5 data.samples=9": "2,000,000",
    "run network.nodes=5000 network.topology=random network.radius=1 data.samples=9": "2,000,000",
    "run data.features=16385": "data.features",
    "run model.atoms=16385": "model.atoms",
    "run model.sparsity=1025": "model.sparsity",
    "run data.samples=1000000000": "data.samples",
    "run data.samples=[9,100000000] method.name=ksvd": "data.samples",
    "run data.features=16384 model.atoms=16384 data.samples=9": "model.atoms",
    "run data.features=16384 data.atoms=16384 model.atoms=9 data.samples=9": "memory",
    "run network.nodes=20000 data.features=256 model.atoms=512 data.samples=1": "model.atoms",
    "run network.nodes=300 network.topology=complete data.features=64 model.atoms=256 data.samples=9": "GB",
    "study data.samples=100000000": "data.samples",
    "study study.seeds=100001": "study.seeds",
    "study study.seeds=60000 sweep.faults.delay=[0,1]": "100,000",
}


@pytest.fixture(scope="module")
def answers(ddl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    (folder / "empty.toml").write_text("[data]\nsource = 'synthetic'\n")
    lines = ddl(*PAST_A_LIMIT, program=("-c", DRIVER), cwd=folder, status=None).stdout.splitlines()
    return dict(zip(PAST_A_LIMIT, map(json.loads, lines), strict=False))


@pytest.mark.parametrize("line", PAST_A_LIMIT)
def test_past_a_limit_a_job_is_refused_by_name(answers, line):
    status, said = answers[line]
    assert status == 2, said
    assert PAST_A_LIMIT[line] in said


@pytest.mark.parametrize(("method", "status"), [("block-admm", 0), ("ksvd", 2)])
def test_a_shard_larger_than_the_memory_is_streamed_or_refused(ddl, tmp_path, method, status):
    rows = np.tile(np.random.default_rng(0).normal(size=(64, 32)), (512, 1))
    chunk = zlib.compress(rows.tobytes())
    with h5py.File(tmp_path / "large.h5", "w") as file:  # 1.3 GB once it is unpacked
        shard = file.create_dataset("Y", (160 * len(rows), 32), float, chunks=rows.shape, compression="gzip")
        for start in range(0, len(shard), len(rows)):
            shard.id.write_direct_chunk((start, 0), chunk)
    (tmp_path / "run.toml").write_text(f"iterations = 2\ndata.path = ['large.h5']\nmethod.name = '{method}'")
    cap = partial(resource.setrlimit, resource.RLIMIT_DATA, (2**30, 2**30))
    done = ddl("run", "run.toml", "--out", "out", cwd=tmp_path, preexec_fn=cap, status=status)
    assert "use block-admm" in done.stderr if status else "5,242,880 samples" in done.stdout
