"""Finds the engines whose caches a request could borrow from, and predicts what that would take."""

import itertools
from dataclasses import dataclass, replace

from kvrelay_controlplane.fleet.candidates import MAX_SCANNED
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.prefix_index import Hits, PrefixIndex
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.fleet.tiers import NO_LOAD, Tiers
from kvrelay_controlplane.planning.plan import Candidate, Loan
from kvrelay_controlplane.planning.request import Request

MAX_LENDERS = 4
"""How many of the engines that hold most of a prompt are considered as its lender."""
LOAN_SECONDS = 0.04
"""What a loan takes besides the wire: one more leg, and a step or two of each engine."""
STEP_TOKENS = 2048
"""A loan skips its lender's queue, but waits for the current step, of about this many tokens."""


@dataclass(slots=True)
class Loans:
    """Any engine may lend, whatever its role, and also while it drains."""

    _registry: Registry
    _ledger: Ledger
    _index: PrefixIndex
    _links: Links
    _speeds: Speeds
    _tiers: Tiers

    def lenders(self, request: Request, hits: Hits, draw: int) -> list[Candidate]:
        """`hits` must leave promises out, since a lender does not wait for its cache to fill."""
        holders = (
            (name, tokens) for tokens, mask in hits for name in self._index.holders(mask, draw)
        )
        if request.holder:
            holders = ((name, request.prompt_tokens) for name in (request.holder,))
        found = []
        for name, held in itertools.islice(holders, MAX_SCANNED):
            instance, tokens = self._registry.get(name), min(held, request.prompt_tokens)
            if instance and self._can_lend(instance, request):
                account = self._ledger[name]
                speed = self._speeds.tokens_per_second(instance.model)
                load = self._tiers.load(instance, request.keys, request.end_tokens, tokens)
                # A lender that has to load from a lower tier goes through its engine's queue.
                queued = account.pending_tokens
                wait = (queued if load.tokens else min(queued, STEP_TOKENS)) / speed + load.seconds
                found.append(Candidate(instance, account, cached=tokens, speed=speed, wait=wait))
                if len(found) == MAX_LENDERS:
                    break
        return found

    def borrowing(
        self, request: Request, borrower: Candidate, lenders: list[Candidate]
    ) -> Candidate | None:
        """The borrower with its best loan, if it has any. It must pass `could_borrow`."""
        sink, found, least = borrower.instance, borrower.found, _least_loan(request, borrower)
        loans = []
        for lender in lenders:
            source = lender.instance
            if lender.cached >= least and self._is_linked(source, sink):
                wire, _ = self._speeds.wire(source, sink, lender.cached - found)
                loans.append(Loan(lender, found, LOAN_SECONDS + lender.wait + wire))
        if not loans:
            return None
        loan = min(loans, key=lambda loan: loan.seconds - loan.tokens / borrower.speed)
        cached = loan.lender.cached
        compute = (request.prompt_tokens - cached) / borrower.speed
        return replace(borrower, cached=cached, compute=compute, loan=loan, load=NO_LOAD)

    def _can_lend(self, instance: Instance, request: Request) -> bool:
        """Pins take room that admission may have promised to a load, unless none can come. A lender
        may pin the whole prompt, since it may have more cached than the index knows."""
        return bool(
            instance.takes_loans
            and instance.working_incarnation
            and not instance.rest
            and instance.id not in request.avoid
            and self._registry.serves(instance.id, request.model)
            and (instance.is_draining or self._ledger[instance.id].has_room(request.prompt_tokens))
        )

    def _is_linked(self, source: Instance, sink: Instance) -> bool:
        """A link that is down is usable when its probe is due, and a loan may be that probe."""
        usable = source is not sink and self._links.is_usable(source.id, sink.id)
        return usable and bool(source.transport_to(sink))


def could_borrow(request: Request, borrower: Candidate, hits: Hits) -> bool:
    """Whether it takes loans, and some engine holds enough more of the prompt than it does."""
    longest = hits[0][0] if hits else 0
    return borrower.instance.takes_loans and longest >= _least_loan(request, borrower)


def _least_loan(request: Request, borrower: Candidate) -> int:
    """The shortest prefix that is worth a loan.

    A move always borrows, because the index may know only the start of its prompt.
    """
    return 0 if request.holder else borrower.cached + borrower.instance.block_size + 1
