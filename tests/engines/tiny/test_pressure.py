"""A second model on the same control plane, with pools that hold about two prompts."""

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, ask_all, assert_equal, greedy, greedy_chat, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.models import tiny_args, tiny_model
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

PROMPT = 630  # Five blocks and three chunks. Its eleventh output token needs a sixth block.


@pytest.fixture(scope="module")
def cramped(running_fleet):
    args = tiny_args("cramped", blocks=11, max_len=1024)
    other_template = ["--chat-template", "{{ messages[0].content }}"]
    instances = [
        running_fleet.serve("prefill-cramped", tiny_model(), args + other_template),
        running_fleet.serve("decode-cramped", tiny_model(), args),
    ]
    running_fleet.wait_ready()
    yield instances
    for instance in instances:
        running_fleet.remove(instance)


def preemptions(instance):
    return instance.engine_metrics()["vllm:num_preemptions_total"]


def flood(fleet, plain, seed, count=40):
    bodies = [greedy(token_ids(PROMPT, f"{seed} {n}"), 60) for n in range(count)]
    gateways = [instance.http for instance in fleet.instances.values()]
    answers = ask_all(gateways, [body | {"model": "cramped"} for body in bodies])
    for answer, expected in zip(answers, ask_all([plain.http], bodies), strict=True):
        assert_equal(answer, expected)
        assert_pulled(fleet.transfer(answer), PROMPT)
    return [fleet.transfer(answer) for answer in answers]


def test_forty_requests_pass_through_pools_of_two_prompts(fleet, plain, cramped):
    other = background(ask, cramped[1].http, greedy(token_ids(PROMPT, "other"), model="tiny"))
    transfers = flood(fleet, plain, "flood")

    assert {(t.prefill, t.decode) for t in transfers} == {("prefill-cramped", "decode-cramped")}
    assert preemptions(cramped[1]) > 0
    assert fleet.transfer(other.result()).decode in ("decode-0", "decode-1")


def test_two_full_pools_that_each_need_the_other_do_not_deadlock(fleet, plain, cramped):
    for instance in cramped:
        fleet.admin.set_role(instance.id, types.ROLE_BOTH)
    try:
        with fleet.spreading():
            transfers = flood(fleet, plain, "both", count=16)
    finally:
        for instance, role in zip(cramped, (types.ROLE_PREFILL, types.ROLE_DECODE), strict=True):
            fleet.admin.set_role(instance.id, role)
    assert {t.decode for t in transfers} == {instance.id for instance in cramped}


def test_engines_with_different_chat_templates_share_no_block(fleet, plain, cramped):
    body = greedy_chat("a river runs " * 100)
    answer = ask(cramped[1].http, body | {"model": "cramped"})
    assert_equal(answer, ask(plain.http, body))
    transfer = fleet.transfer(answer)
    assert transfer.failure.reason == types.FAILURE_REASON_PROMPT_MISMATCH
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (0, answer.usage[0])


def test_past_the_queue_the_answer_is_429(fleet, cramped):
    post = cramped[1].http.post
    bodies = [greedy(token_ids(PROMPT, f"busy {n}"), 60, model="cramped") for n in range(12)]
    with fleet.policy(max_queued=2):
        asked = [background(post, "/v1/completions", json=body) for body in bodies]
        responses = [future.result() for future in asked]

    assert {response.status_code for response in responses} == {200, 429}
    for response in responses:
        if response.status_code == 429:
            assert int(response.headers["retry-after"]) >= 1
        else:
            assert_pulled(fleet.transfer(response), PROMPT)
