"""The process group."""

import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import DebugLevel, PrefixStore, Store, get_debug_level
from torch.distributed import distributed_c10d

from . import _nccl
from ._point_to_point import Dispatched, PointToPoint, is_lazy, is_wrapper
from ._profiling import is_profiling
from ._rendezvous import connect_ranks
from ._work import NAME, Batch, finish_staged_receives, has_staged_receives


class Group(dist.ProcessGroup):
    """A process group that keeps sends and receives for itself.

    It is a group and not a backend, because torch hides a Python backend's `Work` behind one that
    knows neither `is_completed` nor the source of a receive from any rank. Collectives go to an
    ordinary group of Gloo and NCCL. So does the barrier, which has to follow those before it.
    """

    def __init__(self, options: Any, settings: object) -> None:
        store, rank, size = options.store, options.group_rank, options.group_size
        try:
            super().__init__(store, rank, size)
        except TypeError:  # Before 2.14, a subclass cannot have a store.
            super().__init__(rank, size)  # type: ignore[call-arg]
        world = dist.group.WORLD
        inherited = world.settings if isinstance(world, Group) else {}
        own = settings if isinstance(settings, Mapping) else {}
        self.settings: dict[str, Any] = {**inherited, **own}
        self._batch: list[dist.Work] | None = None
        self._collectives = dist.ProcessGroup(store, rank, size)
        # The groups that do this one's work, and so need its name and its hooks.
        self._inner = [self._collectives]
        # The backends take it from there. This group goes without: torch would split it for a
        # `DeviceMesh`, into groups that are not of this class.
        self._collectives.bound_device_id = _nccl.bound_device(options)

        gloo = self._add_collectives(options, None if isinstance(settings, Mapping) else settings)
        directory = connect_ranks(options, self.settings, lambda: gloo.barrier().wait())
        self.worker = directory.worker
        self._plain = PointToPoint(directory, size, options.timeout)
        self._dispatched: Dispatched | None
        try:
            self._dispatched = Dispatched(self._plain, store, rank, size)
            self._inner.append(self._dispatched.group)
        except TypeError:
            self._dispatched = None
        self._hooked = False
        # Torch attaches this one from C++, past the methods that would hand it on.
        nan_check = getattr(distributed_c10d, "NanCheckHook", None)
        if nan_check and os.environ.get("TORCH_DIST_NAN_CHECK") == "1":
            self._hooked = True
            for group in self._inner:
                nan_check.attach(group)

    def _add_collectives(self, options: Any, nccl_options: Any) -> Any:
        kinds, place = dist.ProcessGroup.BackendType, (options.group_rank, options.group_size)
        store = PrefixStore("gloo/", options.store)
        gloo: Any = dist.ProcessGroupGloo(store, *place, timeout=options.timeout)
        gloo.options.global_ranks_in_group = options.global_ranks_in_group
        gloo.options.group_name = options.group_id
        checked_gloo = _checked(gloo, store, options)
        self._set_default_backend(kinds.GLOO)
        self._collectives._set_default_backend(kinds.GLOO)
        self._register_backend(torch.device("cpu"), kinds.GLOO, checked_gloo)
        if torch.cuda.is_available() and dist.is_nccl_available():
            store = PrefixStore("nccl/", options.store)
            nccl = _nccl.create(store, options, nccl_options)
            self._register_backend(torch.device("cuda"), kinds.NCCL, _checked(nccl, store, options))
        elif torch.cuda.is_available():
            self._register_backend(torch.device("cuda"), kinds.GLOO, checked_gloo)
        return gloo

    def _register_backend(self, *backend: Any) -> None:
        # Torch asks this group what its backends can do.
        super()._register_backend(*backend)
        self._collectives._register_backend(*backend)

    def getBackendName(self) -> str:
        return NAME

    def _set_group_name(self, name: Any) -> None:
        super()._set_group_name(name)
        for group in self._inner:
            group._set_group_name(name)

    def _set_group_desc(self, description: str) -> None:
        super()._set_group_desc(description)
        for group in self._inner:
            group._set_group_desc(description)

    def set_timeout(self, timeout: timedelta) -> None:
        self._collectives.set_timeout(timeout)
        self._plain.timeout = timeout

    def send(self, tensors: list[torch.Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._start("send", tensors, dstRank, tag)

    def recv(self, tensors: list[torch.Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._start("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[torch.Tensor], tag: int) -> dist.Work:
        return self._start("recv_anysource", tensors, tag)

    def _start(self, call: str, tensors: list[torch.Tensor], *arguments: int) -> dist.Work:
        (tensor,) = tensors
        observed = self._hooked or is_profiling() or torch._C._len_torch_dispatch_stack()
        # The dispatcher takes time, and would receive into a copy of a lazy tensor.
        wanted = is_wrapper(tensor) or tensor.is_meta or (observed and not is_lazy(tensor))
        if wanted and self._dispatched:
            work = self._dispatched.start(call, tensors, *arguments)
        else:
            work = getattr(self._plain, call)(tensors, *arguments)
        if self._batch is not None:
            self._batch.append(work)
        return work

    def _start_coalescing(self, device: torch.device) -> None:
        self._batch = []
        self._collectives._start_coalescing(device)

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works, self._batch = self._batch or [], None
        collectives = self._collectives._end_coalescing(device)
        return Batch([*works, *filter(None, [collectives])]) if works else collectives

    # The names under which C++ looks for them.
    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing
    recvAnysource = recv_anysource

    def shutdown(self) -> None:
        finish_staged_receives()
        self.worker.close()
        self._collectives.shutdown()

    def abort(self) -> None:
        self.worker.close(0)
        self._collectives.abort()


def _checked(backend: Any, store: Store, options: Any) -> Any:
    """In debug mode, the backend behind torch's check that the ranks' collectives match."""
    if get_debug_level() != DebugLevel.DETAIL:
        return backend
    place = options.group_rank, options.group_size
    return distributed_c10d._create_process_group_wrapper(
        backend, options.group_id, store, *place, options.timeout
    )


def _hand_over(name: str) -> Callable[..., Any]:
    def collective(self: Group, *args: Any, **kwargs: Any) -> Any:
        work = getattr(self._collectives, name)(*args, **kwargs)
        if has_staged_receives():
            # A blocking collective may be how the caller knows that a dropped receive has ended.
            if work and any(not getattr(it, "asyncOp", True) for it in (*args, *kwargs.values())):
                work.wait()
            finish_staged_receives()
        return work

    return collective


def _hand_on_hook(name: str) -> Callable[..., None]:
    def hook(self: Group, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        for group in self._inner:
            getattr(group, name)(*args, **kwargs)

    return hook


# None may be left to inheritance. Torch would run it with the GIL held, and Gloo's threads take the
# GIL under a lock that starting a collective needs. The names vary between versions.
for _method in dir(dist.ProcessGroup):
    if re.match("_?(all|barrier|broadcast|gather|monitored_barrier|reduce|scatter)", _method):
        setattr(Group, _method, _hand_over(_method))
    elif re.fullmatch("(un)?register_(pre|post)_hook", _method):
        setattr(Group, _method, _hand_on_hook(_method))
