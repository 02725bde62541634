"""CUDA, on the stand-in driver. That shows the ordering of streams, and nothing about hardware."""

import re
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def stand_in(start, tmp_path):
    start(HERE.parents[1] / "device-cuda/stand-in/build", tmp_path).finish()
    return {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_STAND_IN": "host_backed=1"}


def test_devices_and_streams_are_honoured(start, stand_in):
    command = [sys.executable, "-P", "-m", "pytest", "-q", "--timeout=60", HERE / "on_gpu.py"]
    run = start("sh", "-c", '"$@" >&2', "-", *command, env=stand_in)
    run.finish(quiet=False)
    assert re.search(r"^\d\d passed in", run.log, re.MULTILINE), run.log


def test_the_driver_starts_at_the_first_use_of_a_gpu_so_that_a_forked_child_has_one(
    python, stand_in
):
    text = """
        import ctypes, os, warnings
        import numpy as np
        warnings.simplefilter("ignore", DeprecationWarning)
        count = ctypes.CDLL("libcuda.so.1").stand_in_get

        def in_child():
            if not os.fork():
                try:
                    print(tl.empty(1, "uint8", "cuda:1").device, flush=True)
                except tl.Error as error:
                    print("forked after CUDA had started" in str(error), flush=True)
                os._exit(0)
            os.wait()

        a, b = tl.Worker("a"), tl.Worker("b")
        a.add_peer("b", b.address)
        for size in 8, 1 << 22:
            a.send("b", "x", np.ones(size), stream=1)
            b.recv("a", "x")
        print(a.route("b").transport, count(b"calls:cuInit"), flush=True)
        in_child()

        # The link is older than the driver's start.
        a.send("b", "x", np.ones(8))
        print(b.recv("a", "x", device="cuda:1").device, count(b"live:contexts"), flush=True)
        in_child()
    """
    assert python(text, env=stand_in).finish() == "shm 0\ncuda:1\ncuda:1 1\nTrue\n"


def test_a_driver_that_fails_to_start_is_tried_once(python, stand_in):
    text = """
        import ctypes
        worker = tl.Worker("a")
        for _ in range(3):
            try:
                worker.start_recv("a", "x", device="cuda:0")
            except tl.InvalidArgument as error:
                print("CUDA error 803" in str(error))
        print(ctypes.CDLL("libcuda.so.1").stand_in_get(b"calls:cuInit"))
    """
    env = {**stand_in, "CUDA_STAND_IN": "fail:cuInit=803"}
    assert python(text, env=env).finish() == "True\n" * 3 + "1\n"


def test_the_toolkits_stub_does_not_hide_the_driver(start, python, stand_in, tmp_path):
    (stubs := tmp_path / "stubs").mkdir()
    (source := stubs / "stub.c").write_text("int cuInit() { return 34; }")
    start("cc", "-shared", "-o", stubs / "libcuda.so", source).finish()
    env = {**stand_in, "LD_LIBRARY_PATH": f"{stubs}:{stand_in['LD_LIBRARY_PATH']}"}
    assert python('print(tl.empty(1, "uint8", "cuda").device)', env=env).finish() == "cuda:0\n"


def test_without_a_gpu_asking_for_one_says_why(python, stand_in):
    text = """
        tl.Worker("a")
        for call in lambda: tl.Worker("b", cuda=True), lambda: tl.empty(1, "uint8", "cuda"):
            try:
                call()
            except tl.Error as error:
                print("CUDA is unavailable" in str(error))
    """
    assert python(text, env={**stand_in, "CUDA_STAND_IN": "devices=0"}).finish() == "True\nTrue\n"
