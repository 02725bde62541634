"""What a publisher and a subscriber have in common."""

from typing import Generic, NoReturn, Self, TypeVar

from .. import _native
from .._worker import Worker, _linger_after
from ._reports import Stats

_Native = TypeVar("_Native", _native.Publisher, _native.Subscriber)


class Participant(Generic[_Native]):
    def __init__(self, worker: Worker, native: _Native, title: str, key: object) -> None:
        """It closes before `worker` does, and replaces whatever has the same `key` there."""
        self._native: _Native = native
        self._worker, self._title = worker, title
        worker._closers.add(key, native.close)

    def stats(self) -> Stats:
        """The counters so far."""
        return Stats(*self._native.counters())

    def close(self, timeout: float | None = None) -> None:
        """Fails all its calls, present and future, and lets go of its versions and their memory.

        Readers that it is serving may finish within `timeout`, or else the worker's `linger` time.
        """
        if not self._worker.closed:
            self._native.close(timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        self.close(_linger_after(exception))

    def __repr__(self) -> str:
        return f"<tensorlane.weights.{type(self).__name__} {self._title}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a {type(self).__name__} stays in its process")
