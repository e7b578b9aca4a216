import numpy as np
import pytest

from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.sparse.distances import disagreement, recoveries
from ddl_mpi.sparse.starts import dct_atoms
from tests.learning.helpers import config_of, unit


@pytest.mark.parametrize("nodes", [2, 7, 200])
def test_acde_is_equation_33(nodes):
    models = np.random.default_rng(0).normal(size=(nodes, 10, 9))
    expected = np.abs(models[:, None] - models).sum(axis=(1, 2, 3)) / (90 * (nodes - 1))
    assert np.allclose(disagreement(models), expected)


def test_recovery_ignores_order_and_sign_and_takes_the_worst_node():
    truth = np.eye(4)
    assert recoveries(truth, np.array([-truth[::-1]])).tolist() == [[1, 0]]
    near, far = (np.vstack([truth[:3], unit(np.array([tilt, 0, 0, 1]))]) for tilt in (0.14, 0.15))
    assert recoveries(truth, near[None])[0, 0] == 1
    assert recoveries(truth, np.array([truth, far]))[1] == pytest.approx((0.75, np.abs(far - truth).mean()))


def test_unlike_groups_use_the_papers_atoms():
    data = Synthetic.of(config_of("data.groups=3 data.features=60"))
    for node, first in ((0, 0), (9, 0), (10, 5), (29, 10)):
        used = np.abs(next(data.blocks(node)) @ np.linalg.pinv(data.truth)) > 1e-9
        assert (used.sum(axis=1) == 3).all()
        assert np.flatnonzero(used.any(axis=0)).tolist() == list(range(first, first + 40))


def test_noise_has_its_snr():
    clean, noisy = (next(Synthetic.of(config_of(keys)).blocks(0)) for keys in ("", "data.snr_db=20"))
    assert 20 * np.log10(np.linalg.norm(clean) / np.linalg.norm(noisy - clean)) == pytest.approx(20, abs=0.3)


@pytest.mark.parametrize(("count", "features"), [(1, 1), (5, 2), (50, 20), (10, 20), (256, 64), (256, 192)])
def test_dct_start_has_unit_atoms_that_span_what_they_can(count, features):
    atoms = dct_atoms(count, features)
    assert atoms.shape == (count, features)
    assert np.allclose(np.linalg.norm(atoms, axis=1), 1)
    assert np.linalg.matrix_rank(atoms) >= 0.9 * min(count, features)
