"""Fusion stays within its sources' range, and does not interleave misregistered sources."""

import numpy as np
import pytest
from scipy.ndimage import affine_transform, gaussian_filter
from skimage import data

from ddl_mpi import fuse
from ddl_mpi.metrics import psnr
from ddl_mpi.tasks.images.fusion import NETWORK_RULES, POOLED_RULES

QUICK = {"atoms": 64, "iterations": 3}


@pytest.mark.parametrize("rule", [*NETWORK_RULES, *POOLED_RULES])
@pytest.mark.parametrize(("dtype", "low", "high"), [("f4", 0, 1), ("f8", -0.1, 0.3), ("u2", 64, 4095)])
def test_result_spans_only_the_range_of_the_sources(rule, dtype, low, high):
    rng = np.random.default_rng(0)
    patterns = [rng.random((6, 6, 3)).repeat(4, axis=0).repeat(4, axis=1), rng.random((24, 24, 1))]
    sources = [np.where(pattern > 0.5, high, low).astype(dtype) for pattern in patterns]
    fused = fuse(sources, rule=rule, **QUICK)
    assert sources[0].min() <= fused.min() and fused.max() <= sources[0].max()
    assert np.ptp(fused) > 0.8 * (high - low)


def test_focus_breathing_does_not_double_edges():
    """Focus runs from left to right, and the second source is 2% smaller."""
    sharp, depth = data.grass()[:128, :192] / 1.0, np.linspace(0, 1, 192)
    blurred = np.array([gaussian_filter(sharp, sigma) for sigma in np.linspace(0, 2, 41)])
    near, far = (
        blurred[np.rint(40 * np.abs(depth - focus)).astype(int), :, np.arange(192)].T
        for focus in (0.15, 0.85)
    )
    far = affine_transform(far, [1.02, 1.02], mode="nearest")
    fused = fuse([near, far], rule="focus", align=False, **QUICK)
    assert psnr(near[:, :72], fused[:, :72]) > 45 and psnr(far[:, 120:], fused[:, 120:]) > 45
