"""Trainers and readers in one process, for the tests of weight sync."""

import numpy as np

import tensorlane as tl
from conftest import PATIENCE
from tensorlane.weights import Publisher, Shard, Subscriber

# Several chunks for each rank.
SHAPE = 2600, 2048


def matrix(seed, shape=SHAPE):
    return np.random.default_rng(seed).random(shape, np.float32)


class Job:
    """A trainer's workers, and readers'."""

    def __init__(self, **settings):
        self.settings, self.workers = settings, {}
        self.root = self.worker("trainer")

    def worker(self, name, **settings):
        if name not in self.workers or self.workers[name].closed:
            self.workers[name] = tl.Worker(name, **self.settings, **settings)
            self.workers[name].add_peer("trainer", self.workers["trainer"].address)
        return self.workers[name]

    def rank(self, rank, size, **options):
        worker = self.worker(f"trainer:{rank}" if rank else "trainer")
        return Publisher(worker, "policy", "trainer", rank, size, **options)

    def ranks(self, size, **options):
        return [self.rank(rank, size, **options) for rank in range(size)]

    def reader(self, **options):
        return Subscriber(self.worker(f"reader:{len(self.workers)}"), "policy", **options)


def publish(ranks, whole, version, only=None, **options):
    """Each rank publishes its rows of `whole` as "w"."""
    start = 0
    for number, (rank, rows) in enumerate(
        zip(ranks, np.array_split(whole, len(ranks)), strict=True)
    ):
        if only in (None, number):
            rank.publish({"w": Shard(rows, (start, 0), whole.shape)}, version, **options)
        start += len(rows)


def read(reader, like, version=None):
    out = np.zeros_like(like)
    reader.update({"w": out}, version, PATIENCE)
    return out
