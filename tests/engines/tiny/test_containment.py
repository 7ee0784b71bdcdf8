"""Gray failures that restart no engine. Those that do are in tests/engines/faults."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines import sabotage
from tests.engines.answers import ask, assert_equal, greedy, token_ids, words
from tests.engines.checks import TRANSFERRED, assert_pulled, check_batch, decode_counters
from tests.engines.fleet import metrics
from tests.engines.processes import eventually
from tests.engines.streams import assert_same_stream, read_stream
from tests.engines.traps import client_that_leaves

pytestmark = [pytest.mark.engine, pytest.mark.every_release]


@pytest.mark.parametrize("name", ["decode-1", "prefill-1"])
def test_an_engine_that_fails_fast_costs_no_request_and_rests(fleet, plain, name):
    body = greedy(token_ids(300, "fails fast"), 2)
    expected = ask(plain.http, body)

    def one(n):
        answer = ask(fleet["prefill-0"].http, body | {"cache_salt": f"{name} {n}"})
        assert_equal(answer, expected)
        assert_pulled(fleet.transfer(answer), 300)

    with fleet.spreading(instance_probe_interval="5s"):
        with sabotage.failing(fleet.folder, name) as failures, ThreadPoolExecutor(3) as threads:
            list(threads.map(one, range(20)))
            assert [record.id for record in fleet.records() if record.resting] == [name]
            assert "server errors" in fleet[name].record.detail
            before, began = failures(), time.monotonic()
            list(threads.map(one, range(20, 30)))
            assert failures() - before <= (time.monotonic() - began) // 5 + 1

        def probed():
            one(next(later))
            assert not fleet[name].record.resting

        later = iter(range(30, 1000))
        eventually(probed, interval=0.5)


def test_a_request_that_fails_everywhere_rests_nobody(fleet):
    with contextlib.ExitStack() as stack:
        for name in fleet.instances:
            stack.enter_context(sabotage.failing(fleet.folder, name))
        for n in range(8):
            result = fleet["decode-0"].http.post("/v1/completions", json=greedy(token_ids(300, n)))
            assert (result.status_code, result.json()["error"]["message"]) == (
                500,
                "as the test asked",
            )
        assert not any(record.resting for record in fleet.records())


def test_a_client_that_stops_reading_holds_no_room(fleet):
    gateway = fleet["prefill-0"]
    # vLLM repeats the request's id in each event, so this fills the sockets' buffers in a moment.
    body = greedy(token_ids(300, "unread"), 300, stream=True, request_id="x" * 65536)

    def stalled():
        assert sum(record.active_requests for record in fleet.records()) == 0
        assert decode_counters(fleet)[TRANSFERRED] == before + 300
        assert metrics(gateway.http)["kvrelay_sidecar_active_requests"] == 1

    before = decode_counters(fleet)[TRANSFERRED]
    with client_that_leaves(gateway, body) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        eventually(stalled, timeout=50)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_vllm_refuses_late_is_cancelled_at_once(fleet, plain, stream):
    body = {"prompt": words(1500), "logprobs": 500, "stream": stream}
    ours, theirs = (s.http.post("/v1/completions", json=body) for s in (fleet["decode-0"], plain))
    assert (ours.status_code, ours.text) == (theirs.status_code, theirs.text)
    assert "logprobs" in ours.text
    # Any other ending would take `stall_timeout`.
    transfer = fleet.final(ours.headers["x-kvrelay-transfer-id"])
    assert transfer.state == types.TRANSFER_STATE_CANCELLED
    assert transfer.failure.reason == types.FAILURE_REASON_REQUEST_ENDED
    assert not list(fleet.admin.transfers(TransferFilter(live=True)))


@pytest.mark.parametrize("length", [600, 5000])
def test_truncation_to_whatever_fits_leaves_no_room_for_the_output(fleet, plain, length):
    text = words(length)
    stop = ask(plain.http, greedy(text, 1, truncate_prompt_tokens=-1)).text
    body = greedy(text, 3700, truncate_prompt_tokens=-1, stop=stop, cache_salt=str(length))
    (transfer,) = check_batch(fleet, plain, [body])
    assert transfer.tokens_pulled == min(length, 4095)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_a_stream_of_the_agents_routes_goes_on_elsewhere(fleet, plain, path):
    chat = [{"role": "user", "content": words(300)}]
    fields = {"messages": chat, "max_tokens": 200}
    if path == "/v1/responses":
        fields = {"input": chat, "max_output_tokens": 200}
    body = {"model": "tiny", "temperature": 0, "cache_salt": path[4:], **fields}
    gateway = fleet["prefill-0"].http

    def evict(count):
        if count == 8:
            fleet.admin.resume("decode-1")
            fleet.admin.evict("decode-0")

    before = metrics(gateway)["kvrelay_sidecar_failovers_total:continued"]
    with fleet.drained("decode-1"):
        headers, events = read_stream(gateway, path, body, evict)
    fleet.admin.resume("decode-0")

    assert_same_stream(events, read_stream(plain.http, path, body)[1])
    assert metrics(gateway)["kvrelay_sidecar_failovers_total:continued"] == before + 1
    second, first = fleet.admin.transfers(TransferFilter(request_id=headers["x-request-id"]))
    assert first.prompt_tokens < second.prompt_tokens
    assert_pulled(fleet.final(second.id), second.prompt_tokens)


def test_a_request_that_vllm_refuses_late_is_not_taken_for_a_lost_engine(fleet):
    """On this route vLLM just drops the connection, as it does when its engine dies."""
    gateway = fleet["prefill-0"].http
    body = {"model": "tiny", "input": "Hello", "include": ["message.output_text.logprobs"]}
    before = metrics(gateway)["kvrelay_sidecar_failovers_total"]
    for _ in range(2):
        result = gateway.post("/v1/responses", json=body | {"top_logprobs": 500, "stream": True})
        assert "BadRequest" in result.text
    assert metrics(gateway)["kvrelay_sidecar_failovers_total"] == before
