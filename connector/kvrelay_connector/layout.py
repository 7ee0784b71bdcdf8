"""Where the bytes of some blocks are. Pure arithmetic on strides.

vLLM shows each layer's cache as `[kernel block, head, row, content]`, with strides that differ
from layout to layout. Two ranks whose caches differ in strides, heads and block size can still
agree on a stream of bytes: each takes a `Slice` of its own cache, which names heads and tokens
and the order in which they travel. `routes` makes such pairs of slices, and this module turns
one into offsets. Offsets serve a socket, a one-sided read and a gather on a GPU alike.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.kv_pb2 import Read


@dataclass(frozen=True, slots=True)
class Selection:
    """A part of one rank's cache: slices, and the blocks that hold their tokens."""

    blocks: Sequence[types.BlockRun]
    slices: Sequence[types.Slice]

    @classmethod
    def of(cls, read: Read) -> Self:
        """What a read takes from its source."""
        return cls(read.chunk.blocks, read.slices)


@dataclass(frozen=True, eq=False)
class Ranges:
    """Byte ranges of one length, in the order in which they travel."""

    starts: list[int]
    length: int

    @functools.cached_property
    def joined(self) -> list[slice]:
        """The same bytes in as few ranges as can be."""
        joined: list[slice] = []
        length, previous_stop = self.length, None
        for start in self.starts:
            first = joined.pop().start if start == previous_stop else start
            previous_stop = start + length
            joined.append(slice(first, previous_stop))
        return joined


class LayerRanges(NamedTuple):
    """One layer's part of a selection. Layers that are laid out alike share their `ranges`."""

    layer: int
    allocation: int
    offset: int
    """Where in that allocation the ranges count from."""
    ranges: Ranges

    @property
    def size(self) -> int:
        return len(self.ranges.starts) * self.ranges.length

    def views(self, memory: Sequence[memoryview]) -> list[memoryview]:
        data = memory[self.allocation][self.offset :]
        return [data[span] for span in self.ranges.joined]


def pair(source: Ranges, reader: Ranges) -> list[tuple[int, int, int]]:
    """The fewest copies that fill one end from the other: source start, reader start, length."""
    copies: list[tuple[int, int, int]] = []
    targets = iter(reader.joined)
    target = target_stop = 0
    for span in source.joined:
        start = span.start
        while start < span.stop:
            if target == target_stop:
                following = next(targets)
                target, target_stop = following.start, following.stop
            length = min(span.stop - start, target_stop - target)
            copies.append((start, target, length))
            start, target = start + length, target + length
    return copies


def heads_per_rank(page: types.PageFormat, tp_size: int) -> int:
    return max(1, page.heads // tp_size)


def run_of(runs: Sequence[types.BlockRun], group: int) -> types.BlockRun:
    """A group's run, which is empty if there is none."""
    return next((run for run in runs if run.group == group), types.BlockRun(group=group))


def tokens_of(run: types.BlockRun, block_size: int) -> range:
    """The positions that a run has room for."""
    return range(run.first_index * block_size, (run.first_index + len(run.block_ids)) * block_size)


class CacheMap:
    """One rank's cache: this worker's, or a peer's that it reads one-sidedly."""

    def __init__(self, description: types.RankCache) -> None:
        self.description = description
        layouts: dict[tuple[bytes, int, int, int], _Layout] = {}
        self._layouts: list[_Layout] = []
        for layer in description.layers:
            strides = layer.kernel_block_stride, layer.head_stride, layer.row_stride
            layout = _Layout(layer.format, description.tp_size, *strides)
            key = layer.format.SerializeToString(), *strides
            self._layouts.append(layouts.setdefault(key, layout))
        self._origins = [(layer.allocation, layer.offset) for layer in description.layers]
        # No hook says when a recurrent layer is done, so the others must not wait behind one.
        self._order = sorted(range(len(self)), key=lambda layer: self._layouts[layer].is_state)

    def __len__(self) -> int:
        return len(self._layouts)

    def whole(self, blocks: Sequence[types.BlockRun]) -> Selection:
        """All that this rank holds of these blocks."""
        slices = {layout: layout.whole(blocks) for layout in dict.fromkeys(self._layouts)}
        for layer, layout in enumerate(self._layouts):
            slices[layout].layers.append(layer)
        return Selection(blocks, list(slices.values()))

    def check(self, selection: Selection) -> None:
        """Raise ValueError unless every byte of a peer's selection lies in its blocks."""
        named = [layer for piece in selection.slices for layer in piece.layers]
        if not named or len(set(named)) < len(named) or max(named) >= len(self):
            raise ValueError(f"its slices must name some of {len(self)} layers, each once")
        for piece in selection.slices:
            for layout in set(map(self._layouts.__getitem__, piece.layers)):
                layout.check(piece, selection.blocks)

    def layers_of(self, selection: Selection) -> list[int]:
        """The selected layers, in the order in which they travel."""
        selected = {layer for piece in selection.slices for layer in piece.layers}
        return [layer for layer in self._order if layer in selected]

    def locate(self, selection: Selection) -> list[LayerRanges]:
        """The selected bytes, in the order in which they travel."""
        ranges: dict[int, Ranges] = {}
        for piece in selection.slices:
            shared: dict[_Layout, Ranges] = {}
            for layer in piece.layers:
                if (layout := self._layouts[layer]) not in shared:
                    shared[layout] = layout.ranges(piece, selection.blocks)
                ranges[layer] = shared[layout]
        return [
            LayerRanges(layer, *self._origins[layer], ranges[layer])
            for layer in self._order
            if layer in ranges
        ]


@dataclass(frozen=True, slots=True, eq=False)
class _Layout:
    """How one layer's blocks lie in memory."""

    page: types.PageFormat
    tp_size: int
    kernel_block_stride: int
    head_stride: int
    row_stride: int

    @property
    def is_state(self) -> bool:
        return self.page.retention == types.RETENTION_STATE

    def whole(self, blocks: Sequence[types.BlockRun]) -> types.Slice:
        tokens = tokens_of(run_of(blocks, self.page.group), self.page.block_size)
        return types.Slice(
            heads=heads_per_rank(self.page, self.tp_size),
            start_token=tokens.start,
            end_token=tokens.stop,
            tile_size=self.page.kernel_block_size,
            heads_interleaved=self.page.heads_interleaved,
        )

    def check(self, piece: types.Slice, blocks: Sequence[types.BlockRun]) -> None:
        page, tile = self.page, piece.tile_size
        start, end = piece.start_token, piece.end_token
        heads = heads_per_rank(page, self.tp_size)
        if not piece.heads or piece.first_head + piece.heads > heads:
            raise ValueError(f"{piece.heads} heads from {piece.first_head} are not among {heads}")
        cuts_blocks = tile != page.kernel_block_size and page.packing != types.PACKING_TOKEN
        if not tile or cuts_blocks or math.gcd(page.kernel_block_size, start, end) % tile:
            raise ValueError(f"tokens {start} to {end} cannot be cut into tiles of {tile}")
        held = tokens_of(run_of(blocks, page.group), page.block_size)
        if start != end and not held.start <= start < end <= held.stop:
            raise ValueError(f"tokens {start} to {end} are not in group {page.group}'s blocks")

    def ranges(self, piece: types.Slice, blocks: Sequence[types.BlockRun]) -> Ranges:
        page, tile = self.page, piece.tile_size
        if piece.start_token == piece.end_token:
            return Ranges([], 0)
        rows = page.rows * tile // page.kernel_block_size
        kernel_blocks = page.block_size // page.kernel_block_size
        tiles = [
            (self.kernel_block_stride, kernel_blocks),
            (rows * self.row_stride, page.rows // rows),
        ]
        axes = [(self.head_stride, piece.heads), (self.row_stride, rows)]
        if piece.heads_interleaved:
            axes.reverse()
        length = page.row_size
        while axes and (axes[-1][0] == length or axes[-1][1] == 1):
            length *= axes.pop()[1]
        steps = [[stride * index for index in range(count)] for stride, count in tiles + axes]
        offsets = list(map(sum, itertools.product([piece.first_head * self.head_stride], *steps)))

        run = run_of(blocks, page.group)
        first, skipped_tokens = divmod(piece.start_token, page.block_size)
        last = (piece.end_token - 1) // page.block_size
        block_ids = run.block_ids[first - run.first_index : last + 1 - run.first_index]
        stride = self.kernel_block_stride * kernel_blocks
        starts = [block_id * stride + offset for block_id in block_ids for offset in offsets]
        per_tile = math.prod(count for _, count in axes)
        skipped = skipped_tokens // tile * per_tile
        taken = (piece.end_token - piece.start_token) // tile * per_tile
        return Ranges(starts[skipped : skipped + taken], length)
