"""Makes a request's plan: on a pair of instances, on one engine, in stripes, or none for now."""

import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, ROLE_PREFILL
from kvrelay_controlplane.base.context import MAX_DETAIL, Context
from kvrelay_controlplane.fleet.candidates import (
    DECODE,
    PREFILL,
    CandidateSet,
    CandidateSets,
    Phase,
    SetMember,
    fitting,
)
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.prefix_index import Hits, PrefixIndex
from kvrelay_controlplane.fleet.rests import Rests
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.fleet.tiers import Tiers
from kvrelay_controlplane.fleet.traffic import Traffic
from kvrelay_controlplane.planning.backlogs import is_held
from kvrelay_controlplane.planning.loans import Loans
from kvrelay_controlplane.planning.objective_search import ObjectiveSearch
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.plan import Candidate, Leg, Plan, Unplaced
from kvrelay_controlplane.planning.request import Request, Trial
from kvrelay_controlplane.planning.strategies import Strategy, load_strategies
from kvrelay_controlplane.planning.striping import NotStriped, Striping
from kvrelay_core.reasons import LocalReason


@dataclass(slots=True)
class Planner:
    """Finds the instances that could serve a request, and lets the policy's strategy choose.

    Making a plan changes nothing. Only `claim` takes room on an instance.
    """

    _context: Context
    _ledger: Ledger
    _candidates: CandidateSets
    _index: PrefixIndex
    _links: Links
    _speeds: Speeds
    _rests: Rests
    _loans: Loans
    _tiers: Tiers
    _traffic: Traffic
    _strategies: dict[int, Strategy] = field(default_factory=load_strategies, init=False)
    """All are loaded at start-up, so that a broken one shows before an operator picks it."""
    _strategy: Strategy = field(init=False)

    def __post_init__(self) -> None:
        self.follow_policy()

    def follow_policy(self) -> None:
        self._strategy = self._strategies[self._context.policy.strategy]
        self._candidates.order_by(self._strategy.order)

    def plan(self, request: Request) -> Plan | Unplaced:
        """Plan a new request, by its model's objectives if it has any, and else by the strategy.

        Objectives need engines that can keep to them. Those without `FEATURE_PACING` cannot.
        """
        prefills = self._candidates.find(PREFILL, request.model, request.avoid)
        decodes = self._candidates.find(DECODE, request.model, request.avoid)
        if not (sets := prefills + decodes):
            return Unplaced.NO_INSTANCE
        any_instance = next(iter(sets[0].members.values())).instance
        request.served_model, request.objectives = any_instance.model, any_instance.objectives
        request.weighs_evictions = all(group.profile.takes_loans for group in decodes)
        request.is_paced = bool(request.objectives) and all(s.profile.paces for s in sets)
        if request.is_paced and not request.holder:
            search = self._search(request, None)
            plan = self._plan_to_objectives(search, prefills, decodes)
        else:
            search = self._search(request, self._strategy)
            plan = self._plan_by_strategy(search, prefills, decodes)
            if isinstance(plan, Plan):
                first_token = search.first_token(plan)
                request.forecast = first_token and self._context.now - request.asked + first_token
        if not isinstance(plan, Plan):
            return plan
        if request.may_be_held and is_held(self._context.now, search, plan, prefills, decodes):
            return Unplaced.HELD
        return _striped_if_sooner(search, plan, prefills)

    def _plan_to_objectives(
        self, search: PairSearch, prefills: list[CandidateSet], decodes: list[CandidateSet]
    ) -> Plan | Unplaced:
        request, avoid = search.request, search.request.avoid
        traffic, tokens = self._traffic[request.served_model], request.prompt_tokens
        spare = [m for group in prefills if (m := group.members.get(traffic.spare_prefill))]
        listed = [
            *search.shortlist(DECODE, decodes, avoid),
            *search.shortlist(PREFILL, prefills, avoid),
            *search.candidates(PREFILL, fitting(spare, tokens, avoid)),
        ]
        if not (candidates := list({it.instance: it for it in listed}.values())):
            request.prefill_seconds = tokens / self._speeds.tokens_per_second(request.served_model)
            return Unplaced.NO_ROOM
        self._find_lendable(search, uses_cache=True)
        reason = request.local_reason or self._why_no_pair(prefills, decodes, avoid)
        objective_search = ObjectiveSearch(self._context.now, search, request.objectives, traffic)
        request.reports_progress = request.may_borrow and bool(request.keys)
        return objective_search.plan(candidates, reason)

    def _plan_by_strategy(
        self, search: PairSearch, prefills: list[CandidateSet], decodes: list[CandidateSet]
    ) -> Plan | Unplaced:
        """There are three steps.

        1. Shortlist the instances that could answer it.
        2. Unless something rules a transfer out, have the strategy choose the best pair.
        3. Have the strategy say whether one engine alone beats that pair.

        In the last two, an engine that would compute the prompt also competes with a loan.

        A link that is due for a probe takes the best pair's place only after step 3. A costly probe
        would otherwise lose to one engine every time, and its link would never come back.
        """
        strategy, request = self._strategy, search.request
        tokens, avoid = request.prompt_tokens, request.avoid
        answerers = search.shortlist(DECODE, _answering(request, prefills, decodes), avoid)
        if not answerers:
            return Unplaced.NO_ROOM
        self._find_lendable(search, uses_cache=strategy.uses_prefix_cache)
        if request.holder:
            borrowers = search.borrowing(DECODE, answerers)
            return Plan.local(borrowers[0], tokens, "") if borrowers else Unplaced.NO_ROOM

        alone = search.with_loans(DECODE, answerers)
        reason, pair, probe = request.local_reason, None, None
        if not reason and tokens < search.policy.min_remote_tokens:
            reason = LocalReason.SHORT_PROMPT
        if decodes and not reason and (sinks := list(filter(search.is_worth_pulling, answerers))):
            probe = self._probe(search, prefills, sinks[0])
            sources = search.with_loans(PREFILL, search.shortlist(PREFILL, prefills, avoid))
            pair = strategy.choose_pair(search, sources, sinks, strategy.label) or probe
        if not (pair or reason):
            reason = self._why_no_pair(prefills, decodes, avoid)
        if reason:
            return Plan.local(strategy.choose_engine(search, alone), tokens, reason)
        plan = strategy.prefer_one_engine(search, alone, pair) or probe or pair
        return plan or self._any_pair(search, prefills, decodes) or Unplaced.NO_ROOM

    def plan_trial(
        self, request: Request, trial: Trial, source: Instance | None, sink: Instance | None
    ) -> Plan | Unplaced:
        """Use the instances that an operator named, whatever their cost or their link's record."""
        reason = request.local_reason or ("" if trial.prefill else LocalReason.CHECK)
        ends = [(DECODE, sink)] if reason else [(DECODE, sink), (PREFILL, source)]
        search, tokens, chosen = self._search(request, self._strategy), request.prompt_tokens, {}
        for phase, instance in ends:
            if not instance or instance.state != INSTANCE_STATE_READY or request.avoid:
                return Unplaced.NO_INSTANCE
            if not self._ledger[instance.id].has_room(tokens):
                return Unplaced.NO_ROOM
            (chosen[phase],) = search.candidates(phase, [self._member(instance)])
        if reason:
            return Plan.local(chosen[DECODE], tokens, reason)
        plan = Plan.pair(chosen[PREFILL], chosen[DECODE], tokens, "named by an operator's check")
        return plan if plan.legs[-1].transport else Unplaced.NO_INSTANCE

    def replace(
        self, request: Request, phase: Phase, partner: Instance | None, tried: Collection[str]
    ) -> Plan | None:
        """Find another instance for one end of a transfer, while `partner` keeps the other end."""
        if partner is None or request.trial:
            return None
        search, avoid = self._search(request, self._strategy), {*request.avoid, *tried}
        sets = self._candidates.find(phase, request.model)
        kept = search.candidates(phase.other, [self._member(partner)])

        def choose(found: list[Candidate]) -> Plan | None:
            sources, sinks = (found, kept) if phase is PREFILL else (kept, found)
            return self._strategy.choose_pair(search, sources, sinks, self._strategy.label)

        everyone = (m for group in sets for m in group.with_room(request.prompt_tokens, avoid))
        plan = choose(search.shortlist(phase, sets, avoid))
        return plan or choose(search.candidates(phase, everyone))

    def take_over(self, request: Request, heirs: Iterable[Instance], sink: Instance) -> Plan | None:
        """Have one of `heirs` compute the rest of a striped prompt. They have room
        for it already, and its confirmed stripes in their caches."""
        search = self._search(request, self._strategy)
        ready = (it for it in heirs if it.state == INSTANCE_STATE_READY and it.profile)
        sources = search.candidates(PREFILL, map(self._member, ready))
        sinks = search.candidates(DECODE, [self._member(sink)])
        return self._strategy.choose_pair(search, sources, sinks, "the rest of a striped prompt")

    def claim(self, request: Request, leg: Leg, *, answers: bool, computes: bool) -> None:
        """Take the leg's room on its instance, so that later plans see its load.

        If the leg `computes` the prompt, later plans also see that work and the prompt's prefix.
        """
        candidate, instance_id = leg.candidate, leg.instance.id
        bit = computes and self._index.bit(instance_id)
        promise = self._index.promise(bit, request.keys) if bit else None
        leg.claim = self._ledger.claim(instance_id, leg.end_token, answers=answers, promise=promise)
        if not leg.cached_only:
            decodes = answers and leg.instance.role != ROLE_PREFILL
            self._candidates.note_turn(DECODE if decodes else PREFILL, instance_id)
        if answers and leg.instance.role == ROLE_PREFILL:
            self._traffic[leg.instance.model].spare_prefill = instance_id
        self._rests.note_leg(leg.instance)
        if request.suspect:
            self._ledger.suspect(leg.claim)
        if computes:
            self._ledger.set_pending(leg.claim, max(0, leg.end_token - candidate.cached))

    def _search(self, request: Request, strategy: Strategy | None) -> PairSearch:
        """Without a strategy, candidates are looked up in the caches and left unscored."""
        looks_up = strategy is None or strategy.uses_prefix_cache
        hits = self._index.find(request.keys, request.end_tokens) if looks_up else []
        score = strategy.score if strategy else lambda *_: 0.0
        return PairSearch(
            request, self._context.policy, hits, self._links, self._speeds, score, self._loans,
            self._tiers, self._traffic,
        )  # fmt: skip

    def _find_lendable(self, search: PairSearch, *, uses_cache: bool) -> None:
        """Note how much of the prompt the cluster holds, and whether it may be borrowed.

        A request that has lost an engine borrows nothing, lest it take a lender down too.
        """
        request = search.request
        held: Hits = []
        if search.hits or not uses_cache:
            held = self._index.find(request.keys, request.end_tokens, soon=False)
        request.tokens_held = held[0][0] if held else 0
        wanted = request.holder or (held and uses_cache and not request.suspect)
        if wanted and request.may_borrow and search.policy.share_caches:
            search.lendable = held

    def _member(self, instance: Instance) -> SetMember:
        """An entry for an instance that is chosen already, and may be in no candidate set."""
        return SetMember(instance, self._ledger[instance.id], self._index.bit(instance.id))

    def _probe(self, search: PairSearch, sets: list[CandidateSet], sink: Candidate) -> Plan | None:
        """A pair over a link that is due for a probe, which ordinary choices might never pick."""
        if not (due := self._links.awaiting_probe(sink.instance.id)):
            return None
        tokens, avoid = search.request.prompt_tokens, search.request.avoid
        members = (group.members.get(name) for group in sets for name in due if name not in avoid)
        roomy = (member for member in members if member and member.account.has_room(tokens))
        sources = search.candidates(PREFILL, roomy)
        return self._strategy.choose_pair(search, sources, [sink], "a probe of their link")

    def _any_pair(
        self, search: PairSearch, prefills: list[CandidateSet], decodes: list[CandidateSet]
    ) -> Plan | None:
        """Look beyond the shortlists, for when every link between those is down."""
        strategy, tokens, avoid = self._strategy, search.request.prompt_tokens, search.request.avoid
        for ours, theirs in itertools.product(prefills, decodes):
            fits = not ours.profile.feeding(theirs.profile).obstacle
            if fits and (sources := search.candidates(PREFILL, ours.with_room(tokens, avoid))):
                for member in theirs.with_room(tokens, avoid):
                    sinks = search.candidates(DECODE, [member])
                    if plan := strategy.choose_pair(search, sources, sinks, strategy.label):
                        return plan
        return None

    def _why_no_pair(
        self, prefills: list[CandidateSet], decodes: list[CandidateSet], avoid: Collection[str]
    ) -> str:
        """Why no pair could be made even if every block pool were empty, or "" if one could."""
        reason = LocalReason.NO_PREFILL if decodes else LocalReason.NO_DECODE
        for ours, theirs in itertools.product(prefills, decodes):
            fits = not ours.profile.feeding(theirs.profile).obstacle
            # Lazily, since the first link usually settles it however large the sets are.
            for source, sink in ((p, d) for p in ours.members for d in theirs.members):
                if source == sink or source in avoid or sink in avoid:
                    continue
                if not fits:
                    if reason is LocalReason.NO_PREFILL:
                        reason = LocalReason.INCOMPATIBLE
                    break
                if self._links.is_usable(source, sink):
                    return ""
                reason = LocalReason.LINK_DOWN
        return reason


def _striped_if_sooner(search: PairSearch, plan: Plan, prefills: list[CandidateSet]) -> Plan:
    request, striping = search.request, Striping(search, plan)
    if striping.is_of_interest():
        try:
            plan, gain = striping.plan(prefills)
        except NotStriped as why:
            request.why_not_striped = str(why)[:MAX_DETAIL]
        else:
            request.forecast = max(request.forecast - gain, 0.0)
            request.unhindered, request.long_wait = 0.0, None
    return plan


def _answering(
    request: Request, prefills: list[CandidateSet], decodes: list[CandidateSet]
) -> list[CandidateSet]:
    """Every engine can answer. Prefill instances do if there are no others, and they take their
    share of the routes that are never split, most of which decode nothing."""
    if request.local_reason == LocalReason.UNSPLIT_ROUTE:
        return decodes + prefills
    return decodes or prefills
