"""Weight sync in one process: relay and deltas."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from conftest import eventually
from weights_job import SHAPE, matrix, publish, read


class TestRelay:
    def test_sixteen_readers_take_one_copy_from_the_trainer(self, job):
        ranks, whole, readers = job.ranks(2), matrix(1), [job.reader() for _ in range(16)]
        publish(ranks, whole, 1)
        with ThreadPoolExecutor(16) as pool:
            outs = pool.map(read, readers[1:], [whole] * 15)
            assert all(np.array_equal(out, whole) for out in outs)
        assert np.array_equal(read(readers[0], whole), whole)
        assert sum(it.stats().from_trainers for it in readers) <= 2 * whole.nbytes
        assert readers[0].stats().from_trainers == 0

    def test_a_reader_that_changes_its_tensors_spoils_no_other(self, job):
        whole, first, second = matrix(1), job.reader(), job.reader()
        publish(job.ranks(2), whole, 1)
        read(first, whole)[-1, -1] += 1
        assert np.array_equal(read(second, whole), whole)
        assert second.stats().relays_replaced == 1

    def test_a_new_subscriber_may_fill_the_memory_that_an_old_one_serves(self, job):
        whole, out = matrix(1), {"w": np.zeros(SHAPE, np.float32)}
        publish(job.ranks(1), whole, 1)
        for reader in [job.reader() for _ in range(12)]:
            out["w"][...] = 0
            reader.update(out)
            assert np.array_equal(out["w"], whole)

    def test_without_relay_a_reader_neither_serves_nor_takes(self, job):
        whole, readers = matrix(1), [job.reader(relay=it) for it in (False, True, False)]
        publish(job.ranks(1), whole, 1)
        for reader in readers:
            read(reader, whole)
        assert [it.stats().from_relays for it in readers] == [0, 0, 0]

    def test_release_lets_go_of_out(self, job):
        whole, first, second = matrix(1), job.reader(), job.reader()
        publish(job.ranks(1), whole, 1)
        memory = weakref.ref(read(first, whole))
        assert memory() is not None
        first.release()
        eventually(lambda: memory() is None)
        assert np.array_equal(read(second, whole), whole)

    def test_release_takes_any_timeout_and_does_not_wait_for_a_version_to_come(self, job):
        rank, reader, out = job.rank(0, 1), job.reader(), {"w": np.zeros(1)}
        rank.publish(out, 1)
        reader.update(out)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(reader.update, out, 2, float("inf"))
            eventually(lambda: reader.progress() is None)
            reader.release(float("inf"))
            rank.publish(out, 2)
            assert waiting.result() == 2
        rank.close(float("inf"))


def changed(whole, part, seed):
    new, random = whole.copy(), np.random.default_rng(seed)
    new.reshape(-1)[random.choice(new.size, int(new.size * part), replace=False)] += 1
    return new


class TestDeltas:
    @pytest.fixture
    def synced(self, job):
        """Two readers that have version 1, and the bytes that an update of one takes."""
        ranks, whole = job.ranks(2, delta=True), matrix(1).astype(ml_dtypes.bfloat16)
        publish(ranks, whole, 1)
        readers = [job.reader(), job.reader()]
        outs = [read(it, whole) for it in readers]

        def update(number, expected):
            before = readers[number].stats()
            readers[number].update({"w": outs[number]})
            after = readers[number].stats()
            assert outs[number].tobytes() == expected.tobytes()
            moved = (
                after.from_trainers - before.from_trainers,
                after.from_relays - before.from_relays,
            )
            return tuple(it / whole.nbytes for it in moved)

        return ranks, whole, outs, update

    def test_two_percent_of_the_elements_take_under_five_of_the_bytes(self, synced):
        ranks, whole, _, update = synced
        for version in 2, 3:
            publish(ranks, whole := changed(whole, 0.02, version), version)
            (part, none), relayed = update(0, whole), update(1, whole)
            assert 0.02 < part < 0.035
            assert relayed == (none, part) == (0, part)

    def test_a_base_that_has_changed_is_mended_chunk_by_chunk(self, synced):
        ranks, whole, outs, update = synced
        publish(ranks, new := changed(whole, 0.02, 2), 2)
        outs[0][0, :100] = -1
        assert 0.1 < update(0, new)[0] < 0.6
        outs[1][...] = 0
        assert update(1, new)[1] > 1

    def test_a_dense_change_or_a_retired_base_gets_the_whole_version(self, synced):
        ranks, whole, _, update = synced
        publish(ranks, whole := changed(whole, 0.9, 2), 2)
        assert update(0, whole) == (1, 0)
        publish(ranks, whole := changed(whole, 0.02, 3), 3)
        assert update(1, whole) == (1, 0)

    def test_a_delta_is_taken_after_the_cast_and_mends_a_wider_out(self, job):
        ranks, reader, whole = job.ranks(1, delta=True, dtype="bfloat16"), job.reader(), matrix(1)
        publish(ranks, whole, 1)
        out = read(reader, whole)
        out.view(np.uint32)[...] |= 1
        publish(ranks, whole := whole * np.float32(1.0001), 2)
        reader.update({"w": out})
        assert np.array_equal(out, whole.astype(ml_dtypes.bfloat16))
        assert reader.stats().from_trainers < 0.53 * whole.nbytes
