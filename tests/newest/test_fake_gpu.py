"""What kvrelay does to an engine on vLLM's CUDA platform, and which such engines pair."""

import contextlib
import json
from types import SimpleNamespace

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.kv_pb2 import Region
from kvrelay_connector.layout.ranges import CacheMap, Selection
from kvrelay_connector.layout.read_plan import ReadPlan
from kvrelay_connector.transport.nixl.pieces import Cutter
from kvrelay_core.address import Address
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.topology import mismatch
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.listeners import connector_config
from tests.newest.fake_gpu import FakeGpu

pytestmark = pytest.mark.slow

TCP, NIXL = (ConnectorConfig(transport=name).kv_transfer_config() for name in ("tcp", "nixl"))
NIXL_CONNECTOR = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_producer"})
TOKENS = 8192


@pytest.fixture(scope="module", params=["H100", "B200"])
def gpu(request, tmp_path_factory):
    with contextlib.closing(FakeGpu(request.param, tmp_path_factory.mktemp("gpu"))) as gpu:
        yield gpu


@pytest.fixture(scope="module")
def build(gpu):
    built = {}

    def build(model, tp=1, **flags):
        if (key := (model, tp, *flags.items())) not in built:
            engine, cache = gpu.engine(NIXL, model, tp, **flags)
            built[key] = SimpleNamespace(
                engine=types.Engine.FromString(engine),
                cache=CacheMap(types.RankCache.FromString(cache)),
            )
        return built[key]

    return build


def as_started_by_a_sidecar(role):
    local = Address("127.0.0.1", 0)
    listeners = dict.fromkeys(("listen", "peer_listen", "kv_listen"), local)
    config = SidecarConfig(role=role, control=(local,), engine_command=("vllm",), **listeners)
    return connector_config(config, "unix:sidecar").kv_transfer_config()


def as_started_by_a_released_sidecar(role):
    config = {"kv_role": "kv_both", "kv_connector_extra_config": {"role": role}}
    return json.dumps(json.loads(TCP) | config)


@pytest.mark.parametrize(
    ("compilation", "mode"),
    [
        ({}, "FULL_AND_PIECEWISE"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, "FULL_DECODE_ONLY"),
        ({"cudagraph_mode": "FULL_DECODE_ONLY", "mode": 0}, "FULL_DECODE_ONLY"),
    ],
    ids=["default", "decode only", "not compiled"],
)
def test_each_role_gets_plain_vllms_graph_mode(gpu, compilation, mode):
    transfers = {
        None,
        *map(as_started_by_a_sidecar, (types.ROLE_PREFILL, types.ROLE_DECODE, types.ROLE_BOTH)),
        *map(as_started_by_a_released_sidecar, ("prefill", "decode", "both")),
    }
    for transfer in transfers:
        assert gpu.settings(transfer, compilation_config=compilation).graph_mode == mode, transfer


def test_nixl_gets_the_cache_that_nvlink_can_reach_as_with_nixl_connector(gpu):
    def extensible(transfer):
        return gpu.settings(transfer).extensible_cache

    assert (extensible(NIXL), extensible(NIXL_CONNECTOR)) == (False, False)
    assert (extensible(TCP), extensible(None)) == (True, True)


def descriptors(p, d):
    """How many NIXL needs for one layer of a chunk, on the reader's first rank."""

    def scattered(engine):
        blocks = TOKENS // engine.engine.topology.block_size
        return [types.BlockRun(block_ids=range(1, 2 * blocks, 2))]

    chunk, memory = types.Chunk(end_token=TOKENS, blocks=scattered(p)), [Region()]
    count = size = 0
    for part in ReadPlan(p.engine.topology, d.engine.topology, 0).parts(
        chunk, 0, scattered(d), True
    ):
        source = p.cache.locate(Selection(part.chunk.blocks, part.slices))[0]
        target = d.cache.locate(part.target)[0]
        count += sum(len(piece.local[1]) for piece in Cutter(memory, memory).pieces(source, target))
        size += target.size
    assert size * d.engine.topology.tp_size == 32 << 20
    return count


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp"), [(1, 1), (1, 2), (1, 8), (2, 4), (4, 1), (8, 2)]
)
def test_unequal_tp_takes_few_descriptors(build, prefill_tp, decode_tp):
    p, d = build("llama", prefill_tp), build("llama", decode_tp)
    assert mismatch(p.engine, d.engine) == ""
    assert descriptors(p, d) <= 512


def test_eight_ranks_to_one_take_one_descriptor_for_each_block_of_each_source_rank(build):
    """No layout could take fewer, since those lie apart in memory."""
    p = build("llama", 8)
    assert descriptors(p, build("llama")) == 8 * TOKENS // p.engine.topology.block_size


def test_mla_keeps_the_layout_that_its_backend_prefers(gpu, build):
    plain, _ = gpu.engine(None, "deepseek-v3")
    assert build("deepseek-v3").engine == types.Engine.FromString(plain)


@pytest.mark.parametrize(
    ("model", "prefill", "decode"),
    [
        ("qwen3-next", {"tp": 4}, {"tp": 2}),
        ("qwen3-next", {"tp": 2}, {"tp": 2, "enable_prefix_caching": False}),
        ("qwen3-next", {"tp": 4}, {"enable_prefix_caching": False}),
        ("gemma-4", {"tp": 2}, {"tp": 8}),
        ("llama", {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}),
    ],
    ids=str,
)
def test_engines_pair_as_in_vllms_recipes(build, model, prefill, decode):
    p, d = build(model, **prefill).engine, build(model, **decode).engine
    assert p != d
    assert mismatch(p, d) == ""


def test_expandable_segments_are_refused_by_name_before_any_model_is_built(gpu):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    with pytest.raises(ValueError, match=r"KvRelayConnector is incompatible .*expandable_segments"):
        gpu.settings(TCP, environment)


def test_step5s_sparse_attention_is_refused_by_name_before_any_weight_is_loaded(build):
    with pytest.raises(ValueError, match="Step5 DSA"):
        build("step5")
