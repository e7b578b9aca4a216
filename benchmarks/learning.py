"""Learning from six photographs on one core, beside SPAMS, scikit-learn, dictlearn and pooled K-SVD.

Peers get the pooled patches, shuffled, in the layout that they prefer. Every dictionary is scored by the
same OMP on held-out patches. Each learner has a process of its own, so that its peak memory shows.
"""

import resource
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import arguments, best_time, on_one_core, publish
from ddl_mpi import DistributedKSVD, sparse_encode
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pictures import read_picture
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse.statistics import unit_rows

ATOMS, SPARSITY, HELD_OUT = 256, 10, 2000
Learner = Callable[[], np.ndarray]


def photographs(data: Path | None) -> tuple[list[np.ndarray], np.ndarray]:
    """Each node's training patches, and the held-out ones. Pixels are in [0, 255]."""
    if data:
        pictures = [read_picture(path).pixels * 255 for path in sorted(data.glob("set12/*.png"))[-6:]]
    else:
        import skimage.data

        names = ("camera", "moon", "brick", "grass", "gravel", "coins")
        pictures = [getattr(skimage.data, name)()[:, :, None] for name in names]
    rng = np.random.default_rng(0)
    patches = [rng.permutation(extract_patches(picture, 8, 2)) for picture in pictures]
    return [part[HELD_OUT:] for part in patches], np.concatenate([part[:HELD_OUT] for part in patches])


def ours(parts: list[np.ndarray], **options: Any) -> Learner:
    learner = DistributedKSVD(n_components=ATOMS, n_nonzero_coefs=SPARSITY, random_state=0, **options)
    return lambda: learner.fit(parts).components_


def pooled(parts: list[np.ndarray]) -> np.ndarray:
    return np.random.default_rng(0).permutation(np.concatenate(parts))


def spams_online(parts: list[np.ndarray]) -> Learner:
    import spams

    columns = pooled(parts).T
    options = {"mode": 3, "lambda1": SPARSITY, "iter": 1500, "batchsize": 512, "numThreads": 1}
    return lambda: spams.trainDL(columns, K=ATOMS, verbose=False, **options).T


def scikit_learn(parts: list[np.ndarray]) -> Learner:
    from sklearn.decomposition import MiniBatchDictionaryLearning

    # It learns with an L1 penalty only. This one leaves about ten coefficients per patch.
    learner = MiniBatchDictionaryLearning(ATOMS, alpha=25, batch_size=512, max_iter=1, random_state=0)
    samples = pooled(parts)[:30_000]
    return lambda: learner.fit(samples).components_


def dictlearn_aksvd(parts: list[np.ndarray]) -> Learner:
    from dictlearn import DictionaryLearning

    learner = DictionaryLearning(ATOMS, n_nonzero_coefs=SPARSITY, max_iter=8, random_state=0)
    samples = pooled(parts)[:12_000]
    return lambda: learner.fit(samples).components_


def measure(
    make: Callable[..., Learner], data: Path | None, repeats: int, options: dict[str, Any]
) -> dict[str, Any]:
    warnings.simplefilter("ignore")
    parts, held_out = photographs(data)
    learner = make(parts, **options)
    with coding_threads(1):
        seconds, atoms = best_time(learner, repeats)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    atoms = unit_rows(np.ascontiguousarray(atoms, np.float32))
    residuals = held_out - sparse_encode(held_out, atoms, n_nonzero_coefs=SPARSITY) @ atoms
    return {"seconds": seconds, "held-out RMSE": float(np.sqrt(np.mean(residuals**2))), "peak MB": megabytes}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument(
        "--skip-slow", action="store_true", help="leave out K-SVD, scikit-learn and dictlearn"
    )
    args = parser.parse_args()
    on_one_core()

    def alone(make: Callable[..., Learner], repeats: int = 1, **options: Any) -> dict[str, Any]:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(measure, make, args.data, repeats, options).result()

    rows = {"SPAMS trainDL, 1,500 x 512": alone(spams_online, 2), "block-admm, defaults": alone(ours, 4)}
    spams = rows["SPAMS trainDL, 1,500 x 512"]
    for iterations in range(8, 101):
        row = alone(ours, 4, max_iter=iterations)
        if row["held-out RMSE"] <= spams["held-out RMSE"]:
            rows[f"block-admm, to SPAMS's error ({iterations} iterations)"] = row
            break
    if not args.skip_slow:
        rows["pooled K-SVD, 20 iterations"] = alone(ours, method="ksvd", max_iter=20)
        rows["scikit-learn, 30,000 patches"] = alone(scikit_learn)
        rows["dictlearn AK-SVD, 12,000 patches"] = alone(dictlearn_aksvd)
    table = [
        {"learner": name, **row, "x SPAMS": spams["seconds"] / row["seconds"]} for name, row in rows.items()
    ]
    publish("learning", table)


if __name__ == "__main__":
    main()
