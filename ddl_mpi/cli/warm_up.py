"""Compiling every kernel in advance, by running each feature on tiny inputs."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from multiprocessing import get_context

import numpy as np

import ddl_mpi
from ddl_mpi.config.parsing import parse_assignments, parse_config
from ddl_mpi.config.schema import Config
from ddl_mpi.consensus.admm import AdmmAverage
from ddl_mpi.methods import METHODS
from ddl_mpi.runs.job import connect
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.sources import arrays_or_files
from ddl_mpi.runtime.threads import usable_cores
from ddl_mpi.runtime.world import Transfer, World

_MOST_PROCESSES = 4
_PRECISIONS = np.float32, np.float64
_FAULTS = (
    "faults.link_loss=0.1 faults.delay=1 faults.sleep=0.1 faults.bits=8 faults.leave=1 faults.leave_at=1"
)


class _Framing(World):
    """One process whose messages take the path of those between ranks."""

    def link(self, sources: Sequence[int], targets: Sequence[int]) -> Transfer:
        return lambda *_: None


def _samples(dtype: type = np.float64) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((800, 8)).astype(dtype)


def _learn(keys: str, samples: np.ndarray) -> None:
    config = parse_config(parse_assignments(f"model.atoms=10 model.sparsity=2 {keys}".split()))
    learn(config, arrays_or_files(np.split(samples, 4), config.data.allow_missing), _Framing())


def _coding() -> None:
    for dtype, algorithm in product(_PRECISIONS, ("omp", "lasso")):
        samples = _samples(dtype)
        ddl_mpi.sparse_encode(samples, samples[:10], algorithm=algorithm)
    model = ddl_mpi.DistributedKSVD(10, 2, max_iter=1).fit(_samples())
    for dtype in _PRECISIONS:
        model.transform(_samples(dtype))


def _block_learners() -> None:
    for dtype, keys in product(_PRECISIONS, ("", _FAULTS, "model.coder=lasso", "data.allow_missing=true")):
        samples = _samples(dtype)
        samples[0, 0] = np.nan if "allow_missing" in keys else 1
        _learn(f"iterations=11 {keys}", samples)
    _learn("iterations=1 network.topology=mobile", _samples())
    for keys in ("privacy.secure_sums=true", "privacy.epsilon=1"):
        _learn(f"iterations=6 method.name=block-tree {keys}", _samples())


def _other_methods() -> None:
    for method in METHODS:
        _learn(f"iterations=1 tolerance=1 method.name={method}", _samples())
    for method, keys in product(("atom-admm", "cloud-ksvd", "diffusion"), ("double", "single")):
        lean = f"method.precision={keys} method.bits=8 method.renewal=true"
        _learn(f"iterations=6 tolerance=1 method.name={method} {lean}", _samples())


def _pictures() -> None:
    random = np.random.default_rng(0)
    for channels in (1, 3):
        one, other = random.integers(256, size=(2, 80, 80, channels), dtype=np.uint8)
        mask = random.random(one.shape[:2]) < 0.3
        mask[20:44, 20:44] = True
        ddl_mpi.inpaint(one, mask, [other], atoms=32)
        ddl_mpi.denoise(one, sigma=10, atoms=32)
        for rule in ("focus", "codes"):
            ddl_mpi.fuse([one, other], rule=rule, atoms=32)


def _classifier() -> None:
    for dtype, form in product(_PRECISIONS, ("banks", "paper")):
        samples = _samples(dtype)
        ddl_mpi.LocalityADLClassifier(form=form).fit(samples, samples[:, 0] > 0).predict(samples)
    AdmmAverage(connect(Config(), 2, World()).neighbourhood, 1, 1).run(1)  # as across nodes


FEATURES: dict[str, Callable[[], None]] = {
    "the block learners": _block_learners,
    "the picture tools": _pictures,
    "sparse coding": _coding,
    "the other methods": _other_methods,
    "the classifier": _classifier,
}


def _quietly(feature: str) -> str:
    logging.getLogger("ddl_mpi").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    FEATURES[feature]()
    return feature


def compile_all() -> Iterator[str]:
    """Yields each feature once its kernels are in the cache."""
    with ProcessPoolExecutor(min(usable_cores(), _MOST_PROCESSES), get_context("spawn")) as pool:
        for done in as_completed(pool.submit(_quietly, feature) for feature in FEATURES):
            yield done.result()
