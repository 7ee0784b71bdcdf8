"""The admin API's verbs, on engines at work."""

import pytest

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, assert_equal, greedy, token_ids
from tests.engines.checks import assert_pulled
from tests.engines.models import TINY_CHUNK
from tests.engines.processes import eventually
from tests.engines.traps import Traffic, background, holding

pytestmark = pytest.mark.engine


def test_drains_roles_and_evictions_lose_no_request(fleet, plain):
    body = greedy(token_ids(400, "operated"), 20, stream=True)
    expected = ask(plain.http, body)
    gateways = [instance.http for instance in fleet.instances.values()]

    def one(n):
        answer = ask(gateways[n % 4], body | {"cache_salt": f"operated {n}"})
        assert_equal(answer, expected)
        transfer = fleet.transfer(answer)
        assert_pulled(transfer, 400)
        return transfer

    def work_goes_to(prefills, decodes):
        transfers = traffic.wait_for_more(8)
        assert ({t.prefill for t in transfers}, {t.decode for t in transfers}) == (
            prefills,
            decodes,
        )

    def is_drained(name):
        record = fleet[name].record
        assert record.state == types.INSTANCE_STATE_DRAINED
        return record.pinned_blocks, record.active_requests

    with fleet.spreading(), Traffic(one) as traffic:
        traffic.wait_for_more(4)
        with fleet.drained("prefill-0", "decode-0"):
            for name in ("prefill-0", "decode-0"):
                assert eventually(lambda name=name: is_drained(name)) == (0, 0)
            eventually(lambda: work_goes_to({"prefill-1"}, {"decode-1"}))

        # The engines stay loaded: the fixture fails the test if an incarnation changes.
        try:
            fleet.admin.set_role("prefill-0", types.ROLE_DECODE)
            fleet.admin.set_role("decode-0", types.ROLE_PREFILL)
            eventually(lambda: work_goes_to({"decode-0", "prefill-1"}, {"prefill-0", "decode-1"}))
            for name in fleet.instances:
                fleet.admin.set_role(name, types.ROLE_BOTH)
            assert all(t.prefill != t.decode for t in traffic.wait_for_more(12))
        finally:
            for name in fleet.instances:
                fleet.admin.set_role(name, types.Role.Value(f"ROLE_{name[:-2].upper()}"))

        traffic.wait_for_more(4)
        fleet.admin.evict("prefill-1")
        try:
            eventually(lambda: work_goes_to({"prefill-0"}, {"decode-0", "decode-1"}))
        finally:
            fleet.admin.resume("prefill-1")


def test_cancelling_a_live_transfer_frees_both_sides(fleet):
    body = greedy(token_ids(1000, "cancelled"))
    with holding(fleet, TINY_CHUNK) as hold:
        asking = background(
            fleet["decode-0"].http.post,
            "/v1/completions",
            json=body,
            headers={"x-request-id": "me"},
        )
        held = hold.caught()
        assert fleet[held.prefill].record.pinned_blocks > 0
        fleet.admin.cancel(held.id)
        assert asking.result().status_code == 503
        fleet.assert_clean()

    transfer = fleet.admin.transfer("me")
    assert (transfer.id, transfer.state) == (held.id, types.TRANSFER_STATE_CANCELLED)
    assert transfer.failure.reason == types.FAILURE_REASON_OPERATOR
