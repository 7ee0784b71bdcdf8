"""Real control planes on a real etcd: who leads, and what the others say."""

import asyncio
import signal
from contextlib import AsyncExitStack, suppress

import aiohttp
import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from kvrelay.client import connect
from kvrelay.v1 import LEADER_TRAILER
from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.cluster_pb2 import AwaitTermRequest
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay.v1.types_pb2 import INSTANCE_STATE_DRAINED, INSTANCE_STATE_READY
from kvrelay_controlplane.shell import election
from kvrelay_controlplane.shell.store import open_store
from kvrelay_core.errors import SetupError
from tests.cli.processes import KVRELAY
from tests.controlplane import messages as m
from tests.controlplane.wire import TIMEOUT, code_of, control_plane, output_of
from tests.etcd import running_etcd

pytestmark = pytest.mark.slow


@pytest.fixture
async def start(etcd, prefix):
    """Starts a control plane, which `stop` stops."""
    async with AsyncExitStack() as everything:

        async def start(url=None, **settings):
            stack = await everything.enter_async_context(AsyncExitStack())
            store = open_store(url or etcd.url(prefix))
            plane = await stack.enter_async_context(control_plane(None, store=store, **settings))
            plane.stop = stack.aclose
            return plane

        yield start


async def next_term(plane, after):
    asked = AwaitTermRequest(after=after)
    return (await ClusterServiceStub(plane.channel).AwaitTerm(asked, timeout=TIMEOUT)).term


async def status_once(plane, holds):
    async with asyncio.timeout(TIMEOUT):
        while True:
            with suppress(grpc.aio.AioRpcError):
                if holds(status := await plane.admin.GetStatus(pb.GetStatusRequest())):
                    return status
            await asyncio.sleep(0.05)


async def get(plane, path):
    async with aiohttp.ClientSession() as session, session.get(plane.url + path) as response:
        return response.status, await response.text()


async def test_a_standby_does_nothing_and_names_the_leader(start):
    leader, standby = await start(advertise="first.internal"), await start()
    name = leader.address.replace("127.0.0.1", "first.internal")
    status = await leader.admin.GetStatus(pb.GetStatusRequest())
    assert (status.leader, status.term) == (name, 1)

    call = standby.admin.DrainInstance(pb.DrainInstanceRequest(id="d0"))
    assert await code_of(call) is StatusCode.UNAVAILABLE
    assert (await call.trailing_metadata())[LEADER_TRAILER] == name
    assert await (await standby.open(m.register("d0"))).end() is StatusCode.UNAVAILABLE
    assert await get(standby, "/overview") == (503, f"this control plane stands by: {name} leads\n")

    for plane, leads in ((leader, True), (standby, False)):
        assert (await get(plane, "/health"))[0] == 200
        assert (await get(plane, "/leader"))[0] == (200 if leads else 503)
        _, metrics = await get(plane, "/metrics")
        assert f"\nkvrelay_leader {int(leads)}.0\n" in metrics
        assert ("kvrelay_instances" in metrics) == leads
        check = HealthCheckRequest(service="kvrelay.v1.AdminService")
        health = await HealthStub(plane.channel).Check(check)
        assert (health.status == HealthCheckResponse.SERVING) == leads


async def test_drains_and_policy_pass_to_the_next_leader_and_a_client_follows(start):
    first, second = await start(), await start()
    await first.join("d0")
    with connect([second.address, "127.0.0.1:1", first.address], timeout=TIMEOUT) as client:
        await asyncio.to_thread(client.drain, "d0")
        await asyncio.to_thread(client.update_policy, pb.Policy(max_queued=7), "max_queued")
        await first.stop()
        assert (await asyncio.to_thread(client.policy)).max_queued == 7
        await second.join("d0")
        assert (await asyncio.to_thread(client.instance, "d0")).state == INSTANCE_STATE_DRAINED
        assert (await asyncio.to_thread(client.status)).term == 2


async def test_a_change_waits_for_its_instance_to_join_a_new_leader(start):
    plane = await start(policy={"silence_timeout": 2.0})
    late, absent = (plane.admin.DrainInstance(pb.DrainInstanceRequest(id=id)) for id in ("d0", "x"))
    await plane.admin.GetStatus(pb.GetStatusRequest())
    await plane.join("d0")
    assert (await late).instance.state == INSTANCE_STATE_DRAINED
    assert await code_of(absent) is StatusCode.NOT_FOUND


async def test_a_client_waits_for_a_deposed_leader_to_notice(start, etcd, prefix, monkeypatch):
    monkeypatch.setattr(election, "RENEWAL_SECONDS", 1.5)
    plane = await start()
    etcd.ctl("del", f"/{prefix}/leader")
    with connect([plane.address, "127.0.0.1:1"], timeout=TIMEOUT) as client:
        await asyncio.to_thread(client.update_policy, pb.Policy(max_queued=7), "max_queued")
        assert (await asyncio.to_thread(client.status)).term == 2


async def test_streams_and_watches_end_with_their_term(start, etcd, prefix):
    plane = await start()
    sidecar = await plane.open(m.register("d0"))
    assert (await sidecar.hear("settings")).term == 1
    watch = plane.admin.WatchTransfers(pb.WatchTransfersRequest())
    await watch.initial_metadata()
    etcd.ctl("del", f"/{prefix}/leader")
    assert await sidecar.end() is await watch.code() is StatusCode.UNAVAILABLE
    assert await next_term(plane, after=1) == 2
    assert (await plane.admin.GetStatus(pb.GetStatusRequest())).instances == 0


@pytest.mark.parametrize("told_by", ["a join", "a wait"])
async def test_a_store_that_went_back_in_time_still_gives_a_term_that_sidecars_take(start, told_by):
    plane = await start()
    if told_by == "a join":
        assert await (await plane.open(m.register("d0", term=50))).end() is StatusCode.UNAVAILABLE
    assert await next_term(plane, after=50 if told_by == "a wait" else 1) == 51


async def test_without_etcd_a_leader_goes_on_pairing_and_refuses_changes(start, tmp_path):
    with running_etcd(tmp_path) as etcd:
        plane, [member] = await start(etcd.url()), etcd.members
        await plane.join("p0")
        await plane.join("d0")
        member.signal(signal.SIGKILL)
        status = await status_once(plane, lambda status: status.store_problem)
        assert member.address in status.store_problem
        late = await start(etcd.url())
        assert member.address in (await get(late, "/overview"))[1]
        assert [(await get(each, "/ready"))[0] for each in (plane, late)] == [200, 503]

        transfer = pb.GetTransferRequest(id=await plane.transfer("r1"))
        assert (await plane.admin.GetTransfer(transfer)).transfer.tokens_pulled == 1000
        drain, d0 = pb.DrainInstanceRequest(id="d0"), pb.GetInstanceRequest(id="d0")
        assert await code_of(plane.admin.DrainInstance(drain)) is StatusCode.ABORTED
        assert (await plane.admin.GetInstance(d0)).instance.state == INSTANCE_STATE_READY

        member.start()
        assert (await status_once(plane, lambda status: not status.store_problem)).term == 1
        await plane.admin.DrainInstance(drain)


async def test_a_leader_that_is_cut_off_from_etcd_steps_down_on_a_sidecars_word(start, tmp_path):
    with running_etcd(tmp_path) as etcd:
        plane = await start(etcd.url())
    sidecar = await plane.join("d0")
    waiting = asyncio.create_task(next_term(plane, after=2))
    assert await sidecar.end() is StatusCode.UNAVAILABLE
    assert (await get(plane, "/leader"))[0] == 503
    waiting.cancel()


async def test_a_standby_that_could_not_lead_does_not_start(start):
    await start()
    with pytest.raises(SetupError, match="max_attempts must be"):
        await start(policy={"max_attempts": 99})


async def test_a_change_that_the_next_leaders_flag_would_undo_is_refused(start):
    plane = await start(policy={"max_queued": 100})
    change = pb.UpdatePolicyRequest(policy={"max_queued": 5}, update_mask={"paths": ["max_queued"]})
    with pytest.raises(grpc.aio.AioRpcError, match="max_queued is set by a flag"):
        await plane.admin.UpdatePolicy(change)


async def test_a_drain_is_waited_for_across_a_change_of_leader(start):
    first, second = await start(), await start()
    await first.join("d0")
    await first.sidecars["d0"].say(m.ask("r1"))
    watch = first.admin.WatchInstances(pb.WatchInstancesRequest())
    await watch.read()
    command = (*KVRELAY, "instances", "drain", "d0", "--wait")
    waiting = asyncio.create_task(
        output_of(*command, f"--control={first.address},{second.address}")
    )
    await watch.read()
    await asyncio.sleep(0.1)
    await first.stop()
    await next_term(second, after=1)
    await asyncio.sleep(1.5)
    assert not waiting.done()
    await second.join("d0")
    assert "drained" in await waiting


async def test_an_unknown_policy_field_is_logged_once_across_terms(start, etcd, prefix, caplog):
    etcd.ctl("put", f"/{prefix}/policy/colour", "1")
    plane = await start()
    etcd.ctl("del", f"/{prefix}/leader")
    assert await next_term(plane, after=1) == 2
    assert caplog.text.count("colour=1") == 1


async def test_a_store_that_cannot_be_trusted_stops_the_start(start, etcd, prefix):
    etcd.ctl("put", f"/{prefix}/format", "2")
    with pytest.raises(SetupError, match="has format 2"):
        await start()
