"""Recording a job's messages. Each rank writes its own file, and none is ever replaced."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from ddl_mpi.methods.base import Method
from ddl_mpi.network.hosting import Network
from ddl_mpi.network.recording import FORMAT_VERSION, KIND, Recorder
from ddl_mpi.runtime import input_files
from ddl_mpi.storage.hdf5 import write_hdf5


def check_recording_directory(directory: str | None) -> None:
    """Reject, before any work, a directory in which a recording would be read as a shard."""
    if directory is not None:
        input_files.refuse_changing([Path(directory, "rank-*.h5")])


@contextmanager
def recording(folder: str | None, network: Network, method: Method) -> Iterator[None]:
    """What was sent is kept even if the job stops early."""
    if folder is None:
        yield
        return
    files = ExitStack()
    try:
        with network.world.together():
            paths = (Path(folder, f"rank-{network.world.rank}-part-{part}.h5") for part in count(1))
            path = next(path for path in paths if not path.exists())
            network.recorder = Recorder(files.enter_context(write_hdf5(path, KIND, FORMAT_VERSION)), method)
            files.callback(network.recorder.flush)
        yield
        with network.world.together():
            files.close()
    finally:
        files.close()
