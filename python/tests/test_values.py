"""What can be sent, what comes back, and what is refused."""

import array
import collections
import copy
import ctypes
import hashlib
import mmap
import types
import weakref

import ml_dtypes
import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL, eventually, kinds

NUMPY_TYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
ML_TYPES = """bfloat16 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn int2 int4 uint2 uint4"""


def address(array):
    return array.__array_interface__["data"][0]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_an_array_arrives_over_every_transport(any_pair, size):
    a, b = any_pair
    sent, out = np.arange(size, dtype=np.float32), np.zeros(size, np.float32)
    deliveries = [a.send("b", "x", sent), a.send("b", "x", sent)]
    assert np.array_equal(np.from_dlpack(b.recv("a", "x")), sent)
    assert b.recv("a", "x", out=out) is out
    assert np.array_equal(out, sent)
    assert [it.wait(PATIENCE) for it in deliveries] == [None, None]


@pytest.mark.parametrize("dtype", [*NUMPY_TYPES.split(), "complex64", "complex128"])
def test_numpy_types_keep_their_dtype_through_both_protocols(move, dtype):
    sent = np.arange(6).reshape(2, 3).astype(dtype)
    received = move(sent)
    assert (received.dtype, received.shape, received.nbytes) == (dtype, (2, 3), sent.nbytes)
    views = np.from_dlpack(received), np.asarray(received), np.asarray(memoryview(received))
    for view in views:
        np.testing.assert_array_equal(view, sent, strict=True)
    assert len({address(view) for view in views}) == 1


@pytest.mark.parametrize("name", ML_TYPES.split())
def test_ml_dtypes_arrive_bit_for_bit_and_are_never_relabelled(move, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    sent = np.arange(256, dtype=np.uint8).view(dtype)[::2]
    received = move(sent)
    assert received.dtype == name
    assert np.asarray(received).dtype == dtype
    assert np.asarray(received).tobytes() == bytes(received) == sent.tobytes()
    assert address(np.asarray(received)) == address(np.asarray(received))
    assert move(sent, out=np.zeros_like(sent)).tobytes() == sent.tobytes()
    with pytest.raises(BufferError):
        memoryview(received)


VIEWS = {
    "transposed": lambda it: it.T,
    "reversed": lambda it: it[::-1, ::-2],
    "a column": lambda it: it[:, 3],
    "a block": lambda it: it[2:5, 1:4],
    "one element": lambda it: it[2, 3, ...],
    "empty": lambda it: it[:0],
    "empty inside": lambda it: it.reshape(3, 2, 8)[:, :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strided_view_is_a_value_and_an_out(move, view):
    source, pool = np.arange(48).reshape(6, 8), np.full((6, 8), -1)
    np.testing.assert_array_equal(np.from_dlpack(move(view(source))), view(source), strict=True)
    expected = pool.copy()
    view(expected)[...] = view(source)
    move(view(source), out=view(pool))
    assert np.array_equal(pool, expected)


def test_a_broadcast_and_a_scalar_can_be_sent(move):
    assert np.asarray(move(np.broadcast_to(np.arange(2), (2, 2)))).tolist() == [[0, 1], [0, 1]]
    assert np.asarray(move(np.float32(2.5))) == np.float32(2.5)


def test_the_standard_librarys_buffers_are_values_and_outs(move):
    assert bytes(move(b"bytes")) == b"bytes"
    assert move(memoryview(b"abcdef")[::2], out=bytearray(3)) == b"ace"
    assert move(array.array("d", [1, 2]), out=(ctypes.c_double * 2)())[:] == [1, 2]
    assert hashlib.sha256(move(np.ones((2, 2)))).digest() == hashlib.sha256(np.ones(4)).digest()
    with mmap.mmap(-1, 4) as mapped:  # Closing fails if the buffer is still borrowed.
        assert move(b"page", out=mapped)[:] == b"page"


def test_a_large_value_is_read_in_place_when_it_is_received(pair):
    a, b = pair
    sent = np.zeros(LARGE)
    a.send("b", "x", sent)
    sent[-1] = 7  # Callers must not, but it shows that `send` made no copy.
    assert np.from_dlpack(b.recv("a", "x"))[-1] == 7


def test_a_source_lives_exactly_as_long_as_its_delivery(pair):
    a, b = pair
    sent = np.arange(LARGE)
    alive = weakref.ref(sent)
    delivery = a.send("b", "x", sent)
    del sent
    assert alive() is not None
    assert np.array_equal(np.from_dlpack(b.recv("a", "x")), np.arange(LARGE))
    delivery.wait(PATIENCE)
    eventually(lambda: alive() is None)


def test_a_result_outlives_its_workers_and_its_tensor(pair, move):
    view = np.from_dlpack(move(np.arange(LARGE)))
    for worker in pair:
        worker.close()
    assert np.array_equal(view, np.arange(LARGE))


def test_lists_dicts_and_none_keep_their_structure_and_order(move):
    ordered = collections.OrderedDict(z=np.ones(1), a=(np.zeros(2), None), m=[])
    ordered.move_to_end("z")
    received = move({"layer": ordered, "view": types.MappingProxyType({})})
    assert type(received) is dict
    assert list(received["layer"]) == ["a", "m", "z"]
    assert [it and it.shape for it in received["layer"]["a"]] == [(2,), None]
    assert (received["layer"]["m"], received["view"]) == ([], {})
    assert move(None) is None


def test_metadata_travels_with_a_bundle(move):
    received = move(tl.Bundle({"w": tl.Bundle([np.ones(2)], {"part": "1"})}, {"format": "pt"}))
    assert isinstance(received, tl.Bundle)
    assert isinstance(received, dict)
    assert (received.metadata, received["w"].metadata) == ({"format": "pt"}, {"part": "1"})
    assert type(received["w"].members) is list
    assert copy.copy(received).metadata == received.metadata
    assert move(received).metadata == {"format": "pt"}

    out = tl.Bundle({"w": [np.zeros(2)]})
    assert move(received, out=out) is out
    assert (out.metadata, out["w"][0].tolist()) == ({"format": "pt"}, [1, 1])
    assert out["w"].metadata == {"part": "1"}
    with pytest.raises(tl.InvalidArgument):
        tl.Bundle([], {"epoch": 3})


def test_an_out_is_matched_by_name_and_shows_none_where_the_value_is_dead(move):
    out = {"y": [np.zeros(1)], "x": np.zeros(1)}
    assert move({"x": np.ones(1), "y": [np.full(1, 2.0)]}, out=out) is out
    assert (out["x"][0], out["y"][0][0]) == (1, 2)
    result = move({"x": np.full(1, 3.0), "y": [None]}, out=out)
    assert result["x"] is out["x"]
    assert result["y"] == [None]
    assert out["y"][0][0] == 2
    assert move(None, out=out) is None


@pytest.mark.parametrize("indices", [list, tuple, np.array, np.int32, np.uint8, iter])
def test_pages_go_from_one_list_of_rows_to_another(move, indices):
    source, pool = np.arange(40).reshape(2, 5, 4), np.zeros((2, 6, 4), int)
    out = tl.pages(pool, indices([5, 0, 2]), axis=-2)
    assert move(tl.pages(source, indices([1, 4, 1]), axis=1), out=out) is out
    assert np.array_equal(pool[:, [5, 0, 2]], source[:, [1, 4, 1]])
    assert not pool[:, [1, 3, 4]].any()
    assert np.array_equal(np.asarray(out), source[:, [1, 4, 1]])
    with pytest.raises(BufferError, match="pages"):
        np.from_dlpack(out)


@pytest.mark.parametrize(
    ("indices", "axis"),
    [([4], 0), ([-1], 0), ([0], 2), ([0], -3), ([0.5], 0), ([True], 0), (np.ones(4, bool), 0)],
)
def test_bad_pages_are_refused(indices, axis):
    with pytest.raises(tl.InvalidArgument):
        tl.pages(np.zeros((4, 4)), indices, axis)


def test_a_tensor_is_indexed_like_an_array_and_shares_its_memory(move):
    sent = np.arange(24).reshape(2, 3, 4)
    tensor = move(sent)
    for index in np.s_[1, ..., ::-1], np.s_[:, 1:], np.s_[-1, -1, -1], np.s_[:, [2, 0]]:
        assert np.array_equal(np.asarray(tensor[index]), sent[index])
    assert [row.shape for row in tensor] == [(3, 4)] * len(tensor)
    np.from_dlpack(tensor[1])[...] = 0
    np.from_dlpack(tensor, copy=True)[...] = 0
    assert np.asarray(tensor).sum() == sent[0].sum()


def test_byte_strings_keep_their_lengths(move):
    strings = [b"", b"one", b"\0" * 300]
    assert move(tl.Tensor.from_strings(strings)).to_strings() == strings


def cycle():
    members = []
    members.append(members)
    return members


NOT_VALUES = {
    "object array": (np.array([object()]), "object array"),
    "big-endian": (np.ones(2, ">f4"), "big-endian"),
    "structured": (np.ones(2, "i4,f4"), "no dtype"),
    "a field": (np.ones(3, "i1,f4")["f1"], "not whole elements"),
    "dates": (np.ones(2, "M8[s]"), "cannot share"),
    "text array": (np.array(["a"]), "no dtype"),
    "long double": (np.ones(2, np.longdouble), "no dtype"),
    "set": ({"text"}, "set is not a value"),
    "complex": ({"w": [np.ones(1), 3j]}, 'member "w": member 1: complex is not a value'),
    "float key": ({1.0: np.ones(1)}, "must be a str or an int"),
}


@pytest.mark.parametrize(("value", "reason"), NOT_VALUES.values(), ids=NOT_VALUES)
def test_what_is_not_a_value_is_refused_and_nothing_starts(pair, value, reason):
    a, _ = pair
    for call in (
        lambda: a.send("b", "x", value),
        lambda: a.publish("x", value),
        lambda: a.recv("b", "x", out=value),
    ):
        with pytest.raises(tl.InvalidArgument, match=reason):
            call()
    assert a.pending() == []


def test_a_list_that_contains_itself_is_refused(pair):
    with pytest.raises(tl.ResourceExhausted, match="max_depth"):
        pair[0].send("b", "x", cycle())


def read_only(pool):
    view = pool[:2]
    view.flags.writeable = False
    return view


BAD_OUTS = {
    "read-only": read_only,
    "read-only pages": lambda pool: tl.pages(read_only(pool), [0, 1]),
    "a repeated page": lambda pool: tl.pages(pool, [1, 1]),
    "a zero stride": lambda pool: np.lib.stride_tricks.as_strided(pool, pool[:2].shape, (0, 4)),
    "overlapping members": lambda pool: [pool[:2], pool[1:3]],
    "smaller": lambda pool: pool[:1],
    "larger": lambda pool: pool[:3],
    "another shape": lambda pool: pool[:2].reshape(-1),
    "another dtype": lambda pool: pool[:2].view(np.int32),
    "a list": lambda pool: [pool[:2]],
}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("registered", [False, True])
@pytest.mark.parametrize("out", BAD_OUTS.values(), ids=BAD_OUTS)
def test_a_bad_out_is_not_written_and_the_value_stays_receivable(pair, out, registered, size):
    a, b = pair
    sent, pool = np.ones((2, size), np.float32), np.zeros((4, size), np.float32)
    _registration = b.register(pool) if registered else None
    delivery = a.send("b", "x", sent)
    with pytest.raises(tl.InvalidArgument) as raised:
        b.recv("a", "x", out=out(pool))
    assert isinstance(raised.value, ValueError)
    assert not pool.any()
    assert not delivery.done()
    assert np.array_equal(b.recv("a", "x", out=pool[:2]), sent)


@pytest.mark.parametrize("dtype", ["float16", np.float16, np.dtype("float16")])
def test_empty_takes_any_spelling_of_a_dtype(dtype):
    tensor = tl.empty((2, 3), dtype)
    assert repr(tensor) == "<tensorlane.Tensor float16[2, 3] on cpu>"
    assert np.from_dlpack(tensor).flags.writeable


@pytest.mark.parametrize(
    "arguments",
    [(-1, "int8"), ([1.5], "int8"), (1, "float"), (1, None), (1, ">f4"), (1, "int8", "tpu")],
)
def test_empty_refuses_what_it_cannot_make(arguments):
    with pytest.raises(tl.InvalidArgument):
        tl.empty(*arguments)


def test_a_mapped_receive_is_a_read_only_lease_on_the_senders_memory(pair):
    a, b = pair
    # NumPy's view of the tensor is all that is left of it, and is what is sent.
    source = np.from_dlpack(tl.empty((2, LARGE), "uint8"))
    source[...] = 1
    delivery = a.send("b", "x", source[1])
    mapped = b.recv("a", "x", mapped=True)
    view = np.from_dlpack(mapped)
    source[1, 5] = 9
    assert (view[4], view[5]) == (1, 9)
    assert mapped.readonly
    assert not view.flags.writeable
    assert memoryview(mapped).readonly
    with pytest.raises(BufferError):
        mapped.__dlpack__()  # The form without flags could not say so.
    with pytest.raises(tl.InvalidArgument, match="read-only"):
        b.recv("a", "y", out=mapped)
    del mapped
    with pytest.raises(TimeoutError):
        delivery.wait(0.05)
    del view
    delivery.wait(PATIENCE)


def test_ordinary_memory_cannot_be_mapped_and_stays_receivable(pair):
    a, b = pair
    a.send("b", "x", np.ones(LARGE))
    with pytest.raises(tl.Error, match="map"):
        b.recv("a", "x", mapped=True)
    assert kinds(b) == ["unclaimed"]
    assert np.from_dlpack(b.recv("a", "x")).all()


def test_a_registered_pool_is_the_callers_memory_and_is_given_back(pair, move):
    pool = np.zeros((4, LARGE), np.uint8)
    alive, registered = weakref.ref(pool), pair[1].register(pool)
    assert address(np.from_dlpack(registered)) == address(pool)
    move(np.full((2, LARGE), 1, np.uint8), out=tl.pages(registered, [3, 0]))
    move(np.full(LARGE // 2, 2, np.uint8), out=pool[1, ::-2])
    assert pool[:, -1].tolist() == [1, 2, 0, 1]
    del pool
    assert alive() is not None
    del registered
    eventually(lambda: alive() is None)
