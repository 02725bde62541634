"""Values that mean more than their bytes, dtypes and shapes, and would arrive without it.

Each check returns the reason for refusing an object and a remedy, or None.
"""

import collections
import contextlib
import enum
import functools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ._values import Bundle

Refusal = tuple[str, str] | None

# Most attributes of an unknown array or mapping are implementation details. These never are.
_SEMANTIC = ("mask", "unit", "units", "coords", "columns", "attrs", "quant_state", "null_count")
_SEMANTIC_OF_MAPPINGS = (*_SEMANTIC, "metadata", "batch_size")
# What `torch.nn.Buffer` sets.
_BOOKKEEPING = {"persistent"}
_FRAMEWORKS = {"builtins", "collections", "numpy", "torch", "typing"}
_MAX_NAMED = 4


def of_array(array: Any) -> Refusal:
    """Checks an object that has DLPack or the buffer protocol."""
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _of_tensor(array, torch)
    if numpy and isinstance(array, numpy.ndarray | numpy.generic):
        return _of_dtype(array.dtype) or _of_ndarray(array, numpy)
    return _losing(array, _attributes_with_data(array, _SEMANTIC), "give its plain array")


def _of_dtype(dtype: Any) -> Refusal:
    if dtype.names is not None:
        return "there is no dtype for a structured array", "give a dict of its fields"
    if dtype.kind in "mM":
        return f"an array of {dtype} cannot share its unit of time", "view it as int64"
    if dtype.metadata:
        reason = f"the dtype's metadata ({_listed(dtype.metadata)}) would be lost"
        return reason, "view it as the plain dtype"
    if dtype.byteorder == ">":
        return "the array is big-endian", "convert it to the native byte order"
    return None


def _of_ndarray(array: Any, numpy: Any) -> Refusal:
    cls, masked = type(array), sys.modules.get("numpy.ma")
    if cls in (numpy.ndarray, numpy.memmap, numpy.matrix) or isinstance(array, numpy.generic):
        return None
    if masked and isinstance(array, masked.MaskedArray):
        return "a masked array would lose its mask", "give its `data` and its `mask` as members"
    return _losing(array, _state(array), "give `numpy.asarray` of it")


def _of_tensor(tensor: Any, torch: Any) -> Refusal:
    cls = type(tensor)
    if cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        what = "nested tensor" if tensor.is_nested else cls.__name__
        return f"a {what} only wraps other tensors", "give those, as from `DTensor.to_local`"
    if hasattr(cls, "has_names") and tensor.has_names():
        return "a named tensor would lose its names", "give `rename(None)` of it"
    if cls in (torch.Tensor, torch.nn.Parameter):
        return None
    return _losing(tensor, _state(tensor), "give `as_subclass(torch.Tensor)` of it")


def of_unshared_tensor(tensor: Any) -> Refusal:
    """Explains why PyTorch could not share a tensor, where there is a plain reason."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor):
        return "an uninitialized parameter has no memory", "run its module once"
    if tensor.is_nested:
        return "a nested tensor is not dense", "give `unbind()` of it"
    if tensor.layout != torch.strided:
        layout = str(tensor.layout).removeprefix("torch.").lstrip("_")
        return f"a {layout} tensor is not dense", "give `to_dense()` of it, or its parts"
    if tensor.is_quantized:
        return "a quantized tensor would lose its scale", "give `dequantize()` of it, or its parts"
    if tensor.is_meta:
        return "a meta tensor has no memory", "materialize it, as with `to_empty`"
    with contextlib.suppress(RuntimeError):
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
        if tensor.numel() and (held := tensor.untyped_storage().nbytes()) < needed:
            reason = f"the tensor's storage has been freed or shrunk, to {held} of {needed} bytes"
            return reason, "if FSDP has sharded it, unshard it first"
    return None


def of_scalar(scalar: Any) -> Refusal:
    """Checks an instance of a subclass of int, float or str."""
    if isinstance(scalar, enum.Enum):
        return f"a member of {type(scalar).__name__} would lose its type", "give its `value`"
    return _losing(scalar, _state(scalar), "give a plain int, float or str")


def of_container(container: Any) -> Refusal:
    """Checks a mapping, or an instance of a subclass of list or tuple."""
    cls = type(container)
    if isinstance(container, tuple) and hasattr(cls, "__match_args__") and cls.__match_args__:
        reason = (
            f"the named tuple {cls.__name__} would lose its fields ({_listed(cls.__match_args__)})"
        )
        return reason, "give a dict or a plain tuple of them"
    if isinstance(container, list | tuple | dict | collections.UserDict):
        carried = {"metadata"} if isinstance(container, Bundle) else set()
        if isinstance(container, collections.UserDict):
            carried.add("data")
        if isinstance(container, Mapping):
            carried.add("_metadata")
        lost = [name for name in _state(container) if name not in carried]
    else:
        lost = _attributes_with_data(container, _SEMANTIC_OF_MAPPINGS)
    if isinstance(container, Mapping):
        # Some mappings show their members as attributes too.
        lost = [name for name in lost if not _is_member(container, name)]
    return _losing(container, lost, "give a plain list or dict, or a `Bundle` with metadata")


def _is_member(mapping: Mapping[Any, Any], name: str) -> bool:
    return name in mapping and mapping[name] is getattr(mapping, name)


def _losing(value: object, attributes: list[str], remedy: str) -> Refusal:
    if not attributes:
        return None
    return f"a {type(value).__name__} would lose its {_listed(attributes)}", remedy


def _listed(names: Any) -> str:
    # The semantic names come first, so that they are among those that are shown.
    names = sorted(map(str, names), key=lambda name: name.lstrip("_") not in _SEMANTIC)
    shown = ", ".join(f"`{name[:32]}`" for name in names[:_MAX_NAMED])
    return shown + (", ..." if len(names) > _MAX_NAMED else "")


def _attributes_with_data(value: object, names: tuple[str, ...]) -> list[str]:
    found = {name: getattr(value, name, None) for name in names}
    return [name for name, it in found.items() if _is_data(it) and not _is_blank(it)]


def _state(value: object) -> list[str]:
    """The attributes in which an instance of a subclass, or that subclass, holds data."""
    cls: type = type(value)
    held = dict(getattr(value, "__dict__", {}))
    for name in _declared(cls):
        held.setdefault(name, getattr(value, name, None))
    return [name for name, it in held.items() if _is_data(it) and not _is_bookkeeping(name)]


@functools.lru_cache(maxsize=256)
def _declared(cls: type) -> tuple[str, ...]:
    """The slots and the public constants that a class adds to the one that it derives from."""

    def names() -> Iterator[str]:
        for base in cls.__mro__:
            if base.__module__.partition(".")[0] in _FRAMEWORKS:
                continue
            for name, it in vars(base).items():
                is_constant = not name.startswith("_") and not hasattr(it, "__get__")
                if is_constant or isinstance(it, types.MemberDescriptorType):
                    yield name

    return tuple(names())


def _is_data(value: object) -> bool:
    return value is not None and not isinstance(value, _CODE)


_CODE = (types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)


def _is_blank(value: object) -> bool:
    return isinstance(value, int | str | tuple | list | dict) and not value


def _is_bookkeeping(name: object) -> bool:
    # Such as `__orig_class__`, `_is_param` and `_is_hf_initialized`.
    return not isinstance(name, str) or name.startswith(("__", "_is_")) or name in _BOOKKEEPING
