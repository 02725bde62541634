"""A box of a global tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False)
class Shard:
    """A box of a global tensor."""

    tensor: Any
    """Its elements: any array or view of one, with as many axes as the global tensor."""
    offset: Sequence[int]
    """Where its first element is in the global tensor."""
    shape: Sequence[int] | None = None
    """The shape of the global tensor. A publisher must give it, and a reader has it checked."""
