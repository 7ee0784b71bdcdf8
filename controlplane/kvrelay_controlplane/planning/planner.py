"""Where a request runs: on a pair, on one engine, or nowhere for now."""

import itertools
from collections.abc import Collection, Iterator

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.candidates import (
    DECODE,
    PREFILL,
    CandidateSet,
    CandidateSets,
    Load,
    Member,
    Phase,
)
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account, Claim, Ledger
from kvrelay_controlplane.fleet.links import Link, Links
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.planning import costs
from kvrelay_controlplane.planning.costs import Candidate
from kvrelay_controlplane.planning.pair_search import PairSearch, Scorer
from kvrelay_controlplane.planning.plan import OneEngine, Pair, Unplaced
from kvrelay_controlplane.planning.request import Request, Trial


def plain_load(duty: Phase, instance: Instance, account: Account) -> float:
    """Prefill's work grows with the prompts' length, and decode's with their number."""
    return account.blocks if duty is PREFILL else len(account.claims)


def least_loaded(request: Request, duty: Phase, instance: Instance, account: Account) -> float:
    return plain_load(duty, instance, account)


def load_for(strategy: admin.Strategy.ValueType) -> Load:
    return plain_load if strategy == admin.STRATEGY_LEAST_LOADED else costs.expected_load


class Pairer:
    def __init__(
        self,
        context: Context,
        ledger: Ledger,
        pools: CandidateSets,
        index: PrefixIndex,
        links: Links,
        speeds: Speeds,
        score: Scorer | None,
    ) -> None:
        """A `score` takes the place of the policy's strategy, and is asked about everyone."""
        self._context = context
        self._ledger = ledger
        self._pools = pools
        self._index = index
        self._links = links
        self._speeds = speeds
        self._own_scorer = score

    def place(self, request: Request) -> Pair | OneEngine | Unplaced:
        model, avoid = request.model, request.avoid
        prefills = self._pools.doing(PREFILL, model, avoid)
        decodes = self._pools.doing(DECODE, model, avoid)
        if not (prefills or decodes):
            return Unplaced.NO_INSTANCE
        auction = self._auction(request)
        # Every engine can answer, so a prefill instance does when nothing else is left.
        answers = auction.invite(DECODE, decodes or prefills, avoid)
        if not answers:
            return Unplaced.NO_ROOM

        short = request.prompt_tokens < auction.policy.min_remote_tokens
        reason, pair, probe = request.local_reason or ("short_prompt" if short else ""), None, None
        pullers = list(filter(auction.lacks_much, answers))
        if decodes and pullers and not reason:
            probe = auction.probe(prefills, pullers[0])
            pair = auction.pick(auction.invite(PREFILL, prefills, avoid), pullers) or probe
        if not (pair or reason):
            reason = self._obstacle(prefills, decodes, avoid)
        if reason:
            return OneEngine(auction.best_alone(answers), reason)
        # Judged by the best pair, or a costly probe would lose every time and stay due for ever.
        alone = auction.rather_alone(answers, pair)
        return alone or probe or pair or auction.search(prefills, decodes) or Unplaced.NO_ROOM

    def place_trial(
        self, request: Request, trial: Trial, prefill: Instance | None, decode: Instance | None
    ) -> Pair | OneEngine | Unplaced:
        """Use the instances that an operator named, whatever their cost or their link's record."""
        alone = request.local_reason or ("" if trial.prefill else "check")
        ends = [(DECODE, decode)] if alone else [(DECODE, decode), (PREFILL, prefill)]
        auction, bids = self._auction(request), {}
        for duty, instance in ends:
            if not instance or instance.state != INSTANCE_STATE_READY or request.avoid:
                return Unplaced.NO_INSTANCE
            member = Member(instance, self._ledger[instance.id], instance.bit, 0)
            if not member.account.has_room(request.prompt_tokens):
                return Unplaced.NO_ROOM
            (bids[duty],) = auction.bids(duty, [member])
        if alone:
            return OneEngine(bids[DECODE], alone)
        if not (transport := bids[PREFILL].instance.transport_to(bids[DECODE].instance)):
            return Unplaced.NO_INSTANCE
        link, choice = Link(trial.prefill, trial.decode), "named by an operator's check"
        return Pair(bids[PREFILL], bids[DECODE], link, transport, cost=0, choice=choice)

    def replace(
        self, request: Request, duty: Phase, partner: Instance | None, tried: Collection[str]
    ) -> Pair | None:
        """Find another instance for one end of a transfer, while `partner` keeps the other."""
        if partner is None or request.trial:
            return None
        auction, avoid = self._auction(request), {*request.avoid, *tried}
        kept = auction.bids(duty.other, [Member(partner, self._ledger[partner.id], partner.bit, 0)])
        for exhaustive in (auction.exhaustive, True):
            auction.exhaustive = exhaustive
            bids = auction.invite(duty, self._pools.doing(duty, request.model), avoid)
            if pair := auction.pick(bids, kept) if duty is PREFILL else auction.pick(kept, bids):
                return pair
        return None

    def assign(
        self, request: Request, duty: Phase, bid: Candidate, tokens: int, *, computes: bool
    ) -> Claim:
        """Take a bid up, so that the requests which follow see its load and its prefix."""
        instance = bid.instance
        claim = self._ledger.claim(instance.id, tokens, answers=duty is DECODE)
        self._pools.note_turn(duty, instance.id)
        if computes:
            self._ledger.owe(claim, max(0, tokens - bid.cached))
            if instance.bit:
                claim.promise = self._index.promise(instance.bit, request.keys)
        return claim

    def _auction(self, request: Request) -> PairSearch:
        policy, own = self._context.policy, self._own_scorer
        score = own or (least_loaded if policy.strategy == admin.STRATEGY_LEAST_LOADED else None)
        hits = [] if score else self._index.find(request.keys, request.end_tokens)
        return PairSearch(request, policy, hits, self._links, self._speeds, score, own is not None)

    def _obstacle(
        self, prefills: list[CandidateSet], decodes: list[CandidateSet], avoid: Collection[str]
    ) -> str:
        """Why no pair could be made even if every pool were empty, or "" if one could."""
        reason = "no_prefill" if decodes else "no_decode"
        for ours, theirs in itertools.product(prefills, decodes):
            fits = not ours.kind.feeding(theirs.kind).obstacle
            for link in _links_between(ours, theirs, avoid):
                if not fits:
                    reason = "incompatible" if reason == "no_prefill" else reason
                    break
                if self._links.is_usable(link):
                    return ""
                reason = "link_down"
        return reason


def _links_between(
    prefills: CandidateSet, decodes: CandidateSet, avoid: Collection[str]
) -> Iterator[Link]:
    for prefill in prefills.members:
        for decode in decodes.members:
            if prefill != decode and prefill not in avoid and decode not in avoid:
                yield Link(prefill, decode)
