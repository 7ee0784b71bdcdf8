"""Reads an engine's stream as whole events, and notices when it is cut short."""

from collections.abc import AsyncGenerator

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import STORED, Route
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog
from kvrelay_sidecar.http.client import Reply


async def read_events(
    route: Route, reply: Reply, watchdog: InstanceWatchdog, *, hold_opening: bool
) -> AsyncGenerator[bytes, None]:
    """Yield whole events as they come, and raise InstanceLost if the stream is cut short.

    A stream is complete after its last event or an error event. The stream of a stored response
    may end anywhere, since it can be cancelled, or asked for from past its end.

    With `hold_opening`, the events before the first token wait for it, so that until then
    another engine can take over without the client noticing.
    """
    buffer = events.EventBuffer()
    held = b""
    ended = failed = False
    error_status = 0  # Set if the engine has said that it lives, and is about to give an error.
    try:
        while chunk := await reply.read():
            watchdog.progress()
            arrived = buffer.feed(chunk)
            error_status = error_status or events.marked_error(arrived)
            before_death = None if error_status else events.before_engine_died(route, arrived)
            arrived = arrived if before_death is None else before_death
            if hold_opening and events.only_open(arrived):
                held += arrived
            elif arrived:
                ended = ended or events.ends_stream(arrived)
                failed = failed or events.has_error(arrived)
                yield held + arrived
                held, hold_opening = b"", False
            if before_death is not None:
                raise InstanceLost("its engine died")
    except InstanceLost:
        if not (ended or error_status):
            raise
    if ended or failed or route in STORED:
        return
    if not error_status:
        raise InstanceLost("its stream ended early")
    # On /v1/responses, vLLM only drops the connection.
    yield held + ApiError(error_status, "The engine failed the request: see its log.").events(route)
