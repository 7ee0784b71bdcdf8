"""What a transfer must look like. A fallback gives the right text too, so text proves nothing."""

import itertools
from collections import Counter

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.models import BLOCK
from tests.engines.processes import eventually

COMPUTED = "vllm:prompt_tokens_by_source_total:local_compute"
TRANSFERRED = "vllm:prompt_tokens_by_source_total:external_kv_transfer"


def assert_pulled(transfer, prompt_tokens, cached=0, block=BLOCK, spared=0):
    """All that the decode instance lacked was pulled, unless that was one `block` or less.

    The last `spared` tokens are no part of the transfer, for a model that cannot rewind.
    """
    prompt_tokens = max(1, prompt_tokens - spared)
    missing = prompt_tokens - cached
    pulled = missing if missing > block else 0
    assert transfer.state == types.TRANSFER_STATE_COMPLETED, transfer
    assert (transfer.prompt_tokens, transfer.tokens_cached) == (prompt_tokens, cached), transfer
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (pulled, 0), transfer
    assert (transfer.bytes_pulled > 0) == (pulled > 0), transfer


def decode_counters(fleet):
    return sum((decode.engine_metrics() for decode in fleet.having_role("decode")), Counter())


def check_batch(fleet, plain, bodies, cached=0, block=BLOCK, spared=0):
    """Send `bodies` at once through every sidecar, and hold each answer and transfer to account.

    vLLM's own counters must agree with kvrelay's on what the decode engines did not compute.
    """
    before = decode_counters(fleet)
    answers = ask_all([instance.http for instance in fleet.instances.values()], bodies)
    transfers = [fleet.transfer(answer) for answer in answers]
    for body, answer, transfer in zip(bodies, answers, transfers, strict=True):
        expected = ask(plain.http, body)
        assert_equal(answer, expected)
        assert_pulled(transfer, answer.usage[0], cached, block, spared)

    def counters_agree():
        counted = decode_counters(fleet) - before
        assert counted[TRANSFERRED] == sum(t.tokens_pulled for t in transfers)
        unpulled = [t.prompt_tokens - t.tokens_cached - t.tokens_pulled for t in transfers]
        spared_tokens = sum(a.usage[0] for a in answers) - sum(t.prompt_tokens for t in transfers)
        assert counted[COMPUTED] == sum(unpulled) + spared_tokens
        assert max(unpulled) <= block

    eventually(counters_agree, timeout=20)
    return transfers


def warm(instances, body):
    """Put a prompt in these engines' prefix caches."""
    for instance in instances:
        with instance.engine_http() as engine:
            ask(engine, body | {"max_tokens": 1})


def check_cached_prefixes(fleet, plain, roles, prefix, tails):
    """One prompt per tail length, whose first `prefix` tokens every instance of `roles` has."""
    prompts = [token_ids(prefix + tail, roles) for tail in tails]
    for prompt, role in itertools.product(prompts, roles):
        warm(fleet.having_role(role), greedy([*prompt[:prefix], 5]))
    bodies = [greedy(prompt, 4) for prompt in prompts]
    check_batch(fleet, plain, bodies, cached=prefix if "decode" in roles else 0)
