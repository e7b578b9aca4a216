"""The last touches to a fused picture's brightness. Pictures are grey, and their peak is 1."""

from collections.abc import Sequence

import numpy as np

from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.tasks.images.agreeing import largest
from ddl_mpi.tasks.images.comparing import enlargement
from ddl_mpi.tasks.images.pyramid import blur, expand, reduce

_SURROUND = 12  # map entries
_SPOT_QUANTILE = 0.99  # of a source's contrast; a spot fades in from half of that
_LIFTS = 2  # a lift raises its own surround, so one falls short
_FAINT_EXCESS = 0.02


def _contrast(small: np.ndarray, scale: float) -> np.ndarray:
    return small - blur(small, _SURROUND * scale)


def bright_spots(grey: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How surely each 2 x 2 pixels are among a source's brightest against their surround, and by how much.

    Such spots are what infrared and contrast agents are for, and no source need be named as thermal.
    """
    contrast = _contrast(reduce(grey), enlargement(grey))
    brightest = max(float(np.quantile(contrast, _SPOT_QUANTILE)), 1e-6)
    return (2 * contrast / brightest - 1).clip(0, 1), contrast


def restore_spots(network: Neighbourhood, greys: Sequence[np.ndarray], fused: np.ndarray) -> np.ndarray:
    """`fused`, with every source's bright spots lifted until they stand out as they did there."""
    spots = [bright_spots(grey) for grey in greys]
    sure = largest(network, [spot for spot, _ in spots])
    wanted = largest(network, [spot * contrast for spot, contrast in spots]) / sure.clip(1e-6)
    bounds = value_range(network, greys)
    for _ in range(_LIFTS):
        lack = sure * (wanted - _contrast(reduce(fused), enlargement(fused))).clip(0)
        # Smooth within a spot, which keeps its texture, and as sharp as the spot at its edge.
        lift = blur(lack, 1.5) / blur(sure, 1.5).clip(0.3) * sure
        fused = within(fused + expand(lift, fused.shape), bounds)
    return fused


def value_range(network: Neighbourhood, greys: Sequence[np.ndarray]) -> tuple[float, float]:
    low, high = largest(network, [np.array([-grey.min(), grey.max()]) for grey in greys]).tolist()
    return -low, high


def within(fused: np.ndarray, bounds: tuple[float, float]) -> np.ndarray:
    """Dim what is past white, and lift what is past black, with its surround. Clipping would lose detail."""
    for width in (_SURROUND, _SURROUND / 3):
        excess = reduce(fused - fused.clip(*bounds))
        sigma = width * enlargement(fused)
        typical = blur(excess * np.abs(excess), sigma) / (blur(np.abs(excess), sigma) + _FAINT_EXCESS)
        fused = fused - expand(typical, fused.shape)
    return fused
