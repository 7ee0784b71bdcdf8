"""Faults that leave every process alive. The `fleet` fixture checks that each ends clean."""

import re
import threading
import time

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled, check_batch
from tests.engines.models import TINY_CHUNK, TINY_LAYERS
from tests.engines.processes import eventually
from tests.engines.traps import background, client_that_leaves, cut_at, holding
from tests.kv_proxy import Cut

pytestmark = pytest.mark.engine


def recoveries(instance):
    """vLLM's own account of each failed load: how many requests and tokens it computes again."""
    found = re.findall(r"(\d+) request\(s\) rescheduled \((\d+) tokens", instance.log.read_text())
    return [(int(requests), int(tokens)) for requests, tokens in found]


@pytest.mark.parametrize(("chunks", "layer"), [(0, 0), (1, 2), (3, TINY_LAYERS - 1)])
@pytest.mark.every_release
def test_a_cut_keeps_the_chunks_that_arrived_whole(fleet, plain, chunks, layer):
    body, kept = greedy(token_ids(1000, f"cut {layer}")), chunks * TINY_CHUNK
    with fleet.drained("prefill-1"), fleet.kv_rule(cut_at(kept, layer)):
        answer = ask(fleet["decode-0"].http, body)
        transfer = fleet.transfer(answer)

    assert_equal(answer, ask(plain.http, body))
    assert transfer.state == types.TRANSFER_STATE_RECOMPUTED
    assert transfer.failure.reason == types.FAILURE_REASON_LINK_FAILED
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (kept, 1000 - kept)
    assert recoveries(fleet[transfer.decode])[-1] == (1, 1000 - kept)


@pytest.mark.every_release
def test_another_prefill_instance_supplies_only_the_rest(fleet, plain):
    once = threading.Lock()

    def cut_once(_, passing):
        if passing.read.chunk.start_token == 2 * TINY_CHUNK and once.acquire(False):
            raise Cut

    with fleet.kv_rule(cut_once):
        [transfer] = check_batch(fleet, plain, [greedy(token_ids(1000, "second source"))])

    first, second = transfer.attempts
    assert first.prefill != second.prefill
    assert first.chunks[-1].end_token == second.chunks[0].start_token == 2 * TINY_CHUNK


@pytest.mark.every_release(matrix=True)
def test_batch_mates_neither_wait_for_a_failing_pull_nor_recompute(fleet, plain):
    victim = greedy(token_ids(1000, "victim"))
    mates = [greedy(token_ids(400, f"mate {n}"), 40) for n in range(8)]
    decode, stuck, cut = fleet["decode-0"], threading.Event(), threading.Event()

    def rule(_, passing):
        if passing.read.chunk.start_token == 2 * TINY_CHUNK:
            stuck.set()
            cut.wait(120)
            raise Cut

    before = recoveries(decode)
    with (
        fleet.policy(silence_timeout="60s", stall_timeout="120s"),
        fleet.drained("prefill-1", "decode-1"),
        fleet.kv_rule(rule),
    ):
        failing = background(ask, decode.http, victim)
        assert stuck.wait(120)
        answers = ask_all([decode.http], mates[:4])
        mates[4:] = [body | {"stream": True, "max_tokens": 200} for body in mates[4:]]
        running = [background(ask, decode.http, body, lambda _: cut.set()) for body in mates[4:]]
        answers += [future.result() for future in running]
        transfer = fleet.transfer(failing.result())

    assert_equal(failing.result(), ask(plain.http, victim))
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (512, 488)
    assert recoveries(decode) == [*before, (1, 488)]
    for answer, expected in zip(answers, ask_all([plain.http], mates), strict=True):
        assert_equal(answer, expected)
        assert_pulled(fleet.transfer(answer), 400)


def test_a_slow_link_that_moves_is_never_cut_off(fleet, plain):
    with fleet.policy(stall_timeout="5s"), fleet.kv_rule(lambda *_: time.sleep(1)):
        [transfer] = check_batch(fleet, plain, [greedy(token_ids(400, "slow"))])
    assert len(transfer.attempts) == 1 and transfer.duration_ms > 5000


def test_operators_can_choose_to_fail_instead(fleet):
    with fleet.policy(on_failure="ON_FAILURE_FAIL"), fleet.kv_rule(cut_at(TINY_CHUNK, 0)):
        response = fleet["decode-0"].http.post(
            "/v1/completions", json=greedy(token_ids(600, "fail"))
        )
    assert response.status_code == 502
    transfer = fleet.transfer(response)
    assert (transfer.state, len(transfer.attempts)) == (types.TRANSFER_STATE_FAILED, 2)


def test_a_bad_link_is_avoided_until_a_probe_gets_through(fleet, plain):
    def from_prefill_0(source, _):
        if source.id == "prefill-0":
            raise Cut

    prompts = (greedy(token_ids(300, f"link {n}")) for n in range(1000))

    def sources():
        [transfer] = check_batch(fleet, plain, [next(prompts)])
        return [attempt.prefill for attempt in transfer.attempts]

    def blocked():
        pairs = fleet.admin.status().blocked_pairs
        return [pair.prefill for pair in pairs if pair.decode == "decode-0"]

    def blocked_after_one_more(prefills):
        sources()
        assert blocked() == prefills

    def heal():
        with fleet.policy(link_failure_threshold=1, link_probe_interval="1s"):
            eventually(lambda: blocked_after_one_more([]))

    with fleet.drained("decode-1"):
        heal()  # Earlier tests have left failures on these links.
        with (
            fleet.spreading(link_failure_threshold=2, link_probe_interval="600s"),
            fleet.kv_rule(from_prefill_0),
        ):
            eventually(lambda: blocked_after_one_more(["prefill-0"]))
            assert sources() == ["prefill-1"]
        heal()


@pytest.mark.every_release
def test_a_client_that_leaves_mid_pull_harms_nobody_who_gets_its_blocks(fleet, plain):
    with holding(fleet, TINY_CHUNK) as hold:
        with client_that_leaves(fleet["prefill-0"], greedy(token_ids(1000, "leaves"))):
            held = hold.caught()
        assert fleet.final(held.id).state == types.TRANSFER_STATE_CANCELLED
        fleet.assert_clean()
        # The stale layer is let go while new requests take over the blocks that it was meant for.
        threading.Timer(0.1, hold.release).start()
        check_batch(fleet, plain, [greedy(token_ids(1000, f"heir {n}"), 30) for n in range(4)])


@pytest.mark.every_release
def test_a_client_that_leaves_mid_stream_stops_its_engine(fleet):
    body = greedy(token_ids(300, "leaves later"), 3700, stream=True)
    generated = "vllm:generation_tokens_total"
    with fleet.drained("decode-1"):
        before = fleet["decode-0"].engine_metrics()[generated]
        with client_that_leaves(fleet["prefill-0"], body) as client:
            assert b"200 OK" in client.recv(4096)
    fleet.assert_clean()
    assert fleet["decode-0"].engine_metrics()[generated] - before < 3700


def test_a_request_that_only_the_decode_engine_rejects(fleet, plain):
    body = greedy(token_ids(1000, "rejected"), logprobs=500)
    ours, theirs = (to.http.post("/v1/completions", json=body) for to in (fleet["decode-0"], plain))
    assert (ours.status_code, ours.json()) == (400, theirs.json())
