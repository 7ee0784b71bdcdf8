"""Choose the plan that is predicted to cause the least delay, in seconds. This is the default.

A plan's cost is the request's own time to first token, plus the delay that it causes to others.
Counting only the first would be short-sighted: a request would leave its cached prefix whenever
recomputing it elsewhere was a little quicker than waiting, and all later requests would wait for
that extra work. docs/pairing.md lists the terms.
"""

import math

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay.v1.types_pb2 import OVERLAP_NONE, ROLE_PREFILL, Overlap
from kvrelay_controlplane.fleet.candidates import PREFILL, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Plan
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.planning.strategies import Strategy
from kvrelay_core.reasons import LocalReason

WORK_WEIGHT = 5.0
"""How many requests a second of prefill delays, its own included. That is 1 / (1 - utilisation)
in a queue with random arrivals, and this is its value for a fleet that is 80% busy."""
STREAM_TOKENS = 64
"""Sharing a decode engine with one more stream costs as much as computing this many tokens."""
PULL_SHARE = 1 / 16
"""Pulling a token costs this share of computing it, for the bandwidth and the blocks that it takes
even when the pull is hidden behind the prefill."""
EVICTION_WEIGHT = 3 * WORK_WEIGHT
"""The cost of evicting a token that is needed again, in tokens computed. It is more than that one
token's work, because computing it again evicts yet another."""
REUSE_SECONDS = 60.0
"""A cached token that has gone unused for t seconds is taken to be needed again with a chance of
1 / (1 + t / REUSE_SECONDS)."""
CROWDED_STREAMS = 64
"""Joining this many streams costs as much as evicting a prompt's worth of fresh tokens, and joining
half as many costs a quarter. Otherwise an engine with an empty cache would get every request."""
COPY_SHARE = 1 / 4
"""A source that also answers requests pays this share of computing the history that it reuses.
Otherwise each conversation would keep a second copy alive there, in place of another's only one."""
LATE_STREAMS = 2
"""How many streams are assumed to arrive on a decode engine, and stall, during a long prefill."""
HANDOFF_SECONDS = 0.005
"""What the second leg and the control messages add to every transfer."""
TYPICAL_PROMPT_TOKENS = 1024


class LowestCost(Strategy):
    label = "lowest cost"
    uses_prefix_cache = True

    def order(self, phase: Phase, instance: Instance, account: Account, slowdown: float) -> float:
        """The score of a typical prompt that is cached nowhere, in tokens rather than seconds."""
        if phase is PREFILL:
            work = TYPICAL_PROMPT_TOKENS * (WORK_WEIGHT + account.streams)
            return (account.pending_tokens + work) * slowdown
        return (account.pending_tokens + STREAM_TOKENS * account.streams) * slowdown

    def score(self, request: Request, phase: Phase, candidate: Candidate) -> float:
        """A source stalls any streams that it has while it computes the prompt. A sink preempts as
        many tokens of other requests as do not fit in its free blocks."""
        instance, account, loan = candidate.instance, candidate.account, candidate.loan
        waits = candidate.wait + (loan.seconds if loan else 0.0)
        missing = request.prompt_tokens - candidate.found
        if instance.idle_seconds:
            waits += eviction_tokens(request, candidate) / candidate.speed
        if phase is PREFILL:
            waits += copy_tokens(candidate) / candidate.speed
            pull = PULL_SHARE * loan.tokens / candidate.speed if loan else 0.0
            waits += candidate.load.seconds
            return waits + pull + candidate.compute * (WORK_WEIGHT + account.streams)
        lacking = account.blocks_for(missing) - instance.free_blocks
        preempted = lacking * instance.block_size if lacking > 0 else 0
        pulled = missing - candidate.load.tokens  # `_link_cost` charges for what a tier has.
        tokens = STREAM_TOKENS * account.streams + PULL_SHARE * pulled + preempted
        return waits + tokens / candidate.speed

    def choose_pair(
        self, search: PairSearch, sources: list[Candidate], sinks: list[Candidate], why: str
    ) -> Plan | None:
        if not (found := search.cheapest_pair(sources, sinks, _link_cost, HANDOFF_SECONDS)):
            return None
        (p, d, cost), tokens = found, search.request.prompt_tokens
        wire, bandwidth = search.speeds.wire(p.instance, d.instance, tokens - in_pool(p, d))
        exposed = exposed_seconds(p.compute, wire, search.policy.overlap)
        exposed += p.fetching
        first_token_ms = 1000 * max(p.wait + p.compute + exposed, d.wait, search.slot_wait(d))
        plan = Plan.pair(p, d, tokens, explain(why, p, d, first_token_ms), cost)
        plan.legs[-1].forecast = Forecast(
            first_token_ms=first_token_ms,
            wait_ms=1000 * p.wait,
            prefill_ms=1000 * p.compute,
            exposed_ms=1000 * exposed,
            prefill_tokens_cached=p.cached,
            decode_tokens_cached=d.cached,
            prefill_tokens_per_second=p.speed,
            link_bytes_per_second=bandwidth,
            decode_requests=d.account.streams,
        )
        return plan

    def choose_engine(self, search: PairSearch, candidates: list[Candidate]) -> Candidate:
        return min(candidates, key=lambda c: (_cost_alone(c, search.is_worth_pulling(c)), c.turn))

    def prefer_one_engine(
        self, search: PairSearch, candidates: list[Candidate], pair: Plan | None
    ) -> Plan | None:
        """Compare each candidate's cost alone with the pair's, with two adjustments.

        A queue or a full block pool on the prefill side is never a reason to stall a stream. So a
        candidate that would stall streams is charged the source's wait too, and with no pair at all
        the request waits for room.

        A candidate that lacks fewer than `min_remote_tokens` costs no more than it would as a sink.
        Only that threshold kept it from being one. If it could lose for computing more slowly than
        the source, another sink would pull the whole history to save a few tokens.
        """
        if not search.policy.min_remote_tokens:
            return None
        source = pair.legs[-2].candidate if pair else None
        best, best_cost = None, pair.cost if pair else math.inf
        for candidate in candidates:
            stalls = search.is_worth_pulling(candidate)
            cost = _cost_alone(candidate, stalls)
            if stalls and not source:
                continue
            if stalls and source and candidate.account.streams:
                cost += source.wait
            if source and not (stalls or candidate.loan):
                cost = min(cost, candidate.cost + candidate.load.seconds + source.cost)
            if cost < best_cost:
                reason = LocalReason.FASTER_ALONE if stalls else LocalReason.CACHED_ON_DECODE
                best, best_cost = Plan.local(candidate, search.request.prompt_tokens, reason), cost
        return best


def exposed_seconds(compute: float, wire: float, overlap: Overlap.ValueType) -> float:
    """The part of a transfer's time that the computation of the prompt does not hide."""
    return HANDOFF_SECONDS + (wire if overlap == OVERLAP_NONE else max(0.0, wire - compute))


def explain(why: str, p: Candidate, d: Candidate, first_token_ms: float) -> str:
    return (
        f"{why}: {p.instance.id} (tokens cached {p.cached}, queued {p.account.pending_tokens}) "
        f"and {d.instance.id} (tokens cached {d.cached}, requests {d.account.streams}), "
        f"first token expected in {round(first_token_ms)} ms"
    )


def eviction_tokens(request: Request, candidate: Candidate) -> float:
    """The cost, in tokens computed, of the room that the prompt takes in the candidate's cache."""
    instance, account = candidate.instance, candidate.account
    # What a prefill instance caches is a second copy, since its sinks have it too.
    is_known = request.weighs_evictions and instance.idle_seconds and account.total_blocks
    if instance.role == ROLE_PREFILL or not is_known:
        return 0.0
    crowding = request.prompt_tokens * (account.streams / CROWDED_STREAMS) ** 2
    missing = request.prompt_tokens - candidate.found
    lost = 0.0 if candidate.has_tier else _lost_tokens(request, candidate, missing)
    return EVICTION_WEIGHT * (lost + crowding)


def copy_tokens(source: Candidate) -> float:
    return 0.0 if source.instance.role == ROLE_PREFILL else COPY_SHARE * source.cached


def _lost_tokens(request: Request, candidate: Candidate, missing: int) -> float:
    """How many tokens would be needed again, of those evicted to make room for `missing` more.

    The prompts that the instance has yet to compute come first, and take its oldest blocks.
    """
    instance, account = candidate.instance, candidate.account
    part = account.total_blocks / len(instance.idle_seconds)
    start = account.blocks_for(account.pending_tokens) if account.pending_tokens else 0
    blocks = account.blocks_for(missing)
    end, since_report = start + blocks, max(0.0, request.asked - instance.idle_reported)
    spared = 0.0
    for number in range(int(start / part), min(math.ceil(end / part), len(instance.idle_seconds))):
        if (idle := instance.idle_seconds[number] + since_report) > 0:
            evicted = min(end, (number + 1) * part) - max(start, number * part)
            spared += evicted * (1 - 1 / (1 + idle / REUSE_SECONDS))
    return missing * (1 - spared / blocks)


def _link_cost(search: PairSearch, source: Candidate, sink: Candidate) -> float:
    missing = search.request.prompt_tokens - (found := in_pool(source, sink))
    wire, _ = search.speeds.wire(source.instance, sink.instance, missing)
    pull = PULL_SHARE * (sink.cached - found) / sink.speed
    return pull + exposed_seconds(source.compute, wire, search.policy.overlap)


def in_pool(source: Candidate, sink: Candidate) -> int:
    """The tokens that the sink need not pull. What only its tier has counts if it is also the
    source's lender, since it then loads that in order to lend it."""
    lends = source.loan and source.loan.lender.instance is sink.instance
    return sink.cached if lends else sink.found


def _cost_alone(candidate: Candidate, stalls: bool) -> float:
    """The cost if a decode candidate loads or computes the tokens that it would otherwise pull."""
    stalled = candidate.account.streams + LATE_STREAMS if stalls else 0
    computing = candidate.compute * (WORK_WEIGHT - PULL_SHARE + stalled)
    return candidate.cost + candidate.load.seconds + computing


STRATEGY = LowestCost()
