"""The studies of the reproduction, and a way to their results."""

import json
from pathlib import Path
from typing import Any

from ddl_mpi.errors import ReportedError
from ddl_mpi.studies.plan import Plan, describe_levels, load_plan
from ddl_mpi.studies.tables import Cell, Study

CONFIGS = Path(__file__).parent.parent / "configs" / "paper"

_QUICK = {
    "ring": ["study.seeds=2"],
    "ring-patches": ["model.atoms=64"],
    "rounds": ["study.seeds=1", "sweep.method.rounds=[100, 300, 1000]"],
    "recovery": ["study.seeds=2", "iterations=8"],
}


def plans(sites: list[Path], seeds: int | None, quick: bool) -> dict[str, Plan]:
    changes = {name: list(keys) if quick else [] for name, keys in _QUICK.items()}
    changes["ring-patches"].append(f"data.path={json.dumps(list(map(str, sites)), ensure_ascii=False)}")
    if seeds is not None:
        changes["recovery"].append(f"study.seeds={seeds}")
    return {name: load_plan(CONFIGS / f"{name}.toml", keys) for name, keys in changes.items()}


def find(study: Study, levels: dict[str, Any]) -> list[Cell]:
    cells = [cell for cell in study.cells if levels.items() <= cell.levels.items()]
    for cell in cells:
        if not cell.summaries:
            raise ReportedError(
                f"no trial of {describe_levels(cell.levels)} has finished; see {study.folder.path}/trials.csv"
            )
    return cells


def case(study: Study, method: str, name: str = "30 nodes") -> Cell:
    return find(study, {"case": name, "method.name": method})[0]
