"""What prefill tells decode of a request, by way of a proxy and perhaps of the client.

Any client of the API can write `kv_transfer_params`. So all that decode acts on is one string,
which prefill has signed with the shared secret, and which names the prompt that it is for.
"""

import base64
import hashlib
import hmac
import json
import time
from typing import Any, NamedTuple

import numpy as np
from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

from .. import _native
from .._errors import InvalidArgument
from ._layout import Engine, Refusal, read_engine

FIELD = "tensorlane"
_MAX_LENGTH = 1 << 20
# Beyond its lease, for clocks that differ. After that, its addresses may be somebody else's.
_MAX_AGE = 600


class Ticket(NamedTuple):
    engine: Engine
    name: str
    """What each of the engine's workers publishes."""
    tokens: int
    prompt: str
    """The digest of that many tokens."""
    positions: list[list[tuple[int, int]]]
    """For each cache group, the ranges of the request's block table that are published."""
    lease: float
    issued: float


def digest(request: Any, tokens: int) -> str:
    """Of all that the cache of a request's first tokens depends on, such as images and salt."""
    extras, _ = generate_block_hash_extra_keys(request, 0, tokens, 0)
    ids = np.asarray(request.all_token_ids[:tokens], "<i8")
    return hashlib.sha256(ids.tobytes() + repr(extras).encode()).hexdigest()


class Signer:
    def __init__(self) -> None:
        # The purpose names the ticket's format, so that no release misreads another's.
        key = _native.derive_key("tensorlane 1 vLLM ticket")
        if key is None:
            raise InvalidArgument(
                "TensorlaneConnector needs the same TENSORLANE_SECRET on every server; "
                "make one with `openssl rand -hex 16`"
            )
        self._key = key

    def _signature(self, text: str) -> str:
        return hmac.new(self._key, text.encode(), "sha256").hexdigest()

    def write(self, ticket: Ticket) -> str:
        rest = base64.urlsafe_b64encode(json.dumps(ticket[1:]).encode()).decode()
        text = f"{ticket.engine.text}.{rest}"
        return f"{text}.{self._signature(text)}"

    def read(self, signed: object) -> Ticket:
        """Nothing of it is parsed before its signature is known to be right."""
        if not isinstance(signed, str) or len(signed) > _MAX_LENGTH or not signed.isascii():
            raise Refusal(f"its kv_transfer_params have no {FIELD!r} from a prefill server")
        text, _, signature = signed.rpartition(".")
        if not hmac.compare_digest(signature, self._signature(text)):
            raise Refusal(
                "its kv_transfer_params were changed, or the prefill server has another "
                "TENSORLANE_SECRET"
            )
        engine, _, rest = text.partition(".")
        ticket = Ticket(read_engine(engine), *json.loads(base64.urlsafe_b64decode(rest)))
        if (age := time.time() - ticket.issued) > ticket.lease + _MAX_AGE:
            raise Refusal(f"its kv_transfer_params are {age:.0f} s old, or the clocks differ")
        return ticket
