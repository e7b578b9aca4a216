"""Where each node's samples come from. A rank loads only those of the nodes that it hosts."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ddl_mpi.config.schema import Config, DataSettings
from ddl_mpi.errors import InputError
from ddl_mpi.features import Features, column_order
from ddl_mpi.runs.folder import RunFolder
from ddl_mpi.runs.synthetic import Synthetic
from ddl_mpi.runtime.world import World
from ddl_mpi.sparse.statistics import unit_rows
from ddl_mpi.storage.atom_statistics import AtomStatistics
from ddl_mpi.storage.shard_index import listed_shards, require_listed
from ddl_mpi.storage.shards import Shard, list_files, natural_order, open_shard, write_shard


@dataclass(frozen=True)
class Source:
    nodes: int
    load: Callable[[int], Shard]
    truth: np.ndarray | None = None
    sparsity: int | None = None
    """That of the data, where it is known."""
    hint: str = ""
    """What to add to the message if the nodes' samples differ in width."""
    start: tuple[np.ndarray, Features] | None = None
    """Atoms to go on from, in place of `model.start`."""
    columns: Features | None = None
    """Those of a model that goes on, and so keeps their order."""
    paths: Sequence[Path | None] = ()
    """Each node's file, or None if it has none or this rank does not know it."""
    statistics: AtomStatistics | None = None
    """Those of `start`, in a stream."""


def get_paths(parts: Iterable[Any]) -> list[Path | None]:
    """Return the `Source.paths` of what the user gave for each node."""
    return [Path(part) if isinstance(part, str | os.PathLike) else None for part in parts]


def arrays_or_files(parts: Sequence[Any], allow_missing: bool = False) -> Source:
    """One node for each array, shard or shard's path."""

    def load(node: int) -> Shard:
        part = parts[node]
        if isinstance(part, str | Path):
            return open_shard(Path(part), allow_missing)
        if isinstance(part, Shard):
            return part
        return Shard(part, f"node {node}'s array", Features.of_table(part), allow_missing=allow_missing)

    return Source(len(parts), load, paths=get_paths(parts))


def configured_source(config: Config, world: World, folder: RunFolder | None) -> Source:
    """Synthetic samples become real shards in the run's folder, if there is one."""
    if config.data.source == "synthetic":
        return _synthetic(Synthetic.of(config), folder)
    if config.data.source == "images":
        return _pictures(config, world)
    files = node_files(config.data.path, (".h5",), config.network.nodes, world)
    return arrays_or_files(files, config.data.allow_missing)


def matched_atoms(key: str, path: str, features: Features, count: int | None = None) -> np.ndarray:
    """The unit atoms of the file that a config's `key` names, with their columns in the data's order."""
    from ddl_mpi.readers.atoms import read_atoms

    atoms, own, _ = read_atoms(Path(path))
    return fitting_atoms(f"{key}: {path}", atoms, own, features, count)


def fitting_atoms(
    name: str, atoms: np.ndarray, own: Features, features: Features, count: int | None
) -> np.ndarray:
    """The same for an array, whose columns are `own`."""
    wanted = (count or len(atoms), features.width)
    if atoms.shape != wanted or not atoms.any(axis=1).all():
        raise InputError(f"{name} must hold {wanted[0]} non-zero atoms of {wanted[1]} features")
    order = column_order(own, features, name, "the data")
    return unit_rows((atoms if order is None else atoms.take(order, axis=1)).astype(np.float64))


def true_atoms(config: Config, source: Source, features: Features, world: World) -> np.ndarray | None:
    """They only measure a run, and change nothing in it."""
    if not (path := config.data.truth):
        return source.truth
    return world.on_root(lambda: matched_atoms("data.truth", path, features))


def node_files(
    path: str | list[str] | None, suffixes: Iterable[str], nodes: int | None, world: World
) -> list[Path]:
    """One file per node: those of a list, or a folder's. Each host may see only a part of the folder."""
    if isinstance(path, list):
        files, where = [Path(name) for name in path], "data.path"
    else:
        folder, endings = Path(path or "shards"), tuple(suffixes)
        with world.together():
            seen = [folder] if folder.is_file() else []
            seen += [folder / name for name in list_files(folder, endings)] if folder.is_dir() else []
            listed = listed_shards(folder) if ".h5" in endings else []
        names = natural_order({str(file) for files in world.allgather(seen) for file in files})
        files, where = [Path(name) for name in names], str(folder)
        with world.together():
            require_listed(folder, listed, [file.name for file in files])
        if not files:
            fault = f"holds no {' or '.join(endings[:3])} file" if folder.is_dir() else "does not exist"
            raise InputError(f"data.path: {folder} {fault}")
    if not files or len(files) < world.launched or (nodes or len(files)) != len(files):
        wanted = (
            f"network.nodes is {nodes}"
            if nodes and nodes != len(files)
            else f"there are {world.launched} ranks"
        )
        raise InputError(f"{where} has files for {len(files)} nodes, but {wanted}{_gap_in_numbers(files)}")
    return files


def _gap_in_numbers(files: list[Path]) -> str:
    matches = [re.fullmatch(r"(.*?)(\d+)(\D*)", file.stem) for file in files]
    for file, match, following in zip(files, matches, matches[1:], strict=False):
        if match and following and int(following[2]) > int(match[2]) + 1:
            return f"; is {match[1]}{int(match[2]) + 1:0{len(match[2])}d}{match[3]}{file.suffix} missing?"
    return ""


def _synthetic(data: Synthetic, folder: RunFolder | None) -> Source:
    features = data.truth.shape[1]

    def load(node: int) -> Shard:
        if folder is None:
            return Shard(np.concatenate([np.empty((0, features)), *data.blocks(node)]), f"node {node}'s data")
        path = folder.path / "synthetic-shards" / f"node-{node}.h5"
        if not (folder.has_checkpoint and path.exists()):  # a refused resumption must change nothing
            disk = next(parent for parent in path.absolute().parents if parent.exists())
            if (size := 8 * features * data.counts[node]) > shutil.disk_usage(disk).free:
                raise InputError(
                    f"data.samples: {path} would take {size / 1e9:.3g} GB, more than the disk has"
                )
            write_shard(path, data.blocks(node), features, np.float64)
        return open_shard(path)

    return Source(len(data.counts), load, data.truth, data.sparsity)


def _pictures(config: Config, world: World) -> Source:
    from ddl_mpi.readers.pictures import PICTURE_SUFFIXES

    if not config.data.path:
        raise InputError('the source "images" needs data.path: a folder of pictures, or a list of them')
    files = node_files(config.data.path, PICTURE_SUFFIXES, config.network.nodes, world)
    hint = "; with grey and colour pictures together, set data.grey = true"
    return Source(len(files), lambda node: _patches(files[node], config.data), hint=hint, paths=files)


def _patches(path: Path, data: DataSettings) -> Shard:
    from ddl_mpi.readers.patches import extract_patches
    from ddl_mpi.readers.pictures import read_picture

    picture = read_picture(path)
    patches = extract_patches(picture.pixels, data.patch, data.step, grey=data.grey, name=str(path))
    channels = patches.shape[1] // data.patch**2
    raw_bytes = picture.values[..., :channels].nbytes
    return Shard(patches, f"picture {path}", Features.of_patches(data.patch, channels), raw_bytes)
