"""Weight sync under Ray: two trainer ranks have rows, and each of three replicas has two columns.

The boxes are given by hand, as they would be for Megatron or JAX.
"""

from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import tensorlane as tl
from tensorlane import weights

RANKS, REPLICAS, VERSIONS, SIDE = 2, 3, 2, 1024
PART = SIDE // RANKS


def matrix(version: int) -> NDArray[np.float32]:
    """What training has made of the weights by `version`: each step changes a few."""
    whole = np.random.default_rng(0).random((SIDE, SIDE), np.float32)
    whole[:, ::100] += version
    return whole


class Trainer:
    def __init__(self, rank: int, root: str | None) -> None:
        # Between hosts, add `listen="0.0.0.0:0"`, and give every actor the same `secret`.
        self.worker, self.rank = tl.Worker(f"trainer:{rank}"), rank
        if root:
            self.worker.add_peer("trainer", root)
        self.publisher = weights.Publisher(self.worker, "policy", rank=rank, size=RANKS, delta=True)

    def address(self) -> str:
        return self.worker.address

    def step(self, version: int) -> None:
        start = self.rank * PART
        rows = weights.Shard(matrix(version)[start : start + PART], (start, 0), (SIDE, SIDE))
        self.publisher.publish({"w": rows}, version)


class Reader:
    def __init__(self, number: int, root: str) -> None:
        worker = tl.Worker(f"reader:{number}")
        worker.add_peer("trainer", root)
        self.subscriber = weights.Subscriber(worker, "policy")
        self.start, self.columns = number % RANKS * PART, np.zeros((SIDE, PART), np.float32)

    def update(self, version: int) -> weights.Stats:
        self.subscriber.update({"w": weights.Shard(self.columns, (0, self.start))}, version)
        assert np.array_equal(self.columns, matrix(version)[:, self.start : self.start + PART])
        return self.subscriber.stats()


def main() -> None:
    ray.init(include_dashboard=False)
    new_trainer, new_reader = ray.remote(num_cpus=0)(Trainer), ray.remote(num_cpus=0)(Reader)
    trainers: list[Any] = [new_trainer.remote(0, None)]
    root = trainers[0].address.remote()
    trainers += [new_trainer.remote(rank, root) for rank in range(1, RANKS)]
    readers: list[Any] = [new_reader.remote(number, root) for number in range(REPLICAS * RANKS)]
    for version in range(1, VERSIONS + 1):
        updates = [reader.update.remote(version) for reader in readers]
        ray.get([trainer.step.remote(version) for trainer in trainers])
        stats = ray.get(updates)
        copies = [sum(it.from_trainers for it in stats), sum(it.from_relays for it in stats)]
        sent, relayed = (it / matrix(version).nbytes for it in copies)
        print(f"by version {version}: {sent:.2f} copies from trainers, {relayed:.2f} from relays")


if __name__ == "__main__":
    main()
