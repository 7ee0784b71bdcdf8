"""One bad request or engine must not take the others with it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines import sabotage
from tests.engines.answers import STREAMED, ask, ask_all, assert_equal, greedy, token_ids, words
from tests.engines.builds import CPU_BUILD
from tests.engines.checks import assert_pulled, check_batch
from tests.engines.fleet import metrics
from tests.engines.processes import eventually, freeze, is_alive
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

POISONS = {"as it is prefilled": greedy(sabotage.CRASH + token_ids(400, "crash"))}
if CPU_BUILD:
    POISONS["by vLLM's own fault"] = {
        "prompt": words(700),
        "seed": 1,
        "temperature": 0.8,
        "prompt_logprobs": 0,
    }


def post(instance, body, path="/v1/completions"):
    return instance.http.post(path, json=body)


def streaming(instance, body):
    """A stream's future, once it has a token."""
    going = threading.Event()
    future = background(ask, instance.http, body, lambda answer: answer.tokens and going.set())
    assert going.wait(120)
    return future


@pytest.mark.parametrize("poison", POISONS)
def test_a_request_that_crashes_engines_gets_two(fleet, plain, poison):
    innocent = greedy(token_ids(300, poison), 500, **STREAMED)
    with fleet.losing_engines() as lost:
        bystander = streaming(fleet["prefill-0"], innocent)
        first = post(fleet["decode-0"], POISONS[poison])
        assert first.status_code == 502, first.text
        for instance in fleet.instances.values():
            assert post(instance, POISONS[poison]).status_code == 422
        assert_equal(bystander.result(), ask(plain.http, innocent))
    assert len(lost) == 2
    assert all(f"{name} (" in first.json()["error"]["message"] for name in lost)


def test_each_leg_goes_where_it_fits(fleet, plain):
    def body(n, tokens, output):
        return greedy(words(tokens), output, cache_salt=f"fits {n} {tokens}")

    long = check_batch(fleet, plain, [body(n, 2000, 2) for n in range(8)])
    long += check_batch(fleet, plain, [greedy(token_ids(990, n), 20) for n in range(4)])
    assert {transfer.decode for transfer in long} == {"decode-0", "decode-1"}
    with fleet.spreading():
        short = check_batch(fleet, plain, [body(n, 200, 2) for n in range(8)])
        assert "decode-short" in {transfer.decode for transfer in short}
        # Each byte of this is a token, so the gateway's estimate is far too low.
        dense = [greedy("\x7f" * 1100, 2, cache_salt=str(n)) for n in range(6)]
        for answer in ask_all([fleet["prefill-0"].http], dense):
            assert_equal(answer, ask(plain.http, dense[0]))
    listings = [instance.http.get("/v1/models").json() for instance in fleet.instances.values()]
    assert all(listing == listings[0] for listing in listings)
    assert listings[0]["data"][0]["max_model_len"] == 4096


def test_a_hung_workers_streams_move_and_its_engine_is_restarted(fleet, plain):
    body, victim = greedy(token_ids(300, "hung"), 500, **STREAMED), fleet["decode-1"]
    (worker,) = (p for p in victim.engine_processes if "Worker" in " ".join(p.cmdline()))
    restarts = metrics(victim.http)["kvrelay_sidecar_engine_restarts_total"]

    def shows_why():
        assert "hangs" in victim.record.detail

    def restarted():
        assert metrics(victim.http)["kvrelay_sidecar_engine_restarts_total"] == restarts + 1

    with fleet.losing_engines() as lost, fleet.policy(step_timeout="8s", restart_timeout="5s"):
        with fleet.drained("decode-0", "decode-short"):
            answer = streaming(fleet["prefill-0"], body)
        freeze([worker])
        eventually(shows_why)
        assert_equal(answer.result(), ask(plain.http, body))
        eventually(restarted)
    assert lost == {"decode-1"} and not is_alive(worker)


def test_a_body_that_keeps_an_api_server_busy_gets_one_engine(fleet):
    body = {"messages": [{"role": "user", "content": "a"}] * 200_000, "truncate_prompt_tokens": 99}
    log = fleet.control.log
    start = len(log.read_text())
    with fleet.policy(silence_timeout="1s"):
        result = post(fleet["prefill-0"], body | {"max_tokens": 1}, "/v1/chat/completions")
    lines = log.read_text()[start:].splitlines()
    silent = {name for name in fleet.ids for line in lines if name in line and "is silent" in line}
    assert len(silent) == 1, lines
    assert (result.status_code, result.headers["x-kvrelay-reason"]) == (200, "heavy_body")


def assert_undisturbed(fleet, since):
    assert not any(record.resting for record in fleet.records())
    log = fleet.control.log.read_text()[since:]
    assert not any(words in log for words in ("is silent", "resting", "is starting")), log


def test_a_step_of_twenty_seconds_disturbs_nothing(fleet, plain):
    since, body = len(fleet.control.log.read_text()), greedy(sabotage.SLOW + token_ids(400, "slow"))
    (transfer,) = check_batch(fleet, plain, [body])
    assert transfer.duration_ms > 1000 * sabotage.SLOW_SECONDS
    assert_undisturbed(fleet, since)


def test_nor_does_far_more_load_than_the_cluster_can_take(fleet, plain):
    """The prefill engine's block pool holds 64 of these prompts, and 192 are sent at once."""
    since, body = len(fleet.control.log.read_text()), greedy(token_ids(1000, "overload"), 2)
    expected, gateways = ask(plain.http, body), list(fleet.instances.values())

    def one(n):
        answer = ask(gateways[n % 4].http, body | {"cache_salt": f"overload {n}"})
        assert_equal(answer, expected)
        assert_pulled(transfer := fleet.transfer(answer), 1000)
        return transfer.queued_ms

    # On a busy machine the last ones wait for longer than the default allows, and are refused.
    with fleet.policy(queue_timeout="600s"), ThreadPoolExecutor(192) as threads:
        assert max(threads.map(one, range(192))) > 1000
    assert_undisturbed(fleet, since)
