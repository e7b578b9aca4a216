"""The MPI tests can be trusted only if these rules of conftest.py hold."""

import pytest

from tests.cluster.runs import IMPORTABLE

pytestmark = pytest.mark.system

ONE_RANK_FAILS = """
def test_it(world):
    assert world.rank != 1
    world.allgather(None)
"""
TOO_FEW_RANKS = """
import pytest

@pytest.mark.mpi(min_size=3)
def test_it():
    pass
"""


@pytest.mark.parametrize(
    ("code", "outcome"), [(ONE_RANK_FAILS, "failed on rank 1"), (TOO_FEW_RANKS, "skipped")]
)
def test_a_failure_on_one_rank_or_a_skip_ends_the_run(ddl, tmp_path, code, outcome):
    (tmp_path / "test_sample.py").write_text(code)
    pytest_run = ("-m", "pytest", "--with-mpi", "-p", "tests.conftest")
    done = ddl(program=pytest_run, ranks=2, cwd=tmp_path, env=IMPORTABLE, status=1)
    assert f"test_sample.py::test_it {outcome}" in done.stderr
