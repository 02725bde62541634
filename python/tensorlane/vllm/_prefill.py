"""The scheduler's part in prefill: keeping a finished request's blocks, and issuing its ticket."""

import secrets
import time
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from typing import Any

from vllm.v1.request import RequestStatus

from . import _groups
from ._layout import Engine
from ._messages import Publish
from ._samples import sample_of
from ._ticket import Ticket, digest

_COMPLETE = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
_MAX_SHARED = 1024


class Prefill:
    def __init__(self, config: Any, cache_config: Any, lease: float) -> None:
        self._config, self._cache_config, self._lease = config, cache_config, lease
        self._held_back = _groups.held_back(config, cache_config)
        self._wanted: set[str] = set()
        # A reply has the parameters of only one sample, so all get the first's. By their request.
        self._shared: OrderedDict[str, Ticket] = OrderedDict()

    def begin(self, request: Any) -> None:
        """A new request asks for its cache to be kept."""
        # Decode would load nothing for the first, and there is nothing to load for the last.
        if (
            request.skip_reading_external_kv
            or request.resumable
            or request.num_prompt_tokens <= self._held_back
        ):
            return
        # One that loads its cache has that for just the tokens that would be left.
        if self._held_back and request.kv_transfer_params.get("do_remote_prefill"):
            return
        self._wanted.add(request.request_id)
        if self._held_back:
            self._shorten(request, request.num_prompt_tokens - self._held_back)

    def _shorten(self, request: Any, tokens: int) -> None:
        for ids in request.prompt_token_ids, request._all_token_ids:
            if ids is not None:
                del ids[tokens:]
        if request.prompt_embeds is not None:
            request.prompt_embeds = request.prompt_embeds[:tokens]
        if request.prompt_is_token_ids is not None:
            request.prompt_is_token_ids = request.prompt_is_token_ids[:tokens]
        # A second step would move the state past the prompt.
        request.num_prompt_tokens, request.max_tokens = tokens, 1
        request.truncate_block_hashes(
            self._cache_config.hash_block_size, self._config.num_hash_lookahead_tokens
        )

    def finish(
        self, request: Any, tables: Sequence[Sequence[int]], engine: Engine
    ) -> tuple[Ticket, Publish | None] | None:
        """What to tell decode, and the workers too if this request's blocks are to be kept."""
        if request.request_id not in self._wanted:
            return None
        self._wanted.remove(request.request_id)
        tokens = request.num_prompt_tokens
        if request.status not in _COMPLETE or request.num_computed_tokens < tokens:
            return None
        prompt, sample = digest(request, tokens), sample_of(request)
        if (shared := sample and self._shared.get(sample[0])) and shared.prompt == prompt:
            return shared, None
        groups = zip(self._cache_config.kv_cache_groups, tables, strict=True)
        kept = [_groups.in_use(group, table, tokens) for group, table in groups]
        name, positions = f"kv/{secrets.token_hex(16)}", [_ranges(it) for it in kept]
        ticket = Ticket(engine, name, tokens, prompt, positions, self._lease, time.time())
        if sample:
            self._shared[sample[0]] = ticket
            if len(self._shared) > _MAX_SHARED:
                self._shared.popitem(last=False)
        return ticket, Publish(name, [list(it.values()) for it in kept])


def _ranges(positions: Iterable[int]) -> list[tuple[int, int]]:
    ranges: list[tuple[int, int]] = []
    for position in positions:
        start = ranges.pop()[0] if ranges and ranges[-1][1] == position else position
        ranges.append((start, position + 1))
    return ranges
