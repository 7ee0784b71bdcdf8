import pytest

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import RunningRequest
from kvrelay.v1.connector_pb2 import LegTimed
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario
from tests.controlplane.wire import control_plane


def record(s, name="r1"):
    return s.cluster.view.request(s.now, f"client-{name}")


def times(request):
    return [
        (leg.instance, leg.times.queue_ms, leg.times.wire_ms, leg.times.compute_ms)
        for leg in request.legs
    ]


@pytest.mark.parametrize(
    ("pull", "on_decode"),
    [((120, 305), (10, 5, 20)), ((10_300, 10_340), (10_010, 40, 20))],
    ids=["beside the prefill", "after a wait for a slot"],
)
def test_each_leg_is_charged_what_it_added_even_if_it_reports_after_the_end(pull, on_decode):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.complete(leg)
    start, end = pull
    sink = LegTimed(
        request_id="r1",
        load_start_ms=start,
        load_end_ms=end,
        compute_start_ms=end + 10,
        end_ms=end + 30,
    )
    s.say("d0", sink)
    assert not record(s).legs[1].HasField("times")
    s.say(
        "p0",
        LegTimed(request_id="r1", transfer_id=leg.transfer_id, compute_start_ms=100, end_ms=300),
    )
    assert times(record(s)) == [("p0", 100, 0, 200), ("d0", *on_decode)]
    assert record(s).state == admin.REQUEST_STATE_ANSWERED


def test_a_request_on_one_engine_has_a_record_from_its_queueing_to_its_failover():
    s = Scenario("g", "d0", "d1")
    s.say("g", *(m.ask(f"r{n}", 100 * m.BLOCK) for n in range(3)))
    s.wait(2)
    assert (record(s, "r2").state, record(s, "r2").queued_ms) == (admin.REQUEST_STATE_QUEUED, 2000)
    s.say("g", m.done("r0"), m.done("r1"))
    (first,) = (leg.instance for leg in record(s, "r2").legs)
    s.wait(1)
    s.say("g", m.ask("r2", avoid=[first]))
    s.say(first, LegTimed(request_id="r2", end_ms=5))
    found = record(s, "r2")
    assert (found.queued_ms, found.duration_ms, found.local_reason) == (2000, 3000, "no_prefill")
    assert found.failed_instances == [first] and not found.legs[0].HasField("times")


def test_refusals_and_lost_gateways_are_recorded_and_the_history_is_bounded():
    s = Scenario("g", "d0", history_size=2)
    s.say("g", m.ask("live"), *(m.ask(f"r{n}", model="absent") for n in range(5)))
    assert [bool(record(s, name)) for name in ("live", "r2", "r3")] == [True, False, True]
    assert "does not exist" in record(s, "r4").detail
    s.leave("g")
    assert (record(s, "live").state, record(s, "live").detail) == (
        admin.REQUEST_STATE_UNANSWERED,
        "g left the cluster",
    )


def test_a_request_runs_on_if_its_gateway_comes_back_with_it():
    s = Scenario("g", "d0")
    s.say("g", m.ask("r1"))
    s.leave("g")
    s.join("g", requests=[RunningRequest(request_id="r1", decode="d0")])
    s.say("g", m.done("r1"))
    assert (record(s).state, record(s).detail) == (admin.REQUEST_STATE_ANSWERED, "")


async def test_requests_are_filtered_and_paged(tmp_path):
    async with control_plane(tmp_path) as plane:
        for name in ("p0", "d0"):
            await plane.join(name)
        for n in range(3):
            await plane.transfer(f"r{n}")
        ask = admin.ListRequestsRequest(page_size=2, filter={"instance": "p0"})
        first = await plane.admin.ListRequests(ask)
        ask.page_token = first.next_page_token
        second = await plane.admin.ListRequests(ask)
        none = await plane.admin.ListRequests(admin.ListRequestsRequest(filter={"instance": "x"}))
    assert [it.id for it in (*first.requests, *second.requests)] == [
        f"client-r{n}" for n in (2, 1, 0)
    ]
    assert not second.next_page_token and not none.requests
