"""Installing as users do, outside the checkout. The git URL gives the last commit."""

import json
import os
import sys
import zipfile

import pytest

from tests.cluster.namespaces import Machine
from tests.program import ROOT

pytestmark = pytest.mark.system

INSTALL_SECONDS = 1200
SMALL = ("--set=network.nodes=4", "--set=iterations=12")


@pytest.fixture(scope="module")
def wheel(ddl, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    ddl.command(
        sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, timeout=INSTALL_SECONDS
    )
    (path,) = folder.glob("*.whl")
    return path


def test_the_wheel_holds_the_package_and_the_examples_and_no_more(wheel):
    files = [path for path in ROOT.glob("ddl_mpi/**/*") if path.is_file() and "__pycache__" not in path.parts]
    wanted = {str(path.relative_to(ROOT)) for path in files}
    examples = [*ROOT.glob("configs/**/*.toml"), *ROOT.glob("launch/*")]
    wanted |= {f"ddl_mpi/examples/{path.relative_to(ROOT)}" for path in examples}
    assert "ddl_mpi/py.typed" in wanted
    assert {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name} == wanted


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_main_job_runs_without_mpi_and_with_each_extra(ddl, tmp_path, wheel, origin):
    # An older pip takes a git URL after `name @` only if it has a host.
    repository = ROOT.as_uri().replace("file://", "git+file://localhost")
    venv, url = tmp_path / "venv", wheel.as_uri() if origin == "wheel" else repository
    env = {"PATH": f"{venv / 'bin'}{os.pathsep}{os.defpath}", "PYTHONPATH": ""}

    def run(*command):
        return ddl.command(*command, env=env, cwd=tmp_path, timeout=INSTALL_SECONDS).stdout

    def outcome(folder):
        summary = json.loads((tmp_path / folder / "summary.json").read_text())
        return summary["ranks"], summary["disagreement"], summary["recovery"]

    run(sys.executable, "-m", "venv", venv)
    run("pip", "install", f"ddl-mpi @ {url}")
    assert not (venv / "bin" / "mpirun").exists()
    run("ddl-mpi", "examples", ".")
    job = ("configs/synthetic.toml", *SMALL, "--out")
    if origin == "wheel":
        # Nothing may be written to the environment or the home, so the kernels go to the temporary folder.
        (tmp_path / "tmp").mkdir()
        machine = Machine(ddl, 'mount --bind -o ro "$1" "$1"', venv)
        homeless = ("env", "-u", "XDG_CACHE_HOME", f"HOME={venv}", f"TMPDIR={tmp_path / 'tmp'}")
        machine.run(*homeless, venv / "bin" / "ddl-mpi", "run", *job, "alone", cwd=tmp_path)
        assert any(tmp_path.glob("tmp/*/*"))
        env["TMPDIR"] = str(tmp_path / "tmp")
    else:
        run("ddl-mpi", "run", *job, "alone")

    for extra, library in (("openmpi", "Open MPI"), ("mpich", "MPICH")):
        run("pip", "install", f"ddl-mpi[{extra}] @ {url}")
        said = run("ddl-mpi", "doctor")
        assert library in said
        assert "starts 2 ranks" in said
        run("launch/workstation.sh", 2, *job, extra)
        assert outcome(extra) == (2, *outcome("alone")[1:])
        run("pip", "uninstall", "--yes", extra)
