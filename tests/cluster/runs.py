"""A small run, and methods that meet their fate at a known iteration."""

import json
import os
import signal
import time
from pathlib import Path

import numpy as np

from ddl_mpi.config.parsing import load_config
from ddl_mpi.methods.block_admm import BlockAdmm
from ddl_mpi.runs.learning import learn
from ddl_mpi.runtime import launcher, stop_signal
from ddl_mpi.storage.dictionaries import load_dictionary
from tests.program import ROOT

CONFIG = ROOT / "configs" / "synthetic.toml"
SMALL = ("network.nodes=4", "network.topology=ring", "data.samples=300", "iterations=12")
FATEFUL_ITERATION = 5
IMPORTABLE = {"PYTHONPATH": str(ROOT)}
WAITING, DYING = (f"method.name={__name__}:{name}" for name in ("Waiting", "Dying"))


class Waiting(BlockAdmm):
    """Says that it is ready for SIGUSR1, in a file in the current folder, and waits for it."""

    def step(self, iteration):
        if iteration + 1 == FATEFUL_ITERATION:
            Path("waiting").touch()
            while not stop_signal.received():
                time.sleep(0.02)
        super().step(iteration)


class Dying(BlockAdmm):
    """The ranks in VICTIMS are killed, two iterations apart."""

    def step(self, iteration):
        for turn, victim in enumerate(os.environ.get("VICTIMS", "").split()):
            if iteration + 1 == FATEFUL_ITERATION + 2 * turn and launcher.launch().rank == int(victim):
                os.kill(os.getpid(), signal.SIGKILL)
        super().step(iteration)


def arguments(folder, *settings):
    """What follows `ddl-mpi run`."""
    return [str(CONFIG), "--out", str(folder), *(f"--set={setting}" for setting in (*SMALL, *settings))]


def config(*settings):
    return load_config(CONFIG, [*SMALL, *settings])


def has_unbroken_bits(folder, *settings):
    return np.array_equal(load_dictionary(folder)[0], learn(config(*settings)).model)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
