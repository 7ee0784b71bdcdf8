"""Hashes a prompt's prefixes without tokenizing it, to find the engines that have them cached.

The prompt is written out roughly as a chat template would render it, and cut into *pieces* at fixed
distances from its start. A piece's *key* is a hash of everything up to the piece's end. So prompts
that begin alike share their first keys, whatever their lengths and whichever gateway computes them.

An engine also caches the answer that it writes, and the next turn finds that by its *answer keys*.
For a completion, those are the keys of the prompt with the answer appended. A chat's client may
send an answer back in many forms, with or without its reasoning and with its tool calls spelled
anew. So there, one more key stands for the last answer: a hash of the conversation before it, and
of the answer's visible text.

Keys only steer requests. vLLM decides from the real tokens what an engine reuses.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from kvrelay_core.engine_config import PrefixKeys
from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.media import payload_bytes
from kvrelay_sidecar.api.prompt import BYTES_PER_TOKEN, truncates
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


_Kind = Literal["chat", "ids", "text"]


@dataclass(frozen=True, slots=True)
class KeyedPrompt:
    """A prompt's keys, and what it takes to key its answer without reading the prompt again."""

    prefix: PrefixKeys
    _kind: _Kind
    _chain: "hashlib._Hash"
    """It has been fed the prompt up to its last cut."""
    _last_cut: int
    _rest: bytes
    """The prompt after that cut: text, or token ids with commas between them."""

    def answer_keys(self, text: str, ids: Sequence[int]) -> list[int]:
        """`ids` are needed only for a prompt of token ids, whose answer has no keys without."""
        if self._kind == "chat":
            return [_answer_key(self._chain, self._rest, text)]
        if self._kind == "ids":
            rest = [*filter(None, self._rest.split(b",")), *(b"%d" % n for n in ids)]
            pieces = _cut_ids(rest, self._last_cut)
        else:
            pieces = _cut_text(self._rest + text.encode(), self._last_cut)
        keys, _ = _hash(self._chain.copy(), pieces)
        return keys[-_MAX_ANSWER_KEYS:]


def key_prompt(route: Route, body: Body, model: str, demand: Demand) -> KeyedPrompt | None:
    """The prompt's keys, or None if it is shorter than one piece or its start is uncertain.

    The start is uncertain if, for example, the engine may truncate the prompt.
    """
    if demand.prompt_tokens < _MIN_PIECE_TOKENS or demand.local_reason not in _KEYED_REASONS:
        return None
    is_large = body.size > _MAX_TEXT_BYTES
    payloads = payload_bytes(body) if is_large and demand.has_media else 0
    if body.size - payloads > _MAX_TEXT_BYTES or truncates(body):
        return None
    estimate = demand.prompt_tokens
    try:
        if route is not COMPLETIONS:
            chat = Chat(route, body)
            return _key_text("chat", _seed("chat", body, model), chat.text, estimate, chat)
        if ANY_TOKEN_IDS.match(body.fields.get("prompt", b"")):
            return _key_ids(_seed("ids", body, model), bytes(body.fields["prompt"]), estimate)
        text = written_out(body.get("prompt"))
        return _key_text("text", _seed("text", body, model), text, estimate)
    except (UnicodeEncodeError, TooManyFragments):
        return None  # Half a surrogate pair cannot be encoded, and no tokenizer accepts it either.


def _key_ids(chain: "hashlib._Hash", prompt: bytes, estimate: int) -> KeyedPrompt | None:
    ids = prompt.translate(None, b"[] \t\r\n").split(b",", _MAX_TOKENS)
    keys, cuts = _hash(chain, _cut_ids(ids[:estimate]))
    if not keys:
        return None
    rest = b",".join(ids[cuts[-1] :])
    return KeyedPrompt(PrefixKeys(keys, cuts, estimate), "ids", chain, cuts[-1], rest)


def _key_text(
    kind: _Kind, seed: "hashlib._Hash", text: bytes, estimate: int, chat: Chat | None = None
) -> KeyedPrompt | None:
    """The pieces' ends are scaled to the `estimate` of the prompt's tokens."""
    keys, cuts = _hash(chain := seed.copy(), _cut_text(text))
    if not keys:
        return None
    ends = [estimate * cut * BYTES_PER_TOKEN // len(text) for cut in cuts]
    if chat and chat.last_answer is not None:
        place = bisect_right(ends, end := estimate * chat.answer_end // len(text))
        keys.insert(place, _answer_key(seed, text[: chat.answer_start], chat.last_answer))
        ends.insert(place, end)
    rest = text[cuts[-1] * BYTES_PER_TOKEN :]
    return KeyedPrompt(PrefixKeys(keys, ends, estimate), kind, chain, cuts[-1], rest)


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


def _seed(kind: _Kind, body: Body, model: str) -> "hashlib._Hash":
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


def _hash(
    chain: "hashlib._Hash", pieces: Iterable[tuple[bytes, int]]
) -> tuple[list[int], list[int]]:
    """Feed the pieces to `chain`, and return their keys and their ends."""
    keys, ends = [], []
    for piece, end in pieces:
        chain.update(piece)
        keys.append(_key(chain))
        ends.append(end)
    return keys, ends


def _spans(offset: int, tokens: int) -> Iterator[tuple[int, int]]:
    """The pieces of the `tokens` that follow a cut at `offset`, counted from that cut."""
    ends = piece_ends(offset + tokens)
    return pairwise((0, *(end - offset for end in ends[bisect_right(ends, offset) :])))


def _cut_ids(ids: list[bytes], offset: int = 0) -> Iterator[tuple[bytes, int]]:
    """Yield each piece of the token ids that follow `offset`, with the token at which it ends."""
    for start, end in _spans(offset, len(ids)):
        yield b",".join(ids[start:end]) + b",", offset + end


def _cut_text(text: bytes, offset: int = 0) -> Iterator[tuple[bytes, int]]:
    """The same for a text, of which every `BYTES_PER_TOKEN` bytes count as a token."""
    for start, end in _spans(offset, len(text) // BYTES_PER_TOKEN):
        yield text[start * BYTES_PER_TOKEN : end * BYTES_PER_TOKEN], offset + end
