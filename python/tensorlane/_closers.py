"""Closing what is built on a worker, before that closes or the process ends."""

import contextlib
from collections.abc import Callable

from . import _process
from ._errors import FailedPrecondition


class Closers:
    def __init__(self) -> None:
        self._all: dict[object, Callable[[float | None], None]] = {}

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, key: object, close: Callable[[float | None], None]) -> None:
        """What had this key before is closed now."""
        replaced, self._all[key] = self._all.get(key), close
        _process.before_exit().add(self.run)
        if replaced:
            replaced(0)

    def discard(self, key: object) -> None:
        self._all.pop(key, None)
        if not self._all:
            _process.before_exit().discard(self.run)

    def run(self, timeout: float | None) -> None:
        # Each stays until it has closed, so that the exit waits for one that another thread closes.
        for key, close in self._all.copy().items():
            # It refuses in a forked child, and once another thread has closed the worker.
            with contextlib.suppress(FailedPrecondition):
                close(timeout)
            self.discard(key)
