"""Which rank of a prefill server has the heads of which rank of a decode server."""

import itertools

import pytest

from tensorlane.vllm._layout import Engine, Part, mismatch, shares


def held(heads, size, rank):
    """As vLLM gives them out."""
    each = max(heads // size, 1)
    return list(range(rank * heads // size, rank * heads // size + each))


def part(heads, size, content=64, is_replicated=False):
    shape = [1, 1, heads if is_replicated else max(heads // size, 1), 16, content]
    return Part(0, 0, 16, "float16", shape, [0, 1, 2, 3, 4], is_replicated)


def engine(size, part):
    return Engine({}, [[("worker", "address")] * size], {"layer": part})


@pytest.mark.parametrize("heads", [1, 2, 3, 4, 6, 8, 12])
def test_each_rank_gets_just_its_heads_from_each_of_theirs_at_most_once(heads):
    sizes = [it for it in range(1, 25) if heads % it == 0 or it % heads == 0]
    for size, their_size, salt in itertools.product(sizes, sizes, range(3)):
        ours, theirs = part(heads, size), part(heads, their_size)
        assert mismatch(engine(size, ours), engine(their_size, theirs)) is None
        for rank in range(size):
            got, found = [None] * ours.heads, shares(ours, rank, size, theirs, their_size, salt)
            for share in found:
                got[share.ours] = held(heads, their_size, share.rank)[share.theirs]
            assert got == held(heads, size, rank)
            assert len({it.rank for it in found}) == len(found)


def test_a_cache_that_every_rank_has_is_read_whole_and_the_readers_are_spread():
    whole = part(2, 1, is_replicated=True)
    found = [shares(whole, rank, 2, whole, 8, salt) for salt in range(4) for rank in range(2)]
    assert found == [[(rank, slice(0, 2), slice(0, 2))] for rank in range(8)]


def test_caches_that_do_not_pair_say_how():
    ours = engine(2, part(4, 2))
    assert "on each of 1 ranks there" in mismatch(ours, engine(1, part(6, 1)))
    assert "128] on each of 2" in mismatch(ours, engine(2, part(4, 2, content=128)))
    assert "block size is 32 there and 16" in mismatch(
        ours, engine(2, part(4, 2)._replace(block_size=32))
    )
    assert "is bfloat16 there and float16" in mismatch(
        ours, engine(2, part(4, 2)._replace(dtype="bfloat16"))
    )
    assert "no cache for layer" in mismatch(ours, Engine({}, ours.stages, {}))
