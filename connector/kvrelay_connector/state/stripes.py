"""An engine's part in striped prompts.

A striped prompt is a chain of legs that take turns on a ring of engines. Each leg computes one
stripe in one step, a layer behind the leg before it, from which it loads whatever it lacks:

    engine A   |-- stripe 0 --|-- stripe 2 --|
    engine B    |-- stripe 1 --|-- stripe 3 --|
    decode       |-- 0 and 1 ---|-- 2 and 3 ---|    pulled from B, as in any transfer

Such a load is *synchronous*: the engine's thread waits for each layer. So the step computes from KV
that is *unconfirmed*, since a receipt comes only after the last layer. Until it has come on every
rank, the leg's blocks stay out of the prefix cache, and its readers get bytes but no receipt. If it
never comes, the leases that the step has fed are ended. The leg's one token is never used.

A load begins only once its source's step has been scheduled. So every wait is for a step that was
scheduled earlier, and however many prompts are striped at once, their waits cannot form a circle.

A stripe has its step to itself, so that no stream waits with it. Requests that come after the
stripes queue behind them, as behind any long prompt. If one gets in first, or by way of a load, the
engine *declines* its stripes, and another engine computes the rest of the prompt alone.
"""

from dataclasses import dataclass

from kvrelay.v1.types_pb2 import FAILURE_REASON_NOT_TRANSFERABLE
from kvrelay_connector.layout.groups import Tables
from kvrelay_connector.state.leases import BlockPinner, Leases
from kvrelay_connector.state.loads import Loads
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.stripes import Stripe


@dataclass(slots=True)
class _Leg:
    stripe: Stripe
    prompt: Prompt
    span: range
    has_begun: bool = False
    is_declined: bool = False
    """If so, it only waits for its gateway to hang up."""


class Stripes:
    """The stripes' legs on one engine, by request id. At most one is unconfirmed at a time."""

    def __init__(self, pool: BlockPinner, leases: Leases, loads: Loads) -> None:
        self._pool = pool
        self._leases = leases
        self._loads = loads
        self._legs: dict[str, _Leg] = {}
        self._unconfirmed: list[int] = []
        """The blocks of a leg whose synchronous load has yet to end. They are pinned, since vLLM
        frees them after the step, when the load may still be writing to them."""

    @property
    def hold_the_engine(self) -> bool:
        return not all(leg.is_declined for leg in self._legs.values())

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._legs

    def add(self, request_id: str, stripe: Stripe, prompt: Prompt, span: range) -> None:
        """The leg has been admitted, and is to compute `span`, unless that is empty."""
        self._legs[request_id] = _Leg(stripe, prompt, span)
        self._leases.end_early(request_id, span.stop)
        if span.start:
            self._loads.make_synchronous(request_id, span.start)
        if not span:
            self._decline(request_id, "it cannot cut the prompt into so many stripes")

    def forget(self, request_id: str) -> None:
        self._legs.pop(request_id, None)

    def decline_if_longer(self, request_id: str, step_tokens: int) -> None:
        """A leg with a synchronous load must fit one step."""
        if (
            self._loads.is_synchronous(request_id)
            and len(self._legs[request_id].span) > step_tokens
        ):
            self._decline(request_id, f"its steps hold only {step_tokens} tokens")

    def admits(self, request_id: str, tokens_to_load: int, *, is_idle: bool) -> bool:
        """Whether a waiting request may begin. One that only begins to load takes no step."""
        only_loads = bool(tokens_to_load) and not self._loads.is_synchronous(request_id)
        if (leg := self._legs.get(request_id)) is None:
            return only_loads or not self.hold_the_engine
        # Once the last stripe here is confirmed, this one finds it in the prefix cache.
        return not leg.is_declined and (only_loads or (is_idle and not self._unconfirmed))

    def give_way(self) -> None:
        """Another request will keep the engine busy, so decline the stripes that have not begun."""
        for request_id, leg in self._legs.items():
            if not leg.has_begun:
                self._decline(request_id, "it has begun on another request")

    def reserve(self, request_id: str, tables: Tables, patience: float) -> None:
        """The engine has allocated these blocks for both the leg's load and its stripe."""
        self._unconfirmed = [*tables[0]]
        self._pool.pin(self._unconfirmed)
        self._loads.reserve(request_id, tables, patience=patience)

    def announce(self, request_id: str, computed: int, tables: Tables, step_tokens: int) -> None:
        """Announce a leg's step under its own lease, and under that of its prompt's last stripe if
        that is also here. So the engine that answers pulls each stripe as it is computed."""
        scheduled = self._legs[request_id]
        scheduled.has_begun = True
        for fed in self._leases.growing_requests:
            leg = self._legs.get(fed)
            if leg is scheduled or (leg and leg.stripe.is_last and leg.prompt == scheduled.prompt):
                if self._loads.is_synchronous(request_id):
                    self._leases.doubt(fed)
                self._leases.announce(fed, computed, tables, step_tokens)

    def settle(self, *, is_right: bool) -> None:
        """The synchronous load has ended on every rank. Cache its blocks first, if it is right."""
        self._leases.resolve_doubts(is_right=is_right)
        self._pool.unpin(self._unconfirmed[::-1])
        self._unconfirmed = []

    def _decline(self, request_id: str, why: str) -> None:
        self._legs[request_id].is_declined = True
        why = f"the engine declined its stripe, because {why},"
        self._leases.cut_short(request_id, why, FAILURE_REASON_NOT_TRANSFERABLE)
