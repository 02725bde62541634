import sys
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Mapping, Sequence
from types import GenericAlias
from typing import Any, Literal, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, final

from typing_extensions import Buffer, CapsuleType, disjoint_base

from ._values import Bundle, Description, Latest

_T_co = TypeVar("_T_co", covariant=True)

class _DLPack(Protocol):
    def __dlpack_device__(self) -> Any: ...

_Array: TypeAlias = _DLPack | Buffer
_Value: TypeAlias = _Array | Bundle | Sequence[Any] | Mapping[Any, Any] | float | None
_Like: TypeAlias = Literal["torch", "numpy", "jax"]
_Ending: TypeAlias = Literal["read", "expired", "withdrawn"]
_Kind: TypeAlias = Literal["send", "recv", "fetch", "published", "unclaimed"]
_Series: TypeAlias = tuple[list[str], float, list[tuple[float, int]]]

__all__ = [
    "Handle",
    "Notifier",
    "Offer",
    "Publication",
    "Publisher",
    "Subscriber",
    "Tensor",
    "Worker",
    "__version__",
    "close_all",
    "derive_key",
    "empty",
    "pages",
    "read_metrics",
    "run_command",
    "take_records",
    "wait_for_deferred",
]
__version__: str

@final
class Tensor:
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def device(self) -> str: ...
    @property
    def readonly(self) -> bool: ...
    def tobytes(self) -> bytes: ...
    @staticmethod
    def from_strings(strings: Sequence[bytes]) -> Tensor: ...
    def to_strings(self) -> list[bytes]: ...
    def __getitem__(self, index: object, /) -> Tensor: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Tensor]: ...
    def __bool__(self) -> bool: ...
    def __bytes__(self) -> bytes: ...
    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> CapsuleType: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any: ...
    if sys.version_info >= (3, 12):
        def __buffer__(self, flags: int, /) -> memoryview: ...
        def __release_buffer__(self, buffer: memoryview, /) -> None: ...

def pages(pool: _Array, indices: Iterable[SupportsIndex] | _Array, axis: int = 0) -> Tensor: ...
def empty(shape: int | Sequence[int], dtype: object, device: object = "cpu") -> Tensor: ...

@final
class Handle(Coroutine[Any, Any, _T_co]):
    def __class_getitem__(cls, key: Any) -> GenericAlias: ...
    @property
    def step(self) -> int | None: ...
    def done(self) -> bool: ...
    def wait(self, timeout: float | None = None) -> _T_co: ...
    def cancel(self) -> None: ...
    def __await__(self) -> Generator[Any, None, _T_co]: ...
    def send(self, _value: Any, /) -> Any: ...
    def throw(self, *exception: Any) -> Any: ...
    def close(self) -> None: ...
    def _watch(self, notifier: Notifier, token: int) -> bool: ...

@final
class Offer:
    @property
    def peer(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def step(self) -> int: ...
    @property
    def structure(self) -> Any: ...
    @property
    def nbytes(self) -> int: ...
    def accept(
        self,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Handle[Any]: ...
    def reject(self, reason: str = "no reason was given") -> bool: ...
    def close(self) -> None: ...

@final
class Publication:
    @property
    def name(self) -> str: ...
    @property
    def step(self) -> int: ...
    @property
    def ended(self) -> _Ending | None: ...
    def wait(self, timeout: float | None = None) -> _Ending: ...
    def start_wait(self) -> Handle[_Ending]: ...
    def renew(self, lease: float | None = None) -> None: ...
    def withdraw(self, timeout: float | None = None) -> None: ...
    def start_withdraw(self, timeout: float | None = None) -> Handle[None]: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@disjoint_base
class Worker:
    def __new__(cls, name: str, **options: object) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def address(self) -> str: ...
    @property
    def closed(self) -> bool: ...
    def add_peer(self, peer: str, address: str) -> None: ...
    def remove_peer(self, peer: str) -> None: ...
    def peers(self) -> list[str]: ...
    def set_transports(self, peer: str, transports: Sequence[str]) -> None: ...
    def send(
        self,
        peer: str,
        name: str,
        value: _Value,
        step: int = ...,
        timeout: float | None = None,
        *,
        stream: object = None,
    ) -> Handle[None]: ...
    def recv(
        self,
        peer: str,
        name: str,
        step: int = ...,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Any: ...
    def start_recv(
        self,
        peer: str,
        name: str,
        step: int = ...,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Handle[Any]: ...
    def recv_any(
        self,
        name: str,
        step: int = ...,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> tuple[str, Any]: ...
    def start_recv_any(
        self,
        name: str,
        step: int = ...,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Handle[tuple[str, Any]]: ...
    def publish(
        self,
        name: str,
        value: _Value,
        step: int = ...,
        *,
        readers: int | Iterable[str] | None = None,
        lease: float | None = None,
        stream: object = None,
    ) -> Publication: ...
    def fetch(
        self,
        peer: str,
        name: str,
        step: int | Latest = ...,
        select: object = None,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        wait: bool = True,
        release: bool = True,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Any: ...
    def start_fetch(
        self,
        peer: str,
        name: str,
        step: int | Latest = ...,
        select: object = None,
        out: _Value = None,
        device: object = None,
        timeout: float | None = None,
        *,
        wait: bool = True,
        release: bool = True,
        like: _Like | None = None,
        stream: object = None,
        mapped: bool = False,
    ) -> Handle[Any]: ...
    def describe(
        self,
        peer: str,
        name: str,
        step: int | Latest = ...,
        select: object = None,
        timeout: float | None = None,
        *,
        wait: bool = True,
    ) -> Description: ...
    def start_describe(
        self,
        peer: str,
        name: str,
        step: int | Latest = ...,
        select: object = None,
        timeout: float | None = None,
        *,
        wait: bool = True,
    ) -> Handle[Description]: ...
    def release(
        self,
        peer: str,
        name: str,
        step: int = ...,
        timeout: float | None = None,
        *,
        wait: bool = True,
    ) -> Handle[None]: ...
    def renew(
        self, peer: str, name: str, step: int = ..., timeout: float | None = None
    ) -> Handle[None]: ...
    def register(self, pool: _Array) -> Tensor: ...
    def abort(self, step: int, message: str = "the step was aborted") -> None: ...
    def end_step(self, step: int) -> None: ...
    def _route(
        self, peer: str, src: object, dst: object
    ) -> tuple[str, str, bool, str | None, list[tuple[str, str]]]: ...
    def _stats(self) -> list[tuple[str, str, int, int, int, int, int, int, int, int, int, int]]: ...
    def _pending(self) -> list[tuple[_Kind, str | None, str, int, int | None, float]]: ...
    def _start_offer(self, prefix: str, timeout: float | None) -> Handle[Offer]: ...
    def _is_closing(self) -> bool: ...
    def _close(self, timeout: float | None) -> None: ...

@final
class Notifier:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

def wait_for_deferred() -> None: ...
def derive_key(purpose: str) -> bytes | None: ...
def take_records() -> list[tuple[int, str]]: ...
def read_metrics() -> list[tuple[str, str, str, list[str], list[_Series]]]: ...
def close_all(timeout: float | None = None) -> None: ...
def run_command(launcher: Sequence[str], arguments: Sequence[str]) -> int: ...

@final
class Publisher:
    def __new__(
        cls,
        worker: Worker,
        name: str,
        root: str,
        place: tuple[int, int],
        dtype: str | None,
        keep: int,
        delta: bool,
    ) -> Self: ...
    def publish(self, state: dict[str, Any], version: int, copy: bool, stream: object) -> None: ...
    def retire(self, version: int | None) -> None: ...
    def close(self, timeout: float | None) -> None: ...
    def counters(self) -> tuple[int, int, int, int, int, int, float, int]: ...

@final
class Subscriber:
    def __new__(cls, worker: Worker, name: str, root: str, relay: bool) -> Self: ...
    def wait(self, after: int | None, timeout: float | None) -> int: ...
    def describe(
        self, version: int | None, timeout: float | None
    ) -> tuple[int, list[tuple[str, str, list[int], int]]]: ...
    def update(
        self,
        out: dict[str, Any],
        version: int | None,
        timeout: float | None,
        stream: object,
        report: Callable[[], None] | None,
    ) -> int: ...
    def release(self, timeout: float | None) -> None: ...
    def close(self, timeout: float | None) -> None: ...
    def progress(self) -> tuple[int, int, int] | None: ...
    def counters(self) -> tuple[int, int, int, int, int, int, float, int]: ...
