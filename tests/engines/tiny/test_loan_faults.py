"""Any leg of a chain is killed, frozen or cut off. The `fleet` fixture checks that it ends clean.

The chain is lender > prefill-0 > decode-0. The lender is decode-1, which is drained, or decode-0.
"""

import contextlib
import itertools
import signal
import threading

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.answers import STREAMED, ask
from tests.engines.checks import COMPUTED, TRANSFERRED
from tests.engines.conversations import Conversation
from tests.engines.models import BLOCK
from tests.engines.processes import eventually, frozen, send
from tests.engines.traps import background
from tests.kv_proxy import Cut

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

HISTORY, MESSAGE = 10 * BLOCK + 10, 1000
LENT = 10 * BLOCK
PREFILL, DECODE = "prefill-0", "decode-0"
PHASES = ("before", "loan", "transfer")
"""The fault comes before the request, while the loan is pulled, or while the new tokens are."""


def cases():
    faults = itertools.product(("lender", "prefill", "decode", "both ends"), ("killed", "frozen"))
    cuts = [("lender", "cut", "loan"), ("prefill", "cut", "transfer")]
    for case in [*((*fault, phase) for fault in faults for phase in PHASES), *cuts]:
        yield pytest.param(*case, marks=() if case == cuts[0] else pytest.mark.matrix)


class Trap:
    """A KV rule that stops the first read from one source at its second layer."""

    def __init__(self, source, cuts):
        self.reached, self.released = threading.Event(), threading.Event()
        self._source, self._cuts = source, cuts

    def __call__(self, source, passing):
        if source.id == self._source and passing.index == 1 and not self.reached.is_set():
            self.reached.set()
            if self._cuts:
                raise Cut
            self.released.wait(120)


@pytest.mark.parametrize(("leg", "fate", "phase"), list(cases()))
def test_a_chain_survives(fleet, plain, leg, fate, phase):
    lender = DECODE if leg == "both ends" else "decode-1"
    other = "decode-1" if leg == "both ends" else DECODE
    victim = fleet[{"prefill": PREFILL, "decode": DECODE}.get(leg, lender)]
    chat = Conversation(fleet, plain, "ids", **STREAMED)
    with fleet.drained(PREFILL, "prefill-1", other):
        assert chat.turn(HISTORY).shape == lender
    body, name = chat.say(MESSAGE), f"{leg} {fate} {phase}"
    bystanders = [each for each in fleet.instances.values() if each is not victim or fate == "cut"]
    before = [each.engine_metrics() for each in bystanders]

    trap = Trap({"loan": lender, "transfer": PREFILL}.get(phase), cuts=fate == "cut")
    with contextlib.ExitStack() as stack:
        stack.enter_context(fleet.drained("prefill-1", *[lender] * (leg != "both ends")))
        stack.enter_context(fleet.kv_rule(trap))
        stack.callback(trap.released.set)
        if phase == "before":  # The control plane has yet to notice, so it plans the same chain.
            stack.enter_context(frozen(victim.engine_processes))
        asking = background(ask, fleet["prefill-1"].http, body, headers={"x-request-id": name})
        eventually(lambda: assert_planned(fleet, name, lender))
        assert phase == "before" or trap.reached.wait(60)
        if fate == "killed":
            # All of it, or its workers would go on with the transfer for a moment.
            processes = victim.engine_processes
            victim.kill_engine()
            send(processes, signal.SIGKILL)
        elif fate == "frozen":
            stack.enter_context(frozen(victim.engine_processes))
        trap.released.set()
        answer = asking.result()
    chat.hear(body, answer)

    def counted():
        transfers = transfers_of(fleet, name)
        assert all(t.state >= types.TRANSFER_STATE_COMPLETED for t in transfers)
        counts = [
            each.engine_metrics() - then for each, then in zip(bystanders, before, strict=True)
        ]
        return transfers, *(sum(each[key] for each in counts) for key in (COMPUTED, TRANSFERRED))

    (loan, transfer, *later), computed, transferred = eventually(counted)
    length = answer.usage[0]
    print(f"{computed:.0f} of {length} computed and {transferred:.0f} pulled, by those unharmed")
    if phase == "transfer":  # The loan was over by then, whoever is harmed.
        assert loan.tokens_pulled == LENT, loan
    if leg == "lender":
        # Only the loan is lost, and only if it was still under way.
        kept = LENT if phase == "transfer" else 0
        assert (loan.tokens_pulled, loan.HasField("failure")) == (kept, not kept), loan
        assert (transfer.state, later) == (types.TRANSFER_STATE_COMPLETED, [])
        assert transfer.prefill_tokens.computed == length - kept
        assert transfer.prefill_tokens.wasted == LENT - kept
        assert computed <= length - kept + 2 and transferred >= length + kept
    elif leg == "prefill":
        assert transfer.state == types.TRANSFER_STATE_RECOMPUTED, transfer
        assert transfer.tokens_pulled + transfer.tokens_recomputed == length
        assert computed >= transfer.tokens_recomputed > 0
    else:
        assert transfer.attempts[0].failure.reason == types.FAILURE_REASON_DECODE_LOST, transfer
        # Whoever answers in the end, no token is computed a second time. There can be fewer than
        # the new ones, since vLLM counts nothing for a leg that is aborted, though it stays cached.
        assert 0 < computed <= length + 2 * BLOCK


def transfers_of(fleet, name):
    """The request's transfers, oldest first."""
    return list(fleet.admin.transfers(TransferFilter(request_id=name)))[::-1]


def assert_planned(fleet, name, lender):
    links = [(t.attempts[0].prefill, t.attempts[0].decode) for t in transfers_of(fleet, name)]
    assert links[:2] == [(lender, PREFILL), (PREFILL, DECODE)]
