"""The scheduler's dealings with its siblings, the connectors of host and disk tiers.

vLLM lets one connector load a request, so a request takes its KV either from a tier or from another
engine. A pull brings everything past the pool's cached prefix, and so it wins, unless the tier has
so nearly all of it that the rest is not worth pulling. The load then ends empty.
"""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from vllm.distributed import kv_events
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.v1.request import Request

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST
from kvrelay_connector.adapter.scheduler import ConnectorScheduler
from kvrelay_connector.state.tier_contents import digest_of

logger = logging.getLogger("vllm.kvrelay")

OURS = 0
"""The index of kvrelay's connector among a `MultiConnector`'s children."""


class Offer(NamedTuple):
    """That the connector of this index can load so many tokens past a request's cached prefix."""

    loader: int
    tokens: int


class Tiers:
    """Its methods run on the engine's thread."""

    def __init__(
        self,
        scheduler: ConnectorScheduler,
        pull: Callable[[Request, int], int | None],
        siblings: Sequence[KVConnectorBase_V1],
    ) -> None:
        """`pull` says how many tokens past a cached prefix a request pulls from another engine."""
        self._scheduler = scheduler
        self._pull = pull
        self._siblings = siblings
        self._compared: set[str] = set()
        """The requests whose tiers have answered at least once."""
        self._warned: set[int] = set()
        scheduler.lending.in_lower_tiers = self._tokens_offered

    def choose(self, request: Request, cached_tokens: int) -> Offer | None:
        """Who is to load what for a waiting request, or None to ask again later."""
        request_id, loads = request.request_id, self._scheduler.transfers.loads
        pull = self._pull(request, cached_tokens)
        # A lookup walks the whole prompt, so it is not repeated while a load waits for its source.
        if pull is None and (request_id in self._compared or not loads.expects(request_id)):
            return None
        if (offer := self._best_offer(request, cached_tokens)) is None:
            return None
        self._compared.add(request_id)
        if self._scheduler.lending.falls_short(request_id, cached_tokens + offer.tokens):
            return None
        if loads.compare_with_tier(request_id, cached_tokens + offer.tokens):
            pull = self._pull(request, cached_tokens)
        if pull is None:
            return None
        offer = Offer(OURS, pull) if pull else offer
        is_admitted = self._scheduler.admits(request, cached_tokens, offer.tokens)
        return offer if is_admitted else None

    def forget(self, request_id: str) -> None:
        self._compared.discard(request_id)

    def follow(self, events: Iterable[kv_events.KVCacheEvent]) -> None:
        """Keep the engine's prefix keys in step with what the siblings have stored and removed."""
        cached_keys = self._scheduler.cached_keys
        changed: list[int] = []
        for event in events:
            if isinstance(event, kv_events.AllBlocksCleared):
                changed += cached_keys.tiers.clear()
            elif (
                isinstance(event, kv_events.BlockStored | kv_events.BlockRemoved)
                and event.medium != kv_events.MEDIUM_GPU
            ):
                medium = MEDIUM_HOST if event.medium == kv_events.MEDIUM_CPU else MEDIUM_DISK
                digests = [digest_of(content) for content in event.block_hashes]
                if isinstance(event, kv_events.BlockStored):
                    changed += cached_keys.tiers.store(medium, event.group_idx, digests)
                else:
                    cached_keys.tiers.remove(medium, event.group_idx, digests)
                    changed += digests
        # Only now, since one batch can remove a block from host memory and then store it on disk.
        cached_keys.review_tiers(changed)

    def _tokens_offered(self, request: Request, cached_tokens: int) -> int | None:
        offer = self._best_offer(request, cached_tokens)
        return None if offer is None else offer.tokens

    def _best_offer(self, request: Request, cached_tokens: int) -> Offer | None:
        """None if a sibling does not know yet, as while it fetches from disk into host memory."""
        best = Offer(OURS, 0)
        for index, sibling in enumerate(self._siblings, OURS + 1):
            tokens, is_async = sibling.get_num_new_matched_tokens(request, cached_tokens)
            if tokens is None:
                self._scheduler.counts.waits_for_tier(request.request_id)
                return None
            if tokens and not is_async:
                self._decline(index, sibling)
            elif tokens > best.tokens:
                best = Offer(index, tokens)
        self._scheduler.counts.tier_answered(request.request_id)
        return best

    def _decline(self, index: int, sibling: KVConnectorBase_V1) -> None:
        """Those of vLLM's own connectors that load in this way are refused at start-up."""
        if index not in self._warned:
            self._warned.add(index)
            logger.warning(
                "%s offers to load KV during the forward pass, when kvrelay may already be sending "
                "those blocks to another engine. Such loads are declined",
                type(sibling).__name__,
            )
