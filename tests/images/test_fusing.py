import numpy as np
import pytest
import tifffile
from scipy.ndimage import gaussian_filter, laplace
from skimage import data

from ddl_mpi import InputError, fuse
from ddl_mpi.consensus import maximum as consensus
from ddl_mpi.metrics import psnr, qabf
from ddl_mpi.runs.job import connect
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images.fusion import NETWORK_RULES, POOLED_RULES
from ddl_mpi.tasks.images.pyramid import collapse, details
from ddl_mpi.tasks.images.tables import fusion_table, inpainting_table
from ddl_mpi.tasks.images.training import picture_config

QUICK = {"atoms": 64, "iterations": 3}


@pytest.mark.parametrize(("topology", "nodes"), [("ring", 2), ("ring", 7), ("grid", 12), ("random", 20)])
def test_neighbours_find_the_winners_and_the_sum(monkeypatch, topology, nodes):
    monkeypatch.setattr(consensus, "_PIECE_VALUES", 1024)  # several pieces
    network = connect(picture_config(topology=topology), nodes, World()).neighbourhood
    network.survey.update(0)
    scores = np.random.default_rng(nodes).integers(0, 9, (nodes, 50, 50)).astype(np.float32)
    assert (consensus.maximum(network, scores) == scores.max(axis=0)).all()
    assert (
        consensus.wins(network, scores) == (scores.argmax(axis=0) == np.arange(nodes)[:, None, None])
    ).all()
    total = scores.sum(axis=0)
    consensus.sum_to_first(network, scores)
    assert (scores[0] == total).all()


@pytest.mark.parametrize("shape", [(8, 8), (9, 30), (33, 17)])
def test_a_pyramid_loses_nothing(shape):
    picture = np.random.default_rng(0).random(shape)
    np.testing.assert_allclose(collapse(list(details(picture, 5))), picture, atol=1e-12)


@pytest.mark.parametrize("count", [2, 4])
def test_a_focus_stack_is_copied_exactly_away_from_its_seams(focus_stack, count):
    sharp = data.astronaut()[250:378, :384]
    fused = fuse(focus_stack(sharp, count))
    assert psnr(sharp, fused) > 43
    assert np.mean(fused == sharp) > 0.85


def test_a_small_sharp_object_is_kept():
    sharp = data.gravel()[:200, :200]
    soft = gaussian_filter(sharp / 1.0, 2)
    spot = np.hypot(*(np.indices(sharp.shape) - 100)) < 15
    fused = fuse([np.where(spot, soft, sharp), np.where(spot, sharp, soft)])
    assert np.abs(fused - sharp)[spot].mean() < 0.2 * np.abs(soft - sharp)[spot].mean()


def test_a_warm_body_shows_in_a_colour_scene():
    scene = (data.grass()[:128, :128, None] // 4 + [30, 60, 10]).astype(np.uint8)
    distance = np.hypot(*(np.indices((128, 128)) - 64))
    thermal = np.where(distance < 12, 220, 60).astype(np.uint8)
    fused = fuse([np.dstack([thermal] * 3), scene]).astype(int)
    assert fused[distance < 10].mean() > fused[(distance > 14) & (distance < 30)].mean() + 100
    assert np.corrcoef(fused[distance > 30, 1], scene[distance > 30, 1])[0, 1] > 0.85
    assert np.abs(fused[..., 1] - fused[..., 0] - 30).mean() < 2


@pytest.mark.parametrize("rule", [*NETWORK_RULES, *POOLED_RULES])
def test_every_rule_sharpens_and_keeps_the_deepest_type(colour, focus_stack, rule):
    near, far = focus_stack(colour)
    fused = fuse([near, far * np.uint16(257)], rule=rule, atoms=128)
    assert (fused.dtype, fused.shape) == (np.uint16, colour.shape)
    assert psnr(colour, fused) > max(psnr(colour, near), psnr(colour, far)) + 3


@pytest.mark.parametrize("rule", ["focus", "bands", "wavelet", "pyramid", "hosvd"])
@pytest.mark.parametrize("side", [8, 45])
def test_copies_fuse_to_themselves(grey, rule, side):
    for picture in (grey[:side, :side], np.zeros((side, side), np.uint8)):
        np.testing.assert_array_equal(fuse([picture] * 3, rule=rule, **QUICK), picture)


def test_one_picture_of_bands_is_a_list_of_sources(grey, focus_stack):
    stack = focus_stack(grey, 4)
    np.testing.assert_array_equal(fuse(np.dstack(stack), **QUICK), fuse(stack, **QUICK))


def test_bad_sources_name_their_cause(grey, colour):
    for sources, cause in [
        ([grey, grey[1:]], "source 1 is 110 x 95 pixels, but source 0 is 110 x 96"),
        ([colour], "two or more"),
        ([np.zeros((1000, 1000), np.uint8)] * 251, "past the limit"),
        ([], "two or more"),
        ([colour, colour[..., :2]], "2 bands"),
        ([grey, grey / 1.0], "white must be 1"),
        ([grey / 1.0, grey], "white must be 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            fuse(sources)
    with pytest.raises(InputError, match="did you mean 'wavelet'"):
        fuse([grey, grey], rule="wavelets")


def test_the_tables_score_the_pictures_that_they_return(grey, sites):
    original = grey[:64, :64]
    mask = np.random.default_rng(0).random(original.shape) < 0.7
    table = inpainting_table(original, mask, [site[:60, :60] for site in sites[:2]], **QUICK)
    assert [row["PSNR"] for row in table.rows] == [psnr(original, each) for each in table.pictures.values()]
    assert len({picture.tobytes() for picture in table.pictures.values()}) == 6


def test_the_network_keeps_more_edges_than_its_rivals():
    """In the mean of three sets of unlike sources. On one scene in two focuses, the good rules tie."""
    coins, brick, text, gravel, grass = (
        scene()[:128, 100:228] for scene in (data.coins, data.brick, data.text, data.gravel, data.grass)
    )
    sets = (
        [data.camera()[100:228, 180:308], coins],
        [grass // 4 + 60, gaussian_filter(coins, 1.5)],
        [coins, brick, text, gravel],
    )
    tables = [fusion_table(sources, **QUICK) for sources in sets]
    scores = np.array([[row["QABF"] for row in table.rows] for table in tables])
    assert scores.shape == (3, 8)
    assert scores[0].tolist() == [qabf(sets[0], each) for each in tables[0].pictures.values()]
    assert scores[:, 0].mean() > scores[:, 1:6].mean(axis=0).max()


def test_a_deep_focus_stack_beats_the_sharpest_pixel():
    sharp, random = data.coffee()[50:242, 200:392, 0], np.random.default_rng(0)
    depth = gaussian_filter(random.normal(size=sharp.shape), 25)
    depth = np.rint(15 * (depth - depth.min()) / np.ptp(depth)).astype(int)
    blurs = np.array([gaussian_filter(sharp / 1.0, width) for width in range(16)])
    stack = np.array([np.take_along_axis(blurs, abs(depth - focus)[None], 0)[0] for focus in range(16)])
    stack += random.normal(0, 2, stack.shape)
    sharpest = np.argmax([gaussian_filter(laplace(each) ** 2, 3) for each in stack], axis=0)
    simplest = np.take_along_axis(stack, sharpest[None], 0)[0]
    assert psnr(sharp, fuse(list(stack), **QUICK)) > psnr(sharp, simplest)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        ((np.int16, 100), (np.uint16, 100), (np.int32, 100)),
        ((np.uint8, 1), (np.int64, 1), (np.int64, 1)),
        ((np.uint16, 200), (np.int32, 200), (np.int32, 200)),
        ((np.uint8, 1), (np.uint32, 0x01010101), (np.uint32, 0x01010101)),
    ],
)
def test_mixed_integer_types_keep_their_scale(grey, focus_stack, first, second, result):
    sources = [
        each.astype(kind) * kind(gain)
        for each, (kind, gain) in zip(focus_stack(grey), (first, second), strict=True)
    ]
    fused = fuse(sources, **QUICK)
    assert fused.dtype == result[0]
    assert np.abs(fused / result[1] - grey).mean() < 1


def test_each_page_is_a_source(tmp_path, colour, focus_stack):
    stack = focus_stack(colour, 3)
    tifffile.imwrite(tmp_path / "stack.tif", np.array(stack), photometric="rgb")
    np.testing.assert_array_equal(fuse(tmp_path / "stack.tif", **QUICK), fuse(stack, **QUICK))


def test_lost_messages_leave_no_holes(grey, focus_stack):
    assert psnr(grey, fuse(focus_stack(grey, 3), **QUICK, settings={"faults": {"link_loss": 0.3}})) > 35
