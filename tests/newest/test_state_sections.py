"""Recurrent states as vLLM describes and views them, moved between tensor-parallel sizes."""

import pytest
import torch

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.adapter.state_sections import sections_of
from kvrelay_connector.layout.ranges import Selection, pair
from kvrelay_connector.layout.read_plan import ReadPlan, topology_of
from kvrelay_connector.memory.tensors import LayerSpec, map_caches

pytestmark = pytest.mark.slow

BLOCKS, REMEMBERED = 3, 3
# A convolution's parts, as their channels over all ranks and the most ranks that divide them.
CONVOLUTIONS = {
    "gated delta net": {"q": (16, None), "k": (16, None), "v": (32, None)},
    "mamba2 with two groups": {"x": (32, None), "B": (12, 2), "C": (12, 2)},
}


class Rank:
    """One rank's cache, and by plain indexing the share of the state that it should hold."""

    def __init__(self, parts, dim_first, tp, tp_rank):
        from vllm.model_executor.layers.mamba.mamba_utils import create_conv_temporal_state_spec
        from vllm.v1.kv_cache_interface import MambaSpec

        def share(whole, most=None):
            count = min(tp, most or tp)
            return whole.chunk(count)[tp_rank * count // tp]

        noise = torch.Generator().manual_seed(0)
        shares = {
            name: share(torch.rand(channels, REMEMBERED, generator=noise).half(), most)
            for name, (channels, most) in parts.items()
        }
        conv = torch.cat(list(shares.values()))
        self.wanted = conv if dim_first else conv.T, share(torch.rand(8, 4, 6, generator=noise))

        shapes, dtypes = zip(*((tuple(s.shape), s.dtype) for s in self.wanted), strict=True)
        spec = create_conv_temporal_state_spec(
            MambaSpec(block_size=16, shapes=shapes, dtypes=dtypes),
            {name: len(channels) for name, channels in shares.items()},
            dim_first,
            {name: most for name, (_, most) in parts.items() if most},
        )
        pages = torch.zeros(BLOCKS, 1, 1, spec.page_size_bytes, dtype=torch.int8)
        self.states = spec.split_states(pages)
        layer = LayerSpec(
            0, 16, tp, types.PACKING_RANK, types.RETENTION_STATE, sections=sections_of(spec, tp)
        )
        self.cache = map_caches({"layer": pages}, {"layer": layer}, BLOCKS, tp)
        self.topology = topology_of([self.cache.map.description])


@pytest.mark.parametrize(("source_tp", "sink_tp"), [(8, 1), (1, 4), (4, 2), (4, 8)])
@pytest.mark.parametrize("dim_first", [False, True], ids=["SD", "DS"])
@pytest.mark.parametrize("parts", CONVOLUTIONS.values(), ids=list(CONVOLUTIONS))
def test_each_rank_gets_its_share_of_each_state(parts, dim_first, source_tp, sink_tp):
    sources = [Rank(parts, dim_first, source_tp, n) for n in range(source_tp)]
    for source in sources:
        for state, wanted in zip(source.states, source.wanted, strict=True):
            state[2] = wanted
    chunk = types.Chunk(end_token=5, blocks=[{"block_ids": [2]}])

    for tp_rank in range(sink_tp):
        reader, moved = Rank(parts, dim_first, sink_tp, tp_rank), 0
        plan = ReadPlan(sources[0].topology, reader.topology, tp_rank)
        for part in plan.parts(chunk, 0, [types.BlockRun(block_ids=[1])], last=True):
            source = sources[part.place[1]].cache
            [remote] = source.map.locate(Selection(part.chunk.blocks, part.slices))
            [local] = reader.cache.map.locate(part.target)
            [old], [new] = source.allocations, reader.cache.allocations
            for start, target, length in pair(remote.ranges, local.ranges):
                new[target : target + length] = old[start : start + length]
                moved += length

        for state, wanted in zip(reader.states, reader.wanted, strict=True):
            assert state[1].equal(wanted) and not state[[0, 2]].any()
        assert moved == sum(wanted.nbytes for wanted in reader.wanted)
