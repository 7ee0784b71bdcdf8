"""Which ranks of a source one rank of a sink reads, and which heads, layers and tokens from each.

The two engines may differ in tensor-parallel size, pipeline stages, block size and layout. A tile
is the largest run of tokens that lies within one kernel block at both ends.
"""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.ranges import Selection, heads_per_rank, run_of, tokens_of
from kvrelay_core.topology import paired_formats, topology_mismatch

Place = tuple[int, int]
"""A rank's pipeline stage and tensor-parallel index."""


def topology_of(stages: Sequence[types.RankCache]) -> types.Topology:
    """Describe an engine, given any one rank of each of its pipeline stages."""
    layers = [layer for stage in stages for layer in stage.layers]
    formats: list[types.PageFormat] = []
    for layer in layers:
        if layer.format not in formats:
            formats.append(layer.format)
    by_token = [page for page in formats if page.retention != types.RETENTION_STATE]
    names = "\n".join(layer.name for layer in layers)
    return types.Topology(
        block_size=math.lcm(*(page.block_size for page in by_token or formats)),
        tp_size=stages[0].tp_size,
        stage_layers=[len(stage.layers) for stage in stages],
        formats=formats,
        layers=[formats.index(layer.format) for layer in layers],
        names_digest=hashlib.sha256(names.encode()).hexdigest()[:16],
    )


def sources(source: types.Topology, sink: types.Topology, tp_rank: int) -> set[Place]:
    """Every source rank that the sink's rank `tp_rank` may read from, in any transfer."""
    turns = range(source.tp_size or 1)
    return {place for turn in turns for place in ReadPlan(source, sink, tp_rank, turn).places}


@dataclass(frozen=True, slots=True)
class RankRead:
    """The part of a chunk that comes from one source rank. `slices` selects it in the source's
    cache, and `target` selects the same number of bytes, in the same order, in the sink's."""

    place: Place
    chunk: types.Chunk
    slices: list[types.Slice]
    target: Selection


@dataclass(frozen=True, slots=True)
class _Share:
    """What a source rank and the sink have in common, in layers of one format."""

    format: int
    source: types.Slice
    target: types.Slice


@dataclass(frozen=True, slots=True)
class _Ranks:
    """Both engines' tensor-parallel sizes, the reading rank, and its turn among replicas."""

    source_tp: int
    sink_tp: int
    tp_rank: int
    turn: int

    def holders(self, heads: int) -> Iterator[tuple[int, int, int, int]]:
        """A source rank for each run of the sink's share of `heads`: that rank, the run's first
        head there, its first head on the sink, and its length."""
        first = self.tp_rank * heads // self.sink_tp
        stop = first + heads_per_rank(heads, self.sink_tp)
        share = heads_per_rank(heads, self.source_tp)
        replicas = max(1, self.source_tp // heads)
        # Equal engines are already spread evenly, rank to rank.
        turn = self.turn if self.source_tp != self.sink_tp else 0
        replica = (self.tp_rank * self.source_tp // self.sink_tp + turn) % replicas
        for shard in range(first // share, -(-stop // share)):
            start, end = max(first, shard * share), min(stop, (shard + 1) * share)
            yield shard * replicas + replica, start - shard * share, start - first, end - start


class ReadPlan:
    """How one rank of a sink fills its cache from a source's, taking each byte once.

    Where the source has replicas of a head, the sink's ranks spread over them, and `turn` rotates
    the choice so that transfers spread too. Raises ValueError if the caches do not fit.
    """

    def __init__(
        self, source: types.Topology, sink: types.Topology, tp_rank: int, turn: int = 0
    ) -> None:
        _check(source)
        if reason := topology_mismatch(source, sink):
            raise ValueError(reason)
        self._formats = paired_formats(source, sink)
        first_layers = [0, *itertools.accumulate(source.stage_layers)]
        self._shares: dict[Place, list[_Share]] = {}
        ranks = _Ranks(source.tp_size, sink.tp_size, tp_rank, turn)
        for index, (source_page, sink_page) in enumerate(self._formats):
            by_sections = sink_page.sharding.sections and source.tp_size != sink.tp_size
            split = _by_section if by_sections else _by_head
            holders = list(split(source_page, sink_page, ranks))
            for stage, (first, stop) in enumerate(itertools.pairwise(first_layers)):
                layers = [layer for layer in range(first, stop) if source.layers[layer] == index]
                for holder, source_slice, sink_slice in holders if layers else ():
                    share = _Share(
                        index,
                        _changed(source_slice, layers=[n - first for n in layers]),
                        _changed(sink_slice, layers=layers),
                    )
                    self._shares.setdefault((stage, holder), []).append(share)
        by_token = [pages for pages in self._formats if pages[0].retention != types.RETENTION_STATE]
        self._has_states = len(by_token) < len(self._formats)
        self.alignment = math.lcm(*itertools.starmap(_tile_size, by_token))
        """A read starts at a multiple of this many tokens."""

    @property
    def places(self) -> list[Place]:
        return list(self._shares)

    def parts(
        self, chunk: types.Chunk, start_token: int, blocks: Sequence[types.BlockRun], last: bool
    ) -> list[RankRead]:
        """The reads that bring `chunk`, from `start_token` on, into the sink's `blocks`.

        `last` says that the chunk ends the transfer or its checkpoint, and so includes any
        recurrent states. Raises ValueError if the chunk lacks anything that those blocks need.
        """
        tokens = range(start_token, chunk.end_token)
        spans = [_spans(*pages, chunk.blocks, blocks, tokens, last) for pages in self._formats]
        blanks = [
            _unfilled(page, blocks, filled) if last and self._has_states else range(0)
            for (_, page), (_, filled) in zip(self._formats, spans, strict=True)
        ]
        tail = types.Chunk(start_token=start_token, end_token=chunk.end_token)
        firsts = {
            page.group: span.start // page.block_size
            for (page, _), (span, _) in zip(self._formats, spans, strict=True)
            if span
        }
        for group, first in firsts.items():
            run = run_of(chunk.blocks, group)
            block_ids = run.block_ids[first - run.first_index :]
            tail.blocks.add(group=group, first_index=first, block_ids=block_ids)
        return [
            RankRead(
                place,
                tail,
                [_over(share.source, spans[share.format][0]) for share in shares],
                Selection(
                    blocks,
                    [_over(share.target, spans[share.format][1]) for share in shares],
                    [_over(s.target, blanks[s.format]) for s in shares if blanks[s.format]],
                ),
            )
            for place, shares in self._shares.items()
        ]


def _check(topology: types.Topology) -> None:
    sizes = [n for page in topology.formats for n in (page.block_size, page.kernel_block_size)]
    if not all([topology.tp_size, *sizes]) or sum(topology.stage_layers) != len(topology.layers):
        raise ValueError("the source's topology is malformed")


_Holding = tuple[int, types.Slice, types.Slice]
"""A source rank, what is taken from it, and where that goes. The slices have no tokens yet."""


def _by_head(source: types.PageFormat, sink: types.PageFormat, ranks: _Ranks) -> Iterator[_Holding]:
    source_tile = sink_tile = _tile_size(source, sink)
    if sink.retention == types.RETENTION_STATE:
        source_tile, sink_tile = source.kernel_block_size, sink.kernel_block_size
    for holder, source_head, sink_head, heads in ranks.holders(sink.heads):
        both = types.Slice(heads=heads, heads_interleaved=source.heads_interleaved)
        yield (
            holder,
            _changed(both, first_head=source_head, tile_size=source_tile),
            _changed(both, first_head=sink_head, tile_size=sink_tile),
        )


def _by_section(
    source: types.PageFormat, sink: types.PageFormat, ranks: _Ranks
) -> Iterator[_Holding]:
    """Cut a state section by section, treating the equal shares of each section as heads."""
    slices: dict[int, tuple[types.Slice, types.Slice]] = defaultdict(
        lambda: (
            types.Slice(heads=1, tile_size=source.kernel_block_size),
            types.Slice(heads=1, tile_size=sink.kernel_block_size),
        )
    )
    source_start = sink_start = 0
    for section in sink.sharding.sections:
        heads = section.max_shares or math.lcm(ranks.source_tp, ranks.sink_tp)
        size = section.size // heads
        for holder, source_head, sink_head, count in ranks.holders(heads):
            source_slice, sink_slice = slices[holder]
            source_slice.spans.add(offset=source_start + source_head * size, size=count * size)
            sink_slice.spans.add(offset=sink_start + sink_head * size, size=count * size)
        source_start += heads_per_rank(heads, ranks.source_tp) * size
        sink_start += heads_per_rank(heads, ranks.sink_tp) * size
    return ((holder, *both) for holder, both in slices.items())


def _tile_size(source: types.PageFormat, sink: types.PageFormat) -> int:
    return math.gcd(source.kernel_block_size, sink.kernel_block_size)


def _spans(
    source: types.PageFormat,
    sink: types.PageFormat,
    source_blocks: Sequence[types.BlockRun],
    sink_blocks: Sequence[types.BlockRun],
    tokens: range,
    last: bool,
) -> tuple[range, range]:
    """The positions that move in layers of one format, at the source and at the sink."""
    available = tokens_of(run_of(source_blocks, source.group), source.block_size)
    wanted = tokens_of(run_of(sink_blocks, sink.group), sink.block_size)
    if sink.retention != types.RETENTION_FULL and not wanted:
        return range(0), range(0)  # Such as a local chunk that has just ended.
    if sink.retention == types.RETENTION_STATE:
        # A state has no tokens of its own. Its position only says which block holds it.
        if not last:
            return range(0), range(0)
        if (len(available), len(wanted)) != (source.block_size, sink.block_size):
            raise ValueError(f"group {sink.group}'s state is not one block at each end")
        return available, wanted

    tile = _tile_size(source, sink)
    start = max(tokens.start - tokens.start % tile, wanted.start)
    stop = tokens.stop + -tokens.stop % tile
    if start >= stop:
        return range(0), range(0)
    if start < available.start or stop > min(available.stop, wanted.stop):
        raise ValueError(f"group {sink.group} has no blocks for tokens {start} to {stop}")
    if last:
        # The last block moves whole, for the reason that `_unfilled` gives.
        stop = min(available.stop, wanted.stop)
    return range(start, stop), range(start, stop)


def _unfilled(page: types.PageFormat, blocks: Sequence[types.BlockRun], filled: range) -> range:
    """The rest of the sink's last block, where the source's last block ends before it does.

    vLLM does not zero a loaded block. Its last owner may have been a recurrent state, whose bytes
    can read as NaN in the kernel blocks that decoding grows into.
    """
    rest = range(filled.stop, tokens_of(run_of(blocks, page.group), page.block_size).stop)
    return rest if filled and len(rest) < page.block_size else range(0)


def _over(piece: types.Slice, tokens: range) -> types.Slice:
    return _changed(piece, start_token=tokens.start, end_token=tokens.stop)


def _changed(piece: types.Slice, **fields: Any) -> types.Slice:
    """A copy of `piece` with more fields. Any field that `piece` has set keeps its value."""
    changed = types.Slice(**fields)
    changed.MergeFrom(piece)
    return changed
