"""Two prefill engines on a core each and a decode engine, whose policy the benchmark switches."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import mean

from benchmarks.network import loopback_bytes
from benchmarks.systems import DefaultFleet, kv_bytes, pin, time_first_token
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.fleet import metrics
from tests.engines.processes import eventually, family


@dataclass(frozen=True)
class Timing:
    text: str
    first_token: float
    """In milliseconds, as is `exposed`."""
    exposed: float
    is_striped: bool


class Cluster:
    """It has the default policy, so the planner decides for itself whether to stripe."""

    def __init__(self, bed):
        self._bed, self.fleet = bed, bed.own(DefaultFleet(bed.logs, bed.env))
        *self._prefills, self._decode = (
            self.fleet.serve(name, bed.model, bed.args(), proxied=False)
            for name in ("prefill-0", "prefill-1", "decode-0")
        )
        bed.systems.append(self)

    def wait_ready(self):
        self.fleet.wait_ready()
        instances = *self._prefills, self._decode
        self._engines = [self._bed.own(instance.engine_http()) for instance in instances]

    def take_cores(self):
        """All but the two prefill engines runs wherever the kernel finds time."""
        cores = self._bed.prefill_core, self._bed.other_core
        pin(family(os.getpid()), *cores)
        for instance, core in zip(self._prefills, cores, strict=True):
            pin(instance.engine_processes, core)

    def time(self, prompt, max_stripes):
        self.take_cores()
        before, sent = [metrics(engine) for engine in self._engines], loopback_bytes()
        # The decode engine would otherwise answer alone whenever that is forecast to be sooner.
        with self.fleet.policy(max_stripes=max_stripes, min_remote_tokens=0):
            answer, first_token = time_first_token(self._decode.http, prompt)
        assert loopback_bytes() - sent >= kv_bytes(len(prompt)), "the KV did not cross the link"
        assert_pulled(transfer := self.fleet.transfer(answer), len(prompt))

        def each_token_is_computed_once():
            counts = [metrics(it) - then for it, then in zip(self._engines, before, strict=True)]
            assert sum(count[COMPUTED] for count in counts) == len(prompt), counts
            assert counts[-1][TRANSFERRED] == len(prompt), counts

        eventually(each_token_is_computed_once, timeout=20)
        return Timing(answer.text, first_token, transfer.exposed_ms, transfer.HasField("stripe"))

    def saturate(self, prompts, clients, max_stripes):
        """From idle, each client sends its next prompt once its last is answered. Returns the
        prompt tokens a second, and how many prompts were striped.

        Each engine's time ends with its last prompt, since the load is no longer saturating then.
        """

        def send(prompt):
            answer, _ = time_first_token(self._decode.http, prompt)
            return self.fleet.transfer(answer), time.perf_counter() - began

        self.take_cores()
        with self.fleet.policy(max_stripes=max_stripes, min_remote_tokens=0):
            began = time.perf_counter()
            with ThreadPoolExecutor(clients) as threads:
                results = sorted(threads.map(send, prompts), key=lambda result: result[1])
        ends = {transfer.prefill: seconds for transfer, seconds in results}
        assert len(ends) == len(self._prefills)
        striped = sum(transfer.HasField("stripe") for transfer, _ in results)
        return sum(map(len, prompts)) / mean(ends.values()), striped
