"""What programs can count on with Gloo. Each case that is named on stdin runs on forked ranks.

`echo CASE | python like_gloo.py gloo` shows what Gloo does. It falls short of these in three ways:
it ignores `set_timeout` for sends and receives, cancels the first transfer of a wrapper that makes
two, and crashes with DistributedDataParallel in debug mode.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.tensor import DTensor, Replicate, Shard, init_device_mesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

BACKEND = sys.argv[1]
LARGE = 1 << 22
# Longer than a worker's default `silence_limit`.
PAUSE = 12
CASES = {}


def case(ranks=2, environment=None, killed=None):
    def add(body):
        CASES[body.__name__] = body, ranks, environment or {}, killed

    return add


class Marked(torch.Tensor):
    """A subclass that has memory of its own."""


class Pair(torch.Tensor):
    """A wrapper that does everything to two tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, first, second):
        self = cls._make_wrapper_subclass(cls, first.shape, dtype=first.dtype)
        self.halves = first, second
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        func(*tree_map_only(Pair, lambda it: it.halves[0], args))
        return func(*tree_map_only(Pair, lambda it: it.halves[1], args))


def exchange(rank, sent, out):
    """Rank 0 sends to rank 1."""
    dist.recv(out, 0) if rank else dist.send(sent, 1)


def pending_sum(tensor):
    result = functional.all_reduce(tensor, "sum", dist.group.WORLD)
    assert isinstance(result, functional.AsyncCollectiveTensor)
    return result


@case()
def the_result_of_a_functional_collective_is_a_source_and_a_destination(rank):
    other, ones = 1 - rank, torch.ones(LARGE)
    out = torch.zeros(LARGE)
    exchange(rank, pending_sum(ones), out)
    assert rank == 0 or out.eq(2).all()

    out = pending_sum(ones)
    works = [dist.isend(pending_sum(ones * 3), other), dist.irecv(out)]
    assert all(it.wait() for it in works)
    assert works[1].is_completed()
    assert works[1]._source_rank() == other
    assert out.eq(6).all()

    sent, out = pending_sum(ones * 4), pending_sum(ones)
    batch = [dist.P2POp(dist.isend, sent[:9], other), dist.P2POp(dist.irecv, out[:9], other)]
    assert all(it.wait() for it in dist.batch_isend_irecv(batch))
    assert out[:10].tolist() == [8] * 9 + [2]


@case()
def the_local_part_of_a_dtensor_is_sent(rank):
    mesh = init_device_mesh("cpu", (2,))
    sharded = DTensor.from_local(torch.full([2], rank + 1.0), mesh, [Shard(0)])
    whole = sharded.redistribute(mesh, [Replicate()], async_op=True)
    out = torch.zeros(4)
    exchange(rank, whole.to_local(), out)
    assert rank == 0 or out.tolist() == [1, 1, 2, 2]
    with pytest.raises((RuntimeError, AssertionError), match=r"c10d.*(send|recv)"):
        exchange(rank, sharded, sharded)


@case()
def subclasses_views_and_tensors_that_require_grad_move(rank):
    values = torch.tensor([1.0, -2.0])
    kinds = [
        lambda it: it.as_subclass(Marked),
        torch.nn.Parameter,
        lambda it: it.requires_grad_() * 1,
        lambda it: it * (1 + 2j),
        lambda it: it > 0,
        lambda it: it[0],
        lambda it: it.to(torch.float8_e4m3fn),
    ]
    for kind in kinds:
        sent, out = kind(values.clone()), kind(torch.zeros(2))
        exchange(rank, sent, out)
        assert rank == 0 or out.tolist() == sent.tolist(), sent
    with torch.inference_mode():
        out = torch.zeros(2)
    exchange(rank, torch._neg_view(values), out)
    assert rank == 0 or out.tolist() == [-1, 2]
    exchange(rank, torch.zeros(0), torch.zeros(0))


@case()
def a_wrapper_moves_all_that_it_holds(rank):
    pair = Pair(torch.full([2], 1.0 - rank), torch.full([2], 2.0 - 2 * rank))
    exchange(rank, pair, pair)
    assert [it.tolist() for it in pair.halves] == [[1, 1], [2, 2]]


@case()
def a_meta_tensor_moves_nothing(rank):
    meta, out = torch.zeros(2, device="meta"), torch.zeros(2)
    exchange(rank, meta, meta)
    exchange(rank, torch.ones(2), out)
    assert rank == 0 or out.all()


@case()
def functional_sends_and_receives_work(rank):
    out, group = torch.zeros(2), dist.group.WORLD
    if rank == 0:
        functional.wait_tensor(functional.isend_inplace(torch.ones(2), 1, 0, group))
    else:
        functional.wait_tensor(functional.irecv_inplace(out, 0, 0, group))
        assert out.all()


@case()
def dispatch_modes_and_hooks_see_every_call(rank):
    seen, hooked = [], []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **kwargs or {})

    tensor = torch.full([2], 1.0 - rank)
    with Watching():
        exchange(rank, tensor, tensor)
        dist.all_reduce(tensor)
    assert tensor.tolist() == [2, 2]
    assert seen == [["c10d.send.default", "c10d.recv_.default"][rank], "c10d.allreduce_.default"]

    dist.group.WORLD.register_pre_hook(1, lambda it: hooked.append(it.name.name))
    exchange(rank, tensor, tensor)
    dist.all_reduce(tensor)
    dist.group.WORLD.unregister_pre_hook(1)
    dist.all_reduce(tensor)
    assert hooked == [["SEND", "RECV"][rank], "ALLREDUCE"]


@case()
def the_profiler_has_each_call_with_its_shape(rank):
    other = 1 - rank
    with torch.profiler.profile(record_shapes=True) as profile:
        exchange(rank, torch.ones(2, 3), torch.ones(2, 3))
        dist.recv(torch.ones(4)) if rank else dist.send(torch.ones(4), 1)
        batch = [dist.P2POp(call, torch.ones(5), other) for call in (dist.isend, dist.irecv)]
        assert all(it.wait() for it in dist.batch_isend_irecv(batch))
        dist.all_reduce(torch.ones(6))
        dist.broadcast(torch.ones(7), 0)
    events = [it for it in profile.events() if it.name.startswith((f"{BACKEND}:", "gloo:"))]
    send, recv = f"{BACKEND}:send", f"{BACKEND}:recv"
    assert [(it.name, it.input_shapes) for it in events] == [
        (recv if rank else send, [[2, 3]]),
        (f"{recv}AnySource" if rank else send, [[4]]),
        (send, [[5]]),
        (recv, [[5]]),
        ("gloo:all_reduce", [[6]]),
        ("gloo:broadcast", [[7]]),
    ]
    assert all(it.is_async and it.cpu_time > 0 for it in events)
    assert {"c10d::send", "c10d::recv_", "c10d::allreduce_"} <= {it.name for it in profile.events()}


@case(environment={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})
def debug_mode_reports_collectives_that_do_not_match(rank):
    def tensor(length=2):
        return torch.ones(length, dtype=[torch.float32, torch.int32][rank])

    for group in dist.group.WORLD, dist.new_group():
        for call, *arguments in [
            (dist.all_reduce, tensor()),
            (dist.all_reduce, torch.ones(2 + rank)),
            (dist.broadcast, tensor(), 0),
            (dist.reduce, tensor(), 0),
            (dist.all_gather, [tensor(), tensor()], tensor()),
            (dist.all_gather_single, tensor(4), tensor()),
            (dist.reduce_scatter_single, tensor(), tensor(4)),
            [(dist.barrier,), (dist.all_to_all_single, tensor(), tensor())][rank],
            [(dist.gather, tensor(), [tensor(), tensor()]), (dist.scatter, tensor())][rank],
        ]:
            with pytest.raises(RuntimeError, match="mismatch between collectives"):
                call(*arguments, group=group)
        total = torch.ones(1)
        dist.all_reduce(total, group=group)
        dist.recv(total, 0, group) if rank else dist.send(total * 2, 1, group)
        assert total.item() == 2 + 2 * rank
        dist.monitored_barrier(group)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[float(rank)]])).sum().backward()
    assert model.module.weight.grad.item() == 0.5


@case(environment={"TORCH_DIST_NAN_CHECK": "1"})
def the_check_for_nan_covers_collectives_and_sends(rank):
    for call, *arguments in (dist.all_reduce,), (dist.isend, 1 - rank):
        with pytest.raises(RuntimeError, match="NaN"):
            call(torch.tensor([torch.nan]), *arguments)


@case()
def a_monitored_barrier_names_the_rank_that_is_missing(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"Rank 1 failed to pass"):
            dist.monitored_barrier(group, timedelta(milliseconds=100))


@case()
def a_timeout_can_be_shortened(rank):
    groups = [dist.new_group() for _ in range(2)]
    for group in groups:
        dist.set_timeout(timedelta(milliseconds=100), group)
    began = time.monotonic()
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"[tT]imed out"):
            dist.recv(torch.zeros(1), 1, groups[0])
        with pytest.raises(RuntimeError, match=r"[tT]imed out"):
            dist.all_reduce(torch.zeros(1), group=groups[1])
    assert time.monotonic() - began < 20


def pids():
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, os.getpid())
    return found


@case(ranks=3)
def a_rank_may_be_paused_for_as_long_as_the_timeout(rank):
    """Rank 1 is paused as a sender and a receiver: in mid-transfer, and before first contact."""
    short = timedelta(seconds=5)
    unused, raised, brief = dist.new_group([0, 1]), *(dist.new_group(timeout=short) for _ in "ab")
    dist.set_timeout(timedelta(seconds=60), raised)
    groups, pid = [dist.group.WORLD, unused, raised], pids()[1]
    if rank == 2:
        with pytest.raises(RuntimeError, match=r"[tT]imed out"):
            dist.recv(torch.zeros(1), 1, brief)
        return
    other, ones = 1 - rank, torch.ones(LARGE)
    outs = [torch.zeros(LARGE) for _ in range(4)]
    for group in dist.group.WORLD, raised:
        dist.recv(torch.ones(1), 0, group) if rank else dist.send(torch.ones(1), 1, group)
    early = dist.irecv(outs[3], 1, tag=1) if rank == 0 else dist.isend(ones, 0, tag=1)
    if rank == 1:
        os.kill(pid, signal.SIGSTOP)
    else:
        wait_for_state(pid, "T")
        threading.Timer(PAUSE, os.kill, (pid, signal.SIGCONT)).start()
    works = [dist.isend(ones, other, group) for group in groups]
    works += [dist.irecv(out, other, group) for out, group in zip(outs, groups, strict=False)]
    assert all(it.wait() for it in [*reversed(works), early])
    assert all(it.all() for it in outs[: 4 - rank])


def wait_for_state(pid, states):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        while True:
            with open(f"/proc/{pid}/stat") as stat:
                if stat.read().rpartition(")")[2].split()[0] in states:
                    return
            time.sleep(0.005)


@case(killed=1)
def a_dead_rank_fails_its_peers_at_once_whether_or_not_they_have_met(rank):
    unused, pid = [dist.new_group() for _ in range(3)], pids()[1]
    exchange(rank, torch.ones(1), torch.ones(1))
    if rank == 1:
        os.kill(pid, signal.SIGSTOP)
    wait_for_state(pid, "T")
    works = [dist.irecv(torch.ones(1), 1), dist.irecv(torch.ones(1), 1, unused[0])]
    os.kill(pid, signal.SIGKILL)
    began = time.monotonic()
    for call in [
        *(it.wait for it in works),
        lambda: dist.recv(torch.ones(1), 1, unused[1]),
        lambda: dist.send(torch.ones(1), 1, unused[2]),
        lambda: dist.send(torch.ones(1), 1, unused[2]),
    ]:
        with pytest.raises(RuntimeError, match=r"rank1|by peer"):
            call()
    assert time.monotonic() - began < 15


def run_rank(name, rank, store):
    body, ranks, environment, killed = CASES[name]
    faulthandler.enable()
    faulthandler.dump_traceback_later(100, exit=True)
    os.environ.update(environment)
    dist.set_debug_level_from_env()
    limit = timedelta(seconds=60)
    dist.init_process_group(BACKEND, f"file://{store}", limit, world_size=ranks, rank=rank)
    body(rank)
    if killed is None:
        dist.barrier()
    dist.destroy_process_group()


def passes(name):
    _, ranks, _, killed = CASES[name]
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        store = f"{folder}/store"
        children = [fork.Process(target=run_rank, args=(name, it, store)) for it in range(ranks)]
        for child in children:
            child.start()
        end = time.monotonic() + 120
        for child in children:
            child.join(max(0, end - time.monotonic()))
        statuses = [it.exitcode for it in children]
        for child in children:
            child.kill()
    print(name, statuses, file=sys.stderr)
    return statuses == [-signal.SIGKILL if it == killed else 0 for it in range(ranks)]


torch.set_num_threads(1)
for line in sys.stdin:
    print(line.strip(), "passed" if passes(line.strip()) else "failed", flush=True)
