"""Writes a prompt out as text, roughly as a chat template would, for `prefixes.py` to hash."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, repeat
from typing import Any

import msgspec

from kvrelay_sidecar.api.body import Body, type_of
from kvrelay_sidecar.api.media import TYPICAL_TOKENS
from kvrelay_sidecar.api.prompt import BYTES_PER_TOKEN
from kvrelay_sidecar.api.routes import RESPONSES, Route

_MAX_FRAGMENTS = 1 << 16
_UNRENDERED = frozenset({"cache_control", "id", "status", "annotations", "logprobs"})
"""No template renders these fields, and clients change them from one turn to the next."""
_BILLING_HEADER = "x-anthropic-billing-header"
TEXT_PARTS = ("text", "input_text", "output_text")
_ANSWER_ITEMS = ("reasoning", "function_call")
"""On `/v1/responses`, these items belong to an answer, though they have no role."""
_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video|file|document|prompt_embeds)")
_ENCODER = msgspec.json.Encoder(order="sorted")


class TooManyFragments(Exception):
    """Writing the prompt out would take too long, so it gets no keys.

    Its start alone would not do, since the keys' positions are scaled by the whole length.
    """


def written_out(prompt: object) -> bytes:
    """A completion's prompt, written out as a message's content would be."""
    return _joined(_content(prompt))


def _joined(fragments: Iterable[str]) -> bytes:
    taken = list(islice(fragments, _MAX_FRAGMENTS))
    if len(taken) == _MAX_FRAGMENTS:
        raise TooManyFragments
    return "".join(taken).encode()


class Chat:
    """A chat written out, so that equal turns give equal text on any route and in any layout."""

    def __init__(self, route: Route, body: Body) -> None:
        system, turns = ("instructions", "input") if route is RESPONSES else ("system", "messages")
        messages = body.get(turns)
        if not isinstance(messages, list):
            messages = [{"role": "user", "content": messages}]
        if instructions := body.get(system):
            messages.insert(0, {"role": "system", "content": instructions})
        if 2 * len(messages) >= _MAX_FRAGMENTS:
            raise TooManyFragments
        # A template puts tools and documents after the system message, if there is one.
        preamble = 1 if messages and _role(messages[0]) in ("system", "developer") else 0
        start, end = _last_answer(messages)
        said = [_visible(item.get("content")) for item in messages[start:end] if _role(item)]
        self.last_answer = "".join(said) if start < end else None
        """The visible text of the model's last answer, or None on a first turn."""
        start, end = max(start, preamble), max(end, preamble)
        # These are already hashed as settings. They are repeated to take their share of the length.
        settings = map(canonical, filter(None, map(body.get, ("tools", "documents"))))
        parts = [
            _joined(chain(_turns(messages[:preamble]), settings, _turns(messages[preamble:start]))),
            _joined(_turns(messages[start:end])),
            _joined(_turns(messages[end:])),
        ]
        self.text = b"".join(parts)
        self.answer_start, self.answer_end = len(parts[0]), len(parts[0]) + len(parts[1])
        """Where that answer lies in `text`, with its reasoning and its tool calls."""


def _last_answer(messages: list[Any]) -> tuple[int, int]:
    """Where the last run of the model's own messages starts and ends. Both are 0 if it has none."""
    end = len(messages)
    while end and not _is_answer(messages[end - 1]):
        end -= 1
    start = end
    while start and _is_answer(messages[start - 1]):
        start -= 1
    return start, end


def _is_answer(item: object) -> bool:
    return _role(item) == "assistant" or type_of(item) in _ANSWER_ITEMS


def _visible(content: object) -> str:
    parts: list[Any] = content if isinstance(content, list) else [content]
    texts = (part.get("text") if type_of(part) in TEXT_PARTS else part for part in parts)
    return "".join(text for text in texts if isinstance(text, str))


def _turns(messages: list[Any]) -> Iterator[str]:
    for message in messages:
        yield from _message(message)


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _message(message: Any) -> Iterator[str]:
    yield f"\0{_role(message)}\0"
    if not _role(message):
        yield canonical(message)
        return
    yield from _content(message.get("content"))
    rest = {name: v for name, v in message.items() if v and name not in ("role", "content", "type")}
    if rest.keys() - _UNRENDERED:
        yield canonical(rest)


def _content(content: Any) -> Iterator[str]:
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        text = part.get("text") if kind in TEXT_PARTS else part
        if isinstance(text, str):
            # vLLM leaves out this header, in which Claude Code puts a hash of each request.
            yield "" if text.startswith(_BILLING_HEADER) else text
        elif media := _MEDIA_PARTS.match(kind):
            # Its hash stands for it, repeated to take the room of its tokens.
            digest = hashlib.sha256(_ENCODER.encode(_rendered(part))).hexdigest()
            size = TYPICAL_TOKENS.get(media[2], 0) * BYTES_PER_TOKEN
            yield from repeat(digest, max(size // len(digest), 1))
        else:
            yield "" if part is None else canonical(part)


def canonical(value: object) -> str:
    """JSON that is the same for all values which a template would render alike."""
    return _ENCODER.encode(_rendered(value)).decode()


def _rendered(value: object) -> object:
    """`value` without null and `_UNRENDERED` fields. Only tools and content are searched within."""
    if isinstance(value, dict):
        return {
            name: _rendered(item) if name in ("tools", "content") else item
            for name, item in value.items()
            if item is not None and name not in _UNRENDERED
        }
    return list(map(_rendered, value)) if isinstance(value, list) else value
