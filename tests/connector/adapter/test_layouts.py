"""vLLM's own cache specs and views, judged and mapped."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Group
from kvrelay_connector.layout.ranges import Selection, pair
from kvrelay_connector.layout.read_plan import ReadPlan, topology_of
from kvrelay_connector.memory.tensors import map_caches

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

NAMES, BLOCKS, HEADS, TOKENS = ["layers.0", "layers.1"], 8, 4, 32
TOKEN, HEAD, RANK = types.PACKING_TOKEN, types.PACKING_HEAD, types.PACKING_RANK


@pytest.fixture(scope="module")
def vllm():
    """Imported late, since it takes seconds that the quick tests do not have."""
    from vllm.v1 import kv_cache_interface

    return kv_cache_interface


def judge(spec, tp, total_heads=HEADS, backend="FLASH_ATTN"):
    from kvrelay_connector.adapter.sharding import layer_spec

    layer = SimpleNamespace(get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend))
    config = SimpleNamespace(
        parallel_config=SimpleNamespace(tensor_parallel_size=tp),
        speculative_config=None,
        model_config=SimpleNamespace(
            get_total_num_kv_heads=lambda: total_heads, get_total_num_hidden_layers=lambda: 1
        ),
        compilation_config=SimpleNamespace(static_forward_context={"layer": layer}),
    )
    return layer_spec(config, "layer", spec, 0, Group(spec.block_size))


def attention(vllm, heads, block_size=16, **fields):
    return vllm.AttentionSpec(
        block_size=block_size, num_kv_heads=heads, head_size=2, dtype=torch.float32, **fields
    )


def allocate(vllm, layout, tp, block_size):
    """One rank's views, with kernel blocks of 8 tokens wherever vLLM can split a block."""
    spec = attention(vllm, HEADS // tp, block_size)
    strides = vllm.compute_layout_strides(spec, BLOCKS, len(NAMES), layout)
    size = spec.page_size_bytes * BLOCKS * len(NAMES)
    raw = torch.rand(size // 4).view(torch.int8)
    placement = vllm.KVCacheTensor(size, NAMES, *strides[:2])
    kernel_block_size = 8 if strides[1] == spec.page_size_bytes else None
    views = vllm.create_kv_cache_views(raw, spec, BLOCKS, layout, placement, kernel_block_size)
    specs = dict.fromkeys(NAMES, judge(spec, tp))
    return views, map_caches(dict(zip(NAMES, views, strict=True)), specs, BLOCKS, tp)


def prompt_kv(views, table):
    """`[layer, head, token, content]`."""
    blocks = torch.stack(views).unflatten(1, (BLOCKS, -1))[:, table]
    return blocks.movedim(3, 1).flatten(2, 4)


@pytest.mark.parametrize(("source_tp", "sink_tp"), [(1, 1), (1, 2), (4, 2)])
def test_every_layout_fills_every_other(vllm, source_tp, sink_tp):
    theirs, ours, tp_rank = [5, 2], [6], sink_tp - 1
    chunk = types.Chunk(end_token=TOKENS, blocks=[{"block_ids": theirs}])
    for source_layout, reader_layout in itertools.product(vllm.KVCacheLayout, repeat=2):
        ranks = [allocate(vllm, source_layout, source_tp, 16) for _ in range(source_tp)]
        views, reader = allocate(vllm, reader_layout, sink_tp, 32)
        topologies = (topology_of([cache.map.description]) for cache in (ranks[0][1], reader))

        plan = ReadPlan(*topologies, tp_rank)
        for part in plan.parts(chunk, 0, [types.BlockRun(block_ids=ours)], last=True):
            source = ranks[part.place[1]][1]
            offered = source.map.locate(Selection(part.chunk.blocks, part.slices))
            for remote, local in zip(offered, reader.map.locate(part.target), strict=True):
                old = source.allocations[0][remote.offset :]
                new = reader.allocations[0][local.offset :]
                for start, target, length in pair(remote.ranges, local.ranges):
                    new[target : target + length] = old[start : start + length]

        whole = torch.cat([prompt_kv(rank_views, theirs) for rank_views, _ in ranks], dim=1)
        expected = whole.chunk(sink_tp, dim=1)[tp_rank]
        assert prompt_kv(views, ours).equal(expected), (source_layout, reader_layout)


@pytest.mark.parametrize(
    ("heads", "fields", "engine", "expected"),
    [
        (2, {}, {"tp": 2}, (4, TOKEN)),
        (1, {}, {"tp": 8}, (4, TOKEN)),
        (1, {}, {"tp": 2, "total_heads": 8}, (2, TOKEN)),
        (1, {}, {"tp": 8, "backend": "CPU_ATTN"}, (4, HEAD)),
        (1, {}, {"tp": 8, "backend": "A_NEW_ONE"}, (8, RANK)),
        (4, {"num_head_slots": 2}, {"tp": 2}, (4, RANK)),
        (2, {"state_content_bytes": 12}, {"tp": 2}, (4, RANK)),
        (1, {"max_tp_shards": 1}, {"tp": 8, "backend": "FLASHMLA"}, (1, TOKEN)),
        (1, {"max_tp_shards": 1, "state_content_bytes": 656}, {"tp": 8}, (1, HEAD)),
        (1, {"max_tp_shards": 1, "tokens_per_state": 4}, {"tp": 8}, (1, HEAD)),
    ],
)
def test_attention_is_cut_only_where_that_is_known_to_be_safe(
    vllm, heads, fields, engine, expected
):
    spec = judge(attention(vllm, heads, **fields), **engine)
    assert (spec.heads, spec.packing) == expected


@pytest.mark.parametrize(
    "backend", ["TRITON_FLASH_ATTN", "TRITON_FLASHINFER", "FLASH_ATTN_DIFFKV", "TRITON_ATTN_DIFFKV"]
)
def test_a_backend_that_earlier_connectors_kept_whole_is_cut_only_among_later_ones(vllm, backend):
    spec = judge(attention(vllm, 1), tp=8, backend=backend)
    assert ((spec.heads, spec.packing), spec.legacy) == ((4, TOKEN), (8, RANK))


@pytest.mark.parametrize(("replicated", "expected"), [(False, (2, RANK)), (True, (1, HEAD))])
def test_a_state_whose_sections_are_unknown_is_never_cut(vllm, replicated, expected):
    state = vllm.MambaSpec(16, ((3, 8),), (torch.float32,), tp_replicated=replicated)
    spec = judge(state, tp=2)
    assert (spec.heads, spec.packing, spec.retention) == (*expected, types.RETENTION_STATE)
    assert not spec.sections
