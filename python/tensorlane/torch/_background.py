"""The thread that finishes the sends and receives that nobody is waiting for."""

import atexit
import contextlib
import os
import select
import threading
from typing import Any, Protocol

from .. import Error, Handle
from .._native import Notifier


class _Operation(Protocol):
    handle: Handle[Any]

    def finish(self) -> None: ...


class _Watcher:
    def __init__(self) -> None:
        self.operations: dict[int, _Operation] = {}
        self.notifier = Notifier()
        self._stop = os.eventfd(0)
        self._thread = threading.Thread(target=self._run, name="tensorlane-torch", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        poll = select.poll()
        for descriptor in self.notifier.fileno(), self._stop:
            poll.register(descriptor, select.POLLIN)
        while self._stop not in dict(poll.poll()):
            for token in self.notifier.take():
                self.finish_if_done(token)

    def finish_if_done(self, token: int) -> None:
        operation = self.operations.get(token)
        if operation and operation.handle.done():
            operation.finish()
            self.operations.pop(token, None)

    def stop(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._thread.join()


_watcher: _Watcher | None = None
_starting = threading.Lock()


def start() -> None:
    global _watcher
    with _starting:
        _watcher = _watcher or _Watcher()


def watch(operation: _Operation) -> None:
    """Holds an operation, and finishes it once its handle is done. A finalizer may call this."""
    watcher, token = _watcher, id(operation)
    if watcher and token not in watcher.operations:
        # A forked child cannot use the handles that it has inherited.
        with contextlib.suppress(Error):
            watcher.operations[token] = operation
            if operation.handle._watch(watcher.notifier, token):
                watcher.finish_if_done(token)


def forget(operation: _Operation) -> None:
    if _watcher:
        _watcher.operations.pop(id(operation), None)


def _stop() -> None:
    # The interpreter ends a daemon thread by unwinding it, which aborts if it is inside torch.
    if _watcher:
        _watcher.stop()


def _forget_parent() -> None:
    global _watcher, _starting
    _watcher, _starting = None, threading.Lock()


atexit.register(_stop)
os.register_at_fork(after_in_child=_forget_parent)
