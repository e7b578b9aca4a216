"""Write one file of every stored format with the installed ddl-mpi, into the archive that the tests read.

Run it once per release, from a checkout of that release: `python write_archive.py DIRECTORY`.
It uses only documented commands and names. `expected.npz` holds what the release read from its own files.
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import ddl_mpi
from ddl_mpi.network.recording import read_messages

ITERATION_COUNT = 23
RUN_CONFIG = "[model]\natoms = 10\nsparsity = 2\n"
METHOD_NAMES = (
    "block-admm", "block-tree", "block-push", "walk", "atom-admm", "cloud-ksvd", "diffusion", "ksvd", "mod",
    "local",
)  # fmt: skip
RUN_KEYS = {name: [f"method.name={name}"] for name in METHOD_NAMES} | {
    "secure-sums": ["privacy.secure_sums=true"],
    "lasso": ["model.coder=lasso"],
    "faults": ["faults.link_loss=0.2", "faults.delay=1", "faults.bits=8"],
    "renewal": ["method.name=diffusion", "method.renewal=true"],
    "printed": ["method.name=atom-admm", "method.form=printed", "method.rounds=5"],
}
CLASSIFIER_KEYS = {"classifier": [], "secure-classifier": ["privacy.secure_sums=true"]}
STUDY_CONFIG = f"""iterations = 6
[study]
seeds = 2
[sweep]
method.name = ["block-admm", "diffusion"]
[network]
nodes = 4
[data]
source = "synthetic"
features = 8
samples = 200
{RUN_CONFIG}"""


def run_command(*words, keys=(), statuses=(0, 1), is_stopped=False):
    options = [word for key in keys for word in ("--set", key)]
    environment = os.environ | ({"DDL_MPI_STOP_FILE": "run.toml"} if is_stopped else {})
    status = subprocess.run([sys.executable, "-m", "ddl_mpi", *words, *options], env=environment).returncode
    assert status in ((75,) if is_stopped else statuses), f"{words} exited with {status}"


def write_inputs(rng):
    atoms = rng.standard_normal((10, 8))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    support = rng.random((1200, len(atoms))).argsort(axis=1)[:, :2]
    samples = np.einsum("ns,nsf->nf", rng.uniform(-1, 1, support.shape), atoms[support]).astype(np.float32)
    labels = np.array(["low", "middle", "high"])[np.digitize(samples[:, 0], [-0.1, 0.1])]
    table = pd.DataFrame(samples).add_prefix("x").assign(label=labels)
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/site-{node}.csv" for node in range(4)]
        for node, path in enumerate(paths):
            table[node::4].to_csv(path, index=False)
        with chdir(directory):
            run_command("shard", *(Path(path).name for path in paths), "--out", "shards")
        Path(directory, "shards").move("shards")
    Path("run.toml").write_text(RUN_CONFIG)
    Path("study.toml").write_text(STUDY_CONFIG)
    return atoms, samples[:40], labels[:40]


def write_runs():
    for name, keys in RUN_KEYS.items():
        run_command("run", "run.toml", "--out", name, keys=[*keys, f"iterations={ITERATION_COUNT}"])
    # These cannot be lengthened once they have finished, so they are stopped after their third iteration.
    for attempt in range(3):
        resume = ["--resume"] * bool(attempt)
        run_command(
            "run", "run.toml", "--out", "epsilon", *resume, keys=["privacy.epsilon=50"], is_stopped=True
        )
    for name, keys in CLASSIFIER_KEYS.items():
        keys = [*keys, "method.n_components=40"]
        run_command("classify", "fit", "shards", "--out", name, keys=keys)
        run_command("classify", "fit", "shards", "--out", f"stopped-{name}", keys=keys, is_stopped=True)
    run_command("run", "run.toml", "--out", "recorded", keys=["iterations=2", "record=messages"])
    run_command("study", "study.toml", "--out", "study", "--jobs", "1")


def write_files():
    true_atoms, samples, labels = write_inputs(np.random.default_rng(0))
    write_runs()
    model = ddl_mpi.DistributedKSVD(10, 2).fit("shards")
    model.save("dictionary.h5")
    table = pd.DataFrame(samples).add_prefix("x")
    Path("codes.bits").write_bytes(packed := model.compress(table).packed)
    messages = list(read_messages("messages/rank-0-part-1.h5"))
    expected = {
        "true_atoms": true_atoms,
        "samples": samples,
        "components": model.components_,
        "codes": model.transform(table),
        "decompressed": model.decompress(packed),
        "message_headers": [message[:5] for message in messages],
        "message_values": np.concatenate([message.values for message in messages], dtype=np.float64),
    }
    for form in ("banks", "paper"):
        ddl_mpi.LocalityADLClassifier(40, form=form).fit(table, labels).save(f"{form}-classifier.h5")
    for name in ("banks-classifier.h5", "paper-classifier.h5", *CLASSIFIER_KEYS):
        classifier = ddl_mpi.LocalityADLClassifier.load(name)
        expected[f"{name} scores"] = classifier.decision_function(table)
        if name != "secure-classifier":
            expected[f"{name} probabilities"] = classifier.predict_proba(table)
    np.savez("expected.npz", **expected)


def clear_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main():
    archive_path = Path(sys.argv[1], f"{ddl_mpi.__version__}.tar.xz").absolute()
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_files()
        with tarfile.open(archive_path, "x:xz") as archive:
            archive.add(".", filter=clear_owner)


if __name__ == "__main__":
    main()
