"""Which of a prefill engine's ranks a reader asks for which heads, layers and tokens."""

import hashlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout import Selection, heads_per_rank, run_of, tokens_of
from kvrelay_core.topology import topology_mismatch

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


def sources(source: types.Topology, reader: types.Topology, tp_rank: int) -> set[Place]:
    """Every rank that one of the reader's may be routed to."""
    turns = range(source.tp_size or 1)
    return {place for turn in turns for place in Route(source, reader, tp_rank, turn).places}


@dataclass(frozen=True, slots=True)
class Part:
    """What one source rank gives of a chunk. Both ends' slices name the same bytes."""

    place: Place
    chunk: types.Chunk
    slices: list[types.Slice]
    target: Selection


@dataclass(frozen=True, slots=True)
class _Share:
    """The heads that a source rank and the reader have in common, in layers of one format."""

    format: int
    source: types.Slice
    target: types.Slice


class Route:
    """How one rank fills its cache from another engine's, taking each byte once.

    Where the source has replicas of a head, the reader's ranks spread over them, and `turn`
    rotates the choice so that transfers spread too. Raises ValueError if the caches do not fit.
    """

    def __init__(
        self, source: types.Topology, reader: types.Topology, tp_rank: int, turn: int = 0
    ) -> None:
        source = source if source.layers else reader
        if reason := topology_mismatch(source, reader):
            raise ValueError(reason)
        _check(source)
        self._formats = list(zip(source.formats, reader.formats, strict=True))
        first_layers = [0, *itertools.accumulate(source.stage_layers)]
        self._shares: dict[Place, list[_Share]] = {}
        for index, (theirs, ours) in enumerate(self._formats):
            holders = list(_holders(ours, source.tp_size, reader.tp_size, tp_rank, turn))
            for stage, (first, stop) in enumerate(itertools.pairwise(first_layers)):
                layers = [layer for layer in range(first, stop) if source.layers[layer] == index]
                for holder, their_head, our_head, heads in holders if layers else ():
                    both = types.Slice(
                        heads=heads,
                        tile_size=_tile_size(theirs, ours),
                        heads_interleaved=theirs.heads_interleaved,
                    )
                    share = _Share(
                        index,
                        _changed(both, first_head=their_head, layers=[n - first for n in layers]),
                        _changed(both, first_head=our_head, layers=layers),
                    )
                    self._shares.setdefault((stage, holder), []).append(share)
        by_token = [pages for pages in self._formats if pages[0].retention != types.RETENTION_STATE]
        self.alignment = math.lcm(*itertools.starmap(_tile_size, by_token))
        """A read starts at a multiple of this many tokens."""

    @property
    def places(self) -> list[Place]:
        return list(self._shares)

    def parts(
        self, chunk: types.Chunk, start_token: int, blocks: Sequence[types.BlockRun], last: bool
    ) -> list[Part]:
        """The reads that bring `chunk`, from `start_token` on, into the reader's `blocks`.

        Raises ValueError if the chunk lacks anything that those blocks need of its tokens.
        """
        tokens = range(start_token, chunk.end_token)
        spans = [_spans(*pages, chunk.blocks, blocks, tokens, last) for pages in self._formats]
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
            Part(
                place,
                tail,
                [_over(share.source, spans[share.format][0]) for share in shares],
                Selection(blocks, [_over(s.target, spans[s.format][1]) for s in shares]),
            )
            for place, shares in self._shares.items()
        ]


def _check(topology: types.Topology) -> None:
    sizes = [n for page in topology.formats for n in (page.block_size, page.kernel_block_size)]
    if not all([topology.tp_size, *sizes]) or sum(topology.stage_layers) != len(topology.layers):
        raise ValueError("the prefill engine's topology is malformed")


def _holders(
    page: types.PageFormat, source_tp: int, reader_tp: int, tp_rank: int, turn: int
) -> Iterator[tuple[int, int, int, int]]:
    """A source rank for each run of the reader's heads: that rank, the run's first head there,
    its first head on the reader, and its length."""
    first = tp_rank * page.heads // reader_tp
    stop = first + heads_per_rank(page, reader_tp)
    share = heads_per_rank(page, source_tp)
    replicas = max(1, source_tp // page.heads)
    # Equal engines are already spread evenly, rank to rank.
    replica = (tp_rank * source_tp // reader_tp + turn * (source_tp != reader_tp)) % replicas
    for shard in range(first // share, -(-stop // share)):
        start, end = max(first, shard * share), min(stop, (shard + 1) * share)
        yield shard * replicas + replica, start - shard * share, start - first, end - start


def _tile_size(theirs: types.PageFormat, ours: types.PageFormat) -> int:
    return math.gcd(theirs.kernel_block_size, ours.kernel_block_size)


def _spans(
    theirs: types.PageFormat,
    ours: types.PageFormat,
    their_blocks: Sequence[types.BlockRun],
    our_blocks: Sequence[types.BlockRun],
    tokens: range,
    last: bool,
) -> tuple[range, range]:
    """The positions that move in layers of one format, at the source and at the reader."""
    offered = tokens_of(run_of(their_blocks, theirs.group), theirs.block_size)
    wanted = tokens_of(run_of(our_blocks, ours.group), ours.block_size)
    if ours.retention == types.RETENTION_STATE:
        # A state has no tokens of its own. Its position only says which block holds it.
        if not last:
            return range(0), range(0)
        if not len(offered) == len(wanted) == ours.block_size:
            raise ValueError(f"group {ours.group}'s state is not one block at each end")
        return offered, wanted

    tile = _tile_size(theirs, ours)
    start = max(tokens.start - tokens.start % tile, wanted.start)
    stop = tokens.stop + -tokens.stop % tile
    if start >= stop:
        return range(0), range(0)
    if start < offered.start or stop > min(offered.stop, wanted.stop):
        raise ValueError(f"group {ours.group} has no blocks for tokens {start} to {stop}")
    if last:
        # vLLM does not zero a loaded block. Its last owner may have been a recurrent state, whose
        # bytes can read as NaN in the kernel blocks that decoding grows into.
        stop = min(offered.stop, wanted.stop)
    return range(start, stop), range(start, stop)


def _over(piece: types.Slice, tokens: range) -> types.Slice:
    return _changed(piece, start_token=tokens.start, end_token=tokens.stop)


def _changed(piece: types.Slice, **fields: Any) -> types.Slice:
    changed = types.Slice(**fields)
    changed.MergeFrom(piece)
    return changed
