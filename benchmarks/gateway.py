"""What the gateway adds to a paired request, beside vllm-router in front of the same instant
engines.

Clients talk to the decode instance's sidecar, as under `kvrelay up`. The router's engines exchange
no KV, so latency is measured with empty transfers as well as with whole ones. kvrelay's other
figures are for whole transfers, except the last, which compares two HTTP clients that call an
engine directly.
"""

import statistics
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import psutil

from benchmarks.figures import Figure, percent
from benchmarks.gateway_load import calls_per_core, load
from benchmarks.router import Router
from tests.engines.fleet import Fleet
from tests.engines.processes import Process, cpu_seconds, eventually, free_port

ROUNDS, SECONDS, WARM_UP_SECONDS = 7, 0.9, 0.2
CLIENTS, STREAMS, STREAMED_TOKENS = 64, 8, 1000
ROUTER_SETTINGS = ({}, {"TOKIO_WORKER_THREADS": "1"})


def instant_fleet(stack, folder, env=None):
    """A prefill and a decode instance, and the URLs of their instant engines."""
    fleet = stack.enter_context(closing(Fleet(folder, env)))
    command, urls = ["benchmarks.instant_engine"], []
    for name in ("prefill-0", "decode-0"):
        port, connector = free_port(), f"unix:{folder / name[0]}.sock"
        urls.append(f"http://127.0.0.1:{port}")
        fleet.attach(name, SimpleNamespace(url=urls[-1]), connector)
        command += [port, connector]
    stack.callback(Process(command, folder / "engines.log", {}).close)
    fleet.wait_ready()
    return fleet, urls


def assert_completed(fleet, requests):
    def all_completed():
        assert dict(fleet.admin.status().finished_transfers) == {"completed": requests}

    eventually(all_completed, timeout=10)


class Contender:
    """A server to measure, with the processes that serve its requests."""

    def __init__(self, url, *parts):
        """Each of `parts` is a group of processes whose CPU time is counted together."""
        self.requests = self.paired = 0
        self._url = url
        self._parts = [[psutil.Process(process.popen.pid) for process in part] for part in parts]

    def latency(self, **fields):
        tally, _ = self.load(1, SECONDS, max_tokens=1, **fields)
        return 1000 * statistics.median(tally.latencies)

    def requests_per_core(self):
        self.load(CLIENTS, WARM_UP_SECONDS, max_tokens=1)  # This opens the proxy's connections.
        tally, cpu = self.load(CLIENTS, SECONDS, max_tokens=1)
        return [tally.requests / seconds for seconds in cpu]

    def events_per_second(self):
        tally, _ = self.load(STREAMS, SECONDS, max_tokens=STREAMED_TOKENS, stream=True)
        assert tally.events == tally.requests * (STREAMED_TOKENS + 1)
        return tally.events / tally.seconds

    def load(self, clients, seconds, **fields):
        before = [*map(cpu_seconds, self._parts)]
        tally = load(self._url, clients, seconds, **fields)
        time.sleep(0.05)  # Count the CPU time of the reports that follow the last answer.
        self.requests += tally.requests
        self.paired += tally.paired
        return tally, [cpu_seconds(p) - was for p, was in zip(self._parts, before, strict=True)]


def one_round(engine_url, ours, peers):
    """One sample of each figure. vllm-router is credited with the better of its settings."""
    bare = Contender(engine_url).latency()
    own_client, aiohttp_client = calls_per_core(engine_url, CLIENTS, SECONDS)
    per_sidecar_core, per_core = ours.requests_per_core()
    return {
        "direct": bare,
        "added": ours.latency(pull=False) - bare,
        "peer added": min(peer.latency() for peer in peers) - bare,
        "added with pull": ours.latency() - bare,
        "per sidecar core": per_sidecar_core,
        "per core": per_core,
        "peer per core": max(peer.requests_per_core()[0] for peer in peers),
        "events": ours.events_per_second(),
        "peer events": max(peer.events_per_second() for peer in peers),
        "client ratio": 100 * own_client / aiohttp_client,
    }


def run(logs):
    with ExitStack() as stack:
        fleet, engines = instant_fleet(stack, logs)
        sidecars = list(fleet.instances.values())
        ours = Contender(fleet["decode-0"].url, sidecars, [*sidecars, fleet.control])
        peers = []
        for number, env in enumerate(ROUTER_SETTINGS):
            router = Router.disaggregating(logs / f"router-{number}.log", *engines, env)
            stack.callback(router.close)
            router.wait_ready()
            peers.append(Contender(router.url, [router]))
        rounds = [one_round(engines[1], ours, peers) for _ in range(ROUNDS)]
        assert ours.paired == ours.requests
        assert_completed(fleet, ours.requests)

    def figure(name, unit, key, **target):
        return Figure(name, unit, [each[key] for each in rounds], **target)

    events = figure("streamed events, kvrelay", "/s", "events")
    peer_events = figure("streamed events, vllm-router", "/s", "peer events")
    return [
        figure("latency, the engine directly", "ms", "direct"),
        figure("added by vllm-router", "ms", "peer added"),
        figure("added by kvrelay: pairing and both legs", "ms", "added"),
        figure("added by kvrelay: also the connectors' messages", "ms", "added with pull"),
        figure("requests per core, vllm-router", "/s", "peer per core"),
        figure("requests per core, both sidecars", "/s", "per sidecar core", at_least=1000),
        figure("requests per core, sidecars and control plane", "/s", "per core"),
        peer_events,
        events,
        percent(
            "streamed events, kvrelay / vllm-router",
            events.samples,
            peer_events.samples,
            at_least=50,
        ),
        figure("calls per core, the sidecar's HTTP client / aiohttp's", "%", "client ratio"),
    ]
