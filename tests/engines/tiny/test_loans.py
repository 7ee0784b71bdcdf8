"""A conversation's history is computed once, wherever its turns run."""

import contextlib
import threading

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.policy import Policy
from tests.engines.answers import STREAMED, ask
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.conversations import Conversation, evict_everything, streaming
from tests.engines.models import BLOCK
from tests.engines.processes import eventually
from tests.engines.traps import background

pytestmark = pytest.mark.engine


@pytest.fixture
def fleet(fleet):
    """One prefill instance and two decode instances, under the default threshold."""
    with fleet.drained("prefill-1"), fleet.policy(min_remote_tokens=Policy().min_remote_tokens):
        yield fleet


def wait_drained(instance):
    def drained():
        assert instance.record.state == types.INSTANCE_STATE_DRAINED

    eventually(drained, timeout=60)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        pytest.param("chat", STREAMED, marks=pytest.mark.every_release(matrix=True)),
        pytest.param("chat", {}, marks=pytest.mark.matrix),
        pytest.param("text", STREAMED, marks=pytest.mark.matrix),
        pytest.param("text", {}, marks=pytest.mark.matrix),
        pytest.param("ids", STREAMED, marks=pytest.mark.matrix),
        pytest.param("ids", {}, marks=pytest.mark.matrix),
    ],
)
def test_a_long_answer_counts_as_cached_where_it_was_written(fleet, plain, kind, fields):
    chat = Conversation(fleet, plain, kind, **fields)
    first = chat.turn(1200, answer_tokens=600)
    second = chat.turn(60)
    assert second.answer.headers["x-kvrelay-reason"] == "cached_on_decode"
    assert second.shape == first.decode


@pytest.mark.matrix
@pytest.mark.every_release
def test_a_history_that_the_prefill_engine_has_evicted_comes_from_the_busy_decode(fleet, plain):
    chat = Conversation(fleet, plain)
    with fleet.drained("decode-1"):
        chat.turn(2000)
        evict_everything(fleet["prefill-0"])
        with streaming(fleet):
            turn = chat.turn(500)
    assert turn.shape == "decode-0 lends > prefill-0 > decode-0"
    loan, transfer = turn.chain
    history = (turn.answer.usage[0] - turn.new) // BLOCK * BLOCK
    assert (loan.end_token, loan.tokens_pulled, transfer.tokens_cached) == (history,) * 3
    counts = transfer.prefill_tokens
    assert (counts.found, counts.pulled, counts.wasted) == (0, history, 0)
    assert counts.computed == turn.computed["prefill-0"]


@pytest.mark.matrix
def test_tool_results_go_through_the_prefill_engine_after_many_small_turns(fleet, plain):
    chat = Conversation(fleet, plain, "ids", **STREAMED)
    with fleet.drained("decode-1"):
        chat.turn(300)
        assert {chat.turn(20, answer_tokens=16).shape for _ in range(14)} == {"decode-0"}
        with streaming(fleet):
            turns = [chat.turn(1000) for _ in range(3)]
    assert turns[0].shape == "decode-0 lends > prefill-0 > decode-0"
    assert all(turn.computed["decode-0"] <= 2 for turn in turns)


@pytest.mark.matrix
@pytest.mark.every_release
def test_a_drained_instance_still_lends(fleet, plain):
    chat = Conversation(fleet, plain, **STREAMED)
    old = chat.turn(2000, answer_tokens=300).decode
    with fleet.drained(old):
        turn = chat.turn(100)
    assert turn.chain[0].prefill == old != turn.decode
    assert turn.chain[0].cached_only and turn.computed[old] == 1


@pytest.mark.matrix
def test_another_salt_borrows_nothing(fleet, plain):
    chat = Conversation(fleet, plain, cache_salt="one")
    old = chat.turn(1000).decode
    body = chat.say(20, cache_salt="another")
    with fleet.drained(old):
        answer = ask(fleet["prefill-0"].http, body)
    chat.hear(body, answer)
    transfer = fleet.transfer(answer)
    assert (transfer.cached_only, transfer.previous_id) == (False, "")
    assert transfer.prefill_tokens.computed == transfer.tokens_pulled == answer.usage[0]


@pytest.mark.every_release
def test_a_drain_hands_conversations_over(fleet, plain):
    chat = Conversation(fleet, plain, cache_salt="handed over", **STREAMED)
    old = chat.turn(1500, answer_tokens=300).decode
    with fleet.policy(handover_age="20s"), fleet.drained(old):
        wait_drained(fleet[old])
        with fleet.policy(share_caches=False):  # So that the drained instance lends no more.
            turn = chat.turn(60)
    assert turn.answer.headers["x-kvrelay-reason"] == "cached_on_decode"
    assert turn.decode != old


@pytest.mark.matrix
@pytest.mark.every_release
@pytest.mark.parametrize(
    ("kind", "fields"),
    [("text", {}), ("chat", {}), ("chat", {"repetition_penalty": 1.1})],
    ids=["text", "chat", "replayed"],
)
def test_a_stream_leaves_a_draining_instance_unbroken(fleet, plain, kind, fields):
    chat, flowing = Conversation(fleet, plain, kind, **STREAMED, **fields), threading.Event()
    body, old, new = chat.say(1000, answer_tokens=700), fleet["decode-0"], fleet["decode-1"]
    before = new.engine_metrics()
    with contextlib.ExitStack() as stack:
        with fleet.drained(new.id):
            gateway = fleet["prefill-0"].http
            asking = background(ask, gateway, body, lambda a: len(a.tokens) > 20 and flowing.set())
            assert flowing.wait(60)
        stack.enter_context(fleet.drained(old.id))
        answer = asking.result()
        counted = new.engine_metrics() - before
        chat.hear(body, answer)
        assert counted[TRANSFERRED] >= 7 * BLOCK and 0 < counted[COMPUTED] <= BLOCK + 2
        assert counted["vllm:generation_tokens_total"] > 300
        assert chat.turn(20).shape == new.id
