"""Puts a recurrent model's checkpoint in the prefix cache of both ends of a transfer.

A recurrent state sums up every token so far, so a later request can resume only where a state was
saved. vLLM saves one for each prompt, at its last block boundary: the checkpoint. The state that a
sink needs in order to answer lies past that boundary, and is overwritten as it answers.
With that state alone, the engine would compute a chat's whole history again on the next turn.

So the checkpoint travels too. The source finds it in its prefix cache, and the sink receives it in
spare blocks, which enter its own prefix cache once the load has settled.
This is only ever a saving: without a checkpoint, or room for one, a transfer is still complete.
"""

from dataclasses import dataclass, field

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from kvrelay.v1.types_pb2 import BlockRun
from kvrelay_connector.layout.groups import Groups, Tables
from kvrelay_connector.state.messages import Checkpoint, Settled


@dataclass(slots=True)
class _Awaited:
    """Blocks that a sink has set aside for a checkpoint that is on its way."""

    request: Request
    checkpoint: Checkpoint
    arrived: list[bool] = field(default_factory=list)
    """For each rank that has settled, whether it received the checkpoint."""


class Checkpoints:
    """Finds checkpoints in a source's block pool, and makes room for them in a sink's.

    In each method, `end_token` is where the request's transfer ends.
    """

    def __init__(self, pool: BlockPool, groups: Groups, ranks: int) -> None:
        self._pool = pool
        self._groups = groups
        self._ranks = ranks
        self._awaited: dict[str, _Awaited] = {}

    # On the source.

    def find(self, request: Request, end_token: int) -> Checkpoint | None:
        """The request's checkpoint, if it is cached or the step just scheduled computes it."""
        position = self._position(end_token)
        hashes = position // self._pool.hash_block_size
        if not 0 < hashes <= len(request.block_hashes):
            return None
        content = request.block_hashes[hashes - 1]
        blocks = self._pool.get_cached_block(content, self._groups.recurrent)
        return self._describe(position, blocks) if blocks else None

    def keep_final_state(self, request: Request, end_token: int, tables: Tables) -> None:
        """Cache the states and windows at the end of a source's leg, if that ends a block.

        The next turn resumes there, because the client's prompt is one token longer than the leg.
        vLLM 0.32 knows only the leg, and would keep the state or window of a block earlier.
        """
        is_hashed = end_token <= len(request.block_hashes) * self._pool.hash_block_size
        if (
            self._pool.enable_caching
            and is_hashed
            and not end_token % self._groups.cache_granularity
        ):
            for run in self._groups.runs(tables, 0, end_token, end_token):
                if (group := self._groups[run.group]).cacheable and not group.keeps_all:
                    self._cache(request, run)

    # On the sink.

    def reserve(self, request: Request, end_token: int) -> Checkpoint | None:
        """Take blocks to pull the checkpoint into, if it is wanted and there is room."""
        position, needed = self._position(end_token), len(self._groups.recurrent)
        if position in (0, end_token):
            return None  # vLLM itself caches a loaded state that lies on the boundary.
        if cached := self.find(request, end_token):
            # The sink has this checkpoint already. Move it to the end of the eviction queue.
            self._pool.touch(self._blocks(cached))
            self._pool.free_blocks(self._blocks(cached))
            return None
        if self._pool.get_num_free_blocks() < needed:
            return None
        checkpoint = self._describe(position, self._pool.get_new_blocks(needed))
        self._awaited[request.request_id] = _Awaited(request, checkpoint)
        return checkpoint

    def settle(self, settled: Settled) -> None:
        """Give the blocks back once no rank can write to them, cached if every rank filled them."""
        if awaited := self._awaited.get(settled.request_id):
            awaited.arrived.append(settled.has_checkpoint)
            if len(awaited.arrived) == self._ranks:
                del self._awaited[settled.request_id]
                for run in awaited.checkpoint.blocks if all(awaited.arrived) else ():
                    self._cache(awaited.request, run)
                self._pool.free_blocks(self._blocks(awaited.checkpoint))

    def _position(self, end_token: int) -> int:
        return self._groups.checkpoint(end_token) if self._pool.enable_caching else 0

    def _describe(self, position: int, blocks: list[KVCacheBlock]) -> Checkpoint:
        runs = [
            BlockRun(
                group=group,
                first_index=position // self._groups[group].block_size - 1,
                block_ids=[block.block_id],
            )
            for group, block in zip(self._groups.recurrent, blocks, strict=True)
        ]
        return Checkpoint(position, runs)

    def _blocks(self, checkpoint: Checkpoint) -> list[KVCacheBlock]:
        return [self._pool.blocks[run.block_ids[0]] for run in checkpoint.blocks]

    def _cache(self, request: Request, run: BlockRun) -> None:
        """Enter each block in the prefix cache, unless its content is there already."""
        pool, size = self._pool, self._groups[run.group].block_size
        for index, block_id in enumerate(run.block_ids, run.first_index):
            content = request.block_hashes[(index + 1) * size // pool.hash_block_size - 1]
            if not pool.get_cached_block(content, [run.group]):
                pool.cache_full_blocks(
                    request=request,
                    blocks=[pool.null_block] * index + [pool.blocks[block_id]],
                    num_cached_blocks=index,
                    num_full_blocks=index + 1,
                    block_size=size,
                    kv_cache_group_id=run.group,
                )
