"""Plans a request of a model that has objectives. Any engine may compute, and any may answer.

Among the plans that meet the objectives, the one is chosen that leaves most for later requests. Two
facts shape its cost, which is in seconds like that of `strategies/lowest_cost.py`:

- Every step costs a fixed time besides its work. An engine without streams pays that once for a
  full step of prompt tokens, but one with streams pays it once in every token gap. So a stream is
  cheap beside other streams, and dear on an engine that had none, the more so the tighter the gap.
- An engine that computes no prompt while others have a queue is wasted, however slow it would be.
  So a prompt goes where it would be half done soonest, which levels the queues.

Roles only say which engines are to take streams first.
"""

import itertools
import math
from dataclasses import dataclass, field, replace

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay_controlplane.base.objectives import Objectives
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.outlook import Outlook
from kvrelay_controlplane.fleet.traffic import ModelTraffic
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Plan, Unplaced
from kvrelay_controlplane.planning.strategies import lowest_cost as costs
from kvrelay_core.reasons import LocalReason

MAX_SOURCES = 2
"""How many of the engines that would compute the prompt most cheaply are tried with every sink."""
AIM, AIM_IF_OVERLOADED = 0.9, 0.8
"""Plans aim at this share of the first token objective, since forecasts err. Under overload, a
longer queue would serve no more requests, and would only make some of them late."""
LATE_WEIGHT = 20.0
"""Each second by which a plan misses its aim costs this many."""
PATIENCE = 0.25
"""However long its prompt, a request may wait for this share of that objective behind others."""
MOST_RESERVED = 0.5
"""Under overload, up to this share of the objective is kept free for long prompts."""
CROWDING_POWER = 4
"""A stream's charge grows with this power of its engine's fullness. A nearly full engine has no
room for a burst of arrivals, nor for a slow spell, so streams spill over before it is full."""
RETURNING_SHARE = 0.1
"""Evictions count in full once this share of the recent prompts had a cached prefix."""
TAIL_QUEUE = 0.25
"""A source hands a tail to its sink only if its queue is over this share of the objective."""


@dataclass(slots=True)
class _Engine:
    """A candidate with its outlook. `candidate.cost` is for computing the prompt."""

    candidate: Candidate
    outlook: Outlook
    full_speed: float
    """Its prompt tokens a second if it had no streams."""
    computed_in: float = 0.0
    """The seconds until it would have computed the prompt."""


@dataclass(slots=True)
class _Option:
    source: _Engine
    sink: _Engine
    """The same as `source`, for a plan on one engine."""
    first_token: float
    wait: float
    """The part of `first_token` that is spent behind other requests."""
    cost: float
    overdue: float
    """By how many seconds it would miss what it aims at. Negative if it has time to spare."""


@dataclass(slots=True)
class ObjectiveSearch:
    """Like `PairSearch`, it serves one request and changes nothing."""

    _now: float
    _search: PairSearch
    _objectives: Objectives
    _traffic: ModelTraffic
    _deadline: float = field(init=False)
    """The seconds from the request's arrival to the latest first token that is of use."""
    _aim: float = field(init=False)
    _least_evictions: float = field(init=False)
    """What the prompt's room would cost, in seconds, on the decode engine where it costs least. A
    prefill instance that answers is charged the same, since its own cache's age says nothing."""

    def __post_init__(self) -> None:
        self._deadline = self._objectives.first_token or self._search.policy.queue_timeout
        self._aim = self._deadline * (AIM_IF_OVERLOADED if self._traffic.is_overloaded else AIM)

    def plan(self, candidates: list[Candidate], reason: str) -> Plan | Unplaced:
        """`reason` is why no pair is possible, if none is."""
        request, waited = self._search.request, self._now - self._search.request.asked
        engines = [self._forecast(candidate) for candidate in candidates]
        decoding = (it for it in engines if it.candidate.instance.role != ROLE_PREFILL)
        evictions = (self._eviction_tokens(it.candidate) / it.full_speed for it in decoding)
        self._least_evictions = min(evictions, default=0.0)
        computing = [*engines, *filter(None, map(self._with_loan, engines))]
        for engine in computing:
            self._price_prompt(engine)
        request.prefill_seconds = min(
            (request.prompt_tokens - it.candidate.cached) / it.full_speed for it in computing
        )
        options = [self._option(engine, engine) for engine in computing]
        if not reason:
            computing.sort(key=lambda e: (e.computed_in > self._aim, e.candidate.cost))
            options += [self._option(p, d) for p in computing[:MAX_SOURCES] for d in engines]
        ranked = sorted(filter(None, options), key=lambda it: (it.cost, it.sink.candidate.turn))
        # A dearer plan is better than a refusal, unless its stream would slow a queue of prompts.
        spare = (it for it in ranked if not it.sink.candidate.account.pending_tokens)
        best = next(itertools.filterfalse(self._is_hopeless, (ranked[0], *spare)), ranked[0])
        request.forecast = waited + best.first_token
        rest = request.forecast - self._traffic.wait_bias * best.wait
        request.long_wait = (best.wait, rest) if best.wait > PATIENCE * self._deadline else None
        is_unhindered = not (best.wait or best.sink.candidate.account.streams)
        request.unhindered = (request.forecast - self._traffic.overhead) * is_unhindered
        request.step_seconds = best.sink.outlook.life / self._traffic.output_tokens
        if self._is_hopeless(best):
            return Unplaced.TOO_LATE
        return self._alone(best, reason) if best.source is best.sink else self._pair(best)

    def _forecast(self, candidate: Candidate) -> _Engine:
        instance, account = candidate.instance, candidate.account
        outlook = Outlook(self._now, instance, account, candidate.step_times, self._traffic)
        tokens = self._search.request.prompt_tokens
        middle = (candidate.cached + tokens) / 2
        candidate.speed = outlook.prompt_speed(middle)
        candidate.wait = max(outlook.prompt_wait(), outlook.stream_wait(tokens))
        candidate.compute = (tokens - candidate.cached) / candidate.speed
        return _Engine(candidate, outlook, outlook.speed(0, middle))

    def _with_loan(self, engine: _Engine) -> _Engine | None:
        borrower = self._search.with_loan(engine.candidate)
        return replace(engine, candidate=borrower) if borrower else None

    def _price_prompt(self, engine: _Engine) -> None:
        request, it = self._search.request, engine.candidate
        # The prompt begins with the next step, and its last tokens share theirs with others.
        step = engine.outlook.step_seconds(engine.outlook.streaming)
        engine.computed_in = it.wait + it.fetching + it.compute + step
        tokens = costs.WORK_WEIGHT * (request.prompt_tokens - it.cached)
        tokens += costs.PULL_SHARE * it.loan.tokens if it.loan else 0.0
        tokens += self._eviction_tokens(it)
        it.cost = it.wait + it.fetching + it.compute / 2 + tokens / engine.full_speed

    def _option(self, source: _Engine, sink: _Engine) -> _Option | None:
        """None if the two cannot be paired."""
        search, p, d = self._search, source.candidate, sink.candidate
        request, policy = search.request, search.policy
        if source is sink:
            held, first_token = 0.0, source.computed_in
            cost, is_discouraged = p.cost, not policy.min_remote_tokens
        elif self._can_pair(p, d):
            # A sink begins no pull until it has room for the stream.
            held, cost = (
                max(0.0, sink.outlook.stream_wait(request.prompt_tokens) - source.computed_in),
                p.cost,
            )
            step = sink.outlook.step_seconds(sink.outlook.streaming)
            first_token = source.computed_in + self._exposed(p, d) + step
            cost += self._transfer_cost(source, sink)
            is_discouraged = not search.is_worth_pulling(d)
        else:
            return None
        # An error in a step's time is multiplied by all the steps of a queue, so that is learnt.
        first_token += (
            held + self._traffic.overhead + (self._traffic.wait_bias - 1) * (p.wait + held)
        )
        cost += held + self._stream_cost(sink, sink.outlook.streams_at(first_token))
        cost += self._least_evictions if d.instance.role == ROLE_PREFILL else 0.0
        due = self._now - request.asked + first_token + self._reserved(source)
        overdue = due - self._aim
        cost += LATE_WEIGHT * max(overdue, 0)
        # Going against `min_remote_tokens` is better only than being late.
        cost += self._deadline if is_discouraged else 0.0
        return _Option(source, sink, first_token, p.wait + held, cost, overdue)

    def _can_pair(self, p: Candidate, d: Candidate) -> bool:
        """A sink that lacks a block or less would not pull it."""
        source, sink = p.instance, d.instance
        lacks_enough = self._search.request.prompt_tokens - d.cached > sink.block_size
        if source is sink or not (lacks_enough and source.transport_to(sink)):
            return False
        return self._search.links.is_usable(source.id, sink.id)

    def _exposed(self, p: Candidate, d: Candidate) -> float:
        search = self._search
        missing = search.request.prompt_tokens - costs.in_pool(p, d)
        wire, _ = search.speeds.wire(p.instance, d.instance, missing)
        return costs.exposed_seconds(p.compute, wire, search.policy.overlap)

    def _transfer_cost(self, source: _Engine, sink: _Engine) -> float:
        request, p, d = self._search.request, source.candidate, sink.candidate
        tokens = costs.PULL_SHARE * (request.prompt_tokens - costs.in_pool(p, d))
        tokens += self._eviction_tokens(d) + costs.copy_tokens(p)
        return self._exposed(p, d) + tokens / sink.full_speed

    def _eviction_tokens(self, candidate: Candidate) -> float:
        """Evictions cost nothing where no prompt comes back."""
        worth = min(self._traffic.returning_share / RETURNING_SHARE, 1.0)
        return worth * costs.eviction_tokens(self._search.request, candidate)

    def _stream_cost(self, sink: _Engine, streams: float) -> float:
        """A charge that spreads streams out, one for crowding the engine, and this stream's share
        of what short steps waste. A decode instance is there to take those, and is not charged.
        """
        outlook = sink.outlook
        # This is at one time for all plans, or a slow one would gain by the streams that end.
        soon = outlook.streams_at(self._search.request.prefill_seconds)
        share = (soon / outlook.capacity) ** CROWDING_POWER
        if sink.candidate.instance.role != ROLE_DECODE:
            share += outlook.pacing_loss / (streams + 1)
        spreading = costs.STREAM_TOKENS * streams / sink.full_speed
        return spreading + costs.WORK_WEIGHT * outlook.life * share

    def _reserved(self, source: _Engine) -> float:
        """Under overload, queues stay just short enough for whichever prompt is admitted last. So
        that this is not always a short one, every prompt must leave the time for a long one."""
        if not self._traffic.is_overloaded:
            return 0.0
        it = source.candidate
        long_prompt = self._traffic.long_prefill * source.full_speed / it.speed
        return max(0.0, min(long_prompt, MOST_RESERVED * self._deadline) - it.compute)

    def _is_hopeless(self, best: _Option) -> bool:
        """Whether to refuse the request. One that only might be late is tried, if load allows."""
        request = self._search.request
        doubt = 0.0 if self._traffic.is_overloaded else self._deadline - self._aim
        source, behind_others = best.source.candidate, self._now - request.asked + best.wait
        if source.account.claims:  # Their streams would slow its prompt.
            behind_others += source.compute - request.prefill_seconds
        is_patient = request.committed or behind_others <= PATIENCE * self._deadline
        return best.overdue > doubt and not is_patient

    def _alone(self, option: _Option, reason: str) -> Plan:
        search, it = self._search, option.sink.candidate
        if search.request.prompt_tokens < search.policy.min_remote_tokens:
            reason = search.request.local_reason or LocalReason.SHORT_PROMPT
        elif it.instance.role == ROLE_PREFILL:
            reason = reason or LocalReason.SPARE_PREFILL
        elif not search.is_worth_pulling(it):
            reason = reason or LocalReason.CACHED_ON_DECODE
        elif it.account.streaming and self._objectives.token_gap:
            reason = reason or LocalReason.PACED
        return Plan.local(it, search.request.prompt_tokens, reason or LocalReason.FASTER_ALONE)

    def _pair(self, option: _Option) -> Plan:
        search, p, d = self._search, option.source.candidate, option.sink.candidate
        request, tail = search.request, self._tail(option)
        request.forecast += tail / d.speed - tail / p.speed
        first_token_ms = 1000 * (request.forecast - (self._now - request.asked))
        choice = costs.explain("objectives", p, d, first_token_ms)
        choice += f", leaving the last {tail} tokens to {d.instance.id}" if tail else ""
        plan = Plan.pair(p, d, request.prompt_tokens, choice, option.cost)
        plan.legs[-2].leave_tail(tail, d.instance.block_size)
        plan.legs[-1].forecast = Forecast(
            first_token_ms=first_token_ms,
            wait_ms=1000 * p.wait,
            prefill_ms=1000 * (p.compute + tail / d.speed - tail / p.speed),
            exposed_ms=1000 * self._exposed(p, d),
            prefill_tokens_cached=p.cached,
            decode_tokens_cached=d.cached,
            prefill_tokens_per_second=p.speed,
            link_bytes_per_second=search.speeds.wire(p.instance, d.instance, 0)[1],
            decode_requests=d.account.streams,
        )
        return plan

    def _tail(self, option: _Option) -> int:
        """How many of the prompt's last tokens the sink should compute.

        A sink that is too slow for whole prompts would otherwise compute nothing, while its source
        has a queue. It takes what it can in half of the time that the request has to spare.
        """
        p, d, request = option.source.candidate, option.sink.candidate, self._search.request
        is_idle = not d.account.pending_tokens and p.wait > TAIL_QUEUE * self._deadline
        if not (
            is_idle and request.may_borrow and not p.loan and _take_tails(p.instance, d.instance)
        ):
            return 0
        delay = 1 / d.speed - 1 / p.speed
        affordable = -option.overdue / 2 / delay if delay > 0 else math.inf
        block = math.lcm(p.instance.block_size, d.instance.block_size)
        tokens = request.prompt_tokens
        least_head = max(p.cached, d.cached) + 2 * block
        head = math.ceil(max(tokens - affordable, least_head) / block) * block
        return tokens - head if tokens - head >= block / 2 else 0


def _take_tails(*instances: Instance) -> bool:
    return all(instance.profile and instance.profile.takes_tails for instance in instances)
