"""SIGUSR1 asks a run to save a checkpoint and stop. Only the command line listens for it.

So does a file at the path in DDL_MPI_STOP_FILE, since not every launcher passes signals on.
"""

import atexit
import os
import signal
import threading
from pathlib import Path

_received = threading.Event()


def listen() -> None:
    _received.clear()
    signal.signal(signal.SIGUSR1, lambda *_: _received.set())
    signal.siginterrupt(signal.SIGUSR1, False)  # a launcher's start-up code may not expect EINTR
    # On its way out Python restores the default, by which a late signal would kill a finished run.
    atexit.register(signal.signal, signal.SIGUSR1, signal.SIG_IGN)


def received() -> bool:
    name = os.environ.get("DDL_MPI_STOP_FILE")
    return _received.is_set() or bool(name and Path(name).exists())
