"""`tensorlane status` on Python's workers: stuck, stopped, of another user, and in a terminal."""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import tensorlane as tl
from conftest import eventually, stop

COMMAND = Path(sys.executable).with_name("tensorlane")
STUCK = """
    import ctypes
    a, b = tl.Worker("a"), tl.Worker("b")
    a.add_peer("b", b.address)
    receive, delivery = b.start_recv("a", "kv_cache"), a.send("b", "kv-cache", np.ones(2))
    while len(b.pending()) < 2:
        time.sleep(0.001)
    # Both calls keep the GIL, and the second never returns.
    libc, line = ctypes.PyDLL(None), f"{b.address}\\n".encode()
    libc.write(1, line, len(line)), libc.pause()
"""


def test_it_sees_into_a_program_that_holds_the_gil(python, start):
    address = python(STUCK).line()
    status = json.loads(start(COMMAND, "status", address, "--json").finish())
    assert [(it["kind"], it["name"]) for it in status["waiting"]] == [
        ("recv", "kv_cache"),
        ("unclaimed", "kv-cache"),
    ]
    assert status["hints"][0]["differences"] == ["spelling"]


def test_a_stopped_worker_is_an_error_and_a_watch_waits_for_it(python, start):
    program = python(STUCK)
    address = program.line()
    stop(program.pid)
    once = start(COMMAND, "status", address, "--connect-limit", "0.3")
    assert once.finish(1, quiet=False) == ""
    assert "did not answer" in once.log
    watch = start(COMMAND, "status", address, "--watch", "0.05", "--connect-limit", "0.3")
    assert watch.line().startswith(f"no answer from {address}")
    program.send_signal(signal.SIGCONT)
    eventually(lambda: watch.line().startswith(f"b at {address}, pid {program.pid}"))
    assert program.log == ""


def test_a_watch_redraws_within_its_terminal_and_a_name_cannot_draw():
    ours, theirs = pty.openpty()
    fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 12, 80, 0, 0))
    with tl.Worker("watched") as worker, open(ours, "rb", buffering=0) as terminal:
        _receives = [worker.start_recv_any(f"\x1b]0;title\x07{it}") for it in range(20)]
        command = [COMMAND, "status", worker.address, "--watch", "0.05"]
        with subprocess.Popen(command, stdout=theirs, env={**os.environ, "TERM": "xterm"}) as watch:
            try:
                os.close(theirs)
                drawn = b""
                while drawn.count(b"\x1b[J") < 2:
                    drawn += terminal.read(1 << 16)
                terminal.close()
                watch.wait(60)
            finally:
                watch.kill()
    for frame in drawn.decode().split("\x1b[J")[:2]:
        assert "\x1b[H" in frame
        text = re.sub(r"\x1b\[(H|2J|2K|\?7[hl])", "", frame)
        lines = text.splitlines()
        assert len(lines) == 11
        assert lines[0].startswith("watched at ")
        assert lines[-1].endswith("more lines)")
        assert r'"\u001b]0;title\u00070"' in text
        assert not {"\x1b", "\x07"} & set(text)


@pytest.mark.parametrize("options", [{}, {"insecure": True}])
def test_a_worker_without_a_secret_shows_nothing_to_another_user(python, start, options):
    with tl.Worker("private", **options) as worker:
        stranger = python(
            """
            from tensorlane import __main__
            try:
                os.setgid(4242), os.setuid(4242)
            except OSError:
                sys.exit(print("cannot"))
            sys.exit(__main__.main())
            """,
            *("status", worker.address, "--insecure"),
        )
        if (shown := stranger.stdout.read()) == "cannot\n":
            pytest.skip("it needs root, to be another user")
        assert (shown, stranger.wait()) == ("", 1)
        assert "only its own user" in stranger.log
        assert start(COMMAND, "status", worker.address).finish().startswith("private at ")
