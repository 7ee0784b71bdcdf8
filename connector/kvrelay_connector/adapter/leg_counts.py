"""Counts where the KV of each leg's prompt came from, as vLLM begins to compute the leg."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST, LegCounted, Medium
from kvrelay.v1.types_pb2 import TokenCounts
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_core.engine_config import PrefixKeys, Ticket
from kvrelay_core.timing import duration


@dataclass(slots=True)
class _Leg:
    request: Request
    lease_id: str
    lends: bool
    held: int
    """The longest prefix of its prompt that some engine held, in this engine's whole blocks."""
    medium: Medium.ValueType
    """The slowest tier that a load would read, as the control plane was told."""
    pulls: bool = False
    copies: bool = False
    tier_seconds: float = 0.0
    """How long it has waited for a tier's lookups and loads, but for the current wait."""
    waiting_since: float | None = None


class LegCounts:
    """The legs that have not been scheduled yet. What a preemption costs later is not counted."""

    def __init__(self, block_size: int, cached_keys: CachedKeys) -> None:
        self._block_size = block_size
        self._cached_keys = cached_keys
        self._legs: dict[str, _Leg] = {}

    def add(self, request: Request, ticket: Ticket | None, prefix: PrefixKeys | None) -> None:
        lease_id, lends = (ticket.lease_id, ticket.cached_only) if ticket else ("", False)
        length = request.num_prompt_tokens
        held = prefix.tokens_held * length // prefix.prompt_tokens if prefix and not lends else 0
        held = min(held, length - 1) // self._block_size * self._block_size
        keys = prefix.keys if prefix and self._cached_keys.tiers else ()
        medium = MEDIUM_DISK if MEDIUM_DISK in map(self._cached_keys.medium, keys) else MEDIUM_HOST
        self._legs[request.request_id] = _Leg(request, lease_id, lends, held, medium)

    def reserved(self, request_id: str, *, copies: bool) -> None:
        """The leg pulls, or else it `copies` what another sample of its request has pulled."""
        if leg := self._legs.get(request_id):
            leg.pulls, leg.copies = not copies, copies

    def waits_for_tier(self, request_id: str) -> None:
        if (leg := self._legs.get(request_id)) and leg.waiting_since is None:
            leg.waiting_since = time.monotonic()

    def tier_answered(self, *request_ids: str) -> None:
        for leg in filter(None, map(self._legs.get, request_ids)):
            if leg.waiting_since is not None:
                leg.tier_seconds += time.monotonic() - leg.waiting_since
                leg.waiting_since = None

    def forget(self, request_id: str) -> None:
        self._legs.pop(request_id, None)

    def count(self, step: SchedulerOutput) -> Iterator[LegCounted]:
        """A lender's leg is counted only if it has loaded from a tier."""
        for new in step.scheduled_new_reqs:
            if leg := self._legs.pop(new.req_id, None):
                tokens = _counts(leg, new.num_computed_tokens)
                counted = LegCounted(lease_id=leg.lease_id, tokens=tokens)
                if tokens.loaded:
                    counted.load_medium = leg.medium
                    counted.load_time.CopyFrom(duration(leg.tier_seconds))
                if tokens.loaded or not leg.lends:
                    yield counted


def _counts(leg: _Leg, start: int) -> TokenCounts:
    """`start` is the first token that the engine computes."""
    stats = leg.request.prefill_stats
    found = min(stats.num_local_cached_tokens, start) if stats and not leg.copies else start
    return TokenCounts(
        found=found,
        loaded=0 if leg.pulls else start - found,
        pulled=start - found if leg.pulls else 0,
        computed=leg.request.num_prompt_tokens - start,
        wasted=max(0, leg.held - start),
    )
