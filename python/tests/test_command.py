"""The `tensorlane` command that the wheel installs."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorlane as tl

COMMAND = Path(sys.executable).with_name("tensorlane")


def test_it_has_the_packages_version_and_the_usual_exit_status(start):
    assert start(COMMAND, "--version").finish() == f"tensorlane {tl.__version__}\n"
    wrong = start(sys.executable, "-m", "tensorlane", "sned")
    wrong.finish(2, quiet=False)
    assert "Usage: tensorlane" in wrong.log


def test_it_moves_a_file(start, tmp_path):
    sent, received = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    safetensors.numpy.save_file({"w": np.arange(1 << 18)}, sent)
    receiver = start(COMMAND, "recv", "-o", received)
    address = receiver.line().removeprefix("listening on ")
    start(COMMAND, "send", sent, "--to", address).finish(quiet=False)
    receiver.finish(quiet=False)
    assert received.read_bytes() == sent.read_bytes()


@pytest.mark.parametrize(
    ("saved", "encoding"),
    [
        (b"0123456789abcdef\n", "utf-8"),
        (b"\xef\xbb\xbf01234567\r\n89abcdef\r\n", "utf-8"),
        ("0123456789abcdef\r\n".encode("utf-16"), "utf-16"),
        (b" \x80 0123456789abcdef\n", "utf-8"),
    ],
)
def test_it_reads_a_secret_file_as_python_does(start, tmp_path, saved, encoding):
    path = tmp_path / "secret"
    path.write_bytes(saved)
    for secret in saved, bytearray(saved), path.read_text(encoding, "surrogateescape"):
        with tl.Worker("w", secret=secret) as worker:
            start(COMMAND, "doctor", "--to", worker.address, "--secret-file", path).finish()


def test_a_worker_takes_the_variable_unless_it_is_given_a_secret(start, monkeypatch):
    monkeypatch.setenv("TENSORLANE_SECRET", "0123456789abcdef\n")
    with tl.Worker("a") as a, tl.Worker("b", secret="fedcba9876543210") as b:
        start(COMMAND, "doctor", "--to", a.address).finish()
        refused = start(COMMAND, "doctor", "--to", b.address)
        refused.finish(1, quiet=False)
        assert "different secrets" in refused.log
    monkeypatch.setenv("TENSORLANE_SECRET", "short")
    with pytest.raises(tl.InvalidArgument, match="TENSORLANE_SECRET"):
        tl.Worker("c")


def test_ctrl_c_ends_it(start, tmp_path):
    receiver = start(COMMAND, "recv", "-o", tmp_path / "out.safetensors")
    receiver.line()
    receiver.send_signal(signal.SIGINT)
    receiver.finish(-signal.SIGINT, quiet=False)


def test_its_benchmark_starts_a_second_process(start):
    bench = start(COMMAND, "bench", "--workload", "pingpong", "--transport", "tcp", "--json")
    results = [json.loads(line) for line in bench.finish(quiet=False).splitlines()]
    assert "tcp" in {it["transport"] for it in results}
