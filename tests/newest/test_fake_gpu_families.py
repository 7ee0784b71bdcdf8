"""Caches that only a GPU can compute, as vLLM plans them there, moved between stepped engines."""

import contextlib

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.topology import mismatch
from tests.newest.fake_gpu import FakeGpu
from tests.newest.fake_gpu.models import STEP_TOKENS

pytestmark = pytest.mark.slow

LENGTHS = (1023, 1024, 1025, 1026, 1300)
FP8 = {"kv_cache_dtype": "fp8"}
RING, REPLAYED_WINDOW = (types.RETENTION_STATE, False), (types.RETENTION_WINDOW, False)
LOCAL_CHUNKS = types.RETENTION_CHUNK, True
SHARDED = {"tp": 2, "decode_context_parallel_size": 2}


@pytest.fixture(scope="module")
def gpus(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(
                contextlib.closing(FakeGpu(name, tmp_path_factory.mktemp(name)))
            )
            for name in ("H100", "B200")
        }


@pytest.mark.parametrize(
    ("gpu", "model", "flags"),
    [
        ("H100", "deepseek-v3.2", FP8),
        ("B200", "glm-5", FP8),
        ("B200", "llama", {"kv_cache_dtype": "nvfp4"}),
        ("H100", "deepseek-v3", SHARDED),
        ("H100", "deepseek-v3", SHARDED | {"cp_kv_cache_interleave_size": 64}),
        ("H100", "deepseek-v3.2", FP8 | SHARDED),
    ],
    ids=str,
)
def test_caches_that_keep_every_token(gpus, gpu, model, flags):
    moved = gpus[gpu].transfers(model, LENGTHS, **flags)
    [group] = moved.groups
    assert group.context_ranks == flags.get("decode_context_parallel_size", 1)
    assert moved.accounts == [(0, length, 0, 1) for length in LENGTHS]
    assert moved.next_turn == (1280, 20 + STEP_TOKENS, 0)
    assert moved.cut == (0, STEP_TOKENS, 1300 - STEP_TOKENS)
    assert moved.lent == 1280 + STEP_TOKENS


@pytest.mark.parametrize(
    ("model", "kinds"),
    [("deepseek-v4.1", {RING, REPLAYED_WINDOW}), ("llama-4", {LOCAL_CHUNKS})],
    ids=["deepseek-v4.1", "llama-4"],
)
def test_caches_that_cannot_rewind(gpus, model, kinds):
    moved = gpus["H100"].transfers(model, LENGTHS, language_model_only=True, **FP8)
    assert {(it.retention, it.cacheable) for it in moved.groups if not it.keeps_all} == kinds
    assert moved.accounts == [(0, length - 1, 0, 1) for length in LENGTHS]
    assert moved.next_turn == (1280, 19 + STEP_TOKENS, 0)
    assert moved.cut == (0, 0, 1299)
    assert moved.lent == 1280 + STEP_TOKENS


@pytest.mark.parametrize("gpu", ["H100", "B200"])
def test_deepseek_v4_moves_whole_blocks_so_that_the_next_turn_can_resume(gpus, gpu):
    moved = gpus[gpu].transfers("deepseek-v4", (200, *LENGTHS), block_size=256, **FP8)
    pulled_and_computed = [(199, 1), (768, 255), (768, 256), (1024, 1), (1024, 2), (1280, 20)]
    assert moved.accounts == [(0, pulled, 0, computed) for pulled, computed in pulled_and_computed]
    assert moved.next_turn == (1280, STEP_TOKENS, 0)
    assert "model.layers.3.attn" in moved.watched, "its start would publish the earlier layers"
    assert moved.cut == (0, 0, 1280)
    assert moved.lent == 1280 + STEP_TOKENS


@pytest.mark.parametrize(
    ("prefill", "decode", "field"),
    [
        (SHARDED, {"tp": 2}, "context_parallelism"),
        (SHARDED, SHARDED | {"cp_kv_cache_interleave_size": 64}, "context_parallelism"),
        (SHARDED, SHARDED | {"tp": 4}, "tensor_parallel_size"),
    ],
    ids=str,
)
def test_context_parallelism_pairs_only_at_equal_sizes(gpus, prefill, decode, field):
    transfer = ConnectorConfig().kv_transfer_config()
    p, d = (
        types.Engine.FromString(gpus["H100"].engine(transfer, "deepseek-v3", **flags)[0])
        for flags in (prefill, decode)
    )
    assert mismatch(p, d).startswith(f"{field} differs")
