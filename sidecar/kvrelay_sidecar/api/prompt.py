"""What a request's prompt holds and roughly how long it is, found without decoding it."""

import re
from itertools import takewhile

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body

MAX_PROMPTS = 1024
"""vLLM's default limit on a list of prompts."""
BYTES_PER_TOKEN = 4

_PROMPT_FIELDS = ("prompt", "messages", "input", "instructions", "system", "tools", "documents")
_TOKEN_IDS = re.compile(rb"\[\s{0,256}+\d")
_LIST = re.compile(rb"\[")
_TEXT = re.compile(rb'"[^"]')
_MEDIA = re.compile(
    rb'"(?:(?:image|audio|video)_(?:url|embeds|pil)|input_audio|prompt_embeds)"\s*:'
    rb'|"type"\s*:\s*"(?:image|input_image|input_file|document)"'
)
_PAYLOAD_KEY = re.compile(
    rb'"(?:url|data|file_data|(?:image|audio|video|prompt)_(?:url|embeds))"\s*:\s*(?=["{])'
)
_PAYLOAD = re.compile(rb'"[^"]*+"|\{(?:[^{}"]++|"[^"]*+"){0,256}+\}')
_WINDOW_BYTES, _OVERLAP_BYTES = 1 << 20, 256
_LIST_HEAD = msgspec.defstruct(
    "ListHead", [(f"item{n}", Raw, Raw()) for n in range(MAX_PROMPTS + 1)], array_like=True
)
"""The first items of a list. Decoding into this skips the rest, which list[Raw] would build."""


def has_media(body: Body) -> bool:
    return any(_search(_MEDIA, body.fields.get(name, b"")) for name in ("messages", "input"))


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


def estimate_prompt_tokens(body: Body) -> int:
    prompt = body.fields.get("prompt", b"")
    if ANY_TOKEN_IDS.match(prompt):
        estimate = bytes(prompt).count(b",") + 1
    else:
        size = sum(len(body.fields.get(name, b"")) for name in _PROMPT_FIELDS)
        estimate = (size - media_bytes(body)) // BYTES_PER_TOKEN + 1
    limit = body.integer("truncate_prompt_tokens") or 0
    return min(estimate, limit) if limit > 0 else estimate


def truncates(body: Body) -> bool:
    """Whether the request lets the engine cut the prompt to fit."""
    return body.integer("truncate_prompt_tokens") is not None or body.text("truncation") == "auto"


def media_bytes(body: Body) -> int:
    if not has_media(body):
        return 0
    size = 0
    for raw in (body.fields.get(name, b"") for name in ("messages", "input")):
        position = 0
        while key := _search(_PAYLOAD_KEY, raw, position):
            payload = _PAYLOAD.match(raw, key.end())
            position = (payload or key).end()
            size += position - key.start()
    return size


def _search(
    pattern: re.Pattern[bytes], data: Raw | bytes, start: int = 0
) -> re.Match[bytes] | None:
    """Find a short match a window at a time, since no other thread can run during a search."""
    for position in range(start, len(data), _WINDOW_BYTES):
        if found := pattern.search(data, position, position + _WINDOW_BYTES + _OVERLAP_BYTES):
            return found
    return None
