"""Tokens computed for agents' sessions on 8 simulated instances, beside one pooled cache.

KVRELAY_BENCH_AGENT_TRACE names the trace. Without it, a synthetic one stands in.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks import agent_trace
from benchmarks.figures import Figure
from benchmarks.shared_cache.engine import MEMORY
from benchmarks.shared_cache.fleet import ENGINES, Replicas
from benchmarks.shared_cache.planned import PlannedFleet
from benchmarks.shared_cache.traffic import SECONDS, with_working_set
from kvrelay.v1.types_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL
from tests.project.tools import ROOT
from tests.released import released_env

ROUNDS = 2
"""Each begins at another half of the trace."""
WORKING_SETS = {"half their memory": 0.5, "twice their memory": 2}
RECOMMENDED = "all `both`"
"""The targets bind this shape. Here every engine's memory holds histories that no other has."""
SHAPES = {
    RECOMMENDED: [ROLE_BOTH] * ENGINES,
    "2 prefill and 6 decode": [ROLE_PREFILL] * 2 + [ROLE_DECODE] * (ENGINES - 2),
}
RESTART_AT = SECONDS / 3
POOLED, STICKY = "one pooled cache", "sticky replicas"


def cases(sessions, rounds=range(ROUNDS)):
    """Each round's traffic, with each size's name and the tokens that one engine then caches."""
    for number in rounds:
        for size, share in WORKING_SETS.items():
            first = number * len(sessions) // ROUNDS
            traffic = with_working_set(share * ENGINES * MEMORY, sessions, first)
            yield traffic, size, int(traffic.working_set / share / ENGINES)


def outcome(fleet, traffic):
    fleet.replay(traffic.prompts)
    p95 = statistics.quantiles(fleet.first_tokens, n=20)[-1]
    return {"computed": fleet.computed, "p95": p95}


def print_planned():
    """What the kvrelay that this process imports does in each case, as a JSON object a line."""
    for traffic, _, capacity in cases(agent_trace.load()[1]):
        fleets = {shape: PlannedFleet(capacity, roles) for shape, roles in SHAPES.items()}
        print(json.dumps({shape: outcome(fleet, traffic) for shape, fleet in fleets.items()}))


def run(logs):
    name, sessions = agent_trace.load()
    with tempfile.TemporaryDirectory() as folder:
        try:
            env = os.environ | released_env(Path(folder))
        except pytest.skip.Exception as reason:
            raise RuntimeError(reason.msg) from None
        command = [sys.executable, "-c", f"import {__name__}; {__name__}.print_planned()"]
        lines = subprocess.check_output(command, env=env, cwd=ROOT).splitlines()

    samples = defaultdict(list)
    for (traffic, size, capacity), line in zip(cases(sessions), lines, strict=True):
        for key, value in measure(name, traffic, capacity, json.loads(line)):
            samples[*key, size].append(value)
    return [
        Figure(f"{row}: working set of {size}", unit, values, at_most=target, table=table)
        for (table, row, unit, target, size), values in samples.items()
    ]


def measure(trace_name, traffic, capacity, released):
    """Yield one case's samples, each after its table, row, unit and target."""
    systems = {
        POOLED: outcome(Replicas(capacity, pooled=True), traffic),
        STICKY: outcome(Replicas(capacity), traffic),
    }
    restarts = {}
    for shape, roles in SHAPES.items():
        steady = systems[f"kvrelay, {shape}"] = outcome(PlannedFleet(capacity, roles), traffic)
        systems[f"the last release, {shape}"] = released[shape]
        restarted = outcome(PlannedFleet(capacity, roles, RESTART_AT), traffic)
        restarts[shape] = restarted["computed"] / steady["computed"]

    pooled, table = systems[POOLED]["computed"], f"An hour of {trace_name}"
    prompt_tokens = sum(prompt.tokens for prompt in traffic.prompts)
    yield (table, "sessions at once", "", None), traffic.lanes
    yield (table, "requests", "", None), len(traffic.prompts)
    yield (table, "tokens that one engine caches", "", None), capacity
    yield (table, f"prompt tokens computed with {POOLED}", "%", None), 100 * pooled / prompt_tokens
    for name, result in systems.items():
        if name != POOLED:
            target = 1.15 if name == f"kvrelay, {RECOMMENDED}" else None
            key = f"Tokens computed, beside {POOLED}", name, "times", target
            yield key, result["computed"] / pooled
    for shape, factor in restarts.items():
        target = 1.05 if shape == RECOMMENDED else None
        table = "Tokens computed through a rolling restart, beside none"
        yield (table, f"kvrelay, {shape}", "times", target), factor
    for name, result in systems.items():
        yield ("p95 time to first token", name, "s", None), result["p95"]
