"""A reader."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .. import _native
from .._values import TensorSpec
from .._worker import Worker
from ._arguments import members, optional_number
from ._participant import Participant
from ._reports import Description, Progress


class Subscriber(Participant[_native.Subscriber]):
    """One reader of a trainer's weights. It follows the trainer across restarts.

    Args:
        worker: This reader's worker. Other readers dial its address.
        name: The name of the weights.
        root: The worker of the trainer's rank 0, which must be a peer.
        relay: Whether it takes bytes from readers with the same boxes, and serves them.

    While the root is away, a call waits for it for the worker's `connect_limit`, and then raises
    `Unavailable`. Any thread may call it. Updates take turns.
    """

    def __init__(
        self, worker: Worker, name: str, root: str = "trainer", relay: bool = True
    ) -> None:
        native, key = _native.Subscriber(worker, name, root, bool(relay)), object()
        super().__init__(worker, native, f"{name!r} at {root}", key)
        weakref.finalize(self, worker._closers.discard, key).atexit = False

    def wait(self, after: int | None = None, timeout: float | None = None) -> int:
        """The newest whole version, once there is one above `after`.

        If this reader had `after` from before a restart of the trainer, any version since is newer.
        After `timeout` seconds it raises `DeadlineExceeded`, naming the ranks that are missing.
        """
        if isinstance(after, int) and after < 0:
            after = None
        return self._native.wait(optional_number(after, "after"), timeout)

    def update(
        self,
        out: Mapping[str, Any],
        version: int | None = None,
        timeout: float | None = None,
        *,
        progress: Callable[[Progress], object] | None = None,
        stream: object = None,
    ) -> int:
        """Fills `out` in place with `version`, or with `None` the newest, and returns its number.

        `out` is like a publisher's `state`, with any of its names, any boxes, and any
        floating-point types. A version that is yet to come is waited for, and one that was skipped
        or has been retired is `NotFound`. `progress` is called on this thread, ten times a second
        and at the end.

        If it fails after anything was written, the error says that `out` is mixed, and the next
        update mends it.
        """
        version = optional_number(version, "version")

        def report() -> None:
            if progress and (now := self.progress()):
                progress(now)

        reporter = report if progress else None
        return self._native.update(members(out, "out"), version, timeout, stream, reporter)

    def describe(self, version: int | None = None, timeout: float | None = None) -> Description:
        """A dict from the names in `version`, or the newest, to their dtypes and global shapes."""
        version, rows = self._native.describe(optional_number(version, "version"), timeout)
        specs = ((name, TensorSpec(dtype, tuple(shape), size)) for name, dtype, shape, size in rows)
        description = Description(specs)
        description.version = version
        return description

    def progress(self) -> Progress | None:
        """How far the latest update has come, or `None` if that has not begun to fetch."""
        row = self._native.progress()
        return Progress(*row) if row else None

    def release(self, timeout: float | None = None) -> None:
        """Stops serving the last `out`, and lets go of its memory.

        Readers that are taking it may finish within `timeout`, or else the worker's `linger` time.
        """
        self._native.release(timeout)
