"""A picture command on folders, as one command per result. Files belong together by their names' stems."""

from argparse import Namespace
from collections import Counter
from pathlib import Path

from ddl_mpi.errors import InputError
from ddl_mpi.readers.pictures import PICTURE_SUFFIXES, WRITTEN_SUFFIXES
from ddl_mpi.storage.shards import list_files, natural_order


def single_commands(args: Namespace) -> list[Namespace]:
    """The arguments for each result. `name` is None if there is only the one that --out names."""
    inputs = args.images if args.command == "fuse" else [args.image]
    if not any(path.is_dir() for path in inputs):
        return [_changed(args, name=None)]
    if args.out.suffix.lower() in WRITTEN_SUFFIXES and not args.out.is_dir():
        if args.command != "fuse":
            raise InputError(f"{inputs[0]} is a folder, so --out must name a folder too, not {args.out}")
        return [_changed(args, name=None, images=[each for path in inputs for each in _pictures(path)])]
    if args.command != "fuse":
        sets = {stem: [path] for stem, path in _by_stem(args.image).items()}
    else:
        sets = _stacks(inputs[0]) if len(inputs) == 1 else _across(inputs)
    masks, references = (_partners(vars(args).get(option), list(sets)) for option in ("mask", "reference"))
    return [
        _changed(
            args,
            name=stem,
            image=paths[0],
            images=paths,
            mask=masks[stem],
            reference=references[stem],
            # A TIFF holds whatever the formats that are only read may hold.
            out=args.out
            / (stem + (paths[0].suffix if paths[0].suffix.lower() in WRITTEN_SUFFIXES else ".tif")),
            run_dir=args.run_dir and args.run_dir / stem,
        )
        for stem, paths in sets.items()
    ]


def _changed(args: Namespace, **changes: object) -> Namespace:
    return Namespace(**vars(args) | changes)


def _pictures(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    pictures = [path / name for name in list_files(path, PICTURE_SUFFIXES)]
    if not pictures:
        raise InputError(f"{path} holds no picture")
    return pictures


def _by_stem(folder: Path) -> dict[str, Path]:
    pictures = _pictures(folder)
    stem, count = Counter(path.stem for path in pictures).most_common(1)[0]
    if count > 1:
        raise InputError(f"{folder} holds {count} pictures called {stem}; their names must differ")
    return {path.stem: path for path in pictures}


def _partners(given: Path | None, stems: list[str]) -> dict[str, Path | None]:
    """One file serves all, and a folder must have a picture for each."""
    if given is None or not given.is_dir():
        return dict.fromkeys(stems, given)
    pictures = _by_stem(given)
    if lacking := [stem for stem in stems if stem not in pictures]:
        raise InputError(f"{given} has no picture called {lacking[0]}; files are matched by their names")
    return dict(pictures)


def _across(sources: list[Path]) -> dict[str, list[Path]]:
    """One source from each folder, such as visible/ and infrared/."""
    stems = natural_order({stem for folder in sources if folder.is_dir() for stem in _by_stem(folder)})
    partners = [_partners(source, stems) for source in sources]
    return {stem: [path for each in partners if (path := each[stem])] for stem in stems}


def _stacks(folder: Path) -> dict[str, list[Path]]:
    """Each subfolder is one set of sources. Without any, each file of pages or bands is."""
    inner = [folder / name for name in list_files(folder, ("",)) if (folder / name).is_dir()]
    stacks = {path.name: _pictures(path) for path in inner if list_files(path, PICTURE_SUFFIXES)}
    if stacks and list_files(folder, PICTURE_SUFFIXES):
        raise InputError(
            f"{folder} holds both pictures and folders of them; to fuse its pictures, let --out name a file"
        )
    return stacks or {stem: [path] for stem, path in _by_stem(folder).items()}
