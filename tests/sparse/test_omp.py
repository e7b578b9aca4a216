import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.linear_model import orthogonal_mp

from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse import prepared
from ddl_mpi.sparse.codes import Codes
from ddl_mpi.sparse.omp import omp
from tests.sparse.ties import without_near_ties

both_precisions = pytest.mark.parametrize("dtype", [np.float32, np.float64])
both_selections = pytest.mark.parametrize("recursive", [False, True])


def problem(n_samples, n_features, n_atoms, dtype=np.float64, seed=0):
    rng = np.random.default_rng(seed)
    atoms = rng.normal(size=(n_atoms, n_features))
    atoms /= np.linalg.norm(atoms, axis=1, keepdims=True)
    return rng.normal(size=(n_samples, n_features)).astype(dtype), atoms.astype(dtype)


def squared_errors(samples, atoms, codes):
    return ((samples - codes.reconstruct(atoms.astype(np.float64))) ** 2).sum(axis=1)


def assert_same_bits(first, second):
    assert np.array_equal(first.indices, second.indices)
    assert np.array_equal(first.values, second.values)


@pytest.mark.parametrize("seed", range(30))
def test_random_sizes_agree_with_scikit_learn(seed):
    rng = np.random.default_rng(seed)
    n_samples, n_features, n_atoms = (int(2 ** rng.uniform(1, top)) for top in (6, 8, 9))
    sparsity = int(rng.integers(1, min(n_features, n_atoms, 16) + 1))
    samples, atoms = problem(n_samples, n_features, n_atoms, seed=seed)
    expected = orthogonal_mp(atoms.T, samples.T, n_nonzero_coefs=sparsity).T
    assert np.allclose(omp(samples, atoms, sparsity).to_csr(n_atoms).toarray(), expected)


@pytest.mark.parametrize("shape", [(20, 50, 3), (64, 256, 10), (130, 321, 7)])
def test_single_precision_agrees_with_scikit_learn(shape):
    n_features, n_atoms, sparsity = shape
    samples, atoms = problem(100, n_features, n_atoms)
    samples = without_near_ties(samples, atoms, sparsity)
    expected = orthogonal_mp(atoms.T, samples.T, n_nonzero_coefs=sparsity).T
    codes = omp(samples.astype(np.float32), atoms.astype(np.float32), sparsity)
    assert (codes.indices.dtype, codes.values.dtype) == (np.int32, np.float32)
    assert np.allclose(codes.to_csr(n_atoms).toarray(), expected, atol=1e-4)


@both_precisions
def test_order_recursive_takes_the_atom_that_lowers_the_residual_most(dtype):
    samples, atoms = problem(8, 12, 70)
    codes = omp(samples.astype(dtype), atoms.astype(dtype), 5, order_recursive=True)
    for sample, indices, values in zip(samples, *codes, strict=True):
        chosen = []
        for _ in range(5):
            others = [atom for atom in range(70) if atom not in chosen]
            chosen.append(
                min(others, key=lambda atom: np.linalg.lstsq(atoms[[*chosen, atom]].T, sample)[1][0])
            )
        assert list(indices) == chosen
        assert np.allclose(values, np.linalg.lstsq(atoms[chosen].T, sample)[0], atol=1e-4)


@both_precisions
@both_selections
def test_a_code_ends_at_the_first_step_within_the_error(dtype, recursive):
    samples, atoms = problem(200, 16, 40, dtype)
    codes = omp(samples, atoms, 16, 8.5, order_recursive=recursive)
    by_count = [
        squared_errors(samples, atoms, omp(samples, atoms, count, order_recursive=recursive))
        for count in range(17)
    ]
    counts = np.argmax(np.array(by_count) <= 8.5, axis=0)
    assert counts.min() == 0 and counts.max() > 2
    assert np.array_equal(codes.values != 0, np.arange(16) < counts[:, None])
    assert not codes.indices[codes.values == 0].any()


@both_precisions
def test_exactly_sparse_samples_get_no_further_atoms(dtype):
    _, atoms = problem(0, 64, 100, dtype)
    codes = omp(3 * atoms[:50] - 2 * atoms[50:], atoms, 10)
    assert np.allclose(codes.to_csr(100).toarray(), np.hstack([3 * np.eye(50), -2 * np.eye(50)]), atol=1e-5)
    assert np.count_nonzero(codes.values) == 100


@both_precisions
@both_selections
@pytest.mark.parametrize("family", ["bumps", "powers", "near copies", "low rank"])
def test_more_atoms_never_do_harm_in_a_coherent_dictionary(dtype, recursive, family):
    samples, noise = problem(300, 32, 100)
    grid = np.linspace(0, 1, 32)
    atoms = {
        "bumps": np.exp(-((grid - np.linspace(0, 1, 100)[:, None]) ** 2) / 0.05),
        "powers": grid ** np.arange(100)[:, None],
        "near copies": noise[np.arange(100) % 4] + noise * np.logspace(-9, -1, 100)[:, None],
        "low rank": noise[:, :5] @ noise[:5],
    }[family]
    samples, atoms = (
        samples.astype(dtype),
        (atoms / np.linalg.norm(atoms, axis=1, keepdims=True)).astype(dtype),
    )
    errors = np.array(
        [
            squared_errors(samples, atoms, omp(samples, atoms, count, order_recursive=recursive))
            for count in range(33)
        ]
    )
    assert (errors <= np.minimum.accumulate(errors) + 1e-3 * errors[0]).all()


@both_precisions
def test_ties_go_to_the_first_atom(dtype):
    atoms = np.eye(200, dtype=dtype)
    sample = atoms[[70, 129, 3, 190]].sum(axis=0, keepdims=True)
    assert omp(sample, atoms, 3).indices.tolist() == [[3, 70, 129]]


@both_precisions
@both_selections
def test_bits_depend_on_neither_batch_nor_threads_nor_address(dtype, recursive, monkeypatch):
    samples, atoms = problem(500, 100, 150, dtype)
    samples[::7] *= 0.1  # these end early, and leave gaps in their groups

    def code(rows):
        return omp(rows, atoms, 6, 0.8, order_recursive=recursive)

    whole = code(samples)
    for rows in (
        slice(3, 4),
        slice(1, 3),
        slice(5, 13),
        slice(101, 350),
    ):  # few samples take the path without a Gram matrix
        assert_same_bits(code(samples[rows]), Codes(whole.indices[rows], whole.values[rows]))
    for shift in (1, 3, 8):
        moved = np.empty(samples.size + shift, dtype)[shift:].reshape(samples.shape)
        moved[:] = samples
        assert_same_bits(code(moved), whole)
    monkeypatch.setattr(prepared, "_TASK_WORK", 1)
    with coding_threads(4):
        assert_same_bits(code(samples), whole)
    monkeypatch.setattr(prepared, "_MAX_GRAM_BYTES", 0)
    assert_same_bits(code(samples), whole)


@both_precisions
def test_a_sample_that_is_not_finite_spoils_only_its_own_code(dtype):
    samples, atoms = problem(30, 20, 50, dtype)
    clean = omp(samples, atoms, 3)
    samples[4, 0], samples[9, 19] = np.nan, np.inf
    spoilt = (omp(samples, atoms, 3).values != clean.values).any(axis=1)
    assert np.flatnonzero(spoilt).tolist() == [4, 9]
    assert np.isnan(omp(samples, atoms, 3).values[spoilt, 0]).all()


def test_an_atom_that_is_not_finite_spoils_every_code():
    samples, atoms = problem(30, 20, 50)
    atoms[7, 3] = np.nan
    assert np.isnan(omp(samples, atoms, 3).values).all()


@both_precisions
@both_selections
@pytest.mark.parametrize("seed", range(10))
def test_kernels_keep_within_their_arrays_and_ignore_what_these_held(dtype, recursive, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    n_samples, n_features, n_atoms, sparsity = (int(2 ** rng.uniform(0, top)) for top in (8, 8, 8, 5))
    samples, atoms = problem(n_samples, n_features, n_atoms, dtype)
    expected = omp(samples, atoms, sparsity, order_recursive=recursive)
    margins = []

    def fenced(size, dtype=np.float64):
        start = int(rng.integers(200, 216))
        memory = np.full((size + 400 + 16) * np.dtype(dtype).itemsize, 255, np.uint8).view(dtype)  # NaN
        margins.extend([memory[:start], memory[start + size :]])
        return memory[start : start + size]

    with monkeypatch.context() as patch:
        patch.setattr(np, "empty", fenced)
        codes = omp(samples, atoms, sparsity, order_recursive=recursive)
    assert_same_bits(codes, expected)
    assert (np.concatenate([margin.view(np.uint8) for margin in margins]) == 255).all()


def test_unequal_widths_are_refused_before_the_kernel_reads_them():
    with pytest.raises(ValueError, match="do not fit"):
        omp(np.ones((3, 4)), np.eye(5), 2)


def test_codes_become_a_sorted_matrix_without_unused_slots():
    codes = Codes(
        np.array([[4, 0, 1], [0, 0, 0], [2, 0, 0]], np.int32), np.array([[1.0, 0, 2], [0, 0, 0], [3, 4, 0]])
    )
    matrix = codes.to_csr(6)
    assert (matrix.indptr.tolist(), matrix.indices.tolist(), matrix.data.tolist()) == (
        [0, 2, 2, 4],
        [1, 4, 0, 2],
        [2, 1, 4, 3],
    )
    atoms = problem(0, 5, 6)[1]
    assert np.allclose(codes.reconstruct(atoms), matrix @ atoms)


def test_a_processor_without_wide_vectors_gives_the_same_codes(tmp_path):
    samples, atoms = problem(100, 99, 150, np.float32)
    samples = without_near_ties(samples, atoms, 6)
    np.savez(tmp_path / "problem.npz", samples=samples, atoms=atoms)
    script = """
import sys, numpy as np
from ddl_mpi.sparse.omp import omp
np.savez(sys.argv[2], *omp(**np.load(sys.argv[1]), sparsity=6))
"""
    command = [sys.executable, "-c", script, tmp_path / "problem.npz", tmp_path / "codes.npz"]
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    subprocess.run(command, env=os.environ | generic, check=True, timeout=120)
    with np.load(tmp_path / "codes.npz") as saved:
        indices, values = saved.values()
    expected = omp(samples, atoms, 6)
    assert np.array_equal(indices, expected.indices)
    assert np.allclose(values, expected.values, atol=1e-4)
