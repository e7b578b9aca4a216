"""Every feature through the command, Python and mpirun: on a tiny input, a usual one and ten times that.

A command's time is its whole process, with start-up and files. Python's is a second call, on arrays.
"""

import itertools
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import skimage.data
from PIL import Image
from sklearn.datasets import make_classification

import ddl_mpi
from benchmarks.common import arguments, best_time, measure_command, mpirun, publish
from ddl_mpi.storage.dictionaries import save_dictionary

PROGRAM = [sys.executable, "-m", "ddl_mpi"]
SCALES = {"tiny": 0.02, "usual": 1, "10x": 10}
# Keys of a config, and the same as parameters.
LEARNERS: dict[str, tuple[list[str], dict[str, Any]]] = {
    "run": ([], {}),
    "run, walk": (["method.name=walk"], {"method": "walk"}),
    "run, lasso": (["model.coder=lasso"], {"coder": "lasso"}),
    "run, secure sums": (
        ["privacy.secure_sums=true"],
        {"method": "block-tree", "settings": {"privacy.secure_sums": True}},
    ),
    "run, epsilon": (["privacy.epsilon=1"], {"method": "block-tree", "settings": {"privacy.epsilon": 1}}),
}
_fresh = itertools.count()


class Job(NamedTuple):
    feature: str
    size: str
    words: list[Any]
    suffix: str = ""
    """Of the output."""
    call: Callable[[], Any] | None = None
    has_ranks: bool = True


def table_jobs(folder: Path, scale: float) -> Iterator[Job]:
    count = round(20_000 * scale)
    samples, labels = make_classification(count, 48, n_informative=20, n_classes=5, random_state=0)
    table, labelled, size = folder / "table.csv", folder / "labelled", f"{count:,} x 48"
    pd.DataFrame(samples).add_prefix("x").assign(kind=labels).to_csv(table, index=False, float_format="%.6g")
    measure_command([*PROGRAM, "shard", table, "--label", "kind", "--nodes", 4, "--hash", "--out", labelled])
    (folder / "run.toml").write_text('[data]\npath = "labelled"\n')
    learner = ddl_mpi.DistributedKSVD(n_nodes=4).fit(samples)
    save_dictionary(folder / "atoms.h5", learner.components_, sparsity=8)
    yield Job("shard", size, ["shard", table, "--ignore", "kind", "--nodes", 4], has_ranks=False)
    for feature, (keys, options) in LEARNERS.items():
        fit = partial(ddl_mpi.DistributedKSVD(n_nodes=4, **options).fit, samples)
        yield Job(feature, size, ["run", folder / "run.toml", *(f"--set={key}" for key in keys)], call=fit)
    measure_command([*PROGRAM, "run", folder / "run.toml", "--out", folder / "run"])
    yield Job(
        "update",
        size,
        ["update", folder / "run", labelled],
        call=partial(deepcopy(learner).partial_fit, samples),
    )
    words = ["encode", table, "--ignore", "kind", "--dictionary", folder / "atoms.h5"]
    yield Job("encode", size, words, ".npz", partial(learner.transform, samples), False)
    yield Job("encode, packed", size, words, ".bits", partial(learner.compress, samples), False)
    classifier = ddl_mpi.LocalityADLClassifier()
    yield Job(
        "classify fit", size, ["classify", "fit", labelled], call=partial(classifier.fit, samples, labels)
    )
    classifier.save(folder / "classifier.h5")
    words = ["classify", "predict", table, "--ignore", "kind", "--model", folder / "classifier.h5"]
    yield Job("classify predict", size, words, ".csv", partial(classifier.predict, samples), False)


def picture_jobs(folder: Path, scale: float) -> Iterator[Job]:
    side, rng = round(400 * scale**0.5), np.random.default_rng(0)
    photographs = [
        Image.fromarray(photo).resize((side, side))
        for photo in (skimage.data.chelsea(), skimage.data.rocket(), skimage.data.coffee())
    ]
    clean, *sites = map(np.asarray, photographs)
    soft = np.asarray(photographs[0].reduce(4).resize((side, side)))
    left = np.arange(side)[:, None] < side // 2
    pictures = {
        "noisy": np.clip(clean + rng.normal(0, 15, clean.shape), 0, 255).astype(np.uint8),
        "mask": np.uint8(255) * (rng.random((side, side)) < 0.5),
        "near": np.where(left, clean, soft),
        "far": np.where(left, soft, clean),
        "clean": clean,
        "one": sites[0],
        "two": sites[1],
    }
    noisy, mask, near, far, whole, one, two = paths = [folder / f"{name}.png" for name in pictures]
    for path, pixels in zip(paths, pictures.values(), strict=True):
        Image.fromarray(pixels).save(path)
    size = f"{side} x {side}"
    words = ["inpaint", whole, "--mask", mask, "--train", one, two]
    yield Job("inpaint", size, words, ".png", lambda: ddl_mpi.inpaint(clean, pictures["mask"], sites))
    yield Job("denoise", size, ["denoise", noisy], ".png", lambda: ddl_mpi.denoise(pictures["noisy"]))
    yield Job(
        "fuse", size, ["fuse", near, far], ".png", lambda: ddl_mpi.fuse([pictures["near"], pictures["far"]])
    )


def study_jobs(folder: Path, scale: float) -> Iterator[Job]:
    seeds, nodes, config = max(1, round(5 * scale**0.5)), max(2, round(30 * scale)), folder / "study.toml"
    data = '[data]\nsource = "synthetic"\n'
    config.write_text(f"[study]\nseeds = {seeds}\n[sweep]\nfaults.link_loss = [0, 0.2]\n{data}")
    yield Job("study", f"{2 * seeds} trials", ["study", config])
    (folder / "one.toml").write_text(f'[network]\ntopology = "random"\nnodes = {nodes}\n{data}')
    measure_command([*PROGRAM, "run", folder / "one.toml", "--out", folder / "one"])
    yield Job("report", f"{nodes} nodes", ["report", folder / "one"], has_ranks=False)


def measure(job: Job, folder: Path, is_first: bool) -> dict[str, Any]:
    def command(*launcher: str) -> tuple[float, float]:
        return measure_command(
            [*launcher, *PROGRAM, *job.words, "--out", folder / f"out-{next(_fresh)}{job.suffix}"]
        )

    row: dict[str, Any] = {"feature": job.feature, "size": job.size}
    if is_first:  # compiles whatever is not cached yet
        command()
        best_time(job.call or (lambda: None), 1)
    row["command s"], row["peak MB"] = command()
    if job.feature == "inpaint":
        row["one core s"] = command("taskset", "-c", str(max(os.sched_getaffinity(0))))[0]
    if job.call:
        row["Python s"] = best_time(job.call, 1)[0]
    if job.has_ranks:
        row["mpirun -n 2 s"] = command(*mpirun(2))[0]
    return row


def start_up() -> list[dict[str, Any]]:
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "import ddl_mpi": [sys.executable, "-c", "import ddl_mpi"],
        "ddl-mpi --help": [*PROGRAM, "--help"],
        "ddl-mpi run --help": [*PROGRAM, "run", "--help"],
        "ddl-mpi shard --help": [*PROGRAM, "shard", "--help"],
        "ddl-mpi inpaint --help": [*PROGRAM, "inpaint", "--help"],
    }
    return [
        {"command": name, "seconds": min(measure_command(words)[0] for _ in range(5))}
        for name, words in commands.items()
    ]


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--scales", nargs="+", choices=SCALES, default=list(SCALES))
    scales = parser.parse_args().scales
    publish("start-up", start_up())
    rows = []
    for scale in scales:
        with tempfile.TemporaryDirectory() as name:
            for jobs in (table_jobs, picture_jobs, study_jobs):
                rows += [
                    measure(job, Path(name), scale == scales[0]) for job in jobs(Path(name), SCALES[scale])
                ]
    publish("interfaces", sorted(rows, key=lambda row: row["feature"]))


if __name__ == "__main__":
    main()
