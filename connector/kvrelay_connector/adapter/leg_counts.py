"""Counts where the KV of each leg's prompt came from, as vLLM begins to compute the leg."""

from collections.abc import Iterator
from dataclasses import dataclass

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay.v1.connector_pb2 import LegCounted
from kvrelay.v1.types_pb2 import TokenCounts
from kvrelay_core.engine_config import PrefixKeys


@dataclass(slots=True)
class _Leg:
    request: Request
    lease_id: str
    held: int
    """The longest prefix of its prompt that some engine held, in this engine's whole blocks."""
    pulls: bool = False
    copies: bool = False


class LegCounts:
    """The legs that have not been scheduled yet. What a preemption costs later is not counted."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._legs: dict[str, _Leg] = {}

    def add(self, request: Request, lease_id: str, prefix: PrefixKeys | None) -> None:
        length = request.num_prompt_tokens
        held = prefix.tokens_held * length // prefix.prompt_tokens if prefix else 0
        held = min(held, length - 1) // self._block_size * self._block_size
        self._legs[request.request_id] = _Leg(request, lease_id, held)

    def reserved(self, request_id: str, *, copies: bool) -> None:
        """The leg pulls, or else it `copies` what another sample of its request has pulled."""
        if leg := self._legs.get(request_id):
            leg.pulls, leg.copies = not copies, copies

    def forget(self, request_id: str) -> None:
        self._legs.pop(request_id, None)

    def count(self, step: SchedulerOutput) -> Iterator[LegCounted]:
        for new in step.scheduled_new_reqs:
            if leg := self._legs.pop(new.req_id, None):
                yield LegCounted(
                    lease_id=leg.lease_id, tokens=_counts(leg, new.num_computed_tokens)
                )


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
