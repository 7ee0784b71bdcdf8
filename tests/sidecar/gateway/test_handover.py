"""A draining instance has other engines borrow the conversations that its own has cached."""

import pytest

from kvrelay.v1.cluster_pb2 import HandOver, Refusal, RefusalReason, TransferEnded
from kvrelay.v1.connector_pb2 import Conversation
from kvrelay_core.engine_config import PrefixKeys
from kvrelay_core.timing import duration
from kvrelay_sidecar.cluster.directory import DRAINING, READY
from kvrelay_sidecar.gateway import handover
from tests.sidecar.rig import PROMPT, until


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(handover, "_POLL_SECONDS", 0.005)
    monkeypatch.setattr(handover, "_RETRY_PAUSES", (0, 0, 0))


def conversation(token, **fields):
    fields = {"cached_ends": [32], "keys": [11, 12], "key_ends": [16, 32]} | fields
    return Conversation(token_ids=[token] * 40, **fields)


def order(rig, node, *conversations):
    node.connector.conversations += conversations
    rig.control.tell("d1", hand_over=HandOver(max_age=duration(77)))
    rig.control.change("d1", state=DRAINING)


def refusal(ask):
    return Refusal(request_id=ask.request_id, reason=RefusalReason.REFUSAL_REASON_OVERLOADED)


def counts(node):
    outcomes = ("moved", "stayed")
    return [node.metric("moves_total", kind="conversation", outcome=o) or 0 for o in outcomes]


async def handed_over(rig):
    await until(lambda: rig.control.got("handed_over", "d1"))


async def test_conversations_move_the_latest_first_with_their_salts_and_adapters(rig):
    d1, d2 = await rig.start("d1", "d2")
    pair = rig.control.pair
    rig.control.answer = lambda ask: pair(type(ask)(request_id=ask.request_id, move=ask.move))
    d1.engine._refusal = d2.engine._refusal = lambda _: None
    order(rig, d1, conversation(65), conversation(66, cache_salt="s", adapter="lora"))
    await handed_over(rig)

    await until(lambda: len(d1.engine.seen) == 2)
    for engine in (d1.engine, d2.engine):
        bodies = [
            (b["prompt"], b["model"], b.get("cache_salt")) for b in (s.body for s in engine.seen)
        ]
        assert bodies == [([66] * 34, "lora", "s"), ([65] * 34, "story", None)]
        assert {seen.body["max_tokens"] for seen in engine.seen} == {1}
    assert all(seen.ticket["cached_only"] for seen in d1.engine.seen)
    prefix = PrefixKeys.from_params(d2.engine.seen[0].body["kv_transfer_params"])
    assert prefix == PrefixKeys([11, 12], [16, 32], 34)
    asks = [(ask.model, ask.move.holder, ask.move.has_client) for ask in rig.control.got("pair")]
    assert asks == [("lora", "d1", False), ("story", "d1", False)]
    assert d1.connector.commands[0].next_conversation.max_age.seconds == 77
    assert counts(d1) == [2, 0]
    await rig.idle()


async def test_a_conversation_never_reaches_the_control_plane(rig):
    d1, _ = await rig.start("d1", "d2")
    d1.connector.report(conversation=conversation(64, cache_salt="secret salt"))  # Unasked.
    await d1.post(PROMPT)
    order(rig, d1, conversation(65, cache_salt="secret salt"))
    await handed_over(rig)
    assert counts(d1) == [1, 0]
    sent = b"".join(message.SerializeToString() for _, message in rig.control.received)
    assert not any(secret in sent for secret in (b"secret salt", b"@" * 8, b"A" * 8))


async def test_each_point_to_resume_from_moves_with_the_keys_before_it(rig):
    d1, d2 = await rig.start("d1", "d2")
    order(rig, d1, conversation(65, cached_ends=[16, 39], keys=[12, 11], key_ends=[32, 16]))
    await handed_over(rig)
    assert [len(seen.body["prompt"]) for seen in d2.engine.seen] == [18, 41]
    assert [ask.prefix.keys for ask in rig.control.got("pair")] == [[11], [11, 12]]
    assert counts(d1) == [1, 0]


async def test_a_request_that_ends_during_the_handover_is_handed_over_too(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.engine.fail("hang")
    answer = d2.begin(PROMPT)
    await until(lambda: d1.engine.running)
    order(rig, d1)
    await until(lambda: len(d1.connector.commands) > 3)
    assert not rig.control.got("handed_over")
    d1.connector.conversations.append(conversation(65))
    d1.engine.resume.set()
    await answer
    await handed_over(rig)
    assert counts(d1) == [1, 0]


async def test_a_refusal_that_passes_costs_no_conversation(rig):
    d1, d2 = await rig.start("d1", "d2")
    answers = iter([refusal] * 3 + [rig.control.pair])
    rig.control.answer = lambda ask: next(answers)(ask)
    order(rig, d1, conversation(65))
    await handed_over(rig)
    assert (counts(d1), len(d2.engine.seen)) == ([1, 0], 1)


async def test_a_handover_gives_up_when_nothing_is_accepted(rig):
    d1, d2 = await rig.start("d1", "d2")
    rig.control.answer = refusal
    order(rig, d1, *map(conversation, range(10)))
    await handed_over(rig)
    assert (counts(d1), len(d1.connector.conversations)) == ([0, 8], 2)
    assert not (d1.engine.seen or d2.engine.seen)


async def test_a_handover_ends_at_once_when_every_other_instance_drains_too(rig):
    d1, _ = await rig.start("d1", "d2")
    rig.control.change("d2", state=DRAINING)
    order(rig, d1, conversation(65))
    await handed_over(rig)
    assert not rig.control.got("pair")


async def test_a_conversation_whose_loan_fails_is_not_computed(rig):
    d1, d2 = await rig.start("d1", "d2")
    d2.engine.fail("hang")
    order(rig, d1, conversation(65))
    (seen,) = await until(lambda: d2.engine.seen)
    ids = {"request_id": rig.control.got("pair")[0].request_id, "transfer_id": "transfer-1"}
    rig.control.tell("d1", transfer_ended=TransferEnded(fail_request=True, **ids))
    await handed_over(rig)
    await until(lambda: seen.cancelled)
    assert (counts(d1), len(rig.control.got("pair"))) == ([0, 1], 1)


async def test_a_handover_takes_half_of_the_drain_timeout_at_most(rig):
    d1, d2 = await rig.start("d1", "d2", drain_timeout=0.2)
    d2.engine.fail("hang")
    order(rig, d1, conversation(65), conversation(66))
    await handed_over(rig)
    await rig.idle()
    assert counts(d1) == [0, 0] and d1.connector.conversations


@pytest.mark.parametrize("cause", ["resumed", "control plane lost"])
async def test_a_handover_stops_when_nobody_wants_it_any_more(rig, cause):
    d1, d2 = await rig.start("d1", "d2")
    d2.engine.fail("hang")
    order(rig, d1, conversation(65), conversation(66))
    (seen,) = await until(lambda: d2.engine.seen)
    if cause == "resumed":
        rig.control.change("d1", state=READY)
    else:
        await rig.lose_control()
    await until(lambda: seen.cancelled)
    await rig.idle()
    assert len(d1.connector.conversations) == 1 and not rig.control.got("handed_over")
