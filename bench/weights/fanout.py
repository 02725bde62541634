"""A whole model to one reader and to many, over links with one rate cap, and then a delta of it.

Run it as root of a network namespace of its own. Prints one JSON object.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Sequence
from typing import Any

from hosts import Cluster, Host, Shapes, call_all


def smollm2(layers: int) -> Shapes:
    """The tensors of SmolLM2-135M, which has 30 layers."""
    layer = {"q": (576, 576), "k": (192, 576), "v": (192, 576), "o": (576, 576), "norm": (576,)}
    layer |= {"gate": (1536, 576), "up": (1536, 576), "down": (576, 1536), "post_norm": (576,)}
    shapes = {f"{at}.{name}": shape for at in range(layers) for name, shape in layer.items()}
    return {"embed": (49152 * layers // 30, 576), **shapes, "norm": (576,)}


def sync(cluster: Cluster, readers: Sequence[Host], version: int) -> tuple[float, int, int]:
    """The seconds until all have it, and the bytes from the trainer and from all hosts."""
    before, began = call_all(cluster.hosts, "sent"), time.monotonic()
    seconds = max(ended for ended, _ in call_all(readers, "update", version)) - began
    sent = [new - old for old, new in zip(before, call_all(cluster.hosts, "sent"), strict=True)]
    if len(set(call_all([cluster.trainer, *readers], "digest"))) > 1:
        raise RuntimeError("a reader has wrong weights")
    return seconds, sent[0], sum(sent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readers", type=int, default=16)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--megabits", type=int, default=400, help="each link's cap, per second")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    shapes = smollm2(options.layers)
    size = 2 * sum(map(math.prod, shapes.values()))
    with Cluster(options.readers, shapes, options.megabits) as cluster:
        trainer, readers = cluster.trainer, cluster.readers
        trainer.call("publish", 1)
        call_all(readers, "subscribe", cluster.address)
        ones: list[tuple[float, int, int]] = []
        alls: list[tuple[float, int, int]] = []
        for _ in range(options.rounds):
            for runs, group in (ones, readers[:1]), (alls, readers):
                runs.append(sync(cluster, group, 1))
                call_all(readers, "release")

        trainer.call("publish", 1, True)
        sync(cluster, readers, 1)
        trainer.call("publish", 2)
        delta = sync(cluster, readers, 2)
        one, many = (statistics.median(it[0] for it in runs) for runs in (ones, alls))
        report: dict[str, Any] = {
            "megabytes": size / 1e6,
            "one_reader_seconds": one,
            "all_readers_seconds": many,
            "ratio": many / one,
            "copies_from_trainer": max(it[1] for it in alls) / size,
            "delta_seconds": delta[0],
            "delta_percent_from_trainer": 100 * delta[1] / size,
            "delta_percent_per_reader": 100 * delta[2] / size / len(readers),
            "reader_peak_mib": max(call_all(readers, "peak")) / 2**20,
            "trainer_peak_copies": trainer.call("peak") / size,
        }
    print(json.dumps({name: round(figure, 2) for name, figure in report.items()}))


if __name__ == "__main__":
    main()
