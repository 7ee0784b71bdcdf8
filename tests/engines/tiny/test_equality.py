import numpy as np
import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import STREAMED, ask, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled, check_batch, check_cached_prefixes, warm
from tests.engines.models import BLOCK

pytestmark = [pytest.mark.engine, pytest.mark.every_release]

LENGTHS = [1, 127, 128, 129, 255, 256, 257, 383, 384, 385, 511, 512, 513, 1000, 2049]


def test_concurrent_requests_equal_plain_vllm_and_use_every_instance(fleet, plain):
    bodies = [greedy(token_ids(length, "whole")) for length in LENGTHS]
    bodies += [greedy(token_ids(length, "streamed"), **STREAMED) for length in LENGTHS]
    transfers = [t for t in check_batch(fleet, plain, bodies) if t.tokens_pulled]

    assert {t.prefill for t in transfers} | {t.decode for t in transfers} == fleet.instances.keys()
    assert len(transfers[-1].attempts[0].chunks) >= 8


@pytest.mark.parametrize("roles", [["prefill"], ["decode"], ["prefill", "decode"]], ids="+".join)
def test_a_cached_prefix_is_matched_by_position(fleet, plain, roles):
    tails = [1, BLOCK - 1, BLOCK, BLOCK + 1, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1, 700]
    check_cached_prefixes(fleet, plain, roles, 3 * BLOCK, tails)


def test_prefixes_of_different_lengths_on_the_two_sides(fleet, plain):
    prompt = token_ids(1100, "uneven")
    warm(fleet.having_role("prefill"), greedy(prompt[:700]))
    warm(fleet.having_role("decode"), greedy(prompt[:300]))
    check_batch(fleet, plain, [greedy(prompt)], cached=2 * BLOCK)


@pytest.mark.parametrize("overlap", ["OVERLAP_CHUNK", "OVERLAP_NONE"])
def test_less_overlap_gives_the_same_answer_later(fleet, plain, overlap):
    with fleet.policy(overlap=overlap):
        [transfer] = check_batch(fleet, plain, [greedy(token_ids(900, overlap))])
    chunks = transfer.attempts[0].chunks
    assert len(chunks) >= 4
    for chunk in chunks:
        awaited = chunk if overlap == "OVERLAP_CHUNK" else chunks[-1]
        assert chunk.pull_start_ms >= awaited.layer_computed_ms[-1] - 1


def corrupt(_, passing):
    if passing.index == 1 and passing.read.chunk.start_token == 256:
        np.frombuffer(passing.data, np.float32)[:] *= -1


def test_corrupt_bytes_fail_the_comparison(fleet, plain):
    body = greedy(token_ids(700, "corrupt"))
    with fleet.kv_rule(corrupt):
        answer = ask(fleet["decode-0"].http, body)
    assert_pulled(fleet.transfer(answer), 700)
    expected = ask(plain.http, body)
    with pytest.raises(AssertionError, match="log-probability 0 is off"):
        assert_equal(answer, expected)


def test_checksums_turn_corruption_into_a_failed_pull(fleet, plain):
    body = greedy(token_ids(700, "checksum"))
    with fleet.policy(checksum=True):
        check_batch(fleet, plain, [greedy(token_ids(700, "intact"))])
        with fleet.kv_rule(corrupt):
            answer = ask(fleet["decode-0"].http, body)
    transfer = fleet.transfer(answer)
    assert_equal(answer, ask(plain.http, body))
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (256, 444)
    assert transfer.failure.reason == types.FAILURE_REASON_CHECKSUM_MISMATCH


def test_one_prompt_under_two_salts_shares_nothing(fleet, plain):
    for salt in ("a", "b", "c"):
        check_batch(fleet, plain, [greedy(token_ids(500, "salt"), cache_salt=salt)])


def test_two_requests_with_one_id_are_both_right(fleet, plain):
    bodies = [greedy(token_ids(600, n), request_id="twin") for n in range(4)]
    check_batch(fleet, plain, bodies)
