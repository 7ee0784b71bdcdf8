"""Plans, which say on which instances a request runs.

A *plan* is a chain of *legs*. Each leg is the request as one engine gets it, and the last leg
answers the client. Between two neighbouring legs there is a transfer: the earlier leg is its
*source*, and the later one its *sink*. The planner makes plans of one leg or of two.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from kvrelay.v1.admin_pb2 import Forecast
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account, Claim


@dataclass(slots=True)
class Candidate:
    """An instance that is being considered for one leg, with what is predicted of it there."""

    instance: Instance
    account: Account
    turn: int = 0
    """Of candidates with equal costs, the one with the lowest turn wins."""
    cached: int = 0
    """How many of the prompt's tokens it has cached. 0 if the strategy ignores caches."""
    speed: float = 0.0
    """The prompt tokens that it computes per second."""
    wait: float = 0.0
    """Seconds until it has computed the prompts that it already has."""
    compute: float = 0.0
    """Seconds that it would take to compute the part of this prompt that it has not cached."""
    cost: float = 0.0
    """The strategy's score, in the strategy's own unit. Lower is better."""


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
        return cls((Leg(candidate.instance, candidate, tokens),), reason)

    @classmethod
    def pair(
        cls, source: Candidate, sink: Candidate, tokens: int, choice: str, cost: float = 0.0
    ) -> Self:
        """The source computes the whole prompt, and the sink pulls it and answers."""
        p, d = source.instance, sink.instance
        legs = Leg(p, source, tokens), Leg(d, sink, tokens, p.transport_to(d), choice)
        return cls(legs, "", cost)


class Unplaced(Enum):
    """Why a request has no plan."""

    NO_ROOM = auto()
    """The block pools are too full for it, so it can wait."""
    NO_INSTANCE = auto()
    """No ready instance could serve it, so it is refused."""
