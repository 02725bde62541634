"""Which weights this process has now, so that a cache is not loaded across a weight update.

The weight engine writes this. The connector publishes it with each cache, and compares it after
each load: such a cache would give wrong text, and would stay in the prefix cache.
"""

import hashlib

import torch
from vllm.distributed import get_tp_group

AS_LOADED = "as loaded"
_SAMPLED = 32

# Two servers have the same weights if they have any of these in common.
labels = [AS_LOADED]


def sample(model: torch.nn.Module) -> str:
    """A digest of each parameter's first elements, which rank 0 has however many ranks there are.

    Every rank calls it. Kernels that repack their weights may make it differ for equal ones.
    """
    digest = hashlib.sha256()
    for parameter in model.parameters():
        if (
            type(data := parameter.data) is torch.Tensor
            and data.ndim
            and data.numel()
            and not data.is_meta
        ):
            first = data[(0,) * (data.ndim - 1)][:_SAMPLED].cpu()
            digest.update(
                first.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
            )
    return str(get_tp_group().broadcast_object(f"sample {digest.hexdigest()[:16]}", 0))
