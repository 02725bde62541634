"""Weight sync between hosts made of namespaces, whose capped links keep updates under way."""

import math
import signal
import time

import pytest

import tensorlane as tl
from conftest import eventually
from hosts import Cluster, call_all

pytestmark = pytest.mark.usefixtures("only_loopback")

SHAPES = {f"layer.{number}": (1024, 1024) for number in range(12)}
SIZE = 2 * sum(map(math.prod, SHAPES.values()))
MEGABITS = 160


@pytest.fixture
def cluster():
    with Cluster(4, SHAPES, MEGABITS) as cluster:
        cluster.trainer.call("publish", 1, True)
        call_all(cluster.readers, "subscribe", cluster.address)
        yield cluster


def chain(cluster, second=("update", 1)):
    """Slows the trainer, and starts each reader once the one before it has bytes."""
    cluster.trainer.call("cap", 4)
    for number, reader in enumerate(cluster.readers):
        reader.begin(*(second if number == 1 else ("update", 1)))
        eventually(lambda reader=reader: reader.received() > 100_000)


def assert_synced(cluster, readers):
    assert len(set(call_all([cluster.trainer, *readers], "digest"))) == 1


def test_one_copy_leaves_the_trainer_and_then_one_delta(cluster):
    call_all(cluster.readers, "update", 1)
    assert_synced(cluster, cluster.readers)
    before = call_all(cluster.hosts, "sent")
    assert max(before) < 1.2 * SIZE
    cluster.trainer.call("publish", 2)
    call_all(cluster.readers, "update", 2)
    assert_synced(cluster, cluster.readers)
    after = call_all(cluster.hosts, "sent")
    assert max(new - old for old, new in zip(before, after, strict=True)) < 0.05 * SIZE


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=lambda it: it.name)
def test_a_relay_that_dies_or_stops_is_replaced_by_the_one_before_it(cluster, fault):
    first, _, *behind = cluster.readers
    chain(cluster, second=("update_until", 1, 0.4, fault))
    cluster.trainer.call("cap", MEGABITS)
    stats = [it.result()[1] for it in (first, *behind)]
    assert stats[1].relays_replaced >= 1
    assert sum(it.from_trainers for it in stats) < 1.1 * SIZE
    assert_synced(cluster, [first, *behind])


def test_a_stopped_reader_holds_up_no_publish_and_is_mended_when_it_goes_on(cluster):
    reader = cluster.readers[0]
    reader.begin("update_until", 1, 0.2, signal.SIGSTOP)
    eventually(reader.is_stopped)
    for version in 2, 3:
        cluster.trainer.call("publish", version)
    reader.signal(signal.SIGCONT)
    with pytest.raises(tl.NotFound, match=r"`out` is mixed: version 1: rank 0: .* retired"):
        reader.result()
    reader.call("update", 3)
    assert_synced(cluster, [reader])


@pytest.mark.parametrize("place", [0, 1])
def test_a_slow_relay_is_passed_over(cluster, place):
    """At its rate the others would take over three minutes, which is past their timeout."""
    slow, others = cluster.readers[place], cluster.readers[place + 1 :]
    slow.call("cap", 1)
    chain(cluster)
    cluster.trainer.call("cap", MEGABITS)
    assert sum(it.result()[1].relays_replaced for it in others) >= 1
    assert_synced(cluster, others)


def test_a_slow_relay_does_not_break_up_the_chain_behind_it():
    with Cluster(7, SHAPES, 40) as cluster:
        cluster.trainer.call("publish", 1)
        call_all(cluster.readers, "subscribe", cluster.address)
        slow, *others = cluster.readers
        slow.call("cap", 2)
        slow.begin("update", 1)
        eventually(lambda: slow.received() > 100_000)
        assert sum(stats.relays_replaced for _, stats in call_all(others, "update", 1)) == 1
        assert_synced(cluster, others)


def test_a_reader_does_not_blame_its_relay_for_a_pause_of_its_own(cluster):
    relay, reader, *_ = cluster.readers
    relay.call("update", 1)
    reader.begin("update_until", 1, 0.02, signal.SIGSTOP)
    eventually(reader.is_stopped)
    time.sleep(3)
    reader.signal(signal.SIGCONT)
    _, stats = reader.result()
    assert stats.relays_replaced == 0
    assert stats.from_trainers < 0.1 * SIZE
    assert_synced(cluster, [reader])


def test_a_trainer_that_dies_fails_every_reader_and_says_that_out_is_mixed(cluster):
    chain(cluster)
    cluster.trainer.signal(signal.SIGKILL)
    for reader in cluster.readers:
        with pytest.raises(tl.Unavailable, match=r"`out` is mixed: version 1: rank 0"):
            reader.result()


def test_ctrl_c_ends_an_update_and_says_that_out_is_mixed(cluster):
    reader = cluster.readers[0]
    with pytest.raises(KeyboardInterrupt, match="`out` is mixed"):
        reader.call("update_until", 1, 0.1, signal.SIGINT)
    reader.call("update", 1)
    assert_synced(cluster, [reader])
