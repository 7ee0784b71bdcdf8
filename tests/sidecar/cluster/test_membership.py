"""Registration, the connector's relay, and life without the control plane."""

import asyncio
import contextlib
import time

import pytest

from kvrelay.v1.cluster_pb2 import Directory, JoinResponse, Peer, Refusal
from kvrelay.v1.connector_pb2 import Abandon, ChunkAnnounced, Command, LoadWaiting, Release
from kvrelay_core.address import Address
from kvrelay_core.control_link import ControlLink
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_sidecar.cluster.directory import DRAINED, DRAINING, READY, SILENT, STARTING
from tests.sidecar.rig import OPENING, PROMPT, STREAM, text_of, until

ABANDON = Command(abandon=Abandon(transfer_id="t"))
RELEASE = Command(release=Release(lease_id="l"))


def hold_a_lease_and_a_load(connector):
    connector.beating = False
    connector.report(chunk_announced=ChunkAnnounced(transfer_id="u", lease_id="l"))
    connector.report(load_waiting=LoadWaiting(transfer_id="t"))


async def test_reports_go_up_and_commands_come_down(rig):
    (d,) = await rig.start("d")
    hold_a_lease_and_a_load(d.connector)
    await until(lambda: any(r.HasField("load_waiting") for r in rig.control.got("report")))
    rig.control.tell("d", command=ABANDON)
    assert await until(lambda: d.connector.commands) == [ABANDON]


async def test_without_a_control_plane_the_sidecar_answers_its_connector(rig):
    (d,) = await rig.start("d")
    hold_a_lease_and_a_load(d.connector)
    await until(lambda: any(r.HasField("load_waiting") for r in rig.control.got("report")))
    await rig.lose_control()
    await until(lambda: d.connector.commands == [RELEASE, ABANDON])
    hold_a_lease_and_a_load(d.connector)
    await until(lambda: d.connector.commands == [RELEASE, ABANDON] * 2)


async def test_an_engine_without_a_connector_is_told_how_to_get_one(rig):
    await rig.start("d1")
    d2 = await rig.add("d2", attach=False)
    await until(lambda: "--kv-transfer-config" in d2.status.detail)
    assert d2.status.state == STARTING
    assert f'"sidecar":"{d2.sidecar.connector_address}"' in d2.status.detail
    rig.attach(d2)
    await rig.all_ready()


async def health(node):
    return (await node.call("GET", "/health")).status


async def test_a_newcomer_that_is_loading_leaves_a_started_cluster_healthy(rig):
    (d1,) = await rig.start("d1")
    await rig.add("d2", attach=False)
    await until(lambda: d1.context.directory.is_listed("d2"))
    assert await health(d1) == 200


async def test_health_waits_for_instances_that_were_loading_but_not_for_ever(rig, monkeypatch):
    await rig.start()
    p = await rig.add("p", attach=False)
    await until(lambda: "p" in rig.control.peers)
    d = await rig.add("d")
    await until(lambda: d.context.directory.is_listed("p") and d.context.directory.own.models)
    assert await health(d) == 503
    with monkeypatch.context() as patch:
        patch.setattr("kvrelay_sidecar.cluster.directory.STARTUP_WAIT_SECONDS", 0)
        assert await health(d) == 200
    rig.attach(p)
    await rig.all_ready()
    assert await health(d) == 200


async def test_coming_up_before_the_directory_is_known_does_not_end_the_wait(rig):
    await rig.start()
    await rig.control.stop()
    d = await rig.add("d")
    await until(lambda: d.context.directory.own.state == READY)
    assert await health(d) == 200
    rig.control.peers["p"] = Peer(id="p", state=STARTING)
    directory = Directory(complete=True, peers=[d.context.directory.own, rig.control.peers["p"]])
    d.context.directory.apply(time.monotonic(), directory, rejoin_seconds=60)
    assert await health(d) == 503


async def test_a_sidecar_that_is_shutting_down_is_not_healthy(rig):
    d1, d2 = await rig.start("d1", "d2")
    d1.context.instance.drain()
    assert (await health(d1), await health(d2)) == (503, 200)


async def test_the_wrong_number_of_ranks_is_never_ready(rig):
    await rig.start()
    d = await rig.add("d", ranks=2)
    await until(lambda: d.status.detail == "the engine has 1 ranks, and --ranks says 2")
    assert d.status.state == STARTING


@pytest.mark.slow
async def test_a_quiet_connector_is_silent_until_it_reports(rig):
    (d,) = await rig.start("d", silence=0.4)
    d.connector.beating = False
    await until(lambda: rig.control.peers["d"].state == SILENT)
    d.connector.beating = True
    await until(lambda: rig.control.peers["d"].state == READY)


@pytest.mark.slow
async def test_shorter_timings_take_effect_at_once(rig):
    (d,) = await rig.start("d", silence=3600)
    rig.control.set_silence(4)
    await until(lambda: len(rig.control.got("heartbeat")) > 6)
    assert len(rig.control.got("register")) == 1
    assert SILENT not in [status.state for status in rig.control.got("status")]

    rig.control.set_silence(3600)
    await until(lambda: d.context.instance.timings.silence_timeout == 3600)
    d.connector.beating = False
    rig.control.set_silence(0.4)
    await until(lambda: d.status.state == SILENT)


async def test_serving_survives_the_control_plane(rig):
    p, d = await rig.start("p", "d")
    p.engine.fail("hang")
    d.engine.fail("hang", after=3)
    running = await rig.session.post(p.url + "/v1/completions", json=STREAM)
    await until(lambda: p.engine.running)
    rig.control.answer = lambda _: None
    queued = p.begin(PROMPT)
    await until(lambda: len(rig.control.got("pair")) == 2)

    await rig.lose_control()
    await until(lambda: p.engine.seen[0].cancelled)
    for result in (await queued, await p.post(PROMPT), await d.post(PROMPT)):
        assert (result.text, result.headers["x-kvrelay-reason"]) == (OPENING, "no_control_plane")
    assert len(p.engine.seen) == 1
    assert p.metric("local_requests_total", reason="no_control_plane") == 2
    assert p.metric("control_plane_connected") == 0

    await rig.control.start()
    await rig.all_ready()
    (request,) = rig.control.got("register", "p")[-1].requests
    assert (request.decode, request.prefill, request.transfer_id) == ("d", "p", "transfer-1")
    d.engine.resume.set()
    assert text_of(await running.read()) == OPENING
    assert len(d.engine.seen) == 4


async def test_a_prefill_instance_answers_when_it_is_the_last_one(rig):
    p, d = await rig.start("p", "d")
    await rig.lose_control()
    await d.stack.aclose()
    assert (await p.post(PROMPT)).text == OPENING


async def test_a_peer_that_has_yet_to_rejoin_is_not_lost(rig):
    p, d = await rig.start("p", "d")
    d.engine.fail("hang", after=3)
    running = await rig.session.post(p.url + "/v1/completions", json=STREAM)
    del rig.control.peers["d"]
    fresh = Directory(complete=True, peers=[rig.control.peers["p"], Peer(id="marker")])
    rig.control.tell("p", directory=fresh)
    await until(lambda: p.context.directory.get("marker"))

    assert (await p.post(PROMPT)).headers["x-kvrelay-reason"] == "no_control_plane"
    d.engine.resume.set()
    assert text_of(await running.read()) == OPENING
    assert len(d.engine.seen) == 2


@pytest.mark.parametrize("reason", ["UNAVAILABLE", "UNKNOWN_MODEL", "OVERLOADED"])
async def test_a_refusal_is_overruled_for_a_peer_that_rejoins_right_behind_it(rig, reason):
    def refuse(request):
        refusal = Refusal(request_id=request.request_id, reason=f"REFUSAL_REASON_{reason}")
        rejoined = Directory(peers=[rig.control.peers["d"]])
        messages = JoinResponse(refusal=refusal), JoinResponse(directory=rejoined)
        rig.control.tell("p", batch=[message.SerializeToString() for message in messages])

    p, d = await rig.start("p", "d")
    rig.control.answer = refuse
    rig.control.tell("p", directory=Directory(complete=True, peers=[rig.control.peers["p"]]))
    await until(lambda: not p.context.directory.is_listed("d"))
    answer = await p.post(PROMPT)
    assert (answer.status, answer.headers.get("x-kvrelay-reason")) == (200, "no_control_plane")
    assert len(d.engine.seen) == 1


@pytest.mark.slow
async def test_with_no_control_plane_a_frozen_peer_hangs_nothing(rig):
    p, d = await rig.start("p", "d", silence=0.4)
    await rig.lose_control()
    d.engine.fail("hang")
    answer = p.begin(PROMPT)
    await until(lambda: d.engine.running or answer.done())
    d.connector.beating = False
    assert (await answer).text == OPENING


@pytest.mark.slow
async def test_a_frozen_control_plane_is_left_and_joined_again(rig):
    (d,) = await rig.start("d", silence=0.4)
    rig.control.frozen = True
    await until(lambda: not d.context.control.joined)
    rig.control.frozen = False
    await until(lambda: d.context.control.joined)


async def test_control_addresses_are_tried_in_turn(rig, unused_tcp_port):
    await rig.start()
    ports = (unused_tcp_port, rig.control.port)
    d = await rig.add("d", control=tuple(Address("127.0.0.1", port) for port in ports))
    await until(lambda: d.context.control.joined)


async def test_a_drain_waits_for_legs_pins_and_the_control_plane(rig):
    d1, d2 = await rig.start("d1", "d2")
    is_done = d1.sidecar.drain._is_done
    d1.engine.fail("hang")
    answer = d2.begin(PROMPT)
    await until(lambda: d1.engine.running)

    drain = asyncio.create_task(d1.sidecar.drain.run(timeout=600))
    await until(lambda: rig.control.peers["d1"].state == DRAINING)
    assert (await d1.call("GET", "/ready")).status == 503
    late = await d1.post(PROMPT)
    assert (late.text, late.headers["connection"]) == (OPENING, "close")

    d1.engine.resume.set()
    assert (await answer).text == OPENING
    await rig.idle()
    assert not is_done()

    d1.connector.pinned_blocks = 3
    relay = d1.sidecar.drain.server.relays[0]
    await until(lambda: relay.usage and relay.usage.pinned_blocks)
    rig.control.change("d1", state=DRAINED)
    await until(lambda: d1.context.directory.own.state == DRAINED)
    assert not is_done()
    d1.connector.pinned_blocks = 0
    await drain


async def test_the_last_instance_answers_its_own_clients_while_it_shuts_down(rig):
    (d,) = await rig.start("d")
    rig.control.change("d", state=DRAINING)
    assert (await d.post(PROMPT)).status == 503
    d.context.instance.drain()
    assert (await d.post(PROMPT)).headers["x-kvrelay-reason"] == "shutting_down"


async def test_a_drain_gives_up_at_its_timeout(rig, caplog):
    (d,) = await rig.start("d")
    await d.sidecar.drain.run(timeout=0)
    assert "stopping after --drain-timeout" in caplog.text


async def test_the_link_stops_even_if_grpc_swallows_its_cancellation(monkeypatch):
    async def join(*_):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return "it cannot be reached", False

    link = ControlLink([Address("127.0.0.1", 1)], ClusterCredentials())
    monkeypatch.setattr(link, "_join", join)
    task = asyncio.create_task(link.run(None))
    await asyncio.sleep(0)
    task.cancel()
    await until(task.cancelled)
