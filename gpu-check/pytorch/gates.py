"""Holding a stream, and showing that a transfer waits for it."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

import tensorlane as tl
from harness import PATIENCE, note

NO_STREAM = -1
# For how long the control holds its stream, until it sees stale bytes.
HOLDS = (0.02, 0.08, 0.32, 1.28, 4.0)
# A gate opens by itself after this, which is a failure.
_LONGEST = 12.0

_libc = ctypes.CDLL(None)
# The driver may reach a gate at any time, so their memory is never freed.
_semaphores: list[object] = []


class Gate:
    """Work on a stream that ends when the gate is opened, at the latest when its block does."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._semaphore, self._timed_out = (ctypes.c_long * 8)(), False
        _semaphores.append(self._semaphore)
        assert _libc.sem_init(self._semaphore, 0, 0) == 0
        # A function of the C library, because one of Python's would need the GIL.
        status = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc(
            ctypes.c_void_p(stream.cuda_stream), _libc.sem_wait, self._semaphore
        )
        assert status == 0, f"cuLaunchHostFunc has returned {status}"
        self._timer = threading.Timer(_LONGEST, self._time_out)
        self._timer.start()

    def _time_out(self) -> None:
        self._timed_out = True
        self.open()

    def open(self) -> None:
        self._timer.cancel()
        _libc.sem_post(self._semaphore)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.open()
        assert not self._timed_out, "a call has waited for a stream that it has no need of"


def behind_gate(
    stream: torch.cuda.Stream,
    hold: float,
    work: Callable[[], object],
    start: Callable[[], tl.Handle[Any]],
) -> None:
    """Queues `work` on `stream`, and gives a transfer `hold` seconds to get ahead of it."""
    with Gate(stream) as gate:
        # The first launch of a kernel loads it, which may wait for every stream.
        if not hold:
            gate.open()
        with torch.cuda.stream(stream):
            work()
        handle = start()
        with contextlib.suppress(tl.DeadlineExceeded):
            handle.wait(hold)
    handle.wait(PATIENCE)
    stream.synchronize()


def assert_ordered(attempts: Mapping[str, Callable[[float, bool], bool]]) -> None:
    """Asserts that each transfer waits for its stream, and that the test would notice otherwise.

    An attempt takes a time for `behind_gate`, and whether to be the control, which tells tensorlane
    to wait for no stream. It returns whether the right bytes arrived.
    """
    blind: list[str] = []
    for name, attempt in attempts.items():
        assert attempt(0, False), f"{name}: wrong bytes"
        holds = HOLDS[:2] if blind else HOLDS
        enough = next((it for it in holds if not attempt(it, True)), None)
        assert attempt(2 * (enough or HOLDS[1]), False), f"{name}: it did not wait for the stream"
        if enough is None:
            blind.append(name)
    assert not blind, f"the control saw no stale bytes: {'; '.join(blind)}"
    note(f"the control saw stale bytes in {len(attempts)} of {len(attempts)} transfers")
