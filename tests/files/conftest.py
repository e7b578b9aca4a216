import pytest

from ddl_mpi.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command in `tmp_path`, checks its status, and returns all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        code = main(line.split())
        printed = "".join(capsys.readouterr())
        assert code == status, printed
        return printed

    return run
