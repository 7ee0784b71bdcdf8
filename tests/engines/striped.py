"""Striped prompts on a real cluster of two prefill instances, and what each must show."""

import contextlib

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.answers import ask, assert_equal
from tests.engines.checks import COMPUTED, TRANSFERRED, assert_pulled
from tests.engines.processes import eventually

RING = ("prefill-0", "prefill-1")


@contextlib.contextmanager
def striping(fleet, **fields):
    """Every prompt that can be striped is, however little that gains on so small a model."""
    with fleet.policy(max_stripes=2, min_stripe_gain="0s", **fields):
        yield


def transfers_of(fleet, answer):
    """The final records of an answer's transfers, in chain order."""

    def over():
        wanted = TransferFilter(request_id=answer.headers["x-request-id"])
        transfers = list(fleet.admin.transfers(wanted))[::-1]
        assert all(it.state >= types.TRANSFER_STATE_COMPLETED for it in transfers), transfers
        return transfers

    return eventually(over)


def counters(instances):
    """Returns a function that gives what vLLM has counted since, by instance."""
    before = {instance: instance.engine_metrics() for instance in instances}
    return lambda: {it.id: it.engine_metrics() - then for it, then in before.items()}


def check_striped(fleet, plain, body, cached=0, cached_on_decode=0):
    """The prompt is striped and gets plain vLLM's answer, and by vLLM's own counters each token
    past the `cached` ones is computed once. Returns the last stripe's transfer."""
    counted = counters(fleet.instances.values())
    answer = ask(fleet["decode-0"].http, body)
    assert_equal(answer, ask(plain.http, body))
    length, last = answer.usage[0], fleet.transfer(answer)
    assert_pulled(last, length, cached_on_decode)
    transfers = transfers_of(fleet, answer)
    stripes = [it for it in transfers if it.HasField("stripe")]
    assert [it.stripe.index for it in stripes] == list(range(last.stripe.count)) != []
    assert {it.state for it in transfers} == {types.TRANSFER_STATE_COMPLETED}, transfers
    assert all(it.tokens_pulled and len(it.attempts) == 1 for it in transfers), transfers
    lenders = len(transfers) - len(stripes)  # A loan costs its lender one token, if it gets to it.

    def counters_agree():
        counts = counted()
        computed = {name: count[COMPUTED] for name, count in counts.items()}
        assert 0 <= sum(computed.values()) - (length - cached) <= lenders, computed
        assert all(computed[name] for name in RING), computed
        transferred = sum(count[TRANSFERRED] for count in counts.values())
        assert transferred == sum(it.tokens_pulled for it in transfers)

    eventually(counters_agree, timeout=20)
    return last
