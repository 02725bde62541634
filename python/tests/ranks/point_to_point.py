"""Run by test_torch.py on three ranks. It never imports tensorlane before torch has."""

import contextlib
import faulthandler
import gc
import logging.handlers
import time
import weakref
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives

faulthandler.dump_traceback_later(200, exit=True)
dist.init_process_group("tensorlane", pg_options={"transports": ["tcp"]})

import tensorlane.torch  # noqa: E402

RANK, SIZE = dist.get_rank(), dist.get_world_size()
NEXT, PREVIOUS = (RANK + 1) % SIZE, (RANK - 1) % SIZE
LARGE = 1 << 20


def received_bytes(group=None):
    return sum(row.received_bytes for row in tensorlane.torch.worker(group).stats())


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def send_and_recv_go_through_tensorlane():
    before, tensor = received_bytes(), torch.arange(LARGE).to(torch.bfloat16)
    if RANK == 0:
        dist.send(tensor, 1)
    elif RANK == 1:
        out = torch.zeros_like(tensor)
        assert dist.recv(out, 0) == 0
        assert torch.equal(out, tensor)
        assert received_bytes() - before == tensor.nbytes
        assert tensorlane.torch.worker().route("rank0").transport == "tcp"


def tags_match_in_any_order_and_each_keeps_its_own():
    tags = [7, 3, 7]
    sends = [dist.isend(torch.tensor([at]), NEXT, tag=tag) for at, tag in enumerate(tags)]
    outs = [torch.zeros(1, dtype=torch.long) for _ in tags]
    for out, tag in zip(outs, [3, 7, 7], strict=True):
        dist.recv(out, PREVIOUS, tag=tag)
    assert [it.item() for it in outs] == [1, 0, 2]
    assert all(it.wait() for it in sends)


def a_batch_goes_round_the_ring(group=None):
    outs = [torch.zeros(LARGE), torch.zeros(LARGE)]
    operations = [
        dist.P2POp(dist.isend, torch.full([LARGE], RANK + 0.25), NEXT, group, tag=1),
        dist.P2POp(dist.isend, torch.full([LARGE], RANK + 0.5), NEXT, group, tag=2),
        dist.P2POp(dist.irecv, outs[0], PREVIOUS, group, tag=2),
        dist.P2POp(dist.irecv, outs[1], PREVIOUS, group, tag=1),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert [it.unique().tolist() for it in outs] == [[PREVIOUS + 0.5], [PREVIOUS + 0.25]]


def work_can_be_polled_or_dropped():
    polled, dropped = torch.zeros(2), torch.zeros(2)
    dist.irecv(dropped, PREVIOUS, tag=1)
    work = dist.irecv(polled, PREVIOUS, tag=2)
    assert not work.is_completed()
    dist.barrier()
    dist.send(torch.ones(2), NEXT, tag=1)
    dist.send(torch.ones(2), NEXT, tag=2)
    while not work.is_completed():
        time.sleep(0.001)
    assert polled.all()
    assert dropped.all()


def a_receive_that_has_ended_lets_go_of_its_tensor():
    arrays = [np.zeros(2, np.float32) for _ in range(3)]
    waited, polled, failed = (
        dist.irecv(torch.from_numpy(it), PREVIOUS, tag=tag) for tag, it in enumerate(arrays)
    )
    arrays = [weakref.ref(it) for it in arrays]
    for tag in 0, 1:
        dist.send(torch.ones(2), NEXT, tag=tag)
    waited.wait()
    while not polled.is_completed():
        time.sleep(0.001)
    with pytest.raises(RuntimeError, match="DeadlineExceeded"):
        failed.wait(timedelta(milliseconds=1))
    del waited, polled, failed
    deadline = time.monotonic() + 30
    while any(it() is not None for it in arrays):
        assert time.monotonic() < deadline, [it() for it in arrays]
        gc.collect()
        time.sleep(0.01)


def a_strided_receive_whose_work_is_dropped_fills_its_tensor():
    sent = torch.arange(6.0).view(2, 3)
    for _ in range(50):
        first, second, third = (torch.zeros(3, 2).T for _ in range(3))
        dist.irecv(first, PREVIOUS)
        dist.isend(sent, NEXT)
        dist.isend(sent + 1, NEXT)
        dist.recv(second, PREVIOUS)
        assert torch.equal(first, sent)
        assert torch.equal(second, sent + 1)
        dist.irecv(third, PREVIOUS)
        dist.send(sent + 2, NEXT)
        dist.barrier()
        assert torch.equal(third, sent + 2)
    # With no further call.
    dist.irecv(first, PREVIOUS)
    dist.barrier()
    dist.isend(sent + 3, NEXT)
    eventually(lambda: torch.equal(first, sent + 3))


def a_failure_of_dropped_work_is_logged():
    records = logging.handlers.BufferingHandler(100)
    logging.getLogger("tensorlane").addHandler(records)
    dist.irecv(torch.zeros(2, dtype=torch.int32), PREVIOUS)
    dist.isend(torch.ones(2), NEXT)
    eventually(lambda: any("dropped has failed" in it.getMessage() for it in records.buffer))
    logging.getLogger("tensorlane").removeHandler(records)
    dist.recv(torch.zeros(2), PREVIOUS)


def a_lazy_destination_reads_as_what_was_sent():
    sent = torch.tensor([1 + 2j, 3 - 4j])
    negative, conjugate = torch._neg_view(torch.zeros(2)), torch.zeros_like(sent).conj()
    imaginary = torch.zeros_like(sent).conj().imag
    # `dist.recv` refuses a conjugate before it gets to the backend.
    group = dist.group.WORLD
    for tensor, out in (sent.real, negative), (sent.conj(), conjugate), (sent.imag, imaginary):
        for context in contextlib.nullcontext(), torch.profiler.profile():
            out.zero_()
            with context:
                send = group.send([tensor], NEXT, 0)
                group.recv([out], PREVIOUS, 0).wait()
                send.wait()
            assert torch.equal(out, tensor)


def a_tensor_that_has_no_dense_memory_is_refused():
    freed = torch.ones(LARGE, 2).T
    freed.untyped_storage().resize_(0)
    for tensor, reason in (freed, "freed"), (torch.eye(2).to_sparse(), "sparse_coo"):
        for call in dist.isend, dist.irecv:
            with pytest.raises(dist.DistBackendError, match=reason):
                call(tensor, NEXT)


def a_receive_from_any_rank_says_which():
    if RANK == 0:
        out = torch.zeros(1, dtype=torch.long)
        assert {dist.recv(out): out.item() for _ in range(2)} == {1: 10, 2: 20}
    else:
        dist.send(torch.tensor([10 * RANK]), 0)


def layouts_and_shapes_may_differ():
    sent = torch.arange(6.0).view(2, 3).requires_grad_()
    sends = [dist.isend(it, NEXT) for it in (sent.T, sent, sent.detach() * 1j)]
    flat, strided, complex_ = torch.zeros(6), torch.zeros(3, 2).T, torch.zeros(2, 3) * 1j
    for out in flat, strided, complex_:
        dist.recv(out, PREVIOUS)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5]
    assert torch.equal(strided, sent)
    assert torch.equal(complex_.imag, sent)
    assert all(it.wait() for it in sends)


def objects_are_sent():
    if RANK == 0:
        dist.send_object_list([{"a": 1}], 2)
    elif RANK == 2:
        objects = [None]
        dist.recv_object_list(objects, 0)
        assert objects == [{"a": 1}]


def a_timeout_and_a_mismatch_raise_and_lose_nothing():
    out = torch.zeros(2)
    with pytest.raises(RuntimeError, match="timed out"):
        dist.irecv(out, PREVIOUS).wait(timedelta(milliseconds=10))
    dist.barrier()
    send = dist.isend(torch.ones(2), NEXT)
    with pytest.raises(RuntimeError, match="float32"):
        dist.recv(torch.zeros(2, dtype=torch.int32), PREVIOUS)
    dist.recv(out, PREVIOUS)
    assert out.all()
    assert send.wait()
    with pytest.raises(ValueError, match="no rank 3"):
        dist.isend(out, group_dst=SIZE)


def a_barrier_holds_until_every_rank_has_come():
    if RANK == 0:
        work = dist.barrier(async_op=True)
        time.sleep(0.1)
        assert not work.is_completed()
        dist.send(torch.zeros(1), 1)
        work.wait()
        return
    if RANK == 1:
        dist.recv(torch.zeros(1), 0)
    dist.barrier()


def collectives_work():
    total, gathered, shared = torch.tensor([RANK + 1.0]), [None] * SIZE, torch.tensor([RANK])
    dist.all_reduce(total)
    dist.all_gather_object(gathered, RANK)
    dist.broadcast(shared, 2)
    mixed = torch.zeros(SIZE)
    dist.all_to_all_single(mixed, torch.full([SIZE], float(RANK)))
    assert (total.item(), gathered, shared.item(), mixed.tolist()) == (6, [0, 1, 2], 2, [0, 1, 2])

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([[float(RANK)]])).sum().backward()
    assert model.module.weight.grad.item() == pytest.approx(1)


def collectives_do_not_hold_the_interpreter():
    """If they do, they soon deadlock with the Gloo thread that frees the tensor of the last."""
    for _ in range(1000):
        dist.all_reduce(torch.ones(1), async_op=True)
    total = _functional_collectives.all_reduce(torch.ones(1), "sum", dist.group.WORLD)
    assert total.item() == SIZE


def a_subgroup_has_its_own_ranks_and_tags():
    group = dist.new_group([0, 2])
    if RANK == 0:
        on_world = dist.isend(torch.tensor([1.0]), 2)
        dist.send(torch.tensor([2.0]), 2, group)
        on_world.wait()
    elif RANK == 2:
        out = torch.zeros(1)
        assert (dist.recv(out, group=group), out.item()) == (0, 2)
        assert (dist.recv(out, 0), out.item()) == (0, 1)
        assert received_bytes(group) == 4
        assert tensorlane.torch.worker(group).route("rank0").transport == "tcp"
    dist.barrier()
    if RANK != 1:
        worker = tensorlane.torch.worker(group)
        dist.destroy_process_group(group)
        assert worker.closed


def a_batch_is_one_work_where_the_collectives_coalesce():
    """NCCL does, so a backend that only says so stands in for it."""
    group = dist.new_group()

    class Coalescing(torch._C._distributed_c10d.Backend):
        supports_coalescing = True

        def start_coalescing(self):
            pass

        def end_coalescing(self):
            return None

    backend = Coalescing(RANK, SIZE)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    assert group._get_backend(torch.device("cpu")).supports_coalescing
    a_batch_goes_round_the_ring(group)


def only_a_rank_with_the_secret_gets_in():
    worker = tensorlane.torch.worker()
    assert worker.address.startswith("127.0.0.1:")
    with tensorlane.Worker("stranger") as stranger:
        stranger.add_peer(worker.name, worker.address)
        with pytest.raises(tensorlane.Unauthenticated):
            stranger.route(worker.name)


assert dist.get_backend() == "tensorlane"
for case in (
    send_and_recv_go_through_tensorlane,
    tags_match_in_any_order_and_each_keeps_its_own,
    a_batch_goes_round_the_ring,
    work_can_be_polled_or_dropped,
    a_receive_that_has_ended_lets_go_of_its_tensor,
    a_strided_receive_whose_work_is_dropped_fills_its_tensor,
    a_failure_of_dropped_work_is_logged,
    a_lazy_destination_reads_as_what_was_sent,
    a_tensor_that_has_no_dense_memory_is_refused,
    a_receive_from_any_rank_says_which,
    layouts_and_shapes_may_differ,
    objects_are_sent,
    a_timeout_and_a_mismatch_raise_and_lose_nothing,
    a_barrier_holds_until_every_rank_has_come,
    collectives_work,
    collectives_do_not_hold_the_interpreter,
    a_subgroup_has_its_own_ranks_and_tags,
    a_batch_is_one_work_where_the_collectives_coalesce,
    only_a_rank_with_the_secret_gets_in,
):
    case()
    dist.barrier()
dist.destroy_process_group()
print("passed\n", end="")
