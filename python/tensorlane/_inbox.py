"""Waiting for values by the beginning of their names."""

import contextlib
from collections.abc import Iterator
from typing import Self

from . import _native
from ._errors import Cancelled, FailedPrecondition


class Inbox:
    """The offers of `Worker.incoming`, for `for` and `async for`. They end when the worker closes.

    It holds nothing between offers, so it may be dropped at any time, and used after an error.
    """

    def __init__(self, worker: _native.Worker, prefix: str, timeout: float | None) -> None:
        self._worker, self._prefix, self._timeout = worker, prefix, timeout

    def __iter__(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    def __next__(self) -> _native.Offer:
        with self._until_closed(), self._start() as waiting:
            return waiting.wait()
        raise StopIteration

    async def __anext__(self) -> _native.Offer:
        with self._until_closed(), self._start() as waiting:
            return await waiting
        raise StopAsyncIteration

    def _start(self) -> "contextlib.closing[_native.Handle[_native.Offer]]":
        # After Ctrl-C, a traceback would keep the wait alive, and it would take the next offer.
        return contextlib.closing(self._worker._start_offer(self._prefix, self._timeout))

    @contextlib.contextmanager
    def _until_closed(self) -> Iterator[None]:
        try:
            yield
        except (Cancelled, FailedPrecondition):
            if not self._worker._is_closing():
                raise

    def __repr__(self) -> str:
        return f"<tensorlane.Inbox {self._prefix!r} of {self._worker.name}>"
