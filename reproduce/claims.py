"""Each claim of the paper beside what the stored results say."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from ddl_mpi.sparse.distances import match_atoms
from ddl_mpi.studies.tables import Cell, Estimate, Study, estimate
from ddl_mpi.tasks.images.tables import Table
from reproduce.experiments import case, find
from reproduce.figures import PAPER_ACDE, POOLED_ROW
from reproduce.image_tables import PAPER_ROW

# What "nearly equal" and "converged" are taken to mean.
_RECOVERY_POINTS = 1.0
_DECIBELS = 0.1
_QABF = 0.01
_SETTLED_BY, _SETTLED_SHARE = 40, 0.95
_EARLY = 10
_CLASSICAL = ("Wavelet", "HOSVD", "Laplacian pyramid")

HOLDS, FAILS, OPEN = "holds", "does not hold", "undecided"


class Claim(NamedTuple):
    claim: str
    paper: str
    ours: str
    verdict: str


def check_claims(studies: Mapping[str, Study], inpainting: Table, fusion: Table) -> list[Claim]:
    return [
        *_recovery(studies["recovery"]),
        *_variants(studies["recovery"]),
        *_consensus(studies["rounds"], studies["recovery"]),
        *_rings(studies["ring"], studies["ring-patches"]),
        *_inpainting(inpainting),
        *_fusion(fusion),
    ]


def _whether(condition: bool) -> str:
    return HOLDS if condition else FAILS


def paired_gap(
    one: Cell, other: Cell, measure: str, scale: float = 1, iteration: int | None = None
) -> Estimate:
    """`one` less `other`, at the end or after an iteration, over the seeds that both have finished."""

    def value(cell: Cell, seed: int) -> float:
        history = cell.outcomes[seed].history
        return history[measure][:iteration][-1] if history and iteration else cell.summaries[seed][measure]

    seeds = sorted(one.summaries.keys() & other.summaries.keys())
    gaps = [value(one, seed) - value(other, seed) for seed in seeds]
    return estimate(scale * np.array(gaps, float))


def within(gap: Estimate, lowest: float, highest: float) -> str:
    """Whether the confidence interval lies inside a range, outside it, or across its edge."""
    if lowest <= gap.ci_low and gap.ci_high <= highest:
        return HOLDS
    return FAILS if gap.ci_high < lowest or gap.ci_low > highest else OPEN


def _written(gap: Estimate, unit: str = " points", digits: int = 1) -> str:
    mean, low, high = (f"{value:+.{digits}f}" for value in (gap.mean, gap.ci_low, gap.ci_high))
    return f"{mean}{unit} ({low} to {high}, {gap.n} runs)"


def _recovery(study: Study) -> Iterator[Claim]:
    paper, default, ksvd, mod = (case(study, name) for name in ("atom-admm", "block-admm", "ksvd", "mod"))
    pairs = (
        ("K-SVD recovers more atoms than MOD", ksvd, mod, "Fig. 2", (0, np.inf)),
        ("atom-admm recovers more atoms than MOD", paper, mod, "Fig. 2", (0, np.inf)),
        ("atom-admm recovers as many as K-SVD", paper, ksvd, "Fig. 2", (-_RECOVERY_POINTS, _RECOVERY_POINTS)),
        ("block-admm recovers more atoms than K-SVD", default, ksvd, "not the paper's", (0, np.inf)),
    )
    for claim, one, other, source, wanted in pairs:
        gap = paired_gap(one, other, "recovery", 100)
        seeds = one.summaries.keys() & other.summaries.keys()
        means = (np.mean([cell.summaries[seed]["recovery"] for seed in seeds]) for cell in (one, other))
        shares = " against ".join(f"{mean:.1%}" for mean in means)
        yield Claim(claim, source, f"{shares}: {_written(gap)}", within(gap, *wanted))
    gap = paired_gap(ksvd, mod, "recovery", 100, _EARLY)
    yield Claim(f"K-SVD leads MOD after {_EARLY} iterations", "Fig. 2", _written(gap), within(gap, 0, np.inf))
    falls = {}
    for cell in (paper, ksvd, mod):
        curve = cell.curve("true_distance").mean
        falls[cell.method] = (curve[0] - curve[:_SETTLED_BY][-1]) / (curve[0] - curve[-1])
    ours = ", ".join(f"{method} {share:.0%}" for method, share in falls.items())
    yield Claim(
        f"All three have converged after {_SETTLED_BY} iterations",
        "Fig. 6",
        f"share of CDE's fall by then: {ours}",
        _whether(min(falls.values()) >= _SETTLED_SHARE) if len(curve) > _SETTLED_BY else OPEN,
    )


def _variants(study: Study) -> Iterator[Claim]:
    """The paper gives one digit, so its figure stands for a range of half a unit either way."""
    for name, points, distance in (("40 nodes", 1, 0.003), ("unlike groups", 2, 0.006)):
        variant, plain = case(study, "atom-admm", name), case(study, "atom-admm")
        gap = paired_gap(variant, plain, "recovery", 100)
        default = paired_gap(case(study, "block-admm", name), case(study, "block-admm"), "recovery", 100)
        yield Claim(
            f"Recovery falls with {name}",
            f"about -{points} point{'s' * (points > 1)}",
            f"{_written(gap)}; block-admm {_written(default)}",
            _matches(gap, -points, 0.5),
        )
        gap = paired_gap(variant, plain, "true_distance")
        yield Claim(
            f"CDE rises with {name}", f"+{distance}", _written(gap, "", 4), _matches(gap, distance, 5e-4)
        )


def _matches(gap: Estimate, claimed: float, slack: float) -> str:
    """It holds if the interval excludes no change and reaches the claimed one."""
    if within(gap, claimed - slack, claimed + slack) == FAILS:
        return FAILS
    return HOLDS if gap.ci_low * gap.ci_high > 0 else OPEN


def _consensus(rounds: Study, recovery: Study) -> Iterator[Claim]:
    for form in ("printed", "per-link"):
        gaps = find(rounds, {"method.form": form, "method.rounds": 1000})[0].values("disagreement")
        met = np.count_nonzero(gaps <= PAPER_ACDE)
        yield Claim(
            f"ACDE is small at T = 1,000 ({form} update)",
            f"at most {PAPER_ACDE:.1e}",
            f"{gaps.min():.1e} to {gaps.max():.1e}; met in {met} of {len(gaps)} runs",
            _whether(met == len(gaps)),
        )
    cell = case(recovery, "atom-admm")
    worst = max(
        outcome.history["disagreement"].max() for outcome in cell.outcomes.values() if outcome.history
    )
    yield Claim(
        "The nodes agree at every iteration",
        "Fig. 5",
        f"ACDE at most {worst:.1e} in {len(cell.summaries)} runs",
        _whether(worst <= PAPER_ACDE),
    )
    change = cell.curve("change").mean
    ours = f"mean DE from {change[0]:.1e} to {change[-1]:.1e}"
    yield Claim("The dictionaries settle", "Fig. 7", ours, _whether(change[-1] < change[0] / 10))


def _rings(synthetic: Study, patches: Study) -> Iterator[Claim]:
    pooled = patches.folder.arrays(case(patches, "ksvd", "pooled").example())[0]
    for form in ("printed", "per-link"):
        even, odd = (cell.values("disagreement") for cell in find(synthetic, {"method.form": form}))
        cell = case(patches, "atom-admm", form)
        same = np.count_nonzero(match_atoms(pooled, patches.folder.arrays(cell.example())[0])[1])
        gap = cell.values("disagreement")[0]
        yield Claim(
            f"T = 200 is enough on a ring of six ({form} update)",
            "rho = 1, T = 200",
            f"median ACDE {np.median(even):.1e} in {len(even)} runs (ring of seven: {np.median(odd):.1e}); "
            f"on patches {gap:.1e}, with {same} of {len(pooled)} atoms equal to K-SVD's after one iteration",
            _whether(max(np.median(even), gap) <= PAPER_ACDE),
        )


def _inpainting(table: Table) -> Iterator[Claim]:
    psnr = {row["method"]: row["PSNR"] for row in table.rows}
    ours, alone = psnr[PAPER_ROW], [value for row, value in psnr.items() if row.startswith("Site")]
    yield Claim(
        "The network fills as well as pooled K-SVD",
        "Table I",
        f"{ours:.2f} dB against {psnr[POOLED_ROW]:.2f} dB",
        _whether(ours >= psnr[POOLED_ROW] - _DECIBELS),
    )
    yield Claim(
        "All sites fill better than any single one",
        "Table I",
        f"{ours:.2f} dB (block-admm {psnr['Network, all sites']:.2f}) "
        f"against {min(alone):.2f} to {max(alone):.2f} dB",
        _whether(min(ours, psnr["Network, all sites"]) > max(alone)),
    )


def _fusion(table: Table) -> Iterator[Claim]:
    rows = {row["method"]: row for row in table.rows}
    ours, pooled = rows[PAPER_ROW], rows[POOLED_ROW]
    yield Claim(
        "The network fuses as well as pooled K-SVD",
        "Table II",
        f"QABF {ours['QABF']:.3f} against {pooled['QABF']:.3f}",
        _whether(ours["QABF"] >= pooled["QABF"] - _QABF),
    )
    for score, best in (("QABF", max), ("EN", max), ("OCE", min)):
        rival = best(_CLASSICAL, key=lambda name: rows[name][score])
        yield Claim(
            f"Dictionaries beat wavelet, HOSVD and pyramid in {score}",
            "Table II",
            f"{ours[score]:.3f} against {rows[rival][score]:.3f} ({rival}); "
            f"default {rows['Network'][score]:.3f}",
            _whether(best(ours[score], rows[rival][score]) == ours[score]),
        )
