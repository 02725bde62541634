"""The connector in each of an engine's workers: it publishes blocks, and loads them."""

import contextlib
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from .._errors import Error, FailedPrecondition
from .._native import Handle, Publication, Tensor
from . import _identity
from ._cache import Cache, Place
from ._layout import read_engine
from ._messages import Load, Publish, Rank
from ._metrics import Recorder
from ._options import Options, logger

# vLLM hands a connector only blocks on which no work is queued, so no stream has to be waited for.
_NO_STREAM = -1
# The longest that a new request waits for an idle engine to notice it.
_REST = 0.01
# The member of a publication that says which weights made it. No layer has such a name.
_WEIGHTS = "the weights"


@dataclass
class _Loading:
    began: float
    outcome: str = "done"
    handles: list[Handle[Any]] = field(default_factory=list)

    def stop(self, outcome: str) -> None:
        if self.outcome == "done":
            self.outcome = outcome
        for handle in self.handles:
            handle.cancel()


class Transfers:
    def __init__(self, config: Any, cache_config: Any, options: Options) -> None:
        self._config, self._cache_config, self._lease = config, cache_config, options.lease
        parallel, tp = config.parallel_config, get_tp_group()
        self._place = place = Place(get_pp_group().rank_in_group, tp.rank_in_group, tp.world_size)
        index = (
            parallel.data_parallel_index * parallel.world_size
            + place.stage * place.size
            + place.rank
        )
        self._directory = options.start_rank(index)
        self._worker = self._directory.worker
        self._registered: list[Tensor] = []
        self._published: dict[str, Publication] = {}
        self._loading: dict[str, _Loading] = {}
        self.recorder = Recorder(self._worker)

    def set_cache(self, layers: Mapping[str, torch.Tensor]) -> None:
        self._cache = Cache(layers, self._cache_config, self._place)
        self.register()

    def register(self) -> None:
        self._registered = [self._worker.register(it) for it in self._cache.allocations()]

    def unregister(self) -> None:
        self._registered = []

    def describe(self) -> Rank:
        backends = [it.get_name() for it in get_current_attn_backends(self._config)]
        return Rank(self._worker.name, self._worker.address, backends, self._cache.parts)

    def publish(self, request_id: str, order: Publish) -> None:
        value = {**self._cache.value(order.blocks), _WEIGHTS: _identity.labels}
        self._published[request_id] = self._worker.publish(
            order.name, value, readers=1, lease=self._lease, stream=_NO_STREAM
        )

    def load(self, request_id: str, order: Load | None) -> None:
        loading = self._loading[request_id] = _Loading(time.monotonic())
        if order is None:
            return loading.stop("refused")
        self._directory.learn(read_engine(order.engine).workers)
        try:
            for peer, (select, out) in self._cache.fetches(order).items():
                # It may have to wait, since prefill publishes a step after it has replied.
                handle = self._worker.start_fetch(
                    peer,
                    order.name,
                    0,
                    select | {_WEIGHTS: None},
                    out,
                    None,
                    order.timeout,
                    release=False,
                    stream=_NO_STREAM,
                )
                loading.handles.append(handle)
        except Error as error:
            self._fail(request_id, error)

    def rest(self) -> None:
        """Waits a moment for the oldest transfer, if this host's cores have to copy it.

        An idle engine otherwise steps every millisecond, and takes much of a core from the copy.
        """
        handles = (handle for it in self._loading.values() for handle in it.handles)
        oldest = (
            next(handles, None) if self._loading else next(iter(self._published.values()), None)
        )
        if oldest is not None and self._cache.is_on_host:
            with contextlib.suppress(Error):
                oldest.wait(_REST)

    def _fail(self, request_id: str, error: Error) -> None:
        loading = self._loading[request_id]
        if loading.outcome == "done":
            logger.error(
                "The cache of request %r is not loaded: %s",
                request_id,
                self._directory.explain(error),
            )
        loading.stop("failed")

    def results(self, finished: Iterable[str]) -> Any:
        """What has ended since the last call. Loads of `finished` requests are cancelled."""
        for request_id in self._loading.keys() & finished:
            self._loading[request_id].stop("aborted")
        results = KVConnectorTransferResults()
        for request_id, loading in list(self._loading.items()):
            for handle in [it for it in loading.handles if it.done()]:
                loading.handles.remove(handle)
                try:
                    _check_weights(handle.wait()[_WEIGHTS])
                except Error as error:
                    self._fail(request_id, error)
            # vLLM reuses the blocks once it hears of this, and only a handle that is done has
            # stopped writing to them.
            if not loading.handles:
                del self._loading[request_id]
                self.recorder.load_ended(loading.outcome, time.monotonic() - loading.began)
                results.finished_recving.add(request_id)
                if loading.outcome != "done":
                    results.failed_recving.add(request_id)
        for request_id, ending in [
            (key, why) for key, it in self._published.items() if (why := it.ended)
        ]:
            del self._published[request_id]
            self.recorder.publication_ended(ending)
            results.finished_sending.add(request_id)
            if ending == "expired" and self._place[:2] == (0, 0):
                logger.warning("No decode server came for the cache of request %r", request_id)
        return results

    def close(self) -> None:
        self._worker.close(0)


def _check_weights(theirs: list[str]) -> None:
    if set(theirs).isdisjoint(ours := _identity.labels):
        raise FailedPrecondition(
            f"the prefill server differs: the weights are {theirs[0]} there and {ours[0]} here"
        )
