"""Follows vLLM's prefix cache, step by step, to keep `CachedKeys` up to date."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_connector.state.tier_contents import TierContents
from kvrelay_core.engine_config import PrefixKeys

_NEAR_CHECKPOINT = 7 / 8
"""A recurrent model reports only the keys that end after this fraction of its checkpoint, or else
the last one before it. A prompt that shares less has no state to resume from. A chat's next turn
still finds a key, since gateways cut all prompts at the same eight places in each doubling."""


class Prefixes:
    """Matches each request's prefix keys with vLLM's block hashes, and holds each key from the step
    that caches its block."""

    def __init__(self, pool: BlockPool, groups: Groups) -> None:
        tiers = TierContents(groups.cacheable, needs_all_groups=bool(groups.recurrent))
        find = self._find_checkpoint if groups.recurrent else self._find
        self.cached_keys = CachedKeys(find, tiers)
        self._pool = pool
        self._block_size = groups.cache_granularity
        self._groups = groups
        self._uncached: dict[str, deque[tuple[int, bytes]]] = {}
        """Each request's keys that are not held yet, with the hashes of their blocks."""

    def add(self, request: Request, prefix: PrefixKeys) -> None:
        checkpoint = self._groups.checkpoint(request.num_prompt_tokens - 1)
        pieces, last_end = deque[tuple[int, bytes]](), 0
        for key, estimate in zip(prefix.keys, prefix.end_tokens, strict=False):
            end = estimate * request.num_prompt_tokens // prefix.prompt_tokens
            end = max(-(-end // self._block_size), 1) * self._block_size
            if self._groups.recurrent:
                # Blocks are of no use without a state to resume from, and a prompt leaves only one.
                if end > checkpoint:
                    break
                if last_end < checkpoint * _NEAR_CHECKPOINT:
                    pieces.clear()
                last_end, end = end, checkpoint
            hashes = end // self._pool.hash_block_size
            if hashes > len(request.block_hashes):
                break  # vLLM caches no partial block.
            pieces.append((key, request.block_hashes[hashes - 1]))
        if pieces:
            self._uncached[request.request_id] = pieces

    def allocated(self, tables: Iterable[Sequence[int]]) -> None:
        """Note that vLLM has allocated these blocks, which may have evicted their content."""
        self.cached_keys.review(itertools.chain.from_iterable(tables))

    def take_uncached(self, request_id: str) -> deque[tuple[int, bytes]]:
        """The keys of a request whose blocks are cached only after it has finished, for `hold`."""
        return self._uncached.pop(request_id, deque())

    def hold(self, pieces: deque[tuple[int, bytes]]) -> None:
        """Hold the leading keys whose blocks are cached, and take them off `pieces`."""
        while pieces and self.cached_keys.hold(*pieces[0]):
            pieces.popleft()

    def observe(self, step: SchedulerOutput) -> None:
        for new in step.scheduled_new_reqs:
            self.allocated(new.block_ids)
        for tables in filter(None, step.scheduled_cached_reqs.new_block_ids):
            self.allocated(tables)
        for request_id in self._uncached.keys() & step.num_scheduled_tokens.keys():
            self.hold(pieces := self._uncached[request_id])
            if not pieces:
                del self._uncached[request_id]
        for request_id in step.finished_req_ids:
            self._uncached.pop(request_id, None)

    def _find(self, content: bytes) -> int | None:
        for group in range(len(self._groups)):
            if blocks := self._pool.get_cached_block(BlockHash(content), [group]):
                return blocks[0].block_id
        return None

    def _find_checkpoint(self, content: bytes) -> int | None:
        """The state's block, if every group has the content cached. vLLM evicts the state first, so
        that is the block to watch."""
        groups = self._groups.cacheable
        blocks = self._pool.get_cached_block(BlockHash(content), groups)
        return blocks[groups.index(self._groups.recurrent[0])].block_id if blocks else None
