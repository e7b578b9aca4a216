import numpy as np
import pytest
import skimage.data

from ddl_mpi.methods.atom_admm import AtomAdmm
from ddl_mpi.readers.patches import extract_patches
from tests.learning.helpers import run


@pytest.fixture
def misses(monkeypatch):
    """For each atom update, the worst node's distance from the pooled matrix's top eigenvector."""
    found, agree = [], AtomAdmm.agree_on_atom

    def checked(self, index, atoms, scatters):
        agree(self, index, atoms, scatters)
        if scatters.any():
            top = np.linalg.eigh(scatters.sum(axis=0))[1][:, -1]
            found.append(np.linalg.norm(atoms - top * np.sign(top @ atoms[0]), axis=1).max())

    monkeypatch.setattr(AtomAdmm, "agree_on_atom", checked)
    return found


@pytest.fixture(scope="module")
def patches():
    names = ("camera", "moon", "coins", "page", "text", "clock")
    return [extract_patches(getattr(skimage.data, name)()[:160, :160, None], 8, 4) for name in names]


@pytest.mark.parametrize(
    "keys",
    ["", "network.topology=random", "faults.link_loss=0.3", "data.samples=[900,0,0,0,0,900,0,30]"],
)
def test_atom_is_the_pooled_eigenvector(misses, keys):
    run(f"method.name=atom-admm iterations=1 {keys}")
    assert len(misses) == 50
    assert max(misses) < 1e-4


@pytest.mark.parametrize("white", [1, 255])
def test_real_patches_on_the_ring_of_six(misses, patches, white):
    run("method.name=atom-admm iterations=1 model.atoms=64", [part * (white / 255) for part in patches])
    assert len(misses) > 50
    assert np.median(misses) < 1e-5 and max(misses) < 1e-3


def test_printed_form_works_on_small_values_and_says_when_it_fails(misses, patches):
    run("network.topology=random method.name=atom-admm method.form=printed iterations=1")
    assert np.median(misses) < 1e-3
    keys = "method.name=atom-admm method.form=printed method.rounds=200 iterations=1 model.atoms=16"
    assert not run(keys, patches).summary["converged"]


def test_an_iteration_equals_textbook_ksvd():
    from sklearn.linear_model import orthogonal_mp

    from ddl_mpi.sparse.starts import random_atoms

    samples, atoms = np.random.default_rng(0).normal(size=(600, 10)), random_atoms(14, 10, 0, 5)
    codes = orthogonal_mp(atoms.T, samples.T, n_nonzero_coefs=3).T
    for index in range(14):
        users = codes[:, index] != 0
        codes[users, index] = 0
        left, values, right = np.linalg.svd(samples[users] - codes[users] @ atoms, full_matrices=False)
        atoms[index], codes[users, index] = right[0], values[0] * left[:, 0]
    keys = "model.atoms=14 model.sparsity=3 model.start=random iterations=1"
    for method in ("ksvd", "atom-admm", "cloud-ksvd method.power_steps=100 method.rounds=20"):
        unguarded = "" if method == "ksvd" else "method.min_samples=1"  # the textbook excludes no sample
        learned = run(f"{keys} method.name={method} {unguarded}", np.split(samples, 3)).model
        assert np.allclose(np.abs((learned * atoms).sum(axis=1)), 1, atol=1e-8), method
