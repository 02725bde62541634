"""The driver, its streams, and graphs."""

import contextlib
import ctypes
import functools
import itertools
import threading
from ctypes import CFUNCTYPE, byref, c_void_p

_thread = threading.local()
_queued, _numbers = {}, itertools.count(1)
_graphs = {}  # By the stream that is capturing each.


@functools.cache
def _start():
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert not driver.cuInit(0), "CUDA cannot be used in this process"
    assert not driver.cuDevicePrimaryCtxRetain(byref(context), 0)
    return driver, context


def is_initialized():
    return _start.cache_info().currsize > 0


def call(name, *arguments):
    """Calls the driver as the runtime does, which leaves the context current."""
    driver, context = _start()
    if not hasattr(_thread, "has_context"):
        _thread.has_context = not driver.cuCtxPushCurrent_v2(context)
    wide = (ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments)
    if status := getattr(driver, name)(*wide):
        raise RuntimeError(f"CUDA error {status} in {name}")


def output(name, *arguments):
    value = c_void_p()
    call(name, byref(value), *arguments)
    return value.value


@CFUNCTYPE(None, c_void_p)
def _run(number):
    _queued.pop(number)()


class Stream:
    def __init__(self, *, _handle=None):
        self._handle = output("cuStreamCreate", 1) if _handle is None else _handle

    @property
    def cuda_stream(self):
        return self._handle

    def synchronize(self):
        call("cuStreamSynchronize", self._handle)


def launch(work):
    stream = current().cuda_stream
    if stream in _graphs:
        return _graphs[stream]._work.append(work)
    _queued[number := next(_numbers)] = work
    call("cuLaunchHostFunc", stream, _run, number)


def default(device=None):
    _start()
    return Stream(_handle=0)


def current(device=None):
    return getattr(_thread, "stream", None) or default()


@contextlib.contextmanager
def use(stream):
    before, _thread.stream = current(), stream
    try:
        yield
    finally:
        _thread.stream = before


def on_device(device):
    return contextlib.nullcontext()


def synchronize(device=None):
    call("cuCtxSynchronize")


class CUDAGraph:
    def __init__(self):
        self._work = []

    def replay(self):
        for work in self._work:
            launch(work)


@contextlib.contextmanager
def capture(graph):
    synchronize()
    with use(stream := Stream()):
        call("cuStreamBeginCapture_v2", stream.cuda_stream, 0)
        _graphs[stream.cuda_stream] = graph
        try:
            yield
        finally:
            del _graphs[stream.cuda_stream]
            call("cuStreamEndCapture", stream.cuda_stream, byref(c_void_p()))
