"""Inpainting and denoising."""

from functools import partial

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import distance_transform_edt
from skimage import data
from skimage.restoration import inpaint_biharmonic

from ddl_mpi import InputError, denoise, inpaint
from ddl_mpi.metrics import psnr
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.starts import dct_atoms
from ddl_mpi.tasks.images.inpainting import run_inpainting
from ddl_mpi.tasks.images.kriging_kernels import add_guesses
from ddl_mpi.tasks.images.training import picture_config, run_alone
from tests.images.damage import noisy

COSINES = dct_atoms(128, 64)
QUICK = {"atoms": 64, "iterations": 3}
LEARNED = {}


def fill_from(sites, damaged, mask):
    """With default settings. The sites learn once for all tests."""
    return run_alone(partial(run_inpainting, damaged, mask, sites, None, learned=LEARNED), {})[..., 0]


def scattered(picture, share=0.7):
    return np.random.default_rng(0).random(picture.shape[:2]) < share


@pytest.mark.parametrize("damage", ["scattered", "scratches", "holes"])
def test_inpainting_beats_biharmonic(sites, damage):
    """In the mean of four pictures: on a few holes in one, the lead hangs on where the edges fall."""
    rows, columns = np.indices((256, 256))
    mask = {
        "scattered": scattered(rows),
        "scratches": (rows + 2 * columns) % 31 < 7,
        "holes": np.hypot(rows % 32 - 16, columns % 36 - 18) < 9,
    }[damage]
    gains = []
    for whole in (data.camera()[60:, 130:], data.astronaut()[:, 100:, 1], data.brick(), data.coins()):
        picture = whole[:256, :256]
        filled = fill_from(sites, picture * ~mask, mask)
        gains.append(psnr(picture, filled) - psnr(picture, inpaint_biharmonic(picture * ~mask, mask)))
        np.testing.assert_array_equal(filled[~mask], picture[~mask])
    assert np.mean(gains) > 0.7


@pytest.mark.parametrize("training", ["sites", "grey sites", "itself"])
def test_values_under_the_mask_never_matter(colour, sites, training):
    train = {"sites": sites, "grey sites": [site[..., 0] for site in sites], "itself": []}[training]
    picture, mask = colour[:40, :40] / 7, scattered(colour[:40, :40], 0.5)
    results = [
        inpaint(np.where(mask[..., None], junk, picture), mask, train, **QUICK) for junk in (np.nan, 1e30)
    ]
    np.testing.assert_array_equal(*results)
    np.testing.assert_array_equal(results[0][~mask], picture[~mask], strict=True)
    assert psnr(7 * picture, 7 * results[0]) > 27


def test_depth_and_units_do_not_change_the_result(grey):
    mask = scattered(grey)
    filled, cleaned = inpaint(grey / 1.0, mask, dictionary=COSINES), denoise(noisy(grey), 20)
    assert psnr(filled, (inpaint(grey * 1e-12 + 1e-6, mask, dictionary=COSINES) - 1e-6) * 1e12) > 45
    assert psnr(filled, inpaint(grey * np.uint16(257), mask, dictionary=COSINES)) > 45
    assert psnr(cleaned, denoise(noisy(grey) * 1e20, 20e20) / 1e20) > 38


@pytest.mark.parametrize("shape", [(8, 8), (8, 30, 1), (9, 8, 3), (21, 8, 5)])
def test_any_size_from_one_patch_up(shape):
    flat, mask = np.full(shape, 77, np.uint8), np.ones(shape[:2], bool)
    mask[3, 4] = False
    np.testing.assert_array_equal(inpaint(flat, mask), flat, strict=True)
    np.testing.assert_array_equal(denoise(flat), flat, strict=True)
    assert denoise(noisy(flat), 20).std() < 10


def test_a_transparent_hole_becomes_opaque(colour):

    mask = scattered(colour, 0.1)
    picture = Picture(colour, np.uint8(255) * ~mask)
    assert (run_inpainting(picture, mask, [], COSINES, picture_config(), World()).picture.alpha == 255).all()


def test_masks_as_editors_save_them(tmp_path, grey):
    marks = np.zeros(grey.shape, np.uint8)
    marks[30:35, 11:70] = 255
    expected, white = inpaint(grey, marks, dictionary=COSINES), np.full_like(marks, 255)
    files = {"a.jpg": marks, "ones.png": marks // 255, "layer.png": np.dstack([white, marks])}
    files["red.png"] = np.dstack([marks, 0 * marks, 0 * marks, white])
    for name, values in files.items():
        Image.fromarray(values).save(tmp_path / name)
        np.testing.assert_array_equal(inpaint(grey, tmp_path / name, dictionary=COSINES), expected)
    Image.fromarray(np.dstack([0 * marks, marks])).save(tmp_path / "black.png")
    with pytest.raises(InputError, match="black on transparent"):
        inpaint(grey, tmp_path / "black.png")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda grey: inpaint(grey, grey[1:] > 99), "110 x 95 pixels, but the picture is 110 x 96"),
        (lambda grey: inpaint(grey, grey >= 0), "hides every pixel"),
        (lambda grey: inpaint(grey * np.nan, grey > 99), "outside the mask"),
        (lambda grey: inpaint(grey, grey > 99, [grey], dictionary=COSINES), "not both"),
        (lambda grey: inpaint(grey, grey > 99, dictionary=COSINES[:, :50]), "not square"),
        (lambda grey: inpaint(grey, grey > 99, [grey, grey[:5]]), "node 1 is 110 x 5 pixels"),
        (lambda grey: denoise(grey[:7]), "less than one 8 x 8 patch"),
        (lambda grey: denoise(grey, float("nan")), "sigma"),
        (lambda grey: denoise(grey, 5, noise="poisson"), "no single sigma"),
        (lambda grey: denoise(grey, noise="poison"), "did you mean 'poisson'"),
        (lambda grey: denoise(grey, patch=99), "patch size"),
        (lambda grey: denoise(grey[0]), "H x W"),
    ],
)
def test_bad_input_names_its_cause(grey, call, cause):
    with pytest.raises(InputError, match=cause):
        call(grey)


@pytest.mark.parametrize("kind", [bool, np.uint8])
@pytest.mark.parametrize("bands", [3, 5])
def test_a_mask_per_channel_fills_only_what_it_marks(colour, kind, bands):
    picture = np.dstack([colour, colour])[..., :bands]
    mask = np.random.default_rng(0).random(picture.shape) < 0.4
    mask[20:40, 20:40, 0] = True
    filled = inpaint(picture * ~mask, (mask * 255).astype(kind), **QUICK)
    np.testing.assert_array_equal(filled[~mask], picture[~mask])
    assert psnr(picture, filled) > psnr(picture, picture * ~mask) + 15


def test_red_strokes_on_a_colour_picture_mean_whole_pixels(colour):
    marks = scattered(colour, 0.1)
    red = np.uint8([255, 0, 0]) * marks[..., None]
    expected = inpaint(colour, marks, dictionary=COSINES)
    for picture in (colour, colour * ~marks[..., None], np.where(marks[..., None], red, colour)):
        np.testing.assert_array_equal(inpaint(picture, red, dictionary=COSINES), expected)


def test_a_picture_with_an_erased_hole_is_its_own_mask(tmp_path, colour):
    hole, erased = np.zeros(colour.shape[:2], bool), tmp_path / "erased.png"
    hole[30:40, 20:50] = True
    Image.fromarray(np.dstack([colour, np.full_like(colour[..., 0], 255)]) * ~hole[..., None]).save(erased)
    expected = inpaint(colour, hole, dictionary=COSINES)
    for picture in (erased, colour):
        np.testing.assert_array_equal(inpaint(picture, erased, dictionary=COSINES), expected)
    with pytest.raises(InputError, match="shows the picture itself"):
        inpaint(colour * ~hole[..., None], colour * ~hole[..., None])


def test_settings_reach_the_learner(grey, sites):
    settings = {"network": {"topology": "edges", "edges": [[0, 1], [1, 2]]}, "faults.link_loss": 0.2}
    config = picture_config(**QUICK, settings=settings)
    lossy, plain = (
        run_inpainting(grey, scattered(grey), sites, None, each, World()).learned.model
        for each in (config, picture_config(**QUICK, settings={"network": settings["network"]}))
    )
    assert lossy.shape == (64, 64) and not np.array_equal(lossy, plain)
    for key, value, cause in [
        ("data.step", 1, "only the patch"),
        ("network.nodes", 5, "make 1"),
        ("modl.atoms", 9, "unknown key"),
    ]:
        with pytest.raises(InputError, match=cause):
            denoise(noisy(grey), settings={key: value})


@pytest.mark.parametrize(("side", "angle"), [(16, 0.0), (32, 0.5), (32, 1.4)])
def test_a_fence_continues_across_a_hole(side, angle):
    rows, columns = np.indices((110, 110))
    fence = 128 + 80 * np.tanh(3 * np.sin((columns * np.cos(angle) + rows * np.sin(angle)) / 1.7))
    hole = (abs(rows - 52.5) < side / 2) & (abs(columns - 56.5) < side / 2)
    error = inpaint(noisy(fence, 3) * ~hole, hole) - fence
    assert error[hole].std() < 0.3 * fence.std()


def test_sites_help_a_small_picture_and_do_not_harm_an_unlike_one(sites):
    gains = []
    for picture in (data.camera()[100:164, 200:264], data.coins()[20:84, 20:84], data.brick()[:128, :128]):
        mask = scattered(picture)
        shared, alone = (psnr(picture, fill_from(train, picture * ~mask, mask)) for train in (sites, []))
        gains.append(shared - alone)
    assert np.mean(gains[:2]) > 0.1 and gains[2] > -0.3


def test_threads_do_not_change_a_fill(colour):
    mask, results = scattered(colour, 0.8), []
    mask[20:45, 30:60] = True
    for threads in (1, 2):
        with coding_threads(threads):
            results.append(inpaint(colour / 255, mask, **QUICK))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("known_share", [0.02, 0.3])
def test_a_tile_is_guessed_as_the_kriging_equations_say(channels, known_share):
    random, lags = np.random.default_rng(0), np.fft.fftfreq(96, 1 / 96)
    covariances = np.exp(-np.hypot(lags[:, None] + lags / 2, lags) / 4)
    window, rim = random.random((64, 64, channels), np.float32), random.random((64, 64)) < known_share
    sums = np.zeros((28, 64, channels + 1), np.float32)
    add_guesses(window, ~rim, rim, np.array([0]), covariances[None], sums)

    def between(ones, others):
        return covariances[*np.moveaxis((ones[:, None] - others) % 96, 2, 0)] + 10

    points, asked = np.argwhere(rim), np.argwhere(~rim[18:46, 18:46]) + 18
    points = points[np.argsort(np.square(points - 31.5).sum(axis=1), kind="stable")[:180]]
    mean, system = window[*points.T].mean(axis=0), between(points, points) + 1e-3 * np.eye(len(points))
    guesses = mean + between(asked, points) @ np.linalg.solve(system, window[*points.T] - mean)
    shares = np.interp(distance_transform_edt(~rim)[*asked.T], (1, 3, 16, 28), (0.5, 0.9, 0.9, 0))
    found = sums[asked[:, 0] - 18, asked[:, 1]]
    expected = shares[:, None] * (guesses - window[*asked.T])
    np.testing.assert_allclose(found[:, :-1] / found[:, -1:], expected, atol=1e-4)
