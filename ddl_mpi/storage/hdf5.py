"""HDF5 files that say which format they hold, and in which version."""

import io
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import h5py
import msgspec

from ddl_mpi.errors import InputError
from ddl_mpi.features import Features
from ddl_mpi.storage.atomic import atomic_path

# The CRC-32 of any bytes that end with their own CRC-32.
_SEALED = 0x2144DF1C


class _PatientFile(io.FileIO):
    """Keeps a write error until it is closed: told of one, HDF5 can crash the process."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = whole = memoryview(data).cast("B")
        try:
            while rest and not self.error:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return len(whole)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return 0

    def __exit__(self, *details: Any) -> None:
        self.close()
        if self.error:
            raise self.error


@contextmanager
def write_hdf5(path: Path, kind: str, version: int, sealed: bool = False) -> Iterator[h5py.File]:
    """A new file that appears whole or not at all. A sealed one ends with a checksum, which HDF5 ignores."""
    # Format 1.10 has checksums on all of its structure, but shuts out readers while any program has the
    # file open for writing, as users do with shards.
    layout = "v108" if kind == "shard" else "v110"
    with atomic_path(path) as temporary, _PatientFile(temporary, "w+") as stream:
        with h5py.File(stream, "w", libver=(layout, layout)) as file:
            file.attrs.update(format=f"ddl-mpi {kind}", format_version=version)
            yield file
        if sealed:
            stream.write(_crc_to_end(stream).to_bytes(4, "little"))


def check_seal(path: Path, kind: str) -> None:
    """Refuse a sealed file in which any bit has changed, before HDF5 can stumble over it."""
    try:
        with io.FileIO(path) as stream:
            is_sound = _crc_to_end(stream) == _SEALED
    except OSError as error:
        raise InputError(f"cannot read {kind} {path}: {error.strerror}") from error
    if not is_sound:
        raise InputError(f"{kind} {path} is damaged: its checksum is wrong")


def _crc_to_end(stream: io.FileIO) -> int:
    stream.seek(0)
    value = 0
    while block := stream.read(2**20):
        value = zlib.crc32(block, value)
    return value


@contextmanager
def read_hdf5(path: Path, kind: str, version: int) -> Iterator[h5py.File]:
    """Open a file that any program may have written. Failures inside the block name the file too."""
    if not path.is_file():
        raise InputError(f"{kind} {path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        with _open(path, kind) as file:
            found = file.attrs.get("format_version", 0)
            if str(file.attrs.get("format")) == f"ddl-mpi {kind}" and found > version:
                raise InputError(f"{kind} {path} has format version {found}; upgrade ddl-mpi to read it")
            yield file
    except (OSError, KeyError, RuntimeError) as error:
        raise InputError(f"cannot read {kind} {path}: damaged, cut short or not HDF5 ({error})") from error


def _open(path: Path, kind: str) -> h5py.File:
    """Without locks, which other processes may hold and which some cluster file systems lack."""
    # HDF5 insists on the same locks for a file that this process has open, even one reached by a link.
    for opened in h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE):
        access = opened.get_access_plist()
        is_locked, is_lenient = access.get_file_locking()
        if is_locked and access.get_driver() == h5py.h5fd.SEC2:
            with suppress(OSError):
                return h5py.File(path, "r", locking="best-effort" if is_lenient else True)
    try:
        return h5py.File(path, "r", locking=False)
    except PermissionError as error:
        raise InputError(f"cannot read {kind} {path}: permission denied") from error
    except OSError as error:
        if "already open for write" not in str(error):
            raise
    try:
        return h5py.File(path, "r", locking=False, swmr=True)
    except OSError as error:
        raise InputError(
            f"{kind} {path} is marked as being written; close it in the other program or, if that has "
            "crashed, clear the mark with `h5clear -s`"
        ) from error


def stored_features(attributes: Mapping[str, Any], width: int, source: str) -> Features | None:
    """What `Features.attributes` wrote. Another program's attribute of that name is not ours to read."""
    text = attributes.get("features")
    if not isinstance(text, str) or not text.startswith('{"width"'):
        return None
    try:
        features = msgspec.json.decode(text, type=Features)
    except msgspec.DecodeError as error:
        raise InputError(f"the attribute `features` of {source} is damaged ({error})") from error
    if features.width != width:
        raise InputError(
            f"{source} has {width} features, but its attribute `features` describes {features.width}"
        )
    return features
