"""What a list of token ids costs beside an array of them, from one worker to another."""

import functools
import random
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import tensorlane as tl

ROUNDS = 201


def measure(sender: tl.Worker, receiver: tl.Worker, count: int) -> dict[str, float]:
    """The median seconds of each way to move so many."""

    def move(value: Any) -> Any:
        delivery = sender.send("receiver", "tokens", value)
        received = receiver.recv("sender", "tokens", like="numpy")
        delivery.wait()
        return received

    tokens = random.Random(0).choices(range(150_000), k=count)
    array = np.array(tokens)
    assert move(tokens) == tokens
    ways: dict[str, Callable[[], Any]] = {
        "a list": functools.partial(move, tokens),
        "an array": functools.partial(move, array),
        "a list, by way of an array": lambda: move(np.array(tokens)).tolist(),
        "`tolist` alone": array.tolist,
    }
    return {
        name: statistics.median(timeit.repeat(way, number=1, repeat=ROUNDS))
        for name, way in ways.items()
    }


def main() -> None:
    for transport in ("tcp", "shm"):
        with (
            tl.Worker("sender", transports=[transport]) as sender,
            tl.Worker("receiver", transports=[transport]) as receiver,
        ):
            sender.add_peer("receiver", receiver.address)
            for count in (1_000, 100_000, 1_000_000):
                times = measure(sender, receiver, count).items()
                figures = "; ".join(f"{name} {1000 * seconds:.2f} ms" for name, seconds in times)
                print(f"{transport}, {count} ids: {figures}", flush=True)


if __name__ == "__main__":
    main()
