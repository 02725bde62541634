"""Moves tensors between devices, processes and hosts, over the fastest transport that works.

>>> import numpy, tensorlane as tl
>>> with tl.Worker("prefill") as prefill, tl.Worker("decode") as decode:
...     prefill.add_peer("decode", decode.address)
...     delivery = prefill.send("decode", "kv", numpy.arange(3))
...     numpy.from_dlpack(decode.recv("prefill", "kv"))
array([0, 1, 2])

`tensorlane.weights` keeps readers up to date with a sharded trainer. `tensorlane.torch` is a
backend for torch.distributed, `tensorlane.ray` a transport for Ray, and `tensorlane.vllm` moves
KV caches and weights in vLLM. `tensorlane.prometheus` exports metrics.
"""

from ._errors import (
    Aborted,
    AlreadyExists,
    Cancelled,
    Code,
    DataLoss,
    DeadlineExceeded,
    Error,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
    Unauthenticated,
    Unavailable,
)
from ._inbox import Inbox
from ._native import Handle, Offer, Publication, Tensor, __version__, empty, pages
from ._values import LATEST, Bundle, Description, TensorSpec
from ._worker import PendingKey, Route, Stats, Worker

__all__ = [
    "LATEST",
    "Aborted",
    "AlreadyExists",
    "Bundle",
    "Cancelled",
    "Code",
    "DataLoss",
    "DeadlineExceeded",
    "Description",
    "Error",
    "FailedPrecondition",
    "Handle",
    "Inbox",
    "InvalidArgument",
    "NotFound",
    "Offer",
    "PendingKey",
    "Publication",
    "ResourceExhausted",
    "Route",
    "Stats",
    "Tensor",
    "TensorSpec",
    "Unauthenticated",
    "Unavailable",
    "Worker",
    "__version__",
    "empty",
    "pages",
]

# Tracebacks and `help` show the names that callers use.
for _public in (*Error.__subclasses__(), Error, Code, Bundle, Inbox, Worker):
    _public.__module__ = __name__
del _public
