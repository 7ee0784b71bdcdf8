"""Server-sent events as vLLM writes them, handled as bytes.

Quotes and line ends inside a JSON string are escaped, so no text can pass for a pattern here.
Objects can: responses echo a client's metadata, and messages hold a tool's input. So a pattern
that is not tied to the start of an event applies only to completions and chat, which have neither.
"""

import re
from collections.abc import Iterator

import msgspec

from kvrelay_sidecar.api.routes import CHAT, CHAT_BATCH, COMPLETIONS, Route

DONE = b"data: [DONE]\n\n"

_END = b"\n\n"
_LAST_EVENTS = (
    DONE,
    b"event: message_stop\n",
    b"event: response.completed\n",
    b"event: response.incomplete\n",
)
_OPENING = re.compile(
    rb"(?::|event: (?:message_start|response\.created|response\.in_progress)\n"
    rb'|data: .*"delta":\{"role":"[^"]*","content":""\})'
)
_ENGINE_DEAD = b"EngineCore encountered an issue"
# The messages route fails to convert the engine's error event, and reports that instead.
_UNCONVERTED = b"for ChatCompletionStreamResponse"
# An engine that is told to shut down ends its requests like this.
_ABORTED = b'"finish_reason":"abort"'
_ERROR_STARTS = (b'data: {"error"', b"event: error\n", b"event: response.failed\n")
_LATER_ERROR = re.compile(rb"\n\n(?:%s)" % b"|".join(map(re.escape, _ERROR_STARTS)))


class EventBuffer:
    """Cuts a stream at event boundaries, so that the client never gets half of one."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """The events that `chunk` completes."""
        if not self._partial and chunk.endswith(_END):
            return chunk
        searched = max(len(self._partial) - 1, 0)
        self._partial += chunk
        end = self._partial.rfind(_END, searched)
        if end < 0:
            return b""
        events = bytes(self._partial[: end + len(_END)])
        del self._partial[: len(events)]
        return events


def split_events(events: bytes) -> Iterator[bytes]:
    return (event + _END for event in events.split(_END)[:-1])


def encode_event(payload: object, name: str = "") -> bytes:
    head = f"event: {name}\n".encode() if name else b""
    return head + raw_event(msgspec.json.encode(payload))


def raw_event(json: bytes) -> bytes:
    return b"data: %s\n\n" % json


def payload_of(event: bytes) -> bytes | None:
    """The JSON object in an unnamed event, or None for a comment or the end mark."""
    return event[len(b"data: ") :] if event.startswith(b"data: {") else None


def payloads_of(events: bytes) -> list[bytes]:
    """As `payload_of`, for all of these events that have one."""
    return [event[len(b"data: ") :] for event in events.split(_END) if event.startswith(b"data: {")]


def is_error(event: bytes) -> bool:
    return event.startswith(_ERROR_STARTS)


def has_error(events: bytes) -> bool:
    return is_error(events) or _LATER_ERROR.search(events) is not None


def only_open(events: bytes) -> bool:
    """Whether these events only open the stream, or keep it alive, and carry no token."""
    return all(_OPENING.match(event) for event in split_events(events))


def ends_stream(events: bytes) -> bool:
    last = events[events.rfind(_END, 0, -len(_END)) + 1 :].lstrip(b"\n")
    return last.startswith(_LAST_EVENTS)


def before_engine_died(route: Route, events: bytes) -> bytes | None:
    """If one of these events says that the engine is gone, those before it."""
    if not (_ENGINE_DEAD in events or _UNCONVERTED in events or says_aborted(route, events)):
        return None
    length = 0
    for event in split_events(events):
        if says_aborted(route, event) or (
            is_error(event) and (_ENGINE_DEAD in event or _UNCONVERTED in event)
        ):
            return events[:length]
        length += len(event)
    return None


def says_engine_died(status: int, body: bytes) -> bool:
    """Whether a response that is not a stream says that the engine is gone."""
    return status >= 500 and _ENGINE_DEAD in body


def says_aborted(route: Route, output: bytes) -> bool:
    """Whether events or a whole answer were cut short by an engine that is shutting down."""
    return _ABORTED in output and route in (COMPLETIONS, CHAT, CHAT_BATCH)
