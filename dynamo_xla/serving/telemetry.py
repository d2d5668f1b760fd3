"""The server's Prometheus metrics."""

from collections.abc import Iterator

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily

from dynamo_xla import metrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)
_FAILURES = (400, 401, 404, 408, 413, 415, 499, 500, 503, 504)


class Telemetry:
    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        own = {"namespace": "dynamo_xla", "registry": self.registry}

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> prometheus.Histogram:
            return prometheus.Histogram(name, meaning, buckets=buckets, **own)  # type: ignore[arg-type]

        self.requests = prometheus.Counter("requests", "Inference requests", ["route"], **own)  # type: ignore[arg-type]
        self.failures = prometheus.Counter("failures", "Failed ones", ["route", "status"], **own)  # type: ignore[arg-type]
        self.in_progress = prometheus.Gauge("requests_in_progress", "Accepted, not answered", **own)  # type: ignore[arg-type]
        self.queue_seconds = histogram("queue_seconds", "Waiting for a batch", _SECONDS)
        self.compute_seconds = histogram("compute_seconds", "Running a batch", _SECONDS)
        self.batch_rows = histogram("batch_size", "Rows per batch, before padding", _ROWS)
        self.first_token_seconds = histogram("time_to_first_token_seconds", "Per text", _SECONDS)
        self.token_seconds = histogram("time_per_token_seconds", "After the first", _SECONDS)
        self.slots_in_use = prometheus.Gauge("slots_in_use", "Texts being generated", **own)  # type: ignore[arg-type]
        self.guessed_tokens = prometheus.Counter("guessed_tokens", "By speculation", **own)  # type: ignore[arg-type]
        self.accepted_tokens = prometheus.Counter("accepted_tokens", "Of those guessed", **own)  # type: ignore[arg-type]
        self.registry.register(self)  # type: ignore[arg-type]
        prometheus.ProcessCollector(registry=self.registry)

    def start_at_zero(self, route: str) -> None:
        """Create a route's counters at 0. A rate would miss their first step from absent to 1."""
        self.requests.labels(route)
        for status in _FAILURES:
            self.failures.labels(route, status)

    def collect(self) -> Iterator[CounterMetricFamily]:
        counts = metrics.snapshot()
        yield CounterMetricFamily("dynamo_xla_compiles", "XLA compiles", counts.compiles)
        yield CounterMetricFamily(
            "dynamo_xla_disk_hits", "Loads from the disk cache", counts.disk_hits
        )
        yield CounterMetricFamily("dynamo_xla_executions", "XLA executions", counts.executions)
        yield CounterMetricFamily(
            "dynamo_xla_fallbacks", "Ops run in eager", counts.fallbacks.total()
        )
