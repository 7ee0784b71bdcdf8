"""Plans, which say on which instances a request runs.

A *plan* is a chain of *legs*. Each leg is the request as one engine gets it, and the last leg
answers the client. Between two neighbouring legs there is a transfer: the earlier leg is its
*source*, and the later one its *sink*.

One engine computes the prompt: a prefill instance (P), or the instance that answers (D). If a third
holds more of the prompt than that engine does, the chain may begin with a *loan*, whose source is
the *lender*. A lender offers what it has cached and computes nothing. So there are four shapes:

    D        P -> D        lender -> D        lender -> P -> D

In the last, the lender is often D itself, which holds the history of the chat that it answers. In
P -> D, P may compute only the prompt's *head*, and leave its *tail* to D. And several
engines may take P's place, with a leg for each *stripe* of the prompt: see `striping.py`.
"""

from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account, Claim
from kvrelay_controlplane.fleet.tiers import NO_LOAD, TierLoad
from kvrelay_core.step_times import StepTimes
from kvrelay_core.stripes import Stripe


@dataclass(frozen=True, slots=True)
class Loan:
    """A longer prefix that a candidate could pull from another engine's cache."""

    lender: "Candidate"
    found: int
    """What the borrower has in its block pool. It pulls from there up to `lender.cached`."""
    seconds: float
    """The predicted time until it has done so. None of that overlaps with its own computing."""

    @property
    def tokens(self) -> int:
        return self.lender.cached - self.found


@dataclass(slots=True)
class Candidate:
    """An instance that is being considered for one leg, with what is predicted of it there."""

    instance: Instance
    account: Account
    turn: int = 0
    """Of candidates with equal costs, the one with the lowest turn wins."""
    cached: int = 0
    """How many of the prompt's tokens it has cached, or would have after its `loan`. 0 if the
    strategy ignores caches."""
    speed: float = 0.0
    """The prompt tokens that it computes per second."""
    wait: float = 0.0
    """Seconds until it has computed the prompts that it already has."""
    compute: float = 0.0
    """Seconds that it would take to compute the part of this prompt that it has not cached."""
    cost: float = 0.0
    """The strategy's score, in the strategy's own unit. Lower is better."""
    loan: Loan | None = None
    load: TierLoad = NO_LOAD
    """The part of `cached` that is only in a lower tier. An engine that pulls cannot also load, so
    it pulls this part too."""
    has_tier: bool = False
    """Whether a lower tier keeps what its block pool evicts, so that an eviction loses nothing."""

    @property
    def found(self) -> int:
        """How many of the prompt's tokens it has in its block pool, before any loan or load."""
        return self.loan.found if self.loan else self.cached - self.load.tokens

    @property
    def fetching(self) -> float:
        """The seconds that it takes to borrow or to load the rest of `cached`."""
        return self.loan.seconds if self.loan else self.load.seconds

    @property
    def step_times(self) -> StepTimes:
        """As its engine has measured them, or else as they follow from `speed`."""
        return self.instance.step_times or StepTimes(per_token=1 / self.speed)


@dataclass(slots=True)
class Leg:
    """The part of a request that runs on one instance."""

    instance: Instance
    candidate: Candidate
    """What was predicted of the instance when it was chosen."""
    end_token: int
    """How much of the prompt's KV this leg ends up holding. A source's transfer ends here, and for
    the last leg this is the prompt's length. It is an estimate until an engine has counted."""
    claim: Claim = field(init=False)
    """Set by `Planner.claim`, so that a plan which is only considered takes no room."""

    # Only a sink has these. They describe the transfer from the leg before it.
    transport: str = ""
    choice: str = ""
    """Why that transfer is between these two instances, in words for an operator."""
    forecast: Forecast | None = None

    # Only a source has these.
    tail_tokens: int = 0
    cached_only: bool = False
    alignment: int = 0
    """A loan, a head or a stripe must end at a multiple of this, its sink's block size."""
    stripe: Stripe | None = None
    """The stripe that it computes or, for a lender, the stripe within which its loan must end."""
    saves: float = 0.0
    """The seconds that its sink would otherwise take to compute the lent tokens."""

    def leave_tail(self, tokens: int, alignment: int) -> None:
        if tokens:
            self.tail_tokens, self.alignment = tokens, alignment
            self.end_token -= tokens


@dataclass(slots=True)
class Plan:
    """A request's legs in chain order. The last one answers."""

    legs: tuple[Leg, ...]
    local_reason: str = ""
    """Why there is only one leg: a `LocalReason`, or a newer gateway's own word. Else empty."""
    cost: float = 0.0
    """The strategy's score for a plan with a transfer."""

    @classmethod
    def local(cls, candidate: Candidate, tokens: int, reason: str) -> Self:
        """The candidate computes the prompt and answers. `reason` is dropped if it has a loan."""
        return cls(_computing(candidate, tokens), "" if candidate.loan else reason)

    @classmethod
    def pair(
        cls, source: Candidate, sink: Candidate, tokens: int, choice: str, cost: float = 0.0
    ) -> Self:
        """The source computes the whole prompt, and the sink pulls it and answers."""
        p, d = source.instance, sink.instance
        legs = *_computing(source, tokens), Leg(d, sink, tokens, p.transport_to(d), choice)
        return cls(legs, "", cost)

    @classmethod
    def striped(
        cls, turns: list[tuple[Candidate, Stripe]], sink: Candidate, tokens: int, choice: str
    ) -> Self:
        """Each of `turns` computes its stripe, and the sink pulls from the last and answers."""
        legs: list[Leg] = []
        for candidate, stripe in turns:
            block_size = candidate.instance.block_size
            span = stripe.span(tokens, block_size)
            if stripe.index:
                candidate = replace(candidate, cached=span.start, loan=None)
            own = _computing(candidate, span.stop)
            for leg in own:
                leg.stripe, leg.alignment = stripe, block_size
            if legs:
                own[0].transport = legs[-1].instance.transport_to(candidate.instance)
                own[0].choice = f"stripe {stripe.index + 1} of {stripe.count} is computed there"
            legs += own
        transport = legs[-1].instance.transport_to(sink.instance)
        return cls((*legs, Leg(sink.instance, sink, tokens, transport, choice)))


def _computing(candidate: Candidate, tokens: int) -> tuple[Leg, ...]:
    """The leg that computes the prompt, after that of its lender if it has one."""
    leg = Leg(candidate.instance, candidate, tokens)
    if (loan := candidate.loan) is None:
        return (leg,)
    lender = Leg(loan.lender.instance, loan.lender, loan.lender.cached, cached_only=True)
    lender.alignment, lender.saves = leg.instance.block_size, loan.tokens / candidate.speed
    leg.transport = lender.instance.transport_to(leg.instance)
    leg.choice = (
        f"a loan: {lender.instance.id} (tokens cached {lender.end_token}) and {leg.instance.id} "
        f"(tokens cached {loan.found}), expected to take {round(1000 * loan.seconds)} ms"
    )
    return lender, leg


class Unplaced(Enum):
    """Why a request has no plan."""

    NO_ROOM = auto()
    """The block pools are too full for it, so it can wait."""
    HELD = auto()
    """The engines have enough to do, so it waits for its tenant's turn: see `backlogs.py`."""
    TOO_LATE = auto()
    """It would miss its first token objective behind other requests, so it is refused."""
    NO_INSTANCE = auto()
    """No ready instance could serve it, so it is refused."""
