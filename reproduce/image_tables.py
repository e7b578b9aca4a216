"""Tables I and II: the paper's learner beside the rows of `ddl_mpi.tasks.images.tables`."""

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ddl_mpi import __version__, metrics
from ddl_mpi.config.parsing import load_config
from ddl_mpi.config.schema import Config
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.hdf5 import read_hdf5, write_hdf5
from ddl_mpi.tasks.images.fusion import run_fusion
from ddl_mpi.tasks.images.inpainting import run_inpainting
from ddl_mpi.tasks.images.tables import Table, fusion_table, inpainting_table
from reproduce.experiments import CONFIGS
from reproduce.pictures import Pictures

FORMAT_VERSION = 1
PAPER_ROW = "Network, atom-admm"

_QUICK = ("iterations=2", "model.atoms=64")
_PICTURE_FIELDS = ("inputs", "pictures", "dictionaries")


def _options(config: Config) -> dict[str, Any]:
    return {
        "patch": config.data.patch,
        "atoms": config.model.atoms,
        "sparsity": config.model.sparsity,
        "iterations": config.iterations,
        "topology": config.network.topology,
        "seed": config.seed,
    }


def _config(name: str, quick: bool) -> Config:
    return load_config(CONFIGS / f"{name}.toml", _QUICK if quick else ())


def fixed_options(name: str, quick: bool) -> str:
    options = _options(_config(name, quick))
    return f"Fixed: {', '.join(f'{option}={value}' for option, value in options.items())}."


def _inpainting(pictures: Pictures, config: Config) -> Table:
    table = inpainting_table(pictures.target, pictures.mask, pictures.sites, **_options(config))
    began = time.perf_counter()
    outcome = run_inpainting(table.inputs["Damaged"], pictures.mask, pictures.sites, None, config, World())
    pair = pictures.target, outcome.values
    table.add(PAPER_ROW, outcome, began, PSNR=metrics.psnr(*pair), SSIM=metrics.ssim(*pair))
    return table


def _fusion(pictures: Pictures, config: Config) -> Table:
    table = fusion_table(pictures.sources, **_options(config))
    began = time.perf_counter()
    outcome = run_fusion(pictures.sources, "codes", config, World())
    table.add(PAPER_ROW, outcome, began, **metrics.fusion_scores(outcome.before, outcome.values))
    return table


def make(pictures: Pictures, out: Path, quick: bool, overwrite: bool = False) -> tuple[Table, Table]:
    """Both tables, from `out` if they were made before with the same pictures and keys.

    With `overwrite` they are made anew, and an earlier one goes only once its successor is whole.
    """

    def stored(name: str, work: Callable[[Pictures, Config], Table]) -> Table:
        config = _config(name, quick)
        decisive = json.dumps([__version__, pictures.digest(), _options(config), config.method])
        path = out / "image-tables" / f"{name}-{hashlib.sha256(decisive.encode()).hexdigest()[:12]}.h5"
        if overwrite or not path.exists():
            _save(path, work(pictures, config))
        return _load(path)

    return stored("inpainting", _inpainting), stored("fusion", _fusion)


def _save(path: Path, table: Table) -> None:
    with write_hdf5(path, "image table", FORMAT_VERSION) as file:
        file["rows"] = json.dumps(table.rows, default=float)
        for name in _PICTURE_FIELDS:
            file.create_group(name, track_order=True).update(asdict(table)[name])


def _load(path: Path) -> Table:
    with read_hdf5(path, "image table", FORMAT_VERSION) as file:
        arrays = ({label: data[()] for label, data in file[name].items()} for name in _PICTURE_FIELDS)
        return Table(json.loads(file["rows"][()]), *arrays)
