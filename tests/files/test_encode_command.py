from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from PIL import Image

from ddl_mpi.readers import samples
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.reader import read_samples
from ddl_mpi.sparse.packing import unpack_codes
from ddl_mpi.storage import codes
from ddl_mpi.storage.dictionaries import save_dictionary

RANDOM = np.random.default_rng(0)
ATOMS = np.linalg.qr(RANDOM.normal(size=(16, 16)))[0][:12]
CODES = RANDOM.permuted(np.hstack([RANDOM.uniform(1, 2, (40, 2)), np.zeros((40, 10))]), axis=1)


def load_hdf5(path):
    with h5py.File(path) as file:
        parts = tuple(file[name][()] for name in ("data", "indices", "indptr"))
        return scipy.sparse.csr_matrix(parts, tuple(file["shape"])).toarray()


LOADERS = {
    "npz": lambda path: scipy.sparse.load_npz(path).toarray(),
    "npy": np.load,
    "csv": lambda path: np.loadtxt(path, delimiter=",", skiprows=1),
    "mat": lambda path: scipy.io.loadmat(path, spmatrix=False)["codes"].toarray(),
    "h5": load_hdf5,
}


@pytest.fixture(autouse=True)
def files(command, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "_BLOCK_VALUES", 200)
    monkeypatch.setattr(codes, "_DENSE_VALUES", 200)
    save_dictionary(tmp_path / "run" / "dictionary.h5", ATOMS, sparsity=2)
    np.save("y.npy", CODES @ ATOMS)


@pytest.mark.parametrize("kind", LOADERS)
def test_known_codes_come_back_in_every_format(command, kind):
    command(f"encode y.npy --dictionary run --out codes.{kind}")
    np.testing.assert_allclose(LOADERS[kind](f"codes.{kind}"), CODES, atol=1e-9)


def test_the_papers_orientation(command):
    scipy.io.savemat("paper.mat", {"D": ATOMS.T, "Y": (CODES @ ATOMS).T})
    line = "encode paper.mat --array Y --dictionary paper.mat --atoms columns --out codes.npy"
    assert "--sparsity" in command(line, 2)
    assert "--samples columns" in command(f"{line} --sparsity 2", 2)
    command(f"{line} --sparsity 2 --samples columns")
    np.testing.assert_allclose(np.load("codes.npy"), CODES, atol=1e-9)


def test_a_picture_is_cut_to_fit_the_atoms(command):
    pixels = RANDOM.integers(0, 256, (9, 7), np.uint8)
    Image.fromarray(pixels).save("p.png")
    command("encode p.png --dictionary run --sparsity 12 --out codes.npy")
    np.testing.assert_allclose(
        np.load("codes.npy"), extract_patches(pixels[..., None] / 255, 4, 1) @ ATOMS.T, atol=1e-3
    )


def test_nothing_is_overwritten(command):
    assert "input" in command("encode y.npy --dictionary run --out y.npy --overwrite", 2)
    assert "input" in command("encode y.npy --dictionary run --out run/dictionary.h5 --overwrite", 2)
    command("encode y.npy --dictionary run --out codes.npz")
    assert "--overwrite" in command("encode y.npy --dictionary run --out codes.npz", 2)


def test_the_coder_follows_the_dictionary_unless_options_say_otherwise(command, tmp_path):
    save_dictionary(tmp_path / "lasso.h5", ATOMS, sparsity=1, coder="lasso", alpha=0.5, positive=True)
    signed = CODES * (-1) ** np.arange(12)
    np.save("y.npy", signed @ ATOMS)
    for options, expected in {
        "lasso.h5": np.maximum(signed - 0.5, 0),
        "lasso.h5 --no-positive --alpha 0.25": signed - 0.25 * np.sign(signed),
        "lasso.h5 --coder omp --sparsity 2": np.maximum(signed, 0),
        "run --alpha 0.25 --positive": np.maximum(signed - 0.25, 0),
        "run --coder lasso": signed - 0.1 * np.sign(signed) * np.linalg.norm(signed, axis=1, keepdims=True),
    }.items():
        command(f"encode y.npy --out codes.npy --overwrite --dictionary {options}")
        np.testing.assert_allclose(np.load("codes.npy"), expected, atol=1e-9)


@pytest.mark.parametrize("kind", ["npy", "csv", "h5"])
def test_gaps_are_refused_or_kept_through_shards_and_filled(command, kind):
    whole = CODES @ ATOMS + 1e-6 * RANDOM.normal(size=(40, 16))
    gaps = np.arange(16) == np.arange(40)[:, None] % 20
    gaps[:, 7] = True
    names = ["=1+1", *"bcdefghijklmnop"]
    pd.DataFrame(np.where(gaps, np.nan, whole), columns=names).to_csv("gaps.csv", index=False)
    assert "--allow-missing" in command("shard gaps.csv --out shards", 2)
    command("shard gaps.csv --out shards --allow-missing --nodes 3 --in-order")
    line = f"encode shards --dictionary run --out codes.npz --filled f.{kind} --reconstructed r.{kind}"
    assert "--allow-missing" in command(line, 2)
    command(f"{line} --allow-missing")
    filled, fitted = (read_samples([Path(f"{name}.{kind}")], samples.Reading()).whole() for name in "fr")
    np.testing.assert_allclose(fitted, CODES @ ATOMS, atol=1e-4)
    np.testing.assert_allclose(filled, np.where(gaps, fitted, whole), atol=1e-12)


def test_column_names_stay_text(command):
    names = ["=A1", "@b", *"cdefghijklmnop"]
    pd.DataFrame(ATOMS, columns=names).to_csv("atoms.csv", index=False)
    command("encode y.npy --dictionary atoms.csv --sparsity 2 --out codes.npz --filled filled.csv")
    assert list(pd.read_csv("filled.csv"))[:3] == ["'=A1", "'@b", "c"]


def test_scores_single_out_the_sample_that_does_not_fit(command):
    rows = CODES @ ATOMS
    rows[17] += 2 * scipy.linalg.null_space(ATOMS)[:, 0]
    np.save("y.npy", rows)
    command("encode y.npy --dictionary run --out codes.npz --scores scores.csv")
    np.testing.assert_allclose(pd.read_csv("scores.csv")["rms_error"], 0.5 * (np.arange(40) == 17), atol=1e-9)


def test_the_bits_that_are_printed_are_those_of_the_file(command):
    line = "encode y.npy --dictionary run --code-step 0.25 --raw-bits 12"
    printed, packed = command(f"{line} --out codes.bits"), Path("codes.bits").read_bytes()
    rounded = np.rint(CODES * 4) / 4
    assert np.array_equal(unpack_codes(packed).toarray(), rounded)
    assert f"take {8 * len(packed) / 40:.1f} bits per sample" in printed and "take 192.0 at 12" in printed
    assert f"error {np.linalg.norm(rounded - CODES) / np.linalg.norm(CODES):.3g}" in printed
    command(f"{line} --out codes.npy")
    assert np.array_equal(np.load("codes.npy"), rounded)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--coder omp --alpha 1", "--alpha"),
        ("--alpha -1", "at least 0"),
        ("--allow-missing --drop-missing", "not both"),
        ("--code-bits 8 --code-step 1", "not both"),
        ("--code-step 0", "above 0"),
        ("--filled codes.npy", "same file"),
        ("--filled y.npy --overwrite", "input"),
        ("--scores scores.xlsx", "--scores"),
    ],
)
def test_bad_options_write_nothing(command, options, message):
    assert message in command(f"encode y.npy --dictionary run --out codes.npy {options}", 2)
    assert not Path("codes.npy").exists()


def test_infinity_is_no_gap(command):
    np.save("y.npy", np.vstack([np.full(16, np.nan), np.full(16, np.inf), CODES @ ATOMS]))
    assert "row 2, column 1" in command("encode y.npy --dictionary run --out codes.npy --allow-missing", 2)
