"""The world of MPI ranks. No other module imports mpi4py."""

import pickle
import socket
import time
from array import array
from collections.abc import Callable, Sequence
from typing import Any

from mpi4py import MPI
from mpi4py.util import pkl5

from ddl_mpi.errors import InputError
from ddl_mpi.runtime.silence import Watch
from ddl_mpi.runtime.world import Transfer, World

_SECONDS_FOR_ALL_TO_FAIL = 5.0
# MPI counts the bytes of a call in 32 bits. Values that come near that travel one by one, through pkl5.
_BYTES_PER_CALL = 2**30
_LARGEST_COPIED = 2**20  # pkl5 also sends arrays as they lie, where pickling copies them twice


def library_version() -> str:
    first_line = MPI.Get_library_version().strip("\0 \n").splitlines()[0]
    return " ".join(first_line.partition(",")[0].split())


class MpiWorld(World):
    """Works on its own copy of a communicator, so that its owner's messages are left alone."""

    def __init__(self, communicator: Any = MPI.COMM_WORLD, survives_deaths: bool = False) -> None:
        if not isinstance(communicator, MPI.Intracomm) or communicator == MPI.COMM_NULL:
            raise InputError(f"comm must be an mpi4py intracommunicator, not {communicator!r}")
        self.survives_deaths = survives_deaths
        self.launched = communicator.size
        self.members = range(communicator.size)
        self._graphs: list[Any] = []
        self._last_links: tuple[list[int], list[int]] | None = None
        self._waiting = Watch()
        self._copy(communicator)

    def _copy(self, original: Any) -> None:
        # Shrinking copies too, and unlike Dup it works whoever has died.
        copy = MPI.Comm.Shrink if self.survives_deaths else MPI.Comm.Dup
        self._waiting.stop()
        self._ranks: Any = copy(original)
        self._large = pkl5.Intracomm(self._ranks)
        self._farewell = copy(self._ranks)
        self.rank, self.size = self._ranks.rank, self._ranks.size
        if self.size < original.size:
            kept = self._ranks.group.Translate_ranks(None, original.group)
            self.members = [self.members[rank] for rank in kept]
        names = [f"rank {member}" for member in self.members]
        if not self.survives_deaths:  # or a death in this call could not be outlived
            hosts = self.allgather(socket.gethostname())
            names = [f"{name} on {host}" for name, host in zip(names, hosts, strict=True)]
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE:
            self._waiting.start(self._farewell, names)

    def _if_small[T](self, value: T) -> tuple[T] | None:
        buffers: list[pickle.PickleBuffer] = []  # so that arrays are measured without a copy
        size = len(pickle.dumps(value, 5, buffer_callback=buffers.append))
        size += sum(buffer.raw().nbytes for buffer in buffers)
        return (value,) if size < min(_LARGEST_COPIED, _BYTES_PER_CALL / self.size) else None

    def allgather[T](self, value: T) -> list[T]:
        with self._waiting:
            small = self._ranks.allgather(self._if_small(value))
            return [held[0] if held else self._large.bcast(value, rank) for rank, held in enumerate(small)]

    def gather[T](self, value: T) -> list[T]:
        own = self._if_small(value)
        with self._waiting:
            small = self._ranks.gather(own)
        if self.is_root:
            return [held[0] if held else self.pass_on(value, rank, 0) for rank, held in enumerate(small)]
        if not own:
            self.pass_on(value, self.rank, 0)
        return []

    def broadcast[T](self, value: T) -> T:
        with self._waiting:
            small = self._ranks.bcast(self._if_small(value) if self.is_root else None)
            return small[0] if small else self._large.bcast(value)

    def maximum(self, counts: Any) -> Any:
        with self._waiting:
            self._ranks.Allreduce(MPI.IN_PLACE, counts, MPI.MAX)
        return counts

    def pass_on[T](self, value: T, source: int, target: int) -> T:
        with self._waiting:
            if source != target == self.rank:
                return self._large.recv(source=source)
            if target != source == self.rank:
                self._large.send(value, target)
        return value

    def wait_for_all(self) -> None:
        with self._waiting:
            _wait(self._ranks.Ibarrier(), float("inf"))

    def link(self, sources: Sequence[int], targets: Sequence[int]) -> Transfer | None:
        # MPICH has only 2,048 communicators, and a folder of pictures asks for one graph again and again.
        links = list(sources), list(targets)
        (is_new,) = self.maximum(array("q", [not self._graphs or links != self._last_links]))
        with self._waiting:
            if is_new:
                self._graphs.append(self._ranks.Create_dist_graph_adjacent(*links, reorder=False))
                self._last_links = links
            graph = self._graphs[-1]
            if self.survives_deaths:  # nobody may wait on a communicator that another rank could not revoke
                self._ranks.Barrier()

        def transfer(sent: Any, send_counts: Any, received: Any, receive_counts: Any) -> None:
            with self._waiting:
                graph.Neighbor_alltoallv([sent, send_counts], [received, receive_counts])

        # Some libraries reject a neighbour collective at degree zero.
        return transfer if len(sources) or len(targets) else None

    def survive[T](self, attempt: Callable[[], T]) -> T:
        if not self.survives_deaths:
            return attempt()
        while True:
            failure = None
            try:
                result = attempt()
            except MPI.Exception as error:
                failure = error
                # Revoking wakes the ranks that wait for a living neighbour, and so saw no failure.
                for communicator in (self._ranks, *self._graphs):
                    communicator.Revoke()
            if self._agree(failure is None):
                return result
            size, self._graphs = self.size, []
            self._copy(self._ranks)
            if self.size == size:
                raise RuntimeError("an MPI call failed although no rank has died") from failure

    def _agree(self, flag: bool) -> bool:
        try:
            return bool(self._ranks.Agree(int(flag)))
        except MPI.Exception:  # a rank has died; raised on every survivor alike
            return False

    def all_failed(self) -> bool:
        try:
            return _wait(self._farewell.Ibarrier(), _SECONDS_FOR_ALL_TO_FAIL)
        except MPI.Exception:
            return False

    def abort(self, status: int) -> None:
        MPI.COMM_WORLD.Abort(status)

    def close(self) -> None:
        self._waiting.stop()
        for communicator in (*self._graphs, self._farewell, self._ranks):
            communicator.Free()
        self._graphs = []


def _wait(request: Any, seconds: float) -> bool:
    """Wait without spinning: MPI's own wait would take the core from the rank that is awaited."""
    start = time.monotonic()
    while not request.Test():
        waited = time.monotonic() - start
        if waited > seconds:
            return False
        time.sleep(min(waited / 10, 0.01))
    return True
