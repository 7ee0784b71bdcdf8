"""What tracing costs a disaggregated request: off, on, and on with a collector that is frozen."""

import contextlib
import statistics
import time
from collections import defaultdict

from benchmarks.figures import Figure, percent
from benchmarks.gateway import assert_completed, instant_fleet
from tests.engines.processes import Process, cpu_seconds, family, free_port, frozen

ROUNDS, REQUESTS = 7, 400
BODY = {"prompt": list(range(512)), "max_tokens": 1}


def start(stack, folder, env):
    folder.mkdir()
    fleet, _ = instant_fleet(stack, folder, env)
    return fleet


def start_collector(stack, log):
    port = free_port()
    collector = stack.enter_context(contextlib.closing(Process(["tests.collector", port], log, {})))
    return collector, {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{port}"}


def one_round(fleet):
    ours = [
        p for part in (fleet.control, *fleet.instances.values()) for p in family(part.popen.pid)
    ]
    before, latencies = cpu_seconds(ours), []
    for _ in range(REQUESTS):
        start = time.perf_counter()
        response = fleet["decode-0"].http.post("/v1/completions", json=BODY)
        latencies.append(time.perf_counter() - start)
        assert (response.status_code, response.headers["x-kvrelay-mode"]) == (200, "disaggregated")
    time.sleep(1)  # Spans still in a batch belong to this round.
    return 1000 * statistics.median(latencies), 1000 * (cpu_seconds(ours) - before) / REQUESTS


def run(logs):
    latency, cpu = defaultdict(list), defaultdict(list)
    with contextlib.ExitStack() as stack:
        often = {"OTEL_BSP_SCHEDULE_DELAY": "500"}
        _, live = start_collector(stack, logs / "live.log")
        collector, dead = start_collector(stack, logs / "dead.log")
        settings = {"off": {}, "on": live | often, "collector frozen": dead | often}
        fleets = {name: start(stack, logs / name, env) for name, env in settings.items()}
        with frozen(family(collector.popen.pid)):
            for _ in range(ROUNDS):
                for name, fleet in fleets.items():
                    for samples, value in zip((latency, cpu), one_round(fleet), strict=True):
                        samples[name].append(value)
        for fleet in fleets.values():
            assert_completed(fleet, ROUNDS * REQUESTS)
    return [
        *(Figure(f"latency, {name}", "ms", samples) for name, samples in latency.items()),
        *(Figure(f"CPU per request, {name}", "ms", samples) for name, samples in cpu.items()),
        percent("latency, on / off", latency["on"], latency["off"]),
        percent("latency, collector frozen / on", latency["collector frozen"], latency["on"]),
    ]
