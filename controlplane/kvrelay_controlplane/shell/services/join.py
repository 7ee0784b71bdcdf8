"""ClusterService: one stream for each sidecar."""

import asyncio
import logging
from collections.abc import AsyncIterator

import grpc
from google.protobuf.message import DecodeError

from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register
from kvrelay_controlplane.membership import IdTaken, JoinRefused, WrongProtocol
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.runtime import Runtime, now
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.shell.services.join_limiter import JoinLimiter
from kvrelay_controlplane.shell.streams import Stream
from kvrelay_core.frames import unpack
from kvrelay_core.timing import Timings

log = logging.getLogger(__name__)

REGISTER_TIMEOUT = 10.0
_LEAVE_DELAY_SECONDS = 1.0
"""How long a leader that may have been replaced waits before it counts a member as lost."""
_HEARTBEAT = JoinResponse(heartbeat=Heartbeat())
_CODES: dict[type[JoinRefused], grpc.StatusCode] = {
    JoinRefused: grpc.StatusCode.INVALID_ARGUMENT,
    WrongProtocol: grpc.StatusCode.FAILED_PRECONDITION,
    IdTaken: grpc.StatusCode.ALREADY_EXISTS,
}


class ClusterService:
    """Registers each member, feeds its messages to the cluster, and reports when it leaves."""

    def __init__(self, runtime: Runtime, leadership: LeaderStatus) -> None:
        self._runtime = runtime
        self._leadership = leadership
        self._limiter = JoinLimiter()

    async def Join(self, _: AsyncIterator[JoinRequest], context: Context) -> None:
        runtime, cluster = self._runtime, self._runtime.cluster
        try:
            register = await _registration(context)
            self._leadership.note_term(register.term)
            if 0 < self._leadership.term < register.term:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "a later term has begun")
            # A sidecar uses the default timings until it has received our settings.
            interval = min(t.heartbeat_interval for t in (cluster.policy.timings, Timings()))
            async with self._limiter.slot(interval, lambda: context.write(_HEARTBEAT)):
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
            if self._leadership.may_be_replaced and runtime.streams.is_current(name, stream):
                # The sidecar may have moved to a new leader, and will then soon report that term.
                runtime.perform(cluster.withdraw(now(), name))
                loop = asyncio.get_running_loop()
                loop.call_later(_LEAVE_DELAY_SECONDS, self._leave, name, stream)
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
        runtime.streams.update_linger(runtime.cluster.policy.timings)
        runtime.perform(effects)
        return stream

    async def _read(self, name: str, stream: Stream, context: Context) -> None:
        runtime = self._runtime
        try:
            while isinstance(frame := await context.read(), JoinRequest):
                if not runtime.streams.is_current(name, stream):
                    break
                runtime.perform(runtime.cluster.receive(now(), name, *unpack(frame)))
        except DecodeError as error:
            log.warning("%s sent a message that cannot be decoded: %s", name, error)
            stream.close(grpc.StatusCode.INVALID_ARGUMENT, f"not a JoinRequest: {error}")
        except Exception:
            # The sidecar will join again, and its registration restates all that it holds.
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
