"""The class that vLLM's API server loads with `--middleware`, so that its streams can be replayed.

`kvrelay_core/replay.py` explains what for. Only a request that asks for that gets marks.

An API server outlives its engine for a moment, and gives a new request the same error as one that
the engine died under. So the middleware also tells the sidecar which requests came too late to be
the cause.
"""

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay_connector.adapter.replay import PENDING_MARKS, Marks, record_streams_of
from kvrelay_core.replay import ALREADY_DEAD


class KvRelayMiddleware:
    """Writes a request's marks into its response, ahead of the events that follow from them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._attached = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        if not self._attached:  # vLLM makes its handlers after its middleware.
            record_streams_of(scope["app"].state)
            self._attached = True
        marks, already_dead = Marks(), scope["app"].state.engine_client.errored

        async def send_with_marks(message: Message) -> None:
            if already_dead and message["type"] == "http.response.start":
                MutableHeaders(scope=message)[ALREADY_DEAD] = "1"
            if marks.unsent and message["type"] == "http.response.body":
                message = {**message, "body": marks.take() + message.get("body", b"")}
            await send(message)

        token = PENDING_MARKS.set(marks)
        try:
            await self._app(scope, receive, send_with_marks)
        except Exception:
            if marks.unsent:  # The last of them says that the engine lives.
                await send_with_marks({"type": "http.response.body", "more_body": True})
            raise
        finally:
            PENDING_MARKS.reset(token)
