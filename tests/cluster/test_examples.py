import os

from ddl_mpi.cli.main import main
from tests.cluster.runs import CONFIG, contents


def test_examples_are_copied_and_a_users_changes_are_kept(tmp_path):
    assert main(["examples", str(tmp_path)]) == 0
    assert os.access(tmp_path / "launch" / "slurm-run.sh", os.X_OK)
    assert main(["examples", str(tmp_path)]) == 0

    config = tmp_path / "configs" / CONFIG.name
    config.write_text("seed = 1\n")
    (tmp_path / "configs" / "link-loss.toml").unlink()
    before = contents(tmp_path)
    assert main(["examples", str(tmp_path)]) == 2
    assert contents(tmp_path) == before
    assert main(["examples", str(tmp_path), "--overwrite"]) == 0
    assert config.read_text() == CONFIG.read_text()
