"""The connector in an engine's scheduler."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import vllm
from vllm.distributed.kv_transfer.kv_connector.utils import MROPE_POSITION_DELTA_KEY

from ._decode import Decode
from ._layout import Engine
from ._leases import Leases
from ._messages import Orders, Rank
from ._options import Options
from ._prefill import Prefill
from ._ticket import FIELD, Signer


class Scheduler:
    def __init__(self, config: Any, cache_config: Any, options: Options, signer: Signer) -> None:
        roles = config.kv_transfer_config
        self._facts, self._signer = _facts(config, options), signer
        self._leases = Leases(options.start_scheduler()) if roles.is_kv_consumer else None
        self._prefill = (
            Prefill(config, cache_config, options.lease) if roles.is_kv_producer else None
        )
        self.decode = Decode(config, cache_config, signer, self._leases)
        self._orders, self._was_empty = Orders(), True

    def set_ranks(self, ranks: Mapping[tuple[int, int], Rank]) -> None:
        """The workers, by pipeline stage and tensor-parallel rank."""
        stages: dict[int, list[tuple[str, str]]] = {}
        for (stage, _), rank in sorted(ranks.items()):
            stages.setdefault(stage, []).append((rank.name, rank.address))
        backends = ", ".join(sorted({name for it in ranks.values() for name in it.backends}))
        parts = {name: part for rank in ranks.values() for name, part in rank.parts.items()}
        self._engine = Engine(
            self._facts | {"the attention backend": backends}, list(stages.values()), parts
        )

    def begin(self, request: Any) -> None:
        # `vllm_xargs` lets a client put anything there, and the scheduler would trip over it.
        if not isinstance(request.kv_transfer_params, dict):
            request.kv_transfer_params = None
            return
        # The workers would shift the prompt's positions by it, in blocks that others share. A
        # server that has the prompt's images works it out for itself.
        request.kv_transfer_params.pop(MROPE_POSITION_DELTA_KEY, None)
        if request.kv_transfer_params.get("do_remote_decode") and self._prefill:
            self._prefill.begin(request)
        if request.kv_transfer_params.get("do_remote_prefill"):
            self.decode.begin(request, self._engine)

    def allocated(self, request: Any, blocks: Any, external: int) -> None:
        self._orders.load |= self.decode.allocated(request, blocks, external, self._engine)

    def finish(
        self, request: Any, tables: Sequence[Sequence[int]]
    ) -> tuple[bool, dict[str, Any] | None]:
        """Whether to keep the request's blocks, and the `kv_transfer_params` of its reply."""
        self.decode.finish(request)
        params: dict[str, Any] = {"do_remote_prefill": False, "do_remote_decode": False}
        if kept := self._prefill and self._prefill.finish(request, tables, self._engine):
            ticket, publish = kept
            if publish:
                self._orders.publish[request.request_id] = publish
            return publish is not None, params | {
                "do_remote_prefill": True,
                FIELD: self._signer.write(ticket),
            }
        # A proxy that is told nothing may pass its own parameters on to decode.
        return False, params if (request.kv_transfer_params or {}).get("do_remote_decode") else None

    def take_orders(self, tokens: int) -> Orders:
        """For a step that computes so many tokens."""
        orders, self._orders = self._orders, Orders()
        if self._leases:
            self._leases.record_step()
        # The step before may still be running.
        orders.is_idle, self._was_empty = self._was_empty and not tokens, not tokens
        return orders

    def close(self) -> None:
        if self._leases:
            self._leases.close()


def _facts(config: Any, options: Options) -> dict[str, str]:
    """What decides the contents of a cache, beyond its shape."""
    model, speculation = config.model_config, config.speculative_config
    cache_dtype = config.cache_config.cache_dtype
    text = model.hf_text_config
    facts = {
        "vLLM's version": vllm.__version__,
        "the model": options.model_id or model.model.rstrip("/"),
        "the revision": None if options.model_id else model.revision,
        "the architecture": model.architectures,
        "the dtype": str(model.dtype).removeprefix("torch."),
        "the cache's dtype": cache_dtype,
        "the quantization": model.quantization,
        "the number of layers": model.get_total_num_hidden_layers(),
        "the number of KV heads": model.get_total_num_kv_heads(),
        "the hidden size": model.get_hidden_size(),
        "the position encoding": getattr(text, "rope_parameters", None),
        "the sliding window": getattr(text, "sliding_window", None),
        "hf_overrides": model.hf_overrides if isinstance(model.hf_overrides, dict) else None,
        "the speculative method": speculation and speculation.method,
    }
    return {name: json.dumps(it, sort_keys=True, default=str) for name, it in facts.items()}
