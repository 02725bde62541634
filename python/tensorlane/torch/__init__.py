"""A backend for torch.distributed: `init_process_group("tensorlane")`.

Point-to-point calls go through tensorlane. Collectives go to Gloo, and to NCCL for CUDA tensors.
PyTorch 2.14.1 and later finds the backend by itself; with an older one, import this module first.

`pg_options` may be a dict of `tensorlane.Worker` arguments, which new groups inherit.
"""

import torch
import torch.distributed as dist

from .. import Worker
from ._group import Group
from ._work import NAME

__all__ = ["register", "worker"]


def register() -> None:
    """Makes the backend known to torch.distributed. Importing this module does that too."""
    if NAME not in dist.Backend.backend_list:
        devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        dist.Backend.register_backend(NAME, Group, extended_api=True, devices=devices)


def worker(group: dist.ProcessGroup | None = None) -> Worker:
    """The worker of a group, or of the default one. Its peers are "rank0", "rank1" and so on."""
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, Group):
        raise ValueError(f"the process group's backend is not {NAME}")
    return group.worker


register()
