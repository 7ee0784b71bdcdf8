"""A simulation of goodput on 16 and 256 GPUs: the real planner, beside tuned replicas.

KVRELAY_BENCH_TRACE and KVRELAY_BENCH_AGENT_TRACE name the traces. Synthetic ones stand in.
"""

import itertools
from functools import partial

from benchmarks import agent_trace
from benchmarks.figures import Figure
from benchmarks.goodput.cells import ATTAINMENT, Objectives, attainment, find_goodput
from benchmarks.goodput.simulation import Kvrelay, Replicas, step_choices
from benchmarks.prefix_hits import trace
from benchmarks.simulated.engine import MEMORY, STEP_TOKENS
from benchmarks.simulated.planned import BYTES_PER_SECOND, TOKEN_BYTES
from benchmarks.simulated.stepping import Hardware
from benchmarks.simulated.traffic import Extent, Prompt, schedule
from kvrelay.v1.types_pb2 import ROLE_BOTH, ROLE_DECODE, ROLE_PREFILL
from kvrelay_core.step_times import StepTimes

# An 8B model in 16 bits, on a GPU that reads 2.7 TB/s and computes about 500 TFLOP/s.
TIMES = StepTimes(
    fixed=0.006, per_stream=4e-5, per_context=TOKEN_BYTES / 2.7e12, per_token=3e-5, per_pair=1.1e-9
)
GPU = Hardware(
    TIMES, STEP_TOKENS, 256, MEMORY, TOKEN_BYTES / BYTES_PER_SECOND, noise=0.02, quantum=0.2
)
OBJECTIVES = Objectives(first_token=10, token_gap=0.03)
SMALL, LARGE = 16, 256
CHAT_REQUESTS, AGENT_SECONDS = 1200, 480
"""A trial replays so many chats for every 16 engines, or agents' sessions for this long."""


def chats(prompts, engines, rate):
    """The trace, sped up to `rate` requests a second for each engine.

    Every 16 engines add a copy of it with other content, which begins at another place.
    """
    numbers, copies, replayed = itertools.count(), engines // SMALL, []
    for copy in range(copies):
        first = copy * max(0, len(prompts) - CHAT_REQUESTS) // copies
        part, extents = prompts[first : first + CHAT_REQUESTS], {}
        pace = len(part) / (SMALL * rate) / (part[-1].time - part[0].time)
        for prompt in part:
            ends = [*range(trace.BLOCK, prompt.tokens, trace.BLOCK), prompt.tokens]
            for block, (start, end) in zip(
                prompt.blocks, itertools.pairwise([0, *ends]), strict=True
            ):
                if (block, end) not in extents:
                    extents[block, end] = Extent(next(numbers), end, end - start)
            its = [extents[key] for key in zip(prompt.blocks, ends, strict=True)]
            its.append(Extent(next(numbers), prompt.tokens + prompt.output, prompt.output))
            replayed.append(
                Prompt(prompt.tokens, prompt.output, its, (prompt.time - part[0].time) * pace)
            )
    return replayed


def agents(sessions, engines, rate):
    """Here the `rate` is of sessions at once, for each engine."""
    return schedule(sessions, max(1, round(engines * rate)), seconds=AGENT_SECONDS).prompts


def systems(engines, step_tokens):
    """A trial on the large fleet takes a minute, so that has no split."""
    split = [ROLE_PREFILL, ROLE_DECODE] * (engines // 2)
    return {
        f"tuned replicas ({step_tokens} tokens a step)": partial(
            Replicas, GPU, engines, step_tokens
        ),
        "kvrelay, all `both`": partial(Kvrelay, GPU, [ROLE_BOTH] * engines, OBJECTIVES),
    } | (
        {"kvrelay, half prefill": partial(Kvrelay, GPU, split, OBJECTIVES)}
        if engines == SMALL
        else {}
    )


def goodput(new_fleet, load, guess, **options):
    """Also returns the share of prompt tokens that were in time at the best rate that passed."""
    tokens_in_time = {0: 0.0}

    def attain(rate):
        served = new_fleet().replay(load(rate)).served
        if (attained := attainment(served, OBJECTIVES)) >= ATTAINMENT:
            in_time = sum(it.tokens for it in served if it.meets(OBJECTIVES))
            tokens_in_time[rate] = in_time / sum(it.tokens for it in served)
        return attained

    return find_goodput(attain, guess, **options), tokens_in_time[max(tokens_in_time)]


def compare(load, guess):
    """By system and size. The replicas' step is tuned on the small fleet."""

    def on_small(new_fleet):
        return goodput(new_fleet, partial(load, SMALL), guess, step=1.3, bisections=1)

    contexts = (8_000, 40_000, 120_000)
    steps = set().union(*(step_choices(GPU, OBJECTIVES.token_gap, it) for it in contexts))
    step = max(sorted(steps), key=lambda it: on_small(partial(Replicas, GPU, SMALL, it)))
    found = {(name, SMALL): on_small(new) for name, new in systems(SMALL, step).items()}
    for name, new_fleet in systems(LARGE, step).items():
        start = found[name, SMALL][0] or guess
        found[name, LARGE] = goodput(new_fleet, partial(load, LARGE), start, step=1.2, bisections=0)
    return found


def run(logs):
    (chat_name, prompts), (agent_name, sessions) = trace.load(), agent_trace.load()
    loads = {
        chat_name: ("requests a second", partial(chats, prompts), 1),
        agent_name: ("sessions", partial(agents, sessions), 6),
    }
    figures = []
    for trace_name, (unit, load, guess) in loads.items():
        found = {f"{name}: {n} engines": it for (name, n), it in compare(load, guess).items()}
        rates = f"SIMULATED {unit} for each engine, on {trace_name}"
        tokens = f"SIMULATED % of prompt tokens in time at that load, on {trace_name}"
        figures += [Figure(cell, "", [it], table=rates) for cell, (it, _) in found.items()]
        figures += [Figure(cell, "", [100 * it], table=tokens) for cell, (_, it) in found.items()]
    return figures
