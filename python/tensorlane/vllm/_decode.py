"""The scheduler's part in decode: checking a request's ticket, and deciding what to load."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from . import _groups
from ._layout import Engine, Refusal, mismatch
from ._leases import Leases
from ._messages import Load
from ._options import logger
from ._samples import are_spread, sample_of
from ._ticket import FIELD, Signer, Ticket, digest

_MAX_SEEN = 1 << 14
# The least time for a load. It only matters if prefill is alive, and its engine has stopped.
_MIN_TIMEOUT = 60


@dataclass
class _Waiting:
    """A request that has no blocks yet."""

    ticket: Ticket | None = None
    """`None` if it is refused, or follows."""
    leader: str | None = None
    """The request that had its ticket first, as the first of `n` samples does."""
    computed: int = 0


class Decode:
    def __init__(
        self, config: Any, cache_config: Any, signer: Signer, leases: Leases | None
    ) -> None:
        """Without `leases`, this server loads nothing, and refuses every ticket."""
        self._groups, self._signer, self._leases = cache_config.kv_cache_groups, signer, leases
        self._held_back = _groups.held_back(config, cache_config)
        self._samples_are_spread = are_spread(config)
        self._waiting: dict[str, _Waiting] = {}
        # Until their blocks are in the prefix cache.
        self._loading: set[str] = set()
        # By publication: the first request that had its ticket and its prompt, if any has.
        self._seen: OrderedDict[str, str | None] = OrderedDict()

    def begin(self, request: Any, engine: Engine) -> None:
        """A new request says that its cache is at a prefill server."""
        try:
            self._waiting[request.request_id] = self._admit(request, engine)
        except Refusal as refusal:
            self._waiting[request.request_id] = _Waiting()
            if not request.abort_immediately:
                self._refuse(request, refusal)
        if len(self._seen) > _MAX_SEEN:
            self._seen.popitem(last=False)

    def _admit(self, request: Any, engine: Engine) -> _Waiting:
        if self._leases is None:
            raise Refusal("this server's kv_role is kv_producer")
        ticket = self._signer.read(request.kv_transfer_params.get(FIELD))
        if request.abort_immediately:
            # It has no prompt: vLLM only passes on the parameters of a request that it has answered
            # with an error. If that request came here, what became of the blocks is settled.
            if ticket.name not in self._seen:
                self._leases.hold(request.request_id, ticket)
                self._seen[ticket.name] = request.request_id
            return _Waiting()
        leader = self._seen.setdefault(ticket.name)
        if ticket.prompt != digest(request, min(ticket.tokens, request.num_prompt_tokens)):
            raise Refusal("its kv_transfer_params are for another prompt")
        if leader is not None:
            return _Waiting(leader=leader)
        if self._samples_are_spread and (sample := sample_of(request)) and sample[1] > 0:
            # With data parallelism the first is at another engine, which will free the blocks.
            return _Waiting(leader=f"0_{sample[0]}")
        self._leases.hold(request.request_id, ticket)
        if difference := mismatch(engine, ticket.engine):
            raise Refusal(f"the prefill server differs: {difference}")
        if ticket.tokens + self._held_back > request.num_prompt_tokens:
            raise Refusal("the prefill server has computed tokens that this one must compute")
        self._seen[ticket.name] = request.request_id
        return _Waiting(ticket)

    def _refuse(self, request: Any, refusal: Refusal) -> None:
        logger.error("The cache of request %r is refused: %s", request.request_id, refusal)
        self.release(request.request_id)

    def may_load(self, request: Any) -> bool:
        waiting = self._waiting.get(request.request_id)
        return waiting is not None and waiting.leader is None

    def tokens_to_load(self, request: Any, computed: int) -> int | None:
        """`None` is to be asked again."""
        if (waiting := self._waiting.get(request.request_id)) is None:
            return 0
        # Then the prefix cache has what the leader has loaded.
        if waiting.leader is not None:
            return None if waiting.leader in self._waiting or waiting.leader in self._loading else 0
        waiting.computed = computed
        # Only a load can fail a request, so one that is refused has one.
        tokens: int = waiting.ticket.tokens if waiting.ticket else request.num_tokens
        return max(tokens - computed, 0)

    def allocated(
        self, request: Any, blocks: Any, external: int, engine: Engine
    ) -> dict[str, Load | None]:
        """The order for the workers, if the request is now waiting for one."""
        self._loading.discard(request.request_id)
        if (waiting := self._waiting.pop(request.request_id, None)) is None:
            return {}
        request.kv_transfer_params["do_remote_prefill"] = False
        if external == 0:
            self.release(request.request_id)
            return {}
        self._loading.add(request.request_id)
        load = None
        try:
            if waiting.ticket:
                tokens = range(waiting.computed, waiting.computed + external)
                load = self._plan(waiting.ticket, blocks.blocks, tokens, engine)
        except Refusal as refusal:
            self._refuse(request, refusal)
        return {request.request_id: load}

    def _plan(self, ticket: Ticket, tables: Any, tokens: range, engine: Engine) -> Load:
        blocks = {}
        for ours, theirs in {
            (it.group, ticket.engine.parts[name].group) for name, it in engine.parts.items()
        }:
            group, table = self._groups[ours], tables[ours]
            wanted = _groups.in_use(group, [it.block_id for it in table], tokens.stop)
            if not _groups.is_recurrent(group):
                # What the prefix cache has is shared with other requests, and is never written.
                first = tokens.start // group.block_size if group.prefix_cacheable else 0
                wanted = {
                    at: it
                    for at, it in wanted.items()
                    if at >= first and table[at].block_hash is None
                }
            elif tokens.stop != ticket.tokens:
                raise Refusal(
                    f"its recurrent state is after {ticket.tokens} tokens, not {tokens.stop}"
                )
            positions = itertools.chain(*itertools.starmap(range, ticket.positions[theirs]))
            published = {position: index for index, position in enumerate(positions)}
            if missing := wanted.keys() - published.keys():
                raise Refusal(f"the prefill server has not kept its block {min(missing)}")
            blocks[ours, theirs] = [published[it] for it in wanted], list(wanted.values())
        return Load(ticket.engine.text, ticket.name, blocks, max(ticket.lease, _MIN_TIMEOUT))

    def release(self, request_id: str) -> None:
        """The request has no more use for prefill's blocks."""
        if self._leases:
            self._leases.release(request_id)

    def finish(self, request: Any) -> None:
        self._waiting.pop(request.request_id, None)
        self._loading.discard(request.request_id)
        self.release(request.request_id)
