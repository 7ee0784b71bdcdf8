"""Reads what the model said out of an answer on any route, for the answer's prefix keys."""

import re
from collections.abc import Sequence

import msgspec

from kvrelay_sidecar.api.rendering import TEXT_PARTS
from kvrelay_sidecar.api.transcript import Transcript

_MIN_TOKENS = 16
"""A shorter answer is not worth a key."""
_MAX_UNREAD_BYTES = 64 << 10
_MAX_CHARACTERS = 4 << 20
_PAYLOAD = re.compile(rb"\ndata: (\{.*)")


class _Part(msgspec.Struct, gc=False):
    """A message, an item of output, a part of either's content, or an addition to one."""

    type: str = ""
    text: str | None = None
    content: "str | list[_Part] | None" = None

    def visible(self) -> str:
        if isinstance(self.content, list):
            return "".join(part.visible() for part in self.content)
        is_text = self.type in TEXT_PARTS or self.type == "text_delta"
        return (self.text if is_text else self.content) or ""


class _Choice(msgspec.Struct, gc=False):
    index: int = 0
    text: str = ""
    delta: _Part | None = None
    message: _Part | None = None
    token_ids: list[int] | None = None


class _Usage(msgspec.Struct, gc=False):
    completion_tokens: int | None = None
    output_tokens: int | None = None


class _Payload(msgspec.Struct, gc=False):
    """An event or a whole answer. Each route fills in other fields."""

    type: str = ""
    choices: list[_Choice] = []
    delta: str | _Part | None = None
    content: list[_Part] = []
    output: list[_Part] = []
    usage: _Usage | None = None


_DECODER = msgspec.json.Decoder(_Payload)


class AnswerReader:
    """Takes an answer as its client gets it. To keep streaming cheap, events are read in bulk, and
    not at all if the `Transcript` reads them anyway."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._token_ids: list[int] = []
        """Empty unless the answer shows them."""
        self._texts: list[str] = []
        self._tokens = 0
        """By the answer's own count, or else its number of events."""
        self._room = _MAX_CHARACTERS
        """Below 0 once the answer has proved too long, or of an unknown form."""
        self._unread = bytearray()

    def take_events(self, events: bytes) -> None:
        if self._transcript.obstacle:
            self._unread += events
            if len(self._unread) > _MAX_UNREAD_BYTES:
                self._catch_up()

    def take_whole(self, body: bytes) -> None:
        self._read([body])

    def said(self) -> tuple[str, Sequence[int]] | None:
        """The first choice's text without reasoning or tool calls, and its token ids if they are
        known. None if the answer gets no keys."""
        transcript = self._transcript
        transcript.catch_up()
        if not transcript.obstacle:
            is_long = len(transcript.tokens) >= _MIN_TOKENS
            return ("".join(transcript.texts), transcript.tokens) if is_long else None
        self._catch_up()
        is_long = self._room >= 0 and self._tokens >= _MIN_TOKENS
        return ("".join(self._texts), self._token_ids) if is_long else None

    def _catch_up(self) -> None:
        self._read(_PAYLOAD.findall(b"\n" + self._unread))
        self._unread.clear()

    def _read(self, payloads: list[bytes]) -> None:
        if self._room < 0:
            return
        try:
            text = "".join(map(self._said, map(_DECODER.decode, payloads)))
        except (msgspec.DecodeError, UnicodeDecodeError):
            self._room = -1
        else:
            self._texts.append(text)
            self._room -= len(text) + len(payloads)

    def _said(self, payload: _Payload) -> str:
        usage = payload.usage
        counted = usage and (usage.completion_tokens or usage.output_tokens)
        self._tokens = max(self._tokens + 1, counted or 0)
        for choice in payload.choices:
            if not choice.index:
                self._token_ids += choice.token_ids or ()
                part = choice.delta or choice.message
                return part.visible() if part else choice.text
        if isinstance(delta := payload.delta, str):
            return delta if payload.type == "response.output_text.delta" else ""
        return "".join(
            part.visible() for part in (delta, *payload.content, *payload.output) if part
        )
