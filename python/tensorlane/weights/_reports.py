"""What publishers and subscribers report."""

from dataclasses import dataclass

from .._values import TensorSpec


class Description(dict[str, TensorSpec]):
    """The dtype and global shape of each tensor of a version, by name."""

    version: int


@dataclass(frozen=True, slots=True)
class Progress:
    """How far an update has come."""

    version: int
    done: int
    """The bytes of `out` that are filled."""
    total: int
    """The bytes of `out`, with tied tensors counted once."""


@dataclass(frozen=True, slots=True)
class Stats:
    """Totals since a publisher or a subscriber was made."""

    from_trainers: int
    """Bytes of tensors and deltas that have come from trainer ranks."""
    from_relays: int
    """Those that have come from other readers."""
    saved: int
    """Bytes of `out` that did not have to travel, thanks to deltas, casts and ties."""
    sent: int
    """Bytes of tensors and deltas that readers have taken from here."""
    relays_replaced: int
    """Relays that failed, stalled, were slow or had changed their tensors."""
    plans: int
    """Plans that were made. An update with the same boxes as the last needs none."""
    planning_seconds: float
    """The time that they took."""
    snapshot_bytes: int
    """The memory that a publisher has for snapshots now."""
