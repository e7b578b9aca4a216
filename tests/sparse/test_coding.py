"""The lasso, non-negative OMP and gaps, each against an answer that shares no code with them."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import nnls
from sklearn.linear_model import Lasso, orthogonal_mp

from ddl_mpi import InputError, sparse_encode
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse.coding import Coding

RNG = np.random.default_rng(0)


def unit(rows):
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


X, D = RNG.normal(size=(40, 24)), unit(RNG.normal(size=(70, 24)))
KNOWN = RNG.random(X.shape) > 0.3
KNOWN[:3] = True
GAPPY = np.where(KNOWN, X, np.nan)
BUMPS = unit(np.exp(-(((np.arange(24) - np.linspace(0, 23, 70)[:, None]) / 3) ** 2)))
DICTIONARIES = {
    "random": D,
    "repeated and zero": np.vstack([0 * D[:2], D[:30], -D[:20], D[:10], 3 * D[:5]]),
    "near twins": np.vstack([D[:30] + size * RNG.normal(size=(30, 24)) for size in (0, 1e-3, 1e-5, 1e-8)]),
    "one cone": unit(1 + 0.02 * RNG.normal(size=(70, 24))),
    "smooth": BUMPS,
    "low rank": RNG.normal(size=(70, 5)) @ D[:5],
    "any norms": D * np.logspace(-2, 2, 70)[:, None],
    "signs": RNG.choice([-1.0, 0.0, 1.0], (70, 24)),
    "few": D[:3],
}
CODINGS = [
    Coding(algorithm, sparsity, positive=positive, allow_missing=True)
    for algorithm, sparsity in (("omp", 6), ("lasso", None))
    for positive in (False, True)
]


def lasso(samples, atoms, alpha=None, **options):
    return sparse_encode(samples, atoms, algorithm="lasso", alpha=alpha, **options).toarray()


def violation(samples, atoms, codes, alpha, positive):
    """Of the KKT conditions, for unit atoms, relative to the sizes that were added up."""
    norms = np.maximum(np.linalg.norm(atoms, axis=1), 1e-300)
    slopes = np.nan_to_num(samples - codes @ atoms) @ atoms.T
    outside = (slopes if positive else abs(slopes)) - alpha
    excess = np.where(codes == 0, outside, abs(slopes - alpha * np.sign(codes))) / norms
    return (excess.max(axis=1) / (np.linalg.norm(np.nan_to_num(samples), axis=1) + abs(codes) @ norms)).max()


@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("alpha", [0.2, 1.5])
def test_lasso_agrees_with_scikit_learn(alpha, positive):
    peer = Lasso(alpha / 24, fit_intercept=False, positive=positive, tol=1e-13, max_iter=10**5)
    np.testing.assert_allclose(lasso(X, D, alpha, positive=positive), peer.fit(D.T, X.T).coef_, atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-10)])
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("kind", DICTIONARIES)
def test_lasso_meets_the_kkt_conditions(kind, positive, dtype, tolerance):
    atoms = DICTIONARIES[kind].astype(dtype)
    samples = np.vstack([X, GAPPY, np.round(X), abs(X), atoms[-3:], atoms[-3:] + atoms[:3]]).astype(dtype)
    for alpha in (2.0, 0.3, 1e-2, 1e-4):
        codes = lasso(samples, atoms, alpha, positive=positive, allow_missing=True)
        assert codes.dtype == dtype and (not positive or codes.min() >= 0)
        assert violation(*map(np.float64, (samples, atoms, codes)), alpha, positive) < tolerance


def test_long_codes_meet_the_kkt_conditions():
    samples, atoms = (np.random.default_rng(n).normal(size=(n, 130)) for n in (8, 300))
    codes = lasso(samples, atoms, 0.01)
    assert np.count_nonzero(codes, axis=1).min() > 125
    assert violation(samples, atoms, codes, 0.01, False) < 1e-10


@pytest.mark.parametrize(("dtype", "scale"), [("f4", 1e-30), ("f4", 1e30), ("f8", 1e-250), ("f8", 1e250)])
def test_lasso_at_any_scale(dtype, scale):
    samples, atoms, expected = (X * scale).astype(dtype), D.astype(dtype), lasso(X, D, 0.8)
    np.testing.assert_allclose(lasso(samples, atoms, 0.8 * scale) / scale, expected, atol=1e-3)
    np.testing.assert_allclose(
        lasso(X.astype(dtype), atoms * scale, 0.8 * scale) * scale, expected, atol=1e-3
    )


def test_default_penalty_is_a_tenth_for_unit_samples_and_atoms():
    rows, norms = np.logspace(-20, 20, len(X))[:, None], np.logspace(-5, 5, len(D))
    codes = lasso(unit(X) * rows, D * norms[:, None])
    np.testing.assert_allclose(codes / rows * norms, lasso(unit(X), D, 0.1), atol=1e-9)


def test_default_penalty_shrinks_with_the_known_share():
    sample, known = GAPPY[5:6], KNOWN[5]
    alpha = 0.1 * np.linalg.norm(sample[0, known]) * np.sqrt(known.mean())
    expected = lasso(sample[:, known], D[:, known], alpha)
    np.testing.assert_allclose(lasso(sample, D, allow_missing=True), expected, atol=1e-9)


def test_a_limit_cuts_only_the_codes_that_reach_it():
    free, cut = lasso(X, D, 1.2), lasso(X, D, 1.2, n_nonzero_coefs=9)
    counts = np.count_nonzero(free, axis=1)
    assert counts.max() > 9 == np.count_nonzero(cut, axis=1).max() and (counts < 7).any()
    np.testing.assert_allclose(cut[counts < 7], free[counts < 7])


def non_negative_omp(sample, atoms, sparsity):
    code = np.zeros(len(atoms))
    while np.count_nonzero(code) < sparsity:
        scores = atoms @ (sample - code @ atoms) / np.linalg.norm(atoms, axis=1)
        if scores.max() < 1e-9:
            break
        support = [*np.flatnonzero(code), scores.argmax()]
        code[support] = nnls(atoms[support].T, sample)[0]
    return code


@pytest.mark.parametrize(
    ("kind", "sparsity"), [("random", 4), ("random", 14), ("one cone", 8), ("smooth", 6)]
)
def test_non_negative_omp_agrees_with_repeated_nnls(kind, sparsity):
    atoms = DICTIONARIES[kind]
    for samples in (X + 1, np.where(RNG.random(X.shape) > 0.1, X + 1, np.nan)):
        expected = [non_negative_omp(x[x == x], atoms[:, x == x], sparsity) for x in samples]
        codes = sparse_encode(samples, atoms, sparsity, positive=True, allow_missing=True)
        np.testing.assert_allclose(codes.toarray(), expected, atol=1e-7)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-3), (np.float64, 1e-9)])
def test_omp_with_gaps_is_omp_on_the_known_features(dtype, tolerance):
    codes = sparse_encode(dtype(GAPPY), dtype(D), 5, allow_missing=True).toarray()
    for code, sample, known in zip(codes, X, KNOWN, strict=True):
        expected = orthogonal_mp(unit(D[:, known]).T, sample[known], n_nonzero_coefs=5)
        np.testing.assert_allclose(code * np.linalg.norm(D[:, known], axis=1), expected, atol=tolerance)
    assert np.array_equal(codes[:3], sparse_encode(dtype(X[:3]), dtype(D), 5).toarray())


@pytest.mark.parametrize("positive", [False, True])
def test_tol_counts_the_known_values(positive):
    loose, tight = (sparse_encode(GAPPY, D, tol=t, positive=positive, allow_missing=True) for t in (6, 3))
    assert (
        np.nansum((GAPPY - tight @ D) ** 2, axis=1).max()
        <= 3
        < np.nansum((GAPPY - loose @ D) ** 2, axis=1).max()
        <= 6
    )


@pytest.mark.parametrize("kind", DICTIONARIES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_omp_never_does_worse_than_no_code(kind, dtype):
    atoms = dtype(DICTIONARIES[kind])
    for positive in (False, True):
        codes = sparse_encode(dtype(GAPPY), atoms, min(atoms.shape), positive=positive, allow_missing=True)
        errors = np.nansum((GAPPY - codes @ np.float64(atoms)) ** 2, axis=1)
        assert (errors <= 1.001 * np.nansum(GAPPY**2, axis=1)).all()


@pytest.mark.parametrize("coding", CODINGS)
def test_nothing_known_gives_an_empty_code(coding):
    samples = np.vstack([np.full(24, np.nan), np.zeros(24), np.r_[1, np.full(23, np.nan)]])
    assert np.count_nonzero(coding(samples, D).values, axis=1).tolist() == [0, 0, 1]
    assert coding(samples[:0], D).values.shape[0] == 0


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("coding", CODINGS)
def test_bits_depend_on_neither_the_other_samples_nor_the_threads(coding, dtype):
    samples = dtype(np.vstack([X[:20], GAPPY[20:]]))
    alone = np.vstack([coding(row[None], D).to_csr(70).toarray() for row in samples])
    with coding_threads(2):
        together = coding(np.tile(samples, (200, 1)), D).to_csr(70).toarray()
    assert np.array_equal(together, np.tile(alone, (200, 1)))


def test_a_processor_without_wide_vectors_gives_the_same_lasso(tmp_path):
    samples = np.vstack([X, GAPPY])
    np.savez(tmp_path / "problem.npz", X=samples, D=D)
    script = """
import sys, numpy as np, ddl_mpi
codes = ddl_mpi.sparse_encode(**np.load(sys.argv[1]), algorithm="lasso", alpha=0.05, allow_missing=True)
np.save(sys.argv[2], codes.toarray())
"""
    command = [sys.executable, "-c", script, tmp_path / "problem.npz", tmp_path / "codes.npy"]
    subprocess.run(command, env=os.environ | {"NUMBA_CPU_NAME": "generic"}, check=True, timeout=200)
    np.testing.assert_allclose(
        np.load(tmp_path / "codes.npy"), lasso(samples, D, 0.05, allow_missing=True), atol=1e-9
    )


def test_a_mask_a_masked_array_and_a_frame_mark_gaps_as_nan_does():
    expected = sparse_encode(GAPPY, D, 4, allow_missing=True).toarray()
    junk = np.where(KNOWN, X, np.inf)
    masked = np.ma.masked_array(junk, ~KNOWN)
    for samples in (masked, list(masked), pd.DataFrame(GAPPY).convert_dtypes()):
        assert np.array_equal(sparse_encode(samples, D, 4, allow_missing=True).toarray(), expected)
    assert np.array_equal(Coding("omp", 4)(junk, D, KNOWN).to_csr(70).toarray(), expected)


def test_divisors_keep_alpha_in_the_samples_units():
    norms = np.linalg.norm(X, axis=1)
    codes = Coding("lasso", alpha=1.5)(unit(X), D, divisors=norms)
    assert codes.values.shape[1] == np.count_nonzero(codes.values, axis=1).max()
    np.testing.assert_allclose(codes.to_csr(70).toarray() * norms[:, None], lasso(X, D, 1.5), atol=1e-9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": GAPPY}, r"X\[3, \d+\] is nan.*allow_missing=True"),
        ({"X": GAPPY, "algorithm": "omp", "positive": True}, "allow_missing=True"),
        ({"X": np.ma.masked_invalid(GAPPY)}, "allow_missing=True"),
        ({"X": np.vstack([GAPPY, np.full(24, np.inf)]), "allow_missing": True}, r"X\[40, 0\] is inf"),
        ({"D": GAPPY, "allow_missing": True}, r"D\[3, \d+\] is nan"),
        ({"algorithm": "laso"}, "did you mean 'lasso'"),
        ({"alpha": -1}, "alpha must"),
        ({"alpha": np.nan}, "alpha must"),
        ({"algorithm": "omp", "alpha": 1}, "penalty of the lasso"),
        ({"tol": 1}, "tol is for OMP"),
        ({"positive": "no"}, "True or False"),
        ({"order_recursive": True}, "order_recursive"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        sparse_encode(**{"X": X, "D": D, "algorithm": "lasso"} | change)
