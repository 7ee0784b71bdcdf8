"""Following the leader among several control planes, which here do not compare terms themselves."""

import pytest

from kvrelay.v1 import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from kvrelay.v1.connector_pb2 import (
    Abandon,
    ChunkAnnounced,
    Command,
    Holdings,
    LoadWaiting,
    PullOrder,
    Release,
    Renewal,
    Report,
)
from kvrelay_core.address import Address
from tests.sidecar.fake_control import FakeControl
from tests.sidecar.rig import OPENING, PROMPT, until

ANNOUNCED = Report(chunk_announced=ChunkAnnounced(transfer_id="u", lease_id="l"))
WAITING = Report(load_waiting=LoadWaiting(transfer_id="t"))
RENEWAL = Command(renewal=Renewal(lease_ids=["l"], transfer_ids=["t"]))


@pytest.fixture
async def standby(rig):
    """Beside the rig's control plane, which leads in term 1. It is yet to start."""
    await rig.start()
    rig.control.lead(1)
    standby = FakeControl(rig.credentials.token, None, silence=60, stall=60)
    await standby.start()
    await standby.stop()
    yield standby
    await standby.stop()


async def join(rig, standby, *names):
    control = tuple(Address("127.0.0.1", plane.port) for plane in (standby, rig.control))
    nodes = [await rig.add(name, control=control) for name in names]
    await rig.all_ready()
    return nodes


async def take_over(standby, term=2):
    standby.lead(term)
    await standby.start()


async def hold_a_lease_and_a_load(rig, node):
    node.connector.beating = False
    node.connector.report(chunk_announced=ANNOUNCED.chunk_announced)
    node.connector.report(load_waiting=WAITING.load_waiting)
    await until(lambda: WAITING in rig.control.got("report"))


async def test_a_new_term_is_followed_and_the_old_leaders_orders_are_refused(rig, standby):
    (d,) = await join(rig, standby, "d")
    await take_over(standby)
    (register,) = await until(lambda: standby.got("register"))
    assert (register.term, d.metric("term")) == (2, 2)
    versions = register.protocol_version, register.newest_protocol_version
    assert versions == (OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION)

    stale, current = (Command(pull_order=PullOrder(transfer_id=name)) for name in "ab")
    standby.tell("d", command=current)
    assert await until(lambda: d.connector.commands) == [current]

    # With the new leader gone, the old one is all that answers, and it greets with an order.
    rig.control.greeting = {"command": stale}
    await standby.stop()
    await until(lambda: len(rig.control.got("register")) > 2)
    answer = await d.post(PROMPT)
    assert (answer.text, answer.headers["x-kvrelay-reason"]) == (OPENING, "no_control_plane")
    assert (d.connector.commands, rig.control.got("pair")) == ([current], [])


async def test_a_standby_refers_a_sidecar_to_a_leader_that_it_was_never_given(rig, standby):
    standby.refers_to = f"127.0.0.1:{rig.control.port}"
    await standby.start()
    d = await rig.add("d", control=(Address("127.0.0.1", standby.port),))
    await rig.all_ready()
    assert d.metric("term") == 1


async def test_a_control_plane_with_no_terms_is_never_refused(rig, standby):
    (d,) = await join(rig, standby, "d")
    await rig.lose_control()
    await take_over(standby, term=0)
    await until(lambda: d.context.control.joined)
    assert (await d.post(PROMPT)).headers["x-kvrelay-reason"] == "no_prefill"


async def test_leases_and_loads_are_kept_for_the_next_leader(rig, standby):
    (d,) = await join(rig, standby, "d")
    await hold_a_lease_and_a_load(rig, d)
    await rig.lose_control()
    await until(lambda: d.connector.commands == [RENEWAL])
    holdings = Holdings(lease_ids=["l"], load_progress={"t": 1})
    d.connector.report(holdings=holdings)
    await until(lambda: d.connector.commands == [RENEWAL] * 2)

    await take_over(standby)
    await until(lambda: d.context.control.joined)
    register = standby.got("register")[-1]
    assert (register.kept_open, list(register.reports)) == (True, [ANNOUNCED, WAITING])
    d.connector.report(holdings=holdings)
    await until(lambda: Report(holdings=holdings) in standby.got("report"))
    assert d.connector.commands == [RENEWAL] * 2


async def test_a_prefill_leg_runs_on_and_its_transfer_is_offered_to_the_next_leader(rig, standby):
    p, d = await join(rig, standby, "p", "d")
    p.engine.fail("hang")
    d.engine.fail("hang")
    answer = d.begin(PROMPT, headers={"x-request-id": "mine"})
    await until(lambda: p.engine.running and d.engine.running)
    await rig.lose_control()
    p.engine.resume.set()
    (request,) = d.context.requests.values()
    await until(lambda: request.running().open.HasField("prefill_finished"))

    await take_over(standby)
    (running,) = (await until(lambda: standby.got("register", "d")))[0].requests
    assert (running.transfer_id, running.prefill, running.decode) == ("transfer-1", "p", "d")
    assert (running.open.lease_id, running.open.read_token) == ("lease-1", "secret-1")
    assert (running.open.client_request_id, running.open.prefill_finished.status) == ("mine", 200)
    d.engine.resume.set()
    assert (await answer).text == OPENING


@pytest.mark.slow
async def test_with_no_successor_leases_loads_and_legs_are_ended(rig, standby):
    p, d = await join(rig, standby, "p", "d")
    p.engine.fail("hang")
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    await until(lambda: p.engine.running and d.engine.running)
    await hold_a_lease_and_a_load(rig, p)
    rig.control.set_silence(1.5)
    await until(lambda: {n.context.control.timings.silence_timeout for n in (p, d)} == {1.5})
    await rig.lose_control()
    let_go = [Command(release=Release(lease_id="l")), Command(abandon=Abandon(transfer_id="t"))]
    await until(lambda: p.connector.commands == [RENEWAL, *let_go] and not p.engine.running)
    await take_over(standby)
    (register,) = await until(lambda: standby.got("register", "p"))
    assert not (register.kept_open or register.reports)
    d.engine.resume.set()
    assert (await answer).text == OPENING


async def test_a_transfer_that_was_retried_is_not_offered(rig, standby):
    p, d = await join(rig, standby, "p", "d")
    d.engine.fail("hang")
    answer = d.begin(PROMPT)
    (asked,) = await until(lambda: rig.control.got("prefill_finished") and rig.control.got("pair"))
    rig.control.tell("d", prefill_leg=rig.control.leg(asked.request_id, "p", "transfer-1"))
    await until(lambda: len(p.engine.seen) == 2)
    await take_over(standby)
    (running,) = (await until(lambda: standby.got("register", "d")))[0].requests
    assert (running.transfer_id, running.HasField("open")) == ("transfer-1", False)
    d.engine.resume.set()
    await answer
