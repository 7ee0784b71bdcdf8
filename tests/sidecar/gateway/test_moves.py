"""A stream leaves a draining instance if it can, and its client never notices either way."""

import pytest

from kvrelay.v1.cluster_pb2 import Refusal, RefusalReason
from kvrelay_core.replay import Replay, mark
from kvrelay_sidecar.cluster.directory import DRAINING, READY, STARTING
from kvrelay_sidecar.gateway import moves
from tests.sidecar.fake_engine import error, event
from tests.sidecar.rig import CHAT, COMPLETIONS, MESSAGES, STREAM, payloads, until

SAME_ID = {"x-request-id": "same"}
LONG = {"stream": True, "max_tokens": 40, "stream_options": {"include_usage": True}}


class Stream:
    """A client's stream from d1, which hangs after its first events."""

    def __init__(self, rig, body, path):
        self.rig, self.body, self.path = rig, body, path
        self.d1, self.gateway = rig.nodes["d1"], rig.nodes["d2"]

    async def begin(self, events):
        direct = {"base": self.d1.engine_url, "headers": SAME_ID}
        self.plain = await self.gateway.post(self.body, self.path, **direct)
        self.d1.engine.seen.clear()
        self.d1.engine.fail("hang", after=events)
        url = self.gateway.url + self.path
        self.response = await self.rig.session.post(url, json=self.body, headers=SAME_ID)
        self.got = b""
        await self._read(events)
        return self

    async def drain(self, lends=True):
        self.rig.control.change("d1", state=DRAINING, lends=lends)
        await until(lambda: self.gateway.context.directory.get("d1").state == DRAINING)

    async def step(self):
        self.d1.engine.write_one_more()
        await self._read(1)

    async def is_unbroken(self):
        self.d1.engine.resume.set()
        whole = self.got + await self.response.read()
        await self.rig.idle()
        return payloads(whole) == payloads(self.plain.body) and whole[-14:] == self.plain.body[-14:]

    def moves(self):
        counts = {
            outcome: self.gateway.metric("moves_total", kind="stream", outcome=outcome)
            for outcome in ("moved", "stayed")
        }
        return {outcome: count for outcome, count in counts.items() if count}

    async def _read(self, events):
        for _ in range(events):
            self.got += await self.response.content.readuntil(b"\n\n")


async def draining(rig, body=STREAM | LONG, path=COMPLETIONS, events=3):
    stream = await Stream(rig, body, path).begin(events)
    await stream.drain()
    return stream


def with_middleware(engine, spoil=""):
    """Mark the stream's steps. A replay writes all events again, from the first."""

    def events(path, body, request_id):
        yield event({"type": "message_start", "id": f"id-{id(engine)}"}, "message_start")
        for number in range(9):
            text = event({"id": f"id-{id(engine)}", "delta": f"{spoil}{number}"}, "delta")
            replayed = Replay.from_params(body.get("kv_transfer_params")) or Replay()
            is_new = "kv_transfer_params" in body and number >= len(replayed.steps.split())
            yield mark("step", str(number)) * is_new + text
        yield event({"type": "message_stop"}, "message_stop")

    engine.events = events


@pytest.mark.parametrize("path, body", [(COMPLETIONS, STREAM), (CHAT, MESSAGES)])
async def test_a_stream_is_resumed_elsewhere_with_a_loan_from_its_old_instance(rig, path, body):
    d1, d2 = await rig.start("d1", "d2")
    stream = await draining(rig, body | LONG | {"logprobs": 1}, path)
    d2.engine.fail("hang")
    await stream.step()
    await until(lambda: d2.engine.running and len(d1.engine.seen) == 2)
    assert not rig.control.got("request_finished"), "the old instance could be drained too soon"
    d2.engine.resume.set()

    assert await stream.is_unbroken()
    (old, lender), (new,) = d1.engine.seen, d2.engine.seen
    assert old.cancelled and lender.ticket["cached_only"]
    assert new.ticket == {"leg": "decode", "transfer_id": lender.ticket["transfer_id"]}
    ids = [s.body.get("prompt") or s.body["kv_transfer_params"] for s in (lender, new)]
    lent, sent = (each["prompt_token_ids"] if path == CHAT else each for each in ids)
    assert lent == sent and bytes(sent).startswith(b"Tell me?One")
    move = rig.control.got("pair")[1].move
    assert (move.holder, move.has_client) == ("d1", True)
    assert stream.moves() == {"moved": 1}
    assert not d2.metric("failovers_total", kind="continued")
    await until(lambda: len(rig.control.got("request_finished")) == 2)


async def test_a_stream_does_not_move_in_the_middle_of_a_character(rig):
    _, d2 = await rig.start("d1", "d2")
    stream = await draining(rig, events=len("One caf"))
    await stream.step()
    await stream.step()
    await until(lambda: d2.engine.seen)
    assert bytes(d2.engine.seen[0].body["prompt"]).decode() == "Tell me?One café"
    assert await stream.is_unbroken()


@pytest.mark.parametrize("spoil, outcome", [("", "moved"), ("another text", "stayed")])
async def test_a_stream_is_replayed_elsewhere_and_goes_back_if_that_differs(rig, spoil, outcome):
    d1, d2 = await rig.start("d1", "d2")
    with_middleware(d1.engine)
    with_middleware(d2.engine, spoil)
    stream = await draining(rig, MESSAGES | {"stream": True}, "/v1/messages")
    await stream.step()
    await until(stream.moves)
    assert await stream.is_unbroken()
    assert Replay.from_params(d2.engine.seen[0].body["kv_transfer_params"]).steps == "0 1 2"
    assert stream.moves() == {outcome: 1}


@pytest.mark.parametrize("fault", ["refused", "no control plane", 400, 500, "cut"])
async def test_a_stream_goes_back_if_its_move_fails(rig, fault):
    d1, d2 = await rig.start("d1", "d2")
    stream = await draining(rig)
    full = RefusalReason.REFUSAL_REASON_OVERLOADED
    if fault == "refused":
        rig.control.answer = lambda ask: Refusal(request_id=ask.request_id, reason=full)
    elif fault == "no control plane":
        rig.control.answer = lambda _: None
    else:
        d2.engine.fail(fault)
    await stream.step()
    if fault == "no control plane":
        await until(lambda: len(rig.control.got("pair")) == 2)
        await rig.lose_control()
    await until(stream.moves)

    assert await stream.is_unbroken()
    assert stream.moves() == {"stayed": 1}
    back = d1.engine.seen[-1]
    assert bytes(back.body["prompt"]) == b"Tell me?One " and not back.ticket


async def test_a_stream_is_not_broken_off_if_nobody_could_resume_it(rig, monkeypatch):
    d1, d2 = await rig.start("d1", "d2")
    monkeypatch.setattr("tests.sidecar.fake_model.detokenize", lambda ids: "not its text")
    stream = await draining(rig)
    await stream.step()
    await until(stream.moves)
    assert await stream.is_unbroken()
    assert stream.moves() == {"stayed": 1}
    assert [seen.cancelled for seen in d1.engine.seen] == [False] and not d2.engine.seen


async def test_a_stream_that_can_neither_move_nor_go_back_ends_with_a_clear_error(rig):
    d1, d2 = await rig.start("d1", "d2")
    with_middleware(d1.engine)
    stream = await draining(rig, MESSAGES | {"stream": True}, "/v1/messages")
    for node in (d1, d2):
        with_middleware(node.engine, "another text")
    await stream.step()
    await until(stream.moves)
    d1.engine.resume.set()
    message = payloads(await stream.response.read())[-1]["error"]["message"]
    assert "drained" in message and "writes other events" in message


async def test_a_stream_that_its_old_instance_refuses_too_is_continued_on_a_third(rig):
    d1, _, d3 = await rig.start("d1", "d2", "d3")
    stream = await draining(rig)
    pair, full = rig.control.pair, RefusalReason.REFUSAL_REASON_OVERLOADED
    rig.control.change("d2", state=STARTING)
    rig.control.answer = lambda ask: (
        Refusal(request_id=ask.request_id, reason=full) if ask.HasField("move") else pair(ask)
    )
    d1.engine._refusal = lambda _: error(503, "full")
    await stream.step()
    await until(lambda: d3.engine.seen)
    assert await stream.is_unbroken()
    assert rig.control.got("pair")[-1].prompt_tokens == len("Tell me?One ")


@pytest.mark.parametrize("obstacle", ["seed", "released engine", "share_caches"])
async def test_a_stream_that_cannot_move_is_left_alone(rig, obstacle):
    d1, d2 = await rig.start("d1", "d2")
    body = STREAM | LONG | ({"seed": 1} if obstacle == "seed" else {})
    stream = await Stream(rig, body, COMPLETIONS).begin(3)
    d2.context.control.settings.share_caches = obstacle != "share_caches"
    await stream.drain(lends=obstacle != "released engine")
    await stream.step()
    await stream.step()
    assert await stream.is_unbroken()
    assert (len(d1.engine.seen), len(rig.control.got("pair")), stream.moves()) == (1, 1, {})


async def test_a_stream_moves_once_another_instance_has_come_up(rig, monkeypatch):
    monkeypatch.setattr(moves, "RECONSIDER_SECONDS", 0)
    _, d2 = await rig.start("d1", "d2")
    stream = await Stream(rig, STREAM | LONG, COMPLETIONS).begin(2)
    rig.control.change("d2", state=STARTING)
    await stream.drain()
    await stream.step()
    rig.control.change("d2", state=READY)
    await until(lambda: d2.context.directory.own.state == READY)
    await stream.step()
    await until(stream.moves)
    assert await stream.is_unbroken()
    assert bytes(d2.engine.seen[0].body["prompt"]) == b"Tell me?One "


async def test_a_stream_moves_again_if_its_new_instance_drains_too(rig):
    _, d2, d3 = await rig.start("d1", "d2", "d3")
    stream = await draining(rig)
    d2.engine.fail("hang", after=1)
    await stream.step()
    await until(stream.moves)
    rig.control.change("d2", state=DRAINING, lends=True)
    await until(lambda: d2.context.directory.own.state == DRAINING)
    d2.engine.write_one_more()
    await until(lambda: d3.engine.seen)
    assert await stream.is_unbroken()
    assert stream.moves() == {"moved": 2}
    assert [ask.move.holder for ask in rig.control.got("pair")] == ["", "d1", "d2"]
