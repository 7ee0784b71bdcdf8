"""Faults that kill or freeze a process. The `fleet` fixture checks that each ends clean.

Most that wait for an engine to start again are left to the matrix. The short soak kills too.
"""

import secrets
import signal
import threading

import pytest

from tests.engines.answers import STREAMED, ask, assert_equal, greedy, greedy_chat, token_ids
from tests.engines.checks import assert_pulled, check_batch
from tests.engines.fleet import metrics
from tests.engines.models import TINY_CHUNK
from tests.engines.processes import eventually, family, frozen, is_alive, killed
from tests.engines.traps import Traffic, background, holding

pytestmark = pytest.mark.engine


def assert_gone(processes):
    def gone():
        assert not any(map(is_alive, processes))

    eventually(gone)


@pytest.mark.every_release
def test_prefill_killed_mid_prefill(fleet, plain):
    body = greedy(token_ids(4000, "prefill killed"))
    with holding(fleet, TINY_CHUNK) as hold:
        asking = background(ask, fleet["decode-0"].http, body)
        victim = fleet[hold.caught().prefill]
        engine = victim.engine_processes
        victim.kill_engine()
        transfer = fleet.transfer(asking.result())

    assert_equal(asking.result(), ask(plain.http, body))
    assert_pulled(transfer, 4000)
    assert transfer.prefill != victim.id
    assert transfer.attempts[1].chunks[0].start_token == TINY_CHUNK
    assert_gone(engine)

    # A sidecar without an engine still routes.
    body = greedy(token_ids(300, "through the dead"))
    answer = ask(victim.http, body)
    assert_equal(answer, ask(plain.http, body))
    assert_pulled(fleet.transfer(answer), 300)


@pytest.mark.parametrize("spare", [True, False], ids=["with a spare", "alone"])
def test_prefill_frozen(fleet, plain, spare):
    body = greedy(token_ids(4000, f"frozen {spare}"))
    with fleet.drained(*[] if spare else ["prefill-1"]), holding(fleet, TINY_CHUNK) as hold:
        asking = background(ask, fleet["decode-0"].http, body)
        with frozen(fleet[hold.caught().prefill].engine_processes):
            hold.release()
            transfer = fleet.transfer(asking.result())

    assert_equal(asking.result(), ask(plain.http, body))
    assert transfer.attempts[0].HasField("failure")
    assert transfer.tokens_pulled == (4000 if spare else TINY_CHUNK)
    assert transfer.tokens_pulled + transfer.tokens_recomputed == 4000


@pytest.mark.parametrize("fate", [pytest.param("killed", marks=pytest.mark.matrix), "frozen"])
@pytest.mark.every_release
def test_decode_lost_before_the_first_token_reuses_the_held_blocks(fleet, plain, fate):
    body = greedy(token_ids(1000, f"decode {fate}"), **STREAMED)
    prefills = fleet.having_role("prefill")

    def computed():
        return sum(p.engine_metrics()["vllm:prompt_tokens_total"] for p in prefills)

    before = computed()
    with holding(fleet, TINY_CHUNK) as hold:
        asking = background(ask, fleet["prefill-0"].http, body)
        victim = fleet[hold.caught().decode]
        if fate == "killed":
            victim.kill_engine()
        with frozen(family(victim.popen.pid) if fate == "frozen" else []):
            transfer = fleet.transfer(asking.result())

    assert_equal(asking.result(), ask(plain.http, body))
    assert_pulled(transfer, 1000)
    first, second = transfer.attempts
    assert first.prefill == second.prefill and first.decode == victim.id != second.decode
    assert computed() - before == 1000


@pytest.mark.matrix
@pytest.mark.every_release
def test_decode_killed_mid_stream(fleet, plain):
    words = " ".join(map(str, token_ids(60, "chat")))
    chat = greedy_chat(words, 400, **STREAMED)
    completion = greedy(token_ids(400, "mid-stream"), 400, **STREAMED)
    bodies = [completion, chat]
    for body in (completion, chat):
        text = ask(plain.http, body).text
        bodies.append(body | {"stop": [text[-200:-170]], "cache_salt": "stop"})
    inexact = greedy(token_ids(400, "penalty"), 400, presence_penalty=0.5, **STREAMED)
    bystander = greedy(token_ids(400, "bystander"), 400, **STREAMED)
    gateway = fleet["prefill-0"].http

    def start(body):
        streaming = threading.Event()
        future = background(ask, gateway, body, lambda answer: answer.tokens and streaming.set())
        return future, streaming

    def continued():
        return metrics(gateway)["kvrelay_sidecar_failovers_total:continued"]

    before = continued()
    with fleet.drained("decode-0"):
        unharmed, streaming = start(bystander)
        assert streaming.wait(120)
    # This drain only steers new requests, and must not move the bystander to decode-0.
    with fleet.policy(share_caches=False), fleet.drained("decode-1"):
        started = [start(body) for body in [*bodies, inexact]]
        assert all(streaming.wait(120) for _, streaming in started)
    fleet["decode-0"].kill_engine()

    *resumed, broken = (future for future, _ in started)
    for body, future in zip([*bodies, bystander], [*resumed, unharmed], strict=True):
        answer, expected = future.result(), ask(plain.http, body)
        assert_equal(answer, expected)
        assert_pulled(fleet.transfer(answer), expected.usage[0])
    assert [future.result().endings[0][0] for future in resumed] == ["length"] * 2 + ["stop"] * 2
    assert continued() - before == len(bodies)
    with pytest.raises(AssertionError, match="'error'"):
        broken.result()


@pytest.mark.matrix
def test_another_instances_sidecar_killed(fleet, plain):
    body = greedy(token_ids(1000, "sidecar killed"))
    with (
        fleet.policy(max_lost_engines=3),  # The request loses both of its engines.
        fleet.drained("decode-0"),
        holding(fleet, TINY_CHUNK) as hold,
    ):
        asking = background(ask, fleet["decode-0"].http, body)
        held = hold.caught()
        fleet.admin.resume("decode-0")
        victims = [fleet[held.prefill], fleet[held.decode]]
        everything = [process for victim in victims for process in family(victim.popen.pid)]
        for victim in victims:
            victim.stop(signal.SIGKILL)
        transfer = fleet.transfer(asking.result())

    assert_equal(asking.result(), ask(plain.http, body))
    assert_pulled(transfer, 1000)
    assert_gone(everything)
    for victim in victims:
        victim.start()


@pytest.mark.parametrize("fate", ["killed", pytest.param("frozen", marks=pytest.mark.matrix)])
def test_control_plane_lost_and_back_under_load(fleet, plain, fate):
    prompts = [greedy(token_ids(700, f"control {n}"), 20, **STREAMED) for n in range(4)]
    expected = [ask(plain.http, body) for body in prompts]
    gateways = [instance.http for instance in fleet.instances.values()]

    def one(n):
        answer = ask(gateways[n % 4], prompts[n % 4] | {"cache_salt": f"{fate} {n}"})
        assert_equal(answer, expected[n % 4])
        return answer

    def modes_are(mode):
        answers = traffic.wait_for_more(6)
        assert {answer.headers["x-kvrelay-mode"] for answer in answers} == {mode}
        return answers

    with Traffic(one) as traffic:
        modes_are("disaggregated")
        control = fleet.control
        with killed(control) if fate == "killed" else frozen(family(control.popen.pid)):
            alone = eventually(lambda: modes_are("local"))
        assert {answer.headers["x-kvrelay-reason"] for answer in alone} == {"no_control_plane"}
        fleet.wait_ready()
        eventually(lambda: modes_are("disaggregated"))
        for answer in modes_are("disaggregated"):
            assert_pulled(fleet.transfer(answer), 700)
    check_batch(fleet, plain, [greedy(token_ids(700, f"after {fate}"))])


@pytest.mark.matrix
def test_a_rolling_restart_on_the_same_ports_loses_no_request(fleet, plain):
    body = greedy(token_ids(400, "rolling"), 20, **STREAMED)
    expected = ask(plain.http, body)
    # The load balancer's part: a sidecar is taken out of rotation, and then told to stop.
    serving = []

    def one(_):
        answer = ask(serving[0].http, body | {"cache_salt": secrets.token_hex(8)})
        assert_equal(answer, expected)
        assert_pulled(fleet.transfer(answer), 400)

    for wave, other in ((0, 1), (1, 0)):
        serving[:] = [fleet[f"prefill-{other}"]]
        with Traffic(one, threads=2) as traffic:
            traffic.wait_for_more(2)
            restarting = [fleet[f"prefill-{wave}"], fleet[f"decode-{wave}"]]
            assert [instance.stop(signal.SIGTERM) for instance in restarting] == [0, 0]
            traffic.wait_for_more(2)
        with Traffic(one, threads=1, pause=2) as traffic:
            for instance in restarting:
                instance.args += ["--num-gpu-blocks-override", "401"]
                instance.start()
            fleet.wait_ready()

    assert {record.engine.total_blocks for record in fleet.records()} == {400}
    bodies = [greedy(token_ids(600, f"new {n}")) for n in range(8)]
    with fleet.spreading():
        transfers = check_batch(fleet, plain, bodies)
    assert {t.prefill for t in transfers} | {t.decode for t in transfers} == fleet.instances.keys()
