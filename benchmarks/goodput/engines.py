"""The real systems whose goodput is compared. Each has two engines, on a core each."""

import contextlib
import itertools
import math
import statistics
from collections import deque

import psutil

from benchmarks.goodput import client
from benchmarks.goodput.cells import GAP_RANK, LONGEST, Arrival
from benchmarks.router import Router
from benchmarks.simulated.stepping import Hardware
from benchmarks.systems import CHUNK, DefaultFleet, pin, two_cores, words_of
from kvrelay.v1.admin_pb2 import Policy
from kvrelay_core.step_times import StepTimes
from kvrelay_core.timing import duration
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.fleet import Engine, http, metrics
from tests.engines.models import BLOCK, engine_args
from tests.engines.processes import cpu_seconds, eventually, family

SLOTS, BLOCKS = 32, 512
PROBES, CROWD = 5, 12
ENGINE_ARGS = [*engine_args(CHUNK, BLOCKS, 2048), "--max-num-seqs", SLOTS]
ENGINE_ARGS += ["--served-model-name", client.MODEL]
POLICIES = {
    "round_robin": [],
    "power_of_two": [],
    # Nothing is cached, so with no tolerance for imbalance this picks the least busy replica.
    "cache_aware": ["--balance-abs-threshold", 0, "--balance-rel-threshold", 1],
}
_ERRORS = "kvrelay_forecast_error_ratio_bucket:"


class Testbed(contextlib.ExitStack):
    """Two plain replicas behind vllm-router, and one prefill and one decode instance of kvrelay.

    Routers, sidecars, the control plane and the client run on whichever core is free.
    """

    def __init__(self, logs, model):
        super().__init__()
        self._logs, self._model, self._words = logs, model, words_of(model)
        self._step_tokens = logs / "step-tokens"
        self._probes = deque(maxlen=PROBES)

    def start(self):
        self._step_tokens.write_text(str(CHUNK))
        args = [*ENGINE_ARGS, "--scheduler-cls", "benchmarks.adjustable_steps.AdjustableScheduler"]
        env = {"STEP_TOKENS_FILE": str(self._step_tokens), "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600"}
        logs = [self._logs / f"replica-{n}.log" for n in range(2)]
        self._replicas = [self._own(Engine(log, self._model, args, env)) for log in logs]
        self.fleet = self._own(DefaultFleet(self._logs))
        self._instances = [
            self.fleet.serve(name, self._model, ENGINE_ARGS, proxied=False)
            for name in ("prefill-0", "decode-0")
        ]
        self.fleet.wait_ready()
        for core, replica, instance in zip(
            two_cores(), self._replicas, self._instances, strict=True
        ):
            replica.wait_ready()
            pin([*family(replica.popen.pid), *instance.engine_processes], core)
        urls = ["--worker-urls", *(replica.url for replica in self._replicas)]
        self._routers = {
            name: self._own(Router(self._logs / f"{name}.log", [*urls, "--policy", name, *more]))
            for name, more in POLICIES.items()
        }
        for router in self._routers.values():
            router.wait_ready()

    def on_replicas(self, arrivals, patience, step_tokens, policy):
        self._step_tokens.write_text(str(step_tokens))
        served = client.send(self._routers[policy].url, arrivals, self._words, patience)

        def idle():
            for counts in (metrics(replica.http) for replica in self._replicas):
                assert not counts["vllm:num_requests_running"] + counts["vllm:num_requests_waiting"]

        eventually(idle)
        return served

    def on_kvrelay(self, arrivals, patience, objectives=(0, 0)):
        """Without objectives, it is a fixed split."""
        first_token, token_gap = map(duration, objectives)
        policy = Policy(first_token_objective=first_token, token_gap_objective=token_gap)
        self.fleet.admin.update_policy(policy, "first_token_objective", "token_gap_objective")
        served = client.send(self._instances[1].url, arrivals, self._words, patience)

        def idle():
            assert not any(record.active_requests for record in self.fleet.records())

        eventually(idle)
        return served

    def hardware(self):
        """What the plain replicas take, both at once as in a trial: they share the memory bus.

        Returns that for the simulation, the seconds of a step of one stream, and those of the
        longest prompt. The costs of context are left in those of streams and tokens. A machine's
        speed drifts, so each call takes a new probe, and returns the medians of the latest.
        """
        self._probes.append(self._probe())
        while len(self._probes) < PROBES:
            self._probes.append(self._probe())
        step, crowded, prompt, spread = map(statistics.median, zip(*self._probes, strict=True))
        per_stream = (crowded - step) / (CROWD - 1)
        per_token = (prompt - math.ceil(LONGEST / CHUNK) * (step - per_stream)) / LONGEST
        noise = math.log(spread) / statistics.NormalDist().inv_cdf(GAP_RANK)
        times = StepTimes(step - per_stream, per_stream, per_token=per_token)
        return Hardware(times, CHUNK, SLOTS, BLOCKS * BLOCK, 0.0, noise), step, prompt

    def _probe(self):
        def on_each(count, tokens, output):
            load = [Arrival(0, tokens, output)] * 2 * count
            return self.on_replicas(load, None, CHUNK, "round_robin")

        alone = on_each(1, 300, 48)
        return (
            statistics.fmean(it.mean_gap for it in alone),
            statistics.median(it.mean_gap for it in on_each(CROWD, 16, 24)),
            statistics.fmean(it.first_token for it in on_each(1, LONGEST, 1)),
            statistics.fmean(it.token_gap / it.mean_gap for it in alone),
        )

    def tokens(self):
        """How many each of kvrelay's engines has computed and pulled so far, by vLLM's counters."""
        counts = [instance.engine_metrics() for instance in self._instances]
        return [int(each[name]) for each in counts for name in (COMPUTED, TRANSFERRED)]

    def router_seconds(self, policy):
        """The CPU time so far of the router that has this policy."""
        return _cpu_seconds([self._routers[policy]])

    def kvrelay_seconds(self):
        """The CPU time so far of the control plane and the sidecars."""
        return _cpu_seconds([self.fleet.control, *self._instances])

    def forecast_errors(self):
        """The control plane's histogram, as the count of errors up to each bound."""
        with http(self.fleet.status_url) as control:
            counts = metrics(control).items()
        return {float(k.removeprefix(_ERRORS)): n for k, n in counts if k.startswith(_ERRORS)}

    def _own(self, thing):
        return self.enter_context(contextlib.closing(thing))


def _cpu_seconds(programs):
    return cpu_seconds(psutil.Process(program.popen.pid) for program in programs)


def median_between(before, after):
    """Of the errors that came between two readings of the histogram, interpolated in its bucket."""
    counts = [(0.0, 0.0), *sorted((bound, n - before[bound]) for bound, n in after.items())]
    half = counts[-1][1] / 2
    (low, below), (high, upto) = next(p for p in itertools.pairwise(counts) if p[1][1] >= half)
    return low + (high - low) * (half - below) / (upto - below)
