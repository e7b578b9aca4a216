"""Column names, and how samples were cut, wherever features meet."""

import json
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ddl_mpi import DistributedKSVD, InputError, LocalityADLClassifier, sparse_encode
from ddl_mpi.features import Features, column_order, common_features
from ddl_mpi.storage.dictionaries import load_dictionary, save_dictionary

RANDOM = np.random.default_rng(0)
NAMES, SHUFFLED = list("abcdef"), list("cafbed")
SITES = [pd.DataFrame(RANDOM.integers(-99, 99, (120, 6)) / 8, columns=NAMES) for _ in range(3)]
MIXED = [SITES[0], SITES[1][SHUFFLED], SITES[2][NAMES[::-1]]]
RUN = "run r.toml --set iterations=3 --set model.atoms=8 --set model.sparsity=2"


def learner(**params):
    return DistributedKSVD(8, 2, max_iter=3, **params)


def atoms_of(run):
    return load_dictionary(Path(run))[0]


@pytest.fixture(scope="module")
def plain():
    return learner().fit([site.to_numpy() for site in SITES])


@pytest.fixture(autouse=True)
def files(command):
    Path("r.toml").touch()
    for number, site in enumerate(MIXED):
        site.to_csv(f"{number}.csv", index=False)


@pytest.fixture
def own_shards(command):
    for number in range(3):
        command(f"shard {number}.csv --out s{number}")
    return [f"s{number}/node-0.h5" for number in range(3)]


def test_every_way_to_fit_matches_columns_by_name(command, plain, own_shards):
    for given in (MIXED, ["0.csv", "1.csv", "2.csv"], own_shards, [MIXED[0], "1.csv", own_shards[2]]):
        model = learner().fit(given)
        assert np.array_equal(model.components_, plain.components_)
        assert model.feature_names_in_.tolist() == NAMES
        assert np.array_equal(model.transform(given), plain.transform(np.concatenate(SITES)))
    Path("r.toml").write_text(f"data.path = {own_shards}")
    command(f"{RUN} --out run")
    assert np.array_equal(atoms_of("run"), plain.components_)
    assert DistributedKSVD.load("run").feature_names_in_.tolist() == NAMES


def test_shards_whose_names_are_only_in_the_index(plain, own_shards):
    for path in own_shards:
        with h5py.File(path, "r+") as file:
            del file.attrs["features"]
    assert np.array_equal(learner().fit(own_shards).components_, plain.components_)


def test_nameless_samples_go_by_position_unless_that_is_in_doubt(plain):
    model = learner().fit([SITES[0].to_numpy(), *SITES[1:]])
    assert np.array_equal(model.components_, plain.components_)
    with pytest.raises(InputError, match=r"order of node 0's array, which names none"):
        learner().fit([SITES[0].to_numpy(), *MIXED[1:]])
    with pytest.raises(InputError, match=r"different columns \('a', 'z'\)"):
        learner().fit([SITES[0], SITES[1].rename(columns={"a": "z"})])


def test_a_dictionary_knows_its_columns(command, plain):
    learner().fit(MIXED).save("model.h5")
    pd.DataFrame(plain.components_, columns=NAMES)[SHUFFLED].to_csv("atoms.csv", index=False)
    about = json.dumps({"columns": NAMES})
    save_dictionary(Path("first.h5"), plain.components_, estimator=about)
    expected = plain.transform(SITES[2].to_numpy())
    for name in ("model.h5", "atoms.csv", "first.h5"):
        command(f"encode 2.csv --dictionary {name} --sparsity 2 --out codes.npy --overwrite")
        np.testing.assert_allclose(np.load("codes.npy"), expected, atol=1e-9)
    np.testing.assert_allclose(sparse_encode(MIXED[2], pd.read_csv("atoms.csv"), 2).toarray(), expected)
    assert np.array_equal(DistributedKSVD.load("model.h5").transform(MIXED[2].assign(note="x")), expected)


def test_a_start_is_put_in_the_order_of_the_data(plain):
    start = pd.DataFrame(RANDOM.integers(1, 9, (8, 6)), columns=NAMES)
    np.save("start.npy", start.to_numpy())
    start[SHUFFLED].to_csv("start.csv", index=False)
    named = Features(6, tuple(SHUFFLED)).attributes()
    save_dictionary(Path("start.h5"), start[SHUFFLED].to_numpy(), **named)
    first, *others = (
        learner(settings={"model.start": f"start.{kind}"}).fit(SITES).components_
        for kind in ("npy", "csv", "h5")
    )
    assert all(np.array_equal(first, other) for other in others)
    assert not np.allclose(first, plain.components_)


def test_a_classifier_from_shards_knows_its_columns(command):
    for number, site in enumerate(MIXED):
        site.assign(label=site["a"] > 0).to_csv(f"{number}.csv", index=False)
        command(f"shard {number}.csv --out s{number}")
    command("classify fit s0 s1 --out model --set method.n_components=60")
    command("classify predict 2.csv --model model --out labels.csv")
    model = LocalityADLClassifier.load("model")
    expected = model.predict(SITES[2])
    assert np.mean(expected == (SITES[2]["a"] > 0).astype(str)) > 0.75
    assert np.array_equal(model.predict(MIXED[2]), expected)
    assert pd.read_csv("labels.csv", dtype=str)["label"].tolist() == expected.tolist()


def test_windows_keep_their_length_and_channels(command):
    command("shard 0.csv 1.csv --window 2 --out shards")
    windows = np.hstack([SITES[1][:-1], SITES[1][1:]])
    with h5py.File("shards/node-1.h5") as file:
        assert np.array_equal(file["Y"], windows)
    command(f"{RUN} --out run")
    np.save("cut.npy", windows)
    for name in ("1.csv", "cut.npy", "shards/node-1.h5"):
        command(f"encode {name} --dictionary run --out codes.npy --overwrite")
        np.testing.assert_allclose(np.load("codes.npy"), sparse_encode(windows, atoms_of("run"), 2).toarray())
    command("shard 1.csv --columns a,b,c --window 4 --out other")
    assert "windows of 4 steps" in command("encode other --dictionary run --out other.npy", 2)
    with pytest.raises(InputError, match="cut them alike"):
        learner().fit(["shards/node-0.h5", "other/node-0.h5"])


def test_patches_keep_their_size_and_means(command):
    Image.fromarray(RANDOM.integers(0, 256, (20, 20), np.uint8)).save("p.png")
    command("shard p.png --patch 4 --keep-mean --out shards")
    command("shard p.png --patch 4 --out centred")
    command(f"{RUN} --out run")
    assert tuple(load_dictionary(Path("run"))[1]["patch_shape"]) == (4, 4, 1)
    command("encode p.png --dictionary run --out picture.npy")
    command("encode shards --dictionary run --out shards.npy")
    assert np.array_equal(np.load("picture.npy"), np.load("shards.npy"))
    assert "means removed" in command("encode centred --dictionary run --out centred.npy", 2)
    assert "cut them alike" in command(f"{RUN} --set data.path=centred --set model.start=run --out new", 2)
    assert "cut them alike" in command("shard shards centred --out both", 2)


def test_whole_pictures_keep_their_shape():
    with pytest.raises(InputError, match="2 x 3 x 1"):
        common_features([("a", Features(6, pixels=(2, 3, 1))), ("b", Features(6, pixels=(3, 2, 1)))])


@pytest.mark.parametrize(
    ("own", "wanted", "order"),
    [
        (["t", "T"], ["T", "t"], [1, 0]),
        (["Wind\n(m/s)", "e\u0301"], ["\u00c9", "wind (m/s)"], [1, 0]),
        (["107", "101"], ["101", "107"], [1, 0]),
        (["0", "1"], ["a", "b"], None),
        (["a", "a"], ["a", "a"], None),
    ],
)
def test_spellings_of_names(own, wanted, order):
    found = column_order(Features(2, tuple(own)), Features(2, tuple(wanted)), "one", "other")
    assert (found if found is None else found.tolist()) == order


def test_repeated_names_cannot_be_reordered():
    with pytest.raises(InputError, match="repeated"):
        column_order(Features(3, ("a", "a", "b")), Features(3, ("b", "a", "a")), "one", "other")
