"""The byte mapping, against plain tensor indexing."""

import dataclasses
import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.ranges import Ranges, Selection, pair
from kvrelay_connector.layout.read_plan import ReadPlan, sources
from kvrelay_connector.memory.tensors import LayerSpec, map_caches
from kvrelay_core.errors import SetupError
from tests.connector.shards import MAX_TOKENS, Engine, Model, Shape

# Every order of layer, block, head and token, of which vLLM has six.
LAYOUTS = list(map("".join, itertools.permutations("LBHN")))


@st.composite
def transfers(draw):
    """Two engines that fit, the tokens that the second has cached, and where the chunks end."""
    layers = draw(st.sampled_from(["f", "ff", "ffff", "wfwf", "ww", "sfsf", "sf", "fswff"]))
    heads = draw(st.sampled_from([1, 2, 4, 6]))
    packing = draw(st.sampled_from([types.PACKING_TOKEN] * 3 + [types.PACKING_HEAD]))
    sizes = [tp for tp in (1, 2, 3, 4, 6, 8) if not max(tp, heads) % min(tp, heads)]
    packed = packing == types.PACKING_HEAD

    def shape(like=None):
        tp = draw(st.sampled_from([tp for tp in sizes if tp != 3 or "s" not in layers]))
        if like and "w" in layers:
            size = like.block_size
            splits = [like.kernel_blocks] if packed else [k for k in (1, 2, 3) if not size % k]
            split = draw(st.sampled_from(splits))
        else:
            rows = draw(st.sampled_from([1, 2, 3, 4]))
            rows = like.block_size // like.kernel_blocks if like and packed else rows
            split = draw(st.integers(1, 3))
            size = rows * split
        # Packed blocks only occur with heads outside tokens.
        layouts = ["LBHN", "BLHN", "LHBN", "BHLN"] if packed else LAYOUTS
        state_size = draw(st.sampled_from([size, MAX_TOKENS, 2 * MAX_TOKENS]))
        return Shape(tp, (), draw(st.sampled_from(layouts)), size, split, state_size)

    cuts = tuple(n for n in range(1, len(layers)) if draw(st.booleans()))
    source = dataclasses.replace(shape(), cuts=cuts)
    reader = shape(like=source)
    tokens = draw(st.integers(1, MAX_TOKENS))
    cached = draw(st.sampled_from(range(0, tokens, reader.block_size)))
    ends = draw(st.sets(st.sampled_from(range(0, tokens, source.block_size)), max_size=3))
    model = Model(layers, heads, packing)
    return model, source, reader, cached, [*sorted(ends - {0}), tokens]


def streamed(source, theirs, reader, ours):
    """As on a socket."""
    stream = b"".join(theirs.views(source.memory))
    assert len(stream) == theirs.size == ours.size
    for view in ours.views(reader.memory):
        view[:], stream = stream[: len(view)], stream[len(view) :]


def one_sided(source, theirs, reader, ours):
    remote = source.memory[theirs.allocation][theirs.offset :]
    local = reader.memory[ours.allocation][ours.offset :]
    for start, target, length in pair(theirs.ranges, ours.ranges):
        local[target : target + length] = remote[start : start + length]


def gathered(source, theirs, reader, ours):
    """As on a GPU."""

    def indices(layer):
        starts = torch.tensor(layer.ranges.starts, dtype=torch.long) + layer.offset
        return (starts[:, None] + torch.arange(layer.ranges.length)).flatten()

    remote = source.cache.allocations[theirs.allocation]
    reader.cache.allocations[ours.allocation][indices(ours)] = remote[indices(theirs)]


def check_transfer(transfer, move, turn):
    model, source_shape, reader_shape, cached, ends = transfer
    tokens = ends[-1]
    p = Engine(model, source_shape, tokens, seed=turn).write()
    d, expected = (Engine(model, reader_shape, tokens, seed=turn + 1) for _ in range(2))
    sizes = source_shape.block_size, reader_shape.block_size
    expected.write(cached, min(math.ceil(tokens / size) * size for size in sizes))

    for (_, tp_rank), reader in d.shards.items():
        plan, moved = ReadPlan(p.topology, d.topology, tp_rank, turn), 0
        for start, end in itertools.pairwise([0, *ends]):
            if end <= cached:
                continue
            chunk = p.chunk(start, end)
            for part in plan.parts(chunk, max(start, cached), d.runs(cached), end == tokens):
                source, selection = p.shards[part.place], Selection(part.chunk.blocks, part.slices)
                source.cache.map.check(selection)
                layers = source.cache.map.locate(selection), reader.cache.map.locate(part.target)
                for theirs, ours in zip(*layers, strict=True):
                    move(source, theirs, reader, ours)
                    moved += ours.size
        wanted = expected.shards[0, tp_rank]
        assert reader.contents() == wanted.contents()
        items = sum(a.view(torch.int32).count_nonzero() for a in wanted.cache.allocations)
        assert moved == 4 * items, "a byte moved twice"


any_transfer = given(
    transfers(), st.sampled_from([streamed, one_sided, gathered]), st.integers(0, 7)
)


@settings(max_examples=25, deadline=None, derandomize=True)
@any_transfer
def test_a_reader_gets_exactly_what_indexing_gives_it(transfer, move, turn):
    check_transfer(transfer, move, turn)


@pytest.mark.matrix
@settings(max_examples=1000, deadline=None)
@any_transfer
def test_the_same_over_many_more_topologies(transfer, move, turn):
    check_transfer(transfer, move, turn)


@pytest.mark.parametrize("move", [streamed, one_sided, gathered])
@pytest.mark.parametrize(("source_tp", "sink_tp"), [(8, 1), (1, 4), (4, 6), (2, 2)])
def test_a_state_is_cut_by_its_sections_whatever_its_block_size(source_tp, sink_tp, move):
    source = Shape(source_tp, block_size=4)
    reader = Shape(sink_tp, block_size=6, state_block_size=MAX_TOKENS)
    check_transfer((Model("sfsf"), source, reader, 0, [8, 19]), move, turn=1)


@pytest.mark.parametrize(
    "spans",
    [[(0, 4), (316, 4)], [(8, 4), (0, 4)], [(0, 8), (4, 8)], [(0, 0)], [(n, 1) for n in range(5)]],
    ids=["past the end", "out of order", "overlapping", "empty", "too many"],
)
def test_spans_that_are_no_parts_of_a_state_are_refused(spans):
    engine = Engine(Model("s"), Shape(), tokens=4)
    cache = engine.shards[0, 0].cache.map
    selection = cache.whole(engine.runs())
    for offset, size in spans:
        selection.slices[0].spans.add(offset=offset, size=size)
    with pytest.raises(ValueError, match="spans"):
        cache.check(selection)


def test_a_slice_that_passes_the_check_stays_in_its_blocks():
    engine = Engine(Model("wf"), Shape(layout="LHBN", kernel_blocks=2), tokens=16)
    shard, blocks = engine.shards[0, 0], engine.runs(4, 12)
    shard.write(blocks)
    choices = {
        "layers": [[0], [1], [1, 1], [2]],
        "first_head": [0, 1],
        "heads": [0, 2],
        "start_token": [2, 4, 5, 8],
        "end_token": [6, 12, 14],
        "tile_size": [0, 1, 2, 4],
    }
    passed = 0
    for values in itertools.product(*choices.values()):
        selection = Selection(blocks, [types.Slice(**dict(zip(choices, values, strict=True)))])
        try:
            shard.cache.map.check(selection)
        except ValueError:
            continue
        (layer,) = shard.cache.map.locate(selection)
        items = memoryview(b"".join(layer.views(shard.memory))).cast("i")
        assert items and all(items), selection
        passed += 1
    # The full layer's tokens 4 to 12, and the window's 8 to 12.
    assert passed == 8 + 2


@pytest.mark.parametrize("kernel_blocks", [1, 2])
@pytest.mark.parametrize("layout", ["LBHN", "LBNH"])
def test_equal_engines_move_whole_blocks_in_memory_order(layout, kernel_blocks):
    p = Engine(Model("f"), Shape(layout=layout, kernel_blocks=kernel_blocks), tokens=16)
    blocks = [types.BlockRun(block_ids=[2, 3, 4, 0])]
    chunk = types.Chunk(end_token=16, blocks=blocks)
    (part,) = ReadPlan(p.topology, p.topology, 0).parts(chunk, 0, blocks, last=True)
    cache = p.shards[0, 0].cache.map

    assert part.chunk == chunk
    for selection in (Selection(blocks, part.slices), part.target, cache.whole(blocks)):
        assert cache.locate(selection)[0].ranges.joined == [slice(128, 320), slice(0, 64)]


def test_copies_join_only_where_both_ends_do():
    source, reader = Ranges([0, 4, 8, 40], 4), Ranges([100, 20], 8)
    assert pair(source, reader) == [(0, 100, 8), (8, 20, 4), (40, 24, 4)]


@pytest.mark.parametrize(
    ("heads", "source_tp", "sink_tp"), [(1, 8, 1), (1, 8, 2), (1, 2, 8), (2, 8, 4), (2, 4, 1)]
)
def test_replicas_share_the_work(heads, source_tp, sink_tp):
    p, d = (Engine(Model("f", heads), Shape(tp), 1).topology for tp in (source_tp, sink_tp))
    plans = [[ReadPlan(p, d, rank, turn) for rank in range(sink_tp)] for turn in range(source_tp)]

    for transfer in plans:
        reads = Counter(place for plan in transfer for place in plan.places)
        assert max(reads.values()) == max(1, sink_tp // source_tp)
    reads = Counter(place for plan in itertools.chain(*plans) for place in plan.places)
    assert len(reads) == source_tp and len(set(reads.values())) == 1
    assert sources(p, d, 0) == {place for transfer in plans for place in transfer[0].places}


def test_equal_engines_read_rank_to_rank():
    topology = Engine(Model("f", heads=1), Shape(tp=4), 1).topology
    assert [sources(topology, topology, rank) for rank in range(4)] == [{(0, n)} for n in range(4)]


def test_layers_share_a_cache_only_within_a_group():
    shared = torch.zeros(3, 1, 4, 2)
    groups = {"layers.10": 0, "layers.2": 0, "layers.3": 1}
    specs = {name: LayerSpec(group, 4, 1, types.PACKING_TOKEN) for name, group in groups.items()}
    cache = map_caches(dict.fromkeys(groups, shared), specs, blocks=3, tp_size=1)
    assert cache.layer_index == {"layers.2": 0, "layers.3": 1}
    assert [allocation.data_ptr() for allocation in cache.allocations] == [shared.data_ptr()]


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.zeros(3, 8), r"not \[block, head, row, content\]"),
        (torch.zeros(3, 2, 2, 4).transpose(2, 3), "dense content"),
        (torch.zeros(8, 2, 4, 2), "does not hold 3 blocks"),
        (torch.zeros(3, 1, 4, 2), "no equal share of 2 heads"),
        (torch.zeros(3, 2, 1, 2), "rows are not tokens"),
    ],
)
def test_a_tensor_of_an_unknown_form_is_refused(tensor, cause):
    with pytest.raises(SetupError, match=cause):
        map_caches({"a": tensor}, {"a": LayerSpec(0, 4, 2, types.PACKING_TOKEN)}, 3, tp_size=1)
