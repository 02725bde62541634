"""PyTorch's allocators, tensorlane's pool, and forks."""

import multiprocessing
import time

import torch

import tensorlane as tl
from gates import Gate
from harness import PATIENCE, Bench, end_with_parent, filled, holds, receive_holds, send_filled

# The peer's destination. It allocates nothing else, so that free memory tells about the sender.
_kept: dict[str, torch.Tensor] = {}


def _receive_kept(worker: tl.Worker, size: int) -> None:
    if not _kept:
        _kept["out"] = filled(size, 0)
    worker.recv("main", "x", out=_kept["out"], timeout=PATIENCE)


def _kept_holds(_worker: tl.Worker, value: int) -> bool:
    return holds(_kept["out"], value)


def _deliver(bench: Bench, tensor: torch.Tensor, value: int) -> None:
    bench.start(receive_holds, tensor.numel(), value)
    bench.worker.send("peer", "x", tensor).wait(PATIENCE)
    assert bench.result(), f"{tensor.numel()} bytes of {value} have arrived wrong"


def _free_and_reuse(bench: Bench) -> None:
    """Each round's tensor tends to get the address of the one before, in other memory."""
    for value in range(1, 7):
        source = filled(bench.large, value)
        bench.start(_receive_kept, bench.large)
        bench.worker.send("peer", "x", source).wait(PATIENCE)
        bench.result()
        reserved, free = torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]
        del source
        released, end = 0, time.monotonic() + 1
        while released < bench.large // 2:
            assert time.monotonic() < end, "the tensor is still held after its delivery"
            torch.cuda.empty_cache()
            released = reserved - torch.cuda.memory_reserved()
        # The driver frees nothing that another process has mapped. The first round loads kernels.
        end = time.monotonic() + 0.5
        while value > 1 and torch.cuda.mem_get_info()[0] - free < released // 2:
            assert time.monotonic() < end, "the peer has the tensor mapped after its delivery"
        assert bench.call(_kept_holds, value), f"round {value} has brought wrong bytes"


def memory_is_freed_and_reused_right_after_a_delivery_by_ipc(bench: Bench) -> None:
    _free_and_reuse(bench)
    # These share a segment, so most lie inside their allocation.
    for value, tensor in enumerate([filled(300_000, it) for it in range(1, 6)], 1):
        _deliver(bench, tensor, value)
    bench.assert_direct()


def expandable_segments_go_direct_by_ipc(bench: Bench) -> None:
    # A segment grows by pieces of 2 or 20 MiB. These lie in one, and across the ends of several.
    tensors = []
    for value, size in enumerate([300_000, 900_000, 900_000, 3 << 20, 19 << 20, 45 << 20], 1):
        tensors.append(filled(size, value))
        _deliver(bench, tensors[-1], value)
    assert all(it["is_expandable"] for it in torch.cuda.memory_snapshot())
    _deliver(bench, tensors[-1][(21 << 20) + 1 :], len(tensors))
    bench.start(send_filled, tensors[-1].numel(), 9)
    assert holds(bench.worker.recv("peer", "x", out=tensors[-1], timeout=PATIENCE), 9)
    bench.result()
    bench.assert_direct()
    tensors.clear()
    torch.cuda.empty_cache()
    _free_and_reuse(bench)
    bench.assert_direct()


def memory_from_cuda_malloc_async_arrives(bench: Bench) -> None:
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    _deliver(bench, filled(3 << 20, 1), 1)
    route = bench.worker.route("peer", "cuda", "cuda")
    assert route.staged == bool(route.staging_reason) == (bench.staging_copies() > 0), route


def a_tensor_that_is_freed_in_flight_arrives_whole(bench: Bench) -> None:
    for way in "dropped", "resized", "used on another stream":
        source = filled(bench.large, 1)
        delivery = bench.worker.send("peer", "x", source)
        if way == "resized":
            source.untyped_storage().resize_(0)  # As FSDP does.
        else:
            if way != "dropped":
                source.record_stream(torch.cuda.Stream())
            del source
        torch.cuda.empty_cache()
        other = filled(bench.large, 2)
        assert bench.call(receive_holds, bench.large, 1), f"a tensor that was {way} has changed"
        delivery.wait(PATIENCE)
        assert holds(other, 2)


def a_received_tensor_is_not_reused_under_queued_work(bench: Bench) -> None:
    size, stream = 3 << 20, torch.cuda.Stream()

    def receive(value: int) -> torch.Tensor:
        bench.start(send_filled, size, value, "cpu")
        tensor: torch.Tensor = bench.worker.recv(
            "peer", "x", device="cuda", like="torch", timeout=PATIENCE
        )
        bench.result()
        return tensor

    first, copy = receive(1), filled(size, 0)
    with Gate(stream):
        with torch.cuda.stream(stream):
            copy.copy_(first)
        del first
        # Long enough for the pool to look at what was dropped.
        for value in range(2, 6):
            receive(value)
            time.sleep(0.4)
    stream.synchronize()
    assert holds(copy, 1)


def _use_cuda(address: str) -> None:
    end_with_parent()
    with tl.Worker("child") as worker:
        worker.add_peer("main", address)
        worker.send("main", "x", filled(1 << 20, 7)).wait(PATIENCE)


def a_child_that_is_forked_after_a_worker_started_can_use_cuda(bench: Bench) -> None:
    bench.start(send_filled, 1 << 20, 1, "cpu")
    assert holds(bench.worker.recv("peer", "x", like="torch", timeout=PATIENCE), 1)
    bench.result()
    child = multiprocessing.get_context("fork").Process(
        target=_use_cuda, args=(bench.worker.address,), daemon=True
    )
    child.start()
    receive = bench.worker.start_recv("child", "x", out=(out := filled(1 << 20, 0)))
    child.join()
    assert child.exitcode == 0, f"the child has ended with {child.exitcode}"
    receive.wait(PATIENCE)
    assert holds(out, 7)


CASES = [
    a_child_that_is_forked_after_a_worker_started_can_use_cuda,
    memory_is_freed_and_reused_right_after_a_delivery_by_ipc,
    expandable_segments_go_direct_by_ipc,
    a_tensor_that_is_freed_in_flight_arrives_whole,
    a_received_tensor_is_not_reused_under_queued_work,
    memory_from_cuda_malloc_async_arrives,
]
# PYTORCH_CUDA_ALLOC_CONF, for the cases that need it.
ALLOCATORS = {
    expandable_segments_go_direct_by_ipc.__name__: "expandable_segments:True",
    memory_from_cuda_malloc_async_arrives.__name__: "backend:cudaMallocAsync",
}
