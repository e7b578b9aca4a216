"""The reproduction's page, and its tables as CSV."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path

from ddl_mpi.report.page import Page, Section, Table
from ddl_mpi.storage.atomic import write_text
from ddl_mpi.studies.tables import Study, as_csv
from ddl_mpi.studies.verdict import describe_study, is_complete
from ddl_mpi.tasks.images import tables
from reproduce import figures
from reproduce.claims import FAILS, HOLDS, OPEN, check_claims
from reproduce.image_tables import fixed_options
from reproduce.pictures import Pictures


def _scores(caption: str, table: tables.Table) -> Table:
    header = list(table.rows[0])
    rows = [[row["method"], *(f"{row[name]:.4g}" for name in header[1:])] for row in table.rows]
    return Table(caption, header, rows)


def paper_page(
    studies: Mapping[str, Study],
    scored: tuple[tables.Table, tables.Table],
    pictures: Pictures,
    out: Path,
    quick: bool,
) -> Page:
    inpainting, fusion = scored
    claims = check_claims(studies, inpainting, fusion)
    written = {
        "claims": Table(
            "Intervals are 95% intervals of paired runs.", ["Claim", "Paper", "Ours", "Verdict"], claims
        ),
        "table-1": _scores(
            "Table I. Filling missing pixels. Rows that name no learner use block-admm.", inpainting
        ),
        "table-2": _scores(
            "Table II. Fusion. The network is block-admm, unless named; atom-admm has K-SVD's rule.", fusion
        ),
    }
    for name, table in written.items():
        write_text(out / f"{name}.csv", as_csv([table.header, *table.rows]))
    counts = Counter(claim.verdict for claim in claims)
    verdict = [
        f"Of {len(claims)} claims, {counts[HOLDS]} hold, {counts[FAILS]} do not "
        f"and {counts[OPEN]} are undecided.",
        *(f"{name}: {describe_study(study)[1]}" for name, study in studies.items()),
        f"The pictures are {pictures.origin}.",
    ]
    if quick:
        verdict.insert(0, "QUICK FORM: these sizes test the program, and say nothing about the paper.")
    sections = [
        Section("Claims", tables=[written["claims"]]),
        Section("Experiment 1", figures.synthetic_figures(studies["recovery"], studies["rounds"])),
        Section(
            "Experiment 2", figures.inpainting_figures(pictures.sites, inpainting), [written["table-1"]]
        ).with_footer(fixed_options("inpainting", quick)),
        Section("Experiment 3", figures.fusion_figures(fusion), [written["table-2"]]).with_footer(
            fixed_options("fusion", quick)
        ),
    ]
    is_good = not quick and all(map(is_complete, studies.values()))
    return Page("Liang et al. (2014), reproduced", verdict, is_good, sections)
