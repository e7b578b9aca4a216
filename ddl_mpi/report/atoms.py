"""The chart of dictionaries, as in the paper's Fig. 3."""

from collections.abc import Mapping, Sequence

import numpy as np

from ddl_mpi.report.chart import Chart
from ddl_mpi.report.pictures import atoms_panel, mosaic_aspect
from ddl_mpi.report.style import shown
from ddl_mpi.sparse.distances import RECOVERED_WITHIN, match_atoms


def atoms_chart(
    dictionaries: Mapping[str, np.ndarray],
    patch_shape: Sequence[int] | None = None,
    truth: np.ndarray | None = None,
    *,
    name: str = "atoms",
    truth_name: str = "true atoms",
    note: str = "",
) -> Chart:
    """With a `truth`, each dictionary is put in its order, and the atoms that it lacks are marked."""
    if truth is None:
        panels = [atoms_panel(atoms, patch_shape, shown(label, 40)) for label, atoms in dictionaries.items()]
        caption = "The learned atoms, each scaled to its largest value."
    else:
        panels = [atoms_panel(truth, patch_shape, truth_name)]
        for label, atoms in dictionaries.items():
            nearest, found = match_atoms(truth, atoms)
            title = f"{shown(label, 40)}: {found.sum():,} of {len(truth):,}"
            panels.append(atoms_panel(nearest, patch_shape, title, ~found))
        caption = (
            f"The {truth_name}, and in the same places the nearest learned ones. A box marks an atom "
            f"that was not recovered: 1 - |cosine| is {RECOVERED_WITHIN} or more."
        )
    count = len(truth) if truth is not None else max(map(len, dictionaries.values()))
    return Chart(name, f"{caption} {note}".strip(), panels, 2, mosaic_aspect(count, patch_shape), count > 300)
