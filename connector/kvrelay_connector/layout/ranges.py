"""Where the bytes of some blocks are. Pure arithmetic on strides.

vLLM shows each layer's cache as `[kernel block, head, row, content]`, with strides that differ
from layout to layout. Two ranks whose caches differ in strides, heads and block size can still
agree on a stream of bytes: each takes a `Slice` of its own cache, which names heads and tokens
and the order in which they travel. `read_plan.py` makes such pairs, and this module turns
a slice into offsets. Offsets serve a socket, a one-sided read and a gather on a GPU alike.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.kv_pb2 import Read


@dataclass(frozen=True, slots=True)
class Selection:
    """A part of one rank's cache: slices, and the blocks that hold their tokens."""

    blocks: Sequence[types.BlockRun]
    slices: Sequence[types.Slice]
    blanks: Sequence[types.Slice] = ()
    """In a sink's selection, the slices that the source has no bytes for, which it must zero."""

    @classmethod
    def of(cls, read: Read) -> Self:
        """What a read takes from its source."""
        return cls(read.chunk.blocks, read.slices)

    @property
    def layers(self) -> list[int]:
        """The layers that it names, in the model's order."""
        return sorted(itertools.chain.from_iterable(piece.layers[:] for piece in self.slices))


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

    @functools.cached_property
    def cut(self) -> Callable[[memoryview], Sequence[memoryview]]:
        """A function that slices the joined ranges out of a buffer. It runs for every layer, so it
        leaves the loop to C."""
        if len(joined := self.joined) > 1:
            return operator.itemgetter(*joined)
        return lambda data: [data[span] for span in joined]


@dataclass(slots=True)
class LayerRanges:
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
        return list(self.ranges.cut(memory[self.allocation][self.offset :]))


def pair(source: Ranges, sink: Ranges) -> list[tuple[int, int, int]]:
    """The fewest copies that fill one end from the other: source start, sink start, length."""
    copies: list[tuple[int, int, int]] = []
    targets = iter(sink.joined)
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


def heads_per_rank(heads: int, tp_size: int) -> int:
    return max(1, heads // tp_size)


def run_of(runs: Sequence[types.BlockRun], group: int) -> types.BlockRun:
    """A group's run, which is empty if there is none."""
    for run in runs:
        if run.group == group:
            return run
    return types.BlockRun(group=group)


def tokens_of(run: types.BlockRun, block_size: int) -> range:
    """The positions that a run has room for."""
    return range(run.first_index * block_size, (run.first_index + len(run.block_ids)) * block_size)


class CacheMap:
    """Turns selections into byte ranges of one rank's cache, which is either this worker's or that
    of a peer that it reads one-sidedly."""

    def __init__(self, description: types.RankCache) -> None:
        self.description = description
        alike: dict[tuple[bytes, int, int, int], _Layout] = {}
        self._layouts: dict[_Layout, set[int]] = {}
        for index, layer in enumerate(description.layers):
            strides = layer.kernel_block_stride, layer.head_stride, layer.row_stride
            layout = alike.setdefault(
                (layer.format.SerializeToString(), *strides),
                _Layout(layer.format, description.tp_size, *strides),
            )
            self._layouts.setdefault(layout, set()).add(index)
        # The "layer order", in which a source sends unless its reader allows any order. Recurrent
        # layers come last: no hook says when one is done, so no other layer should wait behind it.
        order = sorted(
            enumerate(description.layers),
            key=lambda item: item[1].format.retention == types.RETENTION_STATE,
        )
        self._origins = [(index, layer.allocation, layer.offset) for index, layer in order]

    def __len__(self) -> int:
        return len(self._origins)

    def whole(self, blocks: Sequence[types.BlockRun]) -> Selection:
        """All that this rank holds of these blocks."""
        slices = [layout.whole(sorted(layers), blocks) for layout, layers in self._layouts.items()]
        return Selection(blocks, slices)

    def check(self, selection: Selection) -> None:
        """Raise ValueError unless every byte of a peer's selection lies in its blocks."""
        named = selection.layers
        if not named or len(set(named)) < len(named) or named[-1] >= len(self):
            raise ValueError(f"its slices must name some of {len(self)} layers, each once")
        for piece in selection.slices:
            for layout, _ in self._by_layout(piece):
                layout.check(piece, selection.blocks)

    def layers_of(self, selection: Selection) -> list[int]:
        """The selected layers, in the layer order."""
        selected = set(selection.layers)
        return [layer for layer, _, _ in self._origins if layer in selected]

    def locate(self, selection: Selection) -> list[LayerRanges]:
        """The selected bytes, in the layer order."""
        ranges: dict[int, Ranges] = {}
        for piece in selection.slices:
            for layout, layers in self._by_layout(piece):
                ranges |= dict.fromkeys(layers, layout.ranges(piece, selection.blocks))
        return [
            LayerRanges(layer, allocation, offset, ranges[layer])
            for layer, allocation, offset in self._origins
            if layer in ranges
        ]

    def _by_layout(self, piece: types.Slice) -> list[tuple["_Layout", set[int]]]:
        named = piece.layers[:]
        pairs = ((layout, layers.intersection(named)) for layout, layers in self._layouts.items())
        return [(layout, layers) for layout, layers in pairs if layers]


@dataclass(frozen=True, slots=True, eq=False)
class _Layout:
    """How one layer's blocks lie in memory."""

    page: types.PageFormat
    tp_size: int
    kernel_block_stride: int
    head_stride: int
    row_stride: int

    def whole(self, layers: list[int], blocks: Sequence[types.BlockRun]) -> types.Slice:
        tokens = tokens_of(run_of(blocks, self.page.group), self.page.block_size)
        return types.Slice(
            layers=layers,
            heads=heads_per_rank(self.page.heads, self.tp_size),
            start_token=tokens.start,
            end_token=tokens.stop,
            tile_size=self.page.kernel_block_size,
            heads_interleaved=self.page.heads_interleaved,
        )

    def check(self, piece: types.Slice, blocks: Sequence[types.BlockRun]) -> None:
        page, tile = self.page, piece.tile_size
        start, end = piece.start_token, piece.end_token
        heads = heads_per_rank(page.heads, self.tp_size)
        if not piece.heads or piece.first_head + piece.heads > heads:
            raise ValueError(f"{piece.heads} heads from {piece.first_head} are not among {heads}")
        packing = page.sharding.packing or page.packing
        cuts_blocks = tile != page.kernel_block_size and packing != types.PACKING_TOKEN
        if not tile or cuts_blocks or math.gcd(page.kernel_block_size, start, end) % tile:
            raise ValueError(f"tokens {start} to {end} cannot be cut into tiles of {tile}")
        held = tokens_of(run_of(blocks, page.group), page.block_size)
        if start != end and not held.start <= start < end <= held.stop:
            raise ValueError(f"tokens {start} to {end} are not in group {page.group}'s blocks")
        if piece.spans:
            self._check_spans(piece.spans)

    def _check_spans(self, spans: Sequence[types.Span]) -> None:
        sizes = [span.size for span in spans]
        edges = [edge for span in spans for edge in (span.offset, span.offset + span.size)]
        if len(spans) > len(self.page.sharding.sections):
            raise ValueError(f"it has more spans than group {self.page.group} has sections")
        if edges != sorted(edges) or edges[-1] > self.page.row_size or not all(sizes):
            raise ValueError(f"its spans are not in order within {self.page.row_size} bytes")

    def ranges(self, piece: types.Slice, blocks: Sequence[types.BlockRun]) -> Ranges:
        start, end, tile = piece.start_token, piece.end_token, piece.tile_size
        if start == end:
            return Ranges([], 0)
        size, run = self.page.block_size, run_of(blocks, self.page.group)
        first, stop = start // size - run.first_index, -(-end // size) - run.first_index
        stride = self.kernel_block_stride * (size // self.page.kernel_block_size)
        if piece.spans:
            block = _span_ranges(piece.spans)
        else:
            order = piece.heads_interleaved
            block = _block_ranges(self, piece.first_head, piece.heads, tile, order)
        starts = [n * stride + offset for n in run.block_ids[first:stop] for offset in block.starts]
        # The first and the last block may be wanted only in part.
        per_block = len(block.starts)
        skipped, taken = start % size * per_block // size, (end - start) * per_block // size
        return Ranges(starts[skipped : skipped + taken], block.length)


def _span_ranges(spans: Sequence[types.Span]) -> Ranges:
    """Some bytes of block 0's state, cut into ranges of one length."""
    length = math.gcd(*(span.size for span in spans))
    starts = (range(span.offset, span.offset + span.size, length) for span in spans)
    return Ranges(list(itertools.chain.from_iterable(starts)), length)


@functools.lru_cache(maxsize=256)
def _block_ranges(
    layout: _Layout, first_head: int, heads: int, tile_size: int, heads_interleaved: bool
) -> Ranges:
    """The ranges of some heads of block 0, tile after tile. An axis is a stride and a count."""
    page = layout.page
    rows = page.rows * tile_size // page.kernel_block_size
    tiles = [
        (layout.kernel_block_stride, page.block_size // page.kernel_block_size),
        (rows * layout.row_stride, page.rows // rows),
    ]
    axes = [(layout.head_stride, heads), (layout.row_stride, rows)]
    if heads_interleaved:
        axes.reverse()
    # An innermost axis that has no gaps is merged into the length of each range.
    length = page.row_size
    while axes and (axes[-1][0] == length or axes[-1][1] == 1):
        length *= axes.pop()[1]
    steps = [[stride * index for index in range(count)] for stride, count in tiles + axes]
    starts = map(sum, itertools.product([first_head * layout.head_stride], *steps))
    return Ranges(list(starts), length)
