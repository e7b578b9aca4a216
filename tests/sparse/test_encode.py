import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import sparse_encode as reference_encode
from sklearn.linear_model import orthogonal_mp
from threadpoolctl import threadpool_info

from ddl_mpi import InputError, sparse_encode
from tests.sparse.ties import without_near_ties

RNG = np.random.default_rng(0)
X = RNG.normal(size=(60, 24))
D = RNG.normal(size=(70, 24))
D /= np.linalg.norm(D, axis=1, keepdims=True)
X = without_near_ties(X, D, 16)
EXPECTED = orthogonal_mp(D.T, X.T, n_nonzero_coefs=4).T


def test_result_is_a_canonical_csr_matrix_that_agrees_with_scikit_learn():
    codes = sparse_encode(X, D, n_nonzero_coefs=4)
    codes.check_format()
    assert codes.format == "csr" and codes.has_canonical_format and codes.nnz == 4 * len(X)
    assert np.allclose(codes.toarray(), EXPECTED)


def test_results_are_independent_of_each_other_and_of_the_chunks():
    few, again, many = (sparse_encode(samples, D, 4) for samples in (X, X, np.tile(X, (300, 1))))
    again *= 0
    again.resize(2, 2)
    assert (sparse.vstack([few] * 300) != many).nnz == 0
    assert (sparse_encode(X, D, 4) != few).nnz == 0


def test_default_sparsity_is_scikit_learns():
    assert np.allclose(sparse_encode(X, D).toarray(), reference_encode(X, D, algorithm="omp"))


def test_tol_is_scikit_learns():
    assert np.allclose(sparse_encode(X, D, tol=2.0).toarray(), orthogonal_mp(D.T, X.T, tol=2.0).T)


def test_with_both_limits_the_first_ends_the_code():
    free = np.diff(sparse_encode(X, D, tol=2.0).indptr)
    assert free.min() < 7 < free.max()
    assert np.array_equal(np.diff(sparse_encode(X, D, 7, tol=2.0).indptr), np.minimum(free, 7))


@pytest.mark.parametrize("tol", [1e-3, 1e-6, 1e-8])
def test_a_tol_near_single_precisions_rounding_is_still_met(tol):
    samples = np.float32(X[:, :6] * np.logspace(0, -5, 6) @ D[:6])
    codes = sparse_encode(samples, np.float32(D), tol=tol)
    assert ((samples - codes @ D) ** 2).sum(axis=1).max() <= tol


def test_order_recursive_leaves_less_residual():
    plain, recursive = (
        np.linalg.norm(X - sparse_encode(X, D, 12, order_recursive=flag) @ D) for flag in (False, True)
    )
    assert recursive < 0.97 * plain


@pytest.mark.parametrize(("dtype", "exponent"), [(np.float32, 36), (np.float64, 300)])
def test_every_row_and_atom_may_have_its_own_scale(dtype, exponent):
    rows, atoms = (np.logspace(-exponent, exponent, len(array))[:, None] for array in (X, D))
    codes = sparse_encode(dtype(X * rows), dtype(D), 4)
    assert codes.dtype == dtype
    assert np.allclose(codes.toarray() / rows, EXPECTED, atol=1e-4)
    assert np.allclose(sparse_encode(dtype(X), dtype(D * atoms), 4).toarray() * atoms.T, EXPECTED, atol=1e-4)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_tol_follows_the_scale(scale):
    codes = sparse_encode(np.float32(X * scale), np.float32(D), tol=2 * scale**2)
    assert np.allclose(codes.toarray() / scale, sparse_encode(X, D, tol=2).toarray(), atol=1e-4)


@pytest.mark.parametrize("recursive", [False, True])
def test_zero_and_repeated_atoms_are_passed_over(recursive):
    atoms = np.vstack([np.zeros((2, 24)), D[:3], -D[:3], D[:3]])
    codes = sparse_encode(X, atoms, 8, order_recursive=recursive).toarray()
    assert np.allclose(codes[:, 2:5], np.linalg.lstsq(D[:3].T, X.T)[0].T)
    assert np.count_nonzero(codes) == 3 * len(X)


def test_zeros_and_no_samples_give_empty_codes():
    assert sparse_encode(0 * X, D, 4).nnz == sparse_encode(X, 0 * D, 4).nnz == 0
    assert sparse_encode(X[:0], D, 4).shape == (0, 70)


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(">f8"),
        lambda array: array.astype(object),
        lambda array: array.astype(np.longdouble),
        lambda array: np.frombuffer(b"." + array.tobytes(), offset=1).reshape(array.shape),
    ],
)
def test_layout_does_not_matter(disguise):
    assert (sparse_encode(disguise(X), disguise(D), 4) != sparse_encode(X, D, 4)).nnz == 0


@pytest.mark.parametrize(
    ("samples", "atoms", "result"),
    [
        ("u1", "f4", "f4"),
        ("i8", "f4", "f8"),
        ("f4", "f8", "f8"),
        ("i1", "i1", "f8"),
        ("f2", "f2", "f4"),
        ("?", "f8", "f8"),
    ],
)
def test_other_dtypes(samples, atoms, result):
    samples, atoms = np.abs(20 * X).astype(samples), (100 * D).astype(atoms)
    codes = sparse_encode(samples, atoms, 4)
    assert codes.dtype == result
    assert np.allclose(
        codes.toarray(), sparse_encode(np.float64(samples), np.float64(atoms), 4).toarray(), atol=1e-4
    )


def spoilt(array, row, value):
    array = array.copy()
    array[row, 2] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"X": spoilt(np.resize(X, (30_000, 24)), 29_000, np.nan)}, r"X\[29000, 2\] is nan"),
        ({"X": spoilt(X, 5, -np.inf), "tol": np.inf}, r"X\[5, 2\] is -inf"),
        ({"D": spoilt(D, 69, np.inf)}, r"D\[69, 2\] is inf"),
        ({"D": spoilt(0 * D, 1, np.nan)}, r"D\[1, 2\] is nan"),
        ({"X": np.float32(X * 1e30), "D": np.float32(D * 1e-30)}, "range of float32"),
        ({"X": np.float32(X * 1e-30), "D": np.float32(D * 1e30)}, "range of float32"),
        ({"X": X[0]}, "reshape"),
        ({"X": X + 1j}, "real numbers"),
        ({"X": [["a"]]}, "real numbers"),
        ({"X": [[1, 2], [3]]}, "rectangular"),
        ({"X": sparse.csr_array(X)}, "toarray"),
        ({"X": np.ma.masked_less(X, 0)}, "masked"),
        ({"D": D.T}, "try D.T"),
        ({"D": D[:0]}, "empty"),
        ({"D": np.broadcast_to(D[0], (2**24 + 1, 24))}, "limit"),
        ({"D": D[:3]}, "only 3 atoms"),
        ({"n_nonzero_coefs": 25}, "only 24 features"),
        ({"n_nonzero_coefs": 0}, "at least 1"),
        ({"n_nonzero_coefs": 2.5}, "whole number"),
        ({"tol": -1}, "tol"),
        ({"tol": np.nan}, "tol"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    with pytest.raises(InputError, match=message):
        sparse_encode(**{"X": X, "D": D, "n_nonzero_coefs": 4} | change)


@pytest.mark.parametrize(("n_samples", "n_features", "n_atoms"), [(40_000, 256, 300), (20, 24, 40_000)])
def test_memory_holds_neither_a_copy_of_the_samples_nor_a_needless_gram_matrix(
    n_samples, n_features, n_atoms
):
    atoms = np.random.default_rng(1).normal(size=(n_atoms, n_features))
    atoms[-1] = 1
    samples = np.broadcast_to(np.uint8(1), (n_samples, n_features))
    sparse_encode(X, D, 1)
    tracemalloc.start()
    try:
        codes = sparse_encode(samples, atoms, tol=1e-6)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(codes.indices, np.full(n_samples, n_atoms - 1))
    assert peak < 40e6


def test_inputs_and_blas_settings_are_left_alone():
    samples, atoms, before = X * 1e200, 3 * D, threadpool_info()
    sparse_encode(samples, atoms, 4)
    assert np.array_equal(samples, X * 1e200) and np.array_equal(atoms, 3 * D)
    assert threadpool_info() == before
