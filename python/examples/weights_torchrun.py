"""Weight sync under torchrun: half of the ranks train with FSDP2, and the rest serve in parallel.

torchrun --nproc-per-node 4 weights_torchrun.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorlane as tl
from tensorlane import weights

VERSIONS = 3


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))


def train(worker: tl.Worker, mesh: DeviceMesh, batch: torch.Tensor) -> None:
    model = new_model()
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    rank, size = mesh.get_local_rank(), mesh.size()
    trainer = weights.Publisher(worker, "policy", "rank", rank, size, dtype=torch.bfloat16)
    for version in range(1, VERSIONS + 1):
        nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        trainer.publish(model.state_dict(), version)
        dist.barrier()  # Here a real trainer would wait for the readers' rollouts.


def serve(worker: tl.Worker, mesh: DeviceMesh, batch: torch.Tensor) -> None:
    model = new_model().bfloat16()
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    reader, version = weights.Subscriber(worker, "policy", root="rank"), None
    while version != VERSIONS:
        # The ranks of a replica agree on a version, and each fetches its own part of that.
        newest = [reader.wait(after=version)]
        dist.broadcast_object_list(newest, group=mesh.get_group(), group_src=0)
        version = reader.update(model.state_dict(), newest[0])
        with torch.no_grad():
            loss = nn.functional.mse_loss(model(batch.bfloat16()).float(), batch)
        if mesh.get_local_rank() == 0:
            print(f"version {version}: loss {loss:.3f}", flush=True)
        dist.barrier()


def main() -> None:
    dist.init_process_group("gloo")
    rank, half = dist.get_rank(), dist.get_world_size() // 2
    group, _ = dist.new_subgroups(half)
    batch = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))
    # Between hosts, add `listen="0.0.0.0:0"`, and give every rank the same TENSORLANE_SECRET.
    with tl.Worker(f"rank:{rank}") as worker:
        root = [worker.address]
        dist.broadcast_object_list(root, src=0)
        worker.add_peer("rank", root[0])
        (train if rank < half else serve)(worker, DeviceMesh.from_group(group, "cpu"), batch)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
