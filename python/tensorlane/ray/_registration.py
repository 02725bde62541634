"""Making the transport known in every process that needs it.

Ray tells an actor of a transport once, by a task, which it does not repeat after a restart. It
never tells a process that is only handed an actor or an object. So a registration also travels
inside actor classes and objects' metadata, and installs itself wherever it is unpickled.
"""

import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray.actor import ActorClass
from ray.experimental.rdt import util

from ._retries import refetch_on_retry

NAME = "TENSORLANE"

_lock = threading.RLock()
_current: "Registration | None" = None


@dataclass
class Registration:
    """What `register` was given."""

    transport: type
    data_type: type
    settings: dict[str, Any]
    inherited: bool = False

    def install(self) -> None:
        global _current
        with _lock:
            # A process's own call counts for more than what it has inherited.
            if _current and _current.inherited:
                util.transport_manager_info.pop(NAME, None)
            # Ray makes the transport with no arguments, and ships a class like this one by value.
            transport: Any = type("Transport", (self.transport,), {"registration": self})
            if not (self.inherited and NAME in util.transport_manager_info):
                util.register_tensor_transport(NAME, ["cpu", "cuda"], transport, self.data_type)
            if _current is None:
                _mark_actor_classes()
                refetch_on_retry(_refetch)
            _current = self

    def __reduce__(self) -> tuple[Callable[..., "Registration"], tuple[Any, ...]]:
        return _inherit, (self.transport, self.data_type, self.settings)


def _inherit(transport: type, data_type: type, settings: dict[str, Any]) -> Registration:
    registration = Registration(transport, data_type, settings, inherited=True)
    with _lock:
        if _current is None:
            registration.install()
    return registration


def _refetch(obj_id: str, has_come: Callable[[], bool]) -> list[Any] | None:
    transport: Any = util.get_tensor_transport_manager(NAME)
    tensors: list[Any] | None = transport.refetch(obj_id, has_come)
    return tensors


def _mark_actor_classes() -> None:
    """Puts the registration in each actor class that may use a tensor transport.

    Ray loads the class whenever the actor starts, and wherever a handle to it arrives. It has no
    hook for this, so two of its methods are wrapped.
    """
    actor_class: Any = ActorClass
    define, create = actor_class._ray_from_modified_class.__func__, actor_class._remote

    @functools.wraps(define)
    def defining(*args: Any, **kwargs: Any) -> Any:
        return _marked(define(*args, **kwargs))

    # For a class that was defined before the transport was registered.
    @functools.wraps(create)
    def creating(self: Any, *args: Any, **kwargs: Any) -> Any:
        return create(_marked(self), *args, **kwargs)

    actor_class._ray_from_modified_class, actor_class._remote = classmethod(defining), creating


def _marked(actor_class: Any) -> Any:
    metadata = actor_class.__ray_metadata__
    if metadata.enable_tensor_transport and metadata.modified_class:
        metadata.modified_class.__tensorlane_registration__ = _current
    return actor_class
