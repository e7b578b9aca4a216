"""A stream keeps its atoms unless new samples outweigh those behind them."""

import pickle
from copy import deepcopy
from pathlib import Path

import h5py
import numpy as np
import pytest

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from ddl_mpi.storage.atom_statistics import AtomStatistics
from ddl_mpi.storage.dictionaries import load_dictionary
from tests.learning.helpers import mixtures, unit

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # findings about the idle batches

ATOMS, NEW_ATOM = np.split(unit(np.random.default_rng(3).normal(size=(21, 16))), [20])
POSITIVE_ATOMS = unit(np.random.default_rng(3).random((20, 16)) ** 4)
SECURE_SUMS = {"method": "block-tree", "settings": {"privacy.secure_sums": True}}


def draw_shards(rng, atoms=ATOMS, row_count=300, node_count=3, low=-1.0):
    shape = row_count, atoms.shape[1]
    return [
        mixtures(atoms, 2, row_count, rng, low) + 0.01 * rng.normal(size=shape) for _ in range(node_count)
    ]


def fit_model(shards, atoms=ATOMS, **options):
    return DistributedKSVD(n_nonzero_coefs=2, dict_init=atoms, max_iter=9, **options).fit(shards)


def compute_cosines(model, atoms=ATOMS):
    return np.abs(np.einsum("ij,ij->i", model.components_, atoms))


def read_statistics(path):
    return AtomStatistics.from_attributes(*load_dictionary(Path(path)))


def write_shards(directory, shards):
    directory.mkdir()
    for node, rows in enumerate(shards):
        with h5py.File(directory / f"node-{node}.h5", "w") as file:
            file["Y"] = rows


@pytest.fixture(scope="module")
def fitted_model():
    return fit_model(draw_shards(np.random.default_rng(0), row_count=1000))


@pytest.fixture
def model(fitted_model):
    return deepcopy(fitted_model)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


IDLE_BATCHES = {
    "faint noise": lambda rng: 0.01 * rng.normal(size=(3, 300, 16)),
    "large noise": lambda rng: 100 * rng.normal(size=(3, 300, 16)),
    "small batch of noise": lambda rng: 0.2 * rng.normal(size=(3, 25, 16)),
    "constant": lambda rng: 0.5 + 0.01 * rng.normal(size=(3, 300, 16)),
    "zero": lambda rng: np.zeros((3, 300, 16)),
}


@pytest.mark.parametrize("name", IDLE_BATCHES)
def test_idle_batches_change_neither_atoms_nor_weights(model, rng, name, tmp_path):
    atoms = model.set_params(forget=1.0).components_.copy()
    model.save(tmp_path / "before.h5")
    for _ in range(3):
        model.partial_fit(list(IDLE_BATCHES[name](rng)))
    model.save(tmp_path / "after.h5")
    np.testing.assert_array_equal(model.components_, atoms)
    np.testing.assert_array_equal(
        *(read_statistics(tmp_path / f"{n}.h5").weights for n in ("before", "after"))
    )


def test_faint_correlated_noise_preserves_atoms(model, rng):
    for _ in range(6):
        model.partial_fit(list(0.001 * rng.normal(size=(3, 300, 16)).cumsum(axis=2)))
    assert compute_cosines(model).min() > 0.999


@pytest.mark.parametrize(
    "options",
    [
        {"forget": 0.0},
        {"forget": 1.0},
        {"method": "walk"},
        {"method": "ksvd"},
        {"coder": "lasso"},
        {"positive": True},
        {"allow_missing": True},
        SECURE_SUMS,
    ],
    ids=str,
)
def test_batches_of_few_atoms_preserve_all_atoms(options, rng):
    atoms, low = (POSITIVE_ATOMS, 0.0) if options.get("positive") else (ATOMS, -1.0)
    model = fit_model(draw_shards(rng, atoms, node_count=4, low=low), atoms, **options)
    for _ in range(3):
        shards = np.array(draw_shards(rng, atoms[:4], 100, 4, low))
        shards[rng.random(shards.shape) < 0.15 * model.allow_missing] = np.nan
        assert compute_cosines(model.partial_fit(list(shards)), atoms).min() > 0.99


@pytest.mark.parametrize("gain", [1, 1e-4])
def test_active_node_is_followed_beside_idle_node(model, rng, gain):
    moved = unit(ATOMS + 0.04 * rng.normal(size=ATOMS.shape))
    assert compute_cosines(model, moved).mean() < 0.993
    for _ in range(5):
        shards = [*draw_shards(rng, moved, node_count=2), 0.01 * rng.normal(size=(300, 16))]
        model.set_params(forget=0.5).partial_fit([gain * rows for rows in shards])
    assert compute_cosines(model, moved).min() > 0.997


@pytest.mark.parametrize("forget", [0.0, 0.2, 1.0])
def test_new_pattern_replaces_rarest_atom_after_edit_and_reload(rng, forget, tmp_path):
    common, rare = draw_shards(rng, ATOMS[1:], 900), draw_shards(rng, ATOMS, 100)
    model = fit_model(list(np.concatenate([common, rare], axis=1)), forget=forget)
    model.components_ = -np.roll(model.components_, 7, axis=0)
    pickle.loads(pickle.dumps(model)).save(tmp_path / "model.h5")
    model = DistributedKSVD.load(tmp_path / "model.h5")
    for _ in range(3):
        model.partial_fit(draw_shards(rng, np.r_[NEW_ATOM, ATOMS[1:5]], 100))
    assert compute_cosines(model, np.roll(np.r_[NEW_ATOM, ATOMS[1:]], 7, axis=0)).min() > 0.99


def test_recurring_pattern_replaces_obsolete_atom_without_forgetting(model, rng):
    atoms = np.r_[NEW_ATOM, ATOMS[1:]]
    model.set_params(forget=0.0).partial_fit(draw_shards(rng, atoms, 150))
    assert compute_cosines(model).min() > 0.99
    for _ in range(9):
        model.partial_fit(draw_shards(rng, atoms))
    assert compute_cosines(model, atoms).min() > 0.99


@pytest.mark.parametrize("options", [{}, SECURE_SUMS], ids=str)
def test_weights_count_each_atoms_samples(rng, options, tmp_path):
    shards = np.concatenate(
        [draw_shards(rng, ATOMS[:10], 300, 4), draw_shards(rng, ATOMS[10:], 100, 4)], axis=1
    )
    fit_model(list(shards), **options).save(tmp_path / "model.h5")
    weights = read_statistics(tmp_path / "model.h5").weights
    np.testing.assert_allclose([weights[:10].sum(), weights[10:].sum()], [1200, 400], rtol=0.25)


def test_single_record_does_not_reach_statistics(rng, tmp_path):
    shards = draw_shards(rng, ATOMS[:10])
    shards[0][::100] = ATOMS[15] + 0.3 * ATOMS[16]
    fit_model(shards, settings={"method.renewal": False}).save(tmp_path / "model.h5")
    assert read_statistics(tmp_path / "model.h5").weights[15] < 0.1


def test_epsilon_stores_no_statistics(rng, tmp_path):
    options = {"method": "block-tree", "settings": {"privacy.epsilon": 5.0}, "max_iter": 2}
    model = DistributedKSVD(20, 2, **options).fit(draw_shards(rng, node_count=4), out=tmp_path / "run")
    model.save(tmp_path / "model.h5")
    assert read_statistics(tmp_path / "run") is None
    assert read_statistics(tmp_path / "model.h5") is None


def test_secure_sums_follow_nodes_too_small_to_send_alone(rng, tmp_path):
    fit_model(draw_shards(rng, node_count=4), **SECURE_SUMS).fit(
        draw_shards(rng, node_count=4), out=tmp_path / "run"
    )
    moved = unit(ATOMS + 0.04 * rng.normal(size=ATOMS.shape))
    write_shards(tmp_path / "new", draw_shards(rng, moved, 5, 60))
    assert main(f"update {tmp_path}/run {tmp_path}/new --out {tmp_path}/next --forget 1".split()) == 0
    distances = 1 - compute_cosines(DistributedKSVD.load(tmp_path / "next"), moved)
    assert distances.mean() < 0.8 * (1 - np.einsum("ij,ij->i", ATOMS, moved)).mean()


@pytest.mark.parametrize("row_count", [1, 200])
def test_first_call_preserves_dict_init(rng, row_count):
    model = DistributedKSVD(n_nonzero_coefs=2, dict_init=ATOMS)
    assert compute_cosines(model.partial_fit(draw_shards(rng, ATOMS[:4], row_count, 1))).min() > 0.99


def test_first_call_learns_from_random_dict_init(rng):
    model = DistributedKSVD(n_nonzero_coefs=2, dict_init=rng.normal(size=ATOMS.shape))
    model.partial_fit(draw_shards(rng, row_count=600))
    assert np.mean(np.abs(ATOMS @ model.components_.T).max(axis=1) > 0.99) >= 0.9


@pytest.mark.parametrize("has_statistics", [True, False])
def test_update_command_preserves_atoms(rng, has_statistics, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DistributedKSVD(n_nonzero_coefs=2, dict_init=ATOMS).fit(draw_shards(rng), out="first")
    if not has_statistics:
        with h5py.File("first/dictionary.h5", "r+") as file:
            for key in read_statistics("first").to_attributes():
                del file.attrs[key]
    batches = {
        "narrow": draw_shards(rng, ATOMS[:4], 60),
        "correlated": 0.001 * rng.normal(size=(3, 600, 16)).cumsum(axis=2),
        "zero": np.zeros((3, 50, 16)),
        "single": rng.normal(size=(1, 1, 16)),
    }
    for name, shards in batches.items():
        write_shards(tmp_path / name, shards)
        assert main(["update", "first", name, "--out", f"after-{name}"]) == 0
        assert compute_cosines(DistributedKSVD.load(f"after-{name}")).min() > 0.99


def test_damaged_statistics_are_rejected(model, tmp_path):
    model.save(tmp_path / "model.h5")
    with h5py.File(tmp_path / "model.h5", "r+") as file:
        file.attrs["atom_weights"] = np.full(20, np.nan)
    with pytest.raises(InputError, match="statistics are damaged"):
        DistributedKSVD.load(tmp_path / "model.h5")
