"""vllm-router, the peer of kvrelay's gateway, on loopback."""

from tests.engines.fleet import Server
from tests.engines.processes import free_port


class Router(Server):
    """Start it once its engines answer. It logs only errors, since a line a request slows it."""

    def __init__(self, log, args, env=None):
        command = ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--policy", "round_robin", "--log-level", "error"]
        # An engine that a benchmark has stopped for a while must not be taken for dead.
        command += ["--worker-startup-check-interval", 1, "--health-check-interval-secs", 86400]
        super().__init__("vllm_router.launch_router", [*command, *args], log, env or {})

    @classmethod
    def disaggregating(cls, log, prefill_url, decode_url, env=None):
        pair = ["--prefill", prefill_url, "--decode", decode_url]
        return cls(log, ["--vllm-pd-disaggregation", *pair], env)

    @classmethod
    def balancing(cls, log, urls, env=None):
        return cls(log, ["--worker-urls", *urls], env)
