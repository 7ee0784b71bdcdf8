"""Recurrent hybrids whose prefill and decode engines differ as in vLLM's recipes."""

import pytest

from tests.engines.models import BLOCK, TINY_LAYERS, tiny_args, tiny_model
from tests.engines.pair import pair

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

LENGTHS = [2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2, 600]
TOKEN_BYTES = 2 * 2 * 32 * 4  # Keys and values, heads, head size, float32.
# The convolution's last three inputs of Q, K and V, and a matrix for each value head.
STATE_BYTES = (3 * (64 + 64 + 128) + 4 * 32 * 32) * 4


def bytes_of(tokens, states):
    return TINY_LAYERS // 2 * (tokens * TOKEN_BYTES + states * STATE_BYTES)


def hybrids(folder, **sides):
    return pair(folder, tiny_model("gated-delta"), tiny_args(), shape={"spared": 1}, **sides)


def test_two_ranks_prefill_for_one(tmp_path):
    with hybrids(tmp_path, prefill=["-tp", 2]) as engines:
        _, on_a_boundary, with_a_checkpoint, _ = engines.assert_equal(LENGTHS)
        assert on_a_boundary.bytes_pulled == bytes_of(2 * BLOCK, states=1)
        assert with_a_checkpoint.bytes_pulled == bytes_of(3 * BLOCK, states=2)
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut(kept=0)


def test_one_rank_prefills_for_two_that_have_larger_blocks_and_no_prefix_cache(tmp_path):
    decode = ["-tp", 2, "--block-size", 3 * BLOCK // 2, "--no-enable-prefix-caching"]
    with hybrids(tmp_path, decode=decode) as engines:
        transfers = engines.assert_equal(LENGTHS)
        assert transfers[1].bytes_pulled == bytes_of(2 * BLOCK, states=1)
