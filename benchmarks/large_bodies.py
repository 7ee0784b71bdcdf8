"""How long a gateway's other work waits while it handles the costliest bodies that it accepts.

One client sends such a body. Another asks the same sidecar for `/health` again and again, which
needs the same event loop as every stream does, and no engine.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from benchmarks.figures import Figure
from benchmarks.gateway import instant_fleet
from tests.engines.fleet import http
from tests.large_bodies import LARGE_BODIES

ROUNDS, AT_ONCE = 3, 4


def longest_wait_and_memory(gateway, path, body):
    process, longest = psutil.Process(gateway.popen.pid), 0.0
    idle = most = process.memory_info().rss
    with ThreadPoolExecutor(AT_ONCE) as threads, http(gateway.url) as client:
        sent = [threads.submit(client.post, path, content=body) for _ in range(AT_ONCE)]
        while not all(future.done() for future in sent):
            began = time.perf_counter()
            assert gateway.http.get("/health").status_code == 200
            longest = max(longest, time.perf_counter() - began)
            most = max(most, process.memory_info().rss)
            time.sleep(0.005)
    assert {future.result().status_code for future in sent} <= {200, 400}
    return 1000 * longest, (most - idle) / AT_ONCE / 1e6


def run(logs):
    figures = []
    with ExitStack() as stack:
        fleet, _ = instant_fleet(stack, logs)
        for name, (path, make) in LARGE_BODIES.items():
            body = make()
            rounds = [
                longest_wait_and_memory(fleet["prefill-0"], path, body) for _ in range(ROUNDS)
            ]
            waits, memory = map(list, zip(*rounds, strict=True))
            target = {"at_most": 500, "every_sample": True}
            figures.append(Figure(f"{name}: longest wait", "ms", waits, table="body", **target))
            figures.append(Figure(f"{name}: memory for each", "MB", memory, table="body"))
    return figures
