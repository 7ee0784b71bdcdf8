"""Each family of models on real engines."""

import json
import subprocess
import sys

import pytest

from tests.engines.answers import greedy
from tests.engines.checks import decode_counters
from tests.engines.fleet import Engine
from tests.engines.matrix.harness import fresh_prompt, pair
from tests.engines.models import BLOCK, TINY_LAYERS, WINDOW, tiny_args, tiny_model
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

# Around each boundary, for the whole prompt and for all but its last token.
LENGTHS = [*range(5 * BLOCK - 1, 5 * BLOCK + 3), 1000]
LAYER_BLOCK_BYTES = BLOCK * 2 * 2 * 32 * 4  # Keys and values, heads, head size, float32.


def test_mla(tmp_path):
    # On a CPU, vLLM gives MLA blocks of 16 tokens, and neither chunked prefill nor a prefix cache.
    args = [*tiny_args(blocks=1024, max_len=2048, chunk=2048), "--attention-backend", "CPU_MLA"]
    with pair(tmp_path, tiny_model("mla"), args, shape={"block": 16}) as engines:
        transfers = engines.assert_equal([16, 17, 255, 256, 257, 1000])
        assert transfers[3].bytes_pulled == 256 * TINY_LAYERS * (512 + 64) * 4
        engines.assert_survives_cut(at=0)


def test_sliding_window(tmp_path):
    with pair(tmp_path, tiny_model("window"), tiny_args(), shape={"spared": 1}) as engines:
        engines.assert_equal([1, BLOCK + 1, WINDOW - 1, WINDOW + 1, *LENGTHS])

        [transfer] = engines.assert_equal([8 * WINDOW + 1])
        full, window = 8 * WINDOW // BLOCK, WINDOW // BLOCK
        assert transfer.bytes_pulled == TINY_LAYERS // 2 * (full + window) * LAYER_BLOCK_BYTES

        for role in ("prefill", "decode"):
            engines.assert_pulls_only_the_rest(role)
        engines.assert_survives_cut(kept=0)


def test_recurrent_hybrid(tmp_path):
    with pair(tmp_path, tiny_model("recurrent"), tiny_args(), shape={"spared": 1}) as engines:
        engines.assert_equal([1, 2, BLOCK + 1, *LENGTHS])

        [transfer] = engines.assert_equal([8 * BLOCK + 1])
        state = 2 * 128 * 4  # The convolution's last two inputs.
        assert transfer.bytes_pulled == TINY_LAYERS // 2 * (8 * LAYER_BLOCK_BYTES + state)

        for role in ("prefill", "decode"):
            engines.assert_pulls_only_the_rest(role)
        engines.assert_survives_cut(kept=0)


def test_ngram_speculation_on_decode_alone(tmp_path):
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    ngram |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    decode = ["--speculative-config", json.dumps(ngram)]
    with pair(tmp_path, tiny_model(), tiny_args(), decode=decode) as engines:
        engines.assert_equal(LENGTHS)

        # A random model repeats nothing by itself. With three tokens to choose from, it must.
        few = [500, 501, 502]
        engines.check([greedy(fresh_prompt(2 * BLOCK - 2), 60, allowed_token_ids=few)])

        def speculated():
            counters = decode_counters(engines.fleet)
            accepted = counters["vllm:spec_decode_num_accepted_tokens_total"]
            assert 0 < accepted < counters["vllm:spec_decode_num_draft_tokens_total"]

        eventually(speculated, timeout=20)
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut()


def test_fp8_cache(tmp_path):
    args = [*tiny_args(), "--kv-cache-dtype", "fp8"]
    if not _has_avx512():
        plain = Engine(tmp_path / "plain.log", tiny_model(), args)
        with pytest.raises(RuntimeError, match="has exited"):
            plain.wait_ready()
        assert "FP8 KV cache on CPU requires x86 with AVX-512" in plain.log.read_text()
        return

    with pair(tmp_path, tiny_model(), args) as engines:
        # One at a time, so that both sides round the same sums to 8 bits.
        for length in LENGTHS:
            [transfer] = engines.assert_equal([length])
        assert transfer.bytes_pulled == TINY_LAYERS * 8 * LAYER_BLOCK_BYTES // 4
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut()


def _has_avx512():
    asked = "import torch; print(torch.cpu._is_avx512_supported())"
    return subprocess.check_output([sys.executable, "-c", asked], text=True).strip() == "True"
