"""What the tests against real vLLM servers have in common."""

import contextlib
import http.client
import json
import uuid

from conftest import eventually
from servers import connector

BLOCK = 32
SMALL_CACHE = ["--skip-tokenizer-init", "--kv-cache-memory-bytes", str(32 << 20)]
WEIGHTS = ["--weight-transfer-config", '{"backend": "tensorlane"}']


def flags(*more, **options):
    return [*SMALL_CACHE, *connector(**options), *map(str, more)]


def tokens(server, prompt, **fields):
    return server.complete(prompt, **fields)["choices"][0]["token_ids"]


def alone(server, prompt, **fields):
    """What one server says by itself. The salt keeps this out of later requests' prefix cache."""
    return tokens(server, prompt, cache_salt=uuid.uuid4().hex, **fields)


@contextlib.contextmanager
def abandoned(server, prompt, **fields):
    """A request whose client hangs up at the end of the block, which aborts it."""
    body = json.dumps({"prompt": prompt, "ignore_eos": True, **fields})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as client:
        client.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        yield


def loaded(server):
    return server.metric("tensorlane_received_bytes_total")


def loads(server, outcome):
    return server.metric("tensorlane_loads_total", outcome=outcome)


def hand_over(prefill, decode, prompt):
    """Checks that the two say what one does, and gives the bytes that moved."""
    before, sent = loaded(decode), prefill.metric("tensorlane_sent_bytes_total")
    params = prefill.prefill(prompt)
    assert tokens(decode, prompt, kv_transfer_params=params) == alone(prefill, prompt)
    moved = loaded(decode) - before
    eventually(lambda: prefill.metric("tensorlane_sent_bytes_total") == sent + moved)
    is_empty(prefill, decode)
    return moved


def is_empty(*servers):
    """Waits until no block is in use."""
    eventually(lambda: all(it.metric("kv_cache_usage_perc") == 0 for it in servers))


def page_bytes(length, heads=3, layers=4):
    """Of the keys and values of a small model, in whole blocks."""
    return -(-length // BLOCK) * BLOCK * layers * heads * 2 * 32 * 4
