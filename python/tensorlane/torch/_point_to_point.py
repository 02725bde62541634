"""Starting sends and receives."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, Store

from .. import Error, Handle
from .._directory import Directory
from . import _background
from ._profiling import Event, is_profiling
from ._work import NAME, Batch, Operation, Staging, Work


class PointToPoint:
    """A group's sends and receives of plain tensors."""

    def __init__(self, directory: Directory, size: int, timeout: timedelta) -> None:
        self.timeout = timeout
        self._worker, self._explain, self._size = directory.worker, directory.explain, size
        _background.start()

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> dist.Work:
        (tensor,) = tensors
        peer = self._peer(rank)
        dense = _dense(tensor)
        flat = _flat(dense.resolve_conj().resolve_neg() if is_lazy(dense) else dense)
        try:
            handle = self._worker.send(peer, f"tag {tag}", flat)
        except Error as error:
            raise dist.DistBackendError(f"{NAME}: {error}") from error
        return self._work(handle, "send", tensor)

    def recv(self, tensors: list[torch.Tensor], rank: int | None, tag: int) -> dist.Work:
        (tensor,) = tensors
        peer = None if rank is None else self._peer(rank)
        dense, name = _dense(tensor), f"tag {tag}"
        direct = dense.is_contiguous() and not is_lazy(dense)
        handle: Handle[Any]
        try:
            staging = None if direct else Staging(self._worker, dense)
            out = staging.buffer if staging else _flat(dense)
            if peer is None:
                handle = self._worker.start_recv_any(name, out=out)
            else:
                handle = self._worker.start_recv(peer, name, out=out)
        except Error as error:
            raise dist.DistBackendError(f"{NAME}: {error}") from error
        return self._work(handle, "recv" if peer else "recvAnySource", tensor, rank, staging)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    def _work(
        self,
        handle: Handle[Any],
        call: str,
        tensor: torch.Tensor,
        source: int | None = -1,
        staging: Staging | None = None,
    ) -> dist.Work:
        event = Event(f"{NAME}:{call}", tensor) if is_profiling() else None
        return Work(Operation(handle, self._explain, event, source, staging), lambda: self.timeout)

    def _peer(self, rank: int) -> str:
        if not 0 <= rank < self._size:
            raise ValueError(f"there is no rank {rank} in a group of {self._size}")
        return f"rank{rank}"


class Dispatched:
    """The same calls, by way of torch's dispatcher, which is how they reach Gloo.

    There a tensor subclass unwraps itself, and dispatch modes, hooks and the profiler see the call.

    Raises:
        TypeError: This version of torch has no backends in Python.
    """

    def __init__(self, plain: PointToPoint, store: Store, rank: int, size: int) -> None:
        self.group = dist.ProcessGroup(store, rank, size)
        self._backend = _Backend(plain, rank, size)
        kind = dist.ProcessGroup.BackendType.CUSTOM
        self.group._set_default_backend(kind)
        for device in "cpu", "cuda":
            self.group._register_backend(torch.device(device), kind, self._backend)

    def start(self, call: str, *arguments: Any) -> dist.Work:
        # The work that torch returns has only `wait`, so the real ones are passed separately.
        works: list[dist.Work] = []
        self._backend.caller.works = works
        try:
            theirs: dist.Work = getattr(self.group, call)(*arguments)
        finally:
            self._backend.caller.works = None
        # A fake tensor starts nothing, and a wrapper may hold several tensors.
        return theirs if not works else works[0] if len(works) == 1 else Batch(works)


class _Backend(Backend):
    def __init__(self, plain: PointToPoint, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self.caller = threading.local()
        self._plain = plain

    def getBackendName(self) -> str:
        return NAME

    def send(self, tensors: list[torch.Tensor], rank: int, tag: int) -> dist.Work:
        return self._start(self._plain.send, tensors, rank, tag)

    def recv(self, tensors: list[torch.Tensor], rank: int, tag: int) -> dist.Work:
        return self._start(self._plain.recv, tensors, rank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        return self._start(self._plain.recv_anysource, tensors, tag)

    def _start(self, call: Callable[..., dist.Work], *arguments: Any) -> dist.Work:
        # The dispatcher has switched off the tracking of views on its way here, and without that
        # autograd would not learn that a receive has changed its tensor.
        with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
            work = call(*arguments)
        works = getattr(self.caller, "works", None)
        if works is not None:
            works.append(work)
        return work


def is_wrapper(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its values are the negatives or the conjugates of those in its memory."""
    return tensor.is_neg() or tensor.is_conj()


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """The other backends let the two sides' shapes differ. It is a view, if it can be."""
    return tensor if tensor.dim() == 1 else tensor.reshape(-1)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its history, if torch can safely flatten it."""
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested" if tensor.is_nested else tensor.layout
        raise dist.DistBackendError(f"{NAME}: the tensor is {layout}, and must be dense")
    if tensor.numel() and not tensor.untyped_storage().nbytes():
        raise dist.DistBackendError(f"{NAME}: the tensor's storage has been freed")
    return tensor.detach()
