"""Each family of models on real engines."""

import json
import os
import subprocess
import sys

import pytest

from tests.engines.answers import greedy
from tests.engines.builds import CPU_BUILD
from tests.engines.checks import decode_counters
from tests.engines.fleet import Engine
from tests.engines.matrix.samples import sample
from tests.engines.models import (
    BLOCK,
    ENGINE_ENV,
    TINY_LAYERS,
    TORCH_ROPE,
    WINDOW,
    tiny_args,
    tiny_model,
)
from tests.engines.pair import fresh_prompt, pair
from tests.engines.processes import eventually

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

# Around each boundary, for the whole prompt and for all but its last token.
LENGTHS = [*range(5 * BLOCK - 1, 5 * BLOCK + 3), 1000]
LAYER_BLOCK_BYTES = BLOCK * 2 * 2 * 32 * 4  # Keys and values, heads, head size, float32.
# With windows or states, prefill stops a token early, and anything over 16 tokens is pulled.
CANNOT_REWIND = {"spared": 1, "block": 16}


def assert_choices_compute_only_the_last_token(engines):
    """The prefix cache has no window or state for the end of this prompt, so it is copied."""
    choices, computed = sample(engines, 5 * BLOCK + 40, top_k=1)
    assert computed == len(choices)


def test_mla(tmp_path):
    # On a CPU, vLLM gives MLA blocks of 16 tokens, and neither chunked prefill nor a prefix cache.
    args = [*tiny_args(blocks=1024, max_len=2048, chunk=2048), "--attention-backend", "CPU_MLA"]
    with pair(tmp_path, tiny_model("mla"), [*args, *TORCH_ROPE], shape={"block": 16}) as engines:
        transfers = engines.assert_equal([16, 17, 255, 256, 257, 1000])
        engines.assert_survives_cut(at=0)
        assert transfers[3].bytes_pulled == 256 * TINY_LAYERS * (512 + 64) * 4


@pytest.mark.every_release
def test_sliding_window(tmp_path):
    with pair(tmp_path, tiny_model("window"), tiny_args(), shape=CANNOT_REWIND) as engines:
        engines.assert_equal([1, BLOCK + 1, WINDOW - 1, WINDOW + 1, *LENGTHS])

        [transfer] = engines.assert_equal([8 * WINDOW + 1])
        full, window = 8 * WINDOW // BLOCK, WINDOW // BLOCK
        assert transfer.bytes_pulled == TINY_LAYERS // 2 * (full + window) * LAYER_BLOCK_BYTES

        for role in ("prefill", "decode"):
            engines.assert_pulls_only_the_rest(role)
        engines.assert_survives_cut(kept=0)
        assert_choices_compute_only_the_last_token(engines)


@pytest.mark.every_release
def test_recurrent_hybrid(tmp_path):
    args = [*tiny_args(), *TORCH_ROPE]
    with pair(tmp_path, tiny_model("recurrent"), args, shape=CANNOT_REWIND) as engines:
        engines.assert_equal([1, 2, 17, 18, BLOCK + 1, *LENGTHS])
        for role in ("prefill", "decode"):
            engines.assert_pulls_only_the_rest(role)
        engines.assert_survives_cut(kept=0)

        [transfer] = engines.assert_equal([8 * BLOCK + 1])
        state = 2 * 128 * 4  # The convolution's last two inputs.
        assert transfer.bytes_pulled == TINY_LAYERS // 2 * (8 * LAYER_BLOCK_BYTES + state)
        # Past a block boundary, the checkpoint is a second state.
        [transfer] = engines.assert_equal([8 * BLOCK + 2])
        assert transfer.bytes_pulled == TINY_LAYERS // 2 * (9 * LAYER_BLOCK_BYTES + 2 * state)
        assert_choices_compute_only_the_last_token(engines)


def test_mla_and_recurrent_cases_need_torch_rope_since_the_cpu_kernel_is_wrong():
    asked = """
import torch, vllm._custom_ops as ops
by_head, angles = torch.ones(5, 4, 32), torch.linspace(0, 1, 256).view(8, 32)
flat = by_head.flatten(1).clone()
for queries in (by_head, flat):
    ops.rotary_embedding(torch.arange(5), queries, queries.clone(), 32, angles, True)
print(torch.allclose(by_head.flatten(1), flat))
"""
    assert _answer_of(asked) == "False"


@pytest.mark.every_release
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


@pytest.mark.every_release
def test_fp8_cache(tmp_path):
    args = [*tiny_args(), "--kv-cache-dtype", "fp8"]
    if CPU_BUILD and _answer_of("import torch; print(torch.cpu._is_avx512_supported())") != "True":
        plain = Engine(tmp_path / "plain.log", tiny_model(), args)
        with pytest.raises(RuntimeError, match="has exited"):
            plain.wait_ready()
        assert "FP8 KV cache on CPU requires x86 with AVX-512" in plain.log.read_text()
        pytest.xfail("vLLM has no FP8 cache on this processor")

    with pair(tmp_path, tiny_model(), args) as engines:
        # One at a time, so that both sides round the same sums to 8 bits.
        for length in LENGTHS:
            [transfer] = engines.assert_equal([length])
        assert transfer.bytes_pulled == TINY_LAYERS * 8 * LAYER_BLOCK_BYTES // 4
        engines.assert_pulls_only_the_rest()
        engines.assert_survives_cut()


def _answer_of(program):
    command = [sys.executable, "-c", program]
    return subprocess.check_output(command, env=os.environ | ENGINE_ENV, text=True).split()[-1]
