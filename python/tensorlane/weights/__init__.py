"""Keeps the weights of many readers up to date with a sharded trainer.

>>> import numpy, tensorlane as tl
>>> from tensorlane import weights
>>> with tl.Worker("trainer") as ours, tl.Worker("reader") as theirs:
...     theirs.add_peer("trainer", ours.address)
...     weights.Publisher(ours, "policy", root="trainer").publish({"w": numpy.eye(3)}, 7)
...     column = numpy.zeros((3, 1))
...     reader = weights.Subscriber(theirs, "policy", root="trainer")
...     reader.update({"w": weights.Shard(column, (0, 2))}), column.ravel()
(7, array([0., 0., 1.]))
"""

from ._publisher import Publisher
from ._reports import Description, Progress, Stats
from ._shard import Shard
from ._subscriber import Subscriber

__all__ = ["Description", "Progress", "Publisher", "Shard", "Stats", "Subscriber"]

# Tracebacks and `help` show the names that callers use.
for _public in Description, Progress, Publisher, Shard, Stats, Subscriber:
    _public.__module__ = __name__
del _public
