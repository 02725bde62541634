"""The boxes that one rank has of a DTensor."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .._errors import InvalidArgument
from ._shard import Shard


class _Split(NamedTuple):
    """How one dimension of the mesh divides one axis of the tensor."""

    parts: int
    ours: int
    factor: int
    """1 for a `Shard`. A strided shard first makes so many pieces, and divides each of them."""


# Stretches of an axis, in the order in which a rank stores them.
_Runs = tuple[range, ...]


def expand(name: str, member: Any) -> Any:
    """This rank's shards of `member` if it is a DTensor, and otherwise `member`."""
    if not isinstance(member, DTensor):
        return member
    try:
        return _shards(member)
    except InvalidArgument as error:
        raise InvalidArgument(f'tensor "{name}": {error}') from None


def _shards(tensor: DTensor) -> list[Shard]:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return []
    splits: list[list[_Split]] = [[] for _ in shape]
    for placement, parts, ours in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if type(placement).__name__ in ("Shard", "_StridedShard"):
            split = _Split(parts, ours, getattr(placement, "split_factor", 1))
            splits[placement.dim].append(split)  # type: ignore[attr-defined]
        elif not placement.is_replicate():
            raise InvalidArgument(
                f"it is {placement!r}, so no rank has its values; redistribute it"
            )
    with torch.no_grad():
        local = tensor.to_local()
    if hasattr(local, "trigger_wait"):  # The result of a collective that may still be running.
        local = local.trigger_wait()
    axes = [_runs(*it) for it in zip(shape, map(tuple, splits), local.shape, strict=False)]
    if local.numel() == 0 and any(sum(map(len, runs)) == 0 for runs in axes):
        return [Shard(local.new_empty([0] * len(shape)), [0] * len(shape), shape)]
    if (expected := tuple(sum(map(len, runs)) for runs in axes)) != local.shape:
        raise InvalidArgument(
            f"its local shape is {tuple(local.shape)}, but {tensor.placements} of {shape} make it "
            f"{expected}; give `from_local` the global shape, or use a Shard"
        )
    if all(len(runs) == 1 for runs in axes):
        return [Shard(local, tuple(runs[0].start for runs in axes), shape)]
    return [
        Shard(local.detach()[index], offset, shape)
        for box in itertools.product(*map(_placed, axes))
        for index, offset in [tuple(zip(*box, strict=True))]
    ]


def _placed(runs: _Runs) -> list[tuple[slice, int]]:
    """Where each run is in the local tensor, and where it begins in the global one."""
    ends = itertools.accumulate(map(len, runs))
    return [(slice(end - len(run), end), run.start) for run, end in zip(runs, ends, strict=True)]


@functools.lru_cache(maxsize=4096)
def _runs(length: int, splits: tuple[_Split, ...], local_length: int) -> _Runs:
    """This rank's positions along an axis.

    FSDP2 divides what tensor parallelism has divided, and records that as a strided shard in front.
    Where the sizes are uneven, that is not quite what the placement itself defines.
    """
    nested = _in_nesting_order(splits)
    if nested is not None and sum(map(len, runs := _divide(length, nested))) == local_length:
        return runs
    return _divide(length, splits)


def _in_nesting_order(splits: tuple[_Split, ...]) -> tuple[_Split, ...] | None:
    """The splits as plain ones, outermost first, if each factor stands for later splits."""
    order: list[_Split] = []
    for split in reversed(splits):
        outer = [1, *itertools.accumulate((it.parts for it in order), lambda a, b: a * b)]
        if split.factor not in outer:
            return None
        order.insert(outer.index(split.factor), split._replace(factor=1))
    return tuple(order)


def _divide(length: int, splits: tuple[_Split, ...]) -> _Runs:
    runs: _Runs = (range(length),)
    for parts, ours, factor in splits:
        pieces = (_chunk(runs, factor, piece) for piece in range(factor))
        runs = tuple(run for piece in pieces for run in _chunk(piece, parts, ours))
    return runs


def _chunk(runs: _Runs, parts: int, ours: int) -> _Runs:
    """One part of the positions, as `torch.chunk` makes them: the last may be short or empty."""
    size = -(-sum(map(len, runs)) // parts)
    start, taken = size * ours, []
    for run in runs:
        taken.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return tuple(filter(None, taken))
