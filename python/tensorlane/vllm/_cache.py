"""One rank's cache, as the values that it publishes and the destinations that it loads into."""

import functools
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from .._errors import InvalidArgument
from .._native import Tensor, pages
from ._layout import HEAD_AXIS, Part, read_engine, shares
from ._messages import Load


class Place(NamedTuple):
    """A worker's place in its engine."""

    stage: int
    rank: int
    size: int


class _Piece(NamedTuple):
    """What one of their ranks has of one of our parts."""

    name: str
    groups: tuple[int, int]
    heads: tuple[slice, ...]
    """The index of their part, after the block."""
    view: torch.Tensor
    """Where that goes, with its axes in their order."""


class Cache:
    """A part travels with its axes in the order of prefill's memory, so pages are read whole."""

    def __init__(self, layers: Mapping[str, torch.Tensor], cache_config: Any, place: Place) -> None:
        self._place, self._salt = place, secrets.randbelow(1 << 16)
        self._views: dict[str, torch.Tensor] = {}
        self.parts: dict[str, Part] = {}
        for index in cache_config.transfer_group_ids:
            group = cache_config.kv_cache_groups[index]
            blocks = cache_config.pool_num_blocks(cache_config.block_pool_ids[index])
            for layer, spec in group.kv_cache_specs.items():
                for name, view in _components(layer, spec, layers[layer]):
                    view = self._views[name] = view.unflatten(0, (blocks, -1))
                    self.parts[name] = Part(
                        stage=place.stage,
                        group=index,
                        block_size=group.block_size,
                        dtype=_dtype(spec),
                        shape=[1, *view.shape[1:]],
                        order=[0, *sorted(range(1, view.ndim), key=view.stride, reverse=True)],
                        is_replicated=_is_replicated(spec),
                    )
        self._in_order = {
            name: it.permute(self.parts[name].order) for name, it in self._views.items()
        }
        self.is_on_host = all(it.is_cpu for it in self._views.values())
        self._pieces = functools.lru_cache(maxsize=256)(self._find_pieces)

    def allocations(self) -> list[torch.Tensor]:
        """Each block of memory that holds any of it."""
        storages = {it.untyped_storage().data_ptr(): it for it in self._views.values()}
        return [it.new_empty(0).set_(it.untyped_storage()) for it in storages.values()]

    def value(self, blocks: list[list[int]]) -> dict[str, Tensor]:
        """These blocks of each cache group."""
        return {
            name: pages(it, blocks[self.parts[name].group]) for name, it in self._in_order.items()
        }

    def fetches(self, load: Load) -> dict[str, tuple[dict[str, Any], dict[str, Tensor]]]:
        """For each worker that has something of ours: the `select` and the `out` of one fetch."""
        rows = {
            groups: (_as_index(theirs), ours)
            for groups, (theirs, ours) in load.blocks.items()
            if ours
        }
        fetches: dict[str, tuple[dict[str, Any], dict[str, Tensor]]] = {}
        for peer, piece in self._pieces(load.engine):
            if piece.groups in rows:
                (theirs, ours), (select, out) = (
                    rows[piece.groups],
                    fetches.setdefault(peer, ({}, {})),
                )
                select[piece.name], out[piece.name] = (
                    (theirs, *piece.heads),
                    pages(piece.view, ours),
                )
        return fetches

    def _find_pieces(self, text: str) -> list[tuple[str, _Piece]]:
        engine, (_, rank, size), pieces = read_engine(text), self._place, []
        for name, ours in self.parts.items():
            theirs = engine.parts[name]
            for share in shares(ours, rank, size, theirs, engine.size, self._salt):
                heads = (
                    share.theirs if it == HEAD_AXIS else slice(None) for it in theirs.order[1:]
                )
                view = self._views[name][:, :, share.ours].permute(theirs.order)
                piece = _Piece(name, (ours.group, theirs.group), tuple(heads), view)
                pieces.append((engine.stages[theirs.stage][share.rank][0], piece))
        return pieces


def _components(layer: str, spec: Any, cache: torch.Tensor) -> list[tuple[str, torch.Tensor]]:
    """The views of a layer's bytes whose second axis the ranks divide, each with its name."""
    if not spec.has_layer_views:
        raise InvalidArgument(f"TensorlaneConnector cannot move a {type(spec).__name__}")
    views = spec.slice_for_tp_transfer(cache.view(torch.uint8))
    return [(f"{layer}/{name}".rstrip("/"), view) for name, view in views.items()]


def _dtype(spec: Any) -> str:
    """A recurrent layer has one for each state, and a quantized one has a format too."""
    dtypes = getattr(spec, "dtypes", None) or [getattr(spec, "dtype", "bytes")]
    mode = getattr(spec, "kv_quant_mode", None)
    names = [*dtypes, mode and mode.name, getattr(spec, "cache_dtype_str", None)]
    return ", ".join(str(it).removeprefix("torch.") for it in names if it)


def _is_replicated(spec: Any) -> bool:
    return getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)


def _as_index(rows: list[int]) -> slice | list[int]:
    """`rows` rise."""
    return slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
