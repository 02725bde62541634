"""Numbers, strings, tuples and integer keys beside tensors, and `like=`."""

import collections
import contextlib
import enum
import math
import struct

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL, connected, eventually, kinds

PLAIN = [
    *(0, -1, True, False, 2**63 - 1, -(2**63), 2**63, -(2**63) - 1, 2**200, -(2**127)),
    *(0.7, -0.0, 1.0, math.inf, 5e-324, "", "r-1", "é\0\n😀", "\ufeff1"),
    *([], (), {}, [[]], [5, 7], (0.9, 0.999), [True, False], [1, True], [1, 1.0], [1.0, 1]),
    *([1, None], [1, 2**64], (1, (2, [3, ("x",)])), ["a", "b"], [-(2**63), 2**63 - 1]),
    *({1: "int", "1": "str"}, {-5: {2**100: (1,)}}, {"b": 1, 0: 2, "a": 3}),
]


@pytest.mark.parametrize("value", PLAIN, ids=ascii)
def test_a_plain_value_arrives_as_it_was_sent(move, value):
    # `repr` tells 1 from 1.0 and True, a list from a tuple, and one order from another.
    assert repr(move(value)) == repr(value)


def test_a_nan_keeps_its_bits(move):
    bits = bytes.fromhex("7ff8000000abcdef")
    (nan,) = struct.unpack(">d", bits)
    alone, listed = move([nan, [nan]])
    assert struct.pack(">dd", alone, *listed) == 2 * bits


@pytest.mark.parametrize("size", [SMALL, LARGE // 8, 4 * LARGE])
def test_plain_values_travel_beside_tensors(any_pair, size):
    a, b = any_pair
    for number in range(3):
        kv = np.full(size, number)
        delivery = a.send("b", "request", {"plain": PLAIN, "n": number, "kv": (kv, kv)})
        got = b.recv("a", "request", like="numpy", timeout=PATIENCE)
        delivery.wait(PATIENCE)
        assert (repr(got["plain"]), got["n"], type(got["kv"])) == (repr(PLAIN), number, tuple)
        assert np.array_equal(got["kv"][0], kv)
        assert np.shares_memory(*got["kv"])


def test_a_worker_sends_itself_plain_values(pair):
    pair[0].send("a", "x", PLAIN)
    assert repr(pair[0].recv("a", "x")) == repr(PLAIN)


def test_numpys_scalars_are_still_tensors(move):
    assert [it.dtype for it in move([np.float64(1), np.int64(2)])] == ["float64", "int64"]


def test_a_list_of_numbers_is_one_member_and_takes_about_its_bytes():
    tokens = list(range(100_000))
    a, b = connected(max_members=4, max_unclaimed_bytes=900_000)
    with a, b:
        a.send("b", "x", {"tokens": tokens})
        eventually(lambda: kinds(b) == ["unclaimed"])
        assert b.recv("a", "x") == {"tokens": tokens}


def test_plain_values_past_their_limit_are_refused_at_the_call(pair):
    for value in "x" * (129 << 20), [[0] * LARGE] * 17, ["x" * LARGE] * 129:
        with pytest.raises(tl.ResourceExhausted, match="send the large ones as tensors"):
            pair[0].send("b", "x", value)


def test_a_receiver_counts_plain_values_against_its_limit():
    a, b = connected(max_receive_bytes=1000)
    with a, b, pytest.raises(tl.ResourceExhausted, match="max_receive_bytes"):
        a.send("b", "x", [0] * 1000).wait(PATIENCE)


class Priority(enum.IntEnum):
    LOW = 0


@pytest.mark.parametrize(
    ("value", "why"),
    [
        ([Priority.LOW], "would lose its type"),
        ({"x": "\ud800"}, "not Unicode"),
        ({True: 1}, "a key must be a str or an int, not bool"),
        ({(1, 2): 1}, "not tuple"),
        ({2**127: 1}, "128 bits"),
        ({"x": {1}}, "set is not a value"),
        (1j, "complex is not a value"),
    ],
    ids=ascii,
)
def test_what_would_not_arrive_as_it_was_sent_is_refused(pair, value, why):
    with pytest.raises(tl.InvalidArgument, match=why):
        pair[0].send("b", "x", value)


@pytest.mark.parametrize("size", [SMALL, LARGE // 8, 4 * LARGE])
@pytest.mark.parametrize(
    "rest", [{}, {"id": None, "tokens": []}, {"id": 3, "tokens": (1.0, "x"), "stale": 4}], ids=str
)
def test_an_out_needs_only_the_tensors(move, size, rest):
    kv = np.zeros(size)
    out = {"kv": [kv], **rest}
    got = move({"id": "r-1", "tokens": [5, 7], "kv": [np.ones(size), 2]}, out=out)
    assert got["kv"][0] is kv
    assert kv.all()
    assert (list(got), got["id"], got["tokens"], got["kv"][1]) == (
        ["id", "tokens", "kv"],
        "r-1",
        [5, 7],
        2,
    )
    assert out == {"kv": [kv], **rest}


def test_the_result_has_nothing_stale_of_its_out(move):
    out = collections.defaultdict(list, kv=np.zeros(2), stale=4)
    assert list(move({"kv": np.ones(2), "n": 1}, out=out)) == ["kv", "n"]
    assert list(move({"kv": np.ones(2)}, out=out)) == ["kv"]
    assert list(out) == ["kv", "stale"]
    assert move([(), ("x", 1), [None]], out=[[], ["x", 1], (None,)]) == [(), ("x", 1), [None]]


@pytest.mark.long
def test_a_burst_of_large_descriptions_costs_no_other_work(pair):
    a, b = pair
    a.publish("text", "x" * (120 << 20))
    other = b.start_recv("a", "other")
    for handle in [b.start_describe("a", "text") for _ in range(12)]:
        with contextlib.suppress(tl.ResourceExhausted):
            handle.wait(PATIENCE)
    a.send("b", "other", 1)
    assert other.wait(PATIENCE) == 1


@pytest.mark.parametrize(
    ("value", "out"),
    [
        ({"x": [1, 2]}, {"x": np.zeros(2, int)}),
        ({"x": np.ones(1)}, {"x": 1.0}),
        ({1: np.ones(1)}, {"1": np.zeros(1)}),
        ({"n": 1}, {"n": 1, "x": np.zeros(1)}),
    ],
    ids=str,
)
def test_an_out_whose_tensors_differ_consumes_nothing(pair, value, out):
    a, b = pair
    a.send("b", "x", value)
    with pytest.raises(tl.InvalidArgument):
        b.recv("a", "x", out=out)
    assert list(b.recv("a", "x", timeout=PATIENCE)) == list(value)


@pytest.mark.parametrize("size", [SMALL, 4 * LARGE])
def test_a_dropped_receive_gives_its_plain_values_back(pair, size):
    a, b = pair
    handle = b.start_recv("a", "x", out={"kv": np.zeros(size)})
    a.send("b", "x", {"id": (1, "r"), "kv": np.ones(size)}).wait(PATIENCE)
    handle.close()
    got = b.recv("a", "x", like="numpy", timeout=PATIENCE)
    assert (got["id"], got["kv"].sum()) == ((1, "r"), size)


def test_a_fetch_selects_among_plain_values(pair):
    a, b = pair
    a.publish("x", {"id": "r", 7: np.arange(4), "tokens": (5, 6, 7), "both": {1: 1, "1": 2}})
    assert b.describe("a", "x").structure["tokens"] == (5, 6, 7)
    got = b.fetch("a", "x", select=np.s_[2:], like="numpy")
    assert (got["id"], got[7].tolist(), got["tokens"]) == ("r", [2, 3], (5, 6, 7))
    got = b.fetch("a", "x", select={7: np.s_[1], "tokens": {2: None}}, like="numpy")
    assert got == {7: 1, "tokens": (7,)}
    for select in {"tokens": np.s_[:1]}, {"both": {1: None}}:
        with pytest.raises(tl.InvalidArgument):
            b.fetch("a", "x", select=select)


def test_an_optimizers_state_round_trips(move):
    import torch

    def train(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(3)).square().sum().backward()
        optimizer.step()

    ours, theirs = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    sent, restored = (
        torch.optim.AdamW(ours.parameters(), 0.3),
        torch.optim.AdamW(theirs.parameters()),
    )
    for in_place in False, True:
        train(ours, sent)
        move(ours.state_dict(), out=theirs.state_dict())
        state = move(
            sent.state_dict(), like="torch", out=restored.state_dict() if in_place else None
        )
        assert state["param_groups"] == sent.state_dict()["param_groups"]
        restored.load_state_dict(state)
        train(ours, sent)
        train(theirs, restored)
        assert torch.equal(ours.weight, theirs.weight)


class TestLike:
    @staticmethod
    def address(array):
        if hasattr(array, "data_ptr"):
            return array.data_ptr()
        return array.ctypes.data if hasattr(array, "ctypes") else array.unsafe_buffer_pointer()

    @pytest.mark.parametrize("like", ["numpy", "torch", "jax"])
    @pytest.mark.parametrize("dtype", ["float32", "int64", "float64", "bfloat16", "bool"])
    @pytest.mark.parametrize("size", [SMALL, LARGE])
    def test_it_gives_the_frameworks_tensor_with_no_copy(self, move, like, dtype, size):
        import ml_dtypes  # noqa: F401

        sent = np.ones(size, dtype)
        first, second = move([sent, sent], like=like)
        assert type(first).__module__.startswith(like)
        assert (str(first.dtype).removeprefix("torch."), tuple(first.shape)) == (dtype, (size,))
        # They are tied, so only a copy would put them apart.
        assert self.address(first) == self.address(second)
        assert move(first).tobytes() == sent.tobytes()

    def test_every_way_to_receive_has_it(self, pair):
        a, b = pair
        for _ in range(4):
            a.send("b", "x", np.ones(2))
        a.publish("x", np.ones(2))
        results = [
            b.recv_any("x", like="numpy")[1],
            b.start_recv_any("x", like="numpy").wait()[1],
            b.start_recv("a", "x", like="numpy").wait(),
            next(b.incoming("x")).accept(like="numpy").wait(),
            b.fetch("a", "x", like="numpy"),
            b.start_fetch("a", "x", tl.LATEST, like="numpy").wait(),
        ]
        assert [type(it) for it in results] == [np.ndarray] * 6

    @pytest.mark.parametrize("like", ["numpy", "torch", "jax"])
    @pytest.mark.parametrize("waits", [False, True])
    def test_a_value_that_the_framework_cannot_hold_stays_receivable(self, pair, like, waits):
        a, b = pair
        for value in (
            tl.Tensor.from_strings([b"x"]),
            tl.empty([1] * 65, "uint8"),
            tl.empty([0, 1 << 61], "float64"),
        ):
            handle = b.start_recv("a", "x", like=like) if waits else None
            a.send("b", "x", [value])
            with pytest.raises(tl.InvalidArgument, match="no type for a tensor"):
                (handle or b.start_recv("a", "x", like=like)).wait(PATIENCE)
            assert b.recv("a", "x", timeout=PATIENCE)[0].shape == value.shape

    @pytest.mark.parametrize(
        "options", [{"like": "pandas"}, {"like": np}, {"like": "jax", "mapped": True}], ids=str
    )
    def test_a_wrong_one_is_refused_at_the_call(self, pair, options):
        with pytest.raises(tl.InvalidArgument):
            pair[1].start_recv("a", "x", **options)
