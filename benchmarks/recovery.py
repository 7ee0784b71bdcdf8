"""How soon pins are released after each kind of fault.

Real engines with the default policy. Each fault strikes while a pull is held after one chunk.
"""

import contextlib
import time

from benchmarks.figures import Figure
from tests.engines.answers import greedy, token_ids
from tests.engines.fleet import Fleet, metrics
from tests.engines.models import BLOCK, TINY_CHUNK, tiny_args, tiny_model
from tests.engines.processes import eventually, family, frozen
from tests.engines.traps import background, client_that_leaves, holding

ROUNDS = 3


def run(logs):
    with contextlib.closing(Fleet(logs)) as fleet:
        for name in ("prefill-0", "decode-0"):
            fleet.serve(name, tiny_model(), tiny_args())
        fleet.wait_ready()
        figures = []
        for name, fault, limit in FAULTS:
            samples = []
            for n in range(ROUNDS):
                samples.append(fault(fleet, greedy(token_ids(1000, f"{name} {n}"))))
                fleet.assert_clean()
            figures.append(Figure(f"pins freed: {name}", "s", samples, limit, every_sample=True))
        return figures


@contextlib.contextmanager
def mid_pull(fleet, body):
    """Yields the client's socket."""
    prefill = fleet["prefill-0"]
    with holding(fleet, TINY_CHUNK) as hold, client_that_leaves(prefill, body) as client:
        hold.caught()
        eventually(lambda: assert_pinned(fleet, -(-len(body["prompt"]) // BLOCK)), interval=0.005)
        yield client


def assert_pinned(fleet, blocks):
    assert fleet["prefill-0"].record.pinned_blocks == blocks


def until_freed(fleet, start):
    eventually(lambda: assert_pinned(fleet, 0), interval=0.005)
    return time.perf_counter() - start


def client_leaves(fleet, body):
    with mid_pull(fleet, body) as client:
        start = time.perf_counter()
        client.close()
        return until_freed(fleet, start)


def decode_crashes(fleet, body):
    with mid_pull(fleet, body):
        start = time.perf_counter()
        fleet["decode-0"].kill_engine()
        return until_freed(fleet, start)


def decode_rejects(fleet, _):
    """The decode engine is paused until the prefill engine has pinned, and then refuses."""
    body = greedy(token_ids(1000, time.time()), logprobs=500)

    with frozen(fleet["decode-0"].engine_processes):
        asking = background(fleet["prefill-0"].http.post, "/v1/completions", json=body)
        eventually(lambda: assert_pinned(fleet, 8), interval=0.005)
        start = time.perf_counter()
    seconds = until_freed(fleet, start)
    assert asking.result().status_code == 400
    return seconds


def freezing(processes_of):
    def fault(fleet, body):
        with mid_pull(fleet, body), frozen(processes_of(fleet)):
            return until_freed(fleet, time.perf_counter())

    return fault


def control_freezes(fleet, body):
    """With nobody to ask, the evidence is the prefill engine's own gauge."""

    def pinned(expected):
        assert (metrics(engine)["vllm:kv_cache_usage_perc"] > 0) == expected

    engine = fleet["prefill-0"].engine_http()
    with engine, mid_pull(fleet, body):
        eventually(lambda: pinned(True))
        with frozen(family(fleet.control.popen.pid)):
            start = time.perf_counter()
            eventually(lambda: pinned(False), interval=0.02)
            return time.perf_counter() - start


FAULTS = [
    ("the client leaves", client_leaves, 1),
    ("the decode engine rejects", decode_rejects, 1),
    ("the decode engine crashes", decode_crashes, 1),
    ("the decode engine freezes", freezing(lambda fleet: fleet["decode-0"].engine_processes), 6),
    ("the decode host freezes", freezing(lambda fleet: family(fleet["decode-0"].popen.pid)), 6),
    ("the control plane freezes", control_freezes, 6),
]
