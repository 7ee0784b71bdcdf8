"""Finds the blocks from which another engine could resume a prompt that this one has cached."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import BlockHash

from kvrelay.v1.types_pb2 import BlockRun
from kvrelay_connector.layout.groups import Groups


class CachedPrefix(NamedTuple):
    tokens: int
    runs: list[BlockRun]
    """What each group needs in order to go on from `tokens`: all blocks, a window or a state."""


def longest_cached(
    pool: BlockPool, groups: Groups, hashes: Sequence[BlockHash], most: int, step: int
) -> CachedPrefix:
    """The longest prefix to resume from, of at most `most` tokens and a multiple of `step`.

    `hashes` are vLLM's own, so they cover the request's cache salt and adapter. `step` must be a
    multiple of every group's block size. Unlike vLLM's lookup, this one can meet the block size of
    another engine, and it moves nothing in the eviction queue.
    """

    def cached(group: int, indices: range) -> list[int]:
        """The ids of the blocks at these positions of a table, up to the first that is missing."""
        per_block, found = groups[group].block_size // pool.hash_block_size, []
        for index in indices:
            if not (blocks := pool.get_cached_block(hashes[(index + 1) * per_block - 1], [group])):
                break
            found.append(blocks[0].block_id)
        return found

    most = min(most, len(hashes) * pool.hash_block_size) if pool.enable_caching else 0
    whole_tables = {}
    for number, group in enumerate(groups):
        if group.keeps_all:
            whole_tables[number] = cached(number, range(most // group.block_size))
            most = len(whole_tables[number]) * group.block_size

    # A window or a state is cached only at some points, so try each from the last to the first.
    for end in range(most - most % step, 0, -step):
        needs = {number: groups[number].needed(0, end, end) for number in groups.cacheable}
        ids = {n: cached(n, needed) for n, needed in needs.items() if n not in whole_tables}
        if all(len(ids[number]) == len(needs[number]) for number in ids):
            ids |= {number: table[: len(needs[number])] for number, table in whole_tables.items()}
            runs = [BlockRun(group=n, first_index=needs[n].start, block_ids=ids[n]) for n in needs]
            return CachedPrefix(end, runs)
    return CachedPrefix(0, [])
