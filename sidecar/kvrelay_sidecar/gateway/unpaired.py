"""Calls that need no pairing, because any instance, or one known instance, answers them."""

from collections.abc import Collection
from contextlib import aclosing

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost, Unavailable
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.responder import Responder
from kvrelay_sidecar.gateway.stream import read_events
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog


async def ask_any(
    context: GatewayContext,
    call: Call,
    model: str | None,
    avoid: Collection[str] = (),
    *,
    once: bool = False,
) -> Answer:
    """Ask an instance that has the model. If `model` is None or unknown, ask any instance.

    With `once`, no other is asked if that instance is lost, since the call may be the cause.
    """
    directory = context.directory
    failed = list(avoid)
    for _ in range(context.control.settings.max_attempts):
        if model is not None and directory.knows(model):
            peer = directory.choose(model, failed)
        else:
            peer = directory.any_engine(failed)
        if peer is None:
            break
        try:
            return await ask(context, peer.id, call)
        except InstanceLost as lost:
            if once and not isinstance(lost, Unavailable):
                raise ApiError(502, f"Instance {peer.id} failed to answer: {lost}.") from None
            failed.append(peer.id)
    raise ApiError(503, "No instance can take the request.", retry_after=1)


async def ask(context: GatewayContext, instance_id: str, call: Call) -> Answer:
    async with InstanceWatchdog(context, instance_id, can_leave=lambda: True):
        with await context.leg_client.send(instance_id, call) as reply:
            answer = await reply.whole()
    events.raise_if_engine_died(answer)
    return answer


async def pass_to(
    context: GatewayContext, instance_id: str, call: Call, responder: Responder
) -> Answer | None:
    """Make a call that only this instance can answer, and whose answer may be a stream."""
    watchdog = InstanceWatchdog(context, instance_id, can_leave=lambda: False)
    try:
        async with watchdog:
            with await context.leg_client.send(instance_id, call, watchdog.gives_up) as reply:
                if not reply.is_stream:
                    return await reply.whole()
                responder.accepted(reply.headers)
                stream = read_events(responder.route, reply, watchdog, hold_opening=False)
                async with aclosing(stream):
                    async for arrived in stream:
                        await responder.send(arrived)
    except InstanceLost as lost:
        raise ApiError(502, f"Instance {instance_id} failed to answer: {lost}.") from None
    return None
