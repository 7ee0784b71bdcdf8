"""Reads and writes vLLM's server-sent events as bytes, without parsing their JSON.

Searching the bytes for a pattern is safe from generated text, because quotes and line ends are
escaped inside a JSON string. It is not safe from JSON objects that a client controls:
`/v1/responses` echoes the client's metadata, and `/v1/messages` holds a tool's input. So a pattern
that is not anchored to an event's start is used only on completions and chat.
"""

import re
from collections.abc import Iterator

import msgspec

from kvrelay_core.replay import MARK
from kvrelay_sidecar.api.calls import Answer, InstanceLost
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
_ENGINE_DEAD = (b"EngineCore encountered an issue", b"The server had an error while processing")
"""What the API server says once its engine has died, in vLLM 0.32 and in 0.36."""
_UNCONVERTED = b"for ChatCompletionStreamResponse"
"""`/v1/messages` fails to convert a dead engine's error event, and reports that failure instead."""
_ABORTED = b'"finish_reason":"abort"'
"""How an engine that has been told to shut down ends its running requests."""
_ERROR_STARTS = (b'data: {"error"', b"event: error\n", b"event: response.failed\n")
_LATER_ERROR = re.compile(rb"\n\n(?:%s)" % b"|".join(map(re.escape, _ERROR_STARTS)))
_ERROR_MARK = re.compile(rb"^%serror (\d+)$" % MARK, re.MULTILINE)
_ERROR_CODE = re.compile(rb'"code":\s*(\d{3})\b')


class EventBuffer:
    """Cuts a stream at event boundaries, so that the client never gets half an event."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        """Return the events that `chunk` completes, and keep the incomplete rest."""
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
    """The JSON object in an unnamed event, or None for a comment or `[DONE]`."""
    return event[len(b"data: ") :] if event.startswith(b"data: {") else None


def payloads_of(events: bytes) -> list[bytes]:
    """As `payload_of`, for all of these events that have one."""
    return [event[len(b"data: ") :] for event in events.split(_END) if event.startswith(b"data: {")]


def is_error(event: bytes) -> bool:
    return event.startswith(_ERROR_STARTS)


def has_error(events: bytes) -> bool:
    return is_error(events) or _LATER_ERROR.search(events) is not None


def marked_error(events: bytes) -> int:
    """The status with which kvrelay's middleware says that a live engine fails, or else 0."""
    found = _ERROR_MARK.search(events) if MARK in events else None
    return int(found[1]) if found else 0


def refusal_status(first: bytes) -> int:
    """The status of an error that ends a stream before its first token, or 0 if there is none.

    vLLM checks some of a request only after it has answered 200.
    """
    if not has_error(first):
        return 0
    event = next(event for event in split_events(first) if not _OPENING.match(event))
    if not is_error(event):
        return 0
    code = _ERROR_CODE.search(event)
    return marked_error(first) or (int(code[1]) if code else 500)


def only_open(events: bytes) -> bool:
    """Whether these events only open the stream, or keep it alive, and carry no token."""
    return all(_OPENING.match(event) for event in split_events(events))


def ends_stream(events: bytes) -> bool:
    last = events[events.rfind(_END, 0, -len(_END)) + 1 :].lstrip(b"\n")
    return last.startswith(_LAST_EVENTS)


def before_engine_died(route: Route, events: bytes) -> bytes | None:
    """The events before the one that says the engine has died, or None if none says so."""
    if not (has_error(events) or says_aborted(route, events)):
        return None
    length = 0
    for event in split_events(events):
        if says_aborted(route, event) or (
            is_error(event) and (_names_death(event) or _UNCONVERTED in event)
        ):
            return events[:length]
        length += len(event)
    return None


def raise_if_engine_died(answer: Answer) -> None:
    """Raise InstanceLost if a response that is not a stream says that the engine is gone."""
    if answer.status >= 500 and _names_death(answer.body):
        raise InstanceLost("its engine died")


def _names_death(error: bytes) -> bool:
    return any(words in error for words in _ENGINE_DEAD)


def says_aborted(route: Route, output: bytes) -> bool:
    """Whether events or a whole answer were cut short by an engine that is shutting down."""
    return _ABORTED in output and route in (COMPLETIONS, CHAT, CHAT_BATCH)
