"""A limit on a run's traffic. The simulator's clock applies it, as it does a set number of iterations."""

from dataclasses import dataclass

from ddl_mpi.network.energy import Meter
from ddl_mpi.runtime.world import World


@dataclass(frozen=True)
class Budget:
    world: World
    meter: Meter
    bytes_sent: float | None
    joules: float | None

    def exhausted(self) -> dict[str, float] | None:
        """The traffic so far, if it has reached a limit. Every rank must call this, and gets the same."""
        limits = {"bytes_sent": self.bytes_sent, "joules": self.joules}
        if not any(limits.values()):
            return None
        spent = Meter.total(self.world.allgather(self.meter.read()))
        return spent if any(limit and spent[name] >= limit for name, limit in limits.items()) else None
