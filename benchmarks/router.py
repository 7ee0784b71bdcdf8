"""vllm-router, the peer of kvrelay's gateway, on loopback."""

import httpx

from tests.engines.fleet import http
from tests.engines.processes import Process, eventually, free_port


class Router(Process):
    """Start it once its engines answer. It logs only errors, since a line a request slows it."""

    def __init__(self, log, args, env=None):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = http(self.url)
        command = ["vllm_router.launch_router", "--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--policy", "round_robin", "--log-level", "error"]
        # An engine that a benchmark has stopped for a while must not be taken for dead.
        command += ["--worker-startup-check-interval", 1, "--health-check-interval-secs", 86400]
        super().__init__([*command, *args], log, env or {})

    @classmethod
    def disaggregating(cls, log, prefill_url, decode_url, env=None):
        pair = ["--prefill", prefill_url, "--decode", decode_url]
        return cls(log, ["--vllm-pd-disaggregation", *pair], env)

    @classmethod
    def balancing(cls, log, urls, env=None):
        return cls(log, ["--worker-urls", *urls], env)

    def wait_ready(self):
        def answers():
            self.check_running()
            try:
                assert self.http.get("/health").status_code == 200
            except httpx.TransportError as error:
                raise AssertionError from error

        eventually(answers, interval=0.1)
