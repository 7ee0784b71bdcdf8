"""An FFN worker's Prometheus metrics."""

from kvrelay_core.metrics import MetricSet

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics(MetricSet):
    """The metrics that `docs/experts.md` lists."""

    def __init__(self) -> None:
        super().__init__("kvrelay_ffn")
        self.calls = self.counter("calls", "Calls that were computed.")
        self.tokens = self.counter("tokens", "Tokens in those calls.")
        self.batches = self.counter("batches", "Batches that those calls were merged into.")
        self.compute = self.counter("compute_seconds", "Time spent on those batches.")
        self.refusals = self.counter("refusals", "Connections that ended with a refusal.")
        self.queued = self.histogram(
            "queue_seconds", "From a queued call's arrival to the start of its batch.", _SECONDS
        )
        self.connections = self.gauge("connections", "Open connections of attention engines.")
        self.weight_bytes = self.gauge("weight_bytes", "The shard's weights, or 0 without one.")
