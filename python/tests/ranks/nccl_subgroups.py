"""Subgroups under a world of NCCL that has a `device_id`, on three forked ranks.

NCCL is a fake that keeps its one rule here: every rank of a communicator takes part in each split.
"""

import multiprocessing
import sys
import tempfile
from datetime import timedelta

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend

RANKS, DEVICE, LIMIT = 3, torch.device("cuda", 0), timedelta(seconds=20)
backends = []  # Torch does not keep the Python objects alive.


class Communicator(Backend):
    supports_splitting = True

    def __init__(self, store, rank, size):
        super().__init__(rank, size)
        self.store, self.place, self.splits = store, (rank, size), 0
        backends.append(self)

    def exchange_colors(self, color):
        """The ranks that have given the same color."""
        (rank, size), self.splits = self.place, self.splits + 1
        self.store.set(f"{self.splits}/{rank}", str(color))
        keys = [f"{self.splits}/{it}" for it in range(size)]
        self.store.wait(keys, LIMIT)
        return [it for it, key in enumerate(keys) if self.store.get(key).decode() == str(color)]

    def perform_nocolor_split(self, device):
        self.exchange_colors(None)

    def eager_connect_single_device(self, device):
        pass


class Nccl(Communicator):
    """As `ProcessGroupNCCL`, which splits when it connects."""

    class Options:
        split_from = None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size)
        self.given = options

    def eager_connect_single_device(self, device):
        if self.given.split_from:
            members = self.given.split_from.exchange_colors(self.given.split_color)
            assert members == self.given.global_ranks_in_group


class Nccl2(Communicator):
    """As torch's newer backend, which splits when it is asked to."""

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size)

    def split(self, store, ranks, options):
        assert self.exchange_colors(ranks) == ranks
        return Nccl2(store, ranks.index(self.place[0]), len(ranks), options)


def run_rank(rank, store, world):
    def create(options, _):
        return world(options.store, options.group_rank, options.group_size, Nccl.Options())

    dist.Backend.register_backend("fake_nccl", create, extended_api=True, devices=["cuda"])
    name = "fake_nccl" if world else "tensorlane"
    dist.init_process_group(name, f"file://{store}", LIMIT, RANKS, rank, device_id=DEVICE)
    for ranks in [0, 2], [0, 1, 2], [1, 2]:
        group = dist.new_group(ranks, LIMIT, "tensorlane")
        if rank in ranks[:2]:
            tensor = torch.tensor([rank])
            (dist.send if rank == ranks[0] else dist.recv)(tensor, sum(ranks[:2]) - rank, group)
            assert tensor.item() == ranks[0]
        if rank in ranks:
            assert group._collectives.bound_device_id == (DEVICE if world else None)
    assert backends[0].splits == (3 if world else 0)
    # A `DeviceMesh` would split a bound world into groups that are not ours.
    assert world or dist.group.WORLD.bound_device_id is None
    dist.barrier(dist.new_group(backend="tensorlane"))


torch.cuda.is_available = dist.is_nccl_available = lambda: True
torch.accelerator.current_accelerator = lambda *_, **__: torch.device("cuda")
torch.accelerator.device_count = lambda: 1
dist.ProcessGroupNCCL = Nccl
import tensorlane.torch  # noqa: E402, F401

for world in Nccl, Nccl2, None:
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(it, f"{folder}/store", world), daemon=True)
            for it in range(RANKS)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
            if process.exitcode:
                sys.exit(f"a rank has failed under {world}")
print("passed")
