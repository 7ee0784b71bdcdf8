"""Either engine of a striped prompt is killed, frozen or cut off while the other waits for a layer.

The prompt has six stripes. The fault strikes the third, on its way from the ring's first engine,
or the fourth, on its way from the second. The `fleet` fixture checks that it ends clean.
"""

import contextlib
import itertools
import signal
import threading

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, assert_equal, greedy
from tests.engines.checks import COMPUTED, assert_pulled
from tests.engines.models import TINY_CHUNK, TINY_LAYERS
from tests.engines.pair import fresh_prompt
from tests.engines.processes import eventually, frozen, send
from tests.engines.striped import RING, counters, striping, transfers_of
from tests.engines.traps import background
from tests.kv_proxy import Cut

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

STRIPE, LENGTH = TINY_CHUNK, 6 * TINY_CHUNK
IN_EVERY_RUN = [("cut", 2, 0), ("cut", 3, TINY_LAYERS - 1), ("frozen", 2, 1)]


def cases():
    for case in itertools.product(("cut", "frozen", "killed"), (2, 3), range(TINY_LAYERS)):
        yield pytest.param(*case, marks=() if case in IN_EVERY_RUN else pytest.mark.matrix)


class Trap:
    """A KV rule that stops one stripe at one layer, and cuts its connection once it is released."""

    def __init__(self, stripe, layer):
        self.reached, self.released = threading.Event(), threading.Event()
        self._place = stripe * STRIPE, (stripe + 1) * STRIPE, layer

    def __call__(self, source, passing):
        chunk = passing.read.chunk
        if (chunk.start_token, chunk.end_token, passing.index) == self._place:
            self.source, self._place = source, None
            self.reached.set()
            self.released.wait(120)
            raise Cut


@pytest.mark.parametrize(("fate", "stripe", "layer"), list(cases()))
def test_the_other_engine_goes_on(fleet, plain, fate, stripe, layer):
    body, trap = greedy(fresh_prompt(LENGTH)), Trap(stripe, layer)
    counted = {name: counters([fleet[name]]) for name in RING}
    with contextlib.ExitStack() as stack:
        stack.enter_context(striping(fleet))
        stack.enter_context(fleet.kv_rule(trap))
        stack.callback(trap.released.set)
        asking = background(ask, fleet["decode-0"].http, body)
        assert trap.reached.wait(60)
        victim, processes = trap.source, trap.source.engine_processes
        if fate == "killed":
            victim.kill_engine()
            send(processes, signal.SIGKILL)
        if fate == "frozen":
            stack.enter_context(frozen(processes))
        else:
            trap.released.set()
        answer = asking.result()
    assert_equal(answer, ask(plain.http, body))

    [survivor] = set(RING) - {victim.id}
    assert_pulled(last := fleet.transfer(answer), LENGTH)
    striped, alone = last.attempts
    assert striped.failure.reason and alone.prefill == survivor, last
    assert alone.start_ms < 1000 * fleet.admin.policy().stall_timeout.ToSeconds() / 2
    assert transfers_of(fleet, answer)[stripe].state != types.TRANSFER_STATE_COMPLETED
    # It keeps the confirmed stripes, and nothing of the lost one or of what it computed from that.
    kept = stripe * STRIPE
    assert (last.prefill_tokens.found, last.prefill_tokens.computed) == (kept, LENGTH - kept), last

    def vllm_agrees():
        """vLLM counts the spoilt stripe too, unless its leg was aborted first."""
        least = (stripe + 1) // 2 * STRIPE + LENGTH - kept
        assert counted[survivor]()[survivor][COMPUTED] in (least, least + STRIPE)

    eventually(vllm_agrees, timeout=20)
    fleet.wait_ready()
    next_turn = greedy([*body["prompt"], 5])
    for name in RING:
        with fleet[name].engine_http() as engine:
            assert_equal(ask(engine, next_turn), ask(plain.http, next_turn))
