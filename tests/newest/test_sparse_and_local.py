"""Attention that reads only a part of the prompt, on real engines."""

import pytest

from tests.engines.matrix.samples import sample
from tests.engines.models import (
    BLOCK,
    LOCAL_CHUNK,
    TINY_LAYERS,
    TOP_K,
    tiny_args,
    tiny_model,
)
from tests.newest.inspected import (
    assert_next_turn_reuses_the_prefix,
    assert_wrong_without,
    inspected_pair,
)

pytestmark = [pytest.mark.engine, pytest.mark.matrix]


def test_deepseek_v32_past_its_top_k(tmp_path):
    with inspected_pair(tmp_path, tiny_model("sparse"), tiny_args(blocks=256)) as engines:
        # One at a time, so that both sides round the same sums to the indexer's eight bits.
        for length in (2 * TOP_K - 1, 2 * TOP_K + 1, 5 * TOP_K):
            [transfer] = engines.assert_equal([length])
        latent, indexers_key = (512 + 64) * 4, 128 + 4
        assert transfer.bytes_pulled == length * TINY_LAYERS * (latent + indexers_key)
        engines.assert_survives_cut()
        assert_next_turn_reuses_the_prefix(engines)
        assert_wrong_without(engines, "indexer")


def test_llama_4_across_a_chunk_boundary(tmp_path):
    shape = {"spared": 1, "block": 16}
    with inspected_pair(tmp_path, tiny_model("chunked"), tiny_args(), shape=shape) as engines:
        lengths = [2 * LOCAL_CHUNK + past for past in (-3, 0, 1, 2, BLOCK + 2)]
        *_, on_the_boundary, _, past_it = engines.assert_equal(lengths)
        # Three layers in four are local, and only their current chunk moves.
        layer_block, blocks = BLOCK * 2 * 2 * 32 * 4, 2 * LOCAL_CHUNK // BLOCK
        assert on_the_boundary.bytes_pulled == blocks * layer_block
        assert past_it.bytes_pulled == (blocks + 2 + 3 * 2) * layer_block
        engines.assert_survives_cut(kept=0)
        assert_next_turn_reuses_the_prefix(engines, 2 * LOCAL_CHUNK + BLOCK + 40)
        choices, computed = sample(engines, 5 * BLOCK + 40, top_k=1)
        assert computed == len(choices)
        assert_wrong_without(engines, r"layers\.[012]\.")
