import os

import pytest

from ddl_mpi.runtime import cgroups
from ddl_mpi.runtime.launcher import launch
from ddl_mpi.runtime.memory import machine_memory

SHELL = "SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_PTY_PORT=4000 PMIX_RANK=0"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("SLURM_NTASKS=4 SLURM_PROCID=0", None),
        ("SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=3", (3, 4, None)),
        (SHELL, None),
        (f"{SHELL} OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=2", (1, 2, 2)),
        ("PMI_ID=2 MPI_LOCALNRANKS=3", (2, None, 3)),
        ("PMI_ID=2 MPI_LOCALNRANKS=3 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0", (2, None, 3)),
    ],
)
def test_the_innermost_launcher_counts(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "environ", dict(word.split("=") for word in variables.split()))
    assert launch() == expected


@pytest.mark.parametrize(
    "files",
    [
        {"membership": "0::/job/step\n", "job/step/memory.max": "max\n", "job/memory.max": "5000\n"},
        {"membership": "0::/\n", "memory.max": "9000\n", "memory.high": "5000\n"},
        {
            "membership": "4:memory:/job\n3:cpu:/\n",
            "memory/job/memory.limit_in_bytes": "5000\n",
            "memory/memory.limit_in_bytes": "9223372036854771712\n",
        },
    ],
)
def test_memory_is_the_tightest_cgroup_limit(tmp_path, monkeypatch, files):
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")
    assert machine_memory() > 10**8
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine_memory() == 5000
