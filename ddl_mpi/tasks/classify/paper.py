"""The paper's form: codes by K-SVD on a stacked problem, alternating with a closed form for Omega.

The equations are reconstructed; see docs/methods.md. With W's rows scaled to sum to 1, sample i solves

    min |[Omega y_i; sqrt(alpha) sum_j W_ij x_j] - [I; sqrt(alpha) R] x_i|^2 with at most T0 non-zeros.
"""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from ddl_mpi.errors import InputError
from ddl_mpi.readers.samples import spans
from ddl_mpi.sparse.omp import omp
from ddl_mpi.sparse.sweep import Sweep
from ddl_mpi.tasks.classify.graph import halves, members_by_class, neighbour_graph
from ddl_mpi.tasks.classify.model import HardBank, unit
from ddl_mpi.tasks.classify.ridge import RidgeSums, solve_ridge
from ddl_mpi.tasks.classify.settings import Settings

_POWER_STEPS = 4


def start_codes(rows: np.ndarray, labels: np.ndarray, atoms: int) -> np.ndarray:
    """Each class has its share of the atoms, and each atom marks one cluster of its class.

    With the label matrix alone, a class's atoms would stay equal, and the classifier linear.
    """
    codes = np.zeros((len(rows), atoms), np.float32)
    classes = members_by_class(labels)
    for members, own in zip(classes, np.array_split(np.arange(atoms), len(classes)), strict=True):
        clusters = [members]
        while len(clusters) < min(len(own), len(members)):
            clusters.sort(key=len)
            clusters += halves(rows, clusters.pop())
        for atom, cluster in zip(own, clusters, strict=False):
            codes[cluster, atom] = 1
    return codes


def stacked_ksvd(
    analysed: np.ndarray, nearby: np.ndarray, r: np.ndarray, alpha: float, sparsity: int, update_r: bool
) -> tuple[np.ndarray, np.ndarray]:
    """New codes and a new R, from Omega Y and each sample's mean of its neighbours' codes."""
    atoms, root = len(r), np.float32(np.sqrt(alpha))
    stacked = np.hstack([analysed, root * nearby])
    dictionary = np.hstack([np.eye(atoms, dtype=np.float32), root * r])
    lengths = np.linalg.norm(dictionary, axis=1)
    dictionary /= lengths[:, None]
    found = omp(stacked, dictionary, sparsity)
    codes = found.to_csr(atoms).toarray()
    if update_r and alpha:
        stacked -= found.reconstruct(dictionary)
        sweep = Sweep(found, stacked, atoms)
        for index, atom in enumerate(dictionary):
            restricted = sweep.release(index, atom)
            for _ in range(_POWER_STEPS):  # towards the top singular vector
                pulled = (restricted @ atom) @ restricted
                if length := np.linalg.norm(pulled):
                    atom[:] = pulled / length
            sweep.refit(index, atom)
            codes[codes[:, index] != 0, index] = restricted @ atom
        r = dictionary[:, atoms:] * (lengths[:, None] / root)
    return codes / lengths, r


def paper_bank(rows: np.ndarray, labels: np.ndarray, classes: int, settings: Settings) -> HardBank:
    atoms = max(classes, settings.n_components or min(10 * classes, 2048))
    sparsity = settings.n_nonzero_coefs or max(2, atoms // 10)
    if sparsity > atoms:
        raise InputError(f"n_nonzero_coefs is {sparsity}, but there are only {atoms} atoms")
    graph = neighbour_graph(rows, labels, settings.n_neighbors)
    degrees = graph.sum(axis=1)[:, None]
    products = np.eye(rows.shape[1]) * (settings.beta or 0.03)
    for span in spans(*rows.shape):
        block = rows[span].astype(np.float64)
        products += block.T @ block
    factor = cho_factor(products, check_finite=False)

    def closed_form(codes: np.ndarray) -> np.ndarray:
        return unit(cho_solve(factor, rows.T @ codes, check_finite=False).T).astype(np.float32)

    codes, r = start_codes(rows, labels, atoms), np.eye(atoms, dtype=np.float32)
    omega = closed_form(codes)
    for _ in range(settings.max_iter):
        nearby = np.where(degrees > 0, graph @ codes / degrees.clip(1e-30), codes)
        codes, r = stacked_ksvd(rows @ omega.T, nearby, r, settings.alpha, sparsity, settings.update_r)
        omega = closed_form(codes)
    return HardBank(omega, sparsity)


def paper_weights(sums: RidgeSums, settings: Settings) -> np.ndarray:
    return solve_ridge(sums, (settings.ridge or 0.03) * np.trace(sums.gram) / len(sums.gram) + 1e-30)
