"""What the native module needs to know about NumPy, PyTorch, JAX and CuPy.

Only `like=` imports a framework: one that the program has not imported has no arrays.
"""

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ._errors import InvalidArgument

_CUDA_MEMORY = (2, 13)  # DLPack's device types: on the device, and managed
_LEGACY_STREAM = 1
NO_STREAM = -1
# DLPack before 1.0 has no read-only flag, and these export their immutable arrays through it.
_IMMUTABLE = {"jax", "jaxlib", "tensorflow"}
_WIDE = {"int64", "uint64", "float64", "complex128"}
_PLAIN = {"builtins", "array", "mmap", "jaxlib", "tensorlane"}


class Producer(NamedTuple):
    """What is known of an array from its class."""

    has_dlpack: bool
    table: object
    """Its table of DLPack functions, or None."""
    is_torch: bool
    is_numpy: bool
    is_immutable: bool
    is_plain: bool
    """Whether no instance means more than its bytes, dtype and shape."""


@functools.lru_cache(maxsize=256)
def producer(cls: type[Any]) -> Producer:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    packages = [base.__module__.partition(".")[0] for base in cls.__mro__]
    is_plain = packages[0] in _PLAIN
    if torch and cls in (torch.Tensor, torch.nn.Parameter):
        is_plain = not hasattr(cls, "has_names")
    elif numpy and issubclass(cls, numpy.number):
        is_plain = not issubclass(cls, numpy.timedelta64)
    return Producer(
        has_dlpack=hasattr(cls, "__dlpack__"),
        table=getattr(cls, "__dlpack_c_exchange_api__", None),
        is_torch=torch is not None and issubclass(cls, torch.Tensor),
        is_numpy=numpy is not None and issubclass(cls, numpy.ndarray),
        is_immutable=not _IMMUTABLE.isdisjoint(packages),
        is_plain=is_plain,
    )


def numpy_types(size: int) -> tuple[type, list[tuple[object, str]]] | None:
    """`ndarray` and its plain dtypes, commonest first, if its C struct has `size` known bytes."""
    numpy = sys.modules["numpy"]
    if numpy.ndarray.__basicsize__ < size:
        return None
    dtypes = map(numpy.dtype, "fdlBie?bhqHILQFD")
    return numpy.ndarray, [(dtype, dtype.name) for dtype in dtypes]


def new_storage() -> object:
    return sys.modules["torch"].UntypedStorage(64, device="cpu")


def all_storages() -> list[object]:
    """PyTorch's storages that Python code has seen."""
    cls = sys.modules["torch"].UntypedStorage
    return [it for it in gc.get_objects() if type(it) is cls]


def change_counter() -> Callable[[tuple[Any, ...]], None]:
    """What tells autograd of an in-place change of tensors. It skips inference tensors."""
    torch = sys.modules["torch"]

    def one_at_a_time(tensors: tuple[Any, ...]) -> None:
        for tensor in tensors:
            if not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)

    all_at_once: Callable[[tuple[Any, ...]], None] = torch._C._increment_version
    try:
        all_at_once(())
    except (TypeError, RuntimeError):
        return one_at_a_time
    return all_at_once


def export(array: Any, stream: int | None) -> tuple[object, int | None]:
    """The capsule of `array`, and for CUDA memory a stream that follows the work pending on it."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        array = array.detach()
        if array.is_cuda:
            stream = stream or torch.cuda.current_stream(array.device).cuda_stream or _LEGACY_STREAM
            # Told of a stream, PyTorch would have that wait for the current one.
            with torch.cuda.device(array.device):
                return _capsule(array, stream=NO_STREAM), stream
    if hasattr(array, "is_deleted") and array.is_deleted():
        raise BufferError("it has been deleted or donated")
    kind, ordinal = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (1, 0)
    if kind not in _CUDA_MEMORY:
        return _capsule(array), None
    # The producer has this stream wait for its own.
    stream = stream or current_stream(ordinal)
    return _capsule(array, stream=stream), stream


def _capsule(array: Any, **stream: int) -> object:
    try:
        return array.__dlpack__(max_version=(1, 1), **stream)
    except TypeError:
        return array.__dlpack__(**stream)


def current_stream(ordinal: int) -> int:
    """The stream that the program is now using on a CUDA device."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    stream = 0
    if torch and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(ordinal).cuda_stream
    if cupy and not stream:
        stream = cupy.cuda.get_current_stream(ordinal).ptr
    return stream or _LEGACY_STREAM


def current_device() -> int:
    """The CUDA device that the program is now using."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if torch and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(cupy.cuda.Device().id) if cupy else 0


def stream_handle(stream: Any) -> object:
    """The number of a stream of PyTorch, CuPy or cuda.core."""
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        return (protocol() if callable(protocol) else protocol)[1]
    return getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any framework."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    numpy = sys.modules.get("numpy")
    if numpy is None or dtype is None or not numpy.dtype(dtype).isnative:
        raise TypeError(f"{dtype!r} is not a little-endian dtype or the name of one")
    return str(numpy.dtype(dtype).name)


def converter(framework: str) -> Callable[[Any], Any]:
    """What makes a framework's own tensor over the memory of a `Tensor`."""
    module = importlib.import_module(framework)

    def to_jax(tensor: Any) -> Any:
        # Or JAX would cut 64-bit types down to 32 bits.
        with module.enable_x64() if tensor.dtype in _WIDE else contextlib.nullcontext():
            return module.numpy.from_dlpack(tensor)

    convert: Callable[[Any], Any] = module.asarray if framework == "numpy" else to_jax
    return module.from_dlpack if framework == "torch" else convert


def takes(convert: Callable[[Any], Any], sample: Any) -> bool:
    """Whether a framework has the dtype of this `Tensor`."""
    try:
        convert(sample)
    except (BufferError, RuntimeError, TypeError, ValueError, AttributeError):
        return False
    return True


def to_numpy(bits: Any, name: str, dtype: Any, copy: bool | None) -> Any:
    """An array of type `name` over a tensor that has a NumPy type of the same width."""
    import numpy

    array = numpy.asarray(memoryview(bits))
    if name != bits.dtype:
        try:
            import ml_dtypes

            array = array.view(getattr(ml_dtypes, name))
        except (ImportError, AttributeError) as cause:
            raise InvalidArgument(f"NumPy has no {name}, unless ml_dtypes adds it") from cause
    return numpy.array(array, dtype) if copy else numpy.asarray(array, dtype)
