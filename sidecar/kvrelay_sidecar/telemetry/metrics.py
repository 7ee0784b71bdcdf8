"""The sidecar's Prometheus metrics. No label takes its value from a client."""

from kvrelay_core.metrics import MetricSet

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_GAPS = (0.005, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2.5, 5, 10)


class Metrics(MetricSet):
    def __init__(self) -> None:
        super().__init__("kvrelay_sidecar")
        self.requests = self.counter(
            "requests", "Finished requests. 499: the client left.", "route", "mode", "status"
        )
        self.local_requests = self.counter(
            "local_requests", "Requests sent to one engine.", "reason"
        )
        self.failovers = self.counter(
            "failovers", "Failures of a decode instance, by what the gateway did next.", "kind"
        )
        self.moves = self.counter(
            "moves", "Streams and conversations on draining instances.", "kind", "outcome"
        )
        self.engine_restarts = self.counter(
            "engine_restarts", "Restarts of a crashed or hung engine."
        )
        self.quarantines = self.counter("quarantines", "Requests suspected of stopping engines.")
        meaning = "From a request's arrival to the first byte of its answer."
        self.first_byte = self.histogram(
            "time_to_first_byte_seconds", meaning, _SECONDS, "route", "mode"
        )
        meaning = "From a streamed request's arrival to its first token, as its client gets that."
        self.first_token = self.histogram(
            "time_to_first_token_seconds", meaning, _SECONDS, "tenant"
        )
        meaning = "Between two sends of a stream's tokens to its client."
        self.token_gap = self.histogram("token_gap_seconds", meaning, _GAPS, "tenant")
        self.active_requests = self.gauge("active_requests", "Clients' requests in progress.")
        self.held_bytes = self.gauge("held_bytes", "The bodies of those requests.")
        self.active_legs = self.gauge("active_legs", "Legs that the engine is serving.")
        self.engine_ready = self.gauge("engine_ready", "1 while the engine takes work.")
        self.engine_metrics_up = self.gauge(
            "engine_metrics_up", "1 if this scrape has the engine's own series."
        )
        self.control_plane_connected = self.gauge(
            "control_plane_connected", "1 while the sidecar is a member of the cluster."
        )
        self.unreachable_instances = self.gauge(
            "unreachable_instances", "Instances that the gateway avoids, as its path is cut."
        )
        self.term = self.gauge("term", "Leaders of terms below this one are refused.")
