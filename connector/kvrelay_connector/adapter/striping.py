"""Has vLLM compute stripes, which `state/stripes.py` explains, and keeps its prefix cache right.

vLLM enters a block in its prefix cache as soon as it has scheduled the block's computation, and it
does the same with the blocks of a synchronous load. So they are taken out again at once, and put
back when the load has its receipt.

vLLM is not told of a synchronous load that fails. It would compute the whole prefix in the same
blocks, for a leg whose leases have ended and whose token nobody uses.
"""

import secrets
from collections import deque
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvrelay_connector.adapter.layers import has_draft_cache
from kvrelay_connector.adapter.pacing import Pacing, tokens_in_a_step
from kvrelay_connector.adapter.prefixes import Prefixes
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.engine_transfers import EngineTransfers


def obstacle_to_stripes(vllm: VllmConfig, groups: Groups, has_hooks: bool, has_tier: bool) -> str:
    """Why the engine can compute no stripe, or "" if it can."""
    parallel = vllm.parallel_config
    obstacles = {
        "its model has windows or states": not groups.keeps_prefix,
        "its draft model's KV is ready only after a step": has_draft_cache(vllm),
        "vLLM calls no connector before some of its layers": not has_hooks,
        "its prefix cache is off": not vllm.cache_config.enable_prefix_caching,
        "chunked prefill is off": not vllm.scheduler_config.enable_chunked_prefill,
        "its lower tier would store KV that has no receipt": has_tier,
        "its pipeline stages overlap its steps already": parallel.pipeline_parallel_size > 1,
        "its wait would stall the other data-parallel ranks": parallel.data_parallel_size > 1,
    }
    return next((obstacle for obstacle, applies in obstacles.items() if applies), "")


@dataclass(slots=True)
class _Uncached:
    """What is needed to enter an unconfirmed leg's blocks in the prefix cache."""

    request: Request
    transfer_id: str
    block_ids: list[int]
    hashes: list[BlockHash]
    first_index: int
    """The blocks before this were cached already, and have stayed so."""
    keys: deque[tuple[int, bytes]]
    was_planned: bool = False
    """Whether the workers got the load with the leg's own step. A fault could delay it."""


class Striping:
    """Its methods run on the engine's thread."""

    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        transfers: EngineTransfers,
        prefixes: Prefixes,
        pacing: Pacing,
    ) -> None:
        self._pool = pool
        self._block_size = block_size
        self._transfers, self._stripes = transfers, transfers.stripes
        self._prefixes = prefixes
        self._pacing = pacing
        self._uncached: _Uncached | None = None

    def admits(self, request_id: str, tokens_to_load: int) -> bool:
        self._stripes.decline_if_longer(request_id, tokens_in_a_step(self._pacing.config))
        is_idle = request_id in self._stripes and not self._pacing.running()
        return self._stripes.admits(request_id, tokens_to_load, is_idle=is_idle)

    def prepare_step(self, step: SchedulerOutput) -> None:
        """Give way to any other request that this step does not finish."""
        for request in self._pacing.running() if self._stripes.hold_the_engine else ():
            name = request.request_id
            computed = request.num_computed_tokens + step.num_scheduled_tokens.get(name, 0)
            lingers = request.max_tokens > 1 or computed < request.num_prompt_tokens
            if lingers and name not in self._stripes:
                self._stripes.give_way()
                return

    def reserve(self, request: Request, tables: Tables) -> None:
        """vLLM has allocated these blocks for a leg and its synchronous load, and cached them."""
        transfer_id, cached = self._transfers.loads.start_of(request.request_id)
        first, hashes = cached // self._block_size, [*request.block_hashes]
        self._pool.evict_blocks(set(tables[0][first:]))
        # Should vLLM cache more of the leg in a later step, no request will ever find that.
        request.block_hashes[:] = [BlockHash(secrets.token_bytes(32)) for _ in hashes]
        keys = self._prefixes.take_uncached(request.request_id)
        self._uncached = _Uncached(request, transfer_id, [*tables[0]], hashes, first, keys)
        patience = self._transfers.timings.silence_timeout
        self._stripes.reserve(request.request_id, tables, patience)

    def step_planned(self, step: SchedulerOutput) -> None:
        if (leg := self._uncached) and leg.request.request_id in step.num_scheduled_tokens:
            leg.was_planned = True

    def load_ended(self, transfer_id: str, *, is_right: bool) -> None:
        if not (leg := self._uncached) or leg.transfer_id != transfer_id:
            return
        self._uncached, is_right = None, is_right and leg.was_planned
        try:
            if is_right:
                self._cache(leg)
        finally:
            self._stripes.settle(is_right=is_right)

    def _cache(self, leg: _Uncached) -> None:
        leg.request.block_hashes[:] = leg.hashes
        blocks = min(leg.request.num_prompt_tokens // self._block_size, len(leg.block_ids))
        self._pool.cache_full_blocks(
            request=leg.request,
            blocks=[self._pool.blocks[block_id] for block_id in leg.block_ids],
            num_cached_blocks=leg.first_index,
            num_full_blocks=blocks,
            block_size=self._block_size,
            kv_cache_group_id=0,
        )
        self._prefixes.hold(leg.keys)
