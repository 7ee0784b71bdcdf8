"""The search for one request's instances, which the planner and every strategy share."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.candidates import CandidateSet, Phase, SetMember
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.outlook import Outlook
from kvrelay_controlplane.fleet.prefix_index import Hits, tokens_held
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.fleet.tiers import Tiers
from kvrelay_controlplane.fleet.traffic import Traffic
from kvrelay_controlplane.planning.loans import Loans, could_borrow
from kvrelay_controlplane.planning.plan import Candidate, Plan
from kvrelay_controlplane.planning.request import Request

_CHEAPEST_FIRST = attrgetter("cost", "turn")
_HASH_MULTIPLIER = 2_654_435_761
"""Knuth's, to turn a request's number into a draw that looks random but replays exactly."""


@dataclass(slots=True)
class PairSearch:
    """Turns instances into scored candidates for one request, and finds the cheapest pair."""

    request: Request
    policy: Policy
    hits: Hits
    """Which engines hold how much of the request's prompt."""
    links: Links
    speeds: Speeds
    score: Callable[[Request, Phase, Candidate], float]
    """The `Strategy.score` in force."""
    loans: Loans
    tiers: Tiers
    traffic: Traffic
    lendable: Hits | None = None
    """The `hits` that are cached already, or None if the request may not borrow."""
    _lenders: list[Candidate] | None = field(default=None, init=False)

    @property
    def draw(self) -> int:
        return self.request.order * _HASH_MULTIPLIER

    def shortlist(
        self, phase: Phase, sets: list[CandidateSet], avoid: Collection[str]
    ) -> list[Candidate]:
        """The most promising instances that have room for the prompt, cheapest first."""
        tokens, draw = self.request.prompt_tokens, self.draw
        if self.request.suspect:
            return self.candidates(phase, _apart(sets, tokens, avoid))
        members: list[SetMember] = []
        for group in sets:
            members += group.shortlist(tokens, self.hits, avoid, draw)
        return self.candidates(phase, members)

    def candidates(self, phase: Phase, members: Iterable[SetMember]) -> list[Candidate]:
        """Predict how each member would do with the request, and sort them cheapest first."""
        tokens, hits, speeds, found = self.request.prompt_tokens, self.hits, self.speeds, []
        for member in members:
            instance, account = member.instance, member.account
            held = tokens_held(hits, member.bit) if hits else 0
            cached = held if held < tokens else tokens
            speed = speeds.tokens_per_second(instance.model) / speeds.slowdowns.get(instance, 1.0)
            wait, compute = account.pending_tokens / speed, (tokens - cached) / speed
            candidate = Candidate(instance, account, member.turn, cached, speed, wait, compute)
            if self.tiers.has_tier(instance):
                candidate.has_tier = True
                keys, end_tokens = self.request.keys, self.request.end_tokens
                candidate.load = self.tiers.load(instance, keys, end_tokens, cached)
            candidate.cost = self.score(self.request, phase, candidate)
            found.append(candidate)
        found.sort(key=_CHEAPEST_FIRST)
        return found

    def with_loan(self, candidate: Candidate) -> Candidate | None:
        """The candidate as it would be with its best loan, unscored, or None if none would help.

        Lenders are sought only when a candidate could use one, which few requests have.
        """
        if self.lendable is None or not could_borrow(self.request, candidate, self.lendable):
            return None
        if self._lenders is None:
            self._lenders = self.loans.lenders(self.request, self.lendable, self.draw)
        return self.loans.borrowing(self.request, candidate, self._lenders)

    def borrowing(self, phase: Phase, candidates: list[Candidate]) -> list[Candidate]:
        """Those that could borrow a longer prefix, each as it would be with its loan."""
        found = []
        for candidate in candidates:
            if borrower := self.with_loan(candidate):
                borrower.cost = self.score(self.request, phase, borrower)
                found.append(borrower)
        return sorted(found, key=_CHEAPEST_FIRST)

    def with_loans(self, phase: Phase, candidates: list[Candidate]) -> list[Candidate]:
        """The candidates to compute the prompt, both with and without a loan, cheapest first."""
        borrowers = self.borrowing(phase, candidates)
        return sorted(candidates + borrowers, key=_CHEAPEST_FIRST) if borrowers else candidates

    def cheapest_pair(
        self,
        sources: list[Candidate],
        sinks: list[Candidate],
        link_cost: Callable[["PairSearch", Candidate, Candidate], float] | None = None,
        least_link_cost: float = 0.0,
    ) -> tuple[Candidate, Candidate, float] | None:
        """The source and sink of lowest total cost that have a usable link, and that cost.

        `sources` must be sorted cheapest first. Together with `least_link_cost`, a lower bound on
        `link_cost`, that lets the search skip the sources that cannot win.
        """
        best: tuple[Candidate, Candidate, float] | None = None
        for sink in sinks:
            for source in sources:
                cost, p, d = source.cost + sink.cost, source.instance, sink.instance
                if best and cost + least_link_cost >= best[2]:
                    break
                if p is not d and p.transport_to(d) and self.links.is_usable(p.id, d.id):
                    cost += link_cost(self, source, sink) if link_cost else 0.0
                    if not best or cost < best[2]:
                        best = source, sink, cost
        return best

    def first_token(self, plan: Plan) -> float:
        """The seconds to a strategy's plan's first token, or 0 if the strategy predicts none."""
        last = plan.legs[-1]
        is_pair = len(plan.legs) > 1 and not plan.legs[-2].cached_only
        if is_pair:
            return last.forecast.first_token_ms / 1000 if last.forecast else 0.0
        it = last.candidate
        return max(it.wait, self.slot_wait(it)) + it.fetching + it.compute

    def slot_wait(self, candidate: Candidate) -> float:
        """The seconds until enough of its requests have ended for it to run one more."""
        instance, account = candidate.instance, candidate.account
        if account.streams < instance.slots or not (times := instance.step_times):
            return 0.0
        traffic = self.traffic[instance.model]
        return Outlook(self.request.asked, instance, account, times, traffic).stream_wait(
            self.request.prompt_tokens
        )

    def is_worth_pulling(self, sink: Candidate) -> bool:
        """Whether the sink lacks at least the policy's `min_remote_tokens` of the prompt.

        With that threshold the operator has said that computing fewer stalls no stream noticeably.
        """
        return self.request.prompt_tokens - sink.cached >= self.policy.min_remote_tokens


def _apart(sets: list[CandidateSet], tokens: int, avoid: Collection[str]) -> list[SetMember]:
    """The members with room that have the fewest suspect requests.

    When an engine crashes, any one of its requests may be the cause. If they were retried together,
    they would all lose a second engine, and fail with the one that is to blame.
    """
    roomy = [member for group in sets for member in group.with_room(tokens, avoid)]
    fewest = min((member.account.suspects for member in roomy), default=0)
    return [member for member in roomy if member.account.suspects == fewest]
