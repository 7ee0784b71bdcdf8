"""The sidecar's Prometheus metrics. No label takes its value from a client."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_PREFIX = "kvrelay_sidecar"
_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = self._counter(
            "requests", "Finished requests. 499: the client left.", "route", "mode", "status"
        )
        self.local_requests = self._counter(
            "local_requests", "Requests sent to one engine.", "reason"
        )
        self.failovers = self._counter(
            "failovers", "Losses of a decode instance, by what the gateway did next.", "kind"
        )
        self.engine_restarts = self._counter("engine_restarts", "Restarts of a crashed engine.")
        self.first_byte = Histogram(
            f"{_PREFIX}_time_to_first_byte_seconds",
            "From a request's arrival to the first byte of its answer.",
            ("route", "mode"),
            buckets=_LATENCY_BUCKETS,
            registry=self.registry,
        )
        self.active_requests = self._gauge("active_requests", "Clients' requests in progress.")
        self.active_legs = self._gauge("active_legs", "Legs that the engine is serving.")
        self.engine_ready = self._gauge("engine_ready", "1 while the engine takes work.")
        self.control_plane_connected = self._gauge(
            "control_plane_connected", "1 while the sidecar is a member of the cluster."
        )
        self.unreachable_instances = self._gauge(
            "unreachable_instances", "Instances that the gateway avoids, as its path is cut."
        )
        self.term = self._gauge("term", "Leaders of terms below this one are refused.")

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"{_PREFIX}_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"{_PREFIX}_{name}", meaning, registry=self.registry)
