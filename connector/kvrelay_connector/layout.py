"""Where a block's bytes are. Pure arithmetic on strides."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, slots=True)
class Layout:
    """One layer's blocks: each is one or more equal runs of bytes, in memory order."""

    block_stride: int
    run_offsets: tuple[int, ...]
    run_size: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], item_size: int, blocks: int) -> Self:
        """Describe a tensor whose first axis counts kernel blocks, which may be a fraction of
        the scheduler's `blocks`. Strides are in items, as torch gives them."""
        split, remainder = divmod(shape[0], blocks)
        if remainder or not split:
            raise ValueError(f"a cache of shape {tuple(shape)} does not hold {blocks} blocks")
        byte_strides = [stride * item_size for stride in strides]
        run_size = item_size
        gaps: list[range] = []
        for stride, size in sorted(zip(byte_strides, [split, *shape[1:]], strict=True)):
            if stride == run_size:
                run_size *= size
            elif size > 1:
                gaps.append(range(0, stride * size, stride))
        offsets = sorted(map(sum, itertools.product(*gaps)))
        return cls(byte_strides[0] * split, tuple(offsets), run_size)

    def ranges(self, block_ids: Iterable[int]) -> list[slice]:
        """The blocks' bytes, block after block, with neighbouring runs joined."""
        ranges: list[slice] = []
        for block_id in block_ids:
            for offset in self.run_offsets:
                start = block_id * self.block_stride + offset
                stop = start + self.run_size
                if ranges and ranges[-1].stop == start:
                    start = ranges.pop().start
                ranges.append(slice(start, stop))
        return ranges


@dataclass(frozen=True, slots=True)
class LayerMemory:
    data: memoryview
    """The bytes from this layer's first block on."""
    layout: Layout


KvMemory = Sequence[LayerMemory]
"""A worker's KV cache, in the order in which the model computes its layers."""


def segments_by_layer(memory: KvMemory, block_ids: Sequence[int]) -> Iterator[list[memoryview]]:
    """Views of these blocks in each layer. Layers with one layout share the arithmetic."""
    ranges = functools.cache(lambda layout: layout.ranges(block_ids))
    for layer in memory:
        yield [layer.data[span] for span in ranges(layer.layout)]
