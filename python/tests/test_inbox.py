"""`Worker.incoming`, and what can be done with an offer."""

import asyncio
import contextlib
import signal
import threading

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL, eventually, kinds, stop
from tensorlane import weights

SIZES = [0, SMALL, LARGE // 8, 4 * LARGE]


def has(worker, count):
    eventually(lambda: kinds(worker).count("unclaimed") == count)


def take(inbox):
    offer = next(inbox)
    return offer.peer, offer.accept().wait(PATIENCE)


@pytest.fixture
def client():
    """Makes workers that are connected to a server."""
    with contextlib.ExitStack() as stack:

        def client(name, server):
            worker = tl.Worker(name)
            stack.callback(worker.close, 0)
            worker.add_peer(server.name, server.address)
            return worker

        yield client


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("step", [0, 7])
def test_an_offer_shows_the_structure_and_is_accepted_into_chosen_memory(any_pair, size, step):
    a, b = any_pair
    a.send("b", "other", 1)
    delivery = a.send("b", "job/1", {"id": "r-1", "kv": np.ones(size, np.float32)}, step)
    offer = next(b.incoming("job/", PATIENCE))
    assert (offer.peer, offer.name, offer.step, offer.nbytes) == ("a", "job/1", step, 4 * size)
    assert offer.structure == {"id": "r-1", "kv": tl.TensorSpec("float32", (size,), 4 * size)}
    assert not delivery.done()
    kv = np.zeros(size, np.float32)
    got = offer.accept({"kv": kv}).wait(PATIENCE)
    assert (got["id"], got["kv"] is kv, kv.sum()) == ("r-1", True, size)
    delivery.wait(PATIENCE)
    for again in lambda: offer.accept().wait(), offer.reject:
        with pytest.raises(tl.FailedPrecondition, match="accepted or received already"):
            again()
    with pytest.raises(tl.DeadlineExceeded):
        next(b.incoming("job/", 0))


@pytest.mark.parametrize("size", SIZES)
def test_the_sender_hears_why_it_was_rejected(pair, size):
    a, b = pair
    rejected = a.send("b", "job", np.ones(size))
    a.send("b", "job", 2)
    assert next(b.incoming()).reject("the pool is full")
    with pytest.raises(tl.Aborted, match="rejected by b: the pool is full") as caught:
        rejected.wait(PATIENCE)
    assert caught.value.fate == "not delivered"
    assert b.recv("a", "job") == 2


@pytest.mark.parametrize("size", SIZES)
def test_an_offer_that_is_dropped_consumes_nothing(pair, size):
    a, b = pair
    deliveries = [a.send("b", "job", (number, np.ones(size))) for number in range(2)]
    has(b, 2)
    inbox = b.incoming("job", PATIENCE)
    for _ in range(3):
        assert next(inbox).structure[0] == 0
    offer = next(inbox)
    offer.close()
    with pytest.raises(tl.FailedPrecondition, match="closed"):
        offer.accept()
    assert not deliveries[0].done()
    assert [b.recv("a", "job")[0] for _ in range(2)] == [0, 1]


@pytest.mark.parametrize("size", SIZES[1:])
def test_an_accept_that_fails_or_is_dropped_consumes_nothing(pair, size):
    a, b = pair
    a.send("b", "job", np.ones(size))
    inbox = b.incoming("", PATIENCE)
    offer = next(inbox)
    with pytest.raises(tl.InvalidArgument):
        offer.accept(np.zeros(size + 1)).wait()
    # The first offer is still in its variable, as in a loop.
    next(inbox).accept(np.zeros(size)).close()
    assert next(inbox).structure.shape == (size,)
    assert offer.accept(like="numpy").wait().sum() == size
    assert kinds(b) == []


@pytest.mark.parametrize("size", SIZES[1:])
def test_offers_of_one_name_come_in_order_and_are_accepted_in_any(any_pair, size):
    a, b = any_pair
    deliveries = [a.send("b", "job", np.full(size, number)) for number in range(5)]
    inbox = b.incoming("job", PATIENCE)
    offers = [next(inbox) for _ in deliveries]
    handles = [offer.accept(like="numpy") for offer in reversed(offers)]
    assert [set(it.wait(PATIENCE)) for it in handles] == [{4}, {3}, {2}, {1}, {0}]
    for delivery in deliveries:
        delivery.wait(PATIENCE)


def test_order_holds_however_many_offers_are_open(pair):
    a, b = pair
    for number in range(400):
        a.send("b", "job", number)
    inbox = b.incoming("", PATIENCE)
    offers = [next(inbox) for _ in range(300)]
    has(b, 400)
    offers.pop()
    assert [take(inbox)[1] for _ in range(101)] == list(range(299, 400))


def test_each_request_may_have_an_inbox_of_its_own(pair):
    a, b = pair

    async def main():
        waits = [asyncio.ensure_future(anext(b.incoming(f"é/{it}/"))) for it in range(500)]
        await asyncio.sleep(0)
        for number in range(1000):
            a.send("b", f"é/{number}/x", number)
        return [offer.structure for offer in await asyncio.gather(*waits)]

    assert asyncio.run(main()) == list(range(500))
    assert [take(b.incoming(f"é/{it}/", PATIENCE))[1] for it in range(1000)] == list(range(1000))


def test_a_rejection_says_if_a_dropped_accept_has_told_the_sender_of_success(pair):
    a, b = pair
    delivery = a.send("b", "job", np.ones(LARGE))
    offer = next(b.incoming("", PATIENCE))
    handle = offer.accept()
    delivery.wait(PATIENCE)
    handle.close()
    assert (offer.reject("busy"), kinds(b)) == (False, [])


def test_a_value_that_keeps_being_dropped_hides_no_other(pair):
    a, b = pair
    for name in "job/a", "job/a", "job/a", "job/b":
        a.send("b", name, 0)
    has(b, 4)
    assert "job/b" in [next(b.incoming("job/")).name for _ in range(5)]


def test_senders_take_turns(pair, client):
    a, b = pair
    for number in range(500):
        a.send("b", f"job/{number}", number)
    has(b, 500)
    late = client("late", b)
    for number in range(2):
        late.send("b", "job/x", number)
    has(b, 502)
    taken = [take(b.incoming("job/")) for _ in range(6)]
    assert taken == [("a", 0), ("late", 0), ("a", 1), ("late", 1), ("a", 2), ("a", 3)]


@pytest.mark.parametrize("length", [10_000, 50_000])
def test_a_sender_that_fills_the_memory_makes_way_for_another(client, length):
    with tl.Worker("server", max_unclaimed_bytes=LARGE) as server:
        flooder, other = client("flooder", server), client("other", server)
        tokens = list(range(10_000))
        flood = [flooder.send("server", "job", (number, tokens)) for number in range(30)]
        eventually(flood[-1].done)
        delivery = other.send("server", "job", (0, [0] * length))
        eventually(lambda: any(it.peer == "other" for it in server.pending()))
        full = len(server.pending())
        assert full >= 8
        taken = [take(server.incoming()) for _ in range(full)]
        delivery.wait(PATIENCE)
        assert [it[0] for peer, it in taken if peer == "flooder"] == list(range(full - 1))
        for turned_away in flood[full - 1 :]:
            with pytest.raises(tl.ResourceExhausted) as caught:
                turned_away.wait(PATIENCE)
            assert caught.value.fate == "not delivered"


def test_fetches_that_wait_leave_room_for_values(client):
    with tl.Worker("server", max_unclaimed_bytes=LARGE) as server:
        reader = client("reader", server)
        releases = [reader.release("server", f"kv/{it}") for it in range(5000)]
        with pytest.raises(tl.ResourceExhausted):
            releases[-1].wait(PATIENCE)
        client("other", server).send("server", "job", [0] * 10_000)
        assert take(server.incoming("", PATIENCE)) == ("other", [0] * 10_000)


def test_fetches_that_wait_push_values_out_for_no_more_than_half_a_senders_share(client):
    with tl.Worker("server", max_unclaimed_bytes=LARGE) as server:
        senders = [client(f"sender{number}", server) for number in range(10)]
        for sender in senders * 10:
            sender.send("server", "job", [0] * 1200)
        has(server, 100)
        reader = client("reader", server)
        releases = [reader.release("server", f"kv/{it}") for it in range(5000)]
        with pytest.raises(tl.ResourceExhausted):
            releases[-1].wait(PATIENCE)
        assert kinds(server).count("unclaimed") >= 100 - 10 // 2


SENDER = """
    worker = tl.Worker("c")
    worker.add_peer("b", sys.argv[1])
    for _ in range(int(sys.argv[2])):
        worker.send("b", "job", np.ones(1 << 22))
    input()
"""


@pytest.mark.parametrize("after_the_offer", [False, True])
def test_a_sender_that_has_stopped_is_passed_over(pair, python, after_the_offer):
    a, b = pair
    stopped, inbox = python(SENDER, b.address, 3), b.incoming("", PATIENCE)
    has(b, 3)
    offer = next(inbox) if after_the_offer else None
    stop(stopped.pid)
    for number in range(4):
        a.send("b", "job", number)
    has(b, 7)
    # Before the offer it is pinged at once. After it, that takes a tick, which may come late.
    with pytest.raises(tl.DeadlineExceeded):
        (offer or next(inbox)).accept(timeout=2 if after_the_offer else 0.5).wait()
    assert [take(inbox) for _ in range(4)] == [("a", number) for number in range(4)]
    with pytest.raises(tl.DeadlineExceeded):
        next(b.incoming("", 0.2))
    stopped.send_signal(signal.SIGCONT)
    assert [take(inbox)[0] for _ in range(3)] == ["c"] * 3


def test_a_value_that_is_lost_with_its_sender_is_not_skipped_in_silence(pair, python):
    b = pair[1]
    killed, inbox = python(SENDER, b.address, 5), b.incoming("", PATIENCE)
    has(b, 5)
    offer = next(inbox)
    killed.kill()
    has(b, 0)
    with pytest.raises(tl.Unavailable):
        offer.accept().wait()
    python(SENDER, b.address, 1)
    offer = next(inbox)
    with pytest.raises(tl.Unavailable):
        offer.accept().wait()
    assert take(inbox)[1].shape == (1 << 22,)


def test_what_has_arrived_of_a_stopped_sender_is_offered_once_it_is_given_up(pair, python):
    b = pair[1]
    sender = python(SENDER.replace("input()", 'worker.send("b", "note", 7); input()'), b.address, 1)
    has(b, 2)
    stop(sender.pid)
    with pytest.raises(tl.DeadlineExceeded):
        next(b.incoming("job", PATIENCE)).accept(timeout=2).wait()
    sender.kill()
    assert take(b.incoming("", PATIENCE)) == ("c", 7)


def test_an_accept_says_why_its_value_has_gone(pair):
    a, b = pair
    delivery = a.send("b", "job/1", np.ones(LARGE))
    a.send("b", "job/2", 1, step=3)
    a.send("b", "job/3", 1)
    inbox = b.incoming("job/", PATIENCE)
    cancelled, aborted, taken = (next(inbox) for _ in range(3))
    delivery.cancel()
    a.abort(3, "never mind")
    b.recv("a", "job/3")
    has(b, 0)
    for offer, error in (
        (cancelled, tl.Cancelled),
        (aborted, tl.Aborted),
        (taken, tl.FailedPrecondition),
    ):
        with pytest.raises(error):
            offer.accept().wait()
    assert not cancelled.reject("too late")


def test_a_receive_that_waits_comes_before_the_inbox(pair):
    a, b = pair
    named = b.start_recv("a", "job/1")
    a.send("b", "job/1", 1)
    a.send("b", "job/2", 2)
    assert (take(b.incoming("job/", PATIENCE)), named.wait()) == (("a", 2), 1)


def test_threads_on_inboxes_that_overlap_get_each_value_once_and_end_with_the_worker(pair):
    a, b = pair
    got = []

    def serve(prefix):
        for offer in b.incoming(prefix):
            got.append(offer.accept().wait())

    threads = [threading.Thread(target=serve, args=[it]) for it in ("", "job/", "job/", "job/1")]
    for thread in threads:
        thread.start()
    for number in range(2000):
        a.send("b", f"job/{number % 20}", number)
    eventually(lambda: len(got) >= 2000)
    b.close()
    for thread in threads:
        thread.join()
    assert sorted(got) == list(range(2000))


def test_an_inbox_of_everything_leaves_weight_sync_alone(pair):
    a, b = pair
    offers = []
    threads = [threading.Thread(target=offers.extend, args=[it.incoming()]) for it in pair]
    for thread in threads:
        thread.start()
    eventually(lambda: all(kinds(it) == ["recv"] for it in pair))
    weights.Publisher(a, "policy", "a").publish({"w": np.ones(LARGE)}, 1)
    assert weights.Subscriber(b, "policy", "a").update({"w": np.zeros(LARGE)}) == 1
    for worker, thread in zip(pair, threads, strict=True):
        worker.close(0)
        thread.join()
    assert offers == []


def test_async_for_serves_and_a_cancelled_wait_consumes_nothing(pair):
    a, b = pair

    async def main():
        for number in range(50):
            waiting = asyncio.ensure_future(anext(b.incoming("job")))
            await asyncio.sleep(0)
            a.send("b", "job", number)
            if number % 2:
                has(b, 1)
            waiting.cancel()
            with pytest.raises(asyncio.CancelledError):
                await waiting
            assert await (await anext(b.incoming("job", PATIENCE))).accept() == number
        a.send("b", "job", "last")
        async for offer in b.incoming("job", PATIENCE):
            last = await offer.accept()
            await b.aclose()
        return last

    assert asyncio.run(main()) == "last"


def test_ctrl_c_leaves_no_wait_behind(python):
    program = python("""
        import signal
        worker = tl.Worker("a")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            next(worker.incoming())
        except KeyboardInterrupt:
            worker.send("a", "job", 7)
            print(next(worker.incoming(timeout=60)).accept().wait())
    """)
    assert program.finish() == "7\n"
