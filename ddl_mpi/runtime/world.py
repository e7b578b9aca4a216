"""The processes that share a job: one alone, or the ranks of an MPI communicator.

These calls carry set-up, metrics and results. What nodes say to each other goes through `Channel`.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ddl_mpi.allow_list import redact_error
from ddl_mpi.errors import ReportedError
from ddl_mpi.runtime import input_files

# The typed buffer to send, the number of its items for each target, the buffer to fill, and the
# number of its items from each source. Counts may be zero.
Transfer = Callable[[Any, Any, Any, Any], None]


class World:
    """One process on its own. `MpiWorld` overrides what differs between ranks."""

    rank = 0
    size = 1
    launched = 1
    """How many ranks there were before any died."""
    members: Sequence[int] = (0,)
    """The rank that each living process had at launch."""
    survives_deaths = False

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def allgather[T](self, value: T) -> list[T]:
        return [value]

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value on the root; an empty list elsewhere."""
        return [value]

    def broadcast[T](self, value: T) -> T:
        """The root's value."""
        return value

    def maximum(self, counts: Any) -> Any:
        """At each place of an array of integers, the largest that any rank has."""
        return counts

    def pass_on[T](self, value: T, source: int, target: int) -> T:
        """The source's value on the target; every other rank keeps its own."""
        return value

    def wait_for_all(self) -> None:
        """A barrier that leaves the core to the ranks that are still working."""

    def link(self, sources: Sequence[int], targets: Sequence[int]) -> Transfer | None:
        """Plan, on every rank, transfers from and to these ranks. None if there is nobody to talk to."""
        return None

    def survive[T](self, attempt: Callable[[], T]) -> T:
        """Call `attempt`. If ranks die and the MPI library allows it, call it again on the rest."""
        return attempt()

    def all_failed(self) -> bool:
        """After an error: whether every rank has one too, so that they can leave in order."""
        return True

    def abort(self, status: int) -> None:
        """End every other rank at once."""

    def close(self) -> None:
        """Release the communicators made so far."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Raise on every rank a reportable error that any rank raises in the block.

        The other ranks get its message without sample values. The block must not itself wait for them.
        """
        failure = None
        try:
            yield
        except ReportedError as error:
            failure = error
        self.wait_for_all()
        # Files are read in such blocks, so this is how the rank that writes learns what all have read.
        with input_files.sharing() as inputs:
            reports = self.allgather((failure and redact_error(failure, self.rank), inputs))
        for rank, (other, inputs) in enumerate(reports):
            input_files.note_marks(inputs if rank != self.rank else ())
            if other is not None:
                raise failure or other

    def on_root[T](self, work: Callable[[], T]) -> T:
        """Do `work` once, and give every rank its result or its error."""
        result: Any = None
        with self.together():
            if self.is_root:
                result = work()
        return self.broadcast(result)

    def combine[T](self, value: Any, work: Callable[[list[Any]], T]) -> T:
        """What `work` makes of all ranks' values, which only the root sees."""
        values = self.gather(value)
        return self.on_root(lambda: work(values))

    def core_sharers(self) -> int:
        """How many ranks, this one included, may run on this rank's cores."""
        host = socket.gethostname()
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        return sum(name == host and bool(cores & theirs) for name, theirs in self.allgather((host, cores)))
