"""Turning an object's tensors into the arrays that are published, and back.

The result is what Ray's object store would have given, except that tied tensors stay tied.
"""

import importlib
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import ray


@dataclass
class Member:
    """How to make one of an object's tensors from the arrays that were fetched."""

    array: int
    """The position of its array, which tied tensors share."""
    pickled: bool = False
    """Whether that is the bytes of its pickle, because it is not dense numbers."""
    requires_grad: bool = False
    attributes: bytes | None = None


def wait_for_gpus(tensors: list[Any]) -> None:
    """Waits for every stream: a method does not say which ones made its result."""
    for device in {it.device for it in tensors if is_torch(it) and it.is_cuda}:
        sys.modules["torch"].cuda.synchronize(device)


def flatten(tensors: list[Any]) -> tuple[list[Any], list[Member]]:
    """The arrays to publish, and a member for each tensor."""
    arrays: list[Any] = []
    members: list[Member] = []
    positions: dict[object, int] = {}
    for tensor in tensors:
        if not _is_dense(tensor):
            members.append(Member(len(arrays), pickled=True))
            arrays.append(bytearray(pickle.dumps(tensor, protocol=5)))
            continue
        member = Member(positions.setdefault(_view_of(tensor), len(arrays)))
        members.append(member)
        if is_torch(tensor):
            member.requires_grad = tensor.requires_grad
            member.attributes = ray.cloudpickle.dumps(vars(tensor)) if vars(tensor) else None
        if member.array == len(arrays):
            arrays.append(_resolved(tensor))
    return arrays, members


def destinations(
    members: list[Member], shapes: list[Any], device: str | None, targets: list[Any] | None
) -> list[Any]:
    """An `out` for each array: its first target if there are any, and else new memory.

    Args:
        shapes: The shape and dtype of each array; for a pickle, its length and None.
        device: Where new memory is, or None for NumPy's.
    """
    outs: list[Any] = []
    for at, member in enumerate(members):
        if member.array < len(outs):
            continue
        shape, dtype = shapes[member.array]
        if member.pickled:
            outs.append(bytearray(shape))
        elif targets is not None:
            outs.append(targets[at])
        elif device is None:
            outs.append(importlib.import_module("numpy").empty(shape, dtype))
        else:
            outs.append(importlib.import_module("torch").empty(shape, dtype=dtype, device=device))
    return outs


def unflatten(members: list[Member], arrays: list[Any], targets: list[Any] | None) -> list[Any]:
    """The object's tensors, once the `destinations` have been filled."""
    tensors = []
    used: set[int] = set()
    for at, member in enumerate(members):
        array = arrays[member.array]
        if member.pickled:
            tensor = pickle.loads(array)
        elif targets is not None:
            tensor = targets[at]
            if _view_of(tensor) != _view_of(array):
                _detached(tensor)[...] = _detached(array)
                if is_torch(tensor) and tensor.is_cuda:
                    # The other targets are ready on every stream.
                    sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()
        elif is_torch(array):
            # Ray keeps tensors by identity, so each must be an object of its own.
            tensor = array.detach().requires_grad_(member.requires_grad)
            vars(tensor).update(pickle.loads(member.attributes) if member.attributes else {})
        else:
            tensor = array.view() if member.array in used else array
        used.add(member.array)
        tensors.append(tensor)
    return tensors


def is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)


def _is_dense(tensor: Any) -> bool:
    if is_torch(tensor):
        strided = tensor.layout == sys.modules["torch"].strided
        return strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
    dtype = tensor.dtype
    # The types of ml_dtypes have no kind of their own.
    numeric = dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"
    return bool(numeric and dtype.isnative and dtype.char not in "gG" and not dtype.metadata)


def _view_of(tensor: Any) -> object:
    """Equal for two tensors that read the same memory in the same way."""
    if is_torch(tensor):
        # Tensors with no memory have the same address, and are not tied.
        where = tensor.device, tensor.data_ptr() or id(tensor)
        return where, tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg(), tensor.is_conj()
    return tensor.__array_interface__["data"][0], tensor.shape, tensor.strides, tensor.dtype


def _resolved(tensor: Any) -> Any:
    """A tensor whose memory holds its values."""
    if is_torch(tensor) and (tensor.is_conj() or tensor.is_neg()):
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def _detached(tensor: Any) -> Any:
    return tensor.detach() if is_torch(tensor) else tensor
