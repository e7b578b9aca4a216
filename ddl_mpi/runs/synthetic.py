"""Samples made from a known dictionary, as in the paper's Experiment 1, and harder kinds of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ddl_mpi.config.schema import Config, DataSettings
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.launcher import launch
from ddl_mpi.runtime.memory import machine_memory
from ddl_mpi.sparse.starts import random_atoms
from ddl_mpi.sparse.statistics import unit_rows

_BLOCK_VALUES = 2**21
# Of the dictionary, in single precision: a node's atoms and sums, and the messages of one link.
_COPIES_PER_NODE = 10
_PLAIN = DataSettings()


def _refuse_past_memory(config: Config, counts: list[int], true_atoms: int, processes: int) -> None:
    """By the least that any method needs, before a single sample has been made."""
    features, n_atoms = config.data.features, config.model.atoms or true_atoms
    samples = 8 * features * (sum(counts) / processes + max(counts))
    atoms = 16 * features * (true_atoms + n_atoms) + 4 * n_atoms**2
    atoms += 4 * _COPIES_PER_NODE * n_atoms * features * len(counts) // processes
    if samples + atoms > (memory := machine_memory()):
        keys = "data.samples" if samples > atoms else "model.atoms"
        raise InputError(
            f"the synthetic data and atoms need at least {(samples + atoms) / 1e9:,.1f} GB in one process, "
            f"and there are {memory / 1e9:,.1f} GB of memory; lower {keys}, data.features or network.nodes"
        )


def _counts(config: Config) -> list[int]:
    data, nodes = config.data, config.network.nodes
    counts = data.samples if isinstance(data.samples, list) else [data.samples] * (nodes or 30)
    if len(counts) != (nodes or len(counts)) or not counts:
        raise InputError(f"data.samples lists {len(counts)} nodes, but network.nodes is {nodes}")
    for key in ("loud_nodes", "noise_nodes", "spiky_nodes"):
        if (last := max(getattr(data, key), default=0)) >= len(counts):
            raise InputError(f"data.{key} names node {last}, but the nodes are 0 to {len(counts) - 1}")
    others = [round(count * (1 - data.imbalance)) for count in counts[1:]]
    return [sum(counts) - sum(others), *others]


def _true_atoms(count: int, data: DataSettings, seed: int) -> np.ndarray:
    """Each kind has random numbers of its own, so that a sweep changes nothing else."""
    atoms = random_atoms(count, data.features, seed, 3)
    if data.positive_atoms:
        atoms = unit_rows(np.random.default_rng([seed, 3, 1]).random(atoms.shape))
    if data.spectrum_ratio > 1:
        from scipy.fft import idct

        atoms = unit_rows(idct(atoms / np.geomspace(1, data.spectrum_ratio, data.features), norm="ortho"))
    if data.common_part:
        common = random_atoms(1, data.features, seed, 3, 2)
        atoms = unit_rows(atoms + data.common_part * (np.abs(common) if data.positive_atoms else common))
    if data.units_ratio > 1:
        atoms = unit_rows(atoms * np.geomspace(1, data.units_ratio, data.features))
    return atoms


@dataclass(frozen=True)
class Synthetic:
    truth: np.ndarray
    sparsity: int
    counts: list[int]
    groups: int
    snr_db: float | None
    seed: int
    kinds: DataSettings = _PLAIN

    @classmethod
    def of(cls, config: Config, in_one_process: bool = False) -> Synthetic:
        data, counts = config.data, _counts(config)
        if data.truth:
            raise InputError("data.truth is for your own shards or pictures; synthetic data draw their atoms")
        n_atoms, launched = data.atoms or config.model.atoms or 50, None if in_one_process else launch()
        _refuse_past_memory(config, counts, n_atoms, (launched and launched.size) or 1)
        truth = _true_atoms(n_atoms, data, config.seed)
        sparsity = data.sparsity or config.model.sparsity or 3
        made = cls(truth, sparsity, counts, data.groups, data.snr_db, config.seed, data)
        if sparsity > min(made._usable, data.features):
            key = "data.sparsity" if data.sparsity else "model.sparsity"
            raise InputError(
                f"{key} = {sparsity} is above the {made._usable} atoms or {data.features} features"
            )
        return made

    @property
    def _usable(self) -> int:
        return round(self.kinds.group_share * len(self.truth)) if self.groups > 1 else len(self.truth)

    @cached_property
    def _power(self) -> float:
        """The mean square of a clean value. Cauchy coefficients have none, and count as uniform ones."""
        overlap = np.square(self.truth.mean(axis=0)).sum() if self.kinds.positive_codes else 0.0
        return (self.sparsity / 3 + self.sparsity * (self.sparsity - 1) / 4 * overlap) / self.truth.shape[1]

    def blocks(self, node: int) -> Iterator[np.ndarray]:
        """A node's samples: sums of different atoms, drawn evenly from its group's run of them."""
        n_atoms, features = self.truth.shape
        group = node * self.groups // len(self.counts)
        first = group * (n_atoms - self._usable) // max(1, self.groups - 1)
        random = np.random.default_rng([self.seed, 4, node])
        length = max(1, _BLOCK_VALUES // max(features, n_atoms))
        for start in range(0, self.counts[node], length):
            count = min(length, self.counts[node] - start)
            chosen = (
                first
                + random.random((count, self._usable)).argpartition(self.sparsity - 1)[:, : self.sparsity]
            )
            samples = np.zeros((count, features))
            for atoms in np.sort(chosen).T:
                samples += self._coefficients(random.uniform(-1, 1, (count, 1))) * self.truth[atoms]
            if self.snr_db is not None:
                samples += random.normal(0, np.sqrt(self._power / 10 ** (self.snr_db / 10)), samples.shape)
            yield self._spoiled(samples, node, start)

    def _coefficients(self, uniform: np.ndarray) -> np.ndarray:
        values = np.tan(np.pi / 2 * uniform) if self.kinds.coefficients == "cauchy" else uniform
        return np.abs(values) if self.kinds.positive_codes else values

    def _spoiled(self, samples: np.ndarray, node: int, start: int) -> np.ndarray:
        kinds, level = self.kinds, np.sqrt(self._power)

        def random(kind: int) -> np.random.Generator:
            return np.random.default_rng([self.seed, 4, node, start, kind])

        if node in kinds.noise_nodes:
            samples = random(1).normal(0, kinds.noise_gain * level, samples.shape)
        if node in kinds.spiky_nodes:
            samples += kinds.spike_gain * level * (random(2).random(samples.shape) < kinds.spikes)
        if kinds.outliers:
            hit = random(3).random(len(samples)) < kinds.outliers
            samples[hit] = random(4).normal(0, kinds.outlier_gain * level, samples[hit].shape)
        return samples * kinds.loud_gain if node in kinds.loud_nodes else samples
