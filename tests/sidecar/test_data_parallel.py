"""One sidecar in front of a server with two data-parallel ranks."""

import asyncio

import pytest

from kvrelay.v1.cluster_pb2 import Pairing
from kvrelay.v1.connector_pb2 import Command, LoadWaiting, Release
from kvrelay_core.errors import SetupError
from kvrelay_sidecar.cluster.directory import DRAINING
from tests.sidecar.rig import OPENING, PROMPT, second_rank, until


async def test_it_is_ready_once_all_declared_ranks_have_reported(rig):
    await rig.start()
    d = await rig.add("d", ranks=2)
    await until(lambda: d.status.detail == "the engine has 1 ranks, and --ranks says 2")
    await second_rank(rig, d)
    assert d.status.engine.dp_size == 2


async def test_each_rank_has_its_own_stream_legs_and_drain(rig):
    (d,) = await rig.start("d")
    connector = await second_rank(rig, d)
    control = rig.control

    connector.report(load_waiting=LoadWaiting(transfer_id="t"))
    await until(lambda: any(r.HasField("load_waiting") for r in control.got("report", "d/dp1")))
    control.tell("d/dp1", command=Command(release=Release(lease_id="l")))
    await until(lambda: connector.commands)
    assert not d.connector.commands

    control.change("d/dp1", dp_rank=1)
    control.answer = lambda ask: Pairing(
        request_id=ask.request_id, decode="d/dp1", local_reason="x"
    )
    assert (await d.post(PROMPT)).text == OPENING
    assert d.engine.seen[-1].headers["x-data-parallel-rank"] == "1"

    drain = asyncio.create_task(d.sidecar.drain.run(timeout=600))
    await until(lambda: {peer.state for peer in control.peers.values()} == {DRAINING})
    drain.cancel()


async def test_a_wrong_number_of_ranks_is_refused_before_the_engine_starts(rig):
    await rig.start()
    command = ("vllm", "serve", "model", "--tensor-parallel-size", "2")
    with pytest.raises(SetupError, match=r"has 2 ranks .* --ranks says 1"):
        await rig.add("d", engine_url="", engine_command=command, ranks=1)
    assert not rig.control.peers


async def test_an_unreachable_sidecar_is_unreachable_for_every_rank(rig):
    p, d = await rig.start("p", "d")
    await second_rank(rig, d)
    directory, gauge = p.context.directory, p.context.metrics.registry.get_sample_value
    await until(lambda: directory.is_listed("d/dp1"))
    directory.note_path("d/dp1", works=False)
    assert directory.to_avoid("", []) == ["d", "d/dp1"]
    assert gauge("kvrelay_sidecar_unreachable_instances") == 2
    directory.note_path("d", works=True)
    assert directory.to_avoid("", []) == []
    assert gauge("kvrelay_sidecar_unreachable_instances") == 0
