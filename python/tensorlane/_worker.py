"""The worker: setting it up, asking it for reports, and closing it."""

import _thread
import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import TracebackType
from typing import Literal, NoReturn, Self, TypedDict, Unpack

from . import _native, _process
from ._closers import Closers
from ._inbox import Inbox


class Settings(TypedDict, total=False):
    """The keyword arguments of `Worker` that few programs need."""

    advertise: str | None
    insecure: bool
    encrypt: bool
    checksum: bool
    cuda: bool | None
    plugins: Sequence[str | os.PathLike[str]]
    connect_limit: float
    silence_limit: float
    linger: float
    spin: float
    bulk_threads: int
    eager_bytes: int
    stream_bytes: int
    eager_window: int
    staging_bytes: int
    max_rank: int
    max_name_bytes: int
    max_depth: int
    max_members: int
    max_pages: int
    max_pending: int
    max_receive_bytes: int
    max_unclaimed_bytes: int


@dataclass(frozen=True, slots=True)
class Route:
    """How values travel on one edge, and why not otherwise."""

    transport: str
    """The transport in use; "local" for a worker's edges to itself."""
    detail: str
    """How it is being used, in its own words."""
    staged: bool
    """Whether large values pass through host memory, because it cannot reach a device."""
    staging_reason: str | None
    """Why, if they do."""
    rejected: dict[str, str]
    """Every other transport, and why it lost."""


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals for one peer over one transport. A value counts once a receive has taken it."""

    peer: str
    transport: str
    sent: int
    """Values delivered, answers to fetches included."""
    sent_bytes: int
    dead_sent: int
    received: int
    received_bytes: int
    staging_copies: int
    staged_bytes: int
    """The bytes of those copies."""
    received_warm: int
    """Values that the sender pushed at once, as it already had their destinations."""
    errors: int
    """Operations that failed, cancelled ones included."""
    pending: int
    """Operations that have not ended."""


@dataclass(frozen=True, slots=True)
class PendingKey:
    """Something that waits. A "recv" beside a similar "unclaimed" is the sign of a mismatch."""

    kind: Literal["send", "recv", "fetch", "published", "unclaimed"]
    peer: str | None
    name: str
    step: int
    nbytes: int | None
    age: float = field(default=0.0, compare=False)
    """The seconds that it has waited. Comparisons leave it out."""


class _WeakResolver:
    """What the engine holds in place of a resolver, which may refer back to its worker.

    The collector cannot see the engine's references, so it could never free such a cycle.
    """

    def __init__(self, resolver: Callable[[str], str | None]) -> None:
        self.find: Callable[[], Callable[[str], str | None] | None] = weakref.ref(resolver)

    def __call__(self, name: str) -> str | None:
        resolver = self.find()
        return None if resolver is None else resolver(name)


class Worker(_native.Worker):
    """One end of any number of edges. Any thread may use it, and it runs on threads of its own.

    Args:
        name: "JOB", "JOB:TASK" or "/job:J/replica:R/task:T".
        listen: "HOST:PORT". Beyond loopback, that needs a `secret` or `insecure=True`.
        transports: The only ones to use, best first, of "shm", "rdma", "ucx", "tcp" and "quic".
        secret: 16 random bytes or more, which peers must have too. The default is
            `TENSORLANE_SECRET`. With none, only processes of the same user can be peers.
        resolver: Gives the address for a peer's name, or None if that is not known yet. It is
            called on another thread, before each attempt to connect.
        settings: `advertise`, `insecure`, `encrypt`, `checksum`, `plugins`, `cuda`, and the limits
            and tuning in the manual. Times are in seconds. A worker starts the CUDA driver if there
            is one; `cuda=False` leaves it alone, and `cuda=True` insists on it.

    It closes at the end of a `with` or `async with` block, in the background once nothing refers
    to it, and at the program's exit.
    """

    # Until it has closed: the resolver, and the engine's way to it.
    _resolver: tuple[Callable[[str], str | None], _WeakResolver] | None = None
    # What is built on it, and closes first.
    _closers: Closers

    def __new__(
        cls,
        name: str,
        listen: str = "127.0.0.1:0",
        transports: Sequence[str] | None = None,
        secret: str | bytes | None = None,
        resolver: Callable[[str], str | None] | None = None,
        **settings: Unpack[Settings],
    ) -> Self:
        _process.start()
        held = None
        if callable(resolver):
            own = functools.partial(resolver)  # Not every callable takes a weak reference.
            resolver = _WeakResolver(own)
            held = own, resolver
        self = super().__new__(
            cls,
            name,
            listen=listen,
            transports=transports,
            secret=secret,
            resolver=resolver,
            **settings,
        )
        self._resolver, self._closers = held, Closers()
        return self

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if _is_finalizing() or not (self._resolver or getattr(self, "_closers", None)):
            return
        if self._resolver:
            # Its deliveries may still need an address, so the resolver lives until it has closed.
            resolver, weak = self._resolver
            weak.find = lambda: resolver
        # `threading` takes locks that the collector may have interrupted. Where no thread can
        # start, the exit closes it.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(self._close_and_release, (None,))

    def _close_and_release(self, timeout: float | None) -> None:
        self._closers.run(timeout)
        self._close(timeout)
        held, self._resolver = self._resolver, None
        if held:
            held[1].find = lambda: None

    def incoming(self, prefix: str = "", timeout: float | None = None) -> Inbox:
        """The `Offer`s of values whose names begin with `prefix`, from any peer and in any step.

        Use it in `for` or `async for`, which end when the worker closes. Senders take turns. A wait
        of more than `timeout` seconds for the next offer raises `DeadlineExceeded`.
        """
        return Inbox(self, prefix, timeout)

    def route(self, peer: str, src: object = "cpu", dst: object = "cpu") -> Route:
        """How values go from device `src` here to `dst` at `peer`. It connects, if need be."""
        transport, detail, staged, reason, rejected = self._route(peer, src, dst)
        return Route(transport, detail, staged, reason, dict(rejected))

    def stats(self) -> list[Stats]:
        """The counters of each peer and transport that has seen any work."""
        return [Stats(*row) for row in self._stats()]

    def pending(self) -> list[PendingKey]:
        """Everything that is waiting here, oldest first."""
        return [PendingKey(*row) for row in self._pending()]

    def close(self, timeout: float | None = None) -> None:
        """Refuses new work, waits out pending deliveries, and stops the worker's threads.

        Deliveries that are left after `timeout`, or else the `linger` setting, fail and are logged.
        Received tensors stay valid. It may be called again.
        """
        self._close_and_release(timeout)
        _process.flush_logs()

    async def aclose(self, timeout: float | None = None) -> None:
        """Like `close`, without blocking the loop."""
        import asyncio

        try:
            closing = asyncio.get_running_loop().run_in_executor(None, self.close, timeout)
        except RuntimeError:
            # No thread can start once the program is ending.
            self.close(timeout)
        else:
            await closing

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close(_linger_after(exception))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self.aclose(_linger_after(exception))

    def __repr__(self) -> str:
        closed = ", closed" if self.closed else ""
        return f"<tensorlane.Worker {self.name!r} at {self.address}{closed}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Worker stays in its process: pass its name and address instead")


def _linger_after(exception: BaseException | None) -> float | None:
    return 0 if isinstance(exception, KeyboardInterrupt) else None
