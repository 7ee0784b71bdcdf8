"""The class that vLLM's API server loads with `--middleware`, so that its streams can be replayed.

`kvrelay_core/replay.py` explains what for. A request that does not ask for that passes untouched.
"""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvrelay_connector.adapter.replay import PENDING_MARKS, Marks, record_streams_of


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
        marks = Marks()

        async def send_with_marks(message: Message) -> None:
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
