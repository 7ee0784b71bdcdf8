"""Passes one engine's stream on to the client."""

from collections.abc import AsyncGenerator

from kvrelay_sidecar.api import events
from kvrelay_sidecar.gateway.vigil import Vigil
from kvrelay_sidecar.wire import InstanceLost, Reply


async def read_events(
    reply: Reply, vigil: Vigil, *, hold_opening: bool
) -> AsyncGenerator[bytes, None]:
    """Whole events as they come. It raises InstanceLost unless the stream ends as it should.

    With `hold_opening`, the events before the first token wait for it, so that until then
    another engine can take over unseen.
    """
    buffer = events.EventBuffer()
    held = b""
    ended = False
    try:
        while chunk := await reply.read():
            vigil.progress()
            arrived = buffer.feed(chunk)
            survivors = events.before_engine_died(arrived)
            arrived = arrived if survivors is None else survivors
            if hold_opening and events.only_open(arrived):
                held += arrived
            elif arrived:
                ended = events.ends_stream(arrived)
                yield held + arrived
                held, hold_opening = b"", False
            if survivors is not None:
                raise InstanceLost("its engine died")
    except InstanceLost:
        if not ended:
            raise
    if held:
        yield held
