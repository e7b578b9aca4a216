import pickle

import h5py
import numpy as np
import pandas as pd
import pytest

from ddl_mpi import DistributedKSVD, InputError
from ddl_mpi.cli.main import main
from tests.learning.helpers import BLOCK_METHODS, mixtures, unit

TRUTH = unit(np.random.default_rng(0).normal(size=(20, 16)))


def piece(seed, truth=TRUTH, count=200, noise=0.0):
    random = np.random.default_rng(seed)
    return [mixtures(truth, 2, count, random) + noise * random.normal(size=(count, 16)) for _ in range(4)]


def fitted(**options):
    return DistributedKSVD(n_nonzero_coefs=2, dict_init=TRUTH, **options).partial_fit(piece(0))


def likeness(model, truth):
    return np.abs((model.components_ * truth).sum(axis=1))


@pytest.mark.parametrize("method", BLOCK_METHODS)
def test_changed_atoms_are_found_and_the_others_keep_their_places(method):
    model, changed = (
        fitted(method=method),
        np.r_[unit(np.random.default_rng(1).normal(size=(5, 16))), TRUTH[5:]],
    )
    for call in range(1, 21):
        assert likeness(model.partial_fit(piece(call, changed)), TRUTH)[5:].min() > 0.98
    assert np.abs(changed @ model.components_.T).max(axis=1).min() > 0.98


@pytest.mark.parametrize(("forget", "share"), [(0, 1 / 2), (0.5, 2 / 3), (1, 1)])
def test_atoms_follow_the_data_at_the_stated_rate(forget, share):
    moved = unit(TRUTH + 0.03 * np.random.default_rng(2).normal(size=TRUTH.shape))
    model = fitted(forget=forget).partial_fit(piece(1, moved))
    way = moved - TRUTH
    assert ((model.components_ - TRUTH) * way).sum() / (way * way).sum() == pytest.approx(share, abs=0.07)
    assert model.summary_["remembered"] == 800 * (2 - forget)


def test_one_pass_is_about_as_good_as_fit_in_constant_memory():
    pieces, test, sizes = [piece(call, noise=0.03) for call in range(10)], piece(99, noise=0.03), []
    model = DistributedKSVD(20, 2)
    for part in pieces:
        sizes.append(len(pickle.dumps(model.partial_fit(part))))
    whole = DistributedKSVD(20, 2).fit([np.concatenate(parts) for parts in zip(*pieces, strict=True)])
    assert 1 - model.score(test) < 1.04 * (1 - whole.score(test))
    assert sizes[-1] < 1.1 * sizes[1]


def test_a_saved_model_goes_on_alike(tmp_path):
    model = fitted().partial_fit(piece(1))
    model.save(tmp_path / "model.h5")
    loaded = DistributedKSVD.load(tmp_path / "model.h5").partial_fit(piece(2))
    assert np.array_equal(loaded.components_, model.partial_fit(piece(2)).components_)


def test_columns_of_later_pieces_may_come_in_another_order():
    names = list("abcdefghijklmnop")
    model = DistributedKSVD(20, 2, dict_init=TRUTH).partial_fit(
        [pd.DataFrame(part, columns=names) for part in piece(0)]
    )
    model.partial_fit([pd.DataFrame(part, columns=names)[names[::-1]] for part in piece(1)])
    assert list(model.feature_names_in_) == names
    assert likeness(model, TRUTH).min() > 0.99


@pytest.mark.parametrize(
    ("X", "options"),
    [
        (piece(1)[0][:, :9], {}),
        (piece(1)[0] * np.nan, {}),
        (piece(1), {"forget": 2}),
        (piece(1), {"settings": {"privacy.epsilon": 1.0}}),
    ],
)
def test_a_refused_piece_leaves_the_model_as_it_was(X, options):
    model = fitted().set_params(**options)
    before = model.components_.copy()
    with pytest.raises(InputError):
        model.partial_fit(X)
    assert np.array_equal(model.components_, before)


def test_a_single_sample_does_no_harm():
    model = fitted().partial_fit(piece(1, count=1)[0])
    assert likeness(model, TRUTH).min() > 0.99


def test_the_command_does_what_partial_fit_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = DistributedKSVD(20, 2).fit(piece(0), out="day0")
    for day in (1, 2):
        (tmp_path / f"new{day}").mkdir()
        for node, part in enumerate(piece(day)):
            with h5py.File(f"new{day}/node-{node}.h5", "w") as file:
                file["Y"] = part
        assert main(f"update day{day - 1} new{day} --out day{day}".split()) == 0
        model.partial_fit(piece(day))
    assert np.allclose(DistributedKSVD.load("day2").components_, model.components_, atol=1e-3)
    before = (tmp_path / "day2/dictionary.h5").read_bytes()
    assert main(["update", "day2", "new1", "--out", "day2", "--overwrite"]) == 2
    assert (tmp_path / "day2/dictionary.h5").read_bytes() == before


def test_short_pieces_are_topped_up_and_no_pickle_holds_them():
    model, changed = fitted(), np.r_[unit(np.random.default_rng(1).normal(size=(5, 16))), TRUTH[5:]]
    for call in range(1, 31):
        model.partial_fit(last := piece(call, changed, count=25))
    assert np.mean(np.abs(changed @ model.components_.T).max(axis=1) > 0.98) >= 0.9
    assert last[0][-1].tobytes() not in pickle.dumps(model)


def test_a_sensor_may_be_down_everywhere_for_a_piece():
    parts = [np.where(np.arange(16) == 3, np.nan, part) for part in piece(1)]
    assert likeness(fitted(allow_missing=True).partial_fit(parts), TRUTH).min() > 0.99


def test_pieces_that_are_too_short_to_share_anything_add_up():
    model = fitted().partial_fit(piece(1, count=1))
    assert model.summary_["withheld"] == 1
    for call in range(2, 12):
        assert likeness(model.partial_fit(piece(call, count=3)), TRUTH).min() > 0.99
    assert model.summary_["withheld"] < 0.7
