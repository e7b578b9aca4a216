"""Which source wins where. Maps have one entry per 2 x 2 pixels, and the hosted nodes on the first axis.

A source's activity is the L1 norm of the sparse code of its detail. Each node codes its own picture, and
max-consensus between neighbours tells it where it has won. `eligible` has an entry for every node.
"""

import math
from collections.abc import Sequence
from itertools import islice

import numpy as np

from ddl_mpi.consensus.maximum import wins
from ddl_mpi.network.neighbourhood import Neighbourhood
from ddl_mpi.tasks.images.agreeing import spread, total
from ddl_mpi.tasks.images.comparing import enlargement
from ddl_mpi.tasks.images.pipeline import Progress, measure_patches, patch_coder
from ddl_mpi.tasks.images.pyramid import blur, details, reduce
from ddl_mpi.tasks.images.tones import bright_spots
from ddl_mpi.tasks.images.training import PatchDictionary

_SPARSITY = 4
_VOTE_WIDTH = 8  # map entries, for two sources
_SEAM_COST = 2.0  # against activity, for two sources
_SEAM_PASSES = 12
_LEVEL_DISCOUNT = 0.7
_SPOT_PRIORITY = 0.8
_WELL_EXPOSED = 0.2  # the distance from middle grey, as a standard deviation
_LEAST_ACTIVITY = 1e-3


def activity(detail: np.ndarray, dictionary: PatchDictionary, progress: Progress) -> np.ndarray:
    size = dictionary.size
    padded = np.pad(detail, size // 2, mode="reflect")[..., None]
    code = patch_coder(padded, size, dictionary.atoms, _SPARSITY)
    corners = np.arange(0, detail.shape[0], 2), np.arange(0, detail.shape[1], 2)
    return measure_patches(corners, lambda *at: np.abs(code(*at)[2].values).sum(axis=1) / size, progress)


def all_levels(grey: np.ndarray) -> int:
    return max(1, int(math.log2(min(grey.shape))) - 1)


def finest_activities(
    greys: Sequence[np.ndarray], dictionary: PatchDictionary, progress: Progress
) -> np.ndarray:
    parts = zip(greys, progress.split(len(greys)), strict=True)
    return np.stack([activity(next(details(grey, 1)), dictionary, part) for grey, part in parts])


def band_activities(
    greys: Sequence[np.ndarray], dictionary: PatchDictionary, progress: Progress
) -> list[np.ndarray]:
    """For each pyramid level, its own activity and that of the finer levels, which keeps edges whole.

    A bright spot's contrast counts as activity, so that its outline comes from the source that shows it.
    """
    levels = all_levels(greys[0])
    by_node = []
    for grey, part in zip(greys, progress.split(len(greys)), strict=True):
        maps: list[np.ndarray] = []
        spots, contrast = bright_spots(grey)
        priority = _SPOT_PRIORITY * blur(spots * contrast, 1)
        for level, detail in enumerate(islice(details(grey, levels), levels)):
            own = activity(detail, dictionary, part.part(1 - 0.25**level, 1 - 0.25 ** (level + 1)))
            own += priority
            priority = reduce(priority)
            maps.append(own * _LEVEL_DISCOUNT**level + (reduce(maps[-1]) if maps else 0))
        by_node.append(maps)
    return [np.stack(level) for level in zip(*by_node, strict=True)]


def band_weights(
    network: Neighbourhood, activities: list[np.ndarray], eligible: np.ndarray
) -> list[np.ndarray]:
    """Every level has its own winners, so a smooth warm body and a fine texture both come through.

    The coarsest level is shared equally: from a dark source alone, it would push detail below black.
    """
    weights = [
        np.stack([blur(won, 0.7) for won in _winner_maps(network, level, eligible)]) for level in activities
    ]
    shares = (eligible[network.nodes] / eligible.sum()).astype(np.float32)
    return [*weights, shares[:, None, None] * np.ones_like(reduce(weights[-1][0]))]


def exposure_weights(
    network: Neighbourhood, activities: np.ndarray, eligible: np.ndarray, greys: Sequence[np.ndarray]
) -> np.ndarray:
    """Shares that favour detail and middle grey (Mertens, Kautz and Van Reeth's exposure fusion)."""
    exposed = np.exp(-np.square([(reduce(grey).clip(0, 1) - 0.5) / _WELL_EXPOSED for grey in greys]) / 2)
    weights = (activities + _LEAST_ACTIVITY) * exposed * eligible[network.nodes, None, None]
    return weights / total(network, weights)


def focus_regions(
    network: Neighbourhood, own: np.ndarray, eligible: np.ndarray, greys: Sequence[np.ndarray]
) -> np.ndarray:
    """One map of large regions, with its seams where the sources agree.

    After a vote, ever narrower passes of threshold dynamics trade activity against the cost of seams. The
    more sources share the picture, the narrower each one's regions are, and the more seams there must be.
    """
    share = 2 / len(eligible)
    width = max(1.0, share * _VOTE_WIDTH * enlargement(greys[0]))
    won = _winner_maps(
        network, [blur(votes, width) for votes in _winner_maps(network, own, eligible)], eligible
    )
    cost = np.sqrt(spread(network, [reduce(grey) for grey in greys]) + 0.25 * spread(network, list(own)))
    for sigma in np.geomspace(3 * width, 1, _SEAM_PASSES).tolist():
        scores = [
            blur(sharpness, sigma / 2) + share * _SEAM_COST / sigma * cost * blur(cost * region, sigma)
            for sharpness, region in zip(own, won, strict=True)
        ]
        won = _winner_maps(network, scores, eligible)
    return won


def _winner_maps(
    network: Neighbourhood, scores: Sequence[np.ndarray] | np.ndarray, eligible: np.ndarray
) -> np.ndarray:
    """1 where a node wins, else 0. A node that is not eligible loses even to a score of zero."""
    bids = (np.asarray(scores) + np.float32(1e-30)) * eligible[network.nodes, None, None]
    return wins(network, bids).astype(np.float32)
