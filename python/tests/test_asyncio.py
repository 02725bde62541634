import asyncio
import gc
import os
import weakref

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually, kinds


def test_a_thousand_tasks_wait_without_a_thread_or_a_descriptor_each(pair):
    a, b = pair

    async def main():
        held = [len(os.listdir(f"/proc/self/{it}")) for it in ("fd", "task")]
        receives = asyncio.gather(*(b.start_recv("a", str(it)) for it in range(1000)))
        await asyncio.sleep(0)
        now = [len(os.listdir(f"/proc/self/{it}")) for it in ("fd", "task")]
        assert now[0] <= held[0] + 10
        assert now[1] <= held[1] + 2
        await asyncio.gather(*(a.send("b", str(it), np.array(it)) for it in range(999, -1, -1)))
        return [int(np.asarray(it)) for it in await receives]

    assert asyncio.run(main()) == list(range(1000))


def test_a_worker_is_used_from_start_to_close_without_blocking_the_loop():
    async def main():
        async with tl.Worker("a") as a, tl.Worker("b") as b:
            a.add_peer("b", b.address)
            fetch = asyncio.ensure_future(b.start_fetch("a", "w", tl.LATEST))
            await asyncio.sleep(0)
            publication = a.publish("w", np.arange(LARGE), step=3)
            assert np.array_equal(np.asarray(await fetch), np.arange(LARGE))
            assert (await b.start_describe("a", "w", tl.LATEST)).step == 3
            await publication.start_withdraw()
            with pytest.raises(tl.NotFound):
                await b.start_fetch("a", "w", 3)

            # Closing lingers for this, and only the loop can receive it.
            delivery, closing = a.send("b", "last", None), asyncio.create_task(a.aclose(PATIENCE))
            while not a.closed:
                await asyncio.sleep(0)
            await b.start_recv("a", "last")
            await asyncio.gather(delivery, closing)
        assert b.closed

    asyncio.run(main())


def test_a_task_that_times_out_has_cancelled_its_operation(pair):
    a, b = pair

    async def main():
        receive, delivery = b.start_recv("a", "x"), a.send("b", "y", np.ones(LARGE))
        for handle in receive, delivery:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(handle, 0.01)
            assert handle.done()
            with pytest.raises(tl.Cancelled):
                await handle
        shielded = b.start_recv("a", "x")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(shielded), 0.01)
        a.send("b", "x", None)
        assert await shielded is None

    asyncio.run(main())


def test_a_task_that_is_cancelled_after_its_value_came_consumes_nothing(pair):
    a, b = pair

    async def main():
        receive = b.start_recv("a", "x")
        task = asyncio.ensure_future(receive)
        await asyncio.sleep(0)
        a.send("b", "x", np.array(1)).wait(PATIENCE)  # The loop does not run meanwhile.
        a.send("b", "x", np.array(2))
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        with pytest.raises(tl.Cancelled):
            receive.wait()
        return [int(np.asarray(await b.start_recv("a", "x"))) for _ in range(2)]

    assert asyncio.run(main()) == [1, 2]


@pytest.mark.parametrize("with_out", [False, True])
def test_a_task_that_is_cancelled_after_done_said_so_loses_no_value(pair, with_out):
    a, b = pair
    out = np.zeros(1, int) if with_out else None

    async def main():
        receive = b.start_recv("a", "x", out=out)
        task = asyncio.ensure_future(receive)
        await asyncio.sleep(0)
        a.send("b", "x", np.array([1]))
        a.send("b", "x", np.array([2]))
        eventually(receive.done)  # The loop does not run meanwhile.
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        return receive

    receive = asyncio.run(main())
    if with_out:
        first = receive.wait(0)
    else:
        with pytest.raises(tl.Cancelled):
            receive.wait(0)
        first = b.recv("a", "x", timeout=PATIENCE)
    second = b.recv("a", "x", timeout=PATIENCE)
    assert [np.asarray(it).item() for it in (first, second)] == [1, 2]


async def time_out_at_once(handle):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(handle, 0)


async def cancel_a_new_task(handle):
    task = asyncio.ensure_future(handle)
    task.cancel("at once")
    with pytest.raises(asyncio.CancelledError, match="at once"):
        await task


async def cancel_a_new_gathering(handle):
    gathering = asyncio.gather(handle)
    gathering.cancel()
    with pytest.raises(asyncio.CancelledError):
        await gathering


early_cancels = pytest.mark.parametrize(
    "cancel", [time_out_at_once, cancel_a_new_task, cancel_a_new_gathering]
)


@early_cancels
@pytest.mark.parametrize("arrived", [False, True])
def test_a_task_that_is_cancelled_before_its_first_step_gives_up_its_receive(pair, cancel, arrived):
    a, b = pair
    out = np.zeros(LARGE, np.uint8)
    receive = b.start_recv("a", "x", out=out)
    if arrived:
        a.send("b", "x", np.ones_like(out)).wait(PATIENCE)
    asyncio.run(cancel(receive))
    assert "recv" not in kinds(b)
    with pytest.raises(tl.Cancelled):
        receive.wait(0)
    out[:] = 7
    del receive
    if not arrived:
        a.send("b", "x", np.ones_like(out))
    assert (np.asarray(b.recv("a", "x", timeout=PATIENCE)) == 1).all()
    assert (out == 7).all()


@early_cancels
def test_a_task_that_is_cancelled_before_its_first_step_ends_its_delivery(pair, cancel):
    delivery = pair[0].send("b", "x", np.ones(LARGE))
    asyncio.run(cancel(delivery))
    with pytest.raises(tl.Cancelled):
        delivery.wait(0)


def test_any_number_of_tasks_can_await_one_handle(pair):
    a, b = pair

    async def main():
        receive = b.start_recv_any("x")

        async def wrapped():
            return await receive

        tasks = [asyncio.create_task(it) for it in (receive, receive, wrapped())]
        await asyncio.sleep(0)
        assert not any(it.done() for it in tasks)
        assert all("pending" in repr(it) for it in tasks)
        a.send("b", "x", None)
        results = [*await asyncio.gather(*tasks), await receive, await asyncio.gather(receive)]
        assert results == [("a", None)] * 4 + [[("a", None)]]

        shared = b.start_recv("a", "x")
        first, second = asyncio.create_task(shared), asyncio.create_task(shared)
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.wait([first, second])
        assert first.cancelled()
        assert isinstance(second.exception(), tl.Cancelled)

    asyncio.run(main())


def test_a_task_that_has_ended_does_not_keep_its_handle(pair):
    a, b = pair

    async def main():
        handles = [b.start_recv("a", "x"), b.start_recv("a", "y")]
        tasks = [asyncio.create_task(it) for it in handles]
        handles = [weakref.ref(it) for it in handles]
        await asyncio.sleep(0)
        a.send("b", "x", None)
        tasks[1].cancel()
        await asyncio.wait(tasks)
        del tasks
        await asyncio.sleep(0)
        assert [it() for it in handles] == [None, None]

    asyncio.run(main())


def test_nothing_writes_to_out_once_a_cancelled_task_has_ended(any_pair):
    a, b = any_pair
    sent, out = np.ones(64 * LARGE, np.uint8), np.zeros(64 * LARGE, np.uint8)

    async def main():
        delivery = a.send("b", "x", sent)
        task = asyncio.ensure_future(b.start_recv("a", "x", out=out))
        await asyncio.sleep(0)
        while not out[:: LARGE // 4].any():
            pass
        while task.cancel():
            await asyncio.sleep(0)
        assert task.cancelled()
        out[:] = 7
        assert kinds(b) == ["unclaimed"]
        assert np.asarray(await b.start_recv("a", "x")).min() == 1
        await delivery
        assert out.min() == 7

    asyncio.run(main())


def test_loops_that_come_and_go_leave_no_descriptor(pair):
    a, b = pair

    async def main():
        await asyncio.gather(b.start_recv("a", "x"), a.send("b", "x", None))

    def descriptors():
        asyncio.run(main())
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    before = descriptors()
    for _ in range(20):
        asyncio.run(main())
    assert descriptors() <= before + 2
