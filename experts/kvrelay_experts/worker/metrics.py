"""An FFN worker's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_PREFIX = "kvrelay_ffn"
_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    """The metrics that `docs/experts.md` lists."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.calls = self._counter("calls", "Calls that were computed.")
        self.tokens = self._counter("tokens", "Tokens in those calls.")
        self.batches = self._counter("batches", "Batches that those calls were merged into.")
        self.compute = self._counter("compute_seconds", "Time spent on those batches.")
        self.refusals = self._counter("refusals", "Connections that ended with a refusal.")
        self.queued = Histogram(
            f"{_PREFIX}_queue_seconds",
            "From a queued call's arrival to the start of its batch.",
            buckets=_SECONDS,
            registry=self.registry,
        )
        self.connections = self._gauge("connections", "Open connections of attention engines.")
        self.weight_bytes = self._gauge("weight_bytes", "The shard's weights, or 0 without one.")

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", meaning, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"{_PREFIX}_{name}", meaning, registry=self.registry)
