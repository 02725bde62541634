"""Which of a request's blocks hold the state of its first tokens, in each kind of cache group."""

from collections.abc import Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import clip_ssm_state_blocks
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

_NULL_BLOCK = 0


def held_back(config: Any, cache_config: Any) -> int:
    """How many of a prompt's last tokens prefill leaves to decode.

    Decode always computes the last one. A recurrent state cannot go back to before it, and a
    sliding window may have let go of a block that it needs. Speculation may need more.
    """
    keeps_all = all(it.manager_cls is FullAttentionManager for it in cache_config.transfer_groups)
    return max(int(not keeps_all), int(config.num_reprefillable_tokens))


def is_recurrent(group: Any) -> bool:
    return issubclass(group.manager_cls, MambaManager)


def in_use(group: Any, table: Sequence[int], tokens: int) -> dict[int, int]:
    """The blocks of a group's block table that hold the first `tokens`, by their positions.

    A recurrent state is at position 0, wherever in the table it is.
    """
    if not group.enable_kv_transfer:
        return {}
    if is_recurrent(group):
        table = clip_ssm_state_blocks(
            list(table), group.manager_config.params.num_speculative_blocks
        )
    table = table[: -(-tokens // group.block_size)]
    return {position: block for position, block in enumerate(table) if block != _NULL_BLOCK}
