"""Kills at random moments, with and without ULFM, and what checkpoints cost."""

import json
import random
import tempfile
import time
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path
from unittest.mock import patch

import numpy as np
import psutil

from benchmarks.common import arguments, publish
from benchmarks.program import ROOT, Program, ranks_of, wait_for
from ddl_mpi.config.parsing import load_config
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.learning import learn
from ddl_mpi.storage.dictionaries import load_dictionary
from ddl_mpi.training.checkpoints import Checkpoints

CONFIG = ROOT / "configs" / "synthetic.toml"
SMALL = ("network.nodes=8", "network.topology=ring")
ULFM_RANKS = 4


def start(ddl, folder, settings, **options):
    return ddl.start("run", CONFIG, "--out", folder, *(f"--set={setting}" for setting in settings), **options)


def kill_and_resume(ddl, folder, draw, ranks, in_write, resume_ranks=None):
    """Whether the kill left a file half written, and whether resuming gives the unbroken run's bits."""
    settings = [*SMALL, "faults.link_loss=0.1", "checkpoint.seconds=0.02"]
    job = start(ddl, folder, [*settings, "iterations=1000000"], ranks=ranks)
    wait_for(folder.exists, job)
    victims = list(ranks_of(job).values()) if ranks else [psutil.Process(job.pid)]
    time.sleep(draw.uniform(0, 1))
    if in_write:
        wait_for(lambda: any(folder.glob("checkpoints/.partial-*")), job, pause=0.0005)
    for victim in victims:
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    assert ddl.finish(job, status=None).returncode
    was_in_write = any(folder.rglob(".partial-*"))

    saved = [int(path.stem.split("-")[1]) for path in folder.glob("checkpoints/iteration-*.h5")]
    settings.append(f"iterations={max(saved, default=0) + 10}")
    config = load_config(CONFIG, settings)
    if resume_ranks:
        words = (f"--set={setting}" for setting in settings)
        ddl("run", CONFIG, "--out", folder, "--resume", *words, ranks=resume_ranks)
    else:
        with redirect_stderr(StringIO()):
            learn(config, folder=RunFolder(folder, resume=True))
    return was_in_write, np.array_equal(load_dictionary(folder)[0], learn(config).model)


def kills(ddl, scratch, draw, count):
    outcomes = [
        kill_and_resume(ddl, scratch / f"kill-{n}", draw, (None, 2, 3)[n % 3], n % 2, None if n % 5 else 2)
        for n in range(count)
    ]
    in_write, same = map(sum, zip(*outcomes, strict=True))
    return {"trial": "kill -9, then resume", "runs": count, "good": same, "note": f"{in_write} in a write"}


def ulfm_run(ddl, folder, victim=None, delay=0.0):
    """The status, the summary if there is one, and the seconds from the end of MPI_Init to the job's."""
    options = {"ranks": ULFM_RANKS, "launcher_options": ("--with-ft", "ulfm")}
    job = start(ddl, folder, [*SMALL, "iterations=300", "checkpoint.seconds=0.2"], **options)
    rank = wait_for(lambda: ranks_of(job).get(victim or 0), job)
    # NumPy is the first large import after MPI has started.
    wait_for(lambda: "numpy" in Path(f"/proc/{rank.pid}/maps").read_text(), job)
    began = time.monotonic()
    if victim is not None:
        time.sleep(delay)
        with suppress(psutil.NoSuchProcess):
            rank.kill()
    try:
        status = ddl.finish(job, status=None, timeout=90).returncode
    except TimeoutError:
        status = "hung"
    summary = folder / "summary.json"
    return status, json.loads(summary.read_text()) if summary.exists() else {}, time.monotonic() - began


def deaths(ddl, scratch, draw, count):
    _, whole, seconds = ulfm_run(ddl, scratch / "whole")
    recoveries, runs, late = [], 0, 0
    while runs < count:
        victim = runs % ULFM_RANKS
        status, summary, _ = ulfm_run(ddl, scratch / f"death-{runs}-{late}", victim, draw.uniform(0, seconds))
        if status == 0 and summary.get("lost_nodes") == []:
            late += 1  # the work was done before the kill, so this run proves nothing
            continue
        runs += 1
        if status == 0 and summary.get("converged") and summary["lost_nodes"] == [2 * victim, 2 * victim + 1]:
            recoveries.append(summary["recovery"])
        else:
            print(f"rank {victim} killed: status {status}, lost nodes {summary.get('lost_nodes')}")
    note = f"recovery {np.mean(recoveries):.1%} against {whole['recovery']:.1%}; {late} late kills redrawn"
    return {"trial": "one rank killed under ULFM", "runs": count, "good": len(recoveries), "note": note}


def cost(folder, name, settings):
    """The time inside `Checkpoints.save` with the default settings, as a share of the run's."""
    save, seconds = Checkpoints.save, []

    def timed(*given):
        began = time.perf_counter()
        save(*given)
        seconds.append(time.perf_counter() - began)

    began = time.perf_counter()
    with patch.object(Checkpoints, "save", timed):
        learn(load_config(CONFIG, settings), folder=RunFolder(folder))
    total = time.perf_counter() - began
    return {
        "run": name,
        "seconds": total,
        "checkpoint MB": max(path.stat().st_size for path in folder.glob("checkpoints/*")) / 1e6,
        "saving seconds": sum(seconds),
        "share of the run, %": 100 * sum(seconds) / total,
        "share of a minute, %": 100 * max(seconds) / 60,
    }


def main():
    parser = arguments(__doc__)
    parser.add_argument("--kills", type=int, default=12)
    parser.add_argument("--deaths", type=int, default=8)
    args, draw, ddl = parser.parse_args(), random.Random(0), Program()
    patches = ["data.features=64", "model.atoms=256", "model.sparsity=10", "data.samples=10000"]
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        learn(load_config(CONFIG, [*SMALL, "faults.link_loss=0.1", "iterations=30"]))  # compiles the kernels
        costs = [cost(scratch / "a", "Experiment 1", []), cost(scratch / "b", "30 nodes, 256 x 64", patches)]
        publish("checkpoint_cost", costs)
        trials = ((kills, args.kills), (deaths, args.deaths))
        try:
            publish("resilience", [trial(ddl, scratch, draw, count) for trial, count in trials if count])
        finally:
            ddl.end_all()


if __name__ == "__main__":
    main()
