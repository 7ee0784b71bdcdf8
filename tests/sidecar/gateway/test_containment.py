"""A bad request, engine or client harms as little else as it can."""

import asyncio
import json
import socket
from types import SimpleNamespace

import pytest

from kvrelay.v1.cluster_pb2 import Pairing, Settings
from kvrelay_core.replay import ALREADY_DEAD
from kvrelay_core.timing import duration
from kvrelay_sidecar.api.body import HEAVY_VALUES
from kvrelay_sidecar.cluster.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.budget import Budget
from tests.sidecar.fake_engine import DEAD, DONE, event
from tests.sidecar.rig import CHAT, MESSAGES, OPENING, PROMPT, STREAM, payloads, until

HEAVY = {"messages": MESSAGES["messages"] * HEAVY_VALUES, "truncate_prompt_tokens": 9}


def visits(nodes):
    return [len(node.engine.seen) for node in nodes]


def refusal(status):
    return [event({"error": {"message": "no", "code": status}}), DONE]


@pytest.mark.parametrize("fault", ["cut", "dead"])
@pytest.mark.parametrize("body", [PROMPT, STREAM], ids=["whole", "stream"])
async def test_a_request_that_kills_engines_gets_two_and_is_then_refused(rig, body, fault):
    nodes = await rig.start("d1", "d2", "d3", "d4")
    for node in nodes:
        node.engine.fail(fault)
    first = await nodes[3].post(body)
    assert first.status == 502
    assert "may crash or hang" in (message := first.json["error"]["message"])
    assert "d1 (" in message and "d2 (" in message

    for node in nodes:
        again = await node.post(body)
        assert (again.status, again.headers["retry-after"]) == (422, "300")
        assert "d1 (" in again.json["error"]["message"]
    assert list(map(bool, visits(nodes))) == [True, True, False, False]
    nodes[0].engine.break_after = None
    assert (await nodes[3].post(body | {"user": "another"})).text == OPENING


@pytest.mark.parametrize("gateway", [0, 2], ids=["own", "a peer's"])
@pytest.mark.parametrize("body", [PROMPT, STREAM], ids=["whole", "stream"])
async def test_an_engine_that_died_before_the_request_came_does_not_count(rig, body, gateway):
    nodes = await rig.start("d1", "d2", "d3")
    await rig.configure(max_lost_engines=1)
    nodes[0].engine.fail("dead")
    nodes[0].engine.headers[ALREADY_DEAD] = "1"
    assert (await nodes[gateway].post(body)).text == OPENING
    assert visits(nodes) == [1, 1, 0]


async def test_a_quarantine_ends(rig):
    (d,) = await rig.start("d")
    await rig.configure(max_lost_engines=1, quarantine_time=duration(0.01))
    d.engine.fail("dead")
    assert (await d.post(PROMPT)).status == 502
    d.engine.break_after = None
    await until(lambda: rig.control.got("quarantine"))
    while (again := await d.post(PROMPT)).status == 422:
        await asyncio.sleep(0.01)
    assert again.text == OPENING


async def test_the_newest_vllm_words_an_engines_death_otherwise(rig, monkeypatch):
    d1, d2 = await rig.start("d1", "d2")
    message = "The server had an error while processing your request."
    monkeypatch.setitem(DEAD["error"], "message", message)
    d1.engine.fail("dead", after=3)
    assert (await d2.post(STREAM)).text == OPENING


async def test_a_prefill_and_a_continuation_draw_on_one_budget(rig):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    p.engine.fail("dead")
    d1.engine.fail("hang", after=3)
    answer = d2.begin(STREAM)
    await until(lambda: rig.control.got("prefill_finished") and d1.engine.events_written == 3)
    rig.control.change("d1", incarnation="new")
    assert "p (its engine died), d1" in payloads((await answer).body)[-1]["error"]["message"]
    assert not d2.engine.seen


async def second_source(rig, answer_on, p1, p2):
    """Begin a request whose transfer moves from p1 to p2, while both are still computing."""
    for node in (p1, p2):
        node.engine.fail("hang")
    answer = answer_on.begin(STREAM)
    await until(lambda: p1.engine.running)
    leg = rig.control.leg(rig.control.got("pair")[0].request_id, "p2", "transfer-1")
    rig.control.tell("d", prefill_leg=leg)
    await until(lambda: p2.engine.running)
    return answer


async def test_two_sources_that_die_end_the_request(rig):
    p1, p2, d = await rig.start("p1", "p2", "d")
    d.engine.fail("hang")
    answer = await second_source(rig, d, p1, p2)
    for name in ("p1", "p2"):
        rig.control.change(name, incarnation="new")
    assert "p1 (its engine is gone), p2" in (await answer).json["error"]["message"]
    assert (await d.post(STREAM)).status == 422
    assert not rig.control.got("prefill_finished")


@pytest.mark.parametrize("second", ["p2", "d"])
async def test_a_request_waits_for_news_of_a_source_that_it_has_left(rig, second):
    p1, p2, d, spare = await rig.start("p1", "p2", "d", "d2")
    d.engine.fail("hang")
    answer = await second_source(rig, d, p1, p2)
    dying = {"p2": p2, "d": d}[second].engine
    dying.fail("dead")
    dying.resume.set()
    (legs,) = d.context.requests.values()
    await until(lambda: legs._job.budget.lost)
    await asyncio.sleep(0.05)  # Time enough to go on, which it must not.
    rig.control.change("p1", incarnation="new")
    assert f"{second} (its engine died), p1" in (await answer).json["error"]["message"]
    assert len(rig.control.got("pair")) == 1
    assert not (rig.control.got("prefill_finished") or spare.engine.seen)


@pytest.mark.parametrize("innocent", ["they were evicted", "it has a token"])
async def test_unless_the_request_cannot_be_the_cause(rig, innocent):
    p1, p2, d = await rig.start("p1", "p2", "d")
    d.engine.fail("hang", after=3 if innocent == "it has a token" else 0)
    answer = await second_source(rig, d, p1, p2)
    if innocent == "it has a token":
        await until(lambda: all(legs.answered for legs in d.context.requests.values()))
    for name in ("p1", "p2"):
        if innocent == "they were evicted":
            rig.control.change(name, state=EVICTED)
        rig.control.change(name, incarnation="new")
    await until(lambda: d.context.directory.get("p2").incarnation == "new")
    d.engine.resume.set()
    assert (await answer).text == OPENING


def test_the_ranks_of_one_engine_are_one_loss():
    budget = Budget(SimpleNamespace(control=SimpleNamespace(settings=Settings())))
    for rank in ("d", "d/dp1"):
        budget.charge(rank, "it died")
    assert budget.error() is None


async def test_an_engine_that_was_down_or_is_evicted_does_not_count(rig):
    d1, d2, d3 = await rig.start("d1", "d2", "d3")
    await rig.configure(max_lost_engines=1)
    await d1.connector.close()
    await until(lambda: not d3.context.directory.get("d1").incarnation)
    order = iter(["d1", "d2", "d3"])
    rig.control.answer = lambda ask: Pairing(
        request_id=ask.request_id, decode=next(order), local_reason="no_prefill"
    )
    d2.engine.fail("hang")
    answer = d3.begin(PROMPT)
    await until(lambda: d2.engine.running)
    rig.control.change("d2", state=EVICTED)
    assert (await answer).text == OPENING


@pytest.mark.parametrize("in_stream", [False, True])
@pytest.mark.parametrize("status, blamed", [(500, ["d1"]), (503, [])])
async def test_a_server_error_is_retried_elsewhere(rig, status, blamed, in_stream):
    d1, d2 = await rig.start("d1", "d2")
    if in_stream:
        d1.engine.events = lambda *_: refusal(status)
    else:
        d1.engine.fail(status)
    assert (await d2.post(STREAM)).text == OPENING
    (finished,) = await until(lambda: rig.control.got("request_finished"))
    assert (finished.answered, finished.failed) == (True, blamed)
    assert rig.control.got("pair")[-1].lost_engines == 0


async def test_a_request_that_fails_everywhere_gets_vllms_error_and_blames_nobody(rig):
    nodes = await rig.start("d1", "d2", "d3", "d4")
    for node in nodes:
        node.engine.fail(500)
    result = await nodes[0].post(PROMPT)
    assert (result.status, result.json["error"]["message"]) == (500, "as the test asked")
    assert visits(nodes) == [1, 1, 1, 0]
    (finished,) = await until(lambda: rig.control.got("request_finished"))
    assert not (finished.answered or finished.failed)


async def test_a_refusal_inside_a_stream_is_no_answer(rig):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    d1.engine.events = lambda *_: refusal(400)
    assert (await p.post(STREAM)).body == b"".join(refusal(400))
    (finished,) = await until(lambda: rig.control.got("request_finished"))
    assert not (finished.answered or d2.engine.seen)


@pytest.mark.parametrize("control", [True, False], ids=["planned", "with no control plane"])
async def test_each_request_goes_where_it_fits(rig, control):
    await rig.start()
    short, long = await rig.add("d1", max_model_len=1000), await rig.add("d2")
    await rig.all_ready()
    if not control:
        await rig.lose_control()
    cases = [
        ({"prompt": [65] * 900, "max_tokens": 100}, [1, 0]),
        ({"prompt": [65] * 900, "max_tokens": 101}, [0, 1]),
        ({"prompt": "a" * 2000}, [0, 1]),
        # The fake has a token for each byte, which is twice what the gateway allows for.
        ({"prompt": "a" * 1100}, [1, 1]),
    ]
    for body, expected in cases:
        assert (await short.post(body)).status == 200
        assert visits([short, long]) == expected
        short.engine.seen.clear()
        long.engine.seen.clear()
    assert (await short.post({"prompt": "a" * 5000})).status == 400
    assert visits([short, long]) == [0, 1]
    for node in (short, long):
        assert (await node.call("GET", "/v1/models")).json["data"][0]["max_model_len"] == 4096


async def test_a_source_needs_room_only_for_the_prompt(rig):
    (d,) = await rig.start("d")
    await rig.add("p", max_model_len=1000)
    await rig.all_ready()
    for tokens, avoid in ((999, []), (1000, ["p"])):
        await d.post({"prompt": [65] * tokens, "max_tokens": 50})
        assert rig.control.got("pair")[-1].avoid == avoid


async def test_a_shorter_engine_will_do_once_the_longest_has_failed(rig):
    (long,) = await rig.start("d2")
    await rig.add("d1", max_model_len=4000)
    await rig.add("p", max_model_len=8192)
    await rig.all_ready()
    long.engine.fail("dead")
    assert (await long.post(MESSAGES, CHAT)).status == 200
    first, second = rig.control.got("pair")
    assert (first.avoid, second.avoid) == (["d1"], ["d2"])
    assert first.request_id != second.request_id


async def test_a_hung_engine_is_left_but_a_slow_one_is_not(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("hang", after=3)
    d1.connector.step_seconds = 59
    answer = d2.begin(STREAM)
    await until(lambda: d1.context.instance._step_seconds == 59 and d1.engine.events_written == 3)
    assert d1.status.state != SILENT
    d1.connector.step_seconds = 60
    assert (await answer).text == OPENING
    assert "hangs" in d1.status.detail
    d1.connector.step_seconds = 0
    await rig.all_ready()


@pytest.mark.slow
@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
async def test_a_heavy_body_reaches_one_engine_at_most(rig, path):
    p, d1, d2 = await rig.start("p", "d1", "d2", stall=0.05)
    d1.engine.fail("hang")
    answer = d1.begin(HEAVY, path)
    await until(lambda: d1.engine.running)
    rig.control.change("d1", state=SILENT)
    assert (await answer).status == 502
    assert visits([p, d1, d2]) == [0, 1, 0]
    if path == CHAT:
        assert "many values" in (await answer).json["error"]["message"]
        assert (await d1.post(HEAVY, path)).status == 422


def client_that_reads_nothing(node, body):
    sock = socket.socket()
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    sock.connect(("127.0.0.1", int(node.url.rpartition(":")[2])))
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(data)}\r\n\r\n"
    sock.sendall(head.encode() + data)
    return sock


def pad(engine, size):
    plain, opening = engine.events, b'data: {"pad":"' + b"x" * size + b'",'
    engine.events = lambda *call: (e.replace(b"data: {", opening) for e in plain(*call))


@pytest.mark.slow
async def test_a_client_that_stops_reading_holds_no_room_and_may_go_on_later(rig):
    (d,) = await rig.start("d")
    pad(d.engine, 1 << 20)
    response = await rig.session.post(d.url + "/v1/completions", json=STREAM)
    (finished,) = await until(lambda: rig.control.got("request_finished"))
    assert finished.answered and d.metric("active_requests") == 1
    assert len(payloads(await response.read())) == 16
    await rig.idle()
    assert len(rig.control.got("request_finished")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("body", [STREAM, PROMPT], ids=["stream", "whole"])
async def test_writes_have_a_deadline(rig, body):
    (d,) = await rig.start("d", write_timeout=0.5)
    pad(d.engine, 1 << 20)
    d.engine._whole = lambda *_: {"pad": "x" * (16 << 20)}
    with client_that_reads_nothing(d, body):
        await until(lambda: d.engine.seen)
        await rig.idle()


async def test_bodies_in_flight_have_a_limit_that_leaves_room_for_small_ones(rig):
    (d,) = await rig.start("d", max_body_bytes=4 << 20, max_held_bytes=8 << 20)
    large = PROMPT | {"user": "x" * (3 << 20)}
    d.engine.fail("hang")
    held = [d.begin(large), d.begin(large)]
    await until(lambda: d.engine.running == 2)
    assert d.metric("held_bytes") > 6 << 20

    async def in_chunks():
        yield json.dumps(large).encode()

    for refused in (await d.post(large), await d.call("POST", "/v1/completions", data=in_chunks())):
        assert (refused.status, refused.headers["retry-after"]) == (429, "1")
        assert "--max-held-bytes" in refused.json["error"]["message"]
    held.append(d.begin(PROMPT))
    await until(lambda: d.engine.running == 3)
    d.engine.resume.set()
    assert [result.status for result in await asyncio.gather(*held)] == [200] * 3
    await until(lambda: d.metric("held_bytes") == 0)
    assert (await d.post(large)).status == 200


async def test_a_peer_without_room_says_so(rig):
    (d1,) = await rig.start("d1", max_body_bytes=1000, max_held_bytes=1000)
    p = await rig.add("p")
    await rig.all_ready()
    d1.engine.fail("hang")
    held = p.begin(PROMPT | {"user": "x" * 600})
    await until(lambda: d1.engine.running)
    rig.control.answer = lambda ask: Pairing(request_id=ask.request_id, decode="d1")
    await rig.configure(max_attempts=1)
    refused = await p.post(PROMPT | {"user": "y" * 600})
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    d1.engine.resume.set()
    assert (await held).status == 200
