"""Run by test_cuda.py, in a process whose CUDA driver is the stand-in.

No real framework runs on that, so the arrays here are small ones that speak DLPack as those do.
"""

import ctypes
import sys
import threading
import types
from ctypes import CFUNCTYPE, POINTER, byref, c_char_p, c_int, c_size_t, c_void_p, py_object

import numpy as np
import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, SMALL
from tensorlane import weights

driver = ctypes.CDLL("libcuda.so.1")
context = c_void_p()
assert not driver.cuInit(0) + driver.cuDevicePrimaryCtxRetain(byref(context), 1)
assert not driver.cuCtxPushCurrent_v2(context)
DEVICE = (2, 1)  # To DLPack, CUDA's device 1.

capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
new_capsule = ctypes.PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
rename_capsule = ctypes.PYFUNCTYPE(c_int, py_object, c_char_p)(
    ("PyCapsule_SetName", ctypes.pythonapi)
)


def header(capsule):
    """The address and the device of a versioned capsule's tensor."""
    tensor = capsule_pointer(capsule, b"dltensor_versioned") + 32
    return c_void_p.from_address(tensor), (c_int * 2).from_address(tensor + 8)


def memory_at(address, size):
    """The stand-in's device memory can be dereferenced here, as a kernel would."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Stream:
    kernels = []  # noqa: RUF012 (kept alive for the driver)

    def __init__(self):
        handle = c_void_p()
        assert not driver.cuStreamCreate(byref(handle), 1)
        self.cuda_stream = handle.value

    @staticmethod
    def launch(handle, work):
        Stream.kernels.append(CFUNCTYPE(None, c_void_p)(lambda _: work()))
        assert not driver.cuLaunchHostFunc(c_void_p(handle), Stream.kernels[-1], None)


class Kernel:
    """Work on a stream that ends only when the test lets it."""

    def __init__(self, stream, work):
        self.let, self.ended = threading.Event(), threading.Event()
        Stream.launch(stream.cuda_stream, lambda: (self.let.wait(), work(), self.ended.set()))

    def holds_up(self, handle):
        try:
            with pytest.raises(TimeoutError):
                handle.wait(0.2)
        finally:
            self.let.set()
        return handle.wait(PATIENCE)


class Array:
    """As of JAX or CuPy: `__dlpack__` has the consumer's stream wait for the array's work."""

    def __init__(self, size):
        address = c_void_p()
        assert not driver.cuMemAlloc_v2(byref(address), c_size_t(size))
        self.memory, self.kernel = memory_at(address.value, size), None

    def __dlpack_device__(self):
        return DEVICE

    def __dlpack__(self, *, stream, max_version):
        assert stream not in (0, None)
        if self.kernel and stream != -1:
            Stream.launch(stream, self.kernel.ended.wait)
        capsule = self.memory.__dlpack__(max_version=max_version)
        header(capsule)[1][:] = DEVICE
        return capsule


@CFUNCTYPE(c_int, py_object, POINTER(c_void_p))
def from_object(array, managed):
    capsule = Array.__dlpack__(array, stream=-1, max_version=(1, 1))
    managed[0] = capsule_pointer(capsule, b"dltensor_versioned")
    return rename_capsule(capsule, USED)


@CFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
def current_work_stream(kind, ordinal, stream):
    stream[0] = TorchLike.current.cuda_stream if (kind, ordinal) == DEVICE else None
    return 0


USED, TABLE_NAME = b"used_dltensor_versioned", b"dlpack_exchange_api"
FUNCTIONS = [None, None, from_object, None, None, current_work_stream]
TABLE = (c_void_p * 7)(1 | 3 << 32, *(ctypes.cast(it, c_void_p) for it in FUNCTIONS))


class TorchLike(Array):
    """As of PyTorch: a table of functions exports it with no ordering, and names the stream."""

    __dlpack_c_exchange_api__ = new_capsule(ctypes.addressof(TABLE), TABLE_NAME, None)
    current = Stream()


def on_device(tensor):
    address, device = header(capsule := tensor.__dlpack__(stream=1, max_version=(1, 0)))
    assert tuple(device) == tensor.__dlpack_device__() == DEVICE
    copy = memory_at(address.value, tensor.nbytes).copy()
    del capsule
    return copy


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_value_goes_to_a_device_between_devices_and_back(any_pair, size):
    a, b = any_pair
    sent = np.random.default_rng(0).integers(256, size=size, dtype=np.uint8)
    a.send("b", "x", sent)
    first = b.recv("a", "x", device="cuda:0")
    b.send("a", "x", first)
    second = a.recv("b", "x", device="cuda:1")
    assert (first.device, second.device) == ("cuda:0", "cuda:1")
    assert np.array_equal(on_device(second), sent)
    a.send("b", "x", second)
    assert np.array_equal(np.asarray(b.recv("a", "x", device="cpu")), sent)


def test_device_memory_is_never_read_as_host_memory():
    tensor = tl.empty((2, 3), "float32", device="cuda")
    assert repr(tensor) == "<tensorlane.Tensor float32[2, 3] on cuda:0>"
    for read in memoryview, np.asarray, bytes, lambda it: np.from_dlpack(it, device="cpu"):
        with pytest.raises((BufferError, tl.InvalidArgument)):
            read(tensor)


VIEWS = {
    "itself": lambda _, it: it,
    "pages": lambda _, it: tl.pages(it, range(SMALL)),
    "registered": lambda worker, it: worker.register(it)[:],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("cls", [Array, TorchLike])
def test_a_send_follows_the_work_that_its_framework_has_queued(pair, cls, view):
    a, b = pair
    array = cls(SMALL)
    value = view(a, array)
    # Both come after the view was made: it is the moment of the call that counts.
    TorchLike.current = Stream()
    array.kernel = Kernel(TorchLike.current, lambda: array.memory.fill(5))
    a.send("b", "x", value)
    assert np.asarray(array.kernel.holds_up(b.start_recv("a", "x"))).tolist() == [5] * SMALL


def test_a_receive_follows_the_work_that_still_uses_its_out(pair):
    a, b = pair
    out = TorchLike(LARGE)
    kernel = Kernel(TorchLike.current, lambda: out.memory.fill(5))
    a.send("b", "x", np.ones(LARGE, np.uint8))
    assert kernel.holds_up(b.start_recv("a", "x", out=out)) is out
    assert (out.memory == 1).all()


SPELLINGS = {
    "torch": lambda it: it,
    "handle": lambda it: it.cuda_stream,
    "cupy": lambda it: types.SimpleNamespace(ptr=it.cuda_stream),
    "protocol": lambda it: types.SimpleNamespace(__cuda_stream__=lambda: (0, it.cuda_stream)),
}


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_a_given_stream_takes_the_place_of_the_current_one(pair, spell):
    a, b = pair
    array, given = TorchLike(LARGE), Stream()
    unrelated = Kernel(TorchLike.current, lambda: None)
    try:
        kernel = Kernel(given, lambda: array.memory.fill(5))
        a.publish("x", array, stream=spell(given))
        assert np.asarray(kernel.holds_up(b.start_fetch("a", "x"))).min() == 5
        a.send("b", "unordered", array, stream=-1)
        b.recv("a", "unordered", timeout=PATIENCE)
    finally:
        unrelated.let.set()


def pretend_torch(monkeypatch, stream):
    cuda = types.SimpleNamespace(
        is_initialized=lambda: True, current_device=lambda: 1, current_stream={1: stream}.get
    )
    nn = types.SimpleNamespace(Parameter=Stream)
    torch = types.SimpleNamespace(cuda=cuda, Tensor=Stream, nn=nn)
    monkeypatch.setitem(sys.modules, "torch", torch)


def test_our_own_tensor_follows_the_current_stream_of_torch(pair, monkeypatch):
    a, b = pair
    stream = Stream()
    pretend_torch(monkeypatch, stream)
    tensor = tl.empty(SMALL, "uint8", "cuda")
    capsule = tensor.__dlpack__(max_version=(1, 0))
    address = header(capsule)[0].value
    kernel = Kernel(stream, lambda: memory_at(address, SMALL).fill(5))
    a.send("b", "x", tensor)
    assert np.asarray(kernel.holds_up(b.start_recv("a", "x"))).min() == 5


def pinned(size):
    address = c_void_p()
    assert not driver.cuMemHostAlloc(byref(address), c_size_t(size), 1)
    return memory_at(address.value, size)


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("is_given", [True, False], ids=["given", "current"])
@pytest.mark.parametrize("view", ["itself", "registered"])
def test_pinned_memory_follows_the_copies_queued_on_its_stream(
    pair, monkeypatch, view, is_given, size
):
    a, b = pair
    array, stream = pinned(size), Stream()
    value, options = VIEWS[view](a, array), {"stream": stream} if is_given else {}
    if not is_given:
        pretend_torch(monkeypatch, stream)
    kernel = Kernel(stream, lambda: array.fill(5))
    sent = a.send("b", "x", {"pinned": value, "pageable": np.ones(3)}, **options)
    assert np.asarray(kernel.holds_up(b.start_recv("a", "x"))["pinned"]).min() == 5
    sent.wait(PATIENCE)

    kernel = Kernel(stream, lambda: array.fill(6))
    b.send("a", "x", np.ones(size, np.uint8))
    kernel.holds_up(a.start_recv("b", "x", out=value, **options))
    assert kernel.ended.is_set()
    assert (array == 1).all()


def test_pageable_memory_and_no_stream_wait_for_nothing(pair):
    a, b = pair
    stream = Stream()
    kernel = Kernel(stream, lambda: None)
    try:
        a.send("b", "x", np.ones(SMALL), stream=stream)
        a.send("b", "x", pinned(SMALL), stream=-1)
        for _ in range(2):
            b.recv("a", "x", timeout=PATIENCE)
    finally:
        kernel.let.set()


def test_a_route_says_when_device_memory_is_staged(any_pair):
    route = any_pair[0].route("b", src="cuda:0", dst="cuda:1")
    assert route.staged == bool(route.staging_reason) == (route.transport != "shm")


def test_what_cannot_work_is_refused(pair):
    a, _ = pair
    liar = Array(SMALL)
    liar.memory = np.zeros(SMALL, np.uint8)
    for call in (
        lambda: a.send("b", "x", liar),
        lambda: a.send("b", "x", Array(SMALL), stream="fast"),
        lambda: a.recv("b", "x", device="cuda:2"),
        lambda: tl.empty(1, "uint8", "cuda:2"),
        lambda: tl.pages(np.zeros(2), Array(1)),
    ):
        with pytest.raises(tl.InvalidArgument):
            call()
    with tl.Worker("c", cuda=False) as c, pytest.raises(tl.InvalidArgument, match="no device"):
        c.publish("x", Array(SMALL))


def test_weights_are_snapshotted_after_their_stream_and_reach_devices_by_relay_and_delta(pair):
    source, values = TorchLike(LARGE), np.arange(LARGE).astype(np.uint8)
    trainer = weights.Publisher(pair[0], "policy", root="a", delta=True)
    readers = [weights.Subscriber(worker, "policy", root="a") for worker in pair]
    outs = [Array(LARGE // 2) for _ in readers]
    for version in 1, 2:
        values[::100] = version
        kernel = Kernel(TorchLike.current, lambda: np.copyto(source.memory, values))
        threading.Timer(0.1, kernel.let.set).start()
        trainer.publish({"w": source}, version)
        source.memory[:] = 0
        for reader, out in zip(readers, outs, strict=True):
            reader.update({"w": weights.Shard(out, (7,))}, timeout=PATIENCE)
            assert np.array_equal(out.memory, values[7 : 7 + LARGE // 2])
    assert LARGE // 2 < readers[1].stats().from_relays < 0.52 * LARGE
