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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks import agent_trace
from benchmarks.figures import Figure
from benchmarks.simulated.engine import MEMORY
from benchmarks.simulated.fleet import ENGINES, Replicas, ShrinkingPool
from benchmarks.simulated.planned import PlannedFleet
from benchmarks.simulated.traffic import SECONDS, with_working_set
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
OURS = f"kvrelay, {RECOMMENDED}"
COMPUTED = f"Tokens computed, beside {POOLED}"
RESTARTED = "Tokens computed through a rolling restart, beside none"
FIRST_TOKEN = "p95 time to first token"
TARGETS = {(COMPUTED, OURS): 1.15, (RESTARTED, OURS): 1.05}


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
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(1) as other_core:
        try:
            env = os.environ | released_env(Path(folder))
        except pytest.skip.Exception as reason:
            raise RuntimeError(reason.msg) from None
        command = [sys.executable, "-c", f"import {__name__}; {__name__}.print_planned()"]
        printed = other_core.submit(subprocess.check_output, command, env=env, cwd=ROOT)
        measured = [(size, *measure(name, traffic, it)) for traffic, size, it in cases(sessions)]
        released = map(json.loads, printed.result().splitlines())

    samples = defaultdict(list)
    for (size, rows, systems), theirs in zip(measured, released, strict=True):
        systems |= {f"the last release, {shape}": it for shape, it in theirs.items()}
        for system, it in systems.items():
            rows[FIRST_TOKEN, system, "s"] = it["p95"]
            if system != POOLED:
                rows[COMPUTED, system, "times"] = it["computed"] / systems[POOLED]["computed"]
        for key, value in rows.items():
            samples[*key, size].append(value)
    order = {COMPUTED: 1, RESTARTED: 2, FIRST_TOKEN: 3}
    return [figure(samples, *key) for key in sorted(samples, key=lambda key: order.get(key[0], 0))]


def measure(trace_name, traffic, capacity):
    """One case's samples by table, row and unit, and each system's outcome without a restart."""
    systems = {
        POOLED: outcome(Replicas(capacity, pooled=True), traffic),
        STICKY: outcome(Replicas(capacity), traffic),
    }
    share = 100 * systems[POOLED]["computed"] / sum(prompt.tokens for prompt in traffic.prompts)
    table = f"An hour of {trace_name}"
    rows = {
        (table, "sessions at once", ""): traffic.lanes,
        (table, "requests", ""): len(traffic.prompts),
        (table, "tokens that one engine caches", ""): capacity,
        (table, f"prompt tokens computed with {POOLED}", "%"): share,
    }

    def restart(row, fleet, steady):
        computed = outcome(fleet, traffic)["computed"]
        rows[RESTARTED, row, "times"] = computed / systems[steady]["computed"]

    for shape, roles in SHAPES.items():
        systems[name := f"kvrelay, {shape}"] = outcome(PlannedFleet(capacity, roles), traffic)
        restart(name, PlannedFleet(capacity, roles, RESTART_AT), name)
    with_spare = PlannedFleet(capacity, SHAPES[RECOMMENDED], RESTART_AT, spare=True)
    restart(f"{OURS}, with a spare GPU", with_spare, OURS)
    restart(POOLED, ShrinkingPool(capacity, RESTART_AT), POOLED)
    return rows, systems


def figure(samples, table, row, unit, size):
    """If a restart costs even the pooled cache more than the target allows, that is the floor."""
    target = {"at_most": TARGETS.get((table, row))}
    if (table, row) == (RESTARTED, OURS):
        target |= {"floor": statistics.median(samples[table, POOLED, unit, size])}
        target |= {"floor_margin": target["at_most"] - 1}
    values = samples[table, row, unit, size]
    return Figure(f"{row}: working set of {size}", unit, values, table=table, **target)
