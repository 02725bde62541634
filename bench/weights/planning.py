"""What many boxes cost a reader: the seconds of its plan, and of its first two updates in all.

The trainer is another process. Prints one JSON object for each case.
"""

import argparse
import json
import multiprocessing
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorlane as tl
from hosts import memory
from tensorlane import weights

WIDTH = 16
CASES = [
    ("rows", "whole"),
    ("grid", "whole"),
    ("whole", "rows"),
    ("rows", "rows"),
    ("grid", "grid"),
]


def matrix(boxes: int) -> NDArray[np.int32]:
    return np.arange(boxes * WIDTH, dtype=np.int32).reshape(-1, WIDTH)


def cut(whole: NDArray[np.int32], way: str) -> Any:
    """`whole` as one box, or as a box for each row, or as that many squares."""
    if way == "whole":
        return whole
    height, width = (1, WIDTH) if way == "rows" else (4, WIDTH // 4)
    return [
        weights.Shard(whole[row : row + height, at : at + width], (row, at), whole.shape)
        for row in range(0, len(whole), height)
        for at in range(0, WIDTH, width)
    ]


def train(pipe: Connection, boxes: int, way: str) -> None:
    with tl.Worker("trainer") as worker:
        weights.Publisher(worker, "policy").publish({"w": cut(matrix(boxes), way)}, 1)
        pipe.send(worker.address)
        pipe.recv()


def read(boxes: int, theirs: str, ours: str) -> None:
    pipe, other_end = multiprocessing.Pipe()
    trainer = multiprocessing.Process(target=train, args=(other_end, boxes, theirs))
    trainer.start()
    address, whole = pipe.recv(), matrix(boxes)
    out, seconds = {"w": cut(whole, ours)}, []
    with tl.Worker("reader") as worker:
        worker.add_peer("trainer", address)
        reader, resident = weights.Subscriber(worker, "policy"), memory("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")
        for _ in range(2):
            whole[...] = 0
            began = time.perf_counter()
            reader.update(out)
            seconds.append(round(time.perf_counter() - began, 2))
        peak, planning = (memory("VmHWM") - resident) >> 20, reader.stats().planning_seconds
    pipe.send(None)
    trainer.join()
    if not np.array_equal(whole, matrix(boxes)):
        raise RuntimeError("the reader has wrong weights")
    case = {"boxes": boxes, "trainer": theirs, "reader": ours}
    times = {"plan": round(planning, 2), "first": seconds[0], "second": seconds[1]}
    print(json.dumps({**case, **times, "reader_peak_mib": peak}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("boxes", type=int, nargs="*", default=[250_000, 1_000_000])
    multiprocessing.set_start_method("spawn")
    for boxes in parser.parse_args().boxes:
        for case in CASES:
            reader = multiprocessing.Process(target=read, args=(boxes, *case))
            reader.start()
            reader.join()
            if reader.exitcode:
                raise SystemExit(1)


if __name__ == "__main__":
    main()
