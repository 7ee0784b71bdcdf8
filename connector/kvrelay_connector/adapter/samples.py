"""Gives every sample of an `n > 1` request the KV that one of them has pulled.

vLLM runs each sample as a request of its own, and all of them carry the same ticket. The first to
get blocks pulls the prompt. The others cannot count on the prefix cache: it may be off, and it has
a window or a recurrent state only at a block boundary. So they copy what their cache lacks:

1. When the load settles, its blocks are held. Attention blocks are pinned, since the first sample
   only appends to them. Recurrent states are saved in spare blocks, since it overwrites those.
2. Once the first sample is scheduled, the prefix cache has all of the prompt that it will get.
3. Each other sample gets an asynchronous load, which the workers fill from the held blocks.
4. The hold ends when no sample waits any more, or when it keeps the engine from computing.
"""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.core.sched.output import SchedulerOutput

from kvrelay.v1.types_pb2 import BlockRun
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.messages import Copy
from kvrelay_connector.state.prompt import Prompt

logger = logging.getLogger("vllm.kvrelay")

_SAMPLE_ID = re.compile(r"\d+_")
"""vLLM starts the request id of each of several samples with its index."""
ARRIVAL_SECONDS = 1.0
"""For how long after one sample another may still reach the scheduler. The API server sends them
one after the other, and none of them says how many there are."""


@dataclass(slots=True)
class _Siblings:
    """The samples that share one transfer."""

    transfer_id: str
    prompt: Prompt
    waiting: dict[str, int] = field(default_factory=dict)
    """The samples that have no blocks yet, each with the tokens that its prefix cache last had."""
    more_until: float = 0.0
    """Until this time, more samples may arrive."""
    first: str | None = None
    """The sample that pulls, from when it gets blocks until it is scheduled or has ended."""
    tables: Tables = ()
    """The first sample's blocks, for as long as its load has not settled."""
    held: list[BlockRun] = field(default_factory=list)
    held_tokens: int = 0
    """The `held` blocks have the prompt up to this token."""

    def is_wanted(self, now: float) -> bool:
        return bool(self.waiting) or now < self.more_until


class Samples:
    """The decode legs of one engine, grouped by transfer, and the blocks that are held for them."""

    def __init__(self, pool: BlockPool, groups: Groups) -> None:
        self._pool = pool
        self._groups = groups
        self._by_transfer: dict[str, _Siblings] = {}
        self._by_request: dict[str, _Siblings] = {}
        """Each request from its arrival until vLLM begins to compute it, or it ends."""
        self._copies: list[Copy] = []
        self._stalled_since: float | None = None
        """The start of the current run of steps that hold blocks and get nothing done."""

    @property
    def holding(self) -> bool:
        return any(siblings.held for siblings in self._by_transfer.values())

    def add(self, now: float, request_id: str, transfer_id: str, prompt: Prompt) -> None:
        siblings = self._by_transfer.setdefault(transfer_id, _Siblings(transfer_id, prompt))
        if siblings.prompt == prompt:
            self._by_request[request_id] = siblings
            siblings.waiting[request_id] = 0
            if _SAMPLE_ID.match(request_id):
                siblings.more_until = now + ARRIVAL_SECONDS

    def can_copy(self, request_id: str) -> bool:
        """Whether the request waits for blocks, and its prompt's KV is held."""
        siblings = self._by_request.get(request_id)
        return siblings is not None and bool(siblings.held) and request_id in siblings.waiting

    def match(self, request_id: str, cached_tokens: int) -> int | None:
        """How many tokens past its cached prefix a request can copy, or None to ask again later."""
        if not self.can_copy(request_id):
            return 0
        siblings = self._by_request[request_id]
        if siblings.first is not None:
            return None  # A copy made now would duplicate blocks that the cache is about to share.
        siblings.waiting[request_id] = cached_tokens
        missing = siblings.held_tokens - cached_tokens
        return missing if missing >= self._groups.not_worth_pulling else 0

    def pull_into(self, request_id: str, tables: Tables) -> None:
        """Note the blocks of the sample that pulls, or none if they will not be fit to copy."""
        if siblings := self._by_request.get(request_id):
            del siblings.waiting[request_id]
            siblings.first, siblings.tables = request_id, tables

    def settle(self, now: float, transfer_id: str, tokens: int) -> None:
        """Hold what a load has left, which is the first `tokens` of its prompt."""
        if (siblings := self._by_transfer.get(transfer_id)) is None:
            return
        tables, siblings.tables = siblings.tables, ()
        if not (tokens and tables and siblings.is_wanted(now)):
            return
        runs = self._groups.runs(tables, 0, tokens, tokens)
        states = [run for run in runs if self._groups[run.group].is_state]
        attention = [run for run in runs if not self._groups[run.group].is_state]
        if self._pool.get_num_free_blocks() < len(states):
            logger.warning(
                "Transfer %s: no block is free to save its state, so its other samples compute the "
                "prompt again. Give the engine a larger KV cache",
                transfer_id,
            )
            return
        spares = [
            BlockRun(group=run.group, first_index=run.first_index, block_ids=[block.block_id])
            for run, block in zip(states, self._pool.get_new_blocks(len(states)), strict=True)
        ]
        self._pool.touch(self._blocks(attention))
        siblings.held, siblings.held_tokens = attention + spares, tokens
        if states:
            # The next step is the first that can run the first sample, and it carries this copy.
            self._copies.append(Copy(transfer_id, None, states, spares))

    def copy_into(self, request_id: str, tables: Tables) -> None:
        """The engine has allocated blocks for the last match."""
        siblings = self._by_request[request_id]
        cached, end = siblings.waiting.pop(request_id), siblings.held_tokens
        copies = self._groups.runs(tables, cached, end, end)
        held = {run.group: run for run in siblings.held}
        originals = [_from_index(held[run.group], run.first_index) for run in copies]
        self._copies.append(Copy(siblings.transfer_id, request_id, originals, copies))

    def scheduled(self, request_id: str) -> None:
        """The engine has begun to compute the request, which needs no copy any more."""
        if siblings := self._by_request.pop(request_id, None):
            siblings.waiting.pop(request_id, None)
            if siblings.first == request_id:
                siblings.first = None

    def request_finished(self, request_id: str) -> None:
        if siblings := self._by_request.get(request_id):
            siblings.more_until = 0.0  # It was aborted, and vLLM aborts all samples together.
            self.scheduled(request_id)

    def plan_step(self, now: float, step: SchedulerOutput, patience: float) -> list[Copy]:
        """End the holds that are over, and return the copies that the coming step must make.

        Holds end only here, after the step's blocks are allocated. So a block that is freed now is
        not written until the next step, which runs after this step's copies.
        """
        copies, self._copies = self._copies, []
        in_the_way = self._is_stuck(now, step, patience, copying=bool(copies))
        for siblings in list(self._by_transfer.values()):
            if siblings.held and in_the_way:
                self._release(siblings)
                if siblings.waiting:
                    logger.warning(
                        "Transfer %s: the KV cache has no room for a copy of the prompt, so %d of "
                        "its samples compute it again. Give the engine a larger KV cache",
                        siblings.transfer_id,
                        len(siblings.waiting),
                    )
            elif not (siblings.tables or siblings.is_wanted(now)):
                self._release(siblings)
        return copies

    def _is_stuck(
        self, now: float, step: SchedulerOutput, patience: float, *, copying: bool
    ) -> bool:
        """Whether held blocks may be all that keeps the engine from computing.

        That is so after `patience` seconds of empty steps. It is also so if a step is empty because
        it preempted the last running request, which could otherwise start over again and again.
        """
        if step.total_num_scheduled_tokens or copying or not self.holding:
            self._stalled_since = None
            return False
        if self._stalled_since is None:
            self._stalled_since = now
        return bool(step.preempted_req_ids) or now - self._stalled_since >= patience

    def _release(self, siblings: _Siblings) -> None:
        del self._by_transfer[siblings.transfer_id]
        # They are freed from the end, so that the pool evicts the prefix last.
        self._pool.free_blocks(reversed(self._blocks(siblings.held)))
        siblings.held = []

    def _blocks(self, runs: Sequence[BlockRun]) -> list[KVCacheBlock]:
        return [self._pool.blocks[block_id] for run in runs for block_id in run.block_ids]


def _from_index(run: BlockRun, index: int) -> BlockRun:
    """The part of a run from this position of the block table on."""
    block_ids = run.block_ids[index - run.first_index :]
    return BlockRun(group=run.group, first_index=index, block_ids=block_ids)
