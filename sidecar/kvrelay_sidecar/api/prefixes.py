"""Hashes a prompt's prefixes without tokenizing it, to find the engines that have them cached.

The prompt is written out roughly as a chat template would render it, and cut into *pieces* at fixed
distances from its start. A piece's *key* is a hash of everything up to the piece's end. So prompts
that begin alike share their first keys, whatever their lengths and whichever gateway computes them.

An engine also caches the answer that it writes, and `answer_keys` gives the keys by which the next
turn finds it. For a completion, those are the keys of the prompt with the answer appended. A chat's
client may send an answer back in many forms, with or without its reasoning and with its tool calls
spelled anew. So there, one more key stands for the last answer: a hash of the conversation before
it, and of the answer's visible text.

Keys only steer requests. vLLM decides from the real tokens what an engine reuses.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile

from msgspec import Raw

from kvrelay_core.engine_config import PrefixKeys
from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.prompt import (
    BYTES_PER_TOKEN,
    estimate_prompt_tokens,
    media_bytes,
    truncates,
)
from kvrelay_sidecar.api.rendering import Chat, TooManyFragments, canonical, written_out
from kvrelay_sidecar.api.routes import COMPLETIONS, Route

_MIN_PIECE_TOKENS = 64
_MAX_TOKENS = 1 << 20
_CUTS_PER_SPACING = 8
_MAX_ANSWER_KEYS = 16
_MAX_TEXT_BYTES = 16 << 20
"""Decoding more than this would hold up other requests. No model's context is so long."""
_KEYED_REASONS = ("", LocalReason.MULTIMODAL, LocalReason.BACKGROUND_RESPONSE)
"""With any other local reason, the engine computes several prompts or none, or reads no cache."""
_SETTINGS = (
    *("cache_salt", "add_special_tokens", "suffix", "chat_template", "chat_template_kwargs"),
    *("tools", "documents", "reasoning", "reasoning_effort", "thinking", "output_config"),
    *("previous_input_messages", "mm_processor_kwargs", "media_io_kwargs"),
)
"""These fields can change any part of the rendered prompt, so they are hashed into every key."""


def prefix_keys(route: Route, body: Body, model: str, demand: Demand) -> PrefixKeys | None:
    """The prompt's keys, or None if it is shorter than one piece or its start is uncertain.

    The start is uncertain if, for example, the engine may truncate the prompt.
    """
    if demand.prompt_tokens < _MIN_PIECE_TOKENS or demand.local_reason not in _KEYED_REASONS:
        return None
    too_long = body.size > _MAX_TEXT_BYTES and body.size - media_bytes(body) > _MAX_TEXT_BYTES
    if too_long or truncates(body):
        return None
    estimate, answer = demand.prompt_tokens, None
    try:
        if route is not COMPLETIONS:
            chat = Chat(route, body)
            chain, pieces = _seed("chat", body, model), _cut_text(chat.text, estimate)
            if chat.last_answer is not None:
                key = _answer_key(chain, chat.text[: chat.answer_start], chat.last_answer)
                answer = key, estimate * chat.answer_end // len(chat.text)
        elif ANY_TOKEN_IDS.match(body.fields.get("prompt", b"")):
            chain, pieces = _seed("ids", body, model), _cut_ids(_ids(body), estimate)
        else:
            text = written_out(body.get("prompt"))
            chain, pieces = _seed("text", body, model), _cut_text(text, estimate)
    except (UnicodeEncodeError, TooManyFragments):
        return None  # Half a surrogate pair is the former, and no tokenizer accepts that either.
    keys, end_tokens = [], []
    for piece, end in pieces:
        chain.update(piece)
        keys.append(_key(chain))
        end_tokens.append(end)
    if keys and answer:
        place = bisect_right(end_tokens, answer[1])
        keys.insert(place, answer[0])
        end_tokens.insert(place, answer[1])
    return PrefixKeys(keys, end_tokens, estimate) if keys else None


def answer_keys(
    route: Route, body: Body, model: str, prompt: PrefixKeys, text: str, ids: Sequence[int]
) -> list[int]:
    """The keys of the answer to a request that has the keys `prompt`. `ids` may be empty."""
    if route is not COMPLETIONS:
        return [_answer_key(_seed("chat", body, model), Chat(route, body).text, text)]
    if ANY_TOKEN_IDS.match(body.fields.get("prompt", b"")):
        body = body.edited(prompt=Raw(b"[%s]" % b",".join([_ids(body), *(b"%d" % n for n in ids)])))
    else:
        body = body.edited(prompt=written_out(body.get("prompt")).decode() + text)
    whole = prefix_keys(route, body, model, Demand(estimate_prompt_tokens(body), ""))
    last_first = reversed(whole.keys[-_MAX_ANSWER_KEYS:] if whole else [])
    return list(takewhile(lambda key: key not in prompt.keys, last_first))


def piece_ends(tokens: int) -> Sequence[int]:
    """The token positions at which a prompt of this length is cut.

    Cuts are spaced 64 tokens apart, then 128, 256 and so on. Each spacing has eight cuts counted
    from the prompt's start, and eight from its end. A key depends only on where its piece ends. So
    a later prompt finds any shared prefix to within an eighth of its length, and a chat's next turn
    finds the previous one to within a quarter of the new tokens.
    """
    return _piece_ends(min(tokens, _MAX_TOKENS) // _MIN_PIECE_TOKENS * _MIN_PIECE_TOKENS)


@lru_cache(maxsize=1024)
def _piece_ends(last: int) -> Sequence[int]:
    cuts: set[int] = set()
    spacing = _MIN_PIECE_TOKENS
    while spacing == _MIN_PIECE_TOKENS or _CUTS_PER_SPACING * spacing <= last:
        spaced = range(spacing, last + 1, spacing)
        cuts.update(spaced[: 2 * _CUTS_PER_SPACING], spaced[-_CUTS_PER_SPACING:])
        spacing *= 2
    return tuple(sorted(cuts))


def _seed(kind: str, body: Body, model: str) -> "hashlib._Hash":
    settings = {name: body.get(name) for name in _SETTINGS if name in body.fields}
    hides_tools = body.get("tool_choice") in ("none", {"type": "none"})
    return hashlib.sha256(canonical([kind, model, hides_tools, settings]).encode())


def _key(chain: "hashlib._Hash") -> int:
    return int.from_bytes(chain.digest()[:8]) >> 1


def _answer_key(seed: "hashlib._Hash", before: bytes, answer: str) -> int:
    chain = seed.copy()
    chain.update(before)
    chain.update(b"\0answer\0" + answer.strip().encode())
    return _key(chain)


def _spans(tokens: int) -> Iterator[tuple[int, int]]:
    return pairwise((0, *piece_ends(tokens)))


def _ids(body: Body) -> bytes:
    """A prompt's token ids, with nothing but commas between them."""
    return bytes(body.fields["prompt"]).translate(None, b"[] \t\r\n")


def _cut_ids(prompt: bytes, estimate: int) -> Iterator[tuple[bytes, int]]:
    """Yield each piece of a prompt of token ids, with the token at which it ends."""
    ids = prompt.split(b",", _MAX_TOKENS)
    for start, end in _spans(min(len(ids), estimate)):
        yield b",".join(ids[start:end]) + b",", end


def _cut_text(text: bytes, estimate: int) -> Iterator[tuple[bytes, int]]:
    """Yield each piece of a text, with its end scaled to the `estimate` of the prompt's tokens."""
    for start, end in _spans(len(text) // BYTES_PER_TOKEN):
        piece = text[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN]
        yield piece, estimate * end * BYTES_PER_TOKEN // len(text)
