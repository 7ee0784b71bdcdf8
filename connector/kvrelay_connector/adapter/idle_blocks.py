"""Estimates how long the block pool's contents have gone unused.

vLLM evicts whatever has gone unused for longest, but only within one engine. The control plane
compares these times between engines, so that the whole cluster evicts in that order.

vLLM keeps no such times, and a pool can have a million blocks. So an evenly spread sample of blocks
is looked at, with each heartbeat and whenever a request ends.
"""

import math

from vllm.v1.core.block_pool import BlockPool

_SAMPLES, _PARTS = 256, 16


class IdleBlocks:
    """Both the engine's thread and the sidecar link's call this. It only reads the pool."""

    def __init__(self, pool: BlockPool) -> None:
        blocks = [block for block in pool.blocks if block is not pool.null_block]
        count = min(_SAMPLES, len(blocks))
        self._sample = [blocks[number * len(blocks) // count] for number in range(count)]
        self._last_used = [-math.inf] * count

    def note_use(self, now: float) -> None:
        """Call this before a request's blocks are freed."""
        for number, block in enumerate(self._sample):
            if block.ref_cnt:
                self._last_used[number] = now

    def seconds(self, now: float) -> list[float]:
        """The value of `Holdings.idle_seconds`."""
        self.note_use(now)
        times = sorted(
            last_used if block.ref_cnt or block.block_hash is not None else -math.inf
            for block, last_used in zip(self._sample, self._last_used, strict=True)
        )
        middles = ((2 * part + 1) * len(times) // (2 * _PARTS) for part in range(_PARTS))
        return [max(0.0, now - times[middle]) for middle in middles]
