import os

import pytest

from ddl_mpi.cli.main import main
from ddl_mpi.runtime import doctor as diagnosis
from ddl_mpi.runtime import jit_cache
from tests.program import PATH


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setenv("PATH", PATH)
    return lambda: (main(["doctor"]), capsys.readouterr().out)


def test_a_sound_installation_passes(doctor):
    status, said = doctor()
    assert status == 0, said
    assert "starts 2 ranks as one world" in said


def test_a_launcher_that_starts_separate_worlds_is_found(doctor, tmp_path, monkeypatch):
    (tmp_path / "mpirun").write_text('#!/bin/sh\nshift 2\n"$@"\n"$@"\n')
    (tmp_path / "mpirun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{PATH}")
    status, said = doctor()
    assert status == 1
    assert "separate worlds" in said
    assert "first on PATH" in said


def test_having_no_mpi_is_no_fault_but_having_no_cache_is(doctor, tmp_path, monkeypatch):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    monkeypatch.setattr(diagnosis, "distributions", lambda name: [])
    status, said = doctor()
    assert status == 0
    assert "every node runs in one process" in said
    monkeypatch.setattr(jit_cache, "cache_folder", lambda: None)
    status, said = doctor()
    assert status == 1
    assert "NUMBA_CACHE_DIR" in said


def test_a_launch_without_an_mpi_library_is_refused(ddl, tmp_path):
    env = {"PMI_SIZE": "2", "MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    done = ddl("run", "config.toml", "--out", tmp_path / "run", env=env, status=2)
    assert "no MPI library could be loaded" in done.stderr
