"""One request's choice: filter the instances, score those left, and pick the best.

A pool filters, by handing over a shortlist. Each instance on it makes a bid, by the formulas in
costs.py. The cheapest pair with a usable link wins, unless a decode instance does better alone.
"""

import itertools
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

from kvrelay.v1.types_pb2 import OVERLAP_NONE
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, CandidateSet, Member, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.links import Link, Links
from kvrelay_controlplane.fleet.prefix_index import Hits, tokens_held
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.planning import costs
from kvrelay_controlplane.planning.costs import Candidate
from kvrelay_controlplane.planning.plan import OneEngine, Pair, explain_cost, explain_load
from kvrelay_controlplane.planning.request import Request

_CHEAPEST = attrgetter("cost", "turn")
_SCATTER = 2_654_435_761


class Scorer(Protocol):
    def __call__(
        self, request: Request, duty: Phase, instance: Instance, account: Account
    ) -> float:
        """The cost of giving this duty to this instance. The lowest wins."""


@dataclass(slots=True)
class PairSearch:
    request: Request
    policy: Policy
    hits: Hits
    links: Links
    speeds: Speeds
    score: Scorer | None
    """If there is one, it takes the place of all that is predicted."""
    exhaustive: bool
    """Whether everyone bids, and not just a shortlist."""

    # Filter and score.

    def invite(
        self, duty: Phase, pools: list[CandidateSet], avoid: Collection[str]
    ) -> list[Candidate]:
        """Bids from those with room for the prompt, cheapest first."""
        tokens, draw = self.request.prompt_tokens, self.request.order * _SCATTER
        members: list[Member] = []
        for pool in pools:
            if self.exhaustive:
                members += pool.with_room(tokens, avoid)
            else:
                members += pool.shortlist(tokens, self.hits, avoid, draw)
        return self.bids(duty, members)

    def bids(self, duty: Phase, members: Iterable[Member]) -> list[Candidate]:
        tokens, bids = self.request.prompt_tokens, []
        make = costs.prefill_bid if duty is PREFILL else costs.decode_bid
        for member in members:
            instance, cached = member.instance, tokens_held(self.hits, member.bit)
            speed = self.speeds.tokens_per_second(instance.model) / instance.pace
            bids.append(bid := make(member, tokens, cached if cached < tokens else tokens, speed))
            if self.score:
                bid.cost = self.score(self.request, duty, instance, member.account)
        bids.sort(key=_CHEAPEST)
        return bids

    # Pick a pair.

    def pick(
        self, prefills: list[Candidate], decodes: list[Candidate], why: str = ""
    ) -> Pair | None:
        best, least_extra = None, 0.0 if self.score else costs.HANDOFF_SECONDS
        for decode in decodes:
            for prefill in prefills:
                if best and prefill.cost + decode.cost + least_extra >= best.cost:
                    break
                pair = self._pair(prefill, decode)
                if pair and not (best and best.cost <= pair.cost):
                    best = pair
        if best and self.score:
            explain_load(best, why or "least loaded", len(prefills), len(decodes))
        elif best:
            explain_cost(best, why or "lowest cost")
        return best

    def probe(self, prefills: list[CandidateSet], decode: Candidate) -> Pair | None:
        """Ordinary choices may never come round to a link that has been out of use."""
        tokens, avoid = self.request.prompt_tokens, self.request.avoid
        if not (due := self.links.awaiting_probe(decode.instance.id)):
            return None
        members = (pool.members.get(name) for pool in prefills for name in due if name not in avoid)
        roomy = (member for member in members if member and member.account.has_room(tokens))
        return self.pick(self.bids(PREFILL, roomy), [decode], "a probe of their link")

    def search(self, prefills: list[CandidateSet], decodes: list[CandidateSet]) -> Pair | None:
        """Any pair at all, for when links that are down have spoilt the shortlists."""
        tokens, avoid = self.request.prompt_tokens, self.request.avoid
        for ours, theirs in itertools.product(prefills, decodes):
            fits = not ours.kind.feeding(theirs.kind).obstacle
            if not (fits and any(ours.with_room(tokens, avoid))):
                continue
            for decode in theirs.with_room(tokens, avoid):
                offers = self.bids(PREFILL, ours.with_room(tokens, avoid))
                if pair := self.pick(offers, self.bids(DECODE, [decode])):
                    return pair
        return None

    def _pair(self, prefill: Candidate, decode: Candidate) -> Pair | None:
        p, d = prefill.instance, decode.instance
        link, transport, cost = Link(p.id, d.id), p.transport_to(d), prefill.cost + decode.cost
        if p is d or not transport or not self.links.is_usable(link):
            return None
        if self.score:
            return Pair(prefill, decode, link, transport, cost)
        wire, bandwidth = self.speeds.wire(
            p.model, link, self.request.prompt_tokens - decode.cached
        )
        exposed = costs.exposed(prefill, wire, overlapped=self.policy.overlap != OVERLAP_NONE)
        return Pair(prefill, decode, link, transport, cost + exposed, exposed, bandwidth)

    # Pick one engine.

    def lacks_much(self, decode: Candidate) -> bool:
        """Below `min_remote_tokens`, the operator has said that a stall does not matter."""
        return self.request.prompt_tokens - decode.cached >= self.policy.min_remote_tokens

    def best_alone(self, decodes: list[Candidate]) -> Candidate:
        if self.score:
            return decodes[0]
        return min(decodes, key=lambda b: (costs.alone(b, stalls=self.lacks_much(b)), b.turn))

    def rather_alone(self, decodes: list[Candidate], pair: Pair | None) -> OneEngine | None:
        """A queue for prefill, or a full pool there, is no reason to stall anybody's stream."""
        if self.score or not self.policy.min_remote_tokens:
            return None
        best, best_cost = None, pair.cost if pair else math.inf
        for bid in decodes:
            stalls = self.lacks_much(bid)
            cost = costs.alone(bid, stalls=stalls)
            if stalls and not pair:
                continue
            if stalls and pair and bid.account.streams:
                cost += pair.prefill.wait
            if pair and not stalls:
                # Only the threshold kept it out of the pairs. Were it to lose for being slower than
                # the prefill instance, another would pull the whole history to save a few tokens.
                cost = min(cost, bid.cost + pair.prefill.cost)
            if cost < best_cost:
                reason = "faster_alone" if stalls else "cached_on_decode"
                best, best_cost = OneEngine(bid, reason), cost
        return best
