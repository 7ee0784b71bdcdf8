"""What goes wrong between a control plane and its callers is named."""

import asyncio
import socket
import tempfile
from pathlib import Path
from unittest.mock import Mock

import grpc
import pytest

import kvrelay.client
from kvrelay.v1.admin_pb2 import GetStatusRequest, WatchInstancesRequest
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.cluster_pb2 import Heartbeat
from kvrelay_controlplane.shell import election, server
from kvrelay_core.address import Address
from kvrelay_core.control_link import ControlLink
from kvrelay_core.credentials import ClusterCredentials, Token
from tests.certificates import Authority
from tests.cli.processes import KVRELAY, answers, free_addresses, running
from tests.controlplane import messages as m
from tests.controlplane.wire import control_plane
from tests.engines.processes import family, frozen


class Member:
    def registration(self):
        return m.register("d0")

    def heartbeat(self):
        return Heartbeat()

    def receive(self, message):
        pass


async def why_not_joined(plane, credentials):
    address = Address.parse(plane.address)
    problem, _ = await ControlLink([address], credentials)._join(address, Member())
    return problem


@pytest.mark.slow
async def test_a_wrong_token_is_named_however_the_refusal_races_with_the_first_write(tmp_path):
    async with control_plane(tmp_path, credentials=ClusterCredentials(Token("right"))) as plane:
        wrong = ClusterCredentials(Token("wrong"))
        problems = {await why_not_joined(plane, wrong) for _ in range(100)}
    assert problems == {
        "UNAUTHENTICATED: the cluster token (KVRELAY_CLUSTER_TOKEN) is missing or wrong"
    }


async def test_an_expired_certificate_is_named_at_either_end(tmp_path, monkeypatch):
    authority = Authority()
    good = authority.issue(tmp_path / "good", ["127.0.0.1"])
    expired = authority.issue(tmp_path / "expired", ["127.0.0.1"], days=-1)
    with monkeypatch.context() as earlier:  # It was read while it was still valid.
        earlier.setattr(type(expired), "check_dates", lambda _: None)
        expired.grpc_client()
    for ours, theirs in ((expired, good), (good, expired)):
        async with control_plane(tmp_path, credentials=ClusterCredentials(tls=theirs)) as plane:
            assert "has expired" in await why_not_joined(plane, ClusterCredentials(tls=ours))


@pytest.mark.slow
async def test_a_quiet_watch_may_be_pinged(tmp_path):
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)]
    async with (
        control_plane(tmp_path) as plane,
        grpc.aio.insecure_channel(
            plane.address, [*pings, ("grpc.enable_http_proxy", 0)]
        ) as channel,
    ):
        watch = AdminServiceStub(channel).WatchInstances(WatchInstancesRequest(), timeout=6)
        assert await watch.code() is grpc.StatusCode.DEADLINE_EXCEEDED


def control(folder, env):
    addresses = free_addresses()
    listen = (f"--listen={addresses.control}", f"--http={addresses.page}")
    command = (*KVRELAY, "control", *listen, f"--store=sqlite:///{folder / 'control.db'}")
    return addresses, running((*command, "--stall-timeout=1m30s"), folder / "control.log", env)


@pytest.mark.slow
@pytest.mark.timeout(60)
def test_a_watch_ends_when_its_leader_freezes(tmp_path):
    addresses, started = control(tmp_path, {})
    with (
        started as process,
        kvrelay.client.connect(f"http://{addresses.control}", timeout=2) as admin,
    ):
        process.wait_for(lambda: answers(f"http://{addresses.page}/health"))
        assert admin.policy().stall_timeout.seconds == 90
        with frozen(family(process.process.pid)), pytest.raises(grpc.RpcError) as ended:
            next(admin.watch_instances())
    assert ended.value.code() is grpc.StatusCode.DEADLINE_EXCEEDED


async def test_a_full_disk_shows_before_any_change_and_so_does_its_end(tmp_path, monkeypatch):
    async def until(is_full):
        while (
            bool((status := await plane.admin.GetStatus(GetStatusRequest())).store_problem)
            != is_full
        ):
            await asyncio.sleep(0.01)
        return status.store_problem

    monkeypatch.setattr(election, "ROOM_SECONDS", 0.01)
    async with control_plane(tmp_path) as plane, asyncio.timeout(30):
        with monkeypatch.context() as full:
            full.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("wb"))  # noqa: SIM115
            assert "No space left on device" in await until(True)
        await until(False)


def test_control_planes_on_one_address_of_different_hosts_have_their_own_trace_ids(monkeypatch):
    ids = []

    def tracing(service, instance):
        ids.append(instance)
        raise InterruptedError

    monkeypatch.setattr(server, "tracing", tracing)
    monkeypatch.setattr(server, "process", Mock())
    for host in ("a", "b"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        with pytest.raises(InterruptedError):
            server.run(Mock(listen=Address("0.0.0.0", 7070)))
    assert ids == ["a:7070", "b:7070"]
