"""The metrics of this process's workers, for `prometheus_client`.

    import prometheus_client, tensorlane.prometheus

    tensorlane.prometheus.register()
    prometheus_client.start_http_server(9400)

They are read when the registry is scraped, so they add nothing to a transfer.
"""

import contextlib
from collections.abc import Callable, Iterator

from . import _native

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Metric, core, registry
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    error.add_note("tensorlane.prometheus needs it: pip install 'tensorlane[prometheus]'")
    raise

__all__ = ["Collector", "register"]

_format_bound: Callable[[float], str] = floatToGoString


class Collector(registry.Collector):
    """Collects from every worker of this process, past and present. It keeps none alive."""

    def collect(self) -> Iterator[Metric]:
        for kind, name, about, labels, series in _native.read_metrics():
            if kind == "histogram":
                histogram = core.HistogramMetricFamily(name, about, labels=labels)
                for values, total, buckets in series:
                    counts = [(_format_bound(bound), count) for bound, count in buckets]
                    histogram.add_metric(values, counts, total)
                yield histogram
            else:
                of_kind = core.CounterMetricFamily if kind == "counter" else core.GaugeMetricFamily
                family = of_kind(name, about, labels=labels)
                for values, value, _ in series:
                    family.add_metric(values, value)
                yield family

    def describe(self) -> Iterator[Metric]:
        """Lets a registry know the names, so that it can refuse duplicates and filter by them."""
        return self.collect()


_COLLECTOR = Collector()


def register(registry: CollectorRegistry = REGISTRY) -> Collector:
    """Adds the metrics to `registry`, before or after workers start. A second call does nothing.

    Returns what `registry.unregister` takes.
    """
    with contextlib.suppress(KeyError):
        registry.unregister(_COLLECTOR)
    registry.register(_COLLECTOR)
    return _COLLECTOR
