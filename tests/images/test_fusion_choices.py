"""`auto` on the kinds of sources that people fuse."""

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage import data

from ddl_mpi import fuse
from ddl_mpi.metrics import psnr
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images import sharpness
from ddl_mpi.tasks.images.fusion import run_fusion
from ddl_mpi.tasks.images.training import picture_config

QUICK = {"atoms": 64, "iterations": 3}
SCENE = data.coffee()[60:252, 180:372]
GREY = SCENE[..., 1] / 1.0


def outcome_of(sources, **options):
    return run_fusion(sources, "auto", picture_config(**QUICK), World(), **options)


def smooth_field(width):
    field = gaussian_filter(np.random.default_rng(0).normal(size=GREY.shape), width)
    return (field - field.min()) / np.ptp(field)


@pytest.mark.parametrize("order", [1, -1])
def test_a_warm_body_in_dark_clothes_stands_out(order):
    rows, columns = np.indices(GREY.shape)
    body = np.hypot((rows - 90) / 3, columns - 60) < 6
    thermal, visible = np.where(body, 180, 80 + 40 * smooth_field(12)), np.where(body, 10, GREY)
    fused = fuse([visible, thermal][::order], **QUICK)
    warm, kept = ((each - gaussian_filter(each, 25))[body].mean() for each in (thermal, fused))
    assert 0.8 * warm < kept < 1.3 * warm


@pytest.mark.parametrize("stops", [(-2, 0, 2), (4, 0, -4), (0, 1)])
def test_exposures_are_recognised_and_not_burnt(stops):
    light = (SCENE / 255) ** 2.2 * 2 ** (3 * smooth_field(40)[..., None] - 1)
    series = [np.uint8(255 * (light * 2.0**stop).clip(0, 1) ** (1 / 2.2)) for stop in stops]
    outcome = outcome_of(series)
    burnt = [np.mean(each == 255) for each in series]
    assert outcome.facts["rule"] == "exposure"
    assert np.mean(outcome.values == 255) < min(burnt) + 0.02 < max(burnt)
    assert 70 < outcome.values.mean() < 180


@pytest.mark.parametrize("gain", [1, 0.6])
def test_thin_vessels_of_the_softer_source_are_kept(gain):
    rows, columns = np.indices(GREY.shape)
    vessels = np.abs(rows % 64 - 32 - 12 * np.sin(columns / 9)) < 0.8
    contrasted = gain * gaussian_filter(GREY, 1.5) / 2 + 110 * vessels
    fused = fuse([GREY / 2, contrasted], **QUICK)
    assert (fused - gaussian_filter(fused, 3))[vessels].mean() > 70


def small_regions():
    inside, soft = smooth_field(4) > 0.5, gaussian_filter(GREY, 2)
    return [np.where(inside, GREY, soft), np.where(inside, soft, GREY)]


def noisy_stack():
    depth, random = 11 * smooth_field(25), np.random.default_rng(0)
    blurs = np.array([gaussian_filter(GREY, width / 2) for width in range(12)])
    stack = [
        np.take_along_axis(blurs, abs(depth - focus).round().astype(int)[None], 0)[0] for focus in range(12)
    ]
    return list(stack + random.normal(0, 3, np.shape(stack)))


@pytest.mark.parametrize("stack", [small_regions, noisy_stack])
def test_auto_is_not_clearly_behind_another_rule(stack):
    scores = [
        psnr(GREY, fuse(stack(), rule=rule, **QUICK)) for rule in ("auto", "bands", "pyramid", "wavelet")
    ]
    assert scores[0] > max(scores[1:]) - 0.5


def test_strips_leave_no_seams(monkeypatch):
    sources = [np.vstack([each, each[::-1], each]) for each in small_regions()]
    whole = fuse(sources, **QUICK)
    monkeypatch.setattr(sharpness, "_STRIP_VALUES", 1)
    assert np.abs(fuse(sources, **QUICK) - whole).max() < 1


def test_a_shifted_source_is_moved_back(focus_stack):
    near, far = focus_stack(data.coffee()[50:250, 170:370])
    sources, sharp = [near[8:-8, 8:-8], far[5:-11, 13:-3]], data.coffee()[58:242, 178:362]
    outcome = outcome_of(sources)
    assert (outcome.facts["rule"], outcome.facts["shifts"]) == ("focus", {"source 1": [-3, 5]})
    assert psnr(sharp[:-3], outcome.values[:-3]) > 40
    assert "shifts" not in outcome_of(sources, align=False).facts


def test_unlike_or_aligned_sources_stay_where_they_are(focus_stack):
    for sources in ([GREY, data.camera()[:192, :192] / 1.0], focus_stack(data.brick()[:192, :192], 3)):
        assert "shifts" not in outcome_of(sources).facts
