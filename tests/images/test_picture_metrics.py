import numpy as np
import pytest
from scipy.signal import correlate2d

from ddl_mpi import metrics
from ddl_mpi.errors import InputError


def textbook_qabf(sources, fused):
    def edges(picture):
        sobel = np.outer([1, 2, 1], [-1, 0, 1])
        across, down = (correlate2d(picture.astype(float), kernel, "same") for kernel in (sobel, sobel.T))
        return np.hypot(across, down), np.arctan(down / np.where(across, across, 1e-5))

    (strength, angle), kept, total = edges(fused), 0, 0
    for own_strength, own_angle in map(edges, sources):
        ratio = np.minimum(strength, own_strength) / np.maximum(strength, own_strength)
        turn = 1 - abs(angle - own_angle) * 2 / np.pi
        quality = 0.9994 * 0.9879 / (1 + np.exp(7.5 - 15 * ratio)) / (1 + np.exp(17.6 - 22 * turn))
        kept, total = kept + (quality * own_strength).sum(), total + own_strength.sum()
    return kept / total


def test_qabf_follows_the_formula_at_any_depth():
    first, second = np.random.default_rng(0).integers(0, 256, (2, 300, 20), np.uint8)
    fused = first // 2 + second // 2
    expected = textbook_qabf([first, second], fused)
    for convert in (np.copy, np.float64, lambda a: a / np.float32(255), lambda a: a * np.uint16(257)):
        assert metrics.qabf([convert(first), convert(second)], convert(fused)) == pytest.approx(expected)


def test_a_copy_scores_the_top_of_both_sigmoids(colour):
    top = 0.9994 / (1 + np.exp(-7.5)) * 0.9879 / (1 + np.exp(-4.4))
    assert metrics.qabf([colour, colour], colour) == pytest.approx(top)
    assert metrics.qabf([colour], colour, vifb=True) == pytest.approx(top * (1 + np.exp(-7.5)))


def test_entropies_of_known_histograms():
    even, skewed = np.uint8([[0, 0], [9, 9]]), np.uint8([[0, 9], [9, 9]])
    assert metrics.entropy(np.arange(256, dtype=np.uint8).reshape(16, 16)) == 8
    assert metrics.entropy(even) == 1
    assert metrics.overall_cross_entropy([even, skewed], skewed) == pytest.approx((1 + np.log2(2 / 3)) / 4)


def test_psnr_of_an_even_error(grey):
    assert metrics.psnr(grey, grey + 2.55) == pytest.approx(40)
    assert metrics.ssim(grey, grey / 255) == pytest.approx(1)


def test_pictures_that_do_not_match_are_refused(grey):
    with pytest.raises(InputError, match="differ in size"):
        metrics.qabf([grey[1:]], grey)
    with pytest.raises(InputError, match="NaN"):
        metrics.entropy(grey * np.nan)


def test_cross_entropy_grows_as_levels_are_lost(grey):
    scores = [metrics.overall_cross_entropy([grey], grey >> bits << bits) for bits in (0, 1, 4, 7)]
    assert scores[0] == 0 and (np.diff(scores) > 0.1).all()


def test_ssim_follows_the_formula_of_wang_et_al(grey):
    first, second = grey / 1.0, grey + np.random.default_rng(0).normal(0, 20, grey.shape)
    bell = np.exp(-(np.arange(-5, 6) ** 2) / 4.5)
    x, y, xx, yy, xy = (
        correlate2d(each, np.outer(bell, bell) / bell.sum() ** 2, "valid")
        for each in (first, second, first**2, second**2, first * second)
    )
    local = (2 * x * y + 2.55**2) / (x**2 + y**2 + 2.55**2)
    local *= (2 * (xy - x * y) + 7.65**2) / (xx - x**2 + yy - y**2 + 7.65**2)
    assert metrics.ssim(grey, second) == pytest.approx(local.mean())


@pytest.mark.parametrize("white", [1, 255, 4095])
@pytest.mark.parametrize("heat", [2.5, 600])
def test_a_hot_pixel_costs_its_error_and_moves_no_scale(grey, white, heat):
    grey = np.pad(grey, (0, 1), constant_values=255)
    original = grey * (white / 255)
    result = original + 0.01 * white
    result[0, 0] = heat * white
    expected = 10 * np.log10(white**2 / np.mean((result - original) ** 2))
    assert metrics.psnr(original, result) == pytest.approx(expected)
    if white <= 255:
        assert metrics.psnr(grey, result) == pytest.approx(expected)


def test_no_data_is_left_out_of_every_score(grey):
    result, gap = grey // 2 + 20, np.indices(grey.shape)[0] >= 50
    for holed in (np.ma.masked_array(grey, gap), np.where(gap, np.nan, grey)):
        for score in (metrics.psnr, metrics.ssim):
            assert score(holed, result) == pytest.approx(score(grey[:50], result[:50]))
        scores = metrics.fusion_scores([holed], np.ma.masked_array(result, gap))
        assert scores["OCE"] == pytest.approx(metrics.overall_cross_entropy([grey[:50]], result[:50]))
        assert scores["QABF"] == metrics.qabf([holed], result * ~gap)
        with pytest.raises(InputError, match="the result does"):
            metrics.psnr(grey, holed)


def test_mutual_information_is_scikit_learns(grey):
    from sklearn.metrics import mutual_info_score

    sources, fused = [grey, grey[::-1] // 4], grey // 2 + grey[::-1] // 8
    expected = sum(mutual_info_score(source.ravel(), fused.ravel()) for source in sources) / np.log(2)
    assert metrics.mutual_information(sources, fused) == pytest.approx(expected)
