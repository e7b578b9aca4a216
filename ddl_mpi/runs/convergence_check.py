"""Whether a block learner has stopped far from a minimum, although its nodes agree and its stop rule held.

Where nodes hold different atoms, their steps can cancel or be diluted, so that the atoms rest too early.
The check therefore takes trial steps with exact totals of the same disclosure-controlled sums. A large fall
of the validation error proves that a better dictionary of the same size exists. The trial is then discarded.
"""

from itertools import chain

import numpy as np

from ddl_mpi.methods.block import BlockLearner
from ddl_mpi.methods.block_node import View, steadied
from ddl_mpi.network.hosting import Network
from ddl_mpi.runs.node_reports import EvaluationSet

_STEP_SIZE = 1.5
# How often a trial batch uses an average atom: in the network, and on a node, which withholds rare atoms.
_NETWORK_USES, _NODE_USES = 40, 12
# The trial ends at the first stage that is behind a linear fall, so a converged run pays for one stage.
_STEPS_PER_STAGE, _STAGE_COUNT = 3, 12
# A fall counts if it is this fraction of the error, and of the samples' energy. Sampling noise gives less.
_MIN_RELATIVE_GAIN, _MIN_ABSOLUTE_GAIN = 0.2, 0.01


def measure_attainable_gain(method: BlockLearner, network: Network, iteration: int) -> float:
    """The fraction of the squared validation error that trial steps remove, or 0 if that is insignificant.

    Every rank must call this, and gets the same. It advances the nodes' batches, so learning must be over.
    """
    world = network.world
    nodes = np.flatnonzero(network.neighbourhood.present & (method.counts > 0)).tolist()
    total_count = world.combine(int(method.counts[nodes].sum()), sum)
    if not total_count:
        return 0.0
    atoms = method.atoms.copy()
    validation_batches = {
        node: method.batch(EvaluationSet.from_first_samples(method, node, method.held_out[node]).rows)
        for node in nodes
    }

    def sum_over_nodes(terms: list[np.ndarray]) -> np.ndarray:
        return world.combine(terms, lambda ranks: sum(chain(*ranks)))  # in node order, on any placement

    def compute_error_terms(node: int) -> np.ndarray:
        view, batch = View.of(method.whitening(node), atoms[node]), validation_batches[node]
        if not len(batch.rows):
            return np.zeros(2)
        errors = method.code(view, batch, method.problem.sparsity)[1].errors
        return method.counts[node] * np.array([method.total(node, errors) / len(errors), 1])

    def measure_error() -> float:
        total, count = sum_over_nodes([compute_error_terms(node) for node in nodes])
        return float(total / max(count, 1))

    def compute_step_terms(node: int) -> np.ndarray:
        view = View.of(method.whitening(node), atoms[node])
        size = method.samples_for(max(_NODE_USES, _NETWORK_USES * method.counts[node] / total_count))
        sums = method.sums(node, view, iteration, size)
        return np.column_stack([view.unwhitened(sums.gradients), sums.energies])

    def take_step() -> None:
        totals = sum_over_nodes([compute_step_terms(node) for node in nodes])
        step = _STEP_SIZE * totals[:, :-1] / steadied(totals[:, -1], method.n_atoms)[:, None]
        for node in nodes:
            atoms[node] += step
            method.project(atoms[node])

    initial_error = error = measure_error()
    required_fall = max(_MIN_RELATIVE_GAIN * initial_error, _MIN_ABSOLUTE_GAIN)
    for stage in range(1, _STAGE_COUNT + 1) if initial_error > required_fall else ():
        for _ in range(_STEPS_PER_STAGE):
            take_step()
        error = min(error, measure_error())
        if initial_error - error < required_fall * stage / _STAGE_COUNT:
            break
    return 1 - error / initial_error if initial_error - error >= required_fall else 0.0
