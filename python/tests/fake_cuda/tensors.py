"""Tensors that say that they are on the GPU, and whose operations are queued."""

import ctypes
import math

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import allocator, streams

DLPACK_DEVICE = (2, 0)
PROPERTIES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_real = {name: getattr(torch, name) for name in ("empty", "full", "from_dlpack")}


def _with_device(capsule, device):
    (ctypes.c_int * 2).from_address(_capsule_pointer(capsule, b"dltensor_versioned") + 40)[:] = (
        device
    )
    return capsule


def _plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _memory(tensor):
    """The same elements. Like a kernel's arguments, it does not keep device memory alive."""
    if not isinstance(tensor, CudaTensor):
        return tensor
    tensor = _plain(tensor)
    storage = tensor.untyped_storage()
    buffer = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    flat = torch.frombuffer(buffer, dtype=tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _over(allocate, shape, dtype):
    size = math.prod(shape) * dtype.itemsize
    return torch.frombuffer(allocate(size), dtype=dtype).view(shape).detach()


def _new(shape, dtype):
    return _over(allocator.allocate, shape, dtype).as_subclass(CudaTensor)


class CudaTensor(torch.Tensor):
    __dlpack_c_exchange_api__ = None

    def __dlpack_device__(self):
        return DLPACK_DEVICE

    def __dlpack__(self, *, stream, max_version):
        if stream not in (-1, streams.current().cuda_stream or 1):
            # As in PyTorch, that stream waits for the current one.
            current = streams.current()
            with streams.use(streams.Stream(_handle=stream)):
                streams.launch(current.synchronize)
        return _with_device(_plain(self).__dlpack__(max_version=max_version), DLPACK_DEVICE)

    def cpu(self):
        streams.current().synchronize()
        return _plain(self).clone()

    def record_stream(self, stream):
        assert isinstance(stream, streams.Stream)

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        if name == "__get__" and function.__self__.__name__ in PROPERTIES:
            return PROPERTIES[function.__self__.__name__]
        given = [it for it in tree_leaves((arguments, keywords)) if isinstance(it, torch.Tensor)]
        on_host = [it for it in given if not isinstance(it, cls)]
        if on_host and name != "copy_":
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")
        if name in ("item", "tolist", "equal", "numpy", "__bool__", "__int__", "__repr__", "to"):
            raise NotImplementedError(f"{name} of a device tensor: call `cpu` first")

        def queue(then=lambda result: None):
            memory = tree_map_only(torch.Tensor, _memory, arguments)
            streams.launch(lambda: then(function(*memory, **keywords)))

        if name == "__setitem__" or (name[-1] == "_" and name[-2] != "_" and "grad" not in name):
            queue()
            if on_host and not keywords.get("non_blocking"):
                streams.current().synchronize()
            return arguments[0]
        result = function(*tree_map_only(cls, _plain, arguments), **keywords)
        if not isinstance(result, torch.Tensor):
            return result
        if result.untyped_storage().data_ptr() == _plain(given[0]).untyped_storage().data_ptr():
            return result.as_subclass(cls)
        result = _new(result.shape, result.dtype)
        queue(_memory(result).copy_)
        return result


def _is_cuda(device):
    return device is not None and torch.device(device).type == "cuda"


def _empty(*shape, device=None, pin_memory=False, **keywords):
    if not (_is_cuda(device) or pin_memory):
        return _real["empty"](*shape, device=device, **keywords)
    like = _real["empty"](*shape, device="meta", **keywords)
    if pin_memory:
        return _over(allocator.pinned, like.shape, like.dtype)
    return _new(like.shape, like.dtype)


def _full(shape, value, **keywords):
    if not _is_cuda(keywords.get("device")):
        return _real["full"](shape, value, **keywords)
    return _empty(shape, **keywords).fill_(value)


def _from_dlpack(tensor):
    if tensor.__dlpack_device__() != DLPACK_DEVICE:
        return _real["from_dlpack"](tensor)
    capsule = tensor.__dlpack__(stream=streams.current().cuda_stream or 1, max_version=(1, 0))
    return _real["from_dlpack"](_with_device(capsule, (1, 0))).as_subclass(CudaTensor)


def _resize(storage, size, resize=torch.UntypedStorage.resize_):
    """A storage over a buffer cannot be resized, so a device tensor's stays as it is."""
    return resize(storage, size) if storage.resizable() else storage


def install():
    torch.empty, torch.full, torch.from_dlpack = _empty, _full, _from_dlpack
    torch.Tensor.cuda = lambda self: _new(self.shape, self.dtype).copy_(self)
    torch.UntypedStorage.resize_ = _resize
