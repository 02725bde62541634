"""What an engine's cache is made of, whether two engines agree, and which rank has which heads."""

import base64
import functools
import itertools
import json
import zlib
from dataclasses import dataclass
from typing import NamedTuple

# The axes of a part: the block, the kernel's blocks within that, the head, and then the rest.
HEAD_AXIS = 2


class Refusal(Exception):
    """Why a request's cache cannot be loaded."""


class Part(NamedTuple):
    """The cache of one layer, or one component of it, as each rank of a stage has it."""

    stage: int
    group: int
    block_size: int
    dtype: str
    shape: list[int]
    """In bytes, and with one block."""
    order: list[int]
    """The axes, from the outermost in memory. The block stays first."""
    is_replicated: bool
    """Whether every rank has all of it."""

    @property
    def heads(self) -> int:
        return self.shape[HEAD_AXIS]


@dataclass(frozen=True, eq=False)
class Engine:
    """All that a decode server needs to know of a prefill server."""

    facts: dict[str, str]
    """What must be the same on both."""
    stages: list[list[tuple[str, str]]]
    """The name and address of each worker, by pipeline stage and tensor-parallel rank."""
    parts: dict[str, Part]

    @property
    def size(self) -> int:
        """The tensor parallelism."""
        return len(self.stages[0])

    @functools.cached_property
    def workers(self) -> dict[str, str]:
        return dict(itertools.chain(*self.stages))

    @functools.cached_property
    def text(self) -> str:
        packed = zlib.compress(json.dumps([self.facts, self.stages, self.parts]).encode())
        return base64.urlsafe_b64encode(packed).decode()


@functools.lru_cache(maxsize=256)
def read_engine(text: str) -> Engine:
    """The engine with this `text`, which must come from a holder of the secret."""
    facts, stages, parts = json.loads(zlib.decompress(base64.urlsafe_b64decode(text)))
    return Engine(facts, stages, {name: Part(*part) for name, part in parts.items()})


@functools.lru_cache(maxsize=256)
def mismatch(ours: Engine, theirs: Engine) -> str | None:
    """How the cache of `theirs` differs from one that `ours` can load, if it does."""
    names = ours.facts | theirs.facts
    pairs = [(name, theirs.facts.get(name), ours.facts.get(name)) for name in names]
    differences = [
        f"{name} is {there} there and {here} here" for name, there, here in pairs if there != here
    ]
    if differences:
        return "; ".join(differences)
    for name, part in ours.parts.items():
        if (other := theirs.parts.get(name)) is None:
            return f"it has no cache for {name}"
        if part.dtype != other.dtype:
            return f"the dtype of {name} is {other.dtype} there and {part.dtype} here"
        if part.block_size != other.block_size:
            return f"the block size is {other.block_size} there and {part.block_size} here"
        if not _can_pair(part, ours.size, other, theirs.size):
            return (
                f"a page of {name} is {other.shape[1:]} on each of {theirs.size} ranks there, and "
                f"{part.shape[1:]} on each of {ours.size} here"
            )
    return None


def _can_pair(ours: Part, our_size: int, theirs: Part, their_size: int) -> bool:
    rest = [it.shape[:HEAD_AXIS] + it.shape[HEAD_AXIS + 1 :] for it in (ours, theirs)]
    if rest[0] != rest[1] or ours.is_replicated:
        return ours.shape == theirs.shape
    here, there = ours.heads * our_size, theirs.heads * their_size
    return here == there or (ours if here > there else theirs).heads == 1


class Share(NamedTuple):
    """Heads that one of their ranks has for one of ours."""

    rank: int
    theirs: slice
    ours: slice


def shares(
    ours: Part, rank: int, size: int, theirs: Part, their_size: int, salt: int
) -> list[Share]:
    """Where our `rank` of `size` gets its heads. Among ranks with the same, `salt` chooses.

    A side with more ranks than heads has one on each, and neighbouring ranks repeat it.
    """
    if ours.is_replicated:
        return [
            Share((rank + salt * size) % their_size, slice(0, ours.heads), slice(0, ours.heads))
        ]
    here, there = ours.heads * size, theirs.heads * their_size

    def source(head: int) -> int:
        first, end = head * there // here, (head + 1) * there // here
        return first + salt % max(end - first, 1)

    sources = [source(rank * ours.heads + head) for head in range(ours.heads)]
    found, done = [], 0
    for their_rank, run in itertools.groupby(sources, lambda it: it // theirs.heads):
        heads = [it % theirs.heads for it in run]
        found.append(
            Share(their_rank, slice(heads[0], heads[-1] + 1), slice(done, done + len(heads)))
        )
        done += len(heads)
    return found
