"""What passes between the connector of an engine's scheduler and those of its workers."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)

from ._layout import Part


@dataclass
class Rank(KVConnectorHandshakeMetadata):
    """A worker, once it has its cache."""

    name: str
    address: str
    backends: list[str]
    parts: dict[str, Part]


@dataclass
class Publish:
    name: str
    blocks: list[list[int]]
    """By cache group."""


@dataclass
class Load:
    engine: str
    """The `text` of the prefill server's."""
    name: str
    blocks: dict[tuple[int, int], tuple[list[int], list[int]]]
    """By our cache group and theirs: which of the published blocks, and ours for those."""
    timeout: float


@dataclass
class Orders(KVConnectorMetadata):
    """One step's, by request id. Every worker reports the end of each once."""

    publish: dict[str, Publish] = field(default_factory=dict)
    load: dict[str, Load | None] = field(default_factory=dict)
    """`None` is to fail at once, which is the only way to fail a request."""
    is_idle: bool = False
    """Whether the engine is stepping only to hear of transfers."""
