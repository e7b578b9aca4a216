"""Starting the program as a user would, and reaching its ranks."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

LAUNCHER_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 200


class Program:
    """`ddl-mpi` in a subprocess: alone, or under mpirun if `ranks` is given."""

    def __init__(self):
        self._started = []

    def start(self, *words, ranks=None, launcher_options=(), program=("-m", "ddl_mpi"), **options):
        command = [sys.executable, *program, *words]
        if ranks:
            mpirun = shutil.which("mpirun", path=PATH)
            assert mpirun, "these tests need mpirun; run `make install`"
            command = [mpirun, *launcher_options, "-n", ranks, *command]
        return self.start_command(*command, **options)

    def start_command(self, *command, env=None, **options):
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | LAUNCHER_SETTINGS | {"PATH": PATH} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self._started.append(process)
        return process

    def finish(self, process, status=0, timeout=TIMEOUT_SECONDS):
        try:
            stdout, stderr = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            kill_tree(process)
            raise TimeoutError(f"{process.args}\n{process.communicate(timeout=20)[1]}") from None
        assert status is None or process.returncode == status, f"{process.returncode}\n{stdout}\n{stderr}"
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def __call__(self, *words, status=0, **options):
        return self.finish(self.start(*words, **options), status)

    def command(self, *command, status=0, timeout=TIMEOUT_SECONDS, **options):
        """Any other program, with this environment's `ddl-mpi` and `mpirun` on its path."""
        return self.finish(self.start_command(*command, **options), status, timeout)

    def end_all(self):
        while self._started:
            kill_tree(self._started.pop())


def kill_tree(process):
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def ranks_of(process):
    """The processes that a launcher has started so far, by rank."""
    ranks = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            variables = child.environ()
            if rank := variables.get("OMPI_COMM_WORLD_RANK", variables.get("PMI_RANK")):
                ranks.setdefault(int(rank), child)
    return ranks


def wait_for(condition, process=None, pause=0.02):
    """The first true value of `condition`. It is an error if `process` ends before that."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert process is None or process.poll() is None, f"ended early: {process.communicate()}"
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(pause)
    return value
