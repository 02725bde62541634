"""Arguments for a task that Ray retries.

Ray transfers an argument once, when the task is submitted. If the task then fails, or its actor
restarts, the next attempt waits for tensors that never come. So that attempt asks the sources that
the actor has read from, and fetches the object again.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.core.generated import gcs_pb2
from ray.experimental import internal_kv
from ray.experimental.rdt.rdt_manager import RDTManager

# How long Ray gets to start the transfer itself, which it does if the first one had not ended.
_GRACE = 2
_NAMESPACE = b"tensorlane"


def refetch_on_retry(refetch: Callable[[str, Callable[[], bool]], list[Any] | None]) -> None:
    """Has Ray call `refetch` with each argument that a retried task lacks.

    That also gets a function that says whether the argument has come after all.
    """
    manager_class: Any = RDTManager
    take = manager_class.get_rdt_objects

    @functools.wraps(take)
    def taking(manager: Any, ids: list[str]) -> Any:
        if not _may_be_retry():
            return take(manager, ids)
        found, end = {}, time.monotonic() + _GRACE
        for obj_id in ids:
            has_come = functools.partial(manager.rdt_store.has_object, obj_id)
            # This also raises the error of a transfer that has failed, which `take` reports.
            with contextlib.suppress(Exception):
                manager.rdt_store.wait_and_get_object(obj_id, max(0, end - time.monotonic()))
            if not has_come() and (tensors := refetch(obj_id, has_come)) is not None:
                found[obj_id] = tensors
        return take(manager, [it for it in ids if it not in found]) | found

    manager_class.get_rdt_objects = taking


def _may_be_retry() -> bool:
    worker: Any = ray._private.worker.global_worker
    attempt = getattr(worker.core_worker, "get_current_task_attempt_number", None)
    # An async actor takes its arguments on a thread that does not know the task.
    return bool(attempt is None or attempt() or worker.core_worker.current_actor_is_asyncio())


def save_sources(addresses: dict[str, str]) -> None:
    """Leaves the sources' addresses with the cluster, if this is an actor that can restart."""
    if key := _key():
        internal_kv._internal_kv_put(key, json.dumps(addresses), namespace=_NAMESPACE)


def saved_sources() -> dict[str, str]:
    """What this actor saved before it restarted."""
    key = _key()
    saved = key and internal_kv._internal_kv_get(key, namespace=_NAMESPACE)
    return json.loads(saved) if saved else {}


@functools.cache
def _key() -> str | None:
    actor = ray.get_runtime_context().get_actor_id()
    if actor is None:
        return None
    # Only a saving of space, so a version of Ray that has moved this does without.
    with contextlib.suppress(AttributeError):
        table = ray._private.state.state._connect_and_get_accessor()
        row = table.get_actor_info(ray.ActorID.from_hex(actor))
        messages: Any = gcs_pb2
        if messages.ActorTableData.FromString(row).max_restarts == 0:
            return None
    return f"sources/{actor}"
