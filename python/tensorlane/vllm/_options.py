"""The connector's options, and the address on which a worker inside vLLM listens."""

import math
import os
import uuid
from collections.abc import Mapping
from typing import Any

from vllm.logger import init_logger
from vllm.utils.network_utils import get_ip

from .._directory import Directory
from .._errors import InvalidArgument
from .._worker import Settings

logger = init_logger("vllm.tensorlane")

# A request is waiting, and can be computed anew, so a silent peer is given up soon.
_DEFAULTS = {"silence_limit": 2, "connect_limit": 5}
_OF_WORKERS = {"transports", *Settings.__annotations__} - {"insecure"}
_OWN = {"listen", "kv_lease_duration", "model_id"}


def listen_address(given: str | None, offset: int = 0) -> str:
    """`HOST:PORT` from an option, `TENSORLANE_LISTEN`, or the address that vLLM itself uses.

    A fixed port is moved up by `offset`. Without a secret, the default is loopback.
    """
    address = given or os.environ.get("TENSORLANE_LISTEN")
    if not address:
        host = get_ip() if os.environ.get("TENSORLANE_SECRET") else "127.0.0.1"
        host = "127.0.0.1" if host == "0.0.0.0" else host
        return f"[{host}]:0" if ":" in host else f"{host}:0"
    host, _, port = str(address).rpartition(":")
    if not host or not port.isdecimal():
        raise InvalidArgument(f"an address to listen on is HOST:PORT, not {address!r}")
    return f"{host}:{int(port) and int(port) + offset}"


def any_port(given: str | None = None) -> str:
    """The host of `listen_address`, with any free port."""
    return f"{listen_address(given).rpartition(':')[0]}:0"


def new_name(role: str) -> str:
    """A worker name that no other has, or will have after a restart."""
    return f"{role}-{uuid.uuid4().hex[:16]}"


class Options:
    """What `kv_connector_extra_config` says."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        if "secret" in given or "insecure" in given:
            raise InvalidArgument("the connector takes its secret from TENSORLANE_SECRET alone")
        # vLLM keeps options of its own there too.
        if unknown := sorted(given.keys() - _OWN - _OF_WORKERS):
            logger.warning_once("TensorlaneConnector has no option %s", ", ".join(unknown))
        lease = given.get("kv_lease_duration", 30)
        if (
            isinstance(lease, bool)
            or not isinstance(lease, int | float)
            or not 1 <= lease < math.inf
        ):
            raise InvalidArgument(f"`kv_lease_duration` is 1 second or more, not {lease!r}")
        self.lease: float = lease
        self.model_id: str | None = given.get("model_id")
        self._listen: str | None = given.get("listen")
        self._settings = _DEFAULTS | {name: given[name] for name in given.keys() & _OF_WORKERS}

    def start_rank(self, index: int) -> Directory:
        """The worker of the engine's rank with this index."""
        listen = listen_address(self._listen, index)
        return Directory(new_name("vllm"), self._settings | {"listen": listen})

    def start_scheduler(self) -> Directory:
        """A worker that only dials, and moves no tensors."""
        settings = {name: it for name, it in self._settings.items() if name != "advertise"}
        settings |= {"listen": any_port(self._listen), "cuda": False}
        return Directory(new_name("scheduler"), settings)
