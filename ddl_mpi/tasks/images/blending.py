"""The network's rules of fusion. Each node weights its own picture, and the sum reaches node 0."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ddl_mpi.consensus.maximum import sum_to_first
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.tasks.images import winners
from ddl_mpi.tasks.images.comparing import differ_in_light
from ddl_mpi.tasks.images.pipeline import Progress
from ddl_mpi.tasks.images.pyramid import collapse, details, expand, reduce
from ddl_mpi.tasks.images.sharpness import pixel_weights
from ddl_mpi.tasks.images.training import PatchDictionary

Blend = Callable[[Sequence[np.ndarray]], np.ndarray]
"""From a plane of each hosted source to the fused plane, which only the root gets."""

_BASE_LEVELS = 3


def blenders(
    rule: str,
    network: Neighbourhood,
    greys: Sequence[np.ndarray],
    dictionary: PatchDictionary,
    progress: Progress,
) -> Callable[[np.ndarray], Blend]:
    """Codes the sources once. The result takes which of all nodes are eligible, and gives their blend."""
    if rule == "bands":
        levels = winners.band_activities(greys, dictionary, progress)
        return lambda eligible: partial(_by_levels, network, winners.band_weights(network, levels, eligible))
    activities = winners.finest_activities(greys, dictionary, progress)

    def blender(eligible: np.ndarray) -> Blend:
        if rule == "exposure":
            weights = [winners.exposure_weights(network, activities, eligible, greys)]
        else:
            regions = winners.focus_regions(network, activities, eligible, greys)
            weights = [pixel_weights(network, greys, regions, eligible)]
            # A narrow blend copies each region exactly. A step in brightness needs a wide one.
            if not differ_in_light(network, greys):
                return partial(_by_pixels, network, weights[0])
        for _ in range(winners.all_levels(greys[0])):
            weights.append(np.stack([reduce(weight) for weight in weights[-1]]))
        return partial(_by_levels, network, weights)

    return blender


def _by_levels(network: Neighbourhood, weights: list[np.ndarray], planes: Sequence[np.ndarray]) -> np.ndarray:
    """In a Laplacian pyramid. A level's weights have its size, or half of it."""

    def share(node: int) -> np.ndarray:
        levels = zip(details(planes[node], len(weights) - 1), (level[node] for level in weights), strict=True)
        return collapse(
            [band * (own if own.shape == band.shape else expand(own, band.shape)) for band, own in levels]
        )

    return _sum(network, planes, share)


def _by_pixels(network: Neighbourhood, weights: np.ndarray, planes: Sequence[np.ndarray]) -> np.ndarray:
    """Only the smooth base is blended widely, which hides faint steps in brightness."""

    def share(node: int) -> np.ndarray:
        plane, weight = planes[node], weights[node]
        return weight * plane + (_base(weight) - weight) * _base(plane)

    return _sum(network, planes, share)


def _base(plane: np.ndarray, levels: int = _BASE_LEVELS) -> np.ndarray:
    return expand(_base(reduce(plane), levels - 1), plane.shape) if levels else plane


def _sum(
    network: Neighbourhood, planes: Sequence[np.ndarray], share: Callable[[int], np.ndarray]
) -> np.ndarray:
    shares = np.empty((len(planes), *planes[0].shape), np.float32)
    for node in range(len(planes)):
        shares[node] = share(node)
    sum_to_first(network, shares)
    return shares[0]
