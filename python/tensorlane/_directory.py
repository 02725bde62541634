"""The addresses of peers that are known to have been up."""

import contextlib
import socket
import time
from collections.abc import Mapping
from typing import Any

from . import Error, Worker

# How long a peer's port must refuse. A worker that was connected to it reports the loss first.
_REFUSAL_GRACE = 0.5
_PROBE_LIMIT = 1
_MAX_PEERS = 1 << 16


class Directory:
    """A worker, and a resolver for it that tells a peer that has died from one that is paused.

    A worker gives a peer that it has never reached the whole `connect_limit`, in case it has yet to
    start. These peers were listening when their addresses were read, so one whose port refuses is
    dead, and its work fails at once. The limit is then free to be long.
    """

    def __init__(self, name: str, arguments: dict[str, Any]) -> None:
        self.addresses: dict[str, str] = {}
        self._dialled: set[str] = set()
        self._refused_since: dict[str, float] = {}
        arguments = {"resolver": self._resolve, **arguments}
        self.worker = Worker(name, **arguments)

    def learn(self, addresses: Mapping[str, str]) -> None:
        """Adds these peers. Past a limit, those that were added first are forgotten."""
        self.addresses.update(addresses)
        while len(self.addresses) > _MAX_PEERS:
            self.forget(next(iter(self.addresses)))

    def forget(self, peer: str) -> None:
        """Drops all that is known of a peer whose name will not come back."""
        self.addresses.pop(peer, None)
        self._dialled.discard(peer)
        self._refused_since.pop(peer, None)
        with contextlib.suppress(LookupError):
            self.worker.remove_peer(peer)

    def explain(self, error: Error) -> str:
        """The error's message, with the reason if its peer has died."""
        if error.code == "Unavailable" and error.peer in self._refused_since:
            return f"{error} (its process has ended, or has closed its worker)"
        return str(error)

    def _resolve(self, peer: str) -> str | None:
        address = self.addresses.get(peer)
        if address is None:
            return None
        # The first attempt nearly always succeeds, and needs no probe.
        if peer in self._dialled and _refuses(address):
            now = time.monotonic()
            if now >= self._refused_since.setdefault(peer, now) + _REFUSAL_GRACE:
                self._fail_work(peer, address)
        else:
            self._dialled.add(peer)
            self._refused_since.pop(peer, None)
        return address

    def _fail_work(self, peer: str, address: str) -> None:
        with contextlib.suppress(Error):
            waiting = {it.kind for it in self.worker.pending() if it.peer == peer}
            # Removal would drop values that have arrived. If there are any, the two were connected.
            if waiting and "unclaimed" not in waiting:
                self.worker.add_peer(peer, address)
                self.worker.remove_peer(peer)


def _refuses(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _PROBE_LIMIT).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
