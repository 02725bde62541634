"""The NCCL backend of a group, made as torch makes its own."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed import distributed_c10d


def bound_device(options: Any) -> torch.device | None:
    """The `device_id` of the group that is being made."""
    # An older torch does not pass the group. A subgroup then has the world's device.
    group = getattr(options, "process_group", dist.group.WORLD)
    return None if group is None else group.bound_device_id


def create(store: Store, options: Any, nccl_options: Any) -> Any:
    """Under a world that has a `device_id`, it is split from the world's communicator.

    The ranks outside the group take part in that split, and wait until its members do.
    """
    ranks, parent = options.global_ranks_in_group, _parent()
    nccl_options = nccl_options or dist.ProcessGroupNCCL.Options()
    nccl_options._timeout = options.timeout
    nccl_options.global_ranks_in_group = ranks
    nccl_options.group_name = options.group_id
    if isinstance(parent, dist.ProcessGroupNCCL):
        nccl_options.split_from = parent
        nccl_options.split_color = distributed_c10d._process_group_color(ranks)
    elif parent is not None:  # torch's other backends for NCCL
        return parent.split(store, ranks, nccl_options)
    return dist.ProcessGroupNCCL(store, options.group_rank, options.group_size, nccl_options)


def _parent() -> Any:
    world = dist.group.WORLD
    if world is None or world.bound_device_id is None:
        return None
    return distributed_c10d._get_split_source(world)
