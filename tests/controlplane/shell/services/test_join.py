"""Sidecars' streams, over real gRPC."""

import asyncio

from grpc import StatusCode

from kvrelay.v1 import admin_pb2 as pb
from kvrelay.v1.cluster_pb2 import Heartbeat, Model
from kvrelay_controlplane.shell import bounded_outbox
from kvrelay_controlplane.shell.services import join_limiter
from tests.controlplane import messages as m
from tests.controlplane.wire import TIMEOUT, control_plane


async def members(plane):
    return [i.id for i in (await plane.admin.ListInstances(pb.ListInstancesRequest())).instances]


async def test_a_block_table_beyond_grpcs_default_limit_is_relayed(plane):
    prefill, decode = plane.sidecars.values()
    leg = await decode.pair("r1")
    announcement = m.announced(leg, 0, 1000)
    announcement.chunk.blocks[0].block_ids.extend([2**31] * 900_000)
    assert announcement.ByteSize() > 4 << 20
    await prefill.say(announcement)
    (message,) = await decode.say(m.waiting(leg))
    assert message.command.pull_order.chunks[0] == announcement.chunk


async def test_a_broken_stream_takes_its_instance_and_its_work_away(plane):
    prefill, decode = plane.sidecars.values()
    leg = await decode.pair("r1")
    prefill.stream.cancel()
    assert (await decode.hear("command")).abandon.transfer_id == leg.transfer_id
    assert await members(plane) == ["d0"]


async def test_refusals_have_their_codes(plane):
    newer = m.register("d1")
    newer.protocol_version += 1
    for first, code in [
        (newer, StatusCode.FAILED_PRECONDITION),
        (m.register("d0", sidecar=2), StatusCode.ALREADY_EXISTS),
        (Heartbeat(), StatusCode.INVALID_ARGUMENT),
    ]:
        assert await (await plane.open(first)).end() is code
    assert await members(plane) == ["d0", "p0"]


async def test_a_reconnection_ends_the_old_stream_and_not_the_membership(plane):
    old = plane.sidecars["d0"]
    new = await plane.join("d0")
    assert await old.end() is StatusCode.ABORTED
    assert (await new.pair("r1")).prefill == "p0"


async def test_a_sidecar_that_must_wait_to_join_hears_heartbeats(tmp_path, monkeypatch):
    slots = asyncio.Semaphore(0)
    monkeypatch.setattr(join_limiter.asyncio, "Semaphore", lambda _: slots)
    async with control_plane(tmp_path, policy={"silence_timeout": 0.2}) as plane:
        sidecar = await plane.open(m.register("d0"))
        assert (await sidecar.stream.read()).HasField("heartbeat")
        assert await members(plane) == []
        slots.release()
        assert (await sidecar.hear("directory")).complete


async def test_a_crowd_is_let_in_a_few_at_a_time_and_in_order():
    limiter, inside = join_limiter.JoinLimiter(), []

    async def enter(number):
        async with limiter.slot(TIMEOUT, heartbeat=None):
            inside.append(number)

    crowd = asyncio.gather(*map(enter, range(3 * join_limiter.AT_ONCE)))
    await asyncio.sleep(0)
    assert len(inside) == join_limiter.AT_ONCE
    await crowd
    assert inside == list(range(3 * join_limiter.AT_ONCE))


async def test_deadlines_run_without_any_message(tmp_path):
    async with control_plane(tmp_path, policy={"silence_timeout": 0.2}) as plane:
        sidecar = await plane.open(m.register("d0"))
        assert await sidecar.end() is StatusCode.UNAVAILABLE
        assert "silent" in await sidecar.stream.details()
        assert await members(plane) == []


async def test_a_sidecar_that_stops_reading_loses_its_stream_and_holds_up_nobody(
    plane, monkeypatch
):
    monkeypatch.setattr(bounded_outbox, "CAPACITY", 8)
    frozen, lively = plane.sidecars.values()
    for number in range(400):
        news = m.status("d0")
        news.models.append(Model(name=str(number), card_json="x" * 2**20))
        await lively.say(news)
        if await members(plane) == ["d0"]:
            break
    assert await members(plane) == ["d0"]
    assert await frozen.end() is StatusCode.RESOURCE_EXHAUSTED
