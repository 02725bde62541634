"""Views, types and casts, each compared with what PyTorch makes of them on the host."""

import os
import tempfile
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

import tensorlane as tl
from harness import PATIENCE, Bench, filled, holds
from tensorlane import weights

ROWS, COLUMNS = 96, 1030
DTYPES = [torch.uint8, torch.int16, torch.int64]
_PAGES = [(7 * it + 3) % (2 * ROWS) for it in range(ROWS)]
# Each takes `ROWS` by `COLUMNS` elements out of a matrix that is twice as high and twice as wide.
VIEWS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "dense": lambda it: it.view(-1, COLUMNS)[:ROWS],
    "some columns": lambda it: it[:ROWS, 3 : 3 + COLUMNS],
    "every other row": lambda it: it[::2, :COLUMNS],
    "every other element": lambda it: it[1::2, 1::2],
    "a transpose": lambda it: it.view(2 * COLUMNS, -1)[:COLUMNS, :ROWS].t(),
    "one row, repeated": lambda it: it[5, :COLUMNS].expand(ROWS, COLUMNS),
    "one element, repeated": lambda it: it[5, 5].expand(ROWS, COLUMNS),
    "pages": lambda it: it[:, :COLUMNS],
}


def _matrix(dtype: torch.dtype, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    shape = [2 * ROWS, 2 * COLUMNS * dtype.itemsize]
    return torch.randint(256, shape, generator=generator, dtype=torch.uint8).view(dtype)


def _view(name: str, matrix: torch.Tensor) -> Any:
    return tl.pages(VIEWS[name](matrix), _PAGES) if name == "pages" else VIEWS[name](matrix)


def _rows(name: str) -> list[int] | slice:
    return _PAGES if name == "pages" else slice(None)


def _receive_view(worker: tl.Worker, source: str, view: str, dtype: torch.dtype, on: str) -> bool:
    expected = _matrix(dtype, 2)
    out = expected.clone() if on == "cpu" else expected.cuda()
    worker.recv("main", "x", out=_view(view, out), timeout=PATIENCE)
    VIEWS[view](expected)[_rows(view)] = VIEWS[source](_matrix(dtype, 1))[_rows(source)]
    return torch.equal(out.cpu(), expected)


def strided_views_and_pages_move_on_either_side(bench: Bench) -> None:
    outs = [it for it in VIEWS if "repeated" not in it]
    pairs = [*((it, "dense") for it in VIEWS), *(("pages", it) for it in outs[1:])]
    for dtype in DTYPES:
        host = _matrix(dtype, 1)
        matrices = {"cpu": host, "cuda": host.cuda()}
        for here, there in ("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda"):
            for source, out in pairs:
                bench.start(_receive_view, source, out, dtype, there)
                bench.worker.send("peer", "x", _view(source, matrices[here])).wait(PATIENCE)
                assert bench.result(), f"{dtype}: {source} on {here} into {out} on {there}"


def _floats(seed: int) -> torch.Tensor:
    """Floats of every size, with those that are hard to round."""
    floats = _matrix(torch.float32, seed)
    hard = [0.0, -0.0, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 65519.0, 65520.0, 2**-25, 3.4e38]
    floats[0, :12] = torch.tensor([*hard, torch.inf, -torch.inf, torch.nan])
    return floats


def _same_floats(ours: torch.Tensor, expected: torch.Tensor) -> bool:
    """Bit for bit, except that any NaN will do for another."""
    bits = {2: torch.int16, 4: torch.int32}[expected.dtype.itemsize]
    same = (ours.view(bits) == expected.view(bits)) | (ours.isnan() & expected.isnan())
    return bool(same.all())


def _update(worker: tl.Worker, name: str, published: torch.dtype, version: int) -> None:
    with weights.Subscriber(worker, name, root="main") as subscriber:
        for dtype in torch.bfloat16, torch.float16, torch.float32:
            expected = _floats(version).to(published).to(dtype)
            whole, part = torch.zeros_like(expected).cuda(), torch.zeros(50, 70, dtype=dtype).cuda()
            state = {"w": whole, "transposed": weights.Shard(part, (9, 11))}
            subscriber.update(state, version, PATIENCE)
            for ours, theirs in (whole, expected), (part, expected.t()[9:59, 11:81].contiguous()):
                assert _same_floats(ours.cpu(), theirs), f"{published} as {dtype} is wrong"


def weights_are_cast_as_pytorch_casts_them(bench: Bench) -> None:
    for dtype in torch.bfloat16, torch.float16, torch.float32:
        name = str(dtype).removeprefix("torch.")
        with weights.Publisher(bench.worker, name, root="main", dtype=dtype) as publisher:
            for version in 1, 2:
                floats = _floats(version).cuda()
                publisher.publish({"w": floats, "transposed": floats.t()}, version)
                floats.fill_(0)
                bench.call(_update, name, dtype, version)


def _rank(_worker: tl.Worker, rank: int, store: str) -> None:
    import tensorlane.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    limit = timedelta(seconds=PATIENCE)
    dist.init_process_group("tensorlane", f"file://{store}", limit, world_size=2, rank=rank)
    with torch.cuda.stream(torch.cuda.Stream()):
        source, out = filled(1 << 20, 0).fill_(rank + 1), filled(2 << 20, 0)
        for view in out[: 1 << 20], out[1::2]:
            send = dist.isend(source, 1 - rank)
            dist.recv(view, 1 - rank)
            assert send is not None
            send.wait()
            assert holds(view, 2 - rank)
    dist.barrier()
    dist.destroy_process_group()


def torch_distributed_sends_and_receives(bench: Bench) -> None:
    """It has no collective on the GPU, since NCCL takes only one rank for each."""
    with tempfile.TemporaryDirectory() as folder:
        bench.start(_rank, 1, f"{folder}/store")
        _rank(bench.worker, 0, f"{folder}/store")
        bench.result()


CASES = [
    strided_views_and_pages_move_on_either_side,
    weights_are_cast_as_pytorch_casts_them,
    torch_distributed_sends_and_receives,
]
