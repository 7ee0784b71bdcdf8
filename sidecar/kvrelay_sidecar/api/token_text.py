"""Works out which text belongs to which tokens, with an engine's /detokenize as the tokenizer.

That route shows special tokens, which streams leave out, and nothing says which tokens are
special. So each question is tried first with every token, then without those that look like
markup, and an answer counts only if it agrees with what the engine really sent.
"""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvrelay_sidecar.api.transcript import Inexact

Detokenize = Callable[[Sequence[int]], Awaitable[str]]

_HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_MARKUP = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_MAX_TOKENS_PER_CHARACTER = 4
_CONTEXT_TOKENS = 8
_CHECKED_CHARACTERS = 12
_MAX_ROLLBACK = 16


@dataclass(frozen=True, slots=True)
class Seam:
    """Where a stream can be taken up again."""

    kept: int
    """The output tokens that stand. Those after them end in the middle of a character."""
    held: str
    """The text of the kept tokens that the engine held back in case it began a stop string."""


async def find_seam(
    detokenize: Detokenize, prompt: Sequence[int], tokens: Sequence[int], sent: str, hold: int
) -> Seam:
    """Once an engine has sent any text, it is always exactly `hold` characters behind."""
    if not sent:
        return Seam(0, "")
    reach = (hold + _CHECKED_CHARACTERS) * _MAX_TOKENS_PER_CHARACTER + _MAX_ROLLBACK
    async for skipped in _guesses(detokenize, tokens[-reach:]):
        for kept in range(len(tokens), max(len(tokens) - _MAX_ROLLBACK, 0), -1):
            shown = [token for token in tokens[:kept] if token not in skipped]
            text = await detokenize([*prompt[-_CONTEXT_TOKENS:], *shown][-reach:])
            if text.endswith(_HALF_A_CHARACTER):
                continue
            behind = max(len(text) - hold, 0)
            if text[:behind].endswith(sent[-_CHECKED_CHARACTERS:]):
                return Seam(kept, text[behind:])
            break
    raise Inexact("text that does not match its tokens")


async def split_by_token(
    detokenize: Detokenize, before: Sequence[int], tokens: Sequence[int], text: str
) -> list[str]:
    """Each token's share of an event's text, which a stop string may have cut short."""
    if len(tokens) == 1:
        return [text]
    context = list(before[-_CONTEXT_TOKENS:])
    async for skipped in _guesses(detokenize, [*context, *tokens]):
        spelled = []
        for count in range(len(tokens) + 1):
            shown = [token for token in [*context, *tokens[:count]] if token not in skipped]
            spelled.append((await detokenize(shown) if shown else "").rstrip(_HALF_A_CHARACTER))
        start = len(spelled[0])
        if spelled[-1][start:].startswith(text):
            return [text[len(a) - start : len(b) - start] for a, b in pairwise(spelled)]
    raise Inexact("text that does not match its tokens")


async def _guesses(detokenize: Detokenize, tokens: Sequence[int]) -> AsyncIterator[set[int]]:
    """The sets of these tokens that the stream may have left out."""
    yield set()
    yield {token for token in set(tokens) if _MARKUP.fullmatch(await detokenize([token]))}
