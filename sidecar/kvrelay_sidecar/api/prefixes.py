"""Hashes a prompt's prefixes without tokenizing it, to find the engines that have them cached.

The prompt is written out roughly as a chat template would render it, and cut into *pieces* at fixed
distances from its start. A piece's *key* is a hash of everything up to the piece's end. So prompts
that begin alike share their first keys, whatever their lengths and whichever gateway computes them.

Keys only steer requests. vLLM decides from the real tokens what an engine reuses.
"""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

import msgspec

from kvrelay_core.engine_config import PrefixKeys
from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.prompt import BYTES_PER_TOKEN, media_bytes, truncates
from kvrelay_sidecar.api.routes import COMPLETIONS, RESPONSES, Route

_MIN_PIECE_TOKENS = 64
_MAX_TOKENS = 1 << 20
_FIXED_CUTS = (
    *range(_MIN_PIECE_TOKENS, 8 * _MIN_PIECE_TOKENS, _MIN_PIECE_TOKENS),
    *(count * _MIN_PIECE_TOKENS << doublings for doublings in range(11) for count in range(8, 16)),
)
"""Token positions at which every prompt is cut: eight for each doubling of the length."""
_MAX_TEXT_BYTES = 16 << 20
"""Decoding more than this would hold up other requests. No model's context is so long."""
_TAIL_CUTS = 8
_MAX_FRAGMENTS = 1 << 16
_KEYED_REASONS = ("", LocalReason.MULTIMODAL, LocalReason.BACKGROUND_RESPONSE)
"""With any other local reason, the engine computes several prompts or none, or reads no cache."""
_SETTINGS = (
    *("cache_salt", "add_special_tokens", "suffix", "chat_template", "chat_template_kwargs"),
    *("tools", "documents", "reasoning", "reasoning_effort", "thinking", "output_config"),
    *("previous_input_messages", "mm_processor_kwargs", "media_io_kwargs"),
)
"""These fields can change any part of the rendered prompt, so they are hashed into every key."""
_UNRENDERED = frozenset({"cache_control", "id", "status", "annotations", "logprobs"})
"""No template renders these fields, and clients change them from one turn to the next."""
_BILLING_HEADER = "x-anthropic-billing-header"
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = re.compile(r"(input_)?(image|audio|video|file|document|prompt_embeds)")
_ENCODER = msgspec.json.Encoder(order="sorted")


def prefix_keys(route: Route, body: Body, model: str, demand: Demand) -> PrefixKeys | None:
    """The prompt's keys, or None if it is shorter than one piece or its start is uncertain.

    The start is uncertain if, for example, the engine may truncate the prompt.
    """
    if demand.prompt_tokens < _MIN_PIECE_TOKENS or demand.local_reason not in _KEYED_REASONS:
        return None
    too_long = body.size > _MAX_TEXT_BYTES and body.size - media_bytes(body) > _MAX_TEXT_BYTES
    if too_long or truncates(body):
        return None
    try:
        if route is not COMPLETIONS:
            kind, pieces = "chat", _cut_text(_conversation(route, body), demand.prompt_tokens)
        elif ANY_TOKEN_IDS.match(body.fields.get("prompt", b"")):
            kind, pieces = "ids", _cut_ids(bytes(body.fields["prompt"]), demand.prompt_tokens)
        else:
            kind, pieces = "text", _cut_text(_content(body.get("prompt")), demand.prompt_tokens)
        settings = {name: body.get(name) for name in _SETTINGS if name in body.fields}
        hides_tools = body.get("tool_choice") in ("none", {"type": "none"})
        chain = hashlib.sha256(_canonical([kind, model, hides_tools, settings]).encode())
        keys, end_tokens = [], []
        for piece, end in pieces:
            chain.update(piece)
            keys.append(int.from_bytes(chain.digest()[:8]) >> 1)
            end_tokens.append(end)
    except UnicodeEncodeError:
        return None  # The text has half a surrogate pair, which no tokenizer accepts either.
    return PrefixKeys(keys, end_tokens, demand.prompt_tokens) if keys else None


def piece_ends(tokens: int) -> list[int]:
    """The token positions at which a prompt of this length is cut.

    A key depends only on where its piece ends, not on the cuts before it. So extra cuts can be
    added near the prompt's end, some of which a chat's next turn will share.
    """
    last = min(tokens, _MAX_TOKENS) // _MIN_PIECE_TOKENS * _MIN_PIECE_TOKENS
    tail = range(
        max(last - (_TAIL_CUTS - 1) * _MIN_PIECE_TOKENS, _MIN_PIECE_TOKENS),
        last + 1,
        _MIN_PIECE_TOKENS,
    )
    return [*_FIXED_CUTS[: bisect_left(_FIXED_CUTS, tail.start)], *tail]


def _spans(tokens: int) -> Iterator[tuple[int, int]]:
    return pairwise((0, *piece_ends(tokens)))


def _cut_ids(prompt: bytes, estimate: int) -> Iterator[tuple[bytes, int]]:
    """Yield each piece of a prompt of token ids, with the token at which it ends."""
    ids = prompt.translate(None, b"[] \t\r\n").split(b",", _MAX_TOKENS)
    for start, end in _spans(min(len(ids), estimate)):
        yield b",".join(ids[start:end]) + b",", end


def _cut_text(fragments: Iterable[str], estimate: int) -> Iterator[tuple[bytes, int]]:
    """Yield each piece of a text, with its end scaled to the `estimate` of the prompt's tokens."""
    taken = list(islice(fragments, _MAX_FRAGMENTS))
    if len(taken) == _MAX_FRAGMENTS:
        return  # Scaling needs the text's whole length, and this one has too many fragments.
    text = "".join(taken).encode()
    for start, end in _spans(len(text) // BYTES_PER_TOKEN):
        piece = text[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN]
        yield piece, estimate * end * BYTES_PER_TOKEN // len(text)


def _conversation(route: Route, body: Body) -> Iterator[str]:
    """Render a chat so that equal turns give equal text, on any route and in any JSON layout."""
    system, turns = ("instructions", "input") if route is RESPONSES else ("system", "messages")
    messages = body.get(turns)
    if not isinstance(messages, list):
        messages = [{"role": "user", "content": messages}]
    if instructions := body.get(system):
        messages.insert(0, {"role": "system", "content": instructions})
    preamble = int(bool(messages) and _role(messages[0]) in ("system", "developer"))
    for message in messages[:preamble]:
        yield from _message(message)
    # These are already hashed as settings. They are repeated to take up their share of the length.
    yield from map(_canonical, filter(None, map(body.get, ("tools", "documents"))))
    for message in islice(messages, preamble, None):
        yield from _message(message)


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _message(message: Any) -> Iterator[str]:
    yield f"\0{_role(message)}\0"
    if not _role(message):
        yield _canonical(message)
        return
    yield from _content(message.get("content"))
    rest = {name: v for name, v in message.items() if v and name not in ("role", "content", "type")}
    if rest.keys() - _UNRENDERED:
        yield _canonical(rest)


def _content(content: Any) -> Iterator[str]:
    for part in content if isinstance(content, list) else [content]:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        text = part.get("text") if kind in _TEXT_PARTS else part
        if isinstance(text, str):
            # vLLM leaves out this header, in which Claude Code puts a hash of each request.
            yield "" if text.startswith(_BILLING_HEADER) else text
        elif _MEDIA_PARTS.match(kind):
            # Media's size says nothing of its tokens, so a short hash stands for it.
            yield hashlib.sha256(_ENCODER.encode(_rendered(part))).hexdigest()[:16]
        else:
            yield "" if part is None else _canonical(part)


def _canonical(value: object) -> str:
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
