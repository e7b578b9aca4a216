"""No-data pixels stay no-data, and do not affect the others."""

import shlex

import h5py
import numpy as np
import pytest
import tifffile

from ddl_mpi import InputError, denoise, fuse, inpaint
from ddl_mpi.cli.main import main
from ddl_mpi.metrics import psnr
from ddl_mpi.readers.pictures import read_picture

QUICK = {"atoms": 64, "iterations": 3}
MARKS = {
    "largest float": (np.float32, np.finfo(np.float32).min, "-3.40282e+38"),
    "-9999": (np.int16, -9999, "-9999"),
    "inside the range": (np.uint8, 30, "30"),
    "NaN": (np.float64, np.nan, None),
    "mask page": (np.uint8, 255, None),
}


@pytest.fixture
def gap(grey):
    rows, columns = np.indices(grey.shape)
    return (rows + columns < 30) | (np.hypot(rows - 60, columns - 70) < 6)


def save(name, values, gap, how):
    dtype, value, text = MARKS[how]
    values = np.rint(values).clip(0, 255).astype(dtype)
    values[values == value] -= 1
    values[gap] = value
    with tifffile.TiffWriter(name) as file:
        file.write(values, extratags=[(42113, "s", 0, text, True)] if text else [])
        if how == "mask page":
            file.write(~gap, photometric="mask", subfiletype=4)


def run(line):
    return main(shlex.split(line))


@pytest.mark.parametrize("how", MARKS)
@pytest.mark.parametrize("task", ["denoise", "inpaint", "fuse", "fuse --rule wavelet"])
def test_commands_keep_the_gap_and_the_quality(tmp_path, monkeypatch, grey, gap, focus_stack, task, how):
    monkeypatch.chdir(tmp_path)
    random, (near, far) = np.random.default_rng(0), focus_stack(grey)
    source = {"denoise": grey + random.normal(0, 20, grey.shape), "inpaint": grey}.get(task, near)
    tifffile.imwrite("mask.tif", np.uint8((random.random(grey.shape) < 0.5) & ~gap))
    tifffile.imwrite("clean.tif", grey)
    save("far.tif", far, gap & False, how)
    others = {"denoise": "", "inpaint": "--mask mask.tif"}.get(task, "far.tif")
    scores = []
    for name, where in (("whole", gap & False), ("holed", gap)):
        save(f"{name}.tif", source, where, how)
        options = f"--out {name}-out.tif --atoms 64 --iterations 3 --reference clean.tif --run-dir {name}"
        assert run(f"{task} {name}.tif {others} {options}") == 0
        scores.append(
            psnr(
                np.ma.masked_array(grey, gap),
                np.ma.masked_array(tifffile.imread(f"{name}-out.tif", key=0), gap),
            )
        )
    np.testing.assert_array_equal(read_picture("holed-out.tif").no_data[..., 0], gap)
    assert min(scores[0], 40) - 1 < scores[1]
    if how != "mask page":
        np.testing.assert_allclose(tifffile.imread("holed-out.tif")[gap], MARKS[how][1], rtol=1e-5)


@pytest.mark.parametrize(
    "task",
    [
        lambda picture: denoise(picture, **QUICK),
        lambda picture: inpaint(picture, np.eye(80, 90, 30), [picture], **QUICK),
        lambda picture: fuse([np.ma.filled(picture[::-1], 9), picture], **QUICK),
    ],
)
def test_what_lies_under_a_masked_array_never_matters(colour, task):
    gap = np.zeros(colour.shape, bool)
    gap[50:60, :20] = gap[70, 5, 1] = True
    first, second = (task(np.ma.masked_array(np.where(gap, junk, colour), gap)) for junk in (np.inf, -1e30))
    np.testing.assert_array_equal(first.mask, gap)
    np.testing.assert_array_equal(first.data[~gap], second.data[~gap])


def test_no_data_under_the_mask_is_filled(tmp_path, monkeypatch, capsys, grey, gap):
    monkeypatch.chdir(tmp_path)
    save("in.tif", grey, gap, "inside the range")
    tifffile.imwrite("mask.tif", np.uint8(gap))
    assert run("inpaint in.tif --mask mask.tif --out out.png --atoms 64 --iterations 3") == 0
    assert run("denoise in.tif --out other.png") == 2
    assert "cannot hold no-data marks" in capsys.readouterr().err


def test_noise_is_estimated_between_scattered_gaps(grey):
    random = np.random.default_rng(0)
    noisy = np.where(random.random(grey.shape) < 0.3, np.nan, grey + random.normal(0, 20, grey.shape))
    assert psnr(grey + 0 * noisy, denoise(noisy)) > psnr(grey + 0 * noisy, noisy) + 3
    with pytest.raises(InputError, match="give sigma"):
        denoise(np.where(np.indices(grey.shape).sum(axis=0) % 2, np.nan, grey))


@pytest.mark.parametrize("how", MARKS)
def test_shards_hold_the_patches_that_touch_no_gap(tmp_path, monkeypatch, grey, gap, how):
    monkeypatch.chdir(tmp_path)
    save("in.tif", grey, gap, how)
    assert run("shard in.tif --out shards --patch 4 --step 1 --keep-mean") == 0
    values, holes = (
        np.lib.stride_tricks.sliding_window_view(each, (4, 4)).reshape(-1, 16)
        for each in (tifffile.imread("in.tif", key=0), gap)
    )
    white = {"i": 32767, "u": 255, "f": 1}[values.dtype.kind]
    with h5py.File("shards/node-0.h5") as file:
        np.testing.assert_allclose(file["Y"][()], values[~holes.any(axis=1)] / white, rtol=1e-6)


def test_a_large_gap_in_one_source_changes_neither_the_rule_nor_the_rest(grey, focus_stack):
    near, far = focus_stack(grey / 1.0)
    near[:60] = np.nan
    fused = fuse([near, far], **QUICK)
    assert np.isnan(fused[:60]).all()
    assert np.mean(np.abs(fused - grey)[60:] < 0.01) > 0.7  # the rule "focus" copies
    far[:60] = 0
    np.testing.assert_allclose(fuse([near, far], **QUICK), fused, atol=0.5)
    far[60:] = np.nan
    with pytest.raises(InputError, match="no pixel has data in every source"):
        fuse([near, far])
