"""What a request's prompt holds and roughly how long it is, found without decoding it."""

import re
from itertools import takewhile

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.media import NO_MEDIA, Media, payload_bytes

MAX_PROMPTS = 1024
"""vLLM's default limit on a list of prompts."""
BYTES_PER_TOKEN = 4

_PROMPT_FIELDS = ("prompt", "messages", "input", "instructions", "system", "tools", "documents")
_TOKEN_IDS = re.compile(rb"\[\s{0,256}+\d")
_LIST = re.compile(rb"\[")
_TEXT = re.compile(rb'"[^"]')
_LIST_HEAD = msgspec.defstruct(
    "ListHead", [(f"item{n}", Raw, Raw()) for n in range(MAX_PROMPTS + 1)], array_like=True
)
"""The first items of a list. Decoding into this skips the rest, which list[Raw] would build."""


def prompts(body: Body) -> list[Raw]:
    """The items of a list of prompts, at most `MAX_PROMPTS` + 1. A single prompt gives none."""
    prompt = body.fields.get("prompt", b"")
    if not _LIST.match(prompt) or _TOKEN_IDS.match(prompt):
        return []
    try:
        head = msgspec.json.decode(prompt, type=_LIST_HEAD)
    except msgspec.DecodeError:
        return []
    return list(takewhile(len, msgspec.structs.astuple(head)))


def are_alike(items: list[Raw]) -> bool:
    """Whether all are texts or all are token ids, and none is empty."""
    return any(all(map(kind.match, items)) for kind in (_TEXT, _TOKEN_IDS))


def estimate_prompt_tokens(body: Body, media: Media = NO_MEDIA) -> tuple[int, int]:
    """The tokens of the prompt's text, and those of its `media`, after any truncation."""
    prompt = body.fields.get("prompt", b"")
    if ANY_TOKEN_IDS.match(prompt):
        text_tokens, media_tokens = bytes(prompt).count(b",") + 1, 0
    else:
        size = sum(len(body.fields.get(name, b"")) for name in _PROMPT_FIELDS)
        size -= payload_bytes(body) if media.parts else 0
        text_tokens, media_tokens = size // BYTES_PER_TOKEN + 1, media.tokens
    if (limit := body.integer("truncate_prompt_tokens") or 0) > 0:
        text_tokens = min(text_tokens, limit)
        media_tokens = min(media_tokens, limit - text_tokens)
    return text_tokens, media_tokens


def truncates(body: Body) -> bool:
    """Whether the request lets the engine cut the prompt to fit."""
    return body.integer("truncate_prompt_tokens") is not None or body.text("truncation") == "auto"
