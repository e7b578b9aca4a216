"""Residuals, and the per-atom sums that dictionary updates need."""

import numpy as np

from ddl_mpi.runtime.jit import kernel


@kernel
def subtract_codes(
    samples: np.ndarray, atoms: np.ndarray, indices: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The residuals, and their squared norms."""
    residuals = samples.copy()
    errors = np.empty(len(samples))
    for sample in range(len(samples)):
        residual = residuals[sample]
        for slot in range(values.shape[1]):
            atom, value = atoms[indices[sample, slot]], values[sample, slot]
            for feature in range(len(residual)):
                residual[feature] -= value * atom[feature]
        error = samples.dtype.type(0)
        for feature in range(len(residual)):
            error += residual[feature] * residual[feature]
        errors[sample] = error
    return residuals, errors


@kernel
def atom_sums(
    residuals: np.ndarray, indices: np.ndarray, values: np.ndarray, weights: np.ndarray, n_atoms: int
) -> tuple[np.ndarray, np.ndarray]:
    """Per atom, over its weighted uses: the sum of x r, and the sum of x^2."""
    correlations = np.zeros((n_atoms, residuals.shape[1]), residuals.dtype)
    energies = np.zeros(n_atoms, residuals.dtype)
    for sample in range(len(residuals)):
        residual = residuals[sample]
        for slot in range(values.shape[1]):
            atom, value = indices[sample, slot], values[sample, slot] * weights[sample, slot]
            energies[atom] += value * values[sample, slot]
            correlation = correlations[atom]
            for feature in range(len(residual)):
                correlation[feature] += value * residual[feature]
    return correlations, energies


@kernel
def turn_towards(atoms: np.ndarray, directions: np.ndarray, first_row: int) -> None:
    """Replace each atom by its row of `directions`, from `first_row` on, normalised; unless it is zero."""
    features = atoms.shape[2]
    for node in range(len(atoms)):
        for index in range(atoms.shape[1]):
            atom, direction = atoms[node, index], directions[node, first_row + index]
            square = 0.0
            for feature in range(features):
                square += np.float64(direction[feature]) ** 2
            if square > 1e-300:
                factor = 1 / np.sqrt(square)
                for feature in range(features):
                    atom[feature] = direction[feature] * factor


def unit_rows(rows: np.ndarray) -> np.ndarray:
    """Rows scaled to unit length; zero rows stay zero."""
    lengths = np.linalg.norm(rows, axis=-1, keepdims=True)
    return rows / np.where(lengths > 0, lengths, 1)


@kernel
def normalise(rows: np.ndarray) -> np.ndarray:
    """Scale float32 rows to unit length in place, and return their lengths. Zero rows stay zero."""
    lengths = np.empty(len(rows), np.float32)
    for index in range(len(rows)):
        row, square = rows[index], np.float32(0)
        for feature in range(len(row)):
            square += row[feature] * row[feature]
        lengths[index] = np.sqrt(square)
        factor = np.float32(1) / lengths[index] if square > 0 else np.float32(0)
        for feature in range(len(row)):
            row[feature] *= factor
    return lengths
