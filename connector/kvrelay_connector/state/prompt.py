"""What two engines must agree on before one uses the other's KV."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    """How many are transferred: all, or all but the last for a model that cannot rewind."""
    digest: bytes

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
