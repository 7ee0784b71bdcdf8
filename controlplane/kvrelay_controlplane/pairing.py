"""Where a request runs: filter the instances, score those left, and pick the best.

A pool filters, by handing over a shortlist. Each instance on it makes a bid, by the formulas in
costs.py. What is picked here is the cheapest pair that has a usable link, unless a decode
instance does better alone.
"""

import itertools
from collections.abc import Collection, Iterator
from operator import attrgetter
from typing import Protocol

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane import costs
from kvrelay_controlplane.choices import OneEngine, Pair, Unplaced, explain_cost, explain_load
from kvrelay_controlplane.context import Context
from kvrelay_controlplane.costs import Bid
from kvrelay_controlplane.instance import Instance
from kvrelay_controlplane.ledger import Account, Claim, Ledger
from kvrelay_controlplane.links import Link, Links
from kvrelay_controlplane.pools import Job, Load, Member, Pool, Pools
from kvrelay_controlplane.prefixes import Hits, PrefixIndex, tokens_held
from kvrelay_controlplane.request import Request
from kvrelay_controlplane.speeds import Speeds

_PREFILL, _DECODE = Job.PREFILL, Job.DECODE
_CHEAPEST = attrgetter("cost", "turn")
_SCATTER = 2_654_435_761


class Scorer(Protocol):
    def __call__(self, request: Request, job: Job, instance: Instance, account: Account) -> float:
        """The cost of giving this job to this instance. The lowest wins."""


def plain_load(job: Job, instance: Instance, account: Account) -> float:
    """Prefill's work grows with the prompts' length, and decode's with their number."""
    return account.blocks if job is _PREFILL else len(account.claims)


def least_loaded(request: Request, job: Job, instance: Instance, account: Account) -> float:
    return plain_load(job, instance, account)


def load_for(strategy: admin.Strategy.ValueType) -> Load:
    return plain_load if strategy == admin.STRATEGY_LEAST_LOADED else costs.expected_load


class Pairer:
    def __init__(
        self,
        context: Context,
        ledger: Ledger,
        pools: Pools,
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
        prefills, decodes = self._open_to(request, _PREFILL), self._open_to(request, _DECODE)
        if not (prefills or decodes):
            return Unplaced.NO_INSTANCE
        least = self._context.policy.min_remote_tokens
        reason = request.local_reason or ("short_prompt" if request.prompt_tokens < least else "")
        reason = reason or self._obstacle(request, prefills, decodes)
        hits = self._hits(request)
        # Every engine can answer, so a prefill instance does when nothing else is left.
        answers = self._bids(request, _DECODE, decodes or prefills, hits, request.avoid)
        if not answers:
            return Unplaced.NO_ROOM
        if reason:
            return OneEngine(self._best_alone(request, answers)[1], reason)
        weighs = least and not self._scorer
        far = [b for b in answers if request.prompt_tokens - b.cached >= least or not weighs]
        pair = self._pick(
            request, self._bids(request, _PREFILL, prefills, hits, request.avoid), far
        )
        if pair is None and len(far) == len(answers):
            pair = self._search(request, prefills, decodes, hits)
        if weighs and (alone := self._rather_alone(request, answers, pair)):
            return alone
        return pair or Unplaced.NO_ROOM

    def replace(
        self, request: Request, job: Job, partner: Instance | None, tried: Collection[str]
    ) -> Pair | None:
        """Find another instance for one end of a transfer, while `partner` keeps the other."""
        if partner is None or partner.kind is None:
            return None
        hits, avoid = self._hits(request), {*request.avoid, *tried, partner.id}
        member = Member(partner, self._ledger[partner.id], partner.bit, turn=0)
        kept = [self._bid(request, _DECODE if job is _PREFILL else _PREFILL, member, hits)]
        if job is _DECODE:  # The prompt is already in its queue.
            kept[0].wait = max(0.0, kept[0].wait - kept[0].compute)
        pools = self._pools.doing(job, request.model)
        for everyone in (False, True):
            bids = self._bids(request, job, pools, hits, avoid, everyone=everyone)
            if pair := self._pick(request, *((bids, kept) if job is _PREFILL else (kept, bids))):
                return pair
        return None

    def assign(self, request: Request, job: Job, bid: Bid, tokens: int, *, computes: bool) -> Claim:
        """Take a bid up, so that the requests which follow see its load and its prefix."""
        instance = bid.instance
        claim = self._ledger.claim(instance.id, tokens, answers=job is _DECODE)
        self._pools.note_turn(job, instance.id)
        if computes:
            self._ledger.owe(claim, max(0, tokens - bid.cached))
            if instance.bit:
                claim.promise = self._index.promise(instance.bit, request.keys)
        return claim

    @property
    def _scorer(self) -> Scorer | None:
        by_load = self._context.policy.strategy == admin.STRATEGY_LEAST_LOADED
        return self._own_scorer or (least_loaded if by_load else None)

    # Filter.

    def _open_to(self, request: Request, job: Job) -> list[Pool]:
        pools = self._pools.doing(job, request.model)
        return [p for p in pools if p.has_others_than(request.avoid)] if request.avoid else pools

    def _obstacle(self, request: Request, prefills: list[Pool], decodes: list[Pool]) -> str:
        """Why no pair could be made even if every pool were empty, or "" if one could."""
        reason = "no_prefill" if decodes else "no_decode"
        for ours, theirs in itertools.product(prefills, decodes):
            fits = not ours.kind.feeding(theirs.kind).obstacle
            for link in _links_between(ours, theirs, request.avoid):
                if not fits:
                    reason = "incompatible" if reason == "no_prefill" else reason
                    break
                if self._links.is_usable(link):
                    return ""
                reason = "link_down"
        return reason

    # Score.

    def _hits(self, request: Request) -> Hits:
        return [] if self._scorer else self._index.find(request.keys, request.end_tokens)

    def _bids(
        self,
        request: Request,
        job: Job,
        pools: list[Pool],
        hits: Hits,
        avoid: Collection[str],
        *,
        everyone: bool = False,
    ) -> list[Bid]:
        """From those with room for the prompt, cheapest first."""
        members: list[Member] = []
        for pool in pools:
            if everyone or self._own_scorer:
                members += pool.with_room(request.prompt_tokens, avoid)
            else:
                draw = request.order * _SCATTER
                members += pool.shortlist(request.prompt_tokens, hits, avoid, draw)
        return sorted([self._bid(request, job, member, hits) for member in members], key=_CHEAPEST)

    def _bid(self, request: Request, job: Job, member: Member, hits: Hits) -> Bid:
        instance, tokens = member.instance, request.prompt_tokens
        speed = self._speeds.tokens_per_second(instance.model) / instance.pace
        cached = min(tokens, tokens_held(hits, member.bit)) if hits else 0
        make = costs.prefill_bid if job is _PREFILL else costs.decode_bid
        bid = make(member, tokens, cached, speed)
        if score := self._scorer:
            bid.cost = score(request, job, instance, member.account)
        return bid

    # Pick.

    def _pick(self, request: Request, prefills: list[Bid], decodes: list[Bid]) -> Pair | None:
        # Rotation alone may never come round to a given link, so a due probe goes first.
        probe = self._probe(request, decodes[0]) if prefills and decodes else None
        pair = probe or self._cheapest(request, prefills, decodes)
        why = "a probe of their link" if probe else ""
        if pair and self._scorer:
            explain_load(pair, why or "least loaded", len(prefills), len(decodes))
        elif pair:
            explain_cost(pair, why or "lowest cost")
        return pair

    def _cheapest(self, request: Request, prefills: list[Bid], decodes: list[Bid]) -> Pair | None:
        best, floor = None, 0.0 if self._scorer else costs.HANDOFF_SECONDS
        for decode in decodes:
            for prefill in prefills:
                if best and prefill.cost + decode.cost + floor >= best.cost:
                    break
                pair = self._pair(request, prefill, decode)
                if pair and not (best and best.cost <= pair.cost):
                    best = pair
        return best

    def _pair(self, request: Request, prefill: Bid, decode: Bid) -> Pair | None:
        p, d = prefill.instance, decode.instance
        transport = p.transport_to(d)
        if p is d or not transport or not self._links.is_usable(Link(p.id, d.id)):
            return None
        if self._scorer:
            return Pair(prefill, decode, transport, prefill.cost + decode.cost)
        wire, bandwidth = self._speeds.wire(p, d, request.prompt_tokens - decode.cached)
        overlapped = self._context.policy.overlap != types.OVERLAP_NONE
        exposed = costs.exposed(prefill, wire, overlapped=overlapped)
        cost = prefill.cost + decode.cost + exposed
        return Pair(prefill, decode, transport, cost, exposed, bandwidth)

    def _probe(self, request: Request, decode: Bid) -> Pair | None:
        if request.transfer_id:  # One that has already failed once needs a link that works.
            return None
        for name in self._links.awaiting_probe(decode.instance.id):
            for pool in self._pools.doing(_PREFILL, request.model):
                member = pool.members.get(name) if name not in request.avoid else None
                if member and member.account.has_room(request.prompt_tokens):
                    prefill = self._bid(request, _PREFILL, member, self._hits(request))
                    if pair := self._pair(request, prefill, decode):
                        return pair
        return None

    def _search(
        self, request: Request, prefills: list[Pool], decodes: list[Pool], hits: Hits
    ) -> Pair | None:
        """Look past the shortlists, for when links that are down or full pools have spoilt them."""
        tokens, avoid = request.prompt_tokens, request.avoid
        for ours, theirs in itertools.product(prefills, decodes):
            if ours.kind.feeding(theirs.kind).obstacle:
                continue
            for p in ours.with_room(tokens, avoid):
                prefill, d = self._bid(request, _PREFILL, p, hits), None
                for d in theirs.with_room(tokens, avoid):
                    if pair := self._pick(
                        request, [prefill], [self._bid(request, _DECODE, d, hits)]
                    ):
                        return pair
                if d is None:
                    break
        return None

    def _best_alone(self, request: Request, bids: list[Bid]) -> tuple[float, Bid]:
        """Below `min_remote_tokens`, the operator has said that a stall does not matter."""
        if self._scorer:
            return bids[0].cost, bids[0]
        long_from = request.prompt_tokens - self._context.policy.min_remote_tokens
        offers = [(costs.alone(bid, stalls=bid.cached <= long_from), bid) for bid in bids]
        return min(offers, key=lambda offer: (offer[0], offer[1].turn))

    def _rather_alone(
        self, request: Request, decodes: list[Bid], pair: Pair | None
    ) -> OneEngine | None:
        """A prefill instance's queue, or its full pool, is no reason to stall anybody's stream."""
        long_from = request.prompt_tokens - self._context.policy.min_remote_tokens
        best, best_cost = None, pair.cost if pair else float("inf")
        for bid in decodes:
            stalls = bid.cached <= long_from
            if stalls and not pair:
                continue
            cost = costs.alone(bid, stalls=stalls)
            if stalls and pair and bid.account.streams:
                cost += pair.prefill.wait
            if cost < best_cost:
                best, best_cost = (
                    OneEngine(bid, "faster_alone" if stalls else "cached_on_decode"),
                    cost,
                )
        return best


def _links_between(prefills: Pool, decodes: Pool, avoid: Collection[str]) -> Iterator[Link]:
    for prefill in prefills.members:
        for decode in decodes.members:
            if prefill != decode and prefill not in avoid and decode not in avoid:
                yield Link(prefill, decode)
