"""Waiting, deadlines, cancelling and steps."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL, eventually, kinds


def number(value):
    return int(np.asarray(value).flat[0])


def test_a_wait_that_runs_out_cancels_nothing(pair):
    a, b = pair
    receive = b.start_recv("a", "x")
    with pytest.raises(tl.DeadlineExceeded, match="recv 'x' from a in step 0 is still pending"):
        receive.wait(0.01)
    assert not receive.done()
    assert repr(receive) == "<tensorlane.Handle recv 'x' from a in step 0: pending>"
    a.send("b", "x", np.array([4]))
    assert number(receive.wait(float("inf"))) == 4
    assert receive.done()
    assert receive.wait(0) is receive.wait()
    assert repr(receive).endswith(": done>")


def test_a_deadline_ends_the_operation_and_names_the_peer_and_the_key(pair):
    a, b = pair
    with pytest.raises(TimeoutError) as raised:
        b.recv("a", "x", step=3, timeout=0.01)
    assert (raised.value.code, raised.value.peer) == ("DeadlineExceeded", "a")
    assert "x" in raised.value.key
    delivery = a.send("b", "y", np.ones(LARGE), timeout=0.01)
    for _ in range(2):
        with pytest.raises(tl.DeadlineExceeded) as raised:
            delivery.wait()
        assert raised.value.fate in ("not delivered", "unknown")
    assert repr(delivery).endswith(": DeadlineExceeded>")


@pytest.mark.parametrize("time", [-1, float("nan"), "1"])
def test_a_bad_time_is_refused(pair, time):
    with pytest.raises(tl.InvalidArgument, match="seconds"):
        pair[0].recv("b", "x", timeout=time)


@pytest.mark.parametrize("step", [-1, 2**64, 1.0, tl.LATEST])
def test_a_bad_step_is_refused(pair, step):
    with pytest.raises(tl.InvalidArgument, match="step"):
        pair[0].send("b", "x", None, step=step)


def test_another_thread_can_cancel_a_wait_and_nothing_is_consumed(pair):
    a, b = pair
    out = np.zeros(1, int)
    receive = b.start_recv("a", "x", out=out)
    with ThreadPoolExecutor(3) as threads:
        waits = [threads.submit(receive.wait) for _ in range(3)]
        eventually(lambda: all(it.running() for it in waits))
        receive.cancel()
        assert [type(it.exception()) for it in waits] == [tl.Cancelled] * 3
    a.send("b", "x", np.array([1]))
    assert number(b.recv("a", "x")) == 1
    assert out[0] == 0


def test_a_cancel_that_loses_the_race_leaves_the_result(pair):
    a, b = pair
    receive = b.start_recv("a", "x")
    a.send("b", "x", np.array([1])).wait(PATIENCE)
    receive.cancel()
    assert number(receive.wait()) == 1


@pytest.mark.parametrize("out", [None, np.zeros(1, int)])
def test_a_dropped_receive_consumes_nothing_even_if_it_had_ended(pair, out):
    a, b = pair
    b.start_recv("a", "x", out=out)
    assert b.pending() == []
    receive = b.start_recv("a", "x", out=out)
    a.send("b", "x", np.array([1])).wait(PATIENCE)
    # The delivery can end a moment before the receive. Unlike `done`, `repr` consumes nothing.
    eventually(lambda it=receive: repr(it).endswith(": done>"))
    del receive
    assert number(b.recv("a", "x", timeout=PATIENCE)) == 1


@pytest.mark.parametrize(
    "let_go", [list.clear, lambda held: held[0].close()], ids=["drop", "close"]
)
def test_done_consumes_a_value_only_if_that_is_in_out(pair, let_go):
    a, b = pair
    for out, following in (None, 1), (np.zeros(1, int), 2):
        held = [b.start_recv("a", f"x{following}", out=out)]
        assert not held[0].done()
        for value in 1, 2:
            a.send("b", f"x{following}", np.array([value]))
        eventually(held[0].done)
        let_go(held)
        assert out is None or out[0] == 1
        assert number(b.recv("a", f"x{following}", timeout=PATIENCE)) == following


def test_a_handle_keeps_its_worker_open():
    with tl.Worker("a") as a:
        b = tl.Worker("b")
        a.add_peer("b", b.address)
        receive = b.start_recv("a", "x")
        del b
        a.send("b", "x", np.array([1]))
        assert number(receive.wait(PATIENCE)) == 1


def test_recv_any_says_whose_value_it_was(pair):
    a, b = pair
    with tl.Worker("/job:c/replica:0/task:2") as c:
        c.add_peer("b", b.address)
        out = np.zeros(1, int)
        receive = b.start_recv_any("x", step=5, out=out)
        c.send("b", "x", np.array([2]), step=5)
        assert receive.wait(PATIENCE) == ("c:2", out)
        a.send("b", "x", None)
        assert b.recv_any("x") == ("a", None)
        assert b.peers() == ["a", "c:2"]


def test_aborting_a_step_fails_its_operations_on_both_sides(pair):
    a, b = pair
    ours, theirs = a.start_recv("b", "x", step=4), b.start_recv("a", "y", step=4)
    a.abort(4, "the loss is NaN")
    for fail in ours.wait, theirs.wait, lambda: a.send("b", "z", None, step=4):
        with pytest.raises(tl.Aborted, match="the loss is NaN"):
            fail()
    with pytest.raises(tl.InvalidArgument):
        a.abort(0, "never")


def test_ending_a_step_frees_what_is_left_in_it(pair):
    a, b = pair
    delivery = a.send("b", "x", np.ones(1), step=6)
    eventually(lambda: kinds(b) == ["unclaimed"])
    b.end_step(6)
    assert b.pending() == []
    with pytest.raises(tl.Aborted):
        delivery.wait(PATIENCE)


def test_threads_share_a_worker_and_every_value_arrives_once(any_pair):
    a, b = any_pair
    threads, each, received = 4, 300, []

    def send(first):
        sizes = [1, 1, 20_000] * (each // 3)
        for it in [a.send("b", "x", np.full(size, first + at)) for at, size in enumerate(sizes)]:
            it.wait(PATIENCE)

    def receive():
        received.extend([number(b.recv("a", "x", timeout=PATIENCE)) for _ in range(each)])

    running = [threading.Thread(target=send, args=[each * it]) for it in range(threads)]
    running += [threading.Thread(target=receive) for _ in range(threads)]
    for thread in running:
        thread.start()
    for thread in running:
        thread.join()
    assert sorted(received) == list(range(threads * each))


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_retry_into_the_same_out_neither_loses_nor_repeats_a_value(pair, size):
    (a, b), out = pair, np.zeros(size, int)
    handle = b.start_recv("a", "x", out=out)
    first, second = (a.send("b", "x", np.full(size, number)) for number in (1, 2))
    first.wait(PATIENCE)
    retry = b.start_recv("a", "x", out=out)
    second.wait(PATIENCE)
    del handle
    assert (retry.wait(PATIENCE) == 2).all()
    assert (np.asarray(b.recv("a", "x", timeout=PATIENCE)) == 1).all()
