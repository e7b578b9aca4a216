"""Learning one dictionary. The command line, studies, tasks and estimators all come through here."""

import zlib
from typing import Any

import numpy as np

from ddl_mpi.config.parsing import method_settings
from ddl_mpi.config.schema import Config
from ddl_mpi.methods import find_method
from ddl_mpi.methods.base import DictionaryMethod
from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.census import Census, load_shards
from ddl_mpi.runs.convergence_check import measure_attainable_gain
from ddl_mpi.runs.diagnosis import diagnose
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.job import Setup, fit_on_network
from ddl_mpi.runs.node_reports import identify_shards
from ddl_mpi.runs.problem import load_start_statistics, pose_problem, refuse_too_large
from ddl_mpi.runs.quality import error_gauge, final_error
from ddl_mpi.runs.results import Result
from ddl_mpi.runs.shard_sizes import check_shard_sizes
from ddl_mpi.runs.sources import Source, configured_source, true_atoms
from ddl_mpi.runs.streams import StatisticsUpdate
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.codes import coding_attributes
from ddl_mpi.training.loop import Report


def learn(
    config: Config,
    source: Source | None = None,
    world: World | None = None,
    *,
    folder: RunFolder | None = None,
    report: Report | None = None,
) -> Result:
    """Learn from `source`, by default the config's `[data]`. Every rank of `world` must call this.

    With a folder, checkpoints and results are stored.
    """
    ranks, kind = world or World(), find_method(config.method["name"])
    is_private, ledger = config.privacy.epsilon is not None, None
    # Found once: after a rank's death, the others might no longer see its files.
    data = source or ranks.survive(lambda: configured_source(config, ranks, None if is_private else folder))
    if config.privacy.is_masked:
        from ddl_mpi.runs import private  # its cryptography and statistics are slow to import
    if is_private:
        config, data, ledger = private.seal(config, data, ranks)

    def set_up(network: Network, watched: np.ndarray) -> Setup:
        shards, census = load_shards(data, network, is_stream=config.model.remembered is not None)
        resolved, problem = pose_problem(config, data, network, shards, census)
        truth = true_atoms(config, data, census.columns, ranks)
        refuse_too_large(kind, problem, network, census)
        settings = method_settings(config)
        if config.privacy.is_masked:
            method = private.masked_learner(config, network, problem, settings, ledger)
        else:
            method = kind(network.neighbourhood, problem, settings)
        earlier = load_start_statistics(config, data, problem, ranks)
        update = None if is_private else StatisticsUpdate(method, network, earlier, census.samples)

        def identity() -> dict[str, Any]:
            start = zlib.crc32(problem.start.astype(np.float16).tobytes())
            return ({} if is_private else identify_shards(method)) | {"the checksum of model.start": start}

        def describe(result: Result) -> None:
            if config.privacy.is_masked:
                private.describe_privacy(result, method, network, ledger)
            _describe(result, method, network, census, update)
            if truth is not None:
                result.details["true_atoms"] = truth

        sizes = [shard.bytes_to_pool for shard in shards]
        gauge = None if is_private else error_gauge(method, network, watched, config.observed_samples)
        finalize = update.measure_usage if update else None
        return Setup(resolved, method, sizes, identity, describe, truth, gauge, ledger, finalize)

    options: dict[str, Any] = {"with_faults": kind.decentralised, "folder": folder, "report": report}
    return fit_on_network(config, data.nodes, ranks, set_up, paths=data.paths, **options)


def _describe(
    result: Result,
    method: DictionaryMethod,
    network: Network,
    census: Census,
    update: StatisticsUpdate | None,
) -> None:
    # The samples of a node that has not taken a step are not in the dictionary.
    counts = np.r_[method.coefficients.sum(axis=0), method.counts @ ~network.lost[network.nodes]]
    shared, coded, samples = network.world.combine(counts, lambda each: np.sum(each, axis=0).tolist())
    if coded and not shared and not method.problem.is_warm:  # a learned start is still a valid result
        check_shard_sizes(method, network)
    coding, remembered = method.problem.coding, result.config.model.remembered
    result.model = unit_rows(result.model.astype(np.float64))
    result.copies = {node: unit_rows(atoms.astype(np.float64)) for node, atoms in result.copies.items()}
    statistics = update.apply_to(result, samples).to_attributes() if update else {}
    summary, sparsity = result.summary, method.problem.sparsity
    # Secure sums give exact totals already, and the check would show each node's sums to the root.
    is_checked = summary["settled"] and summary["converged"] and not result.config.privacy.is_masked
    if is_checked and remembered is None and isinstance(method, BlockLearner):
        summary["attainable_gain"] = measure_attainable_gain(method, network, summary["iterations"])
        summary["converged"] = not summary["attainable_gain"]
    result.attributes = {"sparsity": sparsity, "converged": summary["converged"], "pooled": method.pooled}
    result.attributes |= census.columns.attributes() | coding_attributes(coding) | statistics
    summary |= {
        "atoms": method.n_atoms,
        "features": census.features,
        "sparsity": sparsity,
        "coder": coding.algorithm,
        "global_stop_test": summary["method"] == "atom-admm" and method.settings.stop_early,
    }
    if result.config.privacy.epsilon is None:  # these would not be paid for
        summary |= {
            "samples": samples,
            "remembered": samples + (remembered or 0),
            "withheld": 1 - shared / coded if coded else 0.0,
            "error": final_error(method, network),
            "diagnosis": diagnose(method, network),
        }
