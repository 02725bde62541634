"""DTensors as PyTorch's own tools make them, each way between them and whole tensors."""

import warnings

import torch
import torch.distributed as dist
from crew import Crew
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorlane as tl
from tensorlane import weights

# Even, uneven, and so small that some ranks get nothing.
WIDTHS = 24, 19, 5, 1


def new_model(width, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(12, width), nn.Linear(width, 12), nn.Linear(12, 12))
    model.append(nn.Linear(12, 12))[3].weight = model[2].weight
    model.register_buffer("steps", torch.tensor(seed))
    return model


class Rank:
    def __init__(self, rank, size):
        warnings.simplefilter("ignore")
        self.rank, self.size, self.version = rank, size, 0
        self.worker = tl.Worker(f"trainer:{rank}")
        root = [self.worker.address]
        dist.broadcast_object_list(root)
        self.worker.add_peer("trainer", root[0])
        self.publisher = weights.Publisher(self.worker, "sharded", rank=rank, size=size)
        self.whole = weights.Publisher(self.worker, "whole") if rank == 0 else None
        self.readers = [weights.Subscriber(self.worker, it) for it in ("sharded", "whole")]

    def check(self, shard_up):
        """`shard_up(seed)` gives a state's whole tensors, and this rank's share of them."""
        self.version += 1
        expected, state = shard_up(self.version)
        self.publisher.publish(state, self.version)
        out = {name: torch.zeros_like(it) for name, it in expected.items()}
        self.readers[0].update(out, self.version, 60)
        assert all(torch.equal(out[name], it) for name, it in expected.items())

        if self.whole:
            self.whole.publish(expected, self.version)
        _, out = shard_up(0)
        self.readers[1].update(out, self.version, 60)
        local = lambda it: it.to_local() if isinstance(it, DTensor) else it  # noqa: E731
        assert all(torch.equal(local(out[name]), local(it)) for name, it in state.items())
        dist.barrier()

    def parallel(self, sizes, fsdp_axis=0):
        mesh = init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        data = tuple(name for name in sizes if name != "tp")

        def shard_up(width, seed):
            model = new_model(width, seed)
            expected = {name: it.clone() for name, it in model.state_dict().items()}
            if "tp" in sizes:
                plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
                parallelize_module(model, mesh["tp"], plan)
            if data:
                place = lambda it: Shard(min(fsdp_axis, it.ndim - 1))  # noqa: E731
                fully_shard(model, mesh=mesh[data], shard_placement_fn=place)
            return expected, model.state_dict()

        # FSDP2 divides no other axis unevenly.
        for width in WIDTHS[: 1 if fsdp_axis else None]:
            self.check(lambda seed, width=width: shard_up(width, seed))

    def placed(self):
        mesh = init_device_mesh("cpu", (2, 3))
        half = DeviceMesh("cpu", [1, 2, 4])
        cases = {
            "nested": (mesh, [Shard(0), Shard(0)]),
            "crossed": (mesh, [Shard(2), Shard(0)]),
            "fused": (mesh, [Replicate(), _StridedShard(1, split_factor=2)]),
            "fused_both_ways": (
                mesh,
                [_StridedShard(0, split_factor=2), _StridedShard(1, split_factor=3)],
            ),
            "one_stage": (half, [Shard(-1)]),
        }

        def shard_up(seed):
            torch.manual_seed(seed)
            expected = {name: torch.randn(11, 18, 7) for name in cases}
            place = lambda name: distribute_tensor(  # noqa: E731
                expected[name].clone(), *cases[name], src_data_rank=None
            )
            return expected, {name: place(name) for name in cases}

        self.check(shard_up)

    def refusals(self):
        mesh, messages = init_device_mesh("cpu", (self.size,)), []
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        wrong = DTensor.from_local(torch.ones(3), mesh, [Shard(0)], shape=(7,), stride=(1,))
        for tensor in partial, wrong:
            try:
                self.publisher.publish({"grad": tensor}, 100)
            except tl.InvalidArgument as error:
                messages.append(str(error))
        assert 'tensor "grad": it is Partial(sum)' in messages[0]
        assert 'tensor "grad": its local shape is (3,)' in messages[1]


crew = Crew(Rank, 6)
for sizes in (
    {"fsdp": 6},
    {"tp": 6},
    {"replicas": 2, "fsdp": 3},
    {"fsdp": 3, "tp": 2},
    {"fsdp": 2, "tp": 3},
    {"replicas": 3, "fsdp": 1, "tp": 2},
    {"replicas": 1, "fsdp": 3, "tp": 2},
):
    crew("parallel", sizes)
crew("parallel", {"fsdp": 3, "tp": 2}, 1)
crew("placed")
crew("refusals")
crew.kill()
print("passed")
