"""Awaiting a handle.

A handle is also a coroutine, so that a task runs it with no wrapper. A wrapper that is cancelled
before its first step never runs, and would leave the operation going.
"""

import asyncio
import itertools
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from ._native import Handle, Notifier

T = TypeVar("T")


class _Watcher:
    """Wakes the tasks of one loop, all through one descriptor. The loop keeps it alive."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._notifier = Notifier()
        self._tokens = itertools.count()
        self._waiting: dict[int, asyncio.Future[None]] = {}
        # Several tasks may run one handle, and each is at a point of its own.
        self.runs: dict[tuple[object, Handle[Any]], Coroutine[Any, None, Any]] = {}
        loop.add_reader(self._notifier.fileno(), self._wake)

    def _wake(self) -> None:
        for token in self._notifier.take():
            future = self._waiting.get(token)
            if future and not future.done():
                future.set_result(None)

    async def ended(self, handle: Handle[T]) -> None:
        token = next(self._tokens)
        if not handle._watch(self._notifier, token):
            future = self._waiting[token] = asyncio.get_running_loop().create_future()
            try:
                await future
            finally:
                del self._waiting[token]


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[_Watcher]]
_watchers = weakref.WeakKeyDictionary()


def _watcher() -> _Watcher:
    loop = asyncio.get_running_loop()
    known = _watchers.get(loop)
    watcher = known() if known else None
    if watcher is None:
        watcher = _Watcher(loop)
        _watchers[loop] = weakref.ref(watcher)
    return watcher


async def result(handle: Handle[T], *, started: bool = True) -> T:
    """The result of `handle`. If the task is cancelled, so is the operation."""
    watcher = _watcher()
    try:
        if not started:
            await asyncio.sleep(0)  # Where `step` throws in what came before the first step.
        await watcher.ended(handle)
    except asyncio.CancelledError:
        handle.cancel()
        # The caller may reuse the memory as soon as this ends, so the fence comes first.
        while True:
            try:
                await watcher.ended(handle)
                break
            except asyncio.CancelledError:
                continue
        handle.close()
        raise
    return handle.wait()


def step(handle: Handle[Any], thrown: tuple[Any, ...] | None = None) -> Any:
    """Resumes the current task's run of `handle`, as a coroutine's `send` or `throw` does."""
    runs, key = _watcher().runs, (asyncio.current_task(), handle)
    run = runs.pop(key, None)
    if run is None:
        run = result(handle, started=thrown is None)
        if thrown is not None:
            run.send(None)
    try:
        awaited = run.send(None) if thrown is None else run.throw(*thrown)
        runs[key] = run
        return awaited
    finally:
        # An exception's traceback has this frame, and both of these lead back to the exception.
        del thrown, key
