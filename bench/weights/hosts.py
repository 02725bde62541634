"""Trainers and readers on hosts made of network namespaces, whose links have a rate cap.

The caller must be root of a network namespace of its own, which becomes their switch.
"""

import ctypes
import multiprocessing
import os
import subprocess
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from signal import SIGINT, default_int_handler, signal
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import tensorlane as tl
from tensorlane import weights

CLONE_NEWNET = 0x40000000
SECRET = "for hosts that exist only here"
Shapes = Mapping[str, Sequence[int]]


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def cap(device: str, megabits: int) -> None:
    run(f"tc qdisc replace dev {device} root tbf rate {megabits}mbit burst 256kb latency 20ms")


def memory(field: str) -> int:
    """A line of this process's status, in bytes."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) << 10


def traffic(process: object) -> list[int]:
    """The counters of a process's link."""
    return list(
        map(int, Path(f"/proc/{process}/net/dev").read_text().split("eth0:")[1].split()[:16])
    )


def step(bits: NDArray[np.uint16], seed: tuple[int, int]) -> None:
    """Version 1 is random, and each later one changes 2% of the elements."""
    random, flat = np.random.default_rng(seed), bits.reshape(-1)
    if seed[0] == 1:
        flat[:] = random.integers(0, 0x7F00, flat.size, np.uint16)
    else:
        flat[random.choice(flat.size, flat.size // 50, replace=False)] ^= 1


class Node:
    """What runs on a host: one worker, with a bfloat16 model."""

    def start(self, number: int, shapes: Shapes, megabits: int) -> str:
        run(f"ip address add 10.9.0.{number + 1}/24 dev eth0")
        run("ip link set eth0 up")
        cap("eth0", megabits)
        name = f"reader:{number}" if number else "trainer"
        # One kernel runs them all, and would let them share memory.
        self.worker = tl.Worker(name, f"10.9.0.{number + 1}:0", ["tcp"], SECRET)
        self.state = {name: tl.empty(shape, "bfloat16") for name, shape in shapes.items()}
        self.bits = [np.asarray(it).view(np.uint16) for it in self.state.values()]
        for bits in self.bits:
            bits[...] = 0
        self.resident = memory("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        return self.worker.address

    def cap(self, megabits: int) -> None:
        cap("eth0", megabits)

    def publish(self, version: int, delta: bool = False) -> None:
        if version == 1:
            self.publisher = weights.Publisher(self.worker, "policy", delta=delta)
        for number, bits in enumerate(self.bits):
            step(bits, (version, number))
        self.publisher.publish(self.state, version)

    def subscribe(self, trainer: str) -> None:
        self.worker.add_peer("trainer", trainer)
        self.subscriber = weights.Subscriber(self.worker, "policy")
        self.subscriber.wait()

    def update(
        self, version: int, progress: Callable[[weights.Progress], None] | None = None
    ) -> tuple[float, weights.Stats]:
        """When it ended, and the counters."""
        self.subscriber.update(self.state, version, timeout=120, progress=progress)
        return time.monotonic(), self.subscriber.stats()

    def update_until(self, version: int, part: float, number: int) -> tuple[float, weights.Stats]:
        """Updates, and sends this process a signal once `part` of the bytes have come."""
        signals = [number]

        def watch(progress: weights.Progress) -> None:
            if signals and progress.done >= part * progress.total:
                os.kill(os.getpid(), signals.pop())

        return self.update(version, watch)

    def release(self) -> None:
        self.subscriber.release()

    def sent(self) -> int:
        """All that the host has sent, with the headers of its packets."""
        return traffic("self")[8]

    def peak(self) -> int:
        """The most memory that it has had beyond the model."""
        return memory("VmHWM") - self.resident

    def digest(self) -> int:
        return hash(tuple(zlib.crc32(bits.data) for bits in self.bits))


def serve(pipe: Connection) -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    # A shell's background jobs inherit an ignored SIGINT.
    signal(SIGINT, default_int_handler)
    node = Node()
    pipe.send(None)
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(getattr(node, method)(*arguments))
        except BaseException as error:
            pipe.send(error)


class Host:
    """A process with a `Node`."""

    def __init__(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=serve, args=(theirs,))
        self.process.start()

    def begin(self, method: str, *arguments: object) -> None:
        self.pipe.send((method, arguments))

    def result(self) -> Any:
        if isinstance(result := self.pipe.recv(), BaseException):
            raise result
        return result

    def call(self, method: str, *arguments: object) -> Any:
        self.begin(method, *arguments)
        return self.result()

    def signal(self, number: int) -> None:
        assert self.process.pid
        os.kill(self.process.pid, number)

    def is_stopped(self) -> bool:
        return "State:\tT" in Path(f"/proc/{self.process.pid}/status").read_text()

    def received(self) -> int:
        return traffic(self.process.pid)[0]


def call_all(hosts: Sequence[Host], method: str, *arguments: object) -> list[Any]:
    for host in hosts:
        host.begin(method, *arguments)
    return [host.result() for host in hosts]


class Cluster:
    """A trainer and its readers. Every link has the same cap, each way."""

    def __init__(self, readers: int, shapes: Shapes, megabits: int) -> None:
        run("ip link add switch type bridge")
        run("ip link set switch up")
        self.hosts = [Host() for _ in range(readers + 1)]
        self.trainer, *self.readers = self.hosts
        for number, host in enumerate(self.hosts):
            host.result()
            run(f"ip link add port{number} type veth peer name eth0 netns {host.process.pid}")
            run(f"ip link set port{number} master switch up")
            cap(f"port{number}", megabits)
            host.begin("start", number, shapes, megabits)
        self.address, *_ = (host.result() for host in self.hosts)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number, host in enumerate(self.hosts):
            # It has gone with its host, if that has been killed.
            subprocess.run(["ip", "link", "delete", f"port{number}"], capture_output=True)
            host.process.kill()
            host.process.join()
        run("ip link delete switch")
