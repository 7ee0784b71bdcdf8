"""A decode instance fails, and the client gets the right answer or a clear error."""

import pytest
from aiohttp import web

from kvrelay.v1.cluster_pb2 import Directory, Pairing
from kvrelay_sidecar.cluster.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.responder import Responder
from tests.sidecar.fake_engine import event
from tests.sidecar.rig import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    OPENING,
    PROMPT,
    STREAM,
    payloads,
    text_of,
    until,
)

SAME_ID = {"x-request-id": "same"}


async def mid_stream(rig, gateway, body, path=COMPLETIONS):
    """A response whose first tokens have arrived."""
    return await rig.session.post(gateway.url + path, json=body, headers=SAME_ID)


@pytest.mark.parametrize("fault", ["cut", "dead", "end"])
async def test_a_failure_before_the_first_token_is_invisible(rig, fault):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    cases = [
        (COMPLETIONS, PROMPT, 0),
        (COMPLETIONS, STREAM | {"seed": 1}, 0),
        (CHAT, MESSAGES | {"stream": True, "seed": 1}, 1),
        ("/v1/messages", MESSAGES | {"stream": True}, 1),
        ("/v1/responses", {"input": "Tell me?", "stream": True}, 1),
    ]
    for path, body, opening_events in cases:
        d1.engine.fail(fault, after=opening_events)
        relayed = await p.post(body, path, headers=SAME_ID)
        assert relayed.body == (await p.post(body, path, base=d2.engine_url, headers=SAME_ID)).body
        first, second = rig.control.got("pair")[-2:]
        assert (second.request_id, second.avoid) == (first.request_id, ["d1"])
    assert p.metric("failovers_total", kind="restarted") == len(cases)
    await rig.idle()


async def test_a_prefill_leg_is_kept_when_its_lease_moves_with_the_transfer(rig):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    p.engine.fail("hang")
    d1.engine.fail("hang")
    d2.engine.fail("hang")
    answer = d2.begin(PROMPT)
    await until(lambda: p.engine.running and d1.engine.running)
    leg = rig.control.leg(rig.control.got("pair")[0].request_id, "p", "transfer-1")
    leg.lease_id = "lease-1"
    rig.control.answer = lambda _: Pairing(request_id=leg.request_id, decode="d2", prefill=leg)
    rig.control.change("d1", state=EVICTED)
    await until(lambda: d2.engine.running)
    assert [seen.cancelled for seen in p.engine.seen] == [False]
    d2.engine.resume.set()
    assert (await answer).headers["x-kvrelay-transfer-id"] == "transfer-1"


@pytest.mark.parametrize("news", ["silent", "evicted", "restarted", "left"])
async def test_the_directory_moves_a_request_off_a_frozen_instance(rig, news):
    p, d1, _ = await rig.start("p", "d1", "d2")
    d1.engine.fail("hang")
    answer = p.begin(STREAM)
    await until(lambda: d1.engine.running)
    changes = {"silent": {"state": SILENT}, "evicted": {"state": EVICTED}}
    if news == "left":
        rig.control.broadcast(directory=Directory(removed=["d1"]))
    else:
        rig.control.change("d1", **changes.get(news, {"incarnation": "new"}))
    assert (await answer).text == OPENING
    await until(lambda: d1.engine.seen[0].cancelled)


async def test_a_silent_instance_is_waited_for_when_no_other_can_take_over(rig):
    (d,) = await rig.start("d")
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: d.engine.running)
    rig.control.change("d", state=SILENT)
    await until(lambda: d.context.directory.own.state == SILENT)
    d.engine.resume.set()
    assert (await answer).text == OPENING
    assert len(d.engine.seen) == 1


async def test_the_wait_for_a_silent_instance_ends_at_the_stall_timeout(rig):
    (d,) = await rig.start("d", stall=0.05)
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: d.engine.running)
    rig.control.change("d", state=SILENT)
    assert (await answer).status == 503


async def test_attempts_are_bounded(rig):
    nodes = await rig.start("d1", "d2", "d3", "d4")
    await rig.configure(max_lost_engines=16)
    for node in nodes:
        node.engine.fail("dead")
    result = await nodes[0].post(PROMPT)
    assert result.status == 502
    assert [len(node.engine.seen) for node in nodes] == [1, 1, 1, 0]


async def test_an_error_of_the_request_is_not_retried(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail(400)
    assert (await d2.post(PROMPT)).json["error"]["message"] == "as the test asked"
    assert not d2.engine.seen


async def test_a_sidecar_whose_engine_is_gone_routes_to_the_others(rig):
    d1, _ = await rig.start("d1", "d2")
    await d1.connector.close()
    await until(lambda: not d1.status.HasField("engine"))
    assert (await d1.post(PROMPT)).text == OPENING
    assert (await d1.call("GET", "/health")).status == 200
    assert (await d1.call("GET", "/ready")).status == 503


@pytest.mark.parametrize("path, body", [(COMPLETIONS, PROMPT), (CHAT, MESSAGES)])
async def test_a_stream_continues_through_two_failures(rig, path, body):
    p, d1, d2, d3 = await rig.start("p", "d1", "d2", "d3")
    await rig.configure(max_lost_engines=3)
    body = body | {"stream": True, "max_tokens": 40, "logprobs": 1, "stop": "the end"}
    body["stream_options"] = {"include_usage": True}
    plain = await p.post(body, path, base=d1.engine_url, headers=SAME_ID)
    d1.engine.fail("cut", after=14)
    d2.engine.fail("dead", after=15)

    relayed = await p.post(body, path, headers=SAME_ID)

    assert payloads(relayed.body) == payloads(plain.body)
    assert relayed.body.endswith(b"data: [DONE]\n\n")
    assert d3.engine.seen[0].ticket == {"leg": "decode", "transfer_id": "transfer-3"}
    assert p.metric("failovers_total", kind="continued") == 2
    await rig.idle()
    await until(lambda: len(rig.control.got("request_finished")) == 3)


async def test_a_stream_that_broke_after_its_last_token_needs_no_engine(rig):
    (d,) = await rig.start("d")
    body = STREAM | {"max_tokens": 3, "stream_options": {"include_usage": True}}
    plain = await d.post(body, base=d.engine_url, headers=SAME_ID)
    for events in (3, 4):
        d.engine.fail("cut", after=events)
        assert (await d.post(body, headers=SAME_ID)).body == plain.body


async def test_a_stream_that_cannot_be_exact_ends_with_its_routes_error_event(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("cut", after=3)
    seeded = await d2.post(STREAM | {"seed": 1})
    assert seeded.text == "One"
    assert "seed" in payloads(seeded.body)[-1]["error"]["message"]
    assert seeded.body.endswith(b"data: [DONE]\n\n")
    for path, body in (("/v1/messages", MESSAGES), ("/v1/responses", {"input": "a?"})):
        result = await d2.post(body | {"stream": True}, path)
        assert result.body.split(b"\n\n")[-2].startswith(b"event: error\n")
        assert payloads(result.body)[-1]["type"] == "error"
    assert not d2.engine.seen
    assert d2.metric("failovers_total", kind="inexact") == 3


async def test_a_chat_from_a_peer_with_a_reasoning_parser_is_not_continued(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.sidecar.drain.engine._parses_reasoning = True
    d1.engine.fail("dead", after=3)
    result = await d2.post(MESSAGES | {"stream": True}, CHAT)
    assert "reasoning parser" in payloads(result.body)[-1]["error"]["message"]


async def test_a_stream_that_cannot_move_stays_with_a_silent_instance(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("hang", after=3)
    response = await mid_stream(rig, d2, STREAM | {"seed": 1})
    rig.control.change("d1", state=SILENT)
    await until(lambda: d2.context.directory.get("d1").state == SILENT)
    d1.engine.resume.set()
    assert payloads(await response.read())[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.slow
async def test_a_stream_continues_while_its_client_is_not_reading(rig, monkeypatch):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    sends = []
    send = Responder.send

    async def note_send(responder, *arguments):
        sends.append(responder.request.protocol)
        await send(responder, *arguments)

    monkeypatch.setattr(Responder, "send", note_send)
    plain = d1.engine.events

    def padded(size):
        opening = b'data: {"pad":"' + b"x" * size + b'",'
        return lambda *call: (e.replace(b"data: {", opening) for e in plain(*call))

    # The first is more than sockets hold, and the second enough for aiohttp to wait for them.
    d1.engine.events, d2.engine.events = padded(24 << 20), padded(128 << 10)
    d1.engine.fail("hang", after=1)
    response = await mid_stream(rig, p, STREAM)
    assert sends[0].writing_paused
    rig.control.change("d1", state=EVICTED)
    await until(lambda: len(sends) > 1)
    assert text_of(await response.read()) == OPENING


async def test_a_stream_that_ends_early_without_breaking_is_continued(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("end", after=3)
    assert (await d2.post(STREAM)).text == OPENING


async def test_a_stream_may_end_with_an_error_event(rig):
    d1, d2 = await rig.start("d1", "d2")
    failure = event({"type": "error"}, "error")
    token = event({"delta": "One"}, "delta")
    d1.engine.events = lambda *_: [token, failure]
    assert (await d2.post(MESSAGES | {"stream": True}, "/v1/messages")).body == token + failure
    assert not d2.engine.seen


@pytest.mark.parametrize("stream", [False, True])
async def test_only_completions_and_chat_can_say_that_they_were_aborted(rig, monkeypatch, stream):
    d1, d2 = await rig.start("d1", "d2")
    echo = event({"metadata": {"finish_reason": "abort"}}, "response.completed")
    d1.engine.events = lambda *_: [echo]
    d1.engine._whole = lambda *_: echo
    as_json = web.json_response
    monkeypatch.setattr(
        web,
        "json_response",
        lambda data, **options: (
            web.Response(body=echo) if data is echo else as_json(data, **options)
        ),
    )
    for path in ("/v1/responses", "/v1/messages"):
        assert (await d2.post(MESSAGES | {"stream": stream}, path)).body == echo
    assert not d2.engine.seen
    assert (await d2.post(PROMPT | {"stream": stream})).text == OPENING


async def test_a_keep_alive_comment_does_not_end_the_invisible_failover(rig):
    d1, d2 = await rig.start("d1", "d2")
    plain = d1.engine.events
    d1.engine.events = lambda *call: [b": keep-alive\n\n", *plain(*call)]
    assert (await d2.post(STREAM)).body.startswith(b": keep-alive\n\n")
    d1.engine.fail("cut", after=1)
    result = await d2.post(STREAM | {"seed": 1})
    assert result.text == OPENING
    assert b"keep-alive" not in result.body


async def test_a_prompt_far_past_the_limit_claims_no_room_and_is_refused_by_one_engine(rig):
    p, _ = await rig.start("p", "d")
    result = await p.post({"prompt": [1] * 10_000})
    assert (result.status, result.headers["x-kvrelay-reason"]) == (400, "too_long")
    assert rig.control.got("pair")[0].prompt_tokens == 1
    assert not p.engine.seen


@pytest.mark.parametrize("field", ["priority", "truncate_prompt_tokens"])
async def test_a_lone_surrogate_for_a_number_is_left_for_the_engine_to_refuse(rig, field):
    (d,) = await rig.start("d")
    d.engine.fail(400)
    assert (await d.post(PROMPT | {field: "\ud800"})).status == 400
    assert d.engine.seen[0].body[field] == "\ud800"
