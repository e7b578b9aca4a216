"""Fixtures that start the program as a user would, and the rules for tests that run under mpirun."""

import sys

import pytest
from pytest_mpi import MPIPlugin

from ddl_mpi.runtime.launcher import join_world, launch
from tests.program import Program


@pytest.fixture(scope="session")
def ddl():
    program = Program()
    yield program
    program.end_all()


@pytest.fixture(scope="session")
def world():
    return join_world()


def _abort_unless_passed(report):
    """The other ranks would wait for this one for ever, and a skipped MPI test proves nothing."""
    if launch() and not report.passed:
        from mpi4py import MPI

        message = f"\n{report.nodeid} {report.outcome} on rank {MPI.COMM_WORLD.rank}\n{report.longreprtext}"
        print(message, file=sys.__stderr__, flush=True)
        MPI.COMM_WORLD.Abort(1)


def pytest_collectreport(report):
    _abort_unless_passed(report)


def pytest_runtest_logreport(report):
    _abort_unless_passed(report)


def pytest_sessionfinish(session):
    """Drop pytest-mpi's closing page about the library, which every rank would print."""
    plugins = session.config.pluginmanager
    for plugin in plugins.get_plugins():
        if isinstance(plugin, MPIPlugin):
            plugins.unregister(plugin)
