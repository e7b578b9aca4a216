"""A job on the network: its graph, its threads, a way to outlive a dead rank, and its stored result."""

import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ddl_mpi.config.schema import Config
from ddl_mpi.errors import InputError
from ddl_mpi.methods.base import Method
from ddl_mpi.network.energy import Meter
from ddl_mpi.network.faults import Faults, FaultSettings, plan_faults
from ddl_mpi.network.graph import Graph
from ddl_mpi.network.hosting import Network, hosted_nodes
from ddl_mpi.network.neighbourhood import NeedsOtherLinksError
from ddl_mpi.network.node_names import NodeOrigin, read_origins
from ddl_mpi.network.settings import MAX_NODES, NAMED_TOPOLOGIES
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.recording import recording
from ddl_mpi.runs.results import Result, gather_result
from ddl_mpi.runtime.threads import coding_threads, usable_cores
from ddl_mpi.runtime.world import World
from ddl_mpi.training.budget import Budget
from ddl_mpi.training.checkpoints import Rewind
from ddl_mpi.training.loop import Report, train
from ddl_mpi.training.observer import Gauge, Observer, Record, evenly_spread
from ddl_mpi.training.session import Session

if TYPE_CHECKING:
    from ddl_mpi.runs.ledger import Ledger


def connect(
    config: Config, nodes: int, world: World, with_faults: bool = True, paths: Sequence[Path | None] = ()
) -> Network:
    """This rank's part of the configured network. Names in its graph are matched to the nodes' `paths`."""
    if not 1 <= nodes <= MAX_NODES:
        raise InputError(f"a network has 1 to {MAX_NODES:,} nodes, not {nodes:,}")
    hosted_nodes(nodes, world)  # refuses more ranks than nodes before any work is done
    origins = _gather_origins(paths, world) if config.network.topology in NAMED_TOPOLOGIES else []

    def plan() -> tuple[Graph, Faults]:
        from ddl_mpi.network.topologies import build_graph  # networkx is slow to import

        graph = build_graph(config.network, nodes, config.seed, origins)
        return graph, plan_faults(config.faults if with_faults else FaultSettings(), graph, config.seed)

    return Network(*world.on_root(plan), world, config.network.broadcast)


def _gather_origins(paths: Sequence[Path | None], world: World) -> list[NodeOrigin | None]:
    """Return them on the root. Each host may know only its own paths, and have its own `shards.json`."""
    with world.together():
        origins = read_origins(paths)
    return [
        max(filter(None, reports), key=lambda origin: origin.source is not None, default=None)
        for reports in zip(*world.gather(origins), strict=True)
    ]


def run_job[T](world: World, folder: RunFolder | None, job: Callable[[Rewind], T]) -> T:
    """Call `job` with the folder claimed and this rank's share of the cores.

    If ranks die and MPI allows it, the others call it again, and `train` goes on from the `Rewind`.
    """
    rewind = Rewind()

    def attempt() -> T:
        threads = max(1, usable_cores() // world.core_sharers())
        with coding_threads(threads), folder.claim(world) if folder else nullcontext():
            return job(rewind)

    return world.survive(attempt)


@dataclass(frozen=True)
class Setup:
    """What a learner or the classifier brings to a job, once it has read its hosted nodes' samples."""

    config: Config
    """With its defaults filled in."""
    method: Method
    sample_bytes: list[int]
    """What each hosted node would have to send to a centre."""
    identity: Callable[[], dict[str, Any]] | None
    """What must be the same on resuming, about the hosted nodes. None if there is nothing to resume."""
    describe: Callable[[Result], Callable[[], None] | None]
    """Adds to the result. It may return a way to store the model, in place of the dictionaries."""
    truth: np.ndarray | None = None
    gauge: Gauge | None = None
    ledger: Ledger | None = None
    """Of a run with differential privacy."""
    finalize: Callable[[], None] | None = None
    """The nodes' last work after training. Its traffic is counted."""


class _UntimedObserver(Observer):
    """How long an iteration takes tells of the number of samples."""

    def measure(self, is_final: bool = False) -> Record:
        return super().measure(is_final) | {"seconds": math.nan}


def fit_on_network(
    config: Config,
    nodes: int,
    world: World,
    set_up: Callable[[Network, np.ndarray], Setup],
    *,
    with_faults: bool = True,
    paths: Sequence[Path | None] = (),
    folder: RunFolder | None = None,
    report: Report | None = None,
) -> Result:
    """The one path from a config to a stored result. `set_up` also gets the nodes that are observed."""

    def job(rewind: Rewind) -> Result:
        network = connect(config, nodes, world, with_faults, paths)
        watched = evenly_spread(nodes, config.observed_nodes * config.observe)
        try:
            setup = set_up(network, watched)
        except NeedsOtherLinksError as error:
            raise InputError(f"{config.method['name']} {error}") from error
        checkpoints = None
        if folder:
            identities = world.gather(setup.identity() if setup.identity else {})
            checkpoints = folder.begin(setup.config, network, dict(ChainMap(*reversed(identities))))
        if setup.ledger:
            setup.ledger.open(checkpoints, folder.path if folder else None)
        session, meter = Session(network, setup.method), Meter(network, config.network)
        with recording(config.record, network, setup.method):
            training = train(
                session,
                (_UntimedObserver if setup.ledger else Observer)(
                    session, meter, watched, setup.truth, setup.gauge
                ),
                iterations=config.iterations,
                budget=Budget(world, meter, config.budget.bytes, config.budget.joules),
                checkpoints=checkpoints if setup.identity else None,
                rewind=rewind,
                report=report,
            )
            if setup.finalize:
                setup.finalize()
            result = gather_result(setup.config, session, meter, training, setup.sample_bytes)
            save_model = setup.describe(result)
            if folder:
                folder.save(world, result, save_model)
        return result

    return run_job(world, folder, job)
