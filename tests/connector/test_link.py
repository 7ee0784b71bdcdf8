"""The connector's link, against the sidecar's real relay."""

import contextlib

import grpc

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1.connector_pb2_grpc import add_ConnectorServiceServicer_to_server
from kvrelay.v1.types_pb2 import Chunk, Engine
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_connector.transport.sidecar_stream import SidecarLink
from kvrelay_core.credentials import Token
from kvrelay_core.timing import Timings
from kvrelay_sidecar.engine.server import Server
from tests.sidecar.rig import until


@contextlib.asynccontextmanager
async def sidecar(target):
    engine, server = Server(Token("right")), grpc.aio.server()
    add_ConnectorServiceServicer_to_server(engine, server)
    server.add_insecure_port(target)
    await server.start()
    try:
        yield engine.instances[0], engine.relays[0]
    finally:
        await server.stop(None)


async def test_the_link_outlives_its_sidecars(tmp_path, monkeypatch):
    monkeypatch.setattr("kvrelay_core.sidecar_stream._RETRY_SECONDS", 0.05)
    target, usage = f"unix:{tmp_path}/s", pb.PoolUsage(free_blocks=7)
    link = SidecarLink(
        target, Token("right"), Engine(incarnation="life"), lambda: pb.Holdings(usage=usage)
    )
    with contextlib.closing(link):
        async with sidecar(target) as (instance, relay):
            await until(lambda: link.attached and relay.usage == usage)
            assert instance.engine.incarnation == "life"

            # With no control plane, the sidecar itself tells a load not to wait.
            link.send([pb.Report(load_waiting=pb.LoadWaiting(transfer_id="t"))])
            received = []
            await until(lambda: received.extend(link.receive()) or received)
            assert received[0].command.abandon.transfer_id == "t"
        await until(lambda: not link.attached)

        async with sidecar(target) as (instance, relay):
            instance.set_timings(Timings(heartbeat_interval=3600))
            await until(lambda: link.timings.heartbeat_interval == 3600 and relay.usage)

            # A shorter interval must take effect before the heartbeat that is due in an hour.
            usage.free_blocks = 8
            instance.set_timings(Timings())
            relay.send_timing()
            await until(lambda: relay.usage.free_blocks == 8)


async def test_an_idle_engine_answers_a_resync_and_hears_of_peers(tmp_path):
    target, cached_keys, peers, reports = f"unix:{tmp_path}/s", CachedKeys(lambda _: 1), [], []
    cached_keys.hold(7, b"content")
    link = SidecarLink(target, Token("right"), Engine(), pb.Holdings, cached_keys, peers.append)
    with contextlib.closing(link):
        async with sidecar(target) as (instance, relay):
            await until(lambda: relay.usage is not None)
            instance.serving([])
            relay.relay_to(reports.append)
            relay.command(pb.Command(warm=pb.Warm(incarnation="other")))
            relay.command(pb.Command(resync=pb.Resync()))
            update = await until(lambda: next((r.cache for r in reports if r.cache.complete), None))
            assert (update.stored, update.sequence) == ([7], cached_keys.sequence)
            assert [command.warm.incarnation for command in peers] == ["other"]
            assert not list(link.receive())


async def test_a_later_chunks_order_goes_to_the_workers_at_once_and_with_the_step_too(tmp_path):
    target, sent_to_workers, received = f"unix:{tmp_path}/s", [], []
    first, second = (
        pb.Command(pull_order=pb.PullOrder(chunks=[Chunk(start_token=start)])) for start in (0, 8)
    )
    link = SidecarLink(target, Token("right"), Engine(), pb.Holdings, None, sent_to_workers.append)
    with contextlib.closing(link):
        async with sidecar(target) as (_, relay):
            await until(lambda: relay.usage is not None)
            relay.command(first)
            relay.command(second)
            await until(lambda: sent_to_workers)
            received += [entry.command for entry in link.receive()]
    assert (sent_to_workers, received) == ([second], [first, second])
