"""Poisson denoising at low counts: detection, flux and rounding."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw
from scipy.ndimage import gaussian_filter
from skimage import data

from ddl_mpi import denoise
from ddl_mpi.cli.main import main
from ddl_mpi.tasks.images.flux import round_conserving_sums
from ddl_mpi.tasks.images.low_counts import estimate_low_count_poisson


def make_spots(peak, sigma):
    """Nine spots, one in the middle of each 32 x 32 block."""
    impulses = np.zeros((96, 96))
    impulses[16::32, 16::32] = 1
    spots = gaussian_filter(impulses, sigma)
    return spots * (peak / spots.max())


def make_disc(peak):
    return peak * (np.hypot(*(np.indices((96, 96)) - 40)) < 16)


def sum_blocks(values, side):
    return values.reshape(len(values) // side, side, -1, side).sum(axis=(1, 3))


def estimate_gain(values):
    span = np.ptp(values)
    noise = estimate_low_count_poisson(np.float32((np.atleast_3d(values) - values.min()) / span))
    return noise and noise.gain * span


@pytest.mark.parametrize(
    ("mean", "dtype", "band_count", "gain", "offset"),
    [(0.01, "f4", 1, 1, 0), (0.05, "u1", 3, 1, 0), (0.3, "u2", 1, 9, 200), (0.1, "f8", 6, 0.25, -3)],
)
def test_denoise_conserves_flux_per_band_and_half(mean, dtype, band_count, gain, offset):
    scene = data.chelsea()[:192:2, 100:292:2, :1] * np.where(np.arange(96) < 48, 1.0, 3.0)[:, None]
    rates = scene * np.linspace(1, 2, band_count) * (mean / scene.mean())
    counts = np.random.default_rng(1).poisson(rates)
    result = denoise((counts * gain + offset).astype(dtype))
    assert result.dtype == dtype
    photons = (result.astype(float) - offset) / gain
    np.testing.assert_allclose(photons.sum(axis=(0, 1)), counts.sum(axis=(0, 1)), rtol=2e-3)
    assert photons[:, :48].sum() == pytest.approx(counts[:, :48].sum(), rel=0.1)
    # Whole photons cannot show a rate below 1 in one pixel, so errors are compared after a slight blur.
    error, noise = (gaussian_filter(each - rates, (1.5, 1.5, 0)).var() for each in (photons, counts))
    assert error < 0.5 * noise


@pytest.mark.parametrize(("peak", "sigma", "read_noise"), [(6, 1.3, 0), (400, 1.5, 0), (30, 2, 0.5)])
def test_denoise_smooths_spots_and_keeps_each_flux(peak, sigma, read_noise):
    rates, rng = make_spots(peak, sigma), np.random.default_rng(2)
    counts = rng.poisson(rates) + rng.normal(0, read_noise, rates.shape)
    result = denoise(counts)
    assert np.mean((result - rates) ** 2) < 0.5 * np.mean((counts - rates) ** 2)
    np.testing.assert_allclose(sum_blocks(result, 32), sum_blocks(counts, 32), rtol=0.05)


@pytest.mark.parametrize("side", [8, 24])
def test_counts_that_are_taken_for_gaussian_noise_keep_their_flux(side):
    counts = np.random.default_rng(5).poisson(0.4, (side, side)).astype(float)
    assert denoise(counts, noise="gaussian").sum() == pytest.approx(counts.sum(), rel=0.02)


def test_no_data_neither_gives_nor_receives_flux():
    counts = np.random.default_rng(3).poisson(0.2, (64, 64)).astype(float)
    counts[20:40, 10:30] = np.nan
    result = denoise(counts)
    np.testing.assert_array_equal(np.isnan(result), np.isnan(counts))
    assert np.nansum(result) == pytest.approx(np.nansum(counts), rel=1e-3)
    assert np.nanstd(result) < 0.2 * np.nanstd(counts)


def test_command_conserves_integer_flux(tmp_path, capsys):
    counts = np.random.default_rng(4).poisson(make_spots(8, 2) + 0.02).astype(np.uint16)
    tifffile.imwrite(tmp_path / "counts.tif", counts)
    assert main(["denoise", str(tmp_path / "counts.tif"), "--out", str(tmp_path / "result.tif")]) == 0
    assert "Poisson noise" in capsys.readouterr().out
    assert tifffile.imread(tmp_path / "result.tif").sum() == pytest.approx(counts.sum(), abs=2)


@pytest.mark.parametrize("seed", range(5))
def test_gain_is_estimated_in_dark_images(seed):
    rng = np.random.default_rng(seed)
    for rates in (np.full((96, 96), 0.01), make_spots(3, 2), make_spots(2000, 1.5), make_disc(300)):
        assert estimate_gain(6 * rng.poisson(rates) + 100) == pytest.approx(6, rel=0.35)


@pytest.mark.parametrize("seed", range(5))
def test_other_dark_images_are_not_poisson(seed):
    rng, lines, text = np.random.default_rng(seed), Image.new("L", (160, 160)), Image.new("L", (160, 160))
    for _ in range(10):
        ImageDraw.Draw(lines).line(rng.integers(160, size=4).tolist(), 255)
    ImageDraw.Draw(text).text((2, 2), "White on black\n" * 8, 255, font_size=9 + 2 * seed)
    gaussian = rng.normal(make_spots(200, 3), 10)
    for values in (np.asarray(lines), np.asarray(text), make_disc(9), gaussian, gaussian.clip(0)):
        assert estimate_gain(values) is None


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (37, 50), (64, 64)])
@pytest.mark.parametrize("scale", [0.02, 1, 300])
def test_rounding_keeps_the_sum_of_every_aligned_block(shape, scale):
    values = scale * (np.random.default_rng(0).random(shape) - 0.2)
    rounded = round_conserving_sums(values)
    assert ((rounded == np.floor(values)) | (rounded == np.ceil(values))).all()
    errors = np.pad(rounded - values, [(0, 64 - length) for length in shape])
    assert max(np.abs(sum_blocks(errors, 2**level)).max() for level in range(7)) < 1
