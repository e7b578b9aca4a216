import numpy as np
import pytest

from ddl_mpi.sparse.masked import MaskedCoder


def best_by_trial(sample, known, atoms, sparsity, ridge, forced):
    """Each step tries every atom with a full ridge regression."""

    def solve(support):
        design = np.vstack([atoms[support][:, known].T, np.diag(np.sqrt(ridge[support]))])
        target = np.append(sample[known], np.zeros(len(support)))
        code = np.linalg.lstsq(design, target)[0]
        return np.sum((design @ code - target) ** 2), code

    support = list(range(forced))
    while len(support) < sparsity:
        others = [atom for atom in range(len(atoms)) if atom not in support]
        support.append(min(others, key=lambda atom: solve([*support, atom])[0]))
    return support, solve(support)[1]


@pytest.mark.parametrize(("n_atoms", "missing", "forced"), [(7, 0.0, 0), (70, 0.2, 2), (130, 0.65, 1)])
@pytest.mark.parametrize("penalty", [0, 0.1])
def test_codes_equal_those_found_by_trial(n_atoms, missing, forced, penalty):
    random = np.random.default_rng(n_atoms)
    atoms, samples = random.standard_normal((n_atoms, 41)), random.standard_normal((6, 41))
    known, ridge = random.random(samples.shape) >= missing, penalty * random.random(n_atoms)
    codes = MaskedCoder(atoms, 5, ridge, forced)(np.where(known, samples, np.nan), known)
    for sample, seen, indices, values in zip(samples, known, *codes, strict=True):
        support, code = best_by_trial(sample, seen, atoms, 5, ridge, forced)
        assert indices.tolist() == support
        np.testing.assert_allclose(values, code, rtol=2e-3, atol=1e-4)


def test_few_known_features_and_repeated_atoms_give_exact_short_codes():
    random = np.random.default_rng(0)
    atoms = np.tile(random.standard_normal((10, 16)), (2, 1))
    samples, known = random.standard_normal((4, 16)), np.arange(16) < np.arange(4)[:, None]
    codes = MaskedCoder(atoms, 8)(samples, known)
    assert (np.count_nonzero(codes.values, axis=1) <= np.arange(4)).all()
    np.testing.assert_allclose(codes.reconstruct(atoms)[known], samples[known], atol=5e-3)
