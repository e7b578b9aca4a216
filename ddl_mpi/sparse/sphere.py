"""The exact minimum of -d'Ad + 2b'd on the unit sphere: equations (20) to (27) of Liang et al."""

import numpy as np

from ddl_mpi.runtime.jit import kernel


@kernel
def solve_on_sphere(
    gaps: np.ndarray, basis: np.ndarray, b: np.ndarray, atom: np.ndarray, work: np.ndarray
) -> None:
    """Overwrite `atom` with the minimiser; among several, take the one nearest to its old value.

    The rows of `basis` are A's eigenvectors, and `gaps` are their eigenvalues' distances from the largest.
    In that basis d = c / (t + gaps), with c = -b and t >= 0 chosen so that |d| = 1.
    """
    size = len(gaps)
    c, d = work[0], work[1]
    shift = 0.0  # a lower bound on t that, unlike (32), is never below the pole
    for i in range(size):
        total = 0.0
        for j in range(size):
            total -= basis[i, j] * b[j]
        c[i] = total
        shift = max(shift, abs(total) - gaps[i])

    square = 0.0
    for _ in range(200):  # Newton's method on 1 / |d|, which from below never overshoots
        square, slope = 0.0, 0.0
        for i in range(size):
            inverse = 1 / max(shift + gaps[i], 1e-300)
            d[i] = c[i] * inverse
            square += d[i] * d[i]
            slope += d[i] * d[i] * inverse
        if square < 1 + 1e-10:
            break
        shift += square * (np.sqrt(square) - 1) / slope

    if square < 1 - 1e-10:  # the hard case: b says nothing about the top eigenvectors
        overlap = 0.0
        for i in range(size):
            c[i] = (basis[i] * atom).sum() if gaps[i] == 0 else 0.0
            overlap += c[i] * c[i]
        if overlap == 0:
            c[np.argmin(gaps)] = overlap = 1.0
        for i in range(size):
            d[i] += c[i] * np.sqrt((1 - square) / overlap)
        square = 1.0

    for j in range(size):
        atom[j] = 0.0
    for i in range(size):
        weight = d[i] / np.sqrt(square)
        for j in range(size):
            atom[j] += weight * basis[i, j]


def decompose(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For a stack of matrices A: the largest eigenvalues, and the gaps and bases that the solver takes."""
    values, vectors = np.linalg.eigh(matrices)
    return values[:, -1].copy(), values[:, -1:] - values, np.ascontiguousarray(vectors.transpose(0, 2, 1))
