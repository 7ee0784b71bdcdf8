"""A real control plane on loopback, and sidecars' ends of its streams."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import grpc
from opentelemetry.trace import NoOpTracer

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.cluster_pb2 import Heartbeat
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay.v1.experts_pb2 import ExpertShard, FfnStatus
from kvrelay_controlplane.shell.server import Config, serving
from kvrelay_controlplane.shell.store.sqlite import SqliteStore
from kvrelay_core.address import Address
from kvrelay_core.rpc import CHANNEL_OPTIONS
from tests.controlplane import messages as m

ANY_PORT = Address("127.0.0.1", 0)
TIMEOUT = 60


class Sidecar:
    """A sidecar's end of a Join stream, which a test drives by hand."""

    def __init__(self, stream):
        self.stream = stream

    async def say(self, *messages):
        """Returns what the control plane sent by the time that it had handled them all."""
        for message in (*messages, Heartbeat()):
            await self.stream.write(m.envelope(message))
        heard = []
        while not (message := await self._read()).HasField("heartbeat"):
            heard.append(message)
        return heard

    async def hear(self, kind):
        while not (message := await self._read()).HasField(kind):
            pass
        return getattr(message, kind)

    async def pair(self, request_id, tokens=1000, **fields):
        await self.stream.write(m.envelope(m.ask(request_id, tokens, **fields)))
        return (await self.hear("pairing")).prefill

    async def end(self):
        """The status that the stream ends with."""
        with suppress(grpc.aio.AioRpcError):
            while await self.stream.read() is not grpc.aio.EOF:
                pass
        return await self.stream.code()

    async def _read(self):
        """The next message, apart from the housekeeping that any join sets off."""
        while True:
            message = await self.stream.read()
            if message.command.WhichOneof("kind") not in ("resync", "warm", "disconnect"):
                return message


@dataclass
class Plane:
    """A running control plane, and the sidecars that a test has joined to it."""

    address: str
    url: str
    channel: grpc.aio.Channel
    sidecars: dict[str, Sidecar] = field(default_factory=dict)

    @property
    def admin(self):
        return AdminServiceStub(self.channel)

    async def open(self, first, metadata=()):
        stream = ClusterServiceStub(self.channel).Join(metadata=metadata, timeout=TIMEOUT)
        # A refusal may come before the write.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await stream.write(m.envelope(first))
        return Sidecar(stream)

    async def join(self, name, *state, metadata=(), **fields):
        sidecar = self.sidecars[name] = await self.open(
            m.register(name, *state, **fields), metadata
        )
        await sidecar.say()
        return sidecar

    async def join_expert_pool(self):
        """Of the pool's two shards, f0 has loaded the first, and nobody has the second."""
        register = m.register("f0", "starting")
        register.role, register.status.state = types.ROLE_FFN, types.INSTANCE_STATE_READY
        ffn = register.status.ffn
        ffn.MergeFrom(FfnStatus(model="moe", stages=2, slices=1, address="f0:1", loaded=True))
        ffn.shard.MergeFrom(ExpertShard(layers=["layers.0.mlp", "layers.1.mlp"], slices=1))
        self.sidecars["f0"] = await self.open(register)
        await self.sidecars["f0"].say()

    async def transfer(self, request_id, *, recomputed=False, **fields):
        """Take a request from d0 through a whole transfer from p0. Returns the transfer's id."""
        prefill, decode = self.sidecars["p0"], self.sidecars["d0"]
        leg = await decode.pair(request_id, **fields)
        await prefill.say(m.announced(leg, 0, 512), m.announced(leg, 512, 1000))
        await decode.say(m.waiting(leg), m.reserved(leg), m.arrived(leg, 0, 512))
        if recomputed:
            await decode.say(m.pull_failed(leg), m.loaded(leg, 512, recomputed=488))
        else:
            await decode.say(m.arrived(leg, 512, 1000, at=20, exposed_ms=5), m.loaded(leg))
        await decode.say(m.done(request_id))
        return leg.transfer_id


@asynccontextmanager
async def control_plane(folder, *, tracer=None, policy=None, store=None, **settings):
    # These sidecars send no heartbeats of their own, so the timeouts are long by default.
    policy = {"silence_timeout": 600, "stall_timeout": 600} | (policy or {})
    store = store or SqliteStore(folder / "control.db")
    config = Config(ANY_PORT, ANY_PORT, store, policy, **settings)
    async with serving(config, tracer or NoOpTracer()) as listening:
        address, tls = str(listening.grpc), config.credentials.tls
        if tls:
            channel = grpc.aio.secure_channel(address, tls.grpc_client(), CHANNEL_OPTIONS)
        else:
            channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        async with channel:
            yield Plane(address, f"{'https' if tls else 'http'}://{listening.http}", channel)


async def code_of(call):
    with suppress(grpc.aio.AioRpcError):
        await call
    return await call.code()


async def output_of(*command, **options):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe, **options)
    try:
        stdout, stderr = await asyncio.wait_for(process.communicate(), 2 * TIMEOUT)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0, stderr.decode()
    return stdout.decode()
