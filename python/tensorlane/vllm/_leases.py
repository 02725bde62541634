"""Keeping prefill's blocks while a request waits at decode, and giving them back.

The scheduler does this for the whole engine, since only it knows when every rank has finished. So
each of prefill's publications has one reader, whatever the parallelism of either side.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from .._directory import Directory
from .._errors import Error
from ._ticket import Ticket

# Most requests are loaded within this. The rest renew soon, as a proxy may have kept them.
_TICK = 0.25


class Leases:
    """It renews on a thread of its own, which a long step does not hold up.

    An engine that has taken no step for a whole lease is paused or stuck, and renews no more.
    Prefill could otherwise never pause, since that waits for its blocks.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._changed = threading.Condition()
        # By request id, with the time of the next renewal.
        self._held: dict[str, tuple[Ticket, float]] = {}
        self._alive_at = 0.0
        threading.Thread(target=self._renew, name="tensorlane-leases", daemon=True).start()

    def record_step(self) -> None:
        self._alive_at = time.monotonic()

    def hold(self, request_id: str, ticket: Ticket) -> None:
        with self._changed:
            if not self._held:
                self.record_step()
                self._changed.notify()
            self._held[request_id] = ticket, time.monotonic() + _TICK

    def release(self, request_id: str) -> None:
        with self._changed:
            held = self._held.pop(request_id, None)
        if held:
            self._ask(self._directory.worker.release, held[0])

    def _ask(self, call: Callable[..., object], ticket: Ticket) -> None:
        """Nobody waits for the answer: if there is none, the load fails or the lease runs out."""
        self._directory.learn(ticket.engine.workers)
        for peer in ticket.engine.workers:
            with contextlib.suppress(Error):
                call(peer, ticket.name, timeout=ticket.lease)

    def _renew(self) -> None:
        worker = self._directory.worker
        while True:
            with self._changed:
                if worker.closed:
                    return
                self._changed.wait(_TICK if self._held else None)
                now = time.monotonic()
                due = {key: it for key, (it, then) in self._held.items() if then <= now}
                self._held |= {key: (it, now + it.lease / 4) for key, it in due.items()}
            for ticket in due.values():
                if now - self._alive_at < ticket.lease:
                    self._ask(worker.renew, ticket)

    def close(self) -> None:
        self._directory.worker.close(1)
        with self._changed:
            self._changed.notify()
