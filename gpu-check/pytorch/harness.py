"""What a case runs in: its worker, and a second process with another."""

import ctypes
import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

import tensorlane as tl

# Longer than any one transfer should take, and shorter than a case may.
PATIENCE = 20.0
_PR_SET_PDEATHSIG = 1


class Bench:
    """The worker "main", and the worker "peer" in a process of its own.

    The peer is forked, so neither CUDA nor a worker may have started yet.
    """

    def __init__(self, large: int) -> None:
        self.large = large
        """A size in bytes that gets a segment of PyTorch's allocator to itself."""
        self._pipe, theirs = multiprocessing.Pipe()
        self._peer = multiprocessing.get_context("fork").Process(
            target=_serve, args=(theirs, self._pipe), daemon=True
        )
        self._peer.start()
        theirs.close()
        self.worker = tl.Worker("main")
        self.worker.add_peer("peer", self.result())

    def start(self, function: Callable[..., object], *arguments: object) -> None:
        """Has the peer call a module's `function` with its worker and `arguments`."""
        self._pipe.send((function, arguments))

    def result(self) -> Any:
        """What the peer's oldest call returns."""
        try:
            succeeded, value = self._pipe.recv()
        except EOFError:
            self._peer.join()
            raise AssertionError(f"the peer has ended with {self._peer.exitcode}") from None
        assert succeeded, f"the peer has failed:\n{value}"
        return value

    def call(self, function: Callable[..., object], *arguments: object) -> Any:
        self.start(function, *arguments)
        return self.result()

    def staging_copies(self) -> int:
        """Those of both workers, so far."""
        return _staging_copies(self.worker) + int(self.call(_staging_copies))

    def assert_direct(self) -> None:
        """Asserts that everything so far went by IPC."""
        route = self.worker.route("peer", "cuda", "cuda")
        assert (route.transport, route.staged, self.staging_copies()) == ("shm", False, 0), route

    def kill_peer(self) -> None:
        self._peer.kill()

    def close(self) -> None:
        self._pipe.close()
        self._peer.join()
        self.worker.close()
        assert self._peer.exitcode == 0, f"the peer has ended with {self._peer.exitcode}"


def _serve(pipe: Connection, other_end: Connection) -> None:
    end_with_parent()
    other_end.close()
    with tl.Worker("peer") as worker:
        pipe.send((True, worker.address))
        while True:
            try:
                function, arguments = pipe.recv()
            except EOFError:
                return
            try:
                pipe.send((True, function(worker, *arguments)))
            except Exception:
                # At once too, since the other process may be waiting for a transfer.
                traceback.print_exc()
                pipe.send((False, traceback.format_exc(limit=0)))


def _staging_copies(worker: tl.Worker) -> int:
    return sum(it.staging_copies for it in worker.stats())


def end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run(case: Callable[[Bench], None], large: int) -> None:
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    bench = Bench(large)
    try:
        case(bench)
    except BaseException:
        bench.kill_peer()
        raise
    bench.close()


def note(text: str) -> None:
    """Puts a line in the report, even if the case passes."""
    print(f"note: {text}", flush=True)


def filled(size: int, value: int, device: str = "cuda") -> torch.Tensor:
    """Bytes that are ready on every stream."""
    tensor = torch.full([size], value, dtype=torch.uint8, device=device)
    if tensor.is_cuda:
        torch.cuda.current_stream().synchronize()
    return tensor


def holds(tensor: torch.Tensor, value: int) -> bool:
    low, high = tensor.cpu().aminmax()
    return int(low) == int(high) == value


def receive_holds(worker: tl.Worker, size: int, value: int, device: str = "cuda") -> bool:
    """For the peer: whether the next bytes from "main" are all `value`."""
    return holds(worker.recv("main", "x", out=filled(size, 0, device), timeout=PATIENCE), value)


def send_filled(worker: tl.Worker, size: int, value: int, device: str = "cuda") -> None:
    """For the peer."""
    worker.send("main", "x", filled(size, value, device)).wait(PATIENCE)
