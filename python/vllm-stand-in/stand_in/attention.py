"""Paged attention over the cache as the CUDA backends see it: [block, head, token, key + value]."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl


class Impl(CPUAttentionBackendImpl):
    def do_kv_cache_update(
        self, _layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor
    ) -> None:
        size, live = cache.shape[2], slots >= 0
        both = torch.cat([key, value], -1)[: len(slots)]
        cache[slots[live] // size, :, slots[live] % size] = both[live]

    def forward(
        self,
        _layer: Any,
        query: Tensor,
        _key: Tensor,
        _value: Tensor,
        cache: Tensor,
        meta: Any,
        output: Tensor,
        **_scales: Any,
    ) -> Tensor:
        if meta is None:
            return output
        starts = meta.query_start_loc.tolist()
        for row, length in enumerate(meta.seq_lens.tolist()):
            a, b = starts[row : row + 2]
            window = self.sliding_window if self.sliding_window > 0 else length
            # What is before the window may be in no block at all.
            first, ours = (
                max(length - (b - a) - window + 1, 0),
                torch.arange(length - (b - a), length),
            )
            blocks = meta.block_table[row, : -(-length // cache.shape[2])]
            seen = cache[blocks].transpose(0, 1).flatten(1, 2)[None, :, first:length]
            key, value = seen.chunk(2, -1)
            behind = ours[:, None] - torch.arange(first, length)
            mixed = torch.nn.functional.scaled_dot_product_attention(
                query[a:b].transpose(0, 1)[None],
                key,
                value,
                attn_mask=(behind >= 0) & (behind < window),
                scale=self.scale,
                enable_gqa=True,
            )
            output[a:b] = mixed[0].transpose(0, 1).reshape(output[a:b].shape)
        return output


class Backend(CPUAttentionBackend):
    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_supported_kernel_block_sizes(*_arguments: Any, **_keywords: Any) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> None:
        """Any."""
