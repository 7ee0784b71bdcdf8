"""Speculation with a draft that has KV of its own, on real engines."""

import json

import pytest

from tests.engines.answers import greedy
from tests.engines.checks import decode_counters
from tests.engines.fleet import metrics
from tests.engines.models import BLOCK, TINY_LAYERS, eagle3_draft, tiny_args, tiny_model
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually
from tests.newest.inspected import (
    assert_drafts_kv_is_plain_vllms,
    assert_drafts_kv_is_wrong_without,
    assert_next_turn_reuses_the_prefix,
    assert_wrong_without,
    inspected_pair,
)

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

LATENT_BYTES = (512 + 64) * 4
DRAFTED = "vllm:spec_decode_num_draft_tokens_total"
ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"
LENGTHS = (2 * BLOCK, 2 * BLOCK + 1, 2 * BLOCK + 2, 600)


def speculating(method="mtp", tokens=2, **more):
    config = json.dumps({"method": method, "num_speculative_tokens": tokens, **more})
    return [*tiny_args(blocks=256), "--speculative-config", config]


def test_mtp_accepts_the_drafts_that_plain_vllm_accepts(tmp_path):
    with inspected_pair(tmp_path, tiny_model("mtp"), speculating()) as engines:
        lengths, calibration = (2 * BLOCK, 2 * BLOCK + 1, 600), decode_counters(engines.fleet)
        for length in lengths:
            [transfer] = engines.check([greedy(fresh_prompt(length), 24)])
            blocks = -(-length // BLOCK)
            assert transfer.bytes_pulled == blocks * BLOCK * (TINY_LAYERS + 1) * LATENT_BYTES

        def speculated_alike():
            ours, plain = decode_counters(engines.fleet) - calibration, metrics(engines.plain.http)
            assert ours[ACCEPTED] == plain[ACCEPTED]
            # vLLM pads the step on a pulled prompt's last token with two drafts that always fail.
            assert ours[DRAFTED] == plain[DRAFTED] + 2 * len(lengths)
            assert 0 < ours[ACCEPTED] < ours[DRAFTED]

        eventually(speculated_alike, timeout=20)
        assert_drafts_kv_is_plain_vllms(engines, 600)
        engines.assert_survives_cut()


def test_qwen3_next_with_mtp(tmp_path):
    model, shape = tiny_model("gated-delta-mtp"), {"spared": 1, "block": 16}
    with inspected_pair(tmp_path, model, speculating(), shape=shape) as engines:
        calibration = decode_counters(engines.fleet)
        for length in LENGTHS:
            assert_drafts_kv_is_plain_vllms(engines, length)

        def some_drafts_were_rejected():
            counted = decode_counters(engines.fleet) - calibration
            assert 0 < counted[ACCEPTED] < counted[DRAFTED]

        eventually(some_drafts_were_rejected, timeout=20)
        engines.assert_survives_cut(kept=0)
        assert_next_turn_reuses_the_prefix(engines)
        assert_wrong_without(engines, "linear_attn")
        assert_drafts_kv_is_wrong_without(engines, "mtp")


def test_a_state_that_drafts_have_widened_is_joined_from_two_ranks(tmp_path):
    model, shape = tiny_model("gated-delta-mtp"), {"spared": 1, "block": 16}
    with inspected_pair(tmp_path, model, speculating(), shape=shape, prefill=["-tp", 2]) as engines:
        for length in LENGTHS[1:3]:
            assert_drafts_kv_is_plain_vllms(engines, length)


def test_mtp_with_a_module_for_each_draft(tmp_path):
    model, args = tiny_model("three-mtp-modules"), speculating(tokens=3)
    with inspected_pair(tmp_path, model, args, shape={"spared": 3}) as engines:
        for length in (*LENGTHS, 2 * BLOCK + 3):
            assert_drafts_kv_is_plain_vllms(engines, length, layers=3)
        engines.assert_survives_cut()
        assert_next_turn_reuses_the_prefix(engines)
        assert_drafts_kv_is_wrong_without(engines, rf"layers\.{TINY_LAYERS + 2}", layers=3)


def test_eagle_3(tmp_path):
    args = speculating("eagle3", model=eagle3_draft())
    with inspected_pair(tmp_path, tiny_model(), args) as engines:
        for length in LENGTHS:
            assert_drafts_kv_is_plain_vllms(engines, length)
        engines.assert_survives_cut()
        assert_next_turn_reuses_the_prefix(engines)
        assert_drafts_kv_is_wrong_without(engines, rf"layers\.{TINY_LAYERS}")
