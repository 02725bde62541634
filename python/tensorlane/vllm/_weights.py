"""The weight engine in each of vLLM's workers: a `Subscriber` that fills vLLM's own load plan."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from vllm.distributed.weight_transfer.base import (
    ParamMeta,
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.reload.direct import mark_loaded

from .._errors import FailedPrecondition
from .._values import TensorSpec
from .._worker import Worker
from ..weights import Shard, Subscriber
from ..weights._arguments import number
from . import _identity
from ._metrics import unreported
from ._options import any_port, logger, new_name

# The most that is fetched at a time of what only the model's own loader can place.
_BATCH_BYTES = 1 << 30
_DTYPES = {"packed_float4_e2m1fn": "float4_e2m1fn_x2"}


@dataclass
class InitInfo(WeightTransferInitInfo):
    name: str
    root: str
    address: str
    relay: bool = True
    timeout: float = 300
    """For each wait, since the server does nothing else meanwhile."""


@dataclass
class UpdateInfo(WeightTransferUpdateInfo):
    version: int


class _Plan(NamedTuple):
    """Where a version's tensors go in one model."""

    specs: Mapping[str, TensorSpec]
    direct: dict[str, list[Shard]]
    """Boxes of live parameters."""
    written: set[str]
    """The names of those parameters."""
    whole: list[str]
    """What has to be fetched whole, for vLLM to place."""
    of_vllm: Any


class WeightEngine(WeightTransferEngine):
    init_info_cls, update_info_cls = InitInfo, UpdateInfo

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._connected: tuple[Worker, Subscriber, InitInfo] | None = None
        # The target model's, and perhaps a draft model's.
        self._plans: dict[torch.nn.Module, _Plan] = {}
        self._target, self._as_loaded = self.model, _identity.sample(self.model)
        self._received: str | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        worker = Worker(new_name("vllm-weights"), any_port())
        try:
            worker.add_peer(init_info.root, init_info.address)
            subscriber = Subscriber(worker, init_info.name, init_info.root, init_info.relay)
        except BaseException:
            worker.close(0)
            raise
        self.shutdown()
        self._connected = worker, subscriber, init_info

    def start_weight_update(self) -> None:
        self._connection()
        self._received = None
        reload.start_reload(self.model)

    def _connection(self) -> tuple[Subscriber, InitInfo]:
        if self._connected is None:
            raise FailedPrecondition("init_weight_transfer_engine has not been called")
        return self._connected[1:]

    def receive_weights(self, update_info: UpdateInfo) -> None:
        # Each rank could find another version to be the newest, so there is no `None`.
        (subscriber, info), version = self._connection(), number(update_info.version, "version")
        timeout = info.timeout
        specs, before = subscriber.describe(version, timeout), subscriber.stats()
        plan = self._plans.get(self.model)
        if plan is None or plan.specs != specs:
            plan = self._plans[self.model] = _make_plan(self.model, specs)
        if self.model is self._target:
            # Until the update has finished, if it ever does, no other server has these weights.
            self._received, _identity.labels = None, [new_name("partly updated")]
        try:
            for names in _batches(plan.whole, specs):
                batch = {
                    it: torch.empty(_shape(specs[it]), dtype=_dtype(specs[it]), device=self.device)
                    for it in names
                }
                subscriber.update(batch, version, timeout)
                # A loader may change what it is given.
                subscriber.release()
                if plan.of_vllm:
                    reload.load_planned(self.model, plan.of_vllm, batch.items())
                else:
                    self.model.load_weights(batch.items())
            if plan.direct:
                subscriber.update(plan.direct, version, timeout)
        except BaseException:
            subscriber.release(0)
            raise
        for name in plan.written:
            mark_loaded(self.model, name)
        self._received, after = f"version {version} of {info.name}", subscriber.stats()
        trainers, relays = (
            after.from_trainers - before.from_trainers,
            after.from_relays - before.from_relays,
        )
        unreported.update({"weight_bytes/trainers": trainers, "weight_bytes/relays": relays})
        logger.info(
            "Version %d of the weights: %d bytes from the trainers and %d from relays; %d tensors "
            "went straight into the model, and %d through its loader",
            *(version, trainers, relays, len(plan.direct), len(plan.whole)),
        )

    def finish_weight_update(self) -> None:
        # From here on vLLM may repack the parameters, or unmap them to sleep, so relaying ends.
        self._connection()[0].release()
        reload.finish_reload(self.model, self.model_config, self.device)
        if self.model is self._target and self._received:
            sample = _identity.sample(self.model)
            unchanged = [_identity.AS_LOADED] if sample == self._as_loaded else []
            _identity.labels = [self._received, sample, *unchanged]

    def shutdown(self) -> None:
        connected, self._connected = self._connected, None
        self._plans.clear()
        if connected:
            connected[0].close(0)


def _dtype(spec: TensorSpec) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, _DTYPES.get(spec.dtype, spec.dtype))
    return dtype


def _shape(spec: TensorSpec) -> tuple[int, ...]:
    """PyTorch counts 4-bit floats in pairs."""
    return (*spec.shape[:-1], spec.shape[-1] // 2) if spec.dtype in _DTYPES else spec.shape


def _make_plan(model: torch.nn.Module, specs: Mapping[str, TensorSpec]) -> _Plan:
    try:
        reload.check_plannable(model)
        metas = [ParamMeta(name, _dtype(spec), _shape(spec)) for name, spec in specs.items()]
        of_vllm = reload.plan_loads(model, metas)
    except RuntimeError as reason:
        logger.info("Every tensor goes through the model's loader: %s", reason)
        return _Plan(specs, {}, set(), list(specs), None)
    plan = _Plan(specs, {}, set(), [], of_vllm)
    for name, spec in specs.items():
        destinations = of_vllm.get_dest(name)
        shards = None if destinations is None else _shards(destinations, spec)
        if shards is None:
            plan.whole.append(name)
        elif shards:
            plan.direct[name] = shards
            plan.written.update(
                f"{it.module}.{it.tensor}".lstrip(".") for it in of_vllm.entries[name].writes
            )
    return plan


def _shards(destinations: list[tuple[Any, torch.Tensor]], spec: TensorSpec) -> list[Shard] | None:
    """`None` if a destination needs more than a floating-point cast, or is no view of its box."""
    shards, dtype = [], _dtype(spec)
    for box, tensor in destinations:
        can_cast = all(it.is_floating_point and it.itemsize > 1 for it in (dtype, tensor.dtype))
        if spec.dtype in _DTYPES or (tensor.dtype != dtype and not can_cast):
            return None
        try:
            view = tensor.view([stop - start for start, stop in box])
        except RuntimeError:
            return None
        shards.append(Shard(view, [start for start, _ in box]))
    return shards


def _batches(names: list[str], specs: Mapping[str, TensorSpec]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name in names:
        if batch and size + specs[name].nbytes > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(name)
        size += specs[name].nbytes
    if batch:
        yield batch
