"""Prefix hits, balance and time to first token when the real policy routes a trace.

KVRELAY_BENCH_TRACE names the trace. Without it, a synthetic one stands in.
"""

import statistics

from benchmarks.figures import Figure
from benchmarks.prefix_hits import trace
from benchmarks.prefix_hits.fleet import BLOCKS, ENGINES, Cache, Fleet, PairedFleet
from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED

# The target of 25% is for Mooncake's conversation trace. With a trace in which even one pooled
# cache finds less than that, the target is 95% of what that cache finds.
TARGET_HITS, TARGET_SHARE = 25.0, 0.95


def compare(prompts):
    total, pool = sum(len(prompt.blocks) for prompt in prompts), Cache(ENGINES * BLOCKS)
    pooled = 100 * sum(pool.use(prompt)[0] for prompt in prompts) / total
    ours = PairedFleet().replay(prompts)
    by_load = PairedFleet(strategy=STRATEGY_LEAST_LOADED).replay(prompts)
    in_turn = Fleet().replay(prompts)

    def hits(name, fleet, **target):
        share = 100 * sum(engine.found for engine in fleet.engines.values()) / total
        return Figure(f"prompt blocks found cached, {name}", "%", [share], **target)

    def skew(what, amounts):
        name = f"{what} of the busiest instance, beside the mean"
        return Figure(name, "x", [max(amounts) / statistics.mean(amounts)], at_most=1.15)

    def wait(name, fleet, **target):
        mean = statistics.mean(fleet.first_tokens)
        return Figure(f"mean time to first token, {name}", "s", [mean], **target)

    def slowest(name, fleet):
        p99 = statistics.quantiles(fleet.first_tokens, n=100)[-1]
        return Figure(f"p99 time to first token, {name}", "s", [p99])

    to_beat = wait("least loaded", by_load)
    return [
        hits(
            "lowest cost",
            ours,
            at_least=TARGET_HITS if pooled > TARGET_HITS else round(TARGET_SHARE * pooled, 1),
        ),
        hits("least loaded", by_load),
        hits("round robin", in_turn),
        Figure("prompt blocks found cached, one pooled cache", "%", [pooled]),
        skew("tokens computed", [engine.computed for engine in ours.engines.values()]),
        skew("requests", [engine.requests for engine in ours.engines.values()]),
        wait("lowest cost", ours, at_most=to_beat.median),
        to_beat,
        wait("round robin", in_turn),
        slowest("lowest cost", ours),
        slowest("least loaded", by_load),
    ]


def run(logs):
    name, prompts = trace.load()
    return [Figure(f"requests in {name}", "", [len(prompts)]), *compare(prompts)]
