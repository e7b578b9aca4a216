"""Methods that go wrong on seed 1, each in its own way."""

import os
import signal

from ddl_mpi.methods.references import Local


class Raises(Local):
    def step(self, iteration):
        if self.problem.seed == 1:
            raise ZeroDivisionError("a bug")
        super().step(iteration)


class Dies(Local):
    def step(self, iteration):
        if self.problem.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        super().step(iteration)


class IsStopped(Local):
    def step(self, iteration):
        if self.problem.seed == 1 and os.environ.get("STOP_THE_STUDY"):
            os.kill(os.getppid(), signal.SIGUSR1)
            signal.pause()
        super().step(iteration)
