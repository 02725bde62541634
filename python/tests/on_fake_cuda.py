"""Run by test_gpu_check.py, on the stand-in driver and `fake_cuda`.

Each line on stdin names one of the GPU check's cases or a function here, which runs in a fork.
With arguments, it takes the place of `python` for the GPU check.
"""

import multiprocessing
import os
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import fake_cuda

fake_cuda.install()
sys.path.insert(0, str(Path(__file__).parents[2] / "gpu-check/pytorch"))

if len(sys.argv) > 1:
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")

import check
import gates
import graphs
import memory
import ordering
import tensorlane as tl
import values
from harness import PATIENCE, filled, holds

graphs.CAPTURE_SECONDS, values.DTYPES = 1.5, [torch.int16]
SIZE = 1 << 20


def held(stream, work=lambda: None):
    """A gate on `stream`, with `work` behind it."""
    gate = gates.Gate(stream)
    with torch.cuda.stream(stream):
        work()
    return gate


def assert_waits_for(gate, call):
    with ThreadPoolExecutor(1) as thread:
        with gate:
            future = thread.submit(call)
            assert not wait([future], 0.5).done, f"it did not wait: {future.exception()}"
        return future.result()


def ray_transport(name):
    from tensorlane._directory import Directory
    from tensorlane.ray import _transport

    _transport.save_sources = lambda _: None
    transport, directory = _transport.Transport(), Directory(name, {})
    transport.registration, transport._directory = None, lambda: directory
    return transport


def ray_waits_for_the_stream_that_makes_a_result():
    source, reader, made = ray_transport("a"), ray_transport("b"), filled(SIZE, 1)

    def hand_over():
        described = source.extract_tensor_transport_metadata("id", [made])
        return reader.wait_fetch_complete(reader.fetch_multiple_tensors("id", described, None))

    hand_over()
    source.garbage_collect("id", None, [])
    (fetched,) = assert_waits_for(held(torch.cuda.Stream(), lambda: made.fill_(2)), hand_over)
    assert holds(fetched, 2)


def ray_has_filled_every_target_when_it_returns():
    source, reader, made = ray_transport("a"), ray_transport("b"), filled(SIZE, 1)
    described = source.extract_tensor_transport_metadata("id", [made, made])
    fetch = reader.fetch_multiple_tensors("id", described, None, [filled(SIZE, 0) for _ in "ab"])
    fetch.handle.wait(PATIENCE)
    gate = held(torch.cuda.default_stream())
    assert all(
        holds(it, 1) for it in assert_waits_for(gate, lambda: reader.wait_fetch_complete(fetch))
    )


def a_given_stream_does_not_wait_for_the_current_one():
    with tl.Worker("a") as worker:
        source, given = filled(SIZE, 1), torch.cuda.Stream()
        with held(torch.cuda.current_stream()):
            worker.send("a", "x", source, stream=given)
            assert holds(worker.recv("a", "x", device="cpu", like="torch", timeout=5), 1)


def a_strided_receive_does_not_wait_for_a_stream_that_it_was_not_started_on():
    import tensorlane.torch

    dist.init_process_group("tensorlane", store=dist.HashStore(), rank=0, world_size=1)
    ours, out = torch.cuda.Stream(), filled(2 * SIZE, 0)
    with held(torch.cuda.default_stream()):
        with torch.cuda.stream(ours):
            receive = dist.group.WORLD.recv([out[::2]], 0, 0)
        tensorlane.torch.worker().send("rank0", "tag 0", filled(SIZE, 1, "cpu"))
        receive.wait()
    assert holds(out[::2], 1)


def the_ordering_cases_fail_if_a_stream_is_not_waited_for():
    call = ordering._call
    ordering._call = lambda start, way, stream, control: call(start, way, stream, True)
    with pytest.raises(AssertionError, match="did not wait for the stream"):
        check.main(["a_send_follows_its_stream"])


def the_ordering_cases_show_nothing_if_the_control_sees_no_stale_bytes():
    gates.HOLDS = 0.01, 0.02
    call = ordering._call
    ordering._call = lambda start, way, stream, control: call(start, way, stream, False)
    with pytest.raises(AssertionError, match=r"^the control saw no stale bytes: the current"):
        check.main(["a_receive_follows_the_stream_of_its_out"])


def run(name):
    sys.stdout = sys.stderr
    if name in globals():
        return globals()[name]()
    if name in memory.ALLOCATORS:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = memory.ALLOCATORS[name]
    sys.exit(check.main([name, "--mib=24"]))


for name in map(str.strip, sys.stdin):
    child = multiprocessing.get_context("fork").Process(target=run, args=[name])
    child.start()
    child.join()
    print(name, "passed" if child.exitcode == 0 else "failed", flush=True)
