"""Innocent requests of every kind, while one gray failure follows another."""

import random
from collections import Counter

import pytest

from tests.engines import sabotage
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.faults.test_agent_streams import CASES, request
from tests.engines.fleet import metrics
from tests.engines.processes import eventually, freeze
from tests.engines.streams import assert_same_stream, read_stream
from tests.engines.traps import Traffic, client_that_leaves

pytestmark = [pytest.mark.engine, pytest.mark.soak, pytest.mark.timeout(3600)]

BETWEEN_FAULTS = 30


class Soak:
    def __init__(self, fleet, plain):
        self.fleet, self.gateways = fleet, list(fleet.instances.values())
        rng = random.Random(1)
        # A quarter of these are too long for decode-short.
        lengths = [rng.randrange(100, 1300) for _ in range(16)]
        self.bodies = [greedy(token_ids(n, "gray"), rng.randrange(2, 40)) for n in lengths]
        self.bodies[::2] = [body | {"stream": True} for body in self.bodies[::2]]
        self.expected = ask_all([plain.http], self.bodies)
        self.streams = {case: read_stream(plain.http, *request(case, "plain"))[1] for case in CASES}
        self.totals = Counter()

    def one(self, n):
        """The transfer's id, "local", or the message of a request that has lost two engines."""
        rng = random.Random(n)
        gateway = rng.choice(self.gateways).http
        try:
            if rng.random() < 0.15:
                case = rng.choice(list(CASES))
                headers, events = read_stream(gateway, *request(case, n))
                assert "error" not in events[-1], events[-1]
                assert_same_stream(events, self.streams[case])
            else:
                index = rng.randrange(len(self.bodies))
                answer = ask(gateway, self.bodies[index] | {"cache_salt": f"gray {n}"})
                assert_equal(answer, self.expected[index])
                headers = answer.headers
        except AssertionError as error:
            if "It has lost" not in str(error):
                raise
            return str(error)
        return headers.get("x-kvrelay-transfer-id", "local")

    def crashing_request(self, traffic):
        body = greedy(sabotage.CRASH + token_ids(400, self.totals["requests"]))
        assert self.gateways[1].http.post("/v1/completions", json=body).status_code == 502
        assert self.gateways[2].http.post("/v1/completions", json=body).status_code == 422
        return 2

    def hanging_request(self, traffic):
        body = greedy(sabotage.HANG + token_ids(400, self.totals["requests"]))
        result = self.gateways[1].http.post("/v1/completions", json=body)
        assert "It has lost" in result.text
        return 2

    def hung_worker(self, traffic):
        processes = self.fleet["decode-1"].engine_processes
        freeze([p for p in processes if "Worker" in " ".join(p.cmdline())])
        return 1

    def dead_core(self, traffic):
        self.fleet["decode-0"].kill_engine_core()
        return 1

    def failing_engine(self, traffic):
        with sabotage.failing(self.fleet.folder, "decode-0") as failures:
            traffic.wait_for_more(BETWEEN_FAULTS)
            assert failures()
        return 0

    def stalled_clients(self, traffic):
        body = greedy(token_ids(300, "unread"), 300, stream=True, request_id="x" * 65536)
        with client_that_leaves(self.gateways[0], body), client_that_leaves(self.gateways[1], body):
            traffic.wait_for_more(BETWEEN_FAULTS)
        return 0

    def heavy_body(self, traffic):
        body = {"messages": [{"role": "user", "content": "a"}] * 200_000}
        assert self.gateways[0].http.post("/v1/chat/completions", json=body).status_code in (
            400,
            502,
        )
        return 0

    def restarts(self):
        return sum(metrics(g.http)["kvrelay_sidecar_engine_restarts_total"] for g in self.gateways)

    def suffer(self, fault):
        def restarted():
            assert self.restarts() >= before + victims

        before = self.restarts()
        with (
            self.fleet.losing_engines() as lost,
            Traffic(self.one, threads=4, first=self.totals["requests"]) as traffic,
        ):
            traffic.wait_for_more(BETWEEN_FAULTS // 3)
            victims = fault(traffic)
            eventually(restarted, timeout=120, interval=1)
            traffic.wait_for_more(BETWEEN_FAULTS // 2)
        self.fleet.assert_clean()
        assert len(lost) == victims, fault.__name__
        self.totals["requests"] += len(traffic.results)
        for result in traffic.results:
            if "It has lost" in result:
                assert sum(f"{name} (" in result for name in lost) == 2, result
                self.totals["lost two engines"] += 1
            elif result != "local":
                transfer = self.fleet.final(result)
                self.totals["tokens pulled"] += transfer.tokens_pulled
                self.totals["tokens recomputed"] += transfer.tokens_recomputed


def test_gray_failures(fleet, plain):
    soak = Soak(fleet, plain)
    faults = [soak.crashing_request, soak.failing_engine, soak.hung_worker, soak.stalled_clients]
    faults += [soak.hanging_request, soak.heavy_body, soak.dead_core]
    with fleet.policy(step_timeout="15s", stall_timeout="8s", restart_timeout="20s"):
        for fault in faults:
            soak.suffer(fault)
    print(dict(soak.totals))
    assert soak.totals["tokens pulled"] > 100 * soak.totals["requests"]
    assert soak.totals["tokens recomputed"] < soak.totals["tokens pulled"] / 5
    for gateway in soak.gateways:
        counts = metrics(gateway.http)
        assert counts["kvrelay_sidecar_held_bytes"] == counts["kvrelay_sidecar_active_legs"] == 0
