"""The latencies that an operator asks for, and the text in which some models get their own."""

from dataclasses import dataclass, replace
from typing import Self

from kvrelay_core.timing import parse_seconds

MAX_SECONDS = 86_400
MAX_TEXT = 8192

Override = dict[str, float]
"""New values for some fields of `Objectives`."""


@dataclass(frozen=True, slots=True)
class Objectives:
    """In seconds. 0 stands for no objective."""

    first_token: float = 0.0
    token_gap: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.first_token or self.token_gap)

    def overridden(self, override: Override) -> Self:
        return replace(self, **override)


def parse_overrides(text: str) -> dict[str, Override]:
    """Read `MODEL=FIRST_TOKEN/TOKEN_GAP,...`, in which a time that is left out is not overridden.

    Raises ValueError, with a message that names the entry.
    """
    if len(text) > MAX_TEXT:
        raise ValueError(f"it may have at most {MAX_TEXT} characters")
    overrides: dict[str, Override] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        model, _, times = map(str.strip, entry.rpartition("="))
        if not model or times.count("/") != 1:
            raise ValueError(
                f"{entry[:80]!r} is not MODEL=FIRST_TOKEN/TOKEN_GAP, like chat=2s/50ms"
            )
        if model in overrides:
            raise ValueError(f"{model[:80]!r} is named twice")
        named = zip(("first_token", "token_gap"), map(str.strip, times.split("/")), strict=True)
        overrides[model] = {name: parse_seconds(time) for name, time in named if time}
        if max(overrides[model].values(), default=0) > MAX_SECONDS:
            raise ValueError(f"{entry[:80]!r} has a time of over {MAX_SECONDS} s")
    return overrides
