"""ClusterService: one stream for each sidecar."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register
from kvrelay_controlplane.cluster import IdTaken, JoinRefused, WrongProtocol
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.services.join_limiter import JoinLimiter
from kvrelay_controlplane.shell.streams import Stream
from kvrelay_core.frames import unpack
from kvrelay_core.timing import Timings

log = logging.getLogger(__name__)

Context = grpc.aio.ServicerContext[JoinRequest, JoinResponse]

REGISTER_TIMEOUT = 10.0
_FAREWELL_SECONDS = 1.0
_STILL_HERE = JoinResponse(heartbeat=Heartbeat())
_CODES: dict[type[JoinRefused], grpc.StatusCode] = {
    JoinRefused: grpc.StatusCode.INVALID_ARGUMENT,
    WrongProtocol: grpc.StatusCode.FAILED_PRECONDITION,
    IdTaken: grpc.StatusCode.ALREADY_EXISTS,
}


class ClusterService:
    def __init__(self, runtime: Runtime, standing: LeaderStatus) -> None:
        self._runtime = runtime
        self._standing = standing
        self._turnstile = JoinLimiter()

    async def Join(self, _: AsyncIterator[JoinRequest], context: Context) -> None:
        runtime = self._runtime
        try:
            register = await _registration(context)
            self._standing.hear_of(register.term)
            if 0 < self._standing.term < register.term:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "a later term has begun")
            # A sidecar that has yet to hear our settings goes by the default ones.
            beat = min(
                runtime.cluster.policy.timings.heartbeat_interval, Timings().heartbeat_interval
            )
            async with self._turnstile.turn(beat, lambda: context.write(_STILL_HERE)):
                stream = self._admit(register)
        except JoinRefused as refusal:
            log.warning("refused the sidecar at %s: %s", context.peer(), refusal)
            await context.abort(_CODES[type(refusal)], str(refusal))
        name = register.instance_id
        reader = asyncio.create_task(self._read(name, stream, context))
        try:
            status = await stream.deliver(context.write)
        finally:
            reader.cancel()
            if self._standing.may_be_replaced and runtime.streams.is_current(name, stream):
                # If it has left for a new leader, it is not lost, and is about to tell us so.
                runtime.perform(runtime.cluster.withdraw(now(), name))
                asyncio.get_running_loop().call_later(_FAREWELL_SECONDS, self._leave, name, stream)
            else:
                self._leave(name, stream)
        context.set_code(status.code)
        context.set_details(status.details)

    def _leave(self, name: str, stream: Stream) -> None:
        runtime = self._runtime
        if runtime.streams.is_current(name, stream):
            runtime.streams.close(name, grpc.StatusCode.CANCELLED)
            runtime.perform(runtime.cluster.leave(now(), name))

    def _admit(self, register: Register) -> Stream:
        runtime = self._runtime
        effects = runtime.cluster.join(now(), register)
        stream = runtime.streams.open(register.instance_id, batching=register.reads_batches)
        runtime.streams.pace(runtime.cluster.policy.timings)
        runtime.perform(effects)
        return stream

    async def _read(self, name: str, stream: Stream, context: Context) -> None:
        runtime = self._runtime
        try:
            while isinstance(frame := await context.read(), JoinRequest):
                if not runtime.streams.is_current(name, stream):
                    break
                runtime.perform(runtime.cluster.receive_all(now(), name, unpack(frame)))
        except DecodeError as error:
            log.warning("%s sent a message that cannot be decoded: %s", name, error)
            stream.close(grpc.StatusCode.INVALID_ARGUMENT, f"not a JoinRequest: {error}")
        except Exception:
            # The sidecar will join again and say afresh what it has.
            log.exception("could not handle a message from %s", name)
            stream.close(grpc.StatusCode.INTERNAL, "a message could not be handled")
        stream.close(grpc.StatusCode.OK)


async def _registration(context: Context) -> Register:
    try:
        async with asyncio.timeout(REGISTER_TIMEOUT):
            first = await context.read()
    except TimeoutError:
        raise JoinRefused(f"no Register came within {REGISTER_TIMEOUT:g} s") from None
    if not (isinstance(first, JoinRequest) and first.HasField("register")):
        raise JoinRefused("the first message must be Register")
    return first.register
