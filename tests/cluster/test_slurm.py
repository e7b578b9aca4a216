"""The batch scripts on a real SLURM cluster, with whichever MPI library this environment has."""

import shlex
from importlib.metadata import distributions
from pathlib import Path

import pytest

from tests.cluster.namespaces import Machine
from tests.cluster.runs import CONFIG, IMPORTABLE, SMALL, WAITING, arguments, has_unbroken_bits, summary
from tests.program import ROOT, Program, wait_for

pytestmark = pytest.mark.system

SRUN = "srun --mpi=pmi2" if any(distributions(name="mpich")) else "srun --mpi=pmix"


@pytest.fixture(scope="module")
def cluster():
    program = Program()
    yield Machine(program, '"$1" </dev/null >&2', Path(__file__).with_name("slurm.sh"), daemons=True)
    program.end_all()


@pytest.fixture
def slurm(cluster, tmp_path):
    def run(*command, env=None, status=0):
        env = IMPORTABLE | {"SLURM_CONF": "/run/slurm.conf"} | (env or {})
        return cluster.run(*command, cwd=tmp_path, env=env, status=status)

    yield run
    run("scancel", "--me")


def submit(slurm, *words, **options):
    return slurm("sbatch", "--parsable", *words, **options).stdout.strip()


def states(slurm, job):
    return slurm("squeue", "--noheader", "--array", "--states=all", "--format=%T", "-j", job).stdout.split()


def wait_until_completed(slurm, job, folder):
    wait_for(lambda: not {"PENDING", "RUNNING", "COMPLETING"} & set(states(slurm, job)), pause=0.5)
    log = "".join(path.read_text() for path in folder.glob("slurm-*.out"))
    assert set(states(slurm, job)) == {"COMPLETED"}, log
    return log


@pytest.mark.parametrize("launcher", ["", SRUN], ids=["mpirun", "srun"])
def test_a_run_near_its_time_limit_is_requeued_and_resumed(slurm, tmp_path, launcher):
    words = (ROOT / "launch" / "slurm-run.sh", *arguments("run", WAITING))
    job = submit(slurm, "--ntasks=2", *words, env={"LAUNCHER": launcher})

    def is_waiting():
        if states(slurm, job) not in (["PENDING"], ["RUNNING"]):
            wait_until_completed(slurm, job, tmp_path)
        return (tmp_path / "waiting").exists()

    wait_for(is_waiting, pause=0.5)
    # Now the limit is so near that SLURM sends the script's warning signal.
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    wait_for(lambda: any(tmp_path.glob("run/checkpoints/*")))
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    log = wait_until_completed(slurm, job, tmp_path)
    assert "stopped after iteration 5" in log
    assert "resuming after iteration 5" in log
    assert summary(tmp_path / "run")["ranks"] == 2
    assert has_unbroken_bits(tmp_path / "run")


@pytest.mark.parametrize("tasks", ["1-2", "1,3,5,7", "0,1,9"])
def test_a_job_array_runs_a_whole_study(slurm, tmp_path, tasks):
    (tmp_path / "study.toml").write_text(
        f"{CONFIG.read_text()}\n[study]\nseeds = 3\n[sweep]\nfaults.delay = [0, 1]"
    )
    words = ("study.toml", "--out", "study", *(f"--set={setting}" for setting in SMALL))
    job = submit(slurm, f"--array={tasks}", ROOT / "launch" / "slurm-array.sh", *words)
    wait_until_completed(slurm, job, tmp_path)
    assert (tmp_path / "study" / "trials.csv").read_text().count(",done,") == 6


def test_separate_worlds_are_refused_before_anything_is_written(slurm, tmp_path):
    done = slurm("srun", "--mpi=none", "--ntasks=2", "ddl-mpi", "run", *arguments("run"), status=2)
    assert "separate worlds" in done.stderr
    assert SRUN in done.stderr
    assert not (tmp_path / "run").exists()
    said = slurm("srun", "--mpi=none", "--ntasks=2", "ddl-mpi", "doctor", status=1).stdout
    assert said.count("separate worlds") == 1


def test_a_serial_step_of_a_parallel_job_runs(slurm, tmp_path):
    (tmp_path / "job.sh").write_text('#!/bin/sh\nexec ddl-mpi run "$@"\n')
    wait_until_completed(slurm, submit(slurm, "--ntasks=3", "job.sh", *arguments("run")), tmp_path)
    assert summary(tmp_path / "run")["ranks"] == 1


def test_commands_work_in_an_interactive_shell_and_so_does_a_launcher_in_it(slurm, tmp_path):
    lines = {"alone": "", "mpirun": "mpirun --bind-to none -n 2", "srun": f"{SRUN} -n 2"}
    (tmp_path / "typed.sh").write_text(
        "set -e\nexport SLURM_OVERLAP=1\nddl-mpi --version\n"
        + "".join(f"{start} ddl-mpi run {shlex.join(arguments(name))}\n" for name, start in lines.items())
    )
    # Only the first task has the terminal. The others read no commands, as in a real session.
    shell = f"{SRUN} -n 4 --pty bash -c 'if [ -t 0 ]; then bash typed.sh; exit $?; fi'"
    slurm("script", "--quiet", "--return", "--command", shell, "/dev/null")
    assert [summary(tmp_path / name)["ranks"] for name in lines] == [1, 2, 2]
