"""CUDA graphs. While one is captured, most calls of any thread that wait or allocate ruin it."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch

import tensorlane as tl
from gates import NO_STREAM, assert_ordered, behind_gate
from harness import PATIENCE, Bench, filled, holds, note, receive_holds

SIZE = 3 << 20
# Longer than the pool keeps a block that is not used.
CAPTURE_SECONDS = 7.5


def _echo(worker: tl.Worker, device: str) -> None:
    value = worker.recv("main", "x", device=device, timeout=PATIENCE)
    worker.send("main", "x", value).wait(PATIENCE)


def _counter() -> torch.Tensor:
    """Zeros, whose `add_` has run once: a kernel is not loaded during a capture."""
    counter = filled(SIZE, 0).add_(0)
    torch.cuda.synchronize()
    return counter


def a_capture_survives_transfers_and_dropped_tensors(bench: Bench) -> None:
    worker, counter, source = bench.worker, _counter(), filled(SIZE, 5)
    pooled = [tl.empty(size, "uint8", "cuda") for size in (512, SIZE, bench.large, bench.large)]
    capturing, rounds = threading.Event(), itertools.count()

    def transfer() -> None:
        """These are the worker's first, so it also sets up its streams, buffers and kernel."""
        assert capturing.wait(PATIENCE)
        end = time.monotonic() + CAPTURE_SECONDS
        for device, step in itertools.cycle([("cuda", 1), ("cpu", 1), ("cuda", 2), ("cpu", 2)]):
            del pooled[-1:]
            bench.start(_echo, device)
            worker.send("peer", "x", source[::step])
            back = worker.recv("peer", "x", device="cuda", timeout=PATIENCE)
            bench.result()
            worker.send("main", "here", back)
            assert holds(worker.recv("main", "here", device="cpu", like="torch"), 5)
            if next(rounds) >= 3 and time.monotonic() > end:
                return
            time.sleep(0.02)

    graph = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as thread:
        transfers = thread.submit(transfer)
        with torch.cuda.graph(graph):
            counter.add_(1)
            del pooled[0]
            capturing.set()
            transfers.exception()
            counter.add_(2)
        transfers.result()
    graph.replay()
    graph.replay()
    assert holds(counter, 6)
    note(f"{next(rounds)} round trips during the capture")


def a_send_inside_a_capture_is_refused_and_one_after_a_replay_follows_it(bench: Bench) -> None:
    counter, graph, refusal = _counter(), torch.cuda.CUDAGraph(), ""
    with torch.cuda.graph(graph):
        counter.add_(1)
        try:
            bench.worker.send("peer", "never", counter).cancel()
        except tl.FailedPrecondition as error:
            refusal = str(error)
    assert "capturing" in refusal
    stream, values = torch.cuda.Stream(), itertools.count(1)

    def attempt(hold: float, control: bool) -> bool:
        def send() -> tl.Handle[None]:
            return bench.worker.send("peer", "x", counter, stream=NO_STREAM if control else stream)

        bench.start(receive_holds, SIZE, next(values))
        behind_gate(stream, hold, graph.replay, send)
        return bool(bench.result())

    assert_ordered({"a replay": attempt})


CASES = [
    a_capture_survives_transfers_and_dropped_tensors,
    a_send_inside_a_capture_is_refused_and_one_after_a_replay_follows_it,
]
