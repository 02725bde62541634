"""Sends and receives in flight, and the `Work` that stands for them."""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import Cancelled, DeadlineExceeded, Error, Handle, Worker
from .._frameworks import NO_STREAM
from . import _background
from ._profiling import Event

NAME = "tensorlane"

_logger = logging.getLogger("tensorlane")
_staging_numbers = itertools.count()
# The receives that are staged, of every group, oldest first.
_staged: dict["Operation", None] = {}
os.register_at_fork(after_in_child=_staged.clear)


class Staging:
    """A flat buffer that receives for a tensor that has no flat view.

    The copy to the tensor is a transfer within the worker, so it has a receive's guards against
    freed memory, and its order on CUDA streams.
    """

    def __init__(self, worker: Worker, tensor: torch.Tensor) -> None:
        self.buffer = torch.empty(tensor.numel(), dtype=tensor.dtype, device=tensor.device)
        self._worker, self._name = worker, f"staged {next(_staging_numbers)}"
        self._shape, self._neg, self._conj = tensor.shape, tensor.is_neg(), tensor.is_conj()
        # Each of these clears the bit that is set, which leaves the memory as it is stored.
        stored = torch._neg_view(tensor) if self._neg else tensor
        stored = stored.conj() if self._conj else stored
        self._copy = worker.start_recv(worker.name, self._name, out=stored)

    def copy_to_tensor(self) -> None:
        values = self.buffer.neg() if self._neg else self.buffer
        values = values.conj_physical() if self._conj else values
        # What was received is ready, and this thread's stream may be busy with anything.
        stream = NO_STREAM if values is self.buffer else None
        worker, values = self._worker, values.view(self._shape)
        delivery = worker.send(worker.name, self._name, values, stream=stream)
        try:
            self._copy.wait()
        finally:
            delivery.cancel()

    def close(self) -> None:
        self._copy.close()


class Operation:
    """A send or a receive. It runs to its end whether or not its `Work` is kept."""

    def __init__(
        self,
        handle: Handle[Any],
        explain: Callable[[Error], str],
        event: Event | None,
        source: int | None = -1,
        staging: Staging | None = None,
    ) -> None:
        self.handle = handle
        # For a receive from any rank, None until it has succeeded.
        self.source = source
        self.error: Error | None = None
        self.finished = False
        self.explain = explain
        self._event, self._staging = event, staging
        self._abandoned = False
        # Reentrant, because the collector may finalize the work while this is held.
        self._lock = threading.RLock()
        if staging:
            _staged[self] = None
        if staging or event:
            _background.watch(self)

    def finish(self) -> None:
        """Does what is left once the handle is done."""
        with self._lock:
            if self.finished:
                return
            try:
                result = self.handle.wait()
                if self.source is None:
                    self.source = int(result[0].removeprefix("rank"))
                if self._staging:
                    self._staging.copy_to_tensor()
            except Error as error:
                # Its traceback would lead back here, and keep the tensor until a collection.
                self.error = error.with_traceback(None)
            self.finished = True
            if self._staging:
                self._staging.close()
                self._staging = None
                _staged.pop(self, None)
            if self._event:
                self._event.end()
            _background.forget(self)
            if self._abandoned:
                self._log_failure()

    def abandon(self) -> None:
        """Lets it carry on with nobody to see its result."""
        with self._lock:
            self._abandoned = True
            if self.finished:
                self._log_failure()
                return
        _background.watch(self)

    def _log_failure(self) -> None:
        if self.error and not isinstance(self.error, Cancelled):
            _logger.warning("work that was dropped has failed: %s", self.explain(self.error))


def has_staged_receives() -> bool:
    return bool(_staged)


def finish_staged_receives() -> None:
    """Fills the tensors whose values have arrived.

    The background thread would soon, but a caller that has just heard from the sender by other
    means may look at once.
    """
    for operation in list(_staged):
        if operation.handle.done():
            operation.finish()


class Work(dist.Work):
    """The caller's view of an operation."""

    def __init__(self, operation: Operation, group_timeout: Callable[[], timedelta]) -> None:
        super().__init__()
        self._operation = operation
        self._group_timeout = group_timeout
        self._seen = False

    def __del__(self) -> None:
        if not self._seen:
            self._operation.abandon()

    def wait(self, timeout: timedelta | None = None) -> bool:
        operation, limit, prefix = self._operation, timeout or self._group_timeout(), NAME
        try:
            operation.handle.wait(limit.total_seconds())
        except DeadlineExceeded:
            # As with Gloo, this ends the operation. The tensor is then the caller's again.
            prefix += f": DeadlineExceeded: timed out after {limit}"
            operation.handle.cancel()
        except Error:
            pass  # `finish` records it.
        if _staged:
            finish_staged_receives()
        operation.finish()
        self._seen = True
        if error := operation.error:
            raise dist.DistBackendError(f"{prefix}: {operation.explain(error)}") from error
        return True

    def is_completed(self) -> bool:
        done = self._operation.handle.done()
        if done:
            finish_staged_receives()
            self._operation.finish()
        return done

    def exception(self) -> Exception | None:
        try:
            if self._operation.handle.done():
                self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def _source_rank(self) -> int:
        source = self._operation.source
        return -1 if source is None else source

    source_rank = _source_rank


class Batch(dist.Work):
    """Several works that torch treats as one: a coalesced batch, or the tensors in a wrapper."""

    def __init__(self, works: Sequence[dist.Work]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta()) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def _source_rank(self) -> int:
        return self._works[0]._source_rank()

    source_rank = _source_rank
