"""Small problems, and a short way to learn from them."""

import numpy as np

from ddl_mpi.config.parsing import parse_assignments, parse_config
from ddl_mpi.runs.job import connect
from ddl_mpi.runs.learning import learn
from ddl_mpi.runs.sources import arrays_or_files
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.omp import omp

BLOCK_METHODS = ["block-admm", "block-tree", "block-push", "walk"]
DECENTRALISED = [*BLOCK_METHODS, "atom-admm", "cloud-ksvd", "diffusion"]
SMALL = "data.features=12 model.atoms=16 model.sparsity=2 data.samples=150 network.nodes=6"
EVERY_FAULT = (
    "faults.link_loss=0.2 faults.burst_rounds=2 faults.delay=2 faults.sleep=0.1 faults.bits=8 "
    "faults.leave=1 faults.leave_at=3 faults.join=1 faults.join_at=2"
)


def config_of(keys):
    return parse_config(parse_assignments(keys.split()))


def run(keys="", parts=None, **options):
    """Learn from arrays, or from synthetic data, with keys written as for --set."""
    if parts is None:
        return learn(config_of(f"data.source=synthetic {keys}"), **options)
    config = config_of(keys)
    return learn(config, arrays_or_files(parts, config.data.allow_missing), **options)


def network_of(keys="", nodes=8, surveyed=False):
    """The simulator's side of a ring, or of the configured graph."""
    network = connect(config_of(keys), nodes, World())
    if surveyed:
        network.neighbourhood.survey.update(0)
    return network


def unit(rows):
    return rows / np.linalg.norm(rows, axis=-1, keepdims=True)


def mixtures(atoms, sparsity, count, rng, low=-1.0):
    codes = np.zeros((count, len(atoms)))
    chosen = rng.random(codes.shape).argsort(axis=1)[:, :sparsity]
    np.put_along_axis(codes, chosen, rng.uniform(low, 1, chosen.shape), axis=1)
    return codes @ atoms


def relative_error(samples, atoms, sparsity):
    return np.linalg.norm(samples - omp(samples, atoms, sparsity).reconstruct(atoms)) / np.linalg.norm(
        samples
    )
