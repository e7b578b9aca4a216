import errno
import fcntl
import importlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from numba.core import config

import ddl_mpi
from ddl_mpi.runtime import cached_kernel, jit, jit_cache
from ddl_mpi.storage.dictionaries import load_dictionary
from tests.cluster.runs import arguments

HEADER = "from ddl_mpi.runtime.jit import kernel\n"
SOURCE = HEADER + "@kernel\ndef double(x):\n    return 2 * x\n"


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    """A module with one kernel, and a home and a temporary folder of its own."""
    (tmp_path / "doubling.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(config, "CACHE_DIR", "")
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(ddl_mpi.__file__).parents[1]}")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))


def fresh_import(*names):
    cached_kernel._source_digest.cache_clear()
    importlib.invalidate_caches()
    for name in names:
        sys.modules.pop(name, None)
    return importlib.import_module(names[0])


def compiles():
    """Whether a new process would have to compile the kernel."""
    double = fresh_import("doubling").double
    assert double(21) == 42
    return not double.stats.cache_hits


def entry(folder):
    (path,) = (path for path in folder.rglob("doubling.double-*") if path.suffix != ".lock")
    return path


def start(script):
    return subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def test_of_processes_that_start_together_one_compiles_and_the_rest_load_lightly():
    script = """
import sys
from doubling import double
print(flush=True)
input()
print(double(21), len(double.stats.cache_misses), "scipy.linalg" in sys.modules)
"""
    processes = [start(script) for _ in range(4)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    *loaders, compiler = sorted(process.communicate(timeout=120)[0].split() for process in processes)
    assert loaders == [["42", "0", "False"]] * 3 and compiler[:2] == ["42", "1"]


def test_a_kernel_that_python_has_loaded_can_still_be_called_by_a_new_one(tmp_path):
    (tmp_path / "calling.py").write_text(
        HEADER + "from doubling import double\n@kernel\ndef call(x):\n    return double(x)\n"
    )
    assert compiles()
    calling = fresh_import("calling", "doubling")
    assert [calling.double(1), calling.call(2), calling.double(3), calling.double(0.5)] == [2, 4, 6, 1]


def test_compiling_says_so_and_loading_does_not(ddl, tmp_path):
    script = (
        "import numpy; from ddl_mpi.sparse.statistics import normalise; normalise(numpy.ones((1, 1), 'f4'))"
    )
    env = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = (ddl.command(sys.executable, "-c", script, env=env).stderr for _ in range(2))
    assert "compiling ddl_mpi.sparse.statistics" in cold and not warm


@pytest.mark.system
def test_the_doctor_compiles_every_kernel(ddl, tmp_path):
    env, package = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}, Path(ddl_mpi.__file__).parent
    ddl.command(sys.executable, "-m", "ddl_mpi", "doctor", "--compile", env=env, timeout=900)
    kernels = {
        f"{path.stem}.{name}"
        for path in package.rglob("*.py")
        for name in re.findall(r"^@\w*kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert kernels == {path.name.partition("-")[0] for path in tmp_path.glob("cache/ddl-mpi/*")}
    assert "compiling" not in ddl("run", *arguments(tmp_path / "run"), ranks=2, env=env).stderr


def test_a_loaded_kernel_finds_all_that_it_calls(tmp_path):
    (tmp_path / "varied.py").write_text(
        f"""import numpy as np
{HEADER}
@kernel
def varied(x):
    return np.dot(x, x) + np.ones(2)[1] + np.random.random() // 1 + hash("a") % 1
"""
    )
    script = "import numpy, varied; print(varied.varied(numpy.ones(3)), len(varied.varied.stats.cache_hits))"
    assert [start(script).communicate(timeout=120)[0] for _ in range(2)] == ["4.0 0\n", "4.0 1\n"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:900] + bytes([data[900] ^ 1]) + data[901:],
    ],
)
def test_a_damaged_entry_is_compiled_again_and_mended(tmp_path, damage):
    assert compiles() and not compiles()
    entry(tmp_path).write_bytes(damage(entry(tmp_path).read_bytes()))
    assert compiles() and not compiles()


def test_a_change_in_a_called_kernels_file_is_noticed(tmp_path):
    (tmp_path / "calling.py").write_text(
        HEADER + "from doubling import double\n@kernel\ndef call(x):\n    return double(x)\n"
    )
    assert fresh_import("calling", "doubling").call(1) == 2
    (tmp_path / "doubling.py").write_text(SOURCE.replace("2 *", "3 *"))
    assert fresh_import("calling", "doubling").call(1) == 3


@pytest.mark.parametrize(("blocked", "used"), [(["__pycache__"], "home"), (["__pycache__", "home"], "tmp")])
def test_a_folder_that_cannot_be_written_is_passed_over(tmp_path, blocked, used):
    for name in blocked:
        (tmp_path / name).touch()  # a file in a folder's place stops root too
    assert compiles() and not compiles()
    assert entry(tmp_path).is_relative_to(tmp_path / used)


def test_a_read_only_cache_is_read_and_none_is_needed(monkeypatch, tmp_path):
    assert compiles()
    monkeypatch.setattr(os, "access", lambda *_: False)
    assert not compiles()
    entry(tmp_path).unlink()
    assert compiles() and compiles()


def test_numba_cache_dir_is_respected(monkeypatch, tmp_path):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "chosen"))
    assert compiles() and not compiles()
    assert entry(tmp_path).is_relative_to(tmp_path / "chosen")


@pytest.mark.parametrize("mode", [0o775, 0o757])
@pytest.mark.parametrize("target", [lambda path: path, lambda path: path.parent])
def test_what_others_can_write_is_never_loaded(tmp_path, mode, target):
    assert compiles()
    target(entry(tmp_path)).chmod(mode)
    assert compiles() and not compiles()


def test_another_users_files_are_not_trusted():
    assert not jit_cache.is_safe(os.stat_result((0o644, 0, 0, 1, os.geteuid() + 1, 0, 0, 0, 0, 0)))


def test_no_locks_are_needed(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks available")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    assert compiles() and not compiles()


@pytest.mark.parametrize("dies", [True, False])
def test_a_holder_that_dies_or_sticks_stops_nobody(tmp_path, monkeypatch, dies):
    assert compiles()
    path = entry(tmp_path)
    path.unlink()
    monkeypatch.setattr(cached_kernel.KernelCache, "patience", 60 if dies else 0.1)
    with start(f"""
import fcntl, os, time
lock = open({f"{path}.lock"!r}, "ab")
fcntl.flock(lock, fcntl.LOCK_EX)
print(flush=True)
time.sleep({0.3 if dies else 60})
os._exit(9)
""") as holder:
        holder.stdout.readline()
        assert compiles()
        holder.kill()
    assert cached_kernel.KernelCache.patience == (60 if dies else 0)


NESTED = f"""import numpy as np
{HEADER}
@kernel
def inner(x, y):
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i] + x[i]
    return total + (x * y).sum() + x.mean()

@kernel
def outer(x, y):
    return inner(x, y) + inner(y, y)
"""


def test_a_kernel_calls_no_shared_copy_of_arithmetic_that_may_be_reordered(tmp_path):
    (tmp_path / "nested.py").write_text(NESTED)
    outer = fresh_import("nested").outer
    assert outer(np.ones(3), np.ones(3)) == 20
    (code,) = outer.inspect_llvm().values()
    bodies = dict(re.findall(r"(?ms)^define [^@]*@([^(]+)\((.*?)^}", code))
    called = [name for name, body in bodies.items() if "reassoc" in body and code.count(f"@{name}(") > 1]
    assert [name for name in called if "outer" not in name] == []
    assert called


def test_the_first_run_has_the_bits_of_later_ones(ddl, tmp_path):
    settings = ("method.name=atom-admm", "iterations=2", "tolerance=1")
    for name in ("cold", "warm"):
        ddl("run", *arguments(tmp_path / name, *settings), env={"NUMBA_CACHE_DIR": str(tmp_path / "cache")})
    assert np.array_equal(*(load_dictionary(tmp_path / name)[0] for name in ("cold", "warm")))


def test_an_unknown_numba_is_used_through_its_public_interface(monkeypatch, tmp_path):
    monkeypatch.setattr(jit, "HAS_OWN_CACHE", False)
    monkeypatch.setitem(sys.modules, "ddl_mpi.runtime.cached_kernel", None)
    before = jit.loading_seconds()
    assert compiles() and not compiles()
    assert any(tmp_path.rglob("*.nbi")) and jit.loading_seconds() > before


def test_without_the_compiler_a_run_says_why_it_cannot_work(ddl, tmp_path):
    done = ddl("run", *arguments(tmp_path / "run"), env={"NUMBA_DISABLE_JIT": "1"}, status=2)
    assert "NUMBA_DISABLE_JIT is set" in done.stderr
