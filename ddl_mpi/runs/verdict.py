"""A run's summary in plain words. The command prints it, and Python raises its findings as warnings."""

import math
import statistics
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

_MAX_WITHHELD_FRACTION = 0.25


def describe_run(summary: Mapping[str, Any]) -> list[str]:
    """Sentences on whether the nodes agree, how good the result is, and what it cost."""
    lines = [_agreement(summary)]
    if len(summary["parts"]) > 1:
        lines += [
            f"Part of {_list_nodes(part['nodes'])}: disagreement {part['disagreement']:.1e}."
            for part in summary["parts"][:10]
        ]
    if "epsilon" in summary:
        lines.append(
            f"{summary['method']} learned {summary['atoms']} atoms of {summary['features']} features with "
            f"differential privacy: it spent epsilon {summary['epsilon']:.4g} at delta {summary['delta']:g}. "
            "Sample counts, errors and times are not reported."
        )
    elif "atoms" in summary:
        is_measured = summary["error"] is not None and math.isfinite(summary["error"])
        error = f"{summary['error']:.4g}" if is_measured else "withheld, since every node has too few samples"
        coder = "with the lasso" if summary.get("coder") == "lasso" else f"at sparsity {summary['sparsity']}"
        lines.append(
            f"{summary['method']} learned {summary['atoms']} atoms from {summary['samples']:,} samples "
            f"of {summary['features']} features. RMS error {coder}: {error}."
        )
    if "recovery" in summary:
        lines.append(f"Recovery: {summary['recovery']:.1%} of the true atoms, at the worst node.")
    if _is_fit_measured(diagnosis := summary.get("diagnosis", {})):
        samples = "held-out" if diagnosis["held_out"] else "training"
        lines.append(
            f"The dictionary explains {diagnosis['explained']:.1%} of the energy of {samples} samples; "
            f"a DCT explains {diagnosis['dct_explained']:.1%}."
        )
    return [*lines, *_list_data_findings(summary), *_list_budget_findings(summary), *_cost(summary)]


def warn_of_findings(summary: Mapping[str, Any], stacklevel: int, with_data_findings: bool = True) -> None:
    """Raise a warning for each finding of `describe_run`. `stacklevel` counts from the caller."""
    convergence_findings = [_agreement(summary)] * (not summary["converged"]) + _list_budget_findings(summary)
    for finding in convergence_findings:
        from sklearn.exceptions import ConvergenceWarning  # slow to import

        warnings.warn(finding, ConvergenceWarning, stacklevel + 1)
    for finding in _list_data_findings(summary) if with_data_findings else ():
        warnings.warn(finding, UserWarning, stacklevel + 1)


def is_sound(summary: Mapping[str, Any]) -> bool:
    """Whether the run converged, and the dictionary fits the data of all nodes."""
    return summary["converged"] and not _list_fit_findings(summary.get("diagnosis", {}))


def _is_fit_measured(diagnosis: Mapping[str, Any]) -> bool:
    return diagnosis.get("explained") is not None and math.isfinite(diagnosis["explained"])


def _list_data_findings(summary: Mapping[str, Any]) -> list[str]:
    """The samples that the result lacks, or does not fit."""
    excluded_nodes = {
        "Lost with their rank": summary["lost_nodes"],
        "Away at the end": summary["absent_nodes"],
        "Left out of the secure sums, since one of their cohort is away": summary.get("secure_sums", {}).get(
            "silenced_nodes"
        ),
    }
    findings = [f"{cause}: {_list_nodes(nodes)}." for cause, nodes in excluded_nodes.items() if nodes]
    if summary.get("withheld", 0) > _MAX_WITHHELD_FRACTION:
        findings.append(
            f"For privacy, {summary['withheld']:.0%} of the coefficients were withheld: too few "
            "different samples of their node use the same atom."
        )
    return findings + _list_fit_findings(summary.get("diagnosis", {}))


def _list_fit_findings(diagnosis: Mapping[str, Any]) -> list[str]:
    findings = []
    if _is_fit_measured(diagnosis) and not diagnosis["gained"]:
        findings.append(
            "LEARNING GAINED NOTHING: the data fit no better than with the DCT, or than white noise "
            f"does ({diagnosis['noise_explained']:.1%})."
        )
    if misfits := diagnosis.get("misfit_nodes"):
        shares = diagnosis["node_explained"]
        others = [share for node, share in enumerate(shares) if share is not None and node not in misfits]
        findings.append(
            f"POOR FIT at {_list_nodes(misfits)}: at most {max(shares[node] for node in misfits):.0%} of the "
            f"energy is explained, against {statistics.median(others):.0%} at the median of the others. "
            "The data there are broken, or of another kind."
        )
    return findings


def _list_budget_findings(summary: Mapping[str, Any]) -> list[str]:
    if not (spent := summary.get("before_closing")):
        return []
    return [
        f"The budget ended the learning at {readable_bytes(spent['bytes_sent'])} and "
        f"{spent['joules']:.3g} J. Closing took the rest."
    ]


def _cost(summary: Mapping[str, Any]) -> list[str]:
    is_private = "epsilon" in summary
    duration = "" if is_private else f" in {summary['learn_seconds']:.3g} s"
    lines = [
        f"Cost: {summary['iterations']} iterations{duration}, "
        f"{summary['rounds']:,} rounds, {readable_bytes(summary['bytes_sent'])} sent, "
        f"{summary['joules']:.3g} J on radios."
    ]
    if summary["rounds"] and summary["nodes"] > 1 and not is_private:
        centre = summary["centre"]
        lines += [
            f"Sending the data to a centre would take {readable_bytes(centre['bytes_sent'])} "
            f"and {centre['joules']:.3g} J.",
            f"The busiest node spent {summary['busiest_node_joules']:.3g} J; with a centre, the busiest "
            f"would spend {centre['busiest_node_joules']:.3g} J.",
        ]
        if summary.get("global_stop_test"):
            lines.append(
                "atom-admm ended each atom's rounds by a global stop test, which real nodes could not make "
                "so cheaply; method.stop_early = false does without it."
            )
    return lines


def _agreement(summary: Mapping[str, Any]) -> str:
    gap = f"disagreement {summary['disagreement']:.1e}, tolerance {summary['tolerance']:g}"
    if summary["pooled"]:
        return f"POOLED: the raw samples of all {summary['nodes']} nodes were sent to one place."
    if summary.get("settled") is False and len(summary["parts"]) == 1:
        return (
            f"NOT SETTLED: the stop rule did not hold within {summary['iterations']} iterations, so the "
            f"result may still be moving ({gap})."
        )
    if gain := summary.get("attainable_gain"):
        return (
            f"NOT CONVERGED: the nodes agree, but trial steps on exact totals lower the squared validation "
            f"error by {gain:.0%}. Nodes with different atoms need block-admm or block-tree; with those, "
            "set more iterations."
        )
    if summary["nodes"] == 1:
        return "One node learned alone."
    if len(summary["parts"]) > 1:
        return f"NO CONSENSUS: the network is split into {len(summary['parts'])} parts."
    if summary["converged"]:
        return f"Consensus: {len(summary['parts'][0]['nodes'])} nodes agree ({gap})."
    why = "each node learned alone" if not summary["rounds"] else "the nodes differ"
    return f"NO CONSENSUS: {why} ({gap}). The result is node {summary['parts'][0]['nodes'][0]}'s copy."


def _list_nodes(nodes: Sequence[int]) -> str:
    more = f" and {len(nodes) - 30} more" if len(nodes) > 30 else ""
    return f"node{'s' * (len(nodes) > 1)} {', '.join(map(str, nodes[:30]))}{more}"


def readable_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
