"""As much of `torch.cuda` as our code and the GPU check use, for a PyTorch that has no CUDA.

Tensors lie in the stand-in driver's memory, which needs `host_backed=1`, and their operations run
on its streams. A call is checked against the real function's signature, and an operation that mixes
devices is refused. It says nothing about PyTorch's own CUDA code.
"""

import functools
import inspect

import torch

from . import allocator, streams, tensors


def _replace(owner, name, fake):
    signature = inspect.signature(getattr(owner, name))

    @functools.wraps(fake)
    def checked(*arguments, **keywords):
        signature.bind(*arguments, **keywords)
        return fake(*arguments, **keywords)

    setattr(owner, name, checked)


def install():
    torch.cuda.Stream, torch.cuda.CUDAGraph = streams.Stream, streams.CUDAGraph
    fakes = {
        "current_device": lambda: 0,
        "current_stream": streams.current,
        "default_stream": streams.default,
        "device": streams.on_device,
        "empty_cache": allocator.empty_cache,
        "get_allocator_backend": allocator.backend,
        "graph": streams.capture,
        "is_available": lambda: True,
        "is_initialized": streams.is_initialized,
        "mem_get_info": lambda: ((1 << 40) - allocator.reserved(), 1 << 40),
        "memory_reserved": allocator.reserved,
        "memory_snapshot": lambda: [{"is_expandable": allocator.is_expandable()}],
        "stream": streams.use,
        "synchronize": streams.synchronize,
    }
    for name, fake in fakes.items():
        _replace(torch.cuda, name, fake)
    torch.distributed.is_nccl_available = lambda: False
    tensors.install()
