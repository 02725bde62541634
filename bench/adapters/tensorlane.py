"""tensorlane through its public Python API, from and into ordinary NumPy arrays."""

import asyncio
from typing import cast

import numpy as np

import tensorlane as tl

from . import Adapter, Array, Batch, Context, Step


class Peer(Adapter):
    version = tl.__version__
    # How a round trip receives: into `out`, into "new" memory, or with "await".
    defaults = {"recv": "out"}

    def __init__(self, ctx: Context) -> None:
        super().__init__(ctx)
        name, self.remote = ("sender", "receiver") if ctx.is_sender else ("receiver", "sender")
        self.worker = tl.Worker(name, transports=["tcp"] if ctx.mode == "tcp" else None)
        self.worker.add_peer(self.remote, ctx.exchange(self.worker.address))

    def pingpong(self, batch: Batch) -> Step:
        return {
            "out": self.pingpong_into_out,
            "new": self.pingpong_without_out,
            "await": self.pingpong_awaited,
        }[self.options["recv"]](batch)

    def pingpong_into_out(self, batch: Batch) -> Step:
        out, back = batch.tensors
        send, recv, remote = self.worker.send, self.worker.recv, self.remote

        def ping() -> None:
            send(remote, "ping", out)
            recv(remote, "pong", out=back)

        def echo() -> None:
            recv(remote, "ping", out=back)
            send(remote, "pong", back)

        return ping if self.ctx.is_sender else echo

    def pingpong_without_out(self, batch: Batch) -> Step:
        send, recv, remote = self.worker.send, self.worker.recv, self.remote

        def ping() -> None:
            send(remote, "ping", batch.tensors[0])
            batch.tensors[1] = cast(Array, np.from_dlpack(recv(remote, "pong")))

        def echo() -> None:
            send(remote, "pong", recv(remote, "ping"))

        return ping if self.ctx.is_sender else echo

    def pingpong_awaited(self, batch: Batch) -> Step:
        out, back = batch.tensors
        send, start, remote = self.worker.send, self.worker.start_recv, self.remote
        loop = asyncio.new_event_loop()

        async def ping() -> None:
            send(remote, "ping", out)
            await start(remote, "pong", out=back)

        async def echo() -> None:
            await start(remote, "ping", out=back)
            send(remote, "pong", back)

        step = ping if self.ctx.is_sender else echo
        return lambda: loop.run_until_complete(step())

    def push(self, batch: Batch) -> Step:
        def value() -> list[Array] | tl.Tensor:
            if batch.pages is None:
                return batch.tensors
            return tl.pages(batch.tensors[0], batch.pages)

        def send() -> None:
            self.worker.send(self.remote, "bulk", value()).wait()

        def receive() -> None:
            self.worker.recv(self.remote, "bulk", out=value())

        def send_each() -> None:
            for handle in [self.worker.send(self.remote, "each", it) for it in batch.tensors]:
                handle.wait()

        def receive_each() -> None:
            start = self.worker.start_recv
            for handle in [start(self.remote, "each", out=it) for it in batch.tensors]:
                handle.wait()

        if not self.bundles:
            return send_each if self.ctx.is_sender else receive_each
        return send if self.ctx.is_sender else receive
