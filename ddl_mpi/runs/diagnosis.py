"""Whether learning gained anything, and which nodes' data the dictionary does not fit."""

import math
from itertools import chain
from typing import NamedTuple

import numpy as np

from ddl_mpi.allow_list import FitReport
from ddl_mpi.methods.base import DictionaryMethod, Fit
from ddl_mpi.network.hosting import Network
from ddl_mpi.privacy.guard import crowd
from ddl_mpi.runs.node_reports import EvaluationSet
from ddl_mpi.runs.summary import Diagnosis
from ddl_mpi.sparse.starts import dct_atoms, random_atoms
from ddl_mpi.sparse.statistics import unit_rows

_SAMPLES_PER_NODE = 200
_NOISE_SAMPLES = 400
_MIN_VALIDATION_SAMPLES = 40  # in the whole network
_MIN_MISFIT_SAMPLES = 10
_CAP_QUANTILE = 0.9
# Learning beats a baseline if it explains this much more, or leaves this much less, relatively.
_MARGIN_OVER_DCT, _MARGIN_OVER_NOISE = 0.02, 0.15
_ROUNDING = 1e-6
# See `_find_misfit_nodes`.
_MISFIT_FACTOR, _MIN_NOISE_RATIO = 2.0, 0.2


class _NodeReports(NamedTuple):
    overall: FitReport | None
    validation: FitReport | None
    validation_with_dct: FitReport | None


def diagnose(method: DictionaryMethod, network: Network) -> Diagnosis:
    """Every rank must call this, and gets the same. Nodes count by their samples, not by their norms."""
    world = network.world
    present = np.flatnonzero(network.neighbourhood.present & (method.counts > 0)).tolist()
    held_out = [
        count for node in present if (count := method.held_out[node]) >= crowd(method.min_samples(node))
    ]
    is_held_out = world.combine(int(sum(held_out)), sum) >= _MIN_VALIDATION_SAMPLES
    dct = dct_atoms(method.n_atoms, method.features)
    if method.problem.coding.positive:  # a non-negative baseline for non-negative atoms
        dct = unit_rows(dct.clip(0))
    own = {network.nodes[node]: _measure_node(method, node, dct, is_held_out) for node in present}
    noise = math.nan
    if world.combine(list(own), lambda each: min(chain(*each), default=-1)) in own:
        noise = _compute_noise_error(method, method.atoms[present[0]])
    return world.combine((own, noise), lambda each: _build_diagnosis(each, network.graph.nodes, is_held_out))


def _measure_node(method: DictionaryMethod, node: int, dct: np.ndarray, is_held_out: bool) -> _NodeReports:
    held_out = int(method.held_out[node])
    # In two ranges, since a shard gives all its samples in their stored order.
    ranges = (0, held_out), (held_out, max(0, min(_SAMPLES_PER_NODE, int(method.counts[node])) - held_out))
    overall = EvaluationSet(method, node, *ranges, cap_quantile=_CAP_QUANTILE)
    validation = (
        EvaluationSet(method, node, ranges[0], cap_quantile=_CAP_QUANTILE) if is_held_out else overall
    )
    # The default penalty, so that the fractions of nodes with different norms can be compared.
    coding, atoms = method.problem.coding._replace(alpha=None), method.atoms[node]
    return _NodeReports(
        overall.measure_fit(atoms, coding),
        validation.measure_fit(atoms, coding),
        validation.measure_fit(dct, coding),
    )


def _compute_noise_error(method: DictionaryMethod, atoms: np.ndarray) -> float:
    """The fraction of the energy of white noise that the atoms leave unexplained."""
    noise: np.ndarray = random_atoms(_NOISE_SAMPLES, method.features, 7).astype(method.precision)
    coding = method.problem.coding._replace(alpha=None)
    return float(Fit.of(noise, atoms.astype(method.precision), method.problem.sparsity, coding).errors.mean())


def _compute_unexplained(*reports: FitReport | None) -> float:
    """The mean fraction of the energy that the codes leave, weighted by sample count. NaN without reports."""
    valid = [report for report in reports if report and report.rms_value]
    total = sum(report.sample_count * (report.rms_error / report.rms_value) ** 2 for report in valid)
    return total / (sum(report.sample_count for report in valid) or math.nan)


def _build_diagnosis(
    ranks: list[tuple[dict[int, _NodeReports], float]], node_count: int, is_held_out: bool
) -> Diagnosis:
    nodes = {node: reports for own, _ in ranks for node, reports in own.items()}
    noise = max((fraction for _, fraction in ranks), key=math.isfinite)
    learned = _compute_unexplained(*(reports.validation for reports in nodes.values()))
    dct = _compute_unexplained(*(reports.validation_with_dct for reports in nodes.values()))
    overall = [nodes[node].overall if node in nodes else None for node in range(node_count)]
    has_gained = _is_better(learned, dct, _MARGIN_OVER_DCT) and _is_better(learned, noise, _MARGIN_OVER_NOISE)
    return {
        "held_out": is_held_out,
        "explained": 1 - learned,
        "dct_explained": 1 - dct,
        "noise_explained": 1 - noise,
        "gained": has_gained if math.isfinite(learned) else None,
        "misfit_nodes": _find_misfit_nodes(overall, noise),
        "node_error": [report and report.rms_error for report in overall],
        "node_energy": [report and report.rms_value * report.rms_value for report in overall],
        "node_explained": [
            1 - _compute_unexplained(report) if report and report.rms_value else None for report in overall
        ],
    }


def _is_better(unexplained: float, baseline: float, margin: float) -> bool:
    return baseline - unexplained > margin * min(baseline, 1 - baseline) + _ROUNDING


def _find_misfit_nodes(reports: list[FitReport | None], noise_fraction: float) -> list[int]:
    """The nodes that leave many times the median node's fraction of the energy unexplained.

    Valid data differ widely in that fraction, but stay far from that of white noise. So the factor is 2 for
    a node that fits as badly as noise, and grows with the square of its distance from that, to 50.
    """
    fractions = {
        node: _compute_unexplained(report)
        for node, report in enumerate(reports)
        if report and report.rms_value and report.sample_count >= _MIN_MISFIT_SAMPLES
    }
    if not fractions or noise_fraction < _ROUNDING:
        return []
    median = np.quantile(list(fractions.values()), 0.5, method="lower")
    ratios = {node: min(1.0, fraction / noise_fraction) for node, fraction in fractions.items()}
    return [
        node
        for node, fraction in fractions.items()
        if ratios[node] > _MIN_NOISE_RATIO and fraction * ratios[node] ** 2 > _MISFIT_FACTOR * median
    ]
