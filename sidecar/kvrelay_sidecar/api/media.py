"""The images, audio, video and files in a request, found without decoding it."""

import re
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import Body

TYPICAL_TOKENS = {"image": 1024, "audio": 512, "video": 4096}
"""What one item counts for until an engine has read it. Its size in bytes says nothing of that,
and a URL has none. These shape the prefix keys, so all gateways must use the same."""

_MAX_ITEMS = 1024
"""No context holds more, so no more are counted."""
_PART = re.compile(
    # OpenAI's parts have one of these keys, with or without a type. Anthropic's have only a type.
    rb'"(?:(image|audio|video)_(?:url|embeds|pil)|input_(audio)|prompt_embeds)"\s*:'
    rb'|"type"\s*:\s*"(?:(image)|input_file|document)"'
)
"""A part that is not text. If it is an item of media, a group has its modality."""
_PAYLOAD_KEY = re.compile(
    rb'"(?:url|data|file_data|(?:image|audio|video|prompt)_(?:url|embeds))"\s*:\s*(?=["{])'
)
_PAYLOAD = re.compile(rb'"[^"]*+"|\{(?:[^{}"]++|"[^"]*+"){0,256}+\}')
_WINDOW_BYTES, _OVERLAP_BYTES = 1 << 20, 256


class Media(msgspec.Struct, frozen=True):
    """The parts of a chat that are not text."""

    parts: int = 0
    tokens: int = 0
    """The sum of `TYPICAL_TOKENS` over the images, audio and videos."""
    has_opaque_part: bool = False
    """Whether any part is none of those, but a file or prompt embeddings."""


NO_MEDIA = Media()


def find_media(body: Body) -> Media:
    found = (part for raw in _chat_fields(body) for part in _find_all(_PART, raw))
    parts = list(islice(found, _MAX_ITEMS))
    modalities = [part[part.lastindex].decode() for part in parts if part.lastindex]
    tokens = sum(TYPICAL_TOKENS[modality] for modality in modalities)
    return Media(len(parts), tokens, has_opaque_part=len(modalities) < len(parts))


def payload_bytes(body: Body) -> int:
    """The size of the data and the addresses in the parts that are not text."""
    size = 0
    for raw in _chat_fields(body):
        position = 0
        while key := _search(_PAYLOAD_KEY, raw, position):
            payload = _PAYLOAD.match(raw, key.end())
            position = (payload or key).end()
            size += position - key.start()
    return size


def _chat_fields(body: Body) -> list[Raw]:
    return [body.fields[name] for name in ("messages", "input") if name in body.fields]


def _find_all(pattern: re.Pattern[bytes], data: Raw) -> Iterator[re.Match[bytes]]:
    position = 0
    while found := _search(pattern, data, position):
        position = found.end()
        yield found


def _search(pattern: re.Pattern[bytes], data: Raw, start: int) -> re.Match[bytes] | None:
    """Find a short match a window at a time, since no other thread can run during a search."""
    for position in range(start, len(data), _WINDOW_BYTES):
        if found := pattern.search(data, position, position + _WINDOW_BYTES + _OVERLAP_BYTES):
            return found
    return None
