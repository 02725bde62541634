"""vLLM's interface of a KV connector, whose calls go to `Scheduler` or to `Transfers`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from .._errors import InvalidArgument
from ._messages import Orders, Rank
from ._metrics import Prometheus, Stats
from ._options import Options
from ._scheduler import Scheduler
from ._ticket import Signer
from ._transfers import Transfers

_Finished = tuple[bool, dict[str, Any] | None]


class TensorlaneConnector(KVConnectorBase_V1, SupportsHMA):
    """Disaggregated prefill: prefill publishes a request's blocks, and decode fetches its part."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        parallel = vllm_config.parallel_config
        if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
            raise InvalidArgument("TensorlaneConnector does not support context parallelism")
        options, signer = Options(self._kv_transfer_config.kv_connector_extra_config), Signer()
        self._is_scheduler = role == KVConnectorRole.SCHEDULER
        if self._is_scheduler:
            self._scheduler = Scheduler(vllm_config, kv_cache_config, options, signer)
        else:
            self._transfers = Transfers(vllm_config, kv_cache_config, options)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        # vLLM's growing cache has unmapped gaps, so neither a peer nor a card can map all of it.
        return KVCacheAccess.REGISTERS | KVCacheAccess.LEGACY_IPC

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        """Only a preference: each head's page is then one run, whichever rank wants it."""
        return (
            None
            if vllm_config.model_config is None or vllm_config.model_config.use_mla
            else "LBHNC"
        )

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(data=data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Prometheus:
        return Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> Stats | None:
        return None if self._is_scheduler else self._transfers.recorder.take()

    def shutdown(self) -> None:
        (self._scheduler if self._is_scheduler else self._transfers).close()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: Mapping[tuple[int, int], Rank]
    ) -> None:
        self._scheduler.set_ranks(metadata)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.begin(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.decode.may_load(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.decode.tokens_to_load(request, num_computed_tokens)
        return tokens, bool(tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(self._kv_cache_config.transfer_group_ids)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.take_orders(scheduler_output.total_num_scheduled_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        for request_id in connector_output.finished_recving or ():
            self._scheduler.decode.release(request_id)

    def request_finished(self, request: Any, block_ids: Sequence[int]) -> _Finished:
        return self._scheduler.finish(request, [block_ids])

    def request_finished_all_groups(
        self, request: Any, block_ids: Sequence[Sequence[int]]
    ) -> _Finished:
        return self._scheduler.finish(request, block_ids)

    # In each worker.

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def register_kv_caches(self, kv_caches: Mapping[str, torch.Tensor]) -> None:
        self._transfers.set_cache(kv_caches)

    def unregister_kv_caches(self) -> None:
        self._transfers.unregister()

    def restore_kv_caches(self) -> None:
        self._transfers.register()

    def get_handshake_metadata(self) -> Rank:
        return self._transfers.describe()

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        """This comes before the step's forward pass, for which decode should not have to wait."""
        super().bind_connector_metadata(connector_metadata)
        while connector_metadata.publish:
            self._transfers.publish(*connector_metadata.publish.popitem())

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        orders = self._get_connector_metadata()
        for request_id, order in orders.load.items():
            self._transfers.load(request_id, order)
        if orders.is_idle:
            self._transfers.rest()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._transfers.results(finished_req_ids)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        """Decode reads the cache where it is."""

    def wait_for_save(self) -> None:
        """Nothing is saved."""
