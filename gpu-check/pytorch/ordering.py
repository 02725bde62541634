"""A transfer follows the work on its tensor's stream, and no other."""

import functools
from collections.abc import Callable
from typing import Any

import torch

import tensorlane as tl
from gates import NO_STREAM, Gate, assert_ordered, behind_gate
from harness import PATIENCE, Bench, filled, holds, receive_holds, send_filled

OLD, NEW = 1, 2
SMALL, MEDIUM = 100, 3 << 20
# How the stream is named, the size, and the device at the other end.
TRANSFERS = [
    ("current", MEDIUM, "cuda"),
    ("current", MEDIUM, "cpu"),
    ("current", SMALL, "cuda"),
    ("given", MEDIUM, "cuda"),
    ("default", MEDIUM, "cuda"),
]


def _stream(way: str) -> torch.cuda.Stream:
    return torch.cuda.default_stream() if way == "default" else torch.cuda.Stream()


def _call(
    start: Callable[..., tl.Handle[Any]], way: str, stream: torch.cuda.Stream, control: bool
) -> tl.Handle[Any]:
    if way == "given" or control:
        return start(stream=NO_STREAM if control else stream)
    with torch.cuda.stream(stream):
        return start()


def _each(attempt: Callable[..., bool]) -> dict[str, Callable[[float, bool], bool]]:
    return {
        f"the {way} stream, {size} bytes, {device} at the peer": functools.partial(
            attempt, way, _stream(way), size, device
        )
        for way, size, device in TRANSFERS
    }


def a_send_follows_its_stream(bench: Bench) -> None:
    def attempt(
        way: str, stream: torch.cuda.Stream, size: int, device: str, hold: float, control: bool
    ) -> bool:
        source = filled(size, OLD)
        send = functools.partial(bench.worker.send, "peer", "x", source)
        bench.start(receive_holds, size, NEW, device)
        behind_gate(
            stream, hold, lambda: source.fill_(NEW), lambda: _call(send, way, stream, control)
        )
        return bool(bench.result())

    assert_ordered(_each(attempt))


def a_receive_follows_the_stream_of_its_out(bench: Bench) -> None:
    def attempt(
        way: str, stream: torch.cuda.Stream, size: int, device: str, hold: float, control: bool
    ) -> bool:
        out = filled(size, 0)
        receive = functools.partial(bench.worker.start_recv, "peer", "x", out=out)
        bench.start(send_filled, size, NEW, device)
        behind_gate(
            stream, hold, lambda: out.fill_(OLD), lambda: _call(receive, way, stream, control)
        )
        bench.result()
        return holds(out, NEW)

    assert_ordered(_each(attempt))


def a_send_of_a_pinned_tensor_follows_the_copy_into_it(bench: Bench) -> None:
    stream = torch.cuda.Stream()

    def attempt(size: int, hold: float, control: bool) -> bool:
        source = filled(size, NEW)
        pinned = torch.empty([size], dtype=torch.uint8, pin_memory=True).fill_(OLD)
        send = functools.partial(bench.worker.send, "peer", "x", pinned)
        bench.start(receive_holds, size, NEW, "cpu")
        behind_gate(
            stream,
            hold,
            lambda: pinned.copy_(source, non_blocking=True),
            lambda: _call(send, "given", stream, control),
        )
        return bool(bench.result())

    assert_ordered({f"{it} bytes": functools.partial(attempt, it) for it in (MEDIUM, SMALL)})


def a_busy_stream_holds_up_no_other_transfer(bench: Bench) -> None:
    busy, ours = torch.cuda.Stream(), torch.cuda.Stream()
    source, outs = filled(MEDIUM, NEW), {it: filled(MEDIUM, 0) for it in ("cpu", "cuda")}

    def exchange(value: int) -> None:
        for device, out in outs.items():
            bench.start(receive_holds, MEDIUM, NEW, device)
            bench.worker.send("peer", "x", source, stream=ours).wait(PATIENCE)
            assert bench.result()
            bench.start(send_filled, MEDIUM, value, device)
            bench.worker.recv("peer", "x", out=out, stream=ours, timeout=PATIENCE)
            bench.result()

    exchange(OLD)
    with Gate(busy):
        exchange(NEW)
    assert all(holds(it, NEW) for it in outs.values())


CASES = [
    a_send_follows_its_stream,
    a_receive_follows_the_stream_of_its_out,
    a_send_of_a_pinned_tensor_follows_the_copy_into_it,
    a_busy_stream_holds_up_no_other_transfer,
]
