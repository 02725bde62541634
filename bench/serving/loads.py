"""How long a decode server takes to load a prompt's cache, with our connector and with NIXL's.

The time is vLLM's own `request_queue_time_seconds` at decode: from the request's arrival in the
scheduler until it first runs, which with nothing else queued is the load.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from servers import ENVIRONMENT, Server, connector

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 3

Start = Callable[[str, list[str], int], Server]


class Result(NamedTuple):
    seconds: float
    tokens: set[int]


def nixl(route: str, flags: list[str], side_port: int, *, threads: bool = True) -> Server:
    config = {
        "kv_connector": "NixlConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {} if threads else {"num_threads": 0},
    }
    path = [
        ENVIRONMENT["PYTHONPATH"],
        os.environ["NIXL_FOLDER"],
        str(Path(__file__).parent / "for_nixl"),
    ]
    env = {
        "PYTHONPATH": os.pathsep.join(path),
        "NIXL_WITHOUT_THREADS": "" if threads else "1",
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp" if route == "tcp" else "all",
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(side_port),
    }
    return Server(MODEL, [*flags, "--kv-transfer-config", json.dumps(config)], env)


def nixl_quiet(route: str, flags: list[str], side_port: int) -> Server:
    """Without its progress thread, which spins in each server. vLLM has no option for that."""
    return nixl(route, flags, side_port, threads=False)


def tensorlane(route: str, flags: list[str], _side_port: int) -> Server:
    return Server(MODEL, flags + (connector(transports=["tcp"]) if route == "tcp" else connector()))


def hand_over(prefill: Server, decode: Server, prompt: list[int]) -> tuple[float, float, int]:
    """The seconds of the load and of decode's whole reply, and that reply's token."""
    params = prefill.prefill(prompt)
    before = decode.metric("request_queue_time_seconds_sum")
    hits = decode.metric("external_prefix_cache_hits_total")
    began = time.perf_counter()
    reply = decode.complete(prompt, max_tokens=1, kv_transfer_params=params)
    seconds = time.perf_counter() - began
    assert decode.metric("external_prefix_cache_hits_total") - hits == len(prompt)
    load = decode.metric("request_queue_time_seconds_sum") - before
    # Until prefill has its blocks back, its engine keeps a core busy.
    while prefill.metric("kv_cache_usage_perc") > 0:
        time.sleep(0.05)
    return load, seconds, reply["choices"][0]["token_ids"][0]


def ticks() -> tuple[int, int]:
    """Those that were stolen from this machine, and all."""
    with open("/proc/stat") as stat:
        columns = [int(it) for it in stat.readline().split()[1:9]]
    return columns[7], sum(columns)


def measure(
    start: Start, route: str, options: argparse.Namespace, flags: list[str]
) -> dict[int, Result]:
    """One pair of servers, with no other running."""
    # Prefill computes each prompt once, and decode must load all of it every time.
    with (
        contextlib.closing(start(route, flags, 5600)) as prefill,
        contextlib.closing(start(route, [*flags, "--no-enable-prefix-caching"], 5601)) as decode,
    ):
        prefill.wait_until_up()
        decode.wait_until_up()
        results = {}
        for length in options.tokens:
            prompt, before = random.Random(length).choices(range(100, 40000), k=length), ticks()
            runs = [hand_over(prefill, decode, prompt) for _ in range(WARM_UP + options.rounds)]
            stolen, total = (now - then for now, then in zip(ticks(), before, strict=True))
            loads, replies, tokens = zip(*runs[WARM_UP:], strict=True)
            results[length] = Result(statistics.median(loads), set(tokens))
            print(
                f"{route:4} {start.__name__:10} {length:5} tokens: a load takes "
                f"{1000 * results[length].seconds:.1f} ms ({1000 * min(loads):.1f} to "
                f"{1000 * max(loads):.1f}), the first token "
                f"{1000 * statistics.median(replies):.0f} ms; {100 * stolen / total:.1f}% steal",
                flush=True,
            )
        return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=["tcp", "host"], default=["tcp", "host"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[2000])
    parser.add_argument("--rounds", type=int, default=21)
    parser.epilog = "Other flags go to every server."
    options, flags = parser.parse_known_args()
    for route in options.routes:
        ours, *others = (
            measure(it, route, options, flags) for it in (tensorlane, nixl, nixl_quiet)
        )
        for length in options.tokens:
            assert len(ours[length].tokens.union(*(it[length].tokens for it in others))) == 1
            usual, quiet = (it[length].seconds / ours[length].seconds for it in others)
            print(f"{route}, {length} tokens: {usual:.2f}x NIXL, and {quiet:.2f}x a quiet NIXL")


if __name__ == "__main__":
    main()
