"""`ddl-mpi encode`: sparse codes of a user's samples."""

import argparse
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ddl_mpi.cli.inputs import add_files_argument, add_reading_arguments, check_output, positive, reading_from
from ddl_mpi.errors import InputError
from ddl_mpi.runtime.world import World

if TYPE_CHECKING:
    import numpy as np

    from ddl_mpi.readers.samples import Samples
    from ddl_mpi.sparse.coding import Coding
    from ddl_mpi.sparse.misfit import Misfit

_PACKED = ".bits"
_SUFFIXES = (".npz", ".h5", ".mat", ".npy", ".csv", _PACKED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    add = parser.add_argument
    add("--dictionary", type=Path, required=True, metavar="FILE", help="a run folder, or a file of atoms")
    formats = "sparse .npz, .h5 or .mat; dense .npy or .csv; packed .bits"
    add("--out", type=Path, required=True, metavar="FILE", help=formats)
    add("--atoms", choices=("rows", "columns"), default="rows", help="where the atoms are (default: rows)")
    add("--overwrite", action="store_true", help="replace the output files")
    add = parser.add_argument_group("coding", "By default, as the dictionary was learned.").add_argument
    add("--coder", choices=("omp", "lasso"), help="orthogonal matching pursuit, or the lasso")
    add("--sparsity", type=positive, metavar="S", help="the most atoms per sample")
    add("--alpha", type=float, metavar="A", help="the lasso's penalty, in the samples' units")
    add("--positive", action=argparse.BooleanOptionalAction, help="whether codes are non-negative")
    add("--allow-missing", action="store_true", help="code samples with gaps from their known values")
    add = parser.add_argument_group("further outputs", "Each is a .npy, .csv or .h5 file.").add_argument
    add("--reconstructed", type=Path, metavar="FILE", help="the samples that the codes stand for")
    add("--filled", type=Path, metavar="FILE", help="the samples, with only their gaps reconstructed")
    add("--scores", type=Path, metavar="FILE", help="each sample's RMS error, which is high for anomalies")
    add = parser.add_argument_group("packing", "Round the codes, and count their bits.").add_argument
    add("--code-bits", type=positive, metavar="B", help="of the largest value (default for .bits: 8)")
    add("--code-step", type=float, metavar="Q", help="round values to multiples of this instead")
    add(
        "--raw-bits",
        type=positive,
        metavar="B",
        help="of a raw value, to compare (default: 32 or 64, as read)",
    )
    add_reading_arguments(parser)


def main(args: argparse.Namespace, world: World) -> int:
    world.on_root(lambda: _encode(args))
    return 0


def _encode(args: argparse.Namespace) -> None:
    files = _checked_files(args)

    from scipy.sparse import vstack

    from ddl_mpi.readers.atoms import read_atoms
    from ddl_mpi.readers.reader import is_picture, read_samples
    from ddl_mpi.readers.samples import aligned
    from ddl_mpi.sparse.encode import Encoder
    from ddl_mpi.sparse.misfit import Misfit
    from ddl_mpi.sparse.packing import check_rounding, pack_codes, unpack_codes

    check_rounding(args.code_bits, args.code_step)
    atoms, features, attributes = read_atoms(args.dictionary, args.atoms)
    coding = _coding(args, atoms, attributes)
    is_uncut = is_picture(files[0]) and not features.pixels
    patch = args.patch or (_patch_side(files[0], features.width) if is_uncut else None)
    samples = read_samples(args.files, reading_from(args, like=features, patch=patch))
    print(samples.summary())
    samples = aligned(samples, features, f"the dictionary {args.dictionary}", allow_extra=True)
    if not samples.count:
        raise InputError(f"{samples.source} holds no samples")

    atoms = atoms.astype(samples.dtype)
    encoder, parts, misfits = Encoder(coding, atoms, samples.dtype, samples.count), [], []
    is_packed = args.out.suffix.lower() == _PACKED or args.code_bits or args.code_step or args.raw_bits
    for block in filter(len, samples.blocks()):
        parts.append(encoder(block))
        if not is_packed:
            misfits.append(Misfit.of(block, parts[-1], atoms))
    codes, packed = vstack(parts, format="csr"), b""
    if is_packed:  # every output then shows what a receiver would get
        packed = pack_codes(codes, bits=args.code_bits, step=args.code_step)
        codes = unpack_codes(packed)
        misfits = [Misfit.of(block, part, atoms) for block, part in _side_by_side(samples, codes)]
    misfit = Misfit.joined(misfits)
    _save(args, samples, atoms, codes, packed, misfit)

    size = (
        f"at most {coding.sparsity}"
        if coding.algorithm == "omp"
        else f"about {codes.nnz / samples.count:.3g}"
    )
    print(
        f"Wrote {samples.count:,} x {len(atoms)} codes with {size} atoms each to {args.out}; "
        f"relative error {misfit.relative_error():.3g}"
    )
    if is_packed:
        bits, depth = 8 * len(packed) / samples.count, args.raw_bits or 8 * samples.dtype.itemsize
        raw = depth * misfit.n_known.mean()
        print(
            f"Packed, they take {bits:,.1f} bits per sample, indices included; the raw samples take "
            f"{raw:,.1f} at {depth} bits per value, {raw / bits:.3g} times as many"
        )


def _checked_files(args: argparse.Namespace) -> list[Path]:
    """The input files, once the outputs are known to replace none of them, nor each other."""
    from ddl_mpi.readers.reader import expand
    from ddl_mpi.storage import rows

    files = expand(args.files)
    inputs = [*files, args.dictionary, args.dictionary / "dictionary.h5"]
    check_output(args.out, inputs, args.overwrite, _SUFFIXES)
    taken = {args.out.resolve(): "out"}
    for option in ("reconstructed", "filled", "scores"):
        if path := getattr(args, option):
            check_output(path, inputs, args.overwrite, rows.SUFFIXES, option)
            if (other := taken.setdefault(path.resolve(), option)) != option:
                raise InputError(f"--{other} and --{option} name the same file, {path}")
    return files


def _coding(args: argparse.Namespace, atoms: np.ndarray, attributes: dict[str, Any]) -> Coding:
    from ddl_mpi.sparse.encode import checked_coding
    from ddl_mpi.storage.codes import learned_coding

    learned = learned_coding(attributes, str(args.dictionary))
    coder = args.coder or (learned.algorithm if args.alpha is None else "lasso")
    if coder == "lasso":
        sparsity, alpha = args.sparsity, learned.alpha if args.alpha is None else args.alpha
    else:
        sparsity, alpha = args.sparsity or learned.sparsity, None
        if args.alpha is not None:
            raise InputError("--alpha is the lasso's penalty, and does not go with --coder omp")
        if not sparsity:
            raise InputError(f"{args.dictionary} does not record a sparsity for OMP; pass --sparsity")
    is_positive = learned.positive if args.positive is None else args.positive
    return checked_coding(atoms, coder, sparsity, alpha, is_positive, args.allow_missing)


def _side_by_side(samples: Samples, codes: Any) -> Iterator[tuple[np.ndarray, Any]]:
    """Reads the samples again, and gives each block with its codes."""
    start = 0
    for block in filter(len, samples.blocks()):
        yield block, codes[start : start + len(block)]
        start += len(block)


def _save(
    args: argparse.Namespace,
    samples: Samples,
    atoms: np.ndarray,
    codes: Any,
    packed: bytes,
    misfit: Misfit,
) -> None:
    import numpy as np

    from ddl_mpi.features import Features
    from ddl_mpi.readers.samples import spans
    from ddl_mpi.storage.atomic import all_or_none, atomic_path
    from ddl_mpi.storage.codes import save_codes
    from ddl_mpi.storage.rows import save_rows

    form = samples.count, samples.features, samples.dtype
    with all_or_none():
        if args.out.suffix.lower() == _PACKED:
            with atomic_path(args.out) as temporary:
                temporary.write_bytes(packed)
        else:
            save_codes(args.out, codes)
        if args.reconstructed:
            fitted = (codes[span] @ atoms for span in spans(samples.count, samples.width))
            save_rows(args.reconstructed, fitted, *form)
        if args.filled:
            pairs = _side_by_side(samples, codes)
            save_rows(
                args.filled, (np.where(np.isnan(block), part @ atoms, block) for block, part in pairs), *form
            )
        if args.scores:
            errors = misfit.errors[:, None]
            save_rows(args.scores, [errors], samples.count, Features(1, ("rms_error",)), errors.dtype)


def _patch_side(picture: Path, width: int) -> int | None:
    """The side of the square patches with this many values. Without one, a sample is a whole picture."""
    from ddl_mpi.readers.pictures import read_picture

    values = read_picture(picture).values
    channels = values.shape[2]
    if values.size == width:
        return None
    side = math.isqrt(width // channels)
    if side * side * channels != width:
        raise InputError(
            f"atoms of {width} values are no square patches of {picture}'s {channels} channel(s)"
        )
    return side
