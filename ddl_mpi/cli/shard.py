"""`ddl-mpi shard`: users' files in, a folder of shards out."""

import argparse
from pathlib import Path

from ddl_mpi.cli.inputs import add_files_argument, add_reading_arguments, positive, reading_from
from ddl_mpi.cli.progress import progress
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.world import World

_PATCH = 8
_FILES_SHOWN = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the shards")
    add("--nodes", type=positive, metavar="K", help="deal everything to K shards (default: one per file)")
    add("--by", metavar="COLUMN", help="one shard per value of this column or array, such as a sensor's id")
    add("--by-exact", action="store_true", help="with --by: do not merge values such as North and north")
    add("--each-column", action="store_true", help="with --window: each column is one node's series")
    add("--in-order", action="store_true", help="deal consecutive stretches, not at random")
    add(
        "--hash",
        action="store_true",
        help="with --nodes: assign each sample or group by its own hash, as privacy.epsilon requires",
    )
    add("--seed", type=int, default=0, help="of the random deal (default: 0)")
    add(
        "--whole", action="store_true", help=f"a picture is one sample (default: {_PATCH} x {_PATCH} patches)"
    )
    add("--allow-missing", action="store_true", help="keep gaps, as NaN")
    add("--overwrite", action="store_true", help="replace the shards in DIR")
    add_reading_arguments(parser)


def main(args: argparse.Namespace, world: World) -> int:
    world.on_root(lambda: _shard(args))
    return 0


def _shard(args: argparse.Namespace) -> None:
    from ddl_mpi.readers.groups import merge_group_spellings
    from ddl_mpi.readers.reader import expand, read_each
    from ddl_mpi.readers.samples import all_aligned, joined
    from ddl_mpi.storage.shards import is_count_dependent_shard
    from ddl_mpi.storage.space import require_space
    from ddl_mpi.tasks import sharding

    if args.seed < 0:
        raise InputError("--seed must not be negative")
    if args.whole and args.patch:
        raise InputError("pass --whole or --patch, not both")
    if args.hash and (args.in_order or not args.nodes):
        raise InputError("--hash requires --nodes, and cannot be combined with --in-order")
    if args.by_exact and not args.by:
        raise InputError("--by-exact requires --by")
    files = expand(args.files)
    earlier = sharding.earlier_shards(args.out, files, args.overwrite)
    parts = all_aligned(
        read_each(files, reading_from(args, patch=None if args.whole else args.patch or _PATCH))
    )
    for part in parts[:_FILES_SHOWN]:
        print(part.summary())
    if len(parts) > _FILES_SHOWN:
        print(f"and {len(parts) - _FILES_SHOWN} more files")
    if not any(part.count for part in parts):
        raise InputError("the files hold no samples")

    size = sum(part.count * part.width * part.dtype.itemsize for part in parts)
    is_dealt = bool(args.nodes or args.by or args.each_column)
    require_space(args.out, size * (1 + is_dealt))
    if is_dealt:
        samples = joined(parts)
        if args.by and not args.by_exact:  # files may spell a group differently
            note_count, samples = len(samples.notes), merge_group_spellings(samples)
            for note in samples.notes[note_count:]:
                print(note)
        owners, names, is_count_dependent = sharding.partition_samples(
            samples, args.nodes, args.seed, in_order=args.in_order, by_hash=args.hash
        )
        is_count_dependent &= not args.each_column  # those groups are columns, which no sample changes
    else:
        is_count_dependent = any(is_count_dependent_shard(file) for file in files if file.suffix == ".h5")
    with progress(World(), "shards") as report:
        written = sharding.write_shards(
            args.out,
            lambda scratch: sharding.split(samples, owners, names, scratch) if is_dealt else parts,
            earlier,
            report if size > 2**27 else lambda done, total: None,
            is_count_dependent,
        )
    least, most = (pick(part.count for part in written) for pick in (min, max))
    sizes = f"{least:,}" if least == most else f"{least:,} to {most:,}"
    print(f"Wrote {len(written)} shard{'s' * (len(written) > 1)} of {sizes} samples to {args.out}")
