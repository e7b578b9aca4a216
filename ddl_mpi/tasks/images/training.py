"""Learning a dictionary of patches from pictures that stay on their nodes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from ddl_mpi import metrics
from ddl_mpi.config.parsing import flatten, parse_config
from ddl_mpi.config.schema import CheckpointSettings, Config, DataSettings
from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.readers.patches import remove_means
from ddl_mpi.readers.pixels import Picture
from ddl_mpi.runs.job import run_job
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.sources import Source
from ddl_mpi.runs.verdict import warn_of_findings
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.starts import dct_atoms
from ddl_mpi.storage.shards import Shard
from ddl_mpi.tasks.images.inputs import as_array, brightness, load_picture
from ddl_mpi.tasks.images.pipeline import Progress, energies

PATCH_SIZES = range(4, 17)

Check = Callable[[Picture], object]
"""Sees a picture like the result before any work is done, and may refuse it."""


def picture_config(
    *,
    patch: int | None = None,
    atoms: int | None = None,
    sparsity: int | None = None,
    iterations: int | None = None,
    method: str | None = None,
    topology: str | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Config:
    """The config that a task's options and further `settings` give. `with_defaults` completes it."""
    sections = {"data": {"patch": patch}, "model": {"atoms": atoms, "sparsity": sparsity}}
    options = {
        "seed": seed,
        "iterations": iterations,
        "method": {"name": method},
        "network": {"topology": topology},
    }
    keys = flatten(sections | options) | flatten(settings or {})
    side = keys.pop("data.patch")
    if side is not None and side not in PATCH_SIZES:
        raise InputError(f"the patch size must be {PATCH_SIZES[0]} to {PATCH_SIZES[-1]}, not {side!r}")
    config = parse_config(keys)
    if (config.data, config.checkpoint) != (DataSettings(), CheckpointSettings()):
        raise InputError("a picture task takes no key of [checkpoint], and of [data] only the patch size")
    if config.privacy.epsilon:
        raise InputError("privacy.epsilon protects one sample, but the picture tasks' patches overlap")
    return replace(config, data=DataSettings(patch=int(side or 0)))


def with_defaults(config: Config, *, atoms: int, sparsity: int, iterations: int, patch: int = 8) -> Config:
    """A task's own values for what was not given."""
    model = replace(
        config.model, atoms=config.model.atoms or atoms, sparsity=config.model.sparsity or sparsity
    )
    data, unsaved = DataSettings(patch=config.data.patch or patch), CheckpointSettings(enabled=False)
    return replace(
        config, model=model, data=data, iterations=config.iterations or iterations, checkpoint=unsaved
    )


def with_batch(config: Config, samples: int) -> Config:
    """For a learner that takes batches, unless their size was given."""
    is_open = config.method.get("batch", 0) is None
    return replace(config, method=config.method | {"batch": samples}) if is_open else config


def for_own_atoms(config: Config, patch: int) -> Config:
    """The defaults for learning from the very picture that is being restored."""
    return with_batch(with_defaults(config, patch=patch, atoms=256, sparsity=3, iterations=8), 8000)


@dataclass
class Outcome:
    """What a task made. Ranks other than the root may lack the pictures."""

    picture: Picture | None = None
    before: list[np.ndarray] = field(default_factory=list)
    """The inputs that the root holds, for previews."""
    learned: Result | None = None
    facts: dict[str, Any] = field(default_factory=dict)

    @property
    def values(self) -> np.ndarray:
        assert self.picture is not None, "only the root has the result"
        return as_array(self.picture)

    def to_image(self, values: np.ndarray) -> Picture:
        """Attach the result's white level to `values`, which are the result's or an entry of `before`."""
        assert self.picture is not None, "only the root has the result"
        return dataclasses.replace(load_picture(values, "", finite=False), max_value=self.picture.max_value)

    def compute_fusion_scores(self) -> dict[str, float]:
        return metrics.fusion_scores(list(map(self.to_image, self.before)), self.to_image(self.values))


class PatchDictionary(NamedTuple):
    atoms: np.ndarray
    size: int
    learned: Result | None = None

    @property
    def channels(self) -> int:
        return self.atoms.shape[1] // self.size**2

    def for_channels(self, channels: int) -> np.ndarray:
        """The atoms, made grey and repeated if they have another number of channels."""
        if channels == self.channels:
            return self.atoms
        return np.repeat(brightness(self.atoms.reshape(len(self.atoms), self.size**2, -1)), channels, axis=1)

    @classmethod
    def of(cls, atoms: np.ndarray, size: int, learned: Result | None = None) -> PatchDictionary:
        """Atoms as the pipeline needs them: float32, mean-free, of unit norm or zero."""
        atoms = np.array(atoms, np.float64, order="C")
        floors = 1e-3 * np.linalg.norm(atoms, axis=1, keepdims=True)
        remove_means(atoms, atoms.shape[1] // size**2)
        norms = np.linalg.norm(atoms, axis=1, keepdims=True)
        return cls((atoms / np.where(norms > floors, norms, np.inf)).astype(np.float32), size, learned)

    @classmethod
    def of_cosines(cls, count: int, size: int, channels: int) -> PatchDictionary:
        return cls.of(dct_atoms(count, size * size * channels), size)


def patches_per_node(nodes: int) -> int:
    return max(2000, 48_000 // nodes)


def learn_patches(
    patches: dict[int, np.ndarray],
    nodes: int,
    config: Config,
    world: World,
    progress: Progress,
    raw_bytes: Mapping[int, int] | None = None,
    paths: Sequence[Path | None] = (),
) -> PatchDictionary:
    """Learn from the hosted nodes' patches. Every rank must call this.

    `raw_bytes` is the size of each node's pictures, which a centre would get in place of patches.
    Pictures too small or too flat to fill a dictionary get the DCT, and `learned` is then None.
    """
    size, n_atoms = config.data.patch, config.model.atoms or 256
    if config.network.nodes not in (None, nodes):
        raise InputError(f"network.nodes is {config.network.nodes}, but the pictures make {nodes}")
    channels = next(iter(patches.values())).shape[1] // size**2
    textured = {node: rows[energies(rows) > 1e-9] for node, rows in patches.items()}
    # Disclosure control suppresses a node that has fewer distinct patches than features.
    counts = [len(rows) for rows in textured.values() if nodes == 1 or len(rows) >= 2 * rows.shape[1]]
    if sum(world.allgather(sum(counts))) < 4 * n_atoms:
        return PatchDictionary.of_cosines(n_atoms, size, channels)
    features = Features.of_patches(size, channels)
    sizes = raw_bytes or {}
    source = Source(
        nodes,
        lambda node: Shard(textured[node], f"node {node}'s patches", features, sizes.get(node)),
        paths=paths,
    )
    result = learn(config, source, world, report=progress)
    return PatchDictionary.of(result.model, size, result)


def run_alone(task: Callable[[Config, World], Outcome], options: Mapping[str, Any]) -> np.ndarray:
    """The result of a task in this process, on all its cores. `options` are those of `picture_config`."""
    config, world = picture_config(**options), World()
    outcome = run_job(world, None, lambda rewind: task(config, world))
    if outcome.learned:  # a noisy image's patches are expected to fit badly, and the command is silent on it
        warn_of_findings(outcome.learned.summary, stacklevel=3, with_data_findings=False)
    return outcome.values
