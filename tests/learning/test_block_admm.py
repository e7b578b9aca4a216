import numpy as np
import pytest
import skimage.data

from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.sparse.omp import omp
from tests.learning.helpers import mixtures, relative_error, run, unit


@pytest.mark.parametrize(
    "keys",
    [
        "",
        "network.topology=random",
        "data.snr_db=20",
        "data.groups=3",
        "network.nodes=40 data.samples=750",
        "network.nodes=1 data.samples=5000",
        "network.nodes=2",
        "data.samples=[20000,0,0,3,50,1,0,200]",
        "data.features=20 model.atoms=20 model.sparsity=1 network.nodes=4",
        "data.features=40 model.atoms=90 model.sparsity=6 network.nodes=9 network.topology=star",
    ],
)
def test_defaults_recover_the_dictionary(keys):
    summaries = [run(f"{keys} seed={seed}").summary for seed in range(2)]
    assert np.mean([summary["recovery"] for summary in summaries]) >= 0.98
    assert all(summary["converged"] and summary["rounds"] < 1000 for summary in summaries)


def test_renewal_is_what_finds_the_last_atoms():
    assert np.mean([run(f"method.renewal=false seed={seed}").summary["recovery"] for seed in range(3)]) < 0.96


def hard_cases():
    rng = np.random.default_rng(0)
    atoms = unit(rng.normal(size=(30, 14)))
    return {
        "coherent": (mixtures(unit(atoms / 3 + atoms[0]), 3, 3000, rng), 30, 3),
        "sparsity near the width": (mixtures(atoms, 12, 3000, rng), 30, 12),
        "all positive": (mixtures(abs(atoms), 6, 3000, rng, low=0), 30, 6),
        "a large offset": (mixtures(atoms, 3, 3000, rng) + 100, 30, 3),
        "too many atoms": (mixtures(atoms, 3, 3000, rng), 90, 3),
    }


@pytest.mark.parametrize("case", hard_cases())
def test_hard_data_leave_no_dead_atoms(case):
    samples, n_atoms, sparsity = hard_cases()[case]
    keys, parts = f"model.atoms={n_atoms} model.sparsity={sparsity}", np.split(samples, 5)
    errors = []
    for ours in (run(f"{keys} seed={seed}", parts) for seed in range(3)):  # one run's length is up to chance
        codes = omp(samples, ours.model, sparsity)
        assert ours.summary["converged"]
        assert len(np.unique(codes.indices[codes.values != 0])) >= 0.9 * n_atoms
        errors.append(relative_error(samples, ours.model, sparsity))
    ksvd = run(f"{keys} method.name=ksvd iterations=15", parts)
    assert np.mean(errors) < 1.6 * relative_error(samples, ksvd.model, sparsity)


@pytest.mark.parametrize("power", [-500, -11, 19, 500])
def test_scale_changes_no_bit(power):
    rng = np.random.default_rng(0)
    parts = np.split(mixtures(unit(rng.normal(size=(16, 12))), 2, 900, rng), 3)
    plain, scaled = (run("model.atoms=16", [part * scale for part in parts]) for scale in (1, 2.0**power))
    assert np.array_equal(plain.model, scaled.model)
    assert scaled.summary["error"] == pytest.approx(plain.summary["error"] * 2.0**power)


@pytest.fixture(scope="module")
def photographs():
    names = ("camera", "coins", "text")
    return [extract_patches(getattr(skimage.data, name)()[:170, :380, None], 8, 3) for name in names]


def test_as_good_as_ksvd_on_photographs(photographs):
    held_out = np.concatenate([part[::5] for part in photographs]).astype(float)
    parts = [np.delete(part, slice(None, None, 5), axis=0) for part in photographs]
    ours, ksvd = (
        run(f"model.atoms=96 {keys}", parts).model for keys in ("", "method.name=ksvd iterations=10")
    )
    assert relative_error(held_out, ours, 10) < 1.01 * relative_error(held_out, ksvd, 10)


def test_threads_change_no_bit(photographs, monkeypatch):
    models = []
    for threads in (1, 2):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        with coding_threads(threads):
            models.append(run("iterations=12", photographs).model)
    assert np.array_equal(*models)
