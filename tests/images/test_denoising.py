import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage import data
from skimage.restoration import denoise_nl_means
from sklearn.linear_model import Ridge

from ddl_mpi import denoise
from ddl_mpi.metrics import psnr
from ddl_mpi.runtime.threads import coding_threads
from ddl_mpi.tasks.images.group_kernels import LINE, filter_groups, find_similar
from ddl_mpi.tasks.images.noise import estimate_poisson, estimate_sigma
from tests.images.damage import noisy


@pytest.mark.parametrize("corner", [(0, 0), (20, 31), (34, 44)])
def test_a_group_holds_the_nearest_patches_of_its_window(corner):
    guide = np.random.default_rng(0).normal(0, 30, (40, 50)).astype(np.float32)
    groups, at = np.empty((1, 20), np.int64), np.array(corner)[:, None]
    find_similar(np.pad(guide, ((0, 0), (0, LINE))), 6, 25, *at, np.empty(52 * LINE, np.float32), groups)
    patches = np.lib.stride_tricks.sliding_window_view(guide, (6, 6))
    distances = np.square(patches - patches[corner]).sum(axis=(2, 3))
    rows, columns = np.unravel_index(np.argsort(distances, axis=None)[:20], distances.shape)
    assert sorted(groups[0]) == sorted(rows * 50 + columns)


@pytest.mark.parametrize(("size", "count"), [(6, 64), (9, 64), (5, 7)])
def test_a_group_is_mixed_as_ridge_regression_on_its_pilot_says(size, count):
    pilot, given = np.random.default_rng(0).normal(0, 2, (2, size * count, size)).astype(np.float32)
    sums, weights = filter_groups(given, pilot, size, size * size * np.arange(count)[None], 50.0)
    clean, patches = pilot.reshape(count, -1), given.reshape(count, -1)
    mean = patches.mean(axis=0)
    centred = (clean - clean.mean(axis=0)).T.astype(float)
    mixes = Ridge(50, fit_intercept=False).fit(centred, centred).coef_
    expected = mean + mixes @ (patches - mean)
    np.testing.assert_allclose(sums.reshape(count, -1) / weights[::size, :1], expected, atol=1e-3)


def test_a_group_with_a_flat_pilot_gets_its_mean_patch():
    given = np.random.default_rng(0).normal(0, 1, (6 * 64, 6)).astype(np.float32)
    sums, weights = filter_groups(given, given / 100, 6, 36 * np.arange(64)[None], 64.0)
    mean = given.reshape(64, -1).mean(axis=0)
    np.testing.assert_allclose(sums.reshape(64, -1) / weights[::6, :1], [mean] * 64, atol=1e-5)


@pytest.mark.parametrize("sigma", [20, None])
@pytest.mark.parametrize("name", ["grey", "colour"])
def test_denoising_beats_non_local_means_at_its_best(request, name, sigma):
    clean = request.getfixturevalue(name)
    bands = 2 if name == "colour" else None
    rivals = [denoise_nl_means(noisy(clean), 5, 6, h, sigma=20, channel_axis=bands) for h in (8, 12, 16)]
    assert psnr(clean, denoise(noisy(clean), sigma)) > max(psnr(clean, rival) for rival in rivals) + 0.5


def test_a_grey_wall_gets_no_coloured_blotches():
    """The noise itself leaves 2.9 after the same blur."""
    wall = np.full((160, 160, 3), 128.0)
    error = gaussian_filter(denoise(noisy(wall, 50), 50) - wall, (4, 4, 0))
    assert (error - error.mean(axis=2, keepdims=True)).std() < 1.1


def test_threads_do_not_change_the_result(colour):
    results = []
    for threads in (1, 2):
        with coding_threads(threads):
            results.append(denoise(noisy(colour)))
    np.testing.assert_array_equal(*results)


def test_grey_saved_as_colour_is_denoised_as_grey(grey):
    np.testing.assert_array_equal(denoise(np.dstack([noisy(grey)] * 3))[..., 1], denoise(noisy(grey)))


def test_bands_help_each_other_and_a_rare_spectrum_stays(colour):
    random = np.random.default_rng(1)
    cube = colour[:48, :48] @ random.dirichlet(np.ones(3), 12).T
    rare = random.choice([-70, 70], 12)
    cube[20, 20] += rare
    given = noisy(cube)
    jointly = denoise(given)
    alone = np.dstack([denoise(given[..., band], 20) for band in range(12)])
    assert psnr(cube, jointly) > psnr(cube, alone) + 2
    assert (jointly[20, 20] - jointly[20, 23]) @ rare > 0.5 * rare @ rare


@pytest.mark.parametrize(("peak", "offset", "read_noise"), [(5, 0, 0), (40, 0, 0), (100, 30, 2)])
def test_photon_noise_is_recognised(peak, offset, read_noise):
    clean, random = data.camera()[60:252, 130:322], np.random.default_rng(0)
    counts = random.poisson(clean / 255 * peak) + random.normal(offset, read_noise, clean.shape)
    auto, plain = ((denoise(counts, noise=noise) - offset) * 255 / peak for noise in ("auto", "gaussian"))
    assert psnr(clean, auto) > psnr(clean, plain) + 0.7
    assert auto.mean() == pytest.approx(clean.mean(), rel=0.02)


def test_photon_noise_on_an_even_scene_can_be_named():
    counts = np.random.default_rng(0).poisson(3.0, (64, 64)) / 1.0
    cleaned = denoise(counts, noise="poisson")
    assert cleaned.std() < 0.2 and cleaned.mean() == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize("sigma", [5, 25, 50])
def test_clipped_gaussian_noise_is_not_taken_for_photons(sigma):
    for clean in (data.camera()[..., None], data.astronaut()[::2, ::2]):
        assert estimate_poisson(noisy(clean, sigma).clip(0, 255) / 255) is None


def test_clipped_noise_does_not_grey_black_and_white():
    clean = np.repeat(np.uint8([0, 128, 255]), 40) * np.ones((60, 1), np.uint8)
    cleaned = denoise(noisy(clean, 40).clip(0, 255).astype(np.uint8), 40)
    assert cleaned[:, :35].mean() < 5 and cleaned[:, -35:].mean() > 250  # the noisy means are 16 and 239


@pytest.mark.parametrize("sigma", [0, 1, 4])
def test_faint_noise_is_not_made_worse(colour, sigma):
    assert np.mean((denoise(noisy(colour, sigma), sigma) - colour) ** 2) <= 1.1 * sigma**2


@pytest.mark.parametrize("level", [0, 128, 255])
def test_flat_parts_do_not_hide_the_noise(grey, level):
    plain = noisy(grey)[..., None]
    framed = np.pad(plain, ((200, 200), (30, 30), (0, 1)), constant_values=level)
    assert estimate_sigma([framed]) == pytest.approx(20, rel=0.15)


def test_a_clean_drawing_is_left_alone():
    page = Image.new("L", (200, 120), 255)
    ImageDraw.Draw(page).text((2, 2), "Flat paper, and no noise at all\n" * 8, 0)
    np.testing.assert_array_equal(denoise(np.asarray(page)), page)
