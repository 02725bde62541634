"""A trainer rank."""

from collections.abc import Mapping
from typing import Any

from .. import _native
from .._errors import InvalidArgument
from .._frameworks import dtype_name
from .._worker import Worker
from ._arguments import members, number, optional_number
from ._participant import Participant


class Publisher(Participant[_native.Publisher]):
    """One rank of a trainer. It publishes its own shards of each version, and serves them.

    Args:
        worker: This rank's worker. Readers dial its address.
        name: The name of the weights.
        root: The worker of rank 0, which keeps the directory. The other ranks need it as a peer.
        rank: This rank, of `size`.
        dtype: The type to publish floating-point tensors as.
        keep: How many versions it holds.
        delta: Whether a reader that has a version still held gets only the elements that differ.

    It lasts until it is closed, its worker is, or the worker gets another for this name and rank.
    A new one for rank 0 begins a new run, whose versions may start anywhere.
    """

    def __init__(
        self,
        worker: Worker,
        name: str,
        root: str = "trainer",
        rank: int = 0,
        size: int = 1,
        dtype: object = None,
        keep: int = 2,
        delta: bool = False,
    ) -> None:
        place = number(rank, "rank", 32), number(size, "size", 32)
        try:
            dtype = None if dtype is None else dtype_name(dtype)
        except TypeError as cause:
            raise InvalidArgument(f"`dtype`: {cause}") from None
        keep = number(keep, "keep", 32)
        native = _native.Publisher(worker, name, root, place, dtype, keep, bool(delta))
        super().__init__(worker, native, f"{name!r}, rank {rank} of {size}", (name, place[0]))

    def publish(
        self, state: Mapping[str, Any], version: int, copy: bool = True, *, stream: object = None
    ) -> None:
        """Publishes this rank's part of `version`, which must be above the last.

        `state` maps names to tensors, DTensors, `Shard`s or lists of `Shard`s. A plain tensor is
        all of its global tensor. Readers see the version once every rank has published it.

        It takes a snapshot, so `state` may change when this returns. With `copy=False` readers read
        `state` itself: leave it unchanged until `retire` has returned.

        With `keep` versions held, it first retires the oldest, and reuses its memory.
        """
        self._native.publish(
            members(state, "state"), number(version, "version"), bool(copy), stream
        )

    def retire(self, version: int | None = None) -> None:
        """Makes `version`, or all so far, `NotFound`. Nothing reads its memory afterwards.

        Readers that are updating to it may finish within the worker's `linger` time.
        """
        self._native.retire(optional_number(version, "version"))
