"""Batches on the Join stream, between the real control plane and sidecars new and old."""

import asyncio

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse
from kvrelay_controlplane.shell import streams
from kvrelay_core import control_link
from kvrelay_core.frames import unpack
from kvrelay_core.timing import Timings
from tests.controlplane import messages as m
from tests.controlplane.wire import control_plane


async def join_batching(plane, name):
    register = m.register(name)
    register.reads_batches = True
    return (await plane.open(register)).stream


async def kinds_in_next_frame(stream):
    kinds = [message.WhichOneof("kind") for message in unpack(await stream.read())]
    return [kind for kind in kinds if kind != "command"]


async def test_a_released_sidecar_is_sent_nothing_that_it_cannot_read(plane):
    old = await plane.open(m.register("d1"))
    await join_batching(plane, "d2")
    heard = await old.say(m.ask("r1"), m.ask("r2"))
    kinds = [message.WhichOneof("kind") for message in heard]
    assert kinds[:2] == ["settings", "directory"]
    assert kinds.count("pairing") == 2
    assert not {None, "batching"} & set(kinds)


async def test_a_batch_is_handled_in_order_and_answered_in_one_frame(plane):
    stream = await join_batching(plane, "d1")
    *offers, settings, directory = await kinds_in_next_frame(stream)
    assert (set(offers), settings, directory) == ({"batching"}, "settings", "directory")
    said = [m.ask("r1"), Heartbeat(), m.ask("r2", model="unknown")]
    await stream.write(JoinRequest(batch=[m.envelope(each).SerializeToString() for each in said]))
    assert await kinds_in_next_frame(stream) == ["pairing", "heartbeat", "refusal"]


@pytest.mark.parametrize("batch", [[b"\xff"], [b""] * 20_000], ids=["garbled", "too long"])
async def test_a_bad_batch_ends_only_its_own_stream(plane, batch):
    sidecar = await plane.join("d1")
    await sidecar.stream.write(JoinRequest(batch=batch))
    assert (await sidecar.end()).name == "INVALID_ARGUMENT"
    assert (await plane.sidecars["d0"].pair("r1")).prefill == "p0"


async def test_news_of_many_instances_lingers_but_precedes_a_pairing_that_needs_it(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(streams, "_LEAST_LINGER", 3600)
    async with control_plane(tmp_path) as plane:
        stream = await join_batching(plane, "d0")
        await stream.read()
        await asyncio.gather(*(plane.join(f"p{number}") for number in range(8)))
        await stream.write(m.envelope(m.ask("r1")))
        assert await kinds_in_next_frame(stream) == ["directory"] * 8 + ["pairing"]


@pytest.mark.parametrize(
    ("instances", "silence_timeout", "linger"),
    [(2, 4, 0.002), (100, 4, 0.032), (127, 4, 0.032), (1000, 4, 0.25), (1000, 0.8, 0.05)],
)
def test_the_linger_grows_with_the_cluster_and_stays_within_a_beat(
    instances, silence_timeout, linger
):
    assert streams.linger_for(instances, Timings.for_silence(silence_timeout)) == linger


def test_whatever_a_request_or_a_pin_waits_for_is_sent_at_once():
    leg = JoinResponse().prefill_leg
    up = [m.ask("r"), m.done("r", answered=False), m.leg_ended(leg, 500), m.status("p0")]
    up += [m.announced(leg, 0, 128), m.waiting(leg), m.arrived(leg, 0, 128), m.loaded(leg)]
    up += [m.pull_failed(leg), m.lease_ended(leg, "lease_lapsed")]
    assert [each for each in up if not control_link.is_urgent(m.envelope(each))] == []

    completed = {"state": types.TRANSFER_STATE_COMPLETED}
    down = [{kind: {}} for kind in ("settings", "pairing", "refusal", "prefill_leg")]
    down += [{"command": {kind: {}}} for kind in ("release", "pull_order", "abandon")]
    down += [
        {"transfer_ended": completed | {why: True}} for why in ("stop_prefill", "fail_request")
    ]
    down += [{"transfer_ended": {"state": types.TRANSFER_STATE_RECOMPUTED}}]
    assert [each for each in down if not streams.is_urgent(JoinResponse(**each))] == []
    assert not streams.is_urgent(JoinResponse(transfer_ended=completed))
