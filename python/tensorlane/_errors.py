"""The exceptions."""

import enum
from typing import Literal

from . import _process

Fate = Literal["not delivered", "unknown"]


class Code(enum.StrEnum):
    """What kind of failure an `Error` is. The set is TensorFlow's, and each equals its name."""

    Cancelled = "Cancelled"
    Unknown = "Unknown"
    InvalidArgument = "InvalidArgument"
    DeadlineExceeded = "DeadlineExceeded"
    NotFound = "NotFound"
    AlreadyExists = "AlreadyExists"
    PermissionDenied = "PermissionDenied"
    ResourceExhausted = "ResourceExhausted"
    FailedPrecondition = "FailedPrecondition"
    Aborted = "Aborted"
    OutOfRange = "OutOfRange"
    Unimplemented = "Unimplemented"
    Internal = "Internal"
    Unavailable = "Unavailable"
    DataLoss = "DataLoss"
    Unauthenticated = "Unauthenticated"


class Error(Exception):
    """Every failure of tensorlane. The codes that callers tell apart have a subclass each."""

    code: Code = Code.Unknown
    peer: str | None = None
    """The peer that the operation needed."""
    key: str | None = None
    """The operation's name and step, as text for people."""
    remedy: str | None = None
    """What can be done about it."""
    fate: Fate | None = None
    """What became of the value of a failed delivery. Only after "not delivered" is a retry safe."""


class Cancelled(Error):
    """The operation was cancelled, or its worker closed."""

    code = Code.Cancelled


class InvalidArgument(Error, ValueError):
    """The call is wrong whatever the state of the worker, or `out` does not fit the value."""

    code = Code.InvalidArgument


class DeadlineExceeded(Error, TimeoutError):
    """The operation's deadline has passed, or the time given to `wait`."""

    code = Code.DeadlineExceeded


class NotFound(Error, LookupError):
    """The version was withdrawn, or the member or peer does not exist."""

    code = Code.NotFound


class AlreadyExists(Error):
    """The version was published before, or the address is taken."""

    code = Code.AlreadyExists


class ResourceExhausted(Error):
    """A limit was reached. The message names the setting."""

    code = Code.ResourceExhausted


class FailedPrecondition(Error):
    """The call would be right in another state: the worker is closed, for one."""

    code = Code.FailedPrecondition


class Aborted(Error):
    """The step was aborted or ended."""

    code = Code.Aborted


class Unavailable(Error, ConnectionError):
    """The peer is lost, or cannot be reached."""

    code = Code.Unavailable


class DataLoss(Error):
    """Data is corrupt or incomplete."""

    code = Code.DataLoss


class Unauthenticated(Error):
    """The two sides do not hold the same secret."""

    code = Code.Unauthenticated


_CLASSES = {cls.code: cls for cls in Error.__subclasses__()}


def from_engine(
    code: str, text: str, peer: str | None, key: str | None, remedy: str | None, fate: Fate | None
) -> BaseException:
    """The exception for an error of the engine."""
    if _process.another_thread_is_exiting():
        # A daemon thread's traceback would be noise, and printing during shutdown can abort.
        return _process.silent_exit()
    error = _CLASSES.get(Code(code), Error)(text)
    error.code, error.peer, error.key, error.remedy = Code(code), peer, key, remedy
    error.fate = fate
    return error
