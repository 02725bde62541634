"""The transport: the source publishes an object's tensors, and each reader fetches them."""

import contextlib
import itertools
import os
import pickle
import secrets
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import ray
from ray._private import ray_constants
from ray.experimental import internal_kv
from ray.experimental.rdt import tensor_transport_manager as rdt

from .. import (
    LATEST,
    Cancelled,
    Error,
    Handle,
    InvalidArgument,
    NotFound,
    Publication,
    Unavailable,
    Worker,
)
from .._directory import Directory
from ._members import Member, destinations, flatten, is_torch, unflatten, wait_for_gpus
from ._registration import NAME, Registration
from ._retries import save_sources, saved_sources

# Aborts that are remembered for a transfer that has yet to start, or has already ended.
_MAX_EARLY_ABORTS = 4096
# How long Ray may take to store a transfer's result and start the next.
_SETTLE = 0.5
# Ray's own limit on a transfer, which is also how long an actor may be paused.
_TRANSFER_LIMIT: float = getattr(ray_constants, "RDT_FETCH_FAIL_TIMEOUT_SECONDS", 60)


@dataclass
class _Source(rdt.TensorTransportMetadata):
    """Where an object is published."""

    peer: str = ""
    address: str = ""
    name: str = ""
    is_torch: bool = False
    members: list[Member] = field(default_factory=list)
    shapes: list[Any] = field(default_factory=list)
    # For a reader that has not been told of the transport.
    registration: Registration | None = None


@dataclass
class _Transfer(rdt.CommunicatorMetadata):
    """Tells one transfer of an object from the others, so that an abort ends only its own."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)


@dataclass
class _Fetch:
    """A fetch that has started. Dropping it cancels it."""

    obj_id: str
    tensors: list[Any]
    targets: list[Any] | None
    source: _Source
    handle: Handle[Any]


class Transport(rdt.TensorTransportManager):
    registration: ClassVar[Registration]

    def __init__(self) -> None:
        # Reentrant, because Ray frees a driver's objects from wherever their last reference dies.
        self._lock = threading.RLock()
        self._known: Directory | None = None
        self._published: dict[str, tuple[_Source, list[Publication]]] = {}
        self._running: dict[str, Handle[Any]] = {}
        self._last_ended = 0.0
        self._aborted: deque[str] = deque(maxlen=_MAX_EARLY_ABORTS)
        self._cluster = ""
        self._steps = itertools.count()

    def worker(self) -> Worker:
        return self._directory().worker

    def _directory(self) -> Directory:
        with self._lock:
            # A driver may shut Ray down and start another, which has another secret.
            cluster = ray.get_runtime_context().get_node_id()
            if self._known is None or cluster != self._cluster:
                host = ray.util.get_node_ip_address()
                listen = f"[{host}]:0" if ":" in host else f"{host}:0"
                arguments: dict[str, Any] = {
                    "listen": os.environ.get("TENSORLANE_LISTEN") or listen,
                    "secret": _cluster_secret(),
                    "connect_limit": _TRANSFER_LIMIT,
                    "silence_limit": _TRANSFER_LIMIT,
                }
                self._published.clear()
                name = f"ray-{uuid.uuid4().hex}"
                self._known = Directory(name, arguments | self.registration.settings)
                self._known.addresses.update(saved_sources())
                self._cluster = cluster
            return self._known

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        # Ray imports this module in every actor, and fails there if it cannot.
        return True

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Source:
        wait_for_gpus(rdt_object)
        with self._lock:
            worker = self.worker()
            # A retried task is asked again.
            if obj_id not in self._published:
                self._published[obj_id] = self._publish(worker, obj_id, rdt_object)
            return self._published[obj_id][0]

    def _publish(
        self, worker: Worker, obj_id: str, tensors: list[Any]
    ) -> tuple[_Source, list[Publication]]:
        arrays, members = flatten(tensors)
        devices = {it.device.type for it in arrays if is_torch(it)}
        if len(devices) > 1:
            raise InvalidArgument(f"Ray needs an object's tensors on one kind of device: {devices}")
        shapes: list[Any] = [
            (len(it), None) if isinstance(it, bytearray) else (it.shape, it.dtype) for it in arrays
        ]
        source = _Source(
            [shapes[it.array] for it in members],
            next(iter(devices), "cpu" if tensors else None),
            peer=worker.name,
            address=worker.address,
            # After a free, the name has to be a new one.
            name=f"{obj_id}/{uuid.uuid4().hex}",
            is_torch=bool(devices),
            members=members,
            shapes=shapes,
            registration=self.registration,
        )
        # For `refetch`, which knows only the object's id.
        label = pickle.dumps(replace(source, registration=None))
        return source, [
            worker.publish(source.name, arrays),
            worker.publish(obj_id, label, next(self._steps)),
        ]

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> _Transfer:
        return _Transfer()

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        transfer = communicator_metadata.id
        with self._lock:
            if transfer in self._aborted:
                raise Cancelled(f"Ray has aborted the transfer of {obj_id}")
            fetch = self.fetch_multiple_tensors(
                obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
            )
            self._running[transfer] = fetch.handle
        try:
            return self.wait_fetch_complete(fetch)
        finally:
            with self._lock:
                del self._running[transfer]
                self._last_ended = time.monotonic()

    def fetch_multiple_tensors(  # type: ignore[override]
        self,
        obj_id: str,
        tensor_transport_metadata: Any,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> _Fetch:
        source: _Source = tensor_transport_metadata
        device = source.tensor_device if source.is_torch else None
        outs = destinations(source.members, source.shapes, device, target_buffers)
        directory = self._directory()
        with self._lock:
            if source.peer not in directory.addresses:
                directory.addresses[source.peer] = source.address
                save_sources(dict(directory.addresses))
        # It was published before anyone knew of it, so if it is not there, it has been freed.
        handle = directory.worker.start_fetch(source.peer, source.name, out=outs, wait=False)
        return _Fetch(obj_id, outs, target_buffers, source, handle)

    def wait_fetch_complete(self, fetch_request: Any, timeout: float = -1) -> list[Any]:
        fetch: _Fetch = fetch_request
        try:
            fetch.handle.wait(None if timeout < 0 else timeout)
        except Unavailable as error:
            error.add_note("The object's tensors stay in the process that made it, which is lost.")
            # Actors come and go, and no name comes back.
            self._directory().forget(fetch.source.peer)
            raise
        except NotFound as error:
            error.add_note("Ray has freed the object.")
            raise
        except BaseException:
            # Ray does not wait twice, and a traceback could keep the fetch writing to its target.
            fetch.handle.cancel()
            with contextlib.suppress(Exception):
                fetch.handle.wait()
            raise
        return unflatten(fetch.source.members, fetch.tensors, fetch.targets)

    def refetch(self, obj_id: str, has_come: Callable[[], bool]) -> list[Any] | None:
        """The tensors of an object, from whichever known source has it.

        None if none has, or if Ray's own transfer of it ends first.
        """
        directory, end = self._directory(), time.monotonic() + _TRANSFER_LIMIT
        ask = directory.worker.start_fetch
        asked = {peer: ask(peer, obj_id, LATEST, wait=False) for peer in list(directory.addresses)}
        while asked and not has_come() and time.monotonic() < end:
            # Ray runs transfers one at a time, so this object's may be behind one that is running.
            idle = not self._running and time.monotonic() > self._last_ended + _SETTLE
            for peer in [it for it in asked if idle and asked[it].done()]:
                try:
                    source = pickle.loads(asked.pop(peer).wait().tobytes())
                except Unavailable:
                    directory.forget(peer)
                except Error:
                    continue
                else:
                    fetch = self.fetch_multiple_tensors(obj_id, source, None)
                    return self.wait_fetch_complete(fetch, _TRANSFER_LIMIT)
            time.sleep(0.01)
        return None

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise NotImplementedError("the transport is one-sided: readers fetch")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        with self._lock:
            published = self._published.pop(obj_id, None)
        # Nobody wants the object any more, and its owner may change it from now on.
        for publication in published[1] if published else []:
            publication.withdraw(timeout=0)

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        with self._lock:
            if handle := self._running.get(communicator_metadata.id):
                handle.cancel()
            else:
                self._aborted.append(communicator_metadata.id)


def _cluster_secret() -> bytes:
    """The secret that the first process to ask has left with the cluster."""
    key, namespace = b"secret", b"tensorlane"
    internal_kv._internal_kv_put(key, secrets.token_hex(32), overwrite=False, namespace=namespace)
    secret: bytes = internal_kv._internal_kv_get(key, namespace=namespace)
    return secret
