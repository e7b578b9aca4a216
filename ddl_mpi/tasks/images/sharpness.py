"""Weights for single pixels of a focus stack, where its map of regions is too coarse.

A source is sharper where its difference from the mean picture runs with that picture's detail. Sources that
noise cannot tell apart are averaged, which lowers the noise. Photographs never match to the pixel, so the
regions stand unless another source is clearly sharper nearby, and always where the sources are misregistered.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.tasks.images.agreeing import largest, total
from ddl_mpi.tasks.images.noise import estimate_sigma
from ddl_mpi.tasks.images.pyramid import blur, expand, reduce

_STRIP_VALUES = 2**22  # over all sources
_MARGIN = 48  # rows: what the widest blur reaches
_LEAST_NOISE = 0.001  # the rounding of 8 bits
_CLEAR_ENERGY_RATIO = 1.4
_DOUBT_WIDTH = 4  # map entries
_DOUBT_GAIN = 30  # so one clear entry in 30 sets the regions aside
# How far the regions are trusted with two sources: in units of the noise, and of the local detail.
_TRUST, _TRUST_IN_DETAIL = 12, 4
_DETAIL_SIGMA = 1.5  # pixels
_REGISTRATION_SIGMA = 8  # map entries: wide enough that a seam between focus regions does not count
# Of the detail's amplitude. Defocus alone gives nearly 0, and unrelated textures give about 0.2.
_MAX_OPPOSED_FRACTION = 0.05


class _Stack(NamedTuple):
    sources: int
    noise: float
    energy: float
    """Of the finest detail, in the sharpest source."""


def pixel_weights(
    network: Neighbourhood, greys: Sequence[np.ndarray], regions: np.ndarray, eligible: np.ndarray
) -> np.ndarray:
    """They sum to 1 over the eligible nodes. `regions` has one entry per 2 x 2 pixels."""
    height, width = greys[0].shape
    samples = [grey[:, max(0, width // 2 - 256) :][:, :512] for grey in greys]
    noise = -largest(network, [-np.nan_to_num(estimate_sigma([each[..., None]])) for each in samples])
    energy = largest(network, [_fine_energy(each).mean() for each in samples])
    stack = _Stack(int(eligible.sum()), max(float(noise), _LEAST_NOISE), float(energy))
    weights = np.empty((len(greys), height, width), np.float32)
    rows = 16 * max(12, _STRIP_VALUES // (16 * width * len(eligible)))
    for top in range(0, height, rows):
        start, stop = max(0, top - _MARGIN), top + rows + _MARGIN
        strips, parts = [grey[start:stop] for grey in greys], regions[:, start // 2 : stop // 2]
        strip = _weigh(network, strips, parts, eligible[network.nodes], stack)
        weights[:, top : top + rows] = strip[:, top - start :][:, :rows]
    return weights


def _fine_energy(grey: np.ndarray) -> np.ndarray:
    return np.square(grey - blur(grey, 1))


def _weigh(
    network: Neighbourhood, greys: list[np.ndarray], regions: np.ndarray, eligible: np.ndarray, stack: _Stack
) -> np.ndarray:
    mean = total(network, [grey * is_in for grey, is_in in zip(greys, eligible, strict=True)]) / stack.sources
    detail = mean - blur(mean, _DETAIL_SIGMA)
    leads = [2 * detail * (own - blur(own, 12)) for own in (grey - mean for grey in greys)]
    energy = _nearby(detail**2)
    uncertainty = 0.8 * stack.noise * np.sqrt(energy + stack.noise**2)

    def best_and_chosen(maps: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        small = np.array([blur(reduce(each), 0.6) for each in maps])
        return largest(network, small * eligible[:, None, None]), total(network, small * regions)

    floor = stack.noise**2 + 0.03 * stack.energy
    best, chosen = best_and_chosen(leads)
    is_wrong = best - chosen > blur(reduce(detail**2), 0.6) + floor
    best, chosen = best_and_chosen([_fine_energy(grey) for grey in greys])
    is_wrong &= best > _CLEAR_ENERGY_RATIO * (chosen + floor)
    trust = (1 - _DOUBT_GAIN * blur(is_wrong.astype(np.float32), _DOUBT_WIDTH)).clip(0)
    bonus = (_TRUST + _TRUST_IN_DETAIL * energy / uncertainty) * (2 / stack.sources) ** 2
    odds = np.empty((len(greys), *mean.shape), np.float32)
    for node, (lead, region) in enumerate(zip(leads, regions, strict=True)):
        odds[node] = _nearby(lead) / uncertainty + bonus * expand(trust * region, mean.shape)
    odds[~eligible] = -np.inf
    odds -= largest(network, odds)
    np.exp(odds, out=odds)
    odds[odds < 1e-3] = 0  # so that a clear winner is copied exactly
    odds /= total(network, odds)
    is_misregistered = _find_misregistration(network, greys, eligible, stack)
    for weight, region in zip(odds, regions, strict=True):
        np.copyto(weight, expand(region, mean.shape), where=is_misregistered)
    return odds


def _find_misregistration(
    network: Neighbourhood, greys: list[np.ndarray], eligible: np.ndarray, stack: _Stack
) -> np.ndarray:
    """Return the mask of pixels at which the sources differ by displacement, and not by defocus alone.

    Defocus attenuates detail but keeps its sign. Displacement, such as a lens's change of scale with focus,
    gives the sources opposite signs. Choosing among them pixel by pixel would then double the edges.
    """
    bands = np.array([grey - blur(grey, _DETAIL_SIGMA) for grey in greys]) * eligible[:, None, None]
    positive, negative = largest(network, bands), largest(network, -bands)
    noise_amplitude = stack.noise * math.sqrt(math.log2(stack.sources))  # of the largest among the sources
    opposed = (np.minimum(positive, negative) - noise_amplitude).clip(0)
    excess = reduce(opposed - _MAX_OPPOSED_FRACTION * np.maximum(positive, negative))
    return expand(blur(excess, _REGISTRATION_SIGMA), opposed.shape) > 0


def _nearby(values: np.ndarray) -> np.ndarray:
    return (2 * blur(values, 0.6) + blur(values, 3)) / 3
