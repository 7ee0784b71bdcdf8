"""Decides whether idle engines should compute a prompt together, in stripes.

It starts from the plan that the strategy or the objectives have chosen, and keeps the instance that
answers. It takes only engines that have nothing to do, so under load it changes no plan. The
connector's `state/stripes.py` explains how stripes are computed.
"""

import itertools
from dataclasses import dataclass

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay.v1.types_pb2 import OVERLAP_LAYER
from kvrelay_controlplane.fleet.candidates import MAX_SCANNED, PREFILL, CandidateSet, SetMember
from kvrelay_controlplane.fleet.links import Link
from kvrelay_controlplane.planning import stripe_times
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Plan
from kvrelay_controlplane.planning.strategies.lowest_cost import WORK_WEIGHT
from kvrelay_controlplane.planning.stripe_times import Station, steps_seconds
from kvrelay_core.reasons import LocalReason
from kvrelay_core.stripes import Stripe

LEAST_SPEEDUP = 1.25
"""Stripes take more engines and more bandwidth, and forecasts err, so a smaller gain is left."""
WAIT_SHARE = 0.5
"""A step may be forecast to wait for this share of the time after which it would give up."""

_BY_CHOICE = ("", LocalReason.FASTER_ALONE, LocalReason.PACED, LocalReason.SPARE_PREFILL)
"""The `local_reason` of a plan that has a transfer, or could have had one."""


class NotStriped(Exception):
    """The message says why, for the request's record."""


@dataclass(frozen=True, slots=True)
class _Option:
    ring: list[Candidate]
    stripes: list[Stripe]
    computed_in: float
    first_token: float


@dataclass(slots=True)
class Striping:
    """Like `PairSearch`, it serves one request and changes nothing."""

    _search: PairSearch
    _plan: Plan

    def is_of_interest(self) -> bool:
        """Whether the prompt takes long enough to matter. Most requests get no further."""
        policy, computing = self._search.policy, self._computing
        if policy.max_stripes == 1 or self._plan.local_reason not in _BY_CHOICE:
            return False
        return computing.compute > policy.min_stripe_gain and not self._search.request.holder

    def plan(self, prefills: list[CandidateSet]) -> tuple[Plan, float]:
        """The striped plan and the seconds that it gains. Raises NotStriped."""
        self._check_request()
        policy, alone = self._search.policy, self._first_token_unstriped()
        best = min(self._options(prefills), key=lambda option: option.first_token)
        most = min(alone - policy.min_stripe_gain, alone / LEAST_SPEEDUP)
        if policy.min_stripe_gain and best.first_token > most:
            raise NotStriped(
                f"its first token was forecast in {_ms(best.first_token)} on {len(best.ring)} "
                f"engines, which is too little sooner than {_ms(alone)} on one"
            )
        return self._striped(best, alone), alone - best.first_token

    @property
    def _computing(self) -> Candidate:
        return next(leg for leg in self._plan.legs if not leg.cached_only).candidate

    @property
    def _sink(self) -> Candidate:
        return self._plan.legs[-1].candidate

    def _check_request(self) -> None:
        request, sink = self._search.request, self._sink.instance
        obstacles = {
            "its gateway or its decode engine is of an earlier release": not (
                request.may_borrow and sink.takes_loans
            ),
            "its prompt has media": request.has_media,
            "it has lost an engine, and may be what stopped it": request.suspect,
            "the policy's overlap is not by layer": self._search.policy.overlap != OVERLAP_LAYER,
        }
        for obstacle, applies in obstacles.items():
            if applies:
                raise NotStriped(obstacle)

    def _options(self, prefills: list[CandidateSet]) -> list[_Option]:
        """One for each size of ring. The engines of a ring are of one profile."""
        options, why = [], NotStriped("fewer than two prefill engines were idle")
        for group in prefills:
            try:
                engines = self._idle_engines(group)
                for size in range(2, min(len(engines), self._search.policy.max_stripes) + 1):
                    options.append(self._option(engines[:size]))
            except NotStriped as obstacle:
                why = obstacle
        if not options:
            raise why
        return options

    def _idle_engines(self, group: CandidateSet) -> list[Candidate]:
        """The first is the one that makes most of what is cached, or can be lent."""
        search, sink = self._search, self._sink.instance
        if not sink.profile or group.profile.feeding(sink.profile).obstacle:
            return []
        # Those without claims come first. The plan's own may have the prompt's start cached.
        avoid = {*search.request.avoid, sink.id}
        roomy = itertools.islice(group.with_room(search.request.prompt_tokens, avoid), MAX_SCANNED)
        own = group.members.get(self._computing.instance.id)
        members = dict.fromkeys((own, *roomy) if own and own.instance is not sink else roomy)
        idle = search.candidates(PREFILL, filter(_is_idle, members))
        able = [it for it in idle if it.instance.status.engine.stripe_tokens]
        if len(able) < 2 and (unable := [it.instance for it in idle if it not in able]):
            why = unable[0].status.engine.stripe_obstacle or "it is of an earlier release"
            raise NotStriped(f"{unable[0].id} computes no stripes, because {why}")
        if not able:
            return []
        # All of them will compute, so an engine's own speed is no reason to put it first.
        firsts, speed = search.with_loans(PREFILL, able), able[0].speed
        first = min(firsts, key=lambda it: it.fetching - WORK_WEIGHT * it.cached / speed)
        others = (it for it in able if it.instance is not first.instance)
        return [first, *sorted(others, key=lambda it: -it.cached)]

    def _option(self, ring: list[Candidate]) -> _Option:
        tokens, first, sink = self._search.request.prompt_tokens, ring[0], self._sink
        block_size, engine = first.instance.block_size, first.instance.status.engine
        step_tokens = min(it.instance.status.engine.stripe_tokens for it in ring)
        cached = first.cached - first.cached % block_size
        if not (stripes := stripe_times.cut(tokens - cached, len(ring), step_tokens, block_size)):
            raise NotStriped("it has less than a block to compute for each engine")
        stations = [
            Station(it.step_times, it.cached, self._wire(ring[place - 1], it, 1))
            for place, it in enumerate(ring)
        ]
        spans = [stripe.span(tokens, block_size) for stripe in stripes]
        layers = len(engine.topology.layers) or 1
        found = stripe_times.forecast(stations, spans, layers, step_tokens)
        if found.longest_wait > WAIT_SHARE * self._search.policy.silence_timeout:
            raise NotStriped(f"a step would wait {_ms(found.longest_wait)} for its load")

        # The last stripe's engine also feeds the sink. All of its traffic may share one link.
        last = (len(stripes) - 1) % len(ring)
        traffic = self._wire(ring[last], sink, tokens - sink.found)
        for place in (last, (last + 1) % len(ring)):
            traffic += found.pulled[place] * stations[place].wire
        computed_in = first.fetching + found.seconds
        first_token = max(computed_in, traffic, sink.wait, self._search.slot_wait(sink))
        return _Option(ring, stripes, computed_in, first_token)

    def _wire(self, source: Candidate, sink: Candidate, tokens: int) -> float:
        ours, theirs = source.instance, sink.instance
        seconds, bandwidth = self._search.speeds.last_wire(ours, theirs, tokens)
        if not (bandwidth or self._search.policy.min_stripe_gain == 0):
            raise NotStriped("no transfer has measured the links yet")
        if self._search.links.is_down(Link(ours.id, theirs.id)):
            raise NotStriped(f"the link from {ours.id} to {theirs.id} is down")
        return seconds

    def _first_token_unstriped(self) -> float:
        """By the same arithmetic as for stripes, so that the errors of the two are alike."""
        it, sink, tokens = self._computing, self._sink, self._search.request.prompt_tokens
        seconds = steps_seconds(it.step_times, it.cached, tokens, it.instance.step_tokens)
        if it.instance is not sink.instance:
            wire, _ = self._search.speeds.last_wire(it.instance, sink.instance, tokens - sink.found)
            seconds = max(seconds, wire)
        return max(it.wait + it.fetching + seconds, sink.wait, self._search.slot_wait(sink))

    def _striped(self, option: _Option, alone: float) -> Plan:
        first, sink, tokens = option.ring[0], self._sink, self._search.request.prompt_tokens
        choice = (
            f"{len(option.stripes)} stripes on {', '.join(it.instance.id for it in option.ring)}, "
            f"first token expected in {_ms(option.first_token)} and not {_ms(alone)}"
        )
        turns = list(zip(itertools.cycle(option.ring), option.stripes))
        plan = Plan.striped(turns, sink, tokens, choice)
        _, bandwidth = self._search.speeds.last_wire(plan.legs[-2].instance, sink.instance, 0)
        plan.legs[-1].forecast = Forecast(
            first_token_ms=1000 * option.first_token,
            prefill_ms=1000 * option.computed_in,
            exposed_ms=1000 * (option.first_token - option.computed_in),
            prefill_tokens_cached=first.cached,
            decode_tokens_cached=sink.found,
            prefill_tokens_per_second=(tokens - first.cached) / option.computed_in,
            link_bytes_per_second=bandwidth,
            decode_requests=sink.account.streams,
        )
        return plan


def _is_idle(member: SetMember) -> bool:
    return not member.account.claims


def _ms(seconds: float) -> str:
    return f"{round(1000 * seconds)} ms"
