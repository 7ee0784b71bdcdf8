"""What two engines must agree on before one uses the other's KV."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec


@dataclass(frozen=True, slots=True)
class Prompt:
    """The whole prompt as the client sent it, whatever part of it a transfer covers."""

    tokens: int
    """The prompt's length. A transfer ends at an `end_token` of its own, which is at most this."""
    digest: bytes
    """Covers the whole prompt. Equal prompts have equal prefixes, so it holds for any end."""

    @classmethod
    def of(
        cls,
        token_ids: Sequence[int],
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        media: Sequence[str] = (),
    ) -> Self:
        identity = msgspec.msgpack.encode([token_ids, adapter, cache_salt, media])
        return cls(len(token_ids), hashlib.sha256(identity).digest())
