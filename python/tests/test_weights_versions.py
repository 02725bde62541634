"""Weight sync in one process: whole versions, and restarts."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorlane as tl
from conftest import PATIENCE, eventually
from weights_job import matrix, publish, read


class TestVersions:
    def test_a_version_shows_only_once_every_rank_has_published_it(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (4, 4))
        publish(ranks, whole, 1)
        publish(ranks, whole + 1, 2, only=0)
        assert np.array_equal(read(reader, whole), whole)
        with pytest.raises(tl.DeadlineExceeded, match=r"2 has yet to be published by rank 1$"):
            reader.wait(after=1, timeout=0)
        with ThreadPoolExecutor() as pool:
            waits = pool.submit(reader.wait, 1), pool.submit(read, reader, whole, 2)
            publish(ranks, whole + 1, 2, only=1)
            assert waits[0].result() == reader.wait(after=-1) == 2
            assert np.array_equal(waits[1].result(), whole + 1)

    def test_a_wait_sends_nothing_while_nothing_happens(self, job):
        job.rank(0, 1).publish({}, 1)
        reader, worker = job.reader(), job.workers["reader:1"]
        reader.wait()
        before = worker.stats()[0].sent
        with pytest.raises(tl.DeadlineExceeded):
            reader.wait(after=1, timeout=1)
        assert worker.stats()[0].sent - before <= 2

    def test_a_snapshot_keeps_its_values_and_only_keep_of_them_are_held(self, job):
        ranks, reader, whole = job.ranks(2, keep=3), job.reader(), matrix(0)
        for version in 1, 2, 4, 5:
            whole[...] = version
            publish(ranks, whole, version)
        job.root.end_step(4)
        for version in 5, 2, 4:
            assert (read(reader, whole, version) == version).all()
        assert sum(it.stats().snapshot_bytes for it in ranks) == 3 * whole.nbytes
        for version in 0, 1, 3:
            with pytest.raises(tl.NotFound, match=f"version {version} was skipped or"):
                read(reader, whole, version)

    def test_a_version_that_one_rank_skips_fails_its_waiters_at_once(self, job):
        ranks, whole = job.ranks(2), matrix(1, (4, 4))
        publish(ranks, whole, 1, only=0)
        publish(ranks, whole, 2, only=0)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(read, job.reader(), whole, 1)
            publish(ranks, whole, 3, only=1)
            with pytest.raises(tl.NotFound, match="by rank 1"):
                waiting.result()

    def test_live_memory_is_not_copied_and_its_next_version_retires_the_last(self, job):
        ranks, reader, whole = job.ranks(1), job.reader(), matrix(1)
        publish(ranks, whole, 1, copy=False)
        assert np.array_equal(read(reader, whole), whole)
        publish(ranks, whole, 2, copy=False)
        assert ranks[0].stats().snapshot_bytes == 0
        with pytest.raises(tl.NotFound):
            read(reader, whole, 1)
        ranks[0].retire()
        memory, whole = weakref.ref(whole), None
        gc.collect()
        eventually(lambda: memory() is None)

    @pytest.mark.parametrize("keep", [1, 2])
    def test_readers_of_a_trainer_that_never_pauses_see_no_mixture(self, job, keep):
        ranks, in_step = job.ranks(2, keep=keep, delta=keep > 1), threading.Barrier(2)

        def train(rank):
            whole = np.zeros((1200, 2048), np.float32)
            for version in range(1, 1 << 20):
                whole[:, ::64] = version
                publish(ranks, whole, version, only=rank)
                in_step.wait()

        def follow(reader):
            out = np.zeros((1200, 2048), np.float32)
            for _ in range(15):
                version = reader.update({"w": out}, timeout=PATIENCE)
                assert (out[:, ::64] == version).all()
                assert out.sum(dtype=float) == version * out.size / 64

        with ThreadPoolExecutor(5) as pool:
            trainers = [pool.submit(train, rank) for rank in (0, 1)]
            try:
                list(pool.map(follow, [job.reader() for _ in range(3)]))
            finally:
                in_step.abort()
        assert all(isinstance(it.exception(), threading.BrokenBarrierError) for it in trainers)

    @pytest.mark.parametrize("order", [(0, 1), (1, 0)])
    @pytest.mark.parametrize("version", [3, 9, 12])
    def test_new_publishers_begin_a_new_run_in_any_order(self, job, version, order):
        ranks, reader, old, new = job.ranks(2), job.reader(), matrix(1, (4, 4)), matrix(2, (4, 4))
        publish(ranks, old, 9)
        out = {"w": np.zeros_like(old)}
        assert reader.update(out) == 9
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(reader.wait, 9, PATIENCE)
            for rank in order:
                ranks[rank] = job.rank(rank, 2)
                publish(ranks, new, version, only=rank)
            assert waiting.result() == reader.update(out) == version
        assert np.array_equal(out["w"], new)

    def test_a_rank_of_the_old_run_does_not_complete_a_version_of_the_new(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (4, 4))
        publish(ranks, whole, 1)
        read(reader, whole)
        ranks[0] = job.rank(0, 2)
        publish(ranks, whole + 1, 1, only=0)
        with pytest.raises(tl.DeadlineExceeded, match="rank 1"):
            reader.wait(timeout=1)
        publish(ranks, whole + 2, 2)
        assert np.array_equal(read(reader, whole), whole + 2)

    def test_a_new_rank_does_not_complete_a_version_of_the_old_run(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (4, 4))
        publish(ranks, whole, 1)
        publish(ranks, whole, 2, only=0)
        ranks[1] = job.rank(1, 2)
        publish(ranks, whole + 1, 2, only=1)
        with pytest.raises(tl.NotFound, match="from before rank 1 restarted"):
            read(reader, whole, 2)
        ranks[0] = job.rank(0, 2)
        publish(ranks, whole + 1, 2, only=0)
        assert np.array_equal(read(reader, whole), whole + 1)

    def test_nor_does_one_that_replaces_a_rank_that_was_killed(self, job, python):
        text = """
            from tensorlane.weights import Publisher
            worker = tl.Worker("trainer:1")
            worker.add_peer("trainer", sys.argv[1])
            publisher = Publisher(worker, "policy", rank=1, size=2)
            for version in sys.stdin:
                print(publisher.publish({}, int(version)))
        """
        root, reader = job.rank(0, 2), job.reader()
        for version in 1, 2:
            root.publish({}, version)
            (other := python(text, job.root.address)).say(version)
            other.line()
            if version == 1:
                assert reader.wait() == 1
                other.kill()
        with pytest.raises(tl.NotFound, match="from before rank 1 restarted"):
            reader.update({}, 2)
        other.say(3)
        root.publish({}, 3)
        assert reader.update({}, timeout=PATIENCE) == 3

    def test_a_rank_does_not_carry_its_first_version_into_the_next_run(self, job):
        ranks, whole = job.ranks(2), matrix(1, (4, 4))
        publish(ranks, whole, 1, only=1)
        ranks[0] = job.rank(0, 2)
        publish(ranks, whole + 1, 1, only=0)
        with pytest.raises(tl.DeadlineExceeded, match="published by rank 1"):
            job.reader().wait(timeout=1)

    def test_a_number_from_the_run_before_is_stale_until_an_update_has_succeeded(self, job):
        reader = job.reader()
        job.rank(0, 1).publish({}, 100)
        assert reader.update({}) == 100
        job.rank(0, 1).publish({}, 1)
        assert [reader.wait(100, PATIENCE), reader.wait(100, PATIENCE)] == [1, 1]
        assert reader.update({}) == 1
        for after in 1, 100:
            with pytest.raises(tl.DeadlineExceeded):
                reader.wait(after, 0)

    def test_ranks_that_lose_the_root_for_a_while_keep_their_versions(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (4, 4))
        publish(ranks, whole, 1)
        publish(ranks, whole + 1, 2, only=1)
        job.root.remove_peer("trainer:1")
        assert np.array_equal(read(reader, whole), whole)
        publish(ranks, whole + 1, 2, only=0)
        assert np.array_equal(read(reader, whole, 2), whole + 1)

    def test_ranks_and_readers_may_come_before_rank_0(self, job):
        late, reader, whole = job.rank(1, 2), job.reader(), matrix(1, (4, 4))
        publish([None, late], whole, 1, only=1)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(read, reader, whole)
            publish([job.rank(0, 2), late], whole, 1, only=0)
            assert np.array_equal(waiting.result(), whole)
