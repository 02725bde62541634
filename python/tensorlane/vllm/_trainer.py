"""The weight engine on each rank of a trainer: a `Publisher` of vLLM's `WeightSource`."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from vllm.distributed.weight_transfer import base

from .._errors import InvalidArgument
from .._worker import Worker
from ..weights import Publisher, Shard
from . import register
from ._options import any_port

_ROOT = "trainer"

# vLLM loads its plugins in servers, and a trainer is none.
register()


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """For `WeightTransferTrainerFactory.trainer_init`, with `rank=` too.

    Args:
        size: The number of ranks.
        address: Where rank 0 listens, as HOST:PORT. Without it, several ranks find that out through
            torch.distributed's default group.
        name, dtype, keep: As for a `Publisher`.
    """

    backend: ClassVar[str] = "tensorlane"

    size: int = 1
    address: str | None = None
    name: str = "policy"
    dtype: object = None
    keep: int = 2


class TrainerEngine(base.TrainerWeightTransferEngine):
    init_info_cls = TrainerInitInfo

    def __init__(self, info: TrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        if source is None:
            raise InvalidArgument("the trainer needs a `source`, such as ModuleSource(model)")
        if info.size > 1 and info.address is None and not torch.distributed.is_initialized():
            raise InvalidArgument("several ranks need rank 0's `address`, or torch.distributed")
        self._size, self.version = info.size, 0
        anywhere = any_port()
        self.worker = Worker(f"{_ROOT}:{info.rank}", (info.is_sender and info.address) or anywhere)
        addresses = [self.worker.address if info.is_sender else info.address]
        if info.size > 1 and info.address is None:
            torch.distributed.broadcast_object_list(addresses, 0)
        self.worker.add_peer(_ROOT, str(addresses[0]))
        self.publisher = Publisher(
            self.worker, info.name, _ROOT, info.rank, info.size, info.dtype, info.keep
        )

    @classmethod
    def trainer_init(cls, init_info: TrainerInitInfo, *, client: Any, source: Any = None) -> Self:
        self = cls(init_info, client, source)
        if self.is_sender:
            try:
                client.init_weight_transfer_engine(
                    {"name": init_info.name, "root": _ROOT, "address": self.worker.address}
                )
            except BaseException:
                self.shutdown()
                raise
        return self

    def send_weights(self) -> None:
        """Publishes a snapshot as the next version. Rank 0 returns once the servers have it."""
        self.version += 1
        self.publisher.publish(self._state(), self.version)
        if self.is_sender:
            self.client.start_weight_update()
            self.client.update_weights({"version": self.version})
            self.client.finish_weight_update()

    def _state(self) -> dict[str, Any]:
        """This rank's part. Of the owners that have all of a tensor, only one publishes it."""
        metas = {it.name: (index, it) for index, it in enumerate(self.source.metadata)}
        is_local, state = self.source.implements_iter_local(), {}
        for name, tensor in self.source.iter_local() if is_local else self.source.iter_full():
            index, meta = metas[name]
            owners, tensor = meta.owners or range(self._size), tensor.detach().to(meta.dtype)
            if is_local and meta.placements:
                state[name] = Shard(tensor, _offset(meta, owners.index(self.rank)), meta.shape)
            elif owners[index % len(owners)] == self.rank:
                state[name] = Shard(tensor, [0] * tensor.ndim, meta.shape)
        return state

    def shutdown(self) -> None:
        self.worker.close()


def _offset(meta: Any, owner: int) -> list[int]:
    """Where the piece of this owner begins. Each axis of the mesh divides as `torch.chunk` does."""
    spans = [range(length) for length in meta.shape]
    coordinate = torch.unravel_index(torch.tensor(owner), meta.mesh_shape)
    for placement, parts, part in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
        if isinstance(placement, base.Shard):
            size = -(-len(spans[placement.dim]) // parts)
            spans[placement.dim] = spans[placement.dim][size * int(part) :][:size]
    return [span.start for span in spans]
