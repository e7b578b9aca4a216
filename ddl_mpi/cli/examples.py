"""`ddl-mpi examples`."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ddl_mpi.runtime.input_files import reading_own_output
from ddl_mpi.runtime.world import World
from ddl_mpi.storage.atomic import all_or_none, atomic_path, refuse_overwrite

_PACKAGE = Path(__file__).parents[1]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, metavar="DIR", help="receives configs/ and launch/")
    parser.add_argument("--overwrite", action="store_true", help="replace files that you have changed")


def main(args: Namespace, world: World) -> int:
    world.on_root(lambda: _copy(args.folder, args.overwrite))
    return 0


def _copy(folder: Path, overwrite: bool) -> None:
    # A wheel has them inside the package, and a checkout beside it.
    home = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parent
    originals = sorted([*home.glob("configs/**/*.toml"), *home.glob("launch/*.sh")])
    copies = {folder / path.relative_to(home): path.read_bytes() for path in originals}
    with all_or_none(), reading_own_output():
        for path, content in copies.items():
            if not (path.is_file() and path.read_bytes() == content):
                refuse_overwrite(path, overwrite)
                with atomic_path(path) as temporary:
                    temporary.write_bytes(content)
                    if path.suffix == ".sh":
                        temporary.chmod(temporary.stat().st_mode | 0o111)
    print(*copies, sep="\n")
    print(f"Try: ddl-mpi run {shlex.quote(str(folder / 'configs' / 'synthetic.toml'))} --out first-run")
