"""Our counters, on their way from each worker to vLLM's log and its `/metrics`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import prometheus_client
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .._worker import Worker

# Each counter's label, the values that it starts with, and its description.
_COUNTERS = {
    "received_bytes": ("transport", [], "Bytes of KV cache that were loaded."),
    "sent_bytes": ("transport", [], "Bytes of KV cache that decode servers have taken."),
    "staged_bytes": ("transport", [], "Bytes of KV cache that were copied through host memory."),
    "loads": (
        "outcome",
        ["done", "failed", "refused", "aborted"],
        "Loads that ended, on each rank.",
    ),
    "publications": (
        "outcome",
        ["read", "expired"],
        "Kept requests that were freed, on each rank.",
    ),
    "weight_bytes": ("source", [], "Bytes of weights that were received."),
}
_SECONDS = [2.0**power / 1000 for power in range(15)]

# What this process has counted since its last report, by "counter/label". vLLM asks only a KV
# connector for counts, so the weight engine leaves its own here.
unreported: Counter[str] = Counter()


@dataclass
class Stats(KVConnectorStats):
    """Its `data` has the `counts`, and the `seconds` of each load."""

    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: Self) -> Self:
        counts: Counter[str] = Counter(self.data.get("counts"))
        counts.update(other.data.get("counts"))
        seconds = self.data.get("seconds", []) + other.data.get("seconds", [])
        self.data = {"counts": dict(counts), "seconds": seconds}
        return self

    def reduce(self) -> dict[str, float]:
        seconds = self.data.get("seconds")
        mean = {"mean load ms": round(1000 * sum(seconds) / len(seconds), 1)} if seconds else {}
        return dict(sorted(self.data.get("counts", {}).items())) | mean


class Recorder:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._seconds: list[float] = []
        self._reported: dict[tuple[str, str, str], int] = {}

    def load_ended(self, outcome: str, seconds: float) -> None:
        unreported[f"loads/{outcome}"] += 1
        if outcome == "done":
            self._seconds.append(seconds)

    def publication_ended(self, ending: str) -> None:
        unreported[f"publications/{ending}"] += 1

    def take(self) -> Stats | None:
        """What has been counted since the last call."""
        if not unreported:
            return None
        totals = {
            (row.peer, row.transport, counter): getattr(row, counter)
            for row in self._worker.stats()
            for counter in ("received_bytes", "sent_bytes", "staged_bytes")
        }
        for key, total in totals.items():
            # A peer that was forgotten starts again from nothing.
            before = self._reported.get(key, 0)
            unreported[f"{key[2]}/{key[1]}"] += total - before if total >= before else total
        data = {"counts": dict(+unreported), "seconds": self._seconds}
        self._reported, self._seconds = totals, []
        unreported.clear()
        return Stats(data=data)


class Prometheus(KVConnectorPromMetrics):
    def __init__(
        self,
        config: Any,
        types: dict[type, Any],
        labels: list[str],
        engines: dict[int, list[object]],
    ) -> None:
        super().__init__(config, types, labels, engines)
        counter, histogram = types[prometheus_client.Counter], types[prometheus_client.Histogram]
        self._counters = {}
        for name, (label, values, text) in _COUNTERS.items():
            self._counters[name] = counter(
                name=f"vllm:tensorlane_{name}", documentation=text, labelnames=[*labels, label]
            )
            for engine in engines.values():
                for value in values:
                    self._counters[name].labels(*engine, value)
        self._seconds = histogram(
            name="vllm:tensorlane_load_seconds",
            documentation="The time of each load that was done, on each rank.",
            labelnames=labels,
            buckets=_SECONDS,
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for key, count in transfer_stats_data.get("counts", {}).items():
            name, _, label = key.partition("/")
            self._counters[name].labels(*engine, label).inc(count)
        for seconds in transfer_stats_data.get("seconds", []):
            self._seconds.labels(*engine).observe(seconds)
