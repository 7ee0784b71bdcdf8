"""Records what a stream has sent its client, so that another engine can continue it."""

import re
from array import array
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.eligibility import local_reason
from kvrelay_sidecar.api.media import Media, find_media
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS, Route

Json = dict[str, Any]
"""An object in an answer or an event, untyped so that fields from a newer vLLM pass through."""

_STATEFUL_FIELDS = (
    *("presence_penalty", "frequency_penalty", "bad_words", "structured_outputs", "tools"),
    *("repetition_detection", "thinking_token_budget", "watermarking", "vllm_xargs", "echo"),
)
"""Each of these makes the next token depend on where the output began, or on hidden state."""
_TOKEN_IDS = re.compile(rb'token_ids":\[[\d,]*\]')
_ONLY_IDS = b'"delta":{},"logprobs":null,"finish_reason":null'
"""Marks an event that holds only token ids, while a parser has no text yet. vLLM sends it only when
ids are asked for, so a client that did not ask must not get it."""
_MAX_UNREAD_BYTES = 64 << 10
_TAIL_CHARACTERS = 64
_UNKNOWN_FORM = "an event of an unknown form"


class _Logprobs(msgspec.Struct, gc=False):
    tokens: Sequence[str] = ()


class _Choice(msgspec.Struct, gc=False):
    text: str = ""
    delta: Json | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None
    prompt_token_ids: list[int] | None = None
    token_ids: list[int] | None = None


class _Event(msgspec.Struct, gc=False):
    """The part of an event that a transcript keeps. The rest is skipped, unparsed."""

    choices: list[_Choice]
    prompt_token_ids: list[int] | None = None


_EVENT = msgspec.json.Decoder(_Event)


class Inexact(Exception):
    """A stream cannot be continued exactly as plain vLLM would have written it.

    The message names the cause, such as a field of the request.
    """


def _obstacle(route: Route, body: Body, media: Media) -> str:
    """What in the request makes its stream impossible to resume, or "" if nothing does."""
    if route not in (COMPLETIONS, CHAT):
        return "its route, on an engine without kvrelay's middleware"
    if body.get("stream") is not True:
        return "stream"
    if body.get("n") not in (None, 1):
        return "n"
    if body.get("seed") is not None:
        return "seed"
    if body.get("repetition_penalty") not in (None, 1):
        return "repetition_penalty"
    if body.get("response_format") not in (None, {"type": "text"}):
        return "response_format"
    if not isinstance(body.get("return_token_ids"), bool | None):
        return "return_token_ids"
    stateful = next((name for name in _STATEFUL_FIELDS if body.get(name)), "")
    return stateful or local_reason(route, body) or ("its media" if media.parts else "")


def _continues_with_ids(route: Route, body: Body) -> bool:
    """Whether the prompt is token ids, so that the prefix keys of its answer need ids too."""
    is_ids = route is COMPLETIONS and ANY_TOKEN_IDS.match(body.fields.get("prompt", b""))
    return bool(is_ids) and "return_token_ids" not in body.fields and not local_reason(route, body)


class Transcript:
    """The tokens and the text of one stream.

    The engine is asked for token ids, which are removed again unless the client asked for them too.
    To keep streaming cheap, `record` only stores events, and they are parsed in bulk. So call
    `catch_up` before reading any attribute that describes the output.
    """

    def __init__(self, route: Route, body: Body) -> None:
        self.route = route
        self.body = body
        self.media = find_media(body)
        """Every continuation has the same, since none changes the chat's messages."""
        self.shows_ids = body.flag("return_token_ids")
        self.head: Json = {}
        """The fields that every event repeats."""
        self.prompt = array("I")
        self.tokens = array("I")
        """The output's token ids so far."""
        self.pending_tokens: list[int] = []
        """Tokens that were sent but then rolled back, because they end in the middle of a
        character. The next engine generates them again."""
        self.texts: list[str] = []
        """The text that the client has been sent, in parts."""
        self.tail = ""
        """The end of that text, long enough to hold a stop string."""
        self.ends_in_text = False
        """Whether the latest token came with text, and so ends in no part of a character."""
        self.next_text_offset = 0
        self.finished = False
        self.usage_sent = False
        self.obstacle = _obstacle(route, body, self.media)
        """Why the stream cannot be continued on another engine, or "" while it can."""
        # An answer that is not streamed is never continued, but its prefix keys may need its ids.
        keys_need_ids = self.obstacle == "stream" and _continues_with_ids(route, body)
        self._adds_ids = (keys_need_ids or not self.obstacle) and not self.shows_ids
        self._unread = bytearray()

    def request(self) -> Body:
        """The body to send to the first engine."""
        return self.body.edited(return_token_ids=True) if self._adds_ids else self.body

    def record(self, arrived: bytes) -> bytes:
        """Store the engine's events, and return them in the form that the client asked for."""
        if not self.obstacle:
            self._unread += arrived
        if len(self._unread) > _MAX_UNREAD_BYTES:
            self.catch_up()
        return self.for_client(arrived)

    def for_client(self, arrived: bytes) -> bytes:
        """Events or a whole answer, without the token ids that only the gateway asked for."""
        if not self._adds_ids:
            return arrived
        if _ONLY_IDS in arrived:
            arrived = b"".join(e for e in events.split_events(arrived) if _ONLY_IDS not in e)
        return _TOKEN_IDS.sub(b'token_ids":null', arrived)

    def catch_up(self) -> None:
        """Parse the stored events. One that cannot be understood sets `obstacle`."""
        unread, self._unread = bytes(self._unread), bytearray()
        try:
            self._read(events.payloads_of(unread))
        except Inexact as inexact:
            self.obstacle = str(inexact)
        except (msgspec.DecodeError, LookupError, TypeError, ValueError):
            self.obstacle = _UNKNOWN_FORM

    @cached_property
    def stops(self) -> list[str]:
        stop = self.body.get("stop") or []
        return [stop] if isinstance(stop, str) else stop

    @cached_property
    def longest_stop(self) -> int:
        return max(map(len, self.stops), default=1)

    def add_text(self, text: str) -> None:
        self.texts.append(text)
        self.tail = (self.tail + text)[-max(self.longest_stop, _TAIL_CHARACTERS) :]

    def text_of(self, choice: Json) -> str:
        if self.route is COMPLETIONS:
            return str(choice["text"])
        return _content_of(choice["delta"])

    def usage(self) -> Json:
        return {
            "prompt_tokens": len(self.prompt),
            "total_tokens": len(self.prompt) + len(self.tokens),
            "completion_tokens": len(self.tokens),
        }

    def ending(self) -> bytes:
        """The events that follow the last token, for when no engine will send them."""
        options = self.body.get("stream_options") or {}
        if self.usage_sent or not options.get("include_usage"):
            return events.DONE
        return events.encode_event(self.head | {"choices": [], "usage": self.usage()}) + events.DONE

    def _read(self, payloads: list[bytes]) -> None:
        if payloads and not self.head:
            first = msgspec.json.decode(payloads[0])
            self.head = {name: first[name] for name in ("id", "object", "created", "model")}
        texts = []
        for event in map(_EVENT.decode, payloads):
            if not event.choices:
                self.usage_sent = True
                continue
            (choice,) = event.choices
            if prompt := event.prompt_token_ids or choice.prompt_token_ids:
                self.prompt = array("I", prompt)
            if choice.delta and "role" in choice.delta and not choice.token_ids:
                continue
            texts.append(choice.text if choice.delta is None else _content_of(choice.delta))
            if choice.token_ids is None:
                raise Inexact(_UNKNOWN_FORM)
            self.tokens.fromlist(choice.token_ids)
            self.finished = choice.finish_reason is not None
            if choice.logprobs:
                self.next_text_offset += sum(map(len, choice.logprobs.tokens))
        if texts:
            self.add_text("".join(texts))
            self.ends_in_text = bool(texts[-1])


def _content_of(delta: Json) -> str:
    if any(value for key, value in delta.items() if key not in ("role", "content")):
        raise Inexact("a reasoning or tool parser")
    return delta.get("content") or ""


def is_opening(choice: Json) -> bool:
    """Whether this choice only announces the assistant's role, as a chat's first one does."""
    return "role" in choice.get("delta", ()) and not choice.get("token_ids")
