"""Compare every method's dictionary, rounds and bytes between two commits: the check for a refactoring.

    python -m benchmarks.compare_commits BASE [OTHER] [--cases PATTERN]

BASE and OTHER are git revisions, and OTHER defaults to the working tree. Any difference gives exit status 1.
The cases use only documented names, so they run on any release.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).parents[1]
BLOCK_METHODS = ("block-admm", "block-tree", "block-push", "walk")
OTHER_METHODS = ("atom-admm", "cloud-ksvd", "diffusion", "ksvd", "mod", "local")
FAULTS = {
    "faults.link_loss": 0.2,
    "faults.delay": 1,
    "faults.leave": 1,
    "faults.leave_at": 8,
    "faults.join": 1,
    "faults.join_at": 60,
}
# For each variant: the kind of data, and the estimator's parameters.
BLOCK_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "default": ("planted", {}),
    "short": ("planted", {"max_iter": 4}),
    "units": ("units", {}),
    "disjoint": ("disjoint", {}),
    "smooth": ("smooth", {"n_nonzero_coefs": 4}),
    "lasso": ("planted", {"coder": "lasso"}),
    "lasso-alpha-missing": ("missing", {"coder": "lasso", "alpha": 0.05, "allow_missing": True}),
    "positive": ("positive", {"positive": True}),
    "unmixing": ("spectra", {"n_components": 3, "coder": "lasso", "positive": True}),
    "missing": ("missing", {"allow_missing": True}),
    "faults": ("planted", {"settings": FAULTS}),
    "plain-steps": ("planted", {"settings": {"method.renewal": False, "method.conditioning": False}}),
    "stream": ("stream", {}),
}
PRIVACY_VARIANTS: dict[str, tuple[str, dict[str, Any]]] = {
    "secure-sums": ("planted", {"settings": {"privacy.secure_sums": True}}),
    "secure-sums-faults": (
        "planted",
        {"settings": {"privacy.secure_sums": True, "privacy.colluders": 1} | FAULTS},
    ),
    "epsilon": ("planted", {"settings": {"privacy.epsilon": 20}}),
}


def list_cases() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each case's name, kind of data, and parameters."""
    for method in BLOCK_METHODS:
        variants = BLOCK_VARIANTS | (PRIVACY_VARIANTS if method == "block-tree" else {})
        for variant, (kind, parameters) in variants.items():
            yield f"{method}/{variant}", kind, {"method": method} | parameters
    yield "block-admm/mobile", "planted", {"topology": "mobile"}
    yield "block-push/directed", "planted", {"method": "block-push", "settings": {"network.directed": True}}
    for method in OTHER_METHODS:
        yield f"{method}/default", "planted", {"method": method, "max_iter": 3}
    yield (
        "diffusion/renewal",
        "planted",
        {"method": "diffusion", "max_iter": 16, "settings": {"method.renewal": True}},
    )


def make_shards(kind: str, node_count: int = 6, sample_count: int = 400) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    shape = node_count, sample_count
    if kind == "spectra":
        return list(rng.dirichlet([0.2] * 3, shape) @ rng.random((3, 16)))
    if kind == "smooth":
        return list(rng.standard_normal((*shape, 16)).cumsum(axis=2) * rng.lognormal(size=(*shape, 1)))
    atoms = rng.standard_normal((24, 16)) * (np.geomspace(1, 100, 16) if kind == "units" else 1)
    support = rng.random((*shape, 4 if kind == "disjoint" else 24)).argsort(axis=2)[..., :2]
    support += 4 * np.arange(node_count)[:, None, None] * (kind == "disjoint")
    codes = rng.uniform(-1, 1, support.shape)
    if kind == "positive":
        atoms, codes = np.abs(atoms), np.abs(codes)
    samples = np.einsum("kns,knsf->knf", codes, atoms[support]) + 0.02 * rng.standard_normal((*shape, 16))
    return list(np.where(rng.random(samples.shape) < 0.2 * (kind == "missing"), np.nan, samples))


def measure_cases(pattern: str) -> dict[str, dict[str, Any]]:
    from ddl_mpi import DistributedKSVD

    warnings.simplefilter("ignore")
    results = {}
    for name, kind, parameters in list_cases():
        if re.search(pattern, name):
            os.urandom = np.random.default_rng(0).bytes  # keys and noise would differ in every run
            shards = make_shards(kind)
            model = DistributedKSVD(**{"n_components": 24, "n_nonzero_coefs": 2} | parameters).fit(shards)
            if kind == "stream":
                model.partial_fit([shard[:150] for shard in shards])
            digest = hashlib.sha256(model.components_.tobytes()).hexdigest()[:12]
            results[name] = {"dictionary": digest} | {
                key: model.summary_[key] for key in ("iterations", "rounds", "bytes_sent")
            }
    return results


def export_revision(revision: str) -> Path:
    """The directory is kept, and its compiled kernels with it."""
    commit = subprocess.check_output(["git", "rev-parse", "--short", revision], cwd=ROOT, text=True).strip()
    directory = ROOT / "build" / "revisions" / commit
    if not directory.exists():
        archive = subprocess.check_output(["git", "archive", commit, "ddl_mpi"], cwd=ROOT)
        directory.mkdir(parents=True)
        subprocess.run(["tar", "-x"], input=archive, cwd=directory, check=True)
    return directory


def start_measurement(source_directory: Path, pattern: str) -> subprocess.Popen[str]:
    environment = os.environ | {"PYTHONPATH": str(source_directory), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", __file__, "--measure", "--cases", pattern]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base", nargs="?", default="HEAD")
    parser.add_argument("other", nargs="?")
    parser.add_argument("--cases", default="", metavar="PATTERN", help="a regular expression for case names")
    parser.add_argument("--measure", action="store_true", help="print the importable package's results")
    args = parser.parse_args()
    if args.measure:
        print(json.dumps(measure_cases(args.cases)))
        return 0
    directories = export_revision(args.base), export_revision(args.other) if args.other else ROOT
    processes = [start_measurement(directory, args.cases) for directory in directories]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        return 2
    base, other = map(json.loads, outputs)
    different = [name for name in base if base[name] != other[name]]
    for name in different:
        changes = (
            f"{key} {value} -> {other[name][key]}"
            for key, value in base[name].items()
            if value != other[name][key]
        )
        print(f"{name}: {', '.join(changes)}")
    print(f"{len(base) - len(different)} of {len(base)} cases are identical")
    return int(bool(different) or not base)


if __name__ == "__main__":
    sys.exit(main())
