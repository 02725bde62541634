"""Weight sync between the workers of one process."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorlane as tl
from conftest import PATIENCE, eventually
from tensorlane.weights import Publisher, Shard, Subscriber

# Several chunks for each rank.
SHAPE = 2600, 2048


def matrix(seed, shape=SHAPE):
    return np.random.default_rng(seed).random(shape, np.float32)


class Job:
    """A trainer's workers, and readers'."""

    def __init__(self, **settings):
        self.settings, self.workers = settings, {}
        self.root = self.worker("trainer")

    def worker(self, name, **settings):
        if name not in self.workers or self.workers[name].closed:
            self.workers[name] = tl.Worker(name, **self.settings, **settings)
            self.workers[name].add_peer("trainer", self.workers["trainer"].address)
        return self.workers[name]

    def rank(self, rank, size, **options):
        worker = self.worker(f"trainer:{rank}" if rank else "trainer")
        return Publisher(worker, "policy", "trainer", rank, size, **options)

    def ranks(self, size, **options):
        return [self.rank(rank, size, **options) for rank in range(size)]

    def reader(self, **options):
        return Subscriber(self.worker(f"reader:{len(self.workers)}"), "policy", **options)


@pytest.fixture
def new_job():
    jobs = []
    yield lambda **settings: jobs.append(Job(**settings)) or jobs[-1]
    for worker in (it for job in jobs for it in job.workers.values()):
        worker.close(0)


@pytest.fixture
def job(new_job):
    return new_job()


def publish(ranks, whole, version, only=None, **options):
    """Each rank publishes its rows of `whole` as "w"."""
    start = 0
    for number, (rank, rows) in enumerate(
        zip(ranks, np.array_split(whole, len(ranks)), strict=True)
    ):
        if only in (None, number):
            rank.publish({"w": Shard(rows, (start, 0), whole.shape)}, version, **options)
        start += len(rows)


def read(reader, like, version=None):
    out = np.zeros_like(like)
    reader.update({"w": out}, version, PATIENCE)
    return out


class TestLayouts:
    @pytest.mark.parametrize("transport", ["shm", "tcp", "quic", "ucx"])
    def test_each_reader_gets_just_its_columns_from_all_owners(self, new_job, transport):
        job, whole = new_job(transports=[transport]), matrix(1)
        publish(ranks := job.ranks(3), whole, 1)
        for columns in np.s_[:1], np.s_[1:700], np.s_[700:]:
            reader, out = job.reader(), np.zeros_like(whole[:, columns], order="F")
            assert reader.update({"w": Shard(out, (0, columns.start or 0))}) == 1
            assert np.array_equal(out, whole[:, columns])
            assert reader.stats().from_trainers == out.nbytes
        eventually(lambda: sum(it.stats().sent for it in ranks) == whole.nbytes)

    def test_scalars_empty_tensors_and_any_subset_of_the_names(self, job):
        state = {"step": np.array(7), "none": np.zeros((0, 3)), "mask": np.ones(5, bool)}
        job.rank(0, 1).publish(state, 0)
        reader, out = job.reader(), {"none": np.zeros((0, 3)), "step": np.array(0)}
        assert (reader.update(out), out["step"], reader.update({})) == (0, 7, 0)
        described = reader.describe()
        assert (described.version, list(described)) == (0, list(state))
        assert described["mask"] == tl.TensorSpec("bool", (5,), 5)

    def test_a_replicated_tensor_is_read_once_with_the_load_spread(self, job):
        ranks, whole = job.ranks(2), matrix(1)
        for rank in ranks:
            rank.publish({"w": whole}, 1)
        assert np.array_equal(read(job.reader(), whole), whole)
        eventually(lambda: sum(it.stats().sent for it in ranks) == whole.nbytes)
        assert all(it.stats().sent > whole.nbytes / 3 for it in ranks)

    def test_thousands_of_small_boxes_go_to_shuffled_places(self, job):
        whole, order = matrix(1, (20_000, 3)), np.random.default_rng(0).permutation(20_000)
        rows = [Shard(whole[at : at + 1], (at, 0), whole.shape) for at in range(len(whole))]
        job.rank(0, 1).publish({"w": rows}, 1)
        for reader in job.reader(), job.reader():
            out = np.zeros_like(whole)
            boxes = [Shard(out[at : at + 1], (row, 0)) for at, row in enumerate(order)]
            reader.update({"w": boxes})
            assert np.array_equal(out, whole[order])
        assert reader.stats().from_relays == whole.nbytes

    @pytest.mark.parametrize("tied_out", [True, False])
    @pytest.mark.parametrize("tied_state", [True, False])
    def test_tied_weights_are_kept_once_and_travel_once(self, job, tied_state, tied_out):
        whole, rank, reader = matrix(1), job.rank(0, 1), job.reader()
        rank.publish({"embed": whole, "head": whole if tied_state else whole.copy()}, 1)
        embed = np.zeros_like(whole)
        head = embed if tied_out else embed.copy()
        reader.update({"head": head, "embed": embed})
        assert np.array_equal(embed, whole)
        assert np.array_equal(head, whole)
        assert rank.stats().snapshot_bytes == (1 if tied_state else 2) * whole.nbytes
        assert reader.stats().from_trainers == (1 if tied_state or tied_out else 2) * whole.nbytes

    def test_an_out_that_ties_what_differs_is_refused(self, job):
        job.rank(0, 1).publish({"embed": np.ones(4), "head": np.arange(4.0)}, 1)
        with pytest.raises(tl.InvalidArgument, match=r'"embed" and "head" share memory'):
            job.reader().update(dict.fromkeys(["embed", "head"], np.zeros(4)))

    def test_a_plan_lasts_until_either_layout_changes(self, job):
        ranks, reader, whole = job.ranks(2), job.reader(), matrix(1, (8, 8))
        for version in 1, 2:
            publish(ranks, whole, version)
            read(reader, whole)
        assert reader.stats().plans == 1
        ranks[0].publish({"w": Shard(whole[:, :3], (0, 0), (8, 8))}, 3)
        ranks[1].publish({"w": Shard(whole[:, 3:], (0, 3), (8, 8))}, 3)
        assert np.array_equal(read(reader, whole), whole)
        assert reader.stats().plans == 2

    def test_autograd_sees_an_update_as_an_in_place_change(self, job):
        job.rank(0, 1).publish({"w": torch.ones(3)}, 1)
        weight = torch.nn.Parameter(torch.zeros(3))
        loss = (weight * weight).sum()
        job.reader().update({"w": weight})
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()


FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
FLOATS += [torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


def samples(dtype):
    """Every code of a small type. For a wide one, each tie of the others, and its neighbours."""
    if dtype.itemsize <= 2:
        return torch.arange(1 << 16).to(torch.int16).view(dtype)
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    floats = (torch.arange(1 << 16)[:, None] << 16 | lows).to(torch.int32).view(torch.float32)
    if dtype == torch.float32:
        return floats.flatten()
    return torch.cat([floats.double().flatten() * it for it in (1, 1 + 2**-40, 1 - 2**-40)])


def assert_same_bits(ours, theirs):
    """Which NaN PyTorch gives depends on the processor."""
    are_nans = (ours.double().isnan() & theirs.double().isnan()).flatten()
    ours, theirs = (it.view(torch.uint8).view(-1, it.itemsize) for it in (ours, theirs))
    assert ((ours != theirs).any(1) & ~are_nans).nonzero()[:5].tolist() == []


class TestCasts:
    @pytest.mark.parametrize("source", FLOATS, ids=str)
    def test_a_readers_type_gives_torchs_bits_and_the_narrower_travels(self, job, source):
        tensor, reader = samples(source), job.reader()
        job.rank(0, 1).publish({"w": tensor}, 1)
        for dtype in FLOATS:
            before, out = reader.stats().from_trainers, torch.empty_like(tensor, dtype=dtype)
            reader.update({"w": out})
            assert_same_bits(out, tensor.to(dtype))
            assert reader.stats().from_trainers - before == min(out.nbytes, tensor.nbytes)

    @pytest.mark.parametrize("copy", [True, False])
    @pytest.mark.parametrize("dtype", [torch.float64, "bfloat16", np.float16, "float8_e4m3fn"])
    def test_a_publishers_type_comes_first_and_is_for_floats_only(self, job, dtype, copy):
        name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
        tensor, reader = torch.randn(700, 900).T * 100, job.reader()
        job.rank(0, 1, dtype=dtype).publish({"w": tensor, "ids": torch.arange(9)}, 1, copy=copy)
        assert [it.dtype for it in reader.describe().values()] == [name, "int64"]
        for wanted in FLOATS[1:6]:
            out = {"w": torch.empty(900, 700, dtype=wanted), "ids": torch.zeros(9, dtype=int)}
            reader.update(out)
            assert_same_bits(out["w"], tensor.to(getattr(torch, name)).to(wanted).contiguous())
            assert out["ids"].tolist() == list(range(9))

    def test_a_relay_of_a_wider_type_passes_on_the_narrow_one(self, job):
        whole = matrix(1)
        publish(job.ranks(2, dtype="bfloat16"), whole, 1)
        first, second = job.reader(), job.reader()
        for reader in first, second:
            assert np.array_equal(read(reader, whole), whole.astype(ml_dtypes.bfloat16))
        assert second.stats().from_relays == second.stats().saved == whole.nbytes / 2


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


class TestBadInput:
    @pytest.mark.parametrize(
        ("member", "message"),
        [
            (lambda: Shard(np.zeros((2, 4)), (3, 0)), r"box \[3:5, 0:4\] lies outside"),
            (lambda: Shard(np.zeros((2, 4)), (-1, 0)), "integer of 0 or more"),
            (lambda: Shard(np.zeros((1, 1)), (2**64 - 1, 0)), "lies outside"),
            (lambda: Shard(np.zeros(4), (0,)), "other axes"),
            (lambda: Shard(np.zeros((2, 4)), (0, 0), (8, 4)), r"\[4, 4\], not \[8, 4\]"),
            (lambda: np.zeros((3, 4)), r"\[4, 4\], not \[3, 4\]"),
            (lambda: np.zeros((4, 4)), r"no rank holds the box \[3:4, 0:4\]"),
            (lambda: Shard(np.zeros((1, 4), int), (0, 0)), "float64, which is not cast to int64"),
            (lambda: np.broadcast_to(0.0, (4, 4)), "read-only"),
            (lambda: torch.zeros(4).expand(4, 4), "overlaps itself"),
            (lambda: [np.zeros((4, 4))], "only Shards"),
            (lambda: None, "NoneType is not a tensor"),
        ],
    )
    def test_a_bad_out_names_its_tensor_before_anything_is_written(self, job, member, message):
        state = {"a": np.ones(1 << 20), "w": Shard(np.ones((3, 4)), (0, 0), (4, 4))}
        job.rank(0, 1).publish(state, 1)
        out = {"a": np.zeros(1 << 20), "w": member()}
        with pytest.raises(tl.InvalidArgument, match=f'tensor "w": .*{message}') as raised:
            job.reader().update(out)
        assert "mixed" not in str(raised.value)
        assert not out["a"].any()

    def test_an_unknown_name_is_shown_beside_one_like_it(self, job):
        job.rank(0, 1).publish({"_orig_mod.layer.w": np.ones(1)}, 1)
        with pytest.raises(tl.InvalidArgument, match=r'"layer\.w".*"_orig_mod\.layer\.w"'):
            job.reader().update({"layer.w": np.zeros(1)})

    def test_a_bad_state_costs_no_version(self, job):
        rank = job.rank(0, 1, keep=1)
        rank.publish({"w": np.ones(2)}, 1)
        for shard in Shard(np.ones(2), (0,)), Shard(np.ones(2), (1,), (2,)):
            with pytest.raises(tl.InvalidArgument, match='tensor "w"'):
                rank.publish({"w": shard}, 2)
        for version, error in (1, tl.AlreadyExists), (0, tl.InvalidArgument), (-1, ValueError):
            with pytest.raises(error):
                rank.publish({"w": np.ones(2)}, version)
        assert read(job.reader(), np.zeros(2), 1).all()

    def test_ranks_that_disagree_are_named_to_the_last_of_them_and_to_readers(self, job):
        ranks, reader = job.ranks(2), job.reader()
        message = r'tensor "w": rank 0 has it with shape \[4\], and rank 1 with shape \[5\]'
        ranks[0].publish({"w": np.ones(4)}, 1)
        for call in lambda: ranks[1].publish({"w": np.ones(5)}, 1), reader.wait:
            with pytest.raises(tl.InvalidArgument, match=message):
                call()
        publish(ranks, np.ones((2, 2)), 2)
        assert reader.wait() == 2
        with pytest.raises(tl.InvalidArgument, match="rank 1 says that there are 3 ranks"):
            job.rank(1, 3).publish({}, 3)

    def test_a_rank_that_never_comes_is_named_even_with_no_timeout(self, new_job):
        job = new_job(connect_limit=1)
        job.rank(0, 2).publish({}, 1)
        with pytest.raises(tl.Unavailable, match="no publisher is connected for rank 1"):
            job.reader().update({})

    def test_a_rank_that_has_gone_is_named_even_with_no_timeout(self, new_job):
        job = new_job(connect_limit=1)
        publish(job.ranks(2), np.ones((2, 2)), 1)
        job.workers["trainer:1"].close()
        with pytest.raises(tl.Unavailable, match="no publisher is connected for rank 1"):
            job.reader().update({})

    def test_a_root_that_has_gone_is_named(self, new_job):
        job = new_job(connect_limit=1)
        ranks, reader = job.ranks(2), job.reader()
        publish(ranks, np.ones((2, 2)), 1)
        reader.wait()
        job.root.close()
        eventually(
            lambda: (
                not any(it.kind == "recv" and it.peer for it in job.workers["trainer:1"].pending())
            )
        )
        for call in reader.wait, lambda: ranks[1].publish({}, 2):
            with pytest.raises(tl.Unavailable) as raised:
                call()
            assert raised.value.peer == "trainer"

    @pytest.mark.parametrize(
        "options",
        [
            {"rank": 1},
            {"root": "other"},
            {"keep": 0},
            {"dtype": "int8"},
            {"keep": 1, "delta": True},
        ],
    )
    def test_bad_options_are_refused(self, job, options):
        with pytest.raises(tl.InvalidArgument):
            Publisher(job.root, "policy", **options)

    def test_closing_the_worker_fails_a_wait_and_later_calls(self, job):
        rank, reader = job.rank(0, 1), Subscriber(job.root, "policy")
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(reader.wait)
            job.root.close()
            for call in waiting.result, reader.describe, lambda: rank.publish({}, 1):
                with pytest.raises(tl.FailedPrecondition, match="closed"):
                    call()


@pytest.mark.parametrize("end", ["pass", "reader.close(0), trainer.close(0)"])
def test_a_program_ends_quietly(python, end):
    text = f"""
        from tensorlane.weights import Publisher, Subscriber
        def main():
            trainer, reader = tl.Worker("trainer"), tl.Worker("reader")
            reader.add_peer("trainer", trainer.address)
            Publisher(trainer, "policy").publish({{"w": np.ones(4)}}, 1)
            subscriber = Subscriber(reader, "policy")
            print(subscriber.update({{"w": np.zeros(4)}}))
            {end}
        for _ in range(5):
            main()
    """
    assert python(text).finish() == "1\n" * 5
