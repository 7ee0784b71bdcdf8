"""Two real engines compute one prompt together. The `fleet` fixture checks that it ends clean."""

import subprocess
import sys

import pytest

from kvrelay.v1 import admin_pb2 as admin
from tests.engines.answers import ask, ask_all, assert_equal, greedy, greedy_chat, words
from tests.engines.builds import ON_GPU
from tests.engines.checks import COMPUTED, assert_pulled
from tests.engines.models import BLOCK, TINY_CHUNK
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually
from tests.engines.striped import RING, check_striped, counters, striping

pytestmark = [pytest.mark.engine, pytest.mark.every_release]

STRIPE = TINY_CHUNK
LENGTHS = [BLOCK + 1, *(n * STRIPE + off for n in (2, 4) for off in (-1, 0, 1)), 2000]
if ON_GPU:  # A last stripe of one token runs in a full CUDA graph: `tests/gpu` has that case.
    LENGTHS = [length for length in LENGTHS if length % BLOCK != 1]


@pytest.fixture(autouse=True)
def stripes(fleet):
    with striping(fleet), fleet.drained("decode-1"):
        yield


@pytest.mark.parametrize("length", LENGTHS)
def test_lengths_around_the_boundaries(fleet, plain, length):
    check_striped(fleet, plain, greedy(fresh_prompt(length)))


@pytest.mark.parametrize("body", [greedy(words(1501)), greedy_chat(words(1502))], ids=["", "chat"])
def test_a_text_whose_length_is_only_estimated(fleet, plain, body):
    check_striped(fleet, plain, body)


def test_with_checksums(fleet, plain):
    with fleet.policy(checksum=True):
        check_striped(fleet, plain, greedy(fresh_prompt(1000)))


@pytest.mark.parametrize("cached", [BLOCK, 5 * BLOCK])
def test_a_prefix_that_one_engine_has_cached(fleet, plain, cached):
    prompt = fresh_prompt(2000)
    with fleet.drained("decode-0", "prefill-0"):
        ask(fleet["prefill-1"].http, greedy([*prompt[:cached], 5], 1))
    with fleet.policy(share_caches=False):
        last = check_striped(fleet, plain, greedy(prompt), cached)
    assert last.attempts[0].choice.split()[3] == "prefill-1,"


def test_a_history_that_the_decode_engine_lends(fleet, plain):
    prompt, history = fresh_prompt(4000), 24 * BLOCK
    with fleet.drained(*RING):
        ask(fleet["decode-0"].http, greedy([*prompt[:history], 5], 1))
    check_striped(fleet, plain, greedy(prompt), history, cached_on_decode=history)


def test_both_engines_keep_the_prompt_cached(fleet, plain):
    prompt = fresh_prompt(8 * STRIPE)
    last = check_striped(fleet, plain, greedy(prompt))
    body = greedy([*prompt, 5])
    for name in RING:
        counted = counters([fleet[name]])
        with fleet[name].engine_http() as engine:
            assert_equal(ask(engine, body), ask(plain.http, body))
        lacked = 1 if name == last.prefill else STRIPE + 1

        def computed_only_what_it_lacked(name=name, counted=counted, lacked=lacked):
            assert counted()[name][COMPUTED] == lacked

        eventually(computed_only_what_it_lacked)


def test_the_decode_engine_pulls_each_round_as_a_chunk_and_the_records_show_the_stripes(
    fleet, plain
):
    last = check_striped(fleet, plain, greedy(fresh_prompt(6 * STRIPE)))
    chunks = [(chunk.start_token, chunk.end_token) for chunk in last.attempts[0].chunks]
    # The first round is part of the second's chunk if the last stripe's leg comes after it.
    assert chunks[-1] == (4 * STRIPE, 6 * STRIPE) and len(chunks) >= 2

    first, second = (stripe.instance for stripe in last.stripes[:2])
    assert {first, second} == set(RING)
    for stripe in last.stripes:
        assert stripe.instance == (first, second)[stripe.start_token // STRIPE % 2]
        assert stripe.end_token - stripe.start_token == STRIPE
    assert last.stripes[-1].end_token == 6 * STRIPE
    request = fleet.admin.request(last.request_id)
    assert [leg.kind for leg in request.legs] == [
        *[admin.LEG_KIND_STRIPE] * 6,
        admin.LEG_KIND_ANSWER,
    ]
    command = ["transfers", "get", last.id, "--control", fleet.address]
    shown = subprocess.check_output([sys.executable, "-m", "kvrelay_cli", *command], text=True)
    assert f"{STRIPE}-{2 * STRIPE} {second}" in shown and "6 of 6" in shown


def test_prompts_that_come_together_are_all_answered(fleet, plain):
    """The first is striped, and the others queue behind it or make an engine decline."""
    bodies = [greedy(fresh_prompt(1500)) for _ in range(4)]
    answers = ask_all([instance.http for instance in fleet.instances.values()], bodies)
    transfers = [fleet.transfer(answer) for answer in answers]
    for body, answer, transfer in zip(bodies, answers, transfers, strict=True):
        assert_equal(answer, ask(plain.http, body))
        assert_pulled(transfer, 1500)
    assert any(transfer.HasField("stripe") for transfer in transfers)


def test_an_engine_with_a_stream_that_the_planner_does_not_know_of_declines(fleet, plain):
    body, answers = greedy(fresh_prompt(1500)), []

    def stripe_once(_):
        if not answers:
            answers.append(ask(fleet["decode-0"].http, body))
            raise InterruptedError

    with fleet["prefill-1"].engine_http() as engine, pytest.raises(InterruptedError):
        ask(engine, greedy(fresh_prompt(8), 4000, stream=True), stripe_once)
    assert_equal(answers[0], ask(plain.http, body))
    assert_pulled(transfer := fleet.transfer(answers[0]), 1500)
    declined, alone = transfer.attempts
    assert "declined its stripe" in declined.failure.detail and alone.prefill == "prefill-0"


def test_the_record_says_why_a_prompt_was_not_striped(fleet, plain):
    body = greedy(fresh_prompt(1000))
    with fleet.drained("prefill-1"):
        answer = ask(fleet["decode-0"].http, body)
    assert_pulled(fleet.transfer(answer), 1000)
    record = fleet.admin.request(answer.headers["x-request-id"])
    assert record.why_not_striped == "fewer than two prefill engines were idle"
