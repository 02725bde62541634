"""A Ray Direct Transport, for Ray 2.55 and later.

    tensorlane.ray.register()

    @ray.remote
    class Trainer:
        @ray.method(tensor_transport="tensorlane")
        def weights(self): ...

The source publishes the tensors of each result until Ray frees it, and each reader fetches them.
"""

import importlib.util
from typing import Any

from ray.experimental.rdt import util

from .. import FailedPrecondition, InvalidArgument, Worker
from ._registration import NAME, Registration
from ._transport import Transport

__all__ = ["register", "worker"]


def register(data_type: type | None = None, **settings: Any) -> None:
    """Adds the transport "tensorlane". Call it once, before defining the actors that use it.

    Args:
        data_type: `torch.Tensor` or `numpy.ndarray`; Ray moves one type per transport. The default
            is the first if PyTorch is installed.
        settings: Arguments for the `tensorlane.Worker` of every process.
    """
    if data_type is None and importlib.util.find_spec("torch"):
        data_type = importlib.import_module("torch").Tensor
    elif data_type is None:
        data_type = importlib.import_module("numpy").ndarray
    if (data_type.__module__, data_type.__name__) not in [
        ("torch", "Tensor"),
        ("numpy", "ndarray"),
    ]:
        raise InvalidArgument(f"`data_type` is torch.Tensor or numpy.ndarray, not {data_type!r}")
    Registration(Transport, data_type, settings).install()


def worker() -> Worker:
    """This process's worker, for its counters and routes."""
    try:
        transport = util.get_tensor_transport_manager(NAME)
    except ValueError:
        raise FailedPrecondition(
            "this process has no transport yet: the driver calls `register`, and that reaches the "
            "actors that use tensor transports"
        ) from None
    assert isinstance(transport, Transport)
    return transport.worker()
