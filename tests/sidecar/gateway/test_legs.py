"""A request's two legs, and what the control plane can do to them."""

import pytest

from kvrelay.v1.cluster_pb2 import Pairing, Refusal, RefusalReason, TransferEnded
from kvrelay.v1.types_pb2 import Failure, FailureReason
from kvrelay_core.timing import duration
from tests.sidecar.rig import CHAT, MESSAGES, OPENING, PROMPT, STREAM, payloads, until


async def test_both_legs_run_at_once_with_their_tickets(rig):
    p, d = await rig.start("p", "d")
    p.engine.fail("hang")
    d.engine.fail("hang")
    extra = {"priority": -3, "from_the_future": {"a": [1, 2]}}
    answer = p.begin(PROMPT | extra | {"min_tokens": 4}, headers={"X-Request-Id": "mine"})
    await until(lambda: p.engine.running and d.engine.running)
    p.engine.resume.set()
    (finished,) = await until(lambda: rig.control.got("prefill_finished"))
    d.engine.resume.set()
    result = await answer

    assert result.text == OPENING
    assert result.headers["x-kvrelay-mode"] == "disaggregated"
    assert result.headers["x-kvrelay-transfer-id"] == "transfer-1"
    assert result.headers["x-request-id"] == "mine"
    request_id = rig.control.got("pair")[0].request_id
    assert p.engine.seen[0].timed_as == d.engine.seen[0].timed_as == request_id
    prefill = {"leg": "prefill", "lease_id": "lease-1", "read_token": "secret-1"}
    assert p.engine.seen[0].body == PROMPT | extra | {
        "max_tokens": 1,
        "kv_transfer_params": {"kvrelay": {"transfer_id": "transfer-1", **prefill}},
    }
    assert d.engine.seen[0].body == PROMPT | extra | {
        "min_tokens": 4,
        "kv_transfer_params": {"kvrelay": {"transfer_id": "transfer-1", "leg": "decode"}},
    }
    (pair,) = rig.control.got("pair")
    assert (pair.client_request_id, pair.priority) == ("mine", -3)
    assert (finished.lease_id, finished.status) == ("lease-1", 200)
    assert (await until(lambda: rig.control.got("request_finished")))[0].answered
    await rig.idle()


async def test_each_leg_of_a_chain_gets_the_whole_prompt_and_its_own_ticket(rig):
    p, d = await rig.start("p", "d")

    def chain(ask):
        loan, leg = rig.control.loan(ask.request_id, "d"), rig.control.leg(ask.request_id, "p")
        leg.load_transfer_id = loan.transfer_id
        legs = {"earlier_legs": [loan], "prefill": leg}
        return Pairing(request_id=ask.request_id, decode="d", tokens_held=64, **legs)

    rig.control.answer = chain
    p.engine.fail("hang")
    d.engine.fail("hang")
    body = {"prompt": "a" * 400 + "?", "cache_salt": "s"}
    answer = p.begin(body)
    await until(lambda: p.engine.running + d.engine.running == 3)
    p.engine.resume.set()
    d.engine.resume.set()
    result = await answer

    assert (result.text, result.headers["x-kvrelay-transfer-id"]) == (OPENING, "transfer-2")
    (middle,), (last, first) = p.engine.seen, sorted(d.engine.seen, key=lambda s: s.ticket["leg"])
    lease = {"leg": "prefill", "transfer_id": "transfer-1", "lease_id": "lease-1"}
    assert first.ticket == lease | {"read_token": "secret-1", "cached_only": True, "alignment": 16}
    lease = {"leg": "prefill", "transfer_id": "transfer-2", "lease_id": "lease-2"}
    assert middle.ticket == lease | {"read_token": "secret-2", "load_transfer_id": "transfer-1"}
    assert last.ticket == {"leg": "decode", "transfer_id": "transfer-2"}
    assert [seen.body.get("max_tokens") for seen in (first, middle, last)] == [1, 1, None]
    for seen in (first, middle, last):
        assert body.items() <= seen.body.items()
        assert seen.body["kv_transfer_params"]["kvrelay_prefix"]["tokens_held"] == 64
    await rig.idle()


@pytest.mark.parametrize("path, body", [("/v1/completions", PROMPT), (CHAT, MESSAGES)])
async def test_a_stream_is_the_engines_byte_for_byte(rig, path, body):
    p, d = await rig.start("p", "d")
    body = body | {"stream": True, "logprobs": 1, "stream_options": {"include_usage": True}}
    headers = {"x-request-id": "same"}
    relayed = await p.post(body, path, headers=headers)
    assert d.engine.seen[0].body["return_token_ids"] is True
    assert relayed.body == (await p.post(body, path, base=d.engine_url, headers=headers)).body


async def test_clients_choose_no_peers(rig):
    (d,) = await rig.start("d")
    forged = {"kvrelay": {"leg": "prefill", "transfer_id": "t"}}
    body = PROMPT | {"kv_transfer_params": forged, "ec_transfer_params": forged}
    body["vllm_xargs"] = {"kv_transfer_params": "x", "kept": 1}
    result = await d.post(body, headers={"X-KVRelay-Leg": "prefill", "X-Other": "kept"})

    (seen,) = d.engine.seen
    assert seen.body == PROMPT | {"vllm_xargs": {"kept": 1}}
    assert "x-kvrelay-leg" not in seen.headers
    assert seen.headers["x-other"] == "kept"
    assert result.headers["x-kvrelay-reason"] == "no_prefill"
    assert result.headers["x-request-id"] == seen.headers["x-request-id"]


async def test_the_control_plane_swaps_and_stops_the_prefill_leg(rig):
    p1, p2, d = await rig.start("p1", "p2", "d")
    for node in (p1, p2, d):
        node.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: p1.engine.running)
    request_id = rig.control.got("pair")[0].request_id

    rig.control.tell("d", prefill_leg=rig.control.leg(request_id, "p2", "transfer-1"))
    await until(lambda: p1.engine.seen[0].cancelled and p2.engine.running)
    assert p2.engine.seen[0].ticket["lease_id"] == "lease-2"

    assert d.context.control.awaiting == {request_id}
    ended = TransferEnded(request_id=request_id, transfer_id="transfer-1", stop_prefill=True)
    rig.control.tell("d", transfer_ended=ended)
    await until(lambda: p2.engine.seen[0].cancelled)
    assert not d.context.control.awaiting
    d.engine.resume.set()
    assert (await answer).text == OPENING
    assert not rig.control.got("prefill_finished")


@pytest.mark.parametrize("reason, status", [("OPERATOR", 503), ("LINK_FAILED", 502)])
async def test_a_transfer_can_fail_its_request(rig, reason, status):
    p, d = await rig.start("p", "d")
    d.engine.fail("hang")
    answer = p.begin(STREAM)
    await until(lambda: d.engine.running)
    ended = TransferEnded(
        request_id=rig.control.got("pair")[0].request_id,
        transfer_id="transfer-1",
        failure=Failure(reason=FailureReason.Value(f"FAILURE_REASON_{reason}")),
        fail_request=True,
    )
    rig.control.tell("p", transfer_ended=ended)
    result = await answer
    assert result.status == result.json["error"]["code"] == status
    assert reason.lower() in result.json["error"]["message"]
    await rig.idle()


async def test_a_prefill_leg_that_outlasts_the_answer_is_stopped(rig):
    p, d = await rig.start("p", "d")
    p.engine.fail("hang")
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: p.engine.running)
    d.engine.resume.set()
    assert (await answer).text == OPENING
    await until(lambda: p.engine.seen[0].cancelled)


async def test_a_lost_prefill_leg_is_reported_and_the_answer_still_comes(rig):
    p, d = await rig.start("p", "d")
    p.engine.fail("cut")
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    (finished,) = await until(lambda: rig.control.got("prefill_finished"))
    assert (finished.status, finished.detail) == (0, "its engine died")
    d.engine.resume.set()
    assert (await answer).text == OPENING


async def test_a_full_queue_is_a_429_in_each_routes_shape(rig):
    (d,) = await rig.start("d")
    rig.control.answer = lambda request: Refusal(
        request_id=request.request_id,
        reason=RefusalReason.REFUSAL_REASON_OVERLOADED,
        detail="full",
        retry_after=duration(1.2),
    )
    openai, anthropic = await d.post(STREAM), await d.post(MESSAGES, "/v1/messages")
    assert (openai.status, openai.headers["retry-after"]) == (429, "2")
    error = {"message": "full", "type": "TooManyRequestsError"}
    assert openai.json == {"error": error | {"param": None, "code": 429}}
    assert anthropic.json == {"type": "error", "error": error}


@pytest.mark.parametrize(
    "body", [STREAM | {"model": "absent"}, {"prompt": "x" * 5000, "stream": True}, {"stream": True}]
)
async def test_an_engines_refusal_reaches_the_client_as_it_is(rig, body):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    relayed = await p.post(body)
    assert not d2.engine.seen
    plain = await p.post(body, base=d1.engine_url)
    assert plain.status in (400, 404)
    assert (relayed.status, relayed.body) == (plain.status, plain.body)


@pytest.mark.parametrize("phase", ["queued", "prefilling", "streaming"])
async def test_a_client_that_leaves_stops_everything(rig, phase):
    p, d, gateway = await rig.start("p", "d", "gateway")
    p.engine.fail("hang")
    d.engine.fail("hang", after=3 if phase == "streaming" else 0)
    if phase == "queued":
        rig.control.answer = lambda _: None
    if phase == "streaming":
        response = await rig.session.post(gateway.url + "/v1/completions", json=STREAM)
        assert payloads(await response.content.readline())
        leave = response.close
    else:
        leave = gateway.begin(STREAM).cancel
    await until(lambda: rig.control.got("pair"))
    await until(lambda: phase == "queued" or (p.engine.running and d.engine.running))

    leave()
    await until(lambda: rig.control.got("request_finished"))
    await rig.idle()
    assert not gateway.context.control.awaiting
    mode = "none" if phase == "queued" else "disaggregated"
    assert gateway.metric("requests_total", route="/v1/completions", mode=mode, status="499") == 1
