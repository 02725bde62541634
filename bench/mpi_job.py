"""Starts the two sides under `mpiexec`, and connects each to the supervisor."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PR_SET_PDEATHSIG = 1
# Set in the two sides: the directory with the supervisor's sockets.
SCRATCH = "PEERBENCH_MPI_SCRATCH"
OPTIONS = "--allow-run-as-root --oversubscribe --bind-to none -n 2 --mca pml ob1"
# `vader` is the name for shared memory that both Open MPI 4 and 5 know.
LINKS = {"tcp": "--mca btl self,tcp --mca btl_tcp_if_include lo", "local": "--mca btl self,vader"}


def end_with_parent(how: signal.Signals) -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, how)


class Job:
    """This program again, with the same arguments, as two ranks."""

    def __init__(self, mode: str, scratch: Path) -> None:
        self.listeners = [socket.socket(socket.AF_UNIX) for _ in range(2)]
        for rank, listener in enumerate(self.listeners):
            listener.bind(str(scratch / f"rank{rank}"))
            listener.listen()
            listener.settimeout(0.1)
        # conda's is beside the interpreter. Debian's plain `mpiexec` may be another MPI's.
        beside = shutil.which("mpiexec", path=Path(sys.executable).parent)
        mpiexec = beside or shutil.which("mpiexec.openmpi") or "mpiexec"
        self.process = subprocess.Popen(
            [mpiexec, *OPTIONS.split(), *LINKS[mode].split(), sys.executable, *sys.argv],
            env=os.environ | {SCRATCH: str(scratch), "TMPDIR": str(scratch)},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            preexec_fn=lambda: end_with_parent(signal.SIGTERM),
        )

    def reports(self, rank: int, deadline: float) -> Connection:
        with self.listeners[rank] as listener:
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(TimeoutError):
                    return Connection(listener.accept()[0].detach())
        raise RuntimeError(f"mpiexec did not start rank {rank}")

    def stop(self) -> None:
        """Lets it end by itself if it will, since only then does it remove its shared memory."""
        for end in (self.process.terminate, self.process.kill):
            try:
                self.process.wait(3)
            except subprocess.TimeoutExpired:
                end()
        self.process.wait()


class Rank:
    """One side. `send` and `recv` are its untimed channel to the other."""

    def __init__(self) -> None:
        from mpi4py import MPI

        self.world = MPI.COMM_WORLD
        self.number: int = self.world.rank
        self.scratch = Path(os.environ[SCRATCH])
        supervisor = socket.socket(socket.AF_UNIX)
        supervisor.connect(str(self.scratch / f"rank{self.number}"))
        self.reports = Connection(supervisor.detach())

    def send(self, value: Any) -> None:
        self.world.send(value, 1 - self.number, tag=1)

    def recv(self) -> Any:
        return self.world.recv(source=1 - self.number, tag=1)
