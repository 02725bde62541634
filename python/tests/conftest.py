import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import pytest

import tensorlane as tl

# Longer than anything should take on a busy machine. Only a failing test waits it out.
PATIENCE = 60
SMALL, LARGE = 16, 1 << 20


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests marked `long`")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("long") and not config.getoption("--long"):
            item.add_marker(pytest.mark.skip(reason="slow; scripts/test --long runs it"))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def stop(pid):
    """Stops a process, or the group `-pid`, and waits for that: its threads run on for a while."""

    def is_running(process):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            state, _, group, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            return pid in (int(process.name), -int(group)) and state not in b"TZ"

    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: not any(map(is_running, Path("/proc").glob("[0-9]*"))))


def kinds(worker):
    return [it.kind for it in worker.pending()]


def connected(**settings):
    a, b = tl.Worker("a", **settings), tl.Worker("b", **settings)
    a.add_peer("b", b.address)
    a.route("b")
    return a, b


def closing(workers):
    yield workers
    for worker in workers:
        worker.close(0)


@pytest.fixture
def pair():
    """Two connected workers, "a" and "b", with the default transports."""
    yield from closing(connected())


@pytest.fixture(params=["shm", "ucx", "tcp", "quic"])
def any_pair(request):
    yield from closing(connected(transports=[request.param]))


@pytest.fixture
def move(pair):
    """Sends a value from a to b, and returns what arrives."""

    def move(value, **options):
        delivery = pair[0].send("b", "value", value)
        received = pair[1].recv("a", "value", timeout=PATIENCE, **options)
        delivery.wait(PATIENCE)
        return received

    return move


@pytest.fixture
def new_job():
    """Makes the workers of a job of weight sync."""
    from weights_job import Job

    jobs = []
    yield lambda **settings: jobs.append(Job(**settings)) or jobs[-1]
    for worker in (it for job in jobs for it in job.workers.values()):
        worker.close(0)


@pytest.fixture
def job(new_job):
    return new_job()


@pytest.fixture(scope="session")
def only_loopback():
    """Ray and torch probe whatever network they find."""
    addresses = subprocess.check_output(["ip", "-o", "address"], text=True).splitlines()
    interfaces = {line.split()[1] for line in addresses}
    assert interfaces == {"lo"}, "run this through scripts/test-python, in a namespace of its own"
    assert os.environ.get("RAY_USAGE_STATS_ENABLED") == "0"


class Program(subprocess.Popen):
    """A process in a group of its own, with its output captured."""

    def __init__(self, *command, env=None):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        super().__init__(
            # A shell's background jobs inherit an ignored SIGINT.
            ["env", "--default-signal=INT", *map(str, command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})},
            start_new_session=True,
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode(errors="replace")

    def line(self):
        line = self.stdout.readline()
        assert line, self.log
        return line.strip()

    def say(self, line=""):
        print(line, file=self.stdin, flush=True)

    def finish(self, status=0, quiet=True):
        """Waits for the end, and returns the rest of stdout."""
        self.stdin.close()
        rest = self.stdout.read()
        assert self.wait() == status, self.log
        assert not (quiet and self.log), self.log
        return rest

    def end(self):
        # Asked first, so that a launcher ends what it has started in other groups.
        for request in signal.SIGTERM, signal.SIGKILL:
            if self.returncode is None:
                os.killpg(self.pid, request)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.wait(10)
        with self, self._log:
            pass


@pytest.fixture
def start():
    """Starts programs, and ends those that are left."""
    started = []

    def start(*command, env=None):
        started.append(Program(*command, env=env))
        return started[-1]

    yield start
    for program in started:
        program.end()


@pytest.fixture
def python(start, tmp_path):
    """Starts a Python program, given its text."""
    numbers = iter(range(100))

    def python(text, *arguments, env=None):
        path = tmp_path / f"program{next(numbers)}.py"
        prelude = "import os, sys, threading, time\nimport numpy as np\nimport tensorlane as tl\n"
        path.write_text(prelude + textwrap.dedent(text))
        return start(sys.executable, path, *arguments, env=env)

    return python


@contextlib.contextmanager
def vllm_servers():
    from servers import Server

    with contextlib.ExitStack() as stack:

        def serve(model, *each, env=None):
            """Starts a server with each list of flags, all at once."""
            servers = [
                Server(model, flags, it)
                for flags, it in zip(each, env or [None] * len(each), strict=True)
            ]
            for server in servers:
                stack.callback(server.close)
                stack.callback(lambda it=server: print(it.log[-6000:]))
            for server in servers:
                server.wait_until_up()
            return servers

        yield serve


@pytest.fixture
def serve(only_loopback):
    """Starts vLLM servers, and ends them."""
    with vllm_servers() as serve:
        yield serve
