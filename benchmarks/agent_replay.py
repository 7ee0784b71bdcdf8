"""Agents' sessions, scaled down, on real engines: kvrelay, its last release, and two replicas.

KVRELAY_BENCH_AGENT_TRACE names the trace. Without it, a synthetic one stands in.
"""

import contextlib
import dataclasses
import json
import math
import random
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pytest

from benchmarks import agent_trace
from benchmarks.agent_trace import Turn
from benchmarks.figures import Figure
from benchmarks.network import in_private_network
from benchmarks.router import Router
from benchmarks.systems import CHUNK, DefaultFleet, Testbed, words_of
from tests.engines.answers import STREAMED, ask
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.fleet import metrics
from tests.engines.models import engine_args, smollm_shaped
from tests.engines.processes import eventually, family
from tests.released import released_env

SCALE = 32
"""Every count of tokens and every pause is divided by this."""
CONTEXT, TURNS = 4096, 12
"""A session is replayed for this many turns, if they fit the context once scaled."""
ROUNDS, ROUND_TOKENS, TOKENS_PER_SECOND = 2, 9000, 175
"""A round takes sessions until it has this many new tokens, and starts them so that new tokens
come at this rate, which is a quarter to a half of what one core computes."""
BLOCKS = 176
ENGINE_ARGS = [*engine_args(CHUNK, BLOCKS, CONTEXT), "--served-model-name", "smollm"]
ROUTER_ARGS = ["--policy", "cache_aware", "--cache-threshold", 0.1]
"""Sessions share nothing, so so low a threshold keeps each on its replica, even on a long turn."""

GAP_OBJECTIVE = 0.15
"""About three decode steps. Without it, D computes each short turn in one step."""

PACED = "kvrelay with a gap objective"
OURS, REPLICAS, RELEASED = "kvrelay", "two replicas", "the last release"
_PROMPTS = "vllm:prompt_tokens_total"


def scaled(tokens):
    return math.ceil(tokens / SCALE)


def plan_rounds(sessions):
    """For each round, its sessions in the trace's order, each with the second when it starts."""
    longest = (CONTEXT - 2 * TURNS) * SCALE  # An answer may tokenize longer than it was written.
    openings = (session[:TURNS] for session in sessions)
    fitting = (turns for turns in openings if all(t.prompt + t.output < longest for t in turns))
    rounds = []
    for _ in range(ROUNDS):
        rounds.append(starts := [])
        tokens = 0
        while tokens < ROUND_TOKENS:
            if (turns := next(fitting, None)) is None:
                raise ValueError(f"too few of the trace's sessions fit {longest:,} tokens")
            starts.append((tokens / TOKENS_PER_SECOND, turns))
            tokens += sum(scaled(turn.prompt - turn.known) for turn in turns)
    return rounds


@dataclasses.dataclass
class Observed:
    """What one system did in all rounds. Times are in milliseconds."""

    openings: list = dataclasses.field(default_factory=list)
    """The times to first token of the sessions' first turns."""
    later_turns: list = dataclasses.field(default_factory=list)
    gaps: list = dataclasses.field(default_factory=list)
    prompt_tokens: list = dataclasses.field(default_factory=list)
    counts: Counter = dataclasses.field(default_factory=Counter)
    """What vLLM's counters have gained, summed over both engines."""


class Replicas:
    """Two plain engines behind vllm-router's cache-aware policy."""

    name = REPLICAS

    def __init__(self, bed):
        self._bed = bed
        self._engines = [bed.engine(f"replica-{n}", ENGINE_ARGS) for n in range(2)]
        bed.systems.append(self)

    def wait_ready(self):
        for engine in self._engines:
            engine.wait_ready()
        urls, log = [engine.url for engine in self._engines], self._bed.logs / "router.log"
        router = self._bed.own(Router(log, ["--worker-urls", *urls, *ROUTER_ARGS]))
        router.wait_ready()
        self.http, self.on_own_core = router.http, family(self._engines[0].popen.pid)

    def counts(self):
        return sum((metrics(engine.http) for engine in self._engines), Counter())


class Disaggregated:
    """One prefill and one decode instance. `env` can make all of it run the released code."""

    def __init__(self, bed, name, env=None):
        self.name = name
        (folder := bed.logs / name.replace(" ", "-")).mkdir()
        self.fleet = bed.own(DefaultFleet(folder, env))
        self._instances = [
            self.fleet.serve(instance, bed.model, ENGINE_ARGS, proxied=False)
            for instance in ("prefill-0", "decode-0")
        ]
        bed.systems.append(self)

    def wait_ready(self):
        self.fleet.wait_ready()
        prefill, decode = self._instances
        self.http, self.on_own_core = decode.http, prefill.engine_processes

    def counts(self):
        return sum((instance.engine_metrics() for instance in self._instances), Counter())


class Paced:
    """The same instances as `pair`, which have the objective only during this system's turns."""

    name = PACED

    def __init__(self, pair):
        self._pair, self.counts = pair, pair.counts
        self.http, self.on_own_core = pair.http, pair.on_own_core

    def serving(self):
        return self._pair.fleet.policy(token_gap_objective=f"{GAP_OBJECTIVE}s")


def run(logs):
    name, sessions = agent_trace.load()
    with tempfile.TemporaryDirectory() as folder:
        try:
            released = released_env(Path(folder))
        except pytest.skip.Exception as reason:
            raise RuntimeError(reason.msg) from None
        rounds = plan_rounds(sessions)
        return figures(name, in_private_network(measure, logs, smollm_shaped(), rounds, released))


def measure(logs, model, rounds, released):
    observed, words = defaultdict(Observed), words_of(model)
    with Testbed(logs, model) as bed, (logs / "turns.jsonl").open("w") as log:
        ours = Disaggregated(bed, OURS)
        systems = [Replicas(bed), ours, Disaggregated(bed, RELEASED, released)]
        bed.wait_ready()
        for system in systems:
            # An engine compiles its kernels anew for each batch size that it meets.
            replay(bed, system, _warm_up(), words, "warm-up", Observed(), log)
        systems.append(paced := Paced(ours))
        for number, starts in enumerate(rounds):
            for system in reversed(systems) if number % 2 else systems:
                # It shares its engines' caches with another system, so it needs other words.
                seed = f"{number} again" if system is paced else number
                with paced.serving() if system is paced else contextlib.nullcontext():
                    replay(bed, system, starts, words, seed, observed[system.name], log)
        ours.fleet.assert_clean()
    return dict(observed)


def replay(bed, system, starts, words, seed, observed, log):
    """Every system gets the same words. A turn follows the previous answer after its pause."""

    def converse(number, start, turns):
        rng, texts = random.Random(f"{seed}/{number}"), {None: []}
        time.sleep(start)
        for place, turn in enumerate(turns):
            time.sleep(turn.think / SCALE)
            # Each item stands for one token, so that a later turn can cut the list.
            prompt = texts[turn.parent][: None if turn.repeats_answer else scaled(turn.shared)]
            prompt += rng.choices(words, k=max(1, scaled(turn.prompt) - len(prompt)))
            answer, times = _stream(system.http, "".join(prompt), output := scaled(turn.output))
            texts[turn] = [*prompt, answer.text, *[""] * (output - 1)]

            first_token, *gaps = (1000 * (later - earlier) for earlier, later in pairwise(times))
            (observed.later_turns if place else observed.openings).append(first_token)
            observed.gaps += gaps
            observed.prompt_tokens.append(answer.usage[0])
            path = answer.headers.get("x-kvrelay-reason", "")
            sizes = answer.usage[0], scaled(turn.prompt - turn.known)
            entry = system.name, seed, number, place, times[0], *sizes, path, first_token, gaps
            log.write(json.dumps(entry) + "\n")

    def counted():
        counts = system.counts() - before
        assert counts[_PROMPTS] >= sum(observed.prompt_tokens[earlier_turns:])
        return counts

    before, earlier_turns = system.counts(), len(observed.prompt_tokens)
    with bed.prefilling(system.on_own_core), ThreadPoolExecutor(len(starts)) as clients:
        for client in [clients.submit(converse, n, *start) for n, start in enumerate(starts)]:
            client.result()
    observed.counts += eventually(counted, timeout=20)


def _stream(client, prompt, output):
    """The answer, and the times of the request and of each event with a token."""
    body = {"model": "smollm", "prompt": prompt, "max_tokens": output, "temperature": 0}
    times = [time.perf_counter()]

    def note(answer):
        if answer.usage is None:
            times.append(time.perf_counter())

    answer = ask(client, body | STREAMED | {"ignore_eos": True}, note)
    assert answer.usage[1] == output
    return answer, times


def _warm_up():
    return [(0, [Turn(0, 0, 300 * SCALE, output * SCALE)]) for output in (30, 20, 10)]


def figures(trace_name, observed):
    """A round has too few turns for a percentile, so each figure is over all rounds together."""

    def percentile(samples, rank):
        return statistics.quantiles(samples, n=100, method="inclusive")[rank - 1]

    computed, first_token = "tokens computed", "p95 first token of later turns"
    gap = "p99 gap between tokens"
    measures = {
        computed: ("", lambda it: it.counts[COMPUTED]),
        "tokens pulled": ("", lambda it: it.counts[TRANSFERRED]),
        first_token: ("ms", lambda it: percentile(it.later_turns, 95)),
        "median first token of later turns": ("ms", lambda it: statistics.median(it.later_turns)),
        "median first token of first turns": ("ms", lambda it: statistics.median(it.openings)),
        gap: ("ms", lambda it: percentile(it.gaps, 99)),
        "median gap between tokens": ("ms", lambda it: statistics.median(it.gaps)),
    }

    def ratio(row, above, below, **target):
        _, value = measures[row]
        factor = value(observed[above]) / value(observed[below])
        return Figure(f"{row}, {above} / {below}", "times", [factor], **target)

    ours = observed[OURS]
    title = f"{len(ours.openings)} sessions of {trace_name}, {len(ours.prompt_tokens)} turns"
    return [
        *(
            Figure(f"{row}: {name}", unit, [value(observed[name])], table=title)
            for row, (unit, value) in measures.items()
            for name in (OURS, PACED, REPLICAS, RELEASED)
        ),
        ratio(computed, OURS, REPLICAS, at_most=1.1),
        ratio(first_token, OURS, REPLICAS, at_most=1),
        ratio(gap, REPLICAS, OURS, at_least=3),
        ratio(computed, PACED, REPLICAS, at_most=1.1),
        ratio(first_token, PACED, REPLICAS, at_most=1),
        ratio(gap, REPLICAS, PACED, at_least=3),
        ratio(computed, OURS, RELEASED),
        ratio(first_token, OURS, RELEASED),
        ratio(gap, RELEASED, OURS),
    ]
