"""Remembers the prompts that this engine has lately answered, together with their answers.

That serves two ends. A gateway works out an answer's prefix keys only once the answer is complete,
and they are then tied to its blocks. And a draining instance moves its cache to other engines by
sending them these conversations as requests, since a transfer needs the prompt at both ends.
"""

import sys
import threading
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.request import Request

from kvrelay.v1.connector_pb2 import AnswerKeys, Conversation
from kvrelay_connector.adapter.cached_prefix import longest_cached
from kvrelay_connector.adapter.requests import is_plain_text
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_connector.state.tier_contents import digest_of
from kvrelay_core.engine_config import PrefixKeys

_POOLS_REMEMBERED = 4
"""Conversations are kept up to this many times the block pool's tokens. They can share blocks, so
the pool may well cache more than its size of them. What a host tier has stored comes on top."""
_TEMPLATE_TOKENS = 8
"""A chat template may spell a prompt's last few tokens differently once an answer follows them."""


@dataclass(eq=False, slots=True)
class _Entry:
    prompt_key: int
    prompt_tokens: int
    adapter: str
    cache_salt: str
    key_ends: dict[int, int]
    hashes: list[BlockHash]
    """The request's own list, which grows with its answer."""
    last_prompt_hash: BlockHash
    """Every later turn of the conversation has this among its hashes. So has any other that begins
    alike up to there, as with a short question after a long system prompt."""
    token_ids: Sequence[int] = ()
    finished: float = 0.0


class Conversations:
    """The engine's thread adds and finishes requests, and the sidecar link's thread asks."""

    def __init__(self, pool: BlockPool, groups: Groups, cached_keys: CachedKeys) -> None:
        self._pool = pool
        self._groups = groups
        self._cached_keys = cached_keys
        self._room = _POOLS_REMEMBERED * len(pool.blocks) * groups.cache_granularity
        """How many more tokens `_finished` may hold."""
        self._running: dict[str, _Entry] = {}
        self._finished: dict[_Entry, None] = {}
        """An ordered set, the oldest first."""
        self._by_hash: dict[BlockHash, _Entry] = {}
        """The latest finished entry that has each `last_prompt_hash`."""
        self._by_key: dict[int, _Entry] = {}
        """The latest entry, running or finished, that has each `prompt_key`."""
        self._lock = threading.Lock()

    def add(self, request: Request, prefix: PrefixKeys) -> None:
        """Follow a request that the engine is to answer. It replaces its own earlier turns."""
        if not (prefix.keys and request.block_hashes and is_plain_text(request)):
            return
        length, lora = request.num_prompt_tokens, request.lora_request
        ends = (end * length // prefix.prompt_tokens for end in prefix.end_tokens)
        entry = _Entry(
            prompt_key=prefix.keys[-1],
            prompt_tokens=length,
            adapter=lora.lora_name if lora else "",
            cache_salt=request.cache_salt or "",
            key_ends=dict(zip(prefix.keys, ends, strict=False)),
            hashes=request.block_hashes,
            last_prompt_hash=request.block_hashes[-1],
        )
        with self._lock:
            self._drop_earlier_turns(request, request.block_hashes)
            self._running[request.request_id] = self._by_key[entry.prompt_key] = entry

    def finish(self, now: float, request: Request) -> None:
        with self._lock:
            if (entry := self._running.pop(request.request_id, None)) is None:
                return
            entry.token_ids, entry.finished = array("I", request._all_token_ids), now
            self._drop_earlier_turns(request, [entry.last_prompt_hash])
            self._finished[entry] = None
            self._by_hash[entry.last_prompt_hash] = self._by_key[entry.prompt_key] = entry
            self._room -= len(entry.token_ids)
            while self._room + self._host_tokens() < 0:
                self._drop(next(iter(self._finished)))

    def hold_answer(self, answer: AnswerKeys) -> None:
        """Tie the keys to the answer's last cached block, which is the first that vLLM evicts.

        By default vLLM keeps no window or state within an answer, and the keys are then denied.
        """
        entry = self._by_key.get(answer.prompt_key)
        if entry and (end := self._cached_end(entry)) > entry.prompt_tokens:
            for key in answer.keys:
                self._cached_keys.hold(key, entry.hashes[end // self._pool.hash_block_size - 1])
                entry.key_ends[key] = end
        for key in answer.keys:
            self._cached_keys.deny(key)

    def take_latest(self, since: float) -> Conversation:
        """The latest conversation that is still cached, or an empty one. Each is given once."""
        while entry := self._take_latest(since):
            if ends := self._cached_ends(entry):
                return Conversation(
                    adapter=entry.adapter,
                    cache_salt=entry.cache_salt,
                    token_ids=entry.token_ids,
                    cached_ends=ends,
                    keys=entry.key_ends.keys(),
                    key_ends=entry.key_ends.values(),
                )
        return Conversation()

    def _take_latest(self, since: float) -> _Entry | None:
        with self._lock:
            entry = next(reversed(self._finished), None)
            return self._drop(entry) if entry and entry.finished >= since else None

    def _cached_ends(self, entry: _Entry) -> list[int]:
        """A chat template may not give the answer back token for token. The next turn then resumes
        at the prompt's end, for which windows and states need blocks of their own."""
        ends = {self._held_end(entry)}
        if not self._groups.can_rewind:
            ends.add(self._held_end(entry, most=entry.prompt_tokens))
        return sorted(ends - {0})

    def _held_end(self, entry: _Entry, most: int = sys.maxsize) -> int:
        """Like `_cached_end`, but it also counts the lower tiers, from which a lender can load."""
        in_pool, tiers = self._cached_end(entry, most), self._cached_keys.tiers
        step, per_hash = self._groups.cache_granularity, self._pool.hash_block_size
        most = min(most, len(entry.hashes) * per_hash) if tiers else 0
        for end in range(most - most % step, in_pool, -step):
            if tiers.medium(digest_of(entry.hashes[end // per_hash - 1])):
                return end
        return in_pool

    def _host_tokens(self) -> int:
        return self._cached_keys.tiers.host_blocks * self._groups.cache_granularity

    def _cached_end(self, entry: _Entry, most: int = sys.maxsize) -> int:
        step = self._groups.cache_granularity
        return longest_cached(self._pool, self._groups, entry.hashes, most, step).tokens

    def _drop_earlier_turns(self, request: Request, hashes: Sequence[BlockHash]) -> None:
        for entry in [self._by_hash[shared] for shared in self._by_hash.keys() & hashes]:
            unhashed = entry.prompt_tokens % self._pool.hash_block_size
            tail = slice(entry.prompt_tokens - unhashed, entry.prompt_tokens - _TEMPLATE_TOKENS)
            if list(entry.token_ids[tail]) == list(request._all_token_ids[tail]):
                self._drop(entry)

    def _drop(self, entry: _Entry) -> _Entry:
        del self._finished[entry]
        self._room += len(entry.token_ids)
        if self._by_hash.get(entry.last_prompt_hash) is entry:
            del self._by_hash[entry.last_prompt_hash]
        if self._by_key.get(entry.prompt_key) is entry:
            del self._by_key[entry.prompt_key]
        return entry
