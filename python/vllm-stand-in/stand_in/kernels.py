"""The kernels of the model runner, for greedy decoding without speculation, and two of models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def kernel(function: Callable[..., Any]) -> None:
    setattr(torch.ops._C, function.__name__, function)


def spans(slots: Tensor, starts: Tensor) -> list[tuple[int, int, int]]:
    """Each request's slot, and where its tokens begin and end in the batch."""
    bounds = starts.tolist()
    return [(slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(slots.tolist())]


for name in ("init_cpu_memory_env", "get_scheduler_metadata", "gelu_new"):
    setattr(torch.ops._C, name, lambda *_arguments, **_keywords: None)


@kernel
def gather_block_table_cpu(
    table: Tensor, out: Tensor, slots: Tensor, counts: Tensor, _rows: int
) -> None:
    for row, slot in enumerate(slots.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@kernel
def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    size: int,
    enabled: bool,
    pad: int,
) -> None:
    out.fill_(pad)
    for slot, a, b in spans(slots, starts) if enabled else ():
        out[a:b] = table[slot][positions[a:b] // size].long() * size + positions[a:b] % size


@kernel
def prepare_prefill_inputs_cpu(
    ids: Tensor,
    _next: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    prompt: Tensor,
    done: Tensor,
) -> None:
    for slot, a, b in spans(slots, starts):
        if done[slot] < prompt[slot]:
            ids[a:b] = tokens[slot, done[slot] : done[slot] + b - a]


@kernel
def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, done: Tensor, positions: Tensor, lengths: Tensor
) -> None:
    lengths.zero_()
    for row, (slot, a, b) in enumerate(spans(slots, starts)):
        lengths[row] = done[slot] + b - a
        positions[a:b] = done[slot] + torch.arange(b - a)


@kernel
def combine_sampled_and_draft_tokens_cpu(
    ids: Tensor,
    slots: Tensor,
    last: Tensor,
    starts: Tensor,
    lengths: Tensor,
    prompt: Tensor,
    *_drafts: Any,
) -> Tensor:
    for row, (slot, _, b) in enumerate(spans(slots, starts)):
        if lengths[row] > prompt[slot]:
            ids[b - 1] = int(last[slot])
    return starts[1 : len(slots) + 1].long() - 1


@kernel
def post_update_cpu(
    slots: Tensor,
    done: Tensor,
    last: Tensor,
    bins: Tensor | None,
    sampled: Tensor,
    counts: Tensor,
    rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    total: Tensor,
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        for token in sampled[row, : counts[row]].tolist():
            last[slot] = tokens[slot, total[slot]] = token
            total[slot] += 1
            if bins is not None:
                bins[slot, token] += 1
        if starts is not None:
            done[slot] += starts[row + 1] - starts[row]
        done[slot] -= rejected[row]


@kernel
def gumbel_sample_cpu(logits: Tensor, *_randomness: Any) -> Tensor:
    return logits.argmax(-1)


@kernel
def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, table: Tensor, lengths: Tensor
) -> None:
    for row, length in enumerate(lengths.tolist()):
        latents = cache[table[row, : -(-length // 16)]].reshape(-1, cache.shape[-1])[:length]
        out[row] = (scale * query[row] @ latents.T).softmax(-1) @ latents[:, : out.shape[-1]]


@kernel
def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    _bias: None,
    _activation: None,
    slots: Tensor,
    *_rest: Any,
) -> Tensor:
    inputs = torch.cat([states[slots].to(x.dtype), x[..., None]], -1)
    states[slots] = inputs[..., 1:].to(states.dtype)
    return (inputs * weight).sum(-1)
