"""What a request's prompt holds and roughly how long it is, found without decoding it."""

import re
from collections.abc import Sequence
from itertools import takewhile

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import ANY_TOKEN_IDS, Body
from kvrelay_sidecar.api.media import TYPICAL_TOKENS, payload_bytes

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


def estimate_prompt_tokens(body: Body, modalities: Sequence[str] = ()) -> tuple[int, int]:
    """The tokens of its text, and those of its media, which has these `modalities`."""
    prompt = body.fields.get("prompt", b"")
    if ANY_TOKEN_IDS.match(prompt):
        text, media = bytes(prompt).count(b",") + 1, 0
    else:
        size = sum(len(body.fields.get(name, b"")) for name in _PROMPT_FIELDS)
        text = (size - (payload_bytes(body) if modalities else 0)) // BYTES_PER_TOKEN + 1
        media = sum(TYPICAL_TOKENS.get(modality, 0) for modality in modalities)
    limit = body.integer("truncate_prompt_tokens") or 0
    return (min(text, limit), min(media, max(limit - text, 0))) if limit > 0 else (text, media)


def truncates(body: Body) -> bool:
    """Whether the request lets the engine cut the prompt to fit."""
    return body.integer("truncate_prompt_tokens") is not None or body.text("truncation") == "auto"
