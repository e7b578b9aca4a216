"""Fusing pictures of one scene, each of which is a node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.consensus.maximum import maximum
from ddl_mpi.errors import InputError, unknown
from ddl_mpi.network.hosting import Network, hosted_nodes
from ddl_mpi.readers.patches import extract_patches
from ddl_mpi.readers.pixels import Picture, to_pixels, to_values
from ddl_mpi.runs.job import connect
from ddl_mpi.runs.sources import get_paths
from ddl_mpi.runtime.world import World
from ddl_mpi.tasks.images import rivals, tones
from ddl_mpi.tasks.images.blending import blenders
from ddl_mpi.tasks.images.comparing import choose_rule, find_shifts, shifted
from ddl_mpi.tasks.images.filling import fill_values
from ddl_mpi.tasks.images.fusion_sources import Facts, load_sources
from ddl_mpi.tasks.images.inputs import (
    PictureLike,
    as_array,
    as_list,
    brightness,
    shaped_like,
    with_values,
)
from ddl_mpi.tasks.images.pipeline import SILENT, Progress
from ddl_mpi.tasks.images.pyramid import details
from ddl_mpi.tasks.images.training import (
    Check,
    Outcome,
    learn_patches,
    patches_per_node,
    run_alone,
    with_defaults,
)

NETWORK_RULES = ("auto", "focus", "exposure", "bands")
POOLED_RULES = ("codes", "wavelet", "pyramid", "hosvd")


def fuse(
    sources: Sequence[PictureLike] | PictureLike, *, rule: str = "auto", align: bool = True, **options: Any
) -> np.ndarray:
    """One picture with the detail of all sources: two or more pictures, or one with several bands or pages.

    `rule` is "focus", "exposure", "bands", "auto" to choose among them, or a centralised rival: "codes",
    "wavelet", "pyramid" or "hosvd". With `align`, a source that is shifted against the first is moved back.
    Further keywords are patch, atoms, sparsity, iterations, method, topology, seed and settings.
    """
    given = as_list(sources)
    return shaped_like(
        run_alone(partial(run_fusion, given, rule, align=align), options),
        given[0] if len(given) > 1 else None,
    )


def run_fusion(
    sources: Sequence[PictureLike],
    rule: str,
    config: Config,
    world: World,
    progress: Progress = SILENT,
    check: Check = lambda blank: None,
    align: bool = True,
) -> Outcome:
    """The root gets the result."""
    if rule not in (*NETWORK_RULES, *POOLED_RULES):
        raise unknown("rule", rule, (*NETWORK_RULES, *POOLED_RULES))
    if rule in POOLED_RULES and world.size > 1:
        raise InputError(f"the rule {rule!r} needs every source in one place; run it without mpirun")
    atoms, sparsity, iterations = (256, 10, 40) if rule == "codes" else (128, 4, 20)
    config = with_defaults(config, atoms=atoms, sparsity=sparsity, iterations=iterations)
    pictures, facts, blank = load_sources(sources, config.data.patch, world)
    world.on_root(lambda: check(blank))
    outcome = Outcome(before=list(map(as_array, pictures)), facts={"rule": rule})
    # Faults are for learning. In the blend, a lost message would be a hole in the picture.
    paths = get_paths(sources) if len(sources) > 1 else []  # the bands of one file have no names
    network = connect(msgspec.structs.replace(config, faults=Config().faults), len(facts), world, paths=paths)
    network.neighbourhood.require(two_way=True, fixed=True)
    network.neighbourhood.survey.update(0)
    shape = blank.values.shape
    gaps = _all_gaps(network, pictures, shape) if any(fact.has_gaps for fact in facts) else None
    filled = [_without(gaps, picture.values) for picture in pictures]
    low, high = _find_value_range(network, filled)
    if align and (shifts := _align(network, filled, facts)):
        outcome.facts["shifts"] = shifts
    if rule in NETWORK_RULES:
        values = _fuse_on_network(filled, facts, network, config, progress, outcome, paths)
    else:
        pixels = [np.broadcast_to(to_pixels(source), shape) for source in filled]
        fused, outcome.learned = rivals.fuse_pooled(pixels, rule, config, progress, paths)
        values = to_values(fused, blank.values.dtype)
    values.clip(low, high, out=values)  # multiscale blends overshoot at edges
    outcome.picture = with_values(replace(blank, masked=None if blank.masked is None else gaps), values, gaps)
    return outcome


def _find_value_range(network: Network, sources: list[np.ndarray]) -> np.ndarray:
    """Return the minimum and maximum over all nodes' sources, in their common dtype."""
    extremes = np.array([[-float(source.min()), float(source.max())] for source in sources])
    return (maximum(network.neighbourhood, extremes)[0] * [-1, 1]).astype(sources[0].dtype)


def _all_gaps(network: Network, pictures: list[Picture], shape: tuple[int, ...]) -> np.ndarray:
    """Where any source has no data."""
    own = [np.broadcast_to(False if each.masked is None else each.masked, shape) for each in pictures]
    gaps = maximum(network.neighbourhood, np.array(own, np.uint8))[0] != 0
    if gaps.all():
        raise InputError("no pixel has data in every source")
    return gaps


def _without(gaps: np.ndarray | None, values: np.ndarray) -> np.ndarray:
    """All sources are interpolated over the same gaps, so that they do not seem to differ there."""
    if gaps is None:
        return values
    return fill_values(values, ~(gaps if gaps.shape == values.shape else gaps.min(axis=2, keepdims=True)))


def _fuse_on_network(
    sources: list[np.ndarray],
    facts: list[Facts],
    network: Network,
    config: Config,
    progress: Progress,
    outcome: Outcome,
    paths: Sequence[Path | None],
) -> np.ndarray:
    world, near = network.world, network.neighbourhood
    nodes, peak = len(facts), _peak(facts)
    greys = _greys(sources, peak)
    patches = {
        node: extract_patches(
            next(details(grey, 1))[..., None], config.data.patch, limit=patches_per_node(nodes)
        )
        for node, grey in zip(hosted_nodes(nodes, world), greys, strict=True)
    }
    raw_bytes = {node: source.nbytes for node, source in zip(patches, sources, strict=True)}
    dictionary = learn_patches(
        patches, nodes, config, world, progress.part(0, 0.1, "learning"), raw_bytes, paths
    )
    rule = choose_rule(near, greys) if outcome.facts["rule"] == "auto" else outcome.facts["rule"]
    blender = blenders(rule, near, greys, dictionary, progress.part(0.1, 0.5, "coding"))
    blend = blender(np.ones(nodes, bool))

    # A grey source says nothing about colour, so only the others compete for that.
    has_colour = np.array([not fact.is_grey for fact in facts])
    is_mixed, lift = has_colour.any() and not has_colour.all(), np.float32(0)
    if is_mixed or rule != "focus":
        grey = plain = blend(greys)
        if rule == "bands":
            grey = tones.restore_spots(near, greys, grey)
        elif rule == "exposure":
            grey = tones.within(grey, tones.value_range(near, greys))
        if is_mixed:
            blend = blender(has_colour)
            plain = blend(greys)
        lift = peak * (grey - plain)
        del grey, plain
    del greys[:], blender
    values = np.empty(max(fact.shape for fact in facts), sources[0].dtype)
    for channel in range(values.shape[2]):
        progress.part(0.6, 1, "blending")(channel, values.shape[2])
        planes = [to_pixels(source[..., channel % source.shape[2]]) for source in sources]
        values[..., channel] = to_values(blend(planes) + lift, values.dtype)
    progress(1, 1)
    sent = sum(world.allgather(int(network.bytes_sent.sum())))
    outcome.learned = dictionary.learned
    outcome.facts |= {"rule": rule, "fusion_rounds": network.rounds, "fusion_bytes_sent": sent}
    return values


def _peak(facts: list[Facts]) -> float:
    return max(fact.peak for fact in facts) or 1.0


def _greys(sources: list[np.ndarray], peak: float) -> list[np.ndarray]:
    return [brightness(to_pixels(source)) / np.float32(peak) for source in sources]


def _align(network: Network, sources: list[np.ndarray], facts: list[Facts]) -> dict[str, list[int]]:
    """Move the hosted sources in their list. Returns how far any source moved, by name."""
    shifts = find_shifts(network.neighbourhood, _greys(sources, _peak(facts)))
    sources[:] = map(shifted, sources, shifts, strict=True)
    every = (shift for rank in network.world.allgather(shifts) for shift in rank)
    return {fact.name: list(shift) for fact, shift in zip(facts, every, strict=True) if any(shift)}
