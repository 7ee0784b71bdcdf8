"""The models and cache formats that only the makers' GPU code path has, on real engines."""

import pytest

from tests.engines.models import BLOCK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import pair

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

LATENT_BYTES = (512 + 64) * 4


def test_mla_in_chunks_from_two_ranks_into_larger_blocks(tmp_path):
    prefill = ["-tp", 2, "--block-size", BLOCK // 2]
    with pair(tmp_path, tiny_model("mla"), tiny_args(blocks=256), prefill=prefill) as engines:
        _, whole_blocks, _, longest = engines.assert_equal()
        assert whole_blocks.bytes_pulled == 2 * BLOCK * TINY_LAYERS * LATENT_BYTES
        assert len(longest.attempts[0].chunks) >= 4
        for role in ("prefill", "decode"):
            engines.assert_pulls_only_the_rest(role)
        engines.assert_survives_cut()


def test_gated_delta_hybrid(tmp_path):
    with pair(tmp_path, tiny_model("gated-delta"), tiny_args(), shape={"spared": 1}) as engines:
        engines.assert_equal([2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2, 600])
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut(kept=0)


def test_another_layout_and_block_size_on_each_side(tmp_path):
    with pair(
        tmp_path,
        tiny_model(),
        tiny_args(),
        prefill=["--block-size", BLOCK // 4],
        prefill_env={"VLLM_KV_CACHE_LAYOUT": "BLNHC"},
    ) as engines:
        layouts = {record.engine.fingerprint["layout"] for record in engines.fleet.records()}
        assert layouts == {"BLNHC", "LBHNC"}
        engines.assert_equal()
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut()
