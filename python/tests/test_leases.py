"""Publications that end by themselves, and fetches that do not wait."""

import asyncio
import signal
import time
import weakref

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL, eventually, kinds, stop


@pytest.fixture
def trio(pair):
    with tl.Worker("c") as c:
        c.add_peer("a", pair[0].address)
        yield *pair, c


@pytest.mark.parametrize("size", [SMALL, 4 * LARGE])
@pytest.mark.parametrize("readers", [2, ["b:0", "c"]], ids=str)
def test_it_ends_once_its_readers_have_fetched_or_released_it(trio, size, readers):
    a, b, c = trio
    value = np.ones(size)
    publication, alive = a.publish("kv", value, 3, readers=readers), weakref.ref(value)
    del value
    for _ in range(2):
        b.fetch("a", "kv", 3)
    c.describe("a", "kv", 3)
    c.fetch("a", "kv", 3, release=False)
    with pytest.raises(tl.InvalidArgument):
        c.fetch("a", "kv", 3, out=np.zeros(1))
    with pytest.raises(tl.DeadlineExceeded):
        publication.wait(0.05)
    assert publication.ended is None
    c.release("a", "kv", 3)
    assert (publication.wait(PATIENCE), publication.ended, kinds(a)) == ("read", "read", [])
    eventually(lambda: alive() is None)
    with pytest.raises(tl.NotFound):
        b.fetch("a", "kv", 3)
    c.release("a", "kv", 3).wait(PATIENCE)
    publication.withdraw()
    assert publication.ended == "read"


def test_a_worker_that_is_not_named_does_not_count(trio):
    a, b, c = trio
    publication = a.publish("kv", 1, readers=["b"])
    assert c.fetch("a", "kv") == 1
    c.release("a", "kv").wait(PATIENCE)
    assert b.fetch("a", "kv") == 1
    assert publication.wait(PATIENCE) == "read"


def test_a_release_may_come_first_and_lets_a_waiting_fetch_finish(trio):
    a, b, c = trio
    b.release("a", "kv")
    fetch = c.start_fetch("a", "kv", like="numpy")
    # Each of these is answered after its worker's call above has been filed.
    for reader in b, c:
        with pytest.raises(tl.NotFound):
            reader.describe("a", "kv", wait=False)
    assert a.publish("kv", np.ones(LARGE), readers=1).wait(PATIENCE) == "read"
    assert fetch.wait().sum() == LARGE


def test_a_release_that_was_dropped_outlives_its_workers_close(pair):
    publication = pair[0].publish("kv", 1, readers=1)
    with tl.Worker("brief", linger=PATIENCE) as brief:
        brief.add_peer("a", pair[0].address)
        brief.release("a", "kv")
    assert publication.wait(PATIENCE) == "read"


def test_a_release_that_outlasts_the_linger_is_logged(pair, caplog):
    pair[1].release("a", "never")
    pair[1].close(0)
    assert 'closed with a release pending key="\\"never\\"" peer=a' in caplog.messages


@pytest.mark.parametrize("renewer", ["publisher", "reader"])
def test_a_lease_runs_out_unless_it_is_renewed(pair, renewer):
    a, b = pair
    publication = a.publish("kv", 1, readers=1, lease=2)
    renew = publication.renew if renewer == "publisher" else lambda: b.renew("a", "kv").wait()
    for _ in range(25):
        time.sleep(0.1)
        last = time.monotonic()
        renew()
    assert publication.wait(PATIENCE) == "expired"
    assert time.monotonic() - last >= 2
    for late in renew, lambda: b.fetch("a", "kv"):
        with pytest.raises(tl.NotFound):
            late()


def test_a_fetch_that_outlasts_the_lease_fails_and_holds_nothing_up(pair, python):
    a = pair[0]
    reader = python(
        """
        worker = tl.Worker("c")
        worker.add_peer("a", sys.argv[1])
        fetch = worker.start_fetch("a", "kv")
        try:
            worker.describe("a", "kv", wait=False)
        except tl.NotFound:
            print("waiting")
        try:
            fetch.wait()
        except tl.NotFound as error:
            print(error)
        """,
        a.address,
    )
    assert reader.line() == "waiting"
    stop(reader.pid)
    publication = a.publish("kv", np.ones(4 * LARGE), readers=1, lease=PATIENCE)
    publication.renew(0.2)
    assert publication.wait(5) == "expired"
    reader.send_signal(signal.SIGCONT)
    assert "the lease ran out" in reader.finish()


def test_every_other_end_is_a_withdrawal_and_a_cancelled_wait_is_none(pair):
    a, b = pair
    withdrawn, stepped, closed = (a.publish("kv", 1, step, lease=PATIENCE) for step in range(3))

    async def give_up():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(withdrawn.start_wait(), 0.01)

    asyncio.run(give_up())
    assert b.fetch("a", "kv") == 1
    withdrawn.withdraw()
    a.end_step(1)
    a.close()
    assert {it.wait(PATIENCE) for it in (withdrawn, stepped, closed)} == {"withdrawn"}


@pytest.mark.parametrize("step", [0, 5, tl.LATEST], ids=str)
def test_a_fetch_can_refuse_to_wait(pair, step):
    a, b = pair
    for call in b.fetch, b.describe:
        with pytest.raises(tl.NotFound, match="published") as caught:
            call("a", "kv", step, wait=False)
        assert caught.value.peer == "a"
    a.publish("kv", 1, 5 if step else 0)
    assert b.fetch("a", "kv", step, wait=False) == 1


@pytest.mark.parametrize(
    "options",
    [{"readers": it} for it in (0, -1, [], "b", True, [1], ["no name!"], 1.5)] + [{"lease": -1}],
    ids=str,
)
def test_wrong_options_publish_nothing(pair, options):
    with pytest.raises(tl.InvalidArgument):
        pair[0].publish("kv", 1, **options)
    assert kinds(pair[0]) == []
