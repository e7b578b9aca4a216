import pytest


@pytest.fixture(autouse=True)
def _end_leftovers(ddl):
    yield
    ddl.end_all()
