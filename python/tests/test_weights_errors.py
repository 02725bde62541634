"""Weight sync in one process: bad input, and closing."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tensorlane as tl
from conftest import eventually
from tensorlane.weights import Publisher, Shard, Subscriber
from weights_job import publish, read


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
