"""How the ranks of a group find each other, through torch's store."""

import os
import secrets
import socket
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

from torch._C._distributed_c10d import PrefixStore, TCPStore

from .._directory import Directory

# As on Gloo, a wait's timeout says how long a rank may be paused. That may be raised later, for the
# group or for one wait, and a worker's limits cannot be, so they start far beyond it.
_LONGEST_PAUSE = timedelta(days=1)


def connect_ranks(
    options: Any, settings: dict[str, Any], barrier: Callable[[], object]
) -> Directory:
    """Starts this rank's worker, and learns the address of every other."""
    store, rank, size = options.store, options.group_rank, options.group_size
    store.set(f"host/{rank}", _host_identity())
    # After a barrier, none of the keys set before it is left over from an earlier run.
    barrier()
    pause = max(options.timeout, _LONGEST_PAUSE).total_seconds()
    arguments = {
        "listen": os.environ.get("TENSORLANE_LISTEN") or _listen_address(store, size),
        "secret": store.compare_set("secret", "", secrets.token_hex(32)),
        "connect_limit": pause,
        "silence_limit": pause,
    }
    directory = Directory(f"rank{rank}", arguments | settings)
    store.set(f"address/{rank}", directory.worker.address)
    barrier()
    found = store.multi_get([f"address/{peer}" for peer in range(size)])
    directory.addresses.update({f"rank{peer}": it.decode() for peer, it in enumerate(found)})
    # The store may end with rank 0, so nobody leaves before everybody has read it.
    barrier()
    return directory


def _host_identity() -> str:
    """The same for processes that share a loopback interface."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/net')}"


def _listen_address(store: Any, size: int) -> str:
    """Loopback if the group is on one host, and else the address that leads to the store."""
    if len(set(store.multi_get([f"host/{rank}" for rank in range(size)]))) == 1:
        return "127.0.0.1:0"
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    if isinstance(store, TCPStore):
        for family, kind, _, _, address in socket.getaddrinfo(
            store.host, store.port, type=socket.SOCK_DGRAM
        ):
            try:
                with socket.socket(family, kind) as probe:
                    probe.connect(address)  # This only looks up the route.
                    host = probe.getsockname()[0]
            except OSError:
                continue
            if not host.startswith(("127.", "::1", "fe80:")):
                return f"[{host}]:0" if family == socket.AF_INET6 else f"{host}:0"
    return "0.0.0.0:0"
