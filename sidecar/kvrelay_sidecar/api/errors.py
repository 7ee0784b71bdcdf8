"""The gateway's own errors, in the formats that vLLM uses on each route."""

from http import HTTPStatus

import msgspec
from multidict import CIMultiDict

from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.events import DONE, encode_event
from kvrelay_sidecar.api.routes import RESPONSES, Route


class ApiError(Exception):
    """An error to send to the client, as a whole response or as the end of a stream."""

    def __init__(self, status: int, message: str, *, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after

    def answer(self, route: Route) -> Answer:
        headers = CIMultiDict({"Content-Type": "application/json"})
        if self.retry_after:
            headers["Retry-After"] = str(self.retry_after)
        return Answer(self.status, headers, msgspec.json.encode(self._body(route)))

    def events(self, route: Route) -> bytes:
        """The error as the last events of a stream whose status has already been sent."""
        body = self._body(route)
        if route.is_anthropic:
            return encode_event(body, name="error")
        if route is RESPONSES:
            # This route's error event has flat fields, but OpenAI's client needs an "error" key.
            flat = {"type": "error", "code": self._type, "message": self.message, "param": None}
            return encode_event(flat | body, name="error")
        return encode_event(body) + DONE

    @property
    def _type(self) -> str:
        return HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"

    def _body(self, route: Route) -> dict[str, object]:
        if route.is_anthropic:
            return {"type": "error", "error": {"type": self._type, "message": self.message}}
        error = {"message": self.message, "type": self._type, "param": None, "code": self.status}
        return {"error": error}
