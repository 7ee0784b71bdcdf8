"""Conversations keep their cache through restarts, with each kind of model and under any name."""

import contextlib
import signal
import threading

import pytest

from kvrelay_controlplane.base.policy import Policy
from tests.engines.answers import STREAMED, ask
from tests.engines.builds import CPU_BUILD
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.conversations import Conversation, evict_everything, streaming
from tests.engines.fleet import Engine, Fleet, metrics
from tests.engines.models import BLOCK, TORCH_ROPE, tiny_args, tiny_model
from tests.engines.traps import background

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

LONG_ANSWER = 2500 if CPU_BUILD else 800
"""Enough tokens to outlast a drain. The stand-in kernels take about four times as long for each."""


@pytest.fixture(scope="module", params=["llama", "window", "recurrent"])
def cluster(request, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("restarts"), tiny_model(request.param)
    args = [*TORCH_ROPE, *tiny_args(blocks=192), "alias"]
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        for name in ("prefill-0", "decode-0", "decode-1"):
            fleet.serve(name, model, args)
        fleet.wait_ready()
        plain.wait_ready()
        with fleet.policy(min_remote_tokens=Policy().min_remote_tokens, handover_age="600s"):
            # vLLM keeps no window or state within an answer, so those count as new tokens.
            yield fleet, plain, 3 * BLOCK if request.param == "llama" else 8
        fleet.assert_clean()


def test_the_first_turn_after_a_rolling_restart_finds_its_history(cluster):
    fleet, plain, answer_tokens = cluster
    kinds = [("chat", STREAMED), ("text", {"cache_salt": "salt"}), ("ids", STREAMED), ("chat", {})]
    chats = [Conversation(fleet, plain, kind, **fields) for kind, fields in kinds]
    for chat in chats:
        chat.turn(1500, answer_tokens)
        chat.turn(30, answer_tokens)
    evict_everything(fleet["prefill-0"])  # So that only a handover can keep the histories.

    for instance in fleet.having_role("decode"):
        assert instance.stop(signal.SIGTERM) == 0
        instance.start()
        fleet.wait_ready()
    for chat in chats:
        assert chat.turn(100).computed.total() < 3 * BLOCK


def test_a_restart_does_not_wait_for_a_long_stream(cluster):
    fleet, plain, _ = cluster
    chat, flowing = Conversation(fleet, plain, "text", **STREAMED), threading.Event()
    body, gateway = chat.say(1000, answer_tokens=LONG_ANSWER), fleet["prefill-0"].http
    with fleet.policy(handover_age="0s"):  # So that only the stream's tokens are counted.
        with fleet.drained("decode-1"):
            asking = background(ask, gateway, body, lambda answer: answer.tokens and flowing.set())
            assert flowing.wait(60)
        before = fleet["decode-1"].engine_metrics()
        assert fleet["decode-0"].stop(signal.SIGTERM) == 0
    finished = asking.done()
    fleet["decode-0"].start()
    assert not finished
    chat.hear(body, asking.result())
    counted = fleet["decode-1"].engine_metrics() - before
    assert counted[TRANSFERRED] >= 7 * BLOCK and 0 < counted[COMPUTED] <= 2 * BLOCK
    assert metrics(gateway)["kvrelay_sidecar_moves_total:moved"] == 1
    assert not metrics(gateway)["kvrelay_sidecar_failovers_total"]
    fleet.wait_ready()


def test_the_prefill_engine_borrows_a_history_under_another_name(cluster):
    fleet, plain, answer_tokens = cluster
    chat = Conversation(fleet, plain)
    with fleet.policy(handover_age="0s"), fleet.drained("decode-1"):
        chat.turn(2000, answer_tokens, model="tiny")
        evict_everything(fleet["prefill-0"])
        with streaming(fleet):
            turn = chat.turn(700, model="alias")
    assert turn.shape == "decode-0 lends > prefill-0 > decode-0"
