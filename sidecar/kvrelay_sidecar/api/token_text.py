"""Works out which text belongs to which tokens, using an engine's /detokenize as the tokenizer.

That route shows special tokens, which streams leave out, and nothing says which tokens are special.
So each function tries two guesses: that no token is special, and that the tokens which look like
markup are. It accepts a result only if that agrees with the text that the engine really sent.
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
class ResumePoint:
    """Where in its output a broken stream can be continued."""

    kept: int
    """How many output tokens are kept. Any later ones end in the middle of a character."""
    held: str
    """The text of the kept tokens that the engine held back in case it began a stop string."""


async def find_resume_point(
    detokenize: Detokenize, prompt: Sequence[int], tokens: Sequence[int], sent: str, holdback: int
) -> ResumePoint:
    """Find the last token that completes a character, and the text held back at that point.

    `sent` is the end of the text that the client has. Once an engine has sent any text, it is
    always exactly `holdback` characters behind what it has generated.
    """
    if not sent:
        return ResumePoint(0, "")
    window = (holdback + _CHECKED_CHARACTERS) * _MAX_TOKENS_PER_CHARACTER + _MAX_ROLLBACK
    async for skipped in _special_token_guesses(detokenize, tokens[-window:]):
        for kept in range(len(tokens), max(len(tokens) - _MAX_ROLLBACK, 0), -1):
            shown = [token for token in tokens[:kept] if token not in skipped]
            text = await detokenize([*prompt[-_CONTEXT_TOKENS:], *shown][-window:])
            if text.endswith(_HALF_A_CHARACTER):
                continue
            sent_length = max(len(text) - holdback, 0)
            if text[:sent_length].endswith(sent[-_CHECKED_CHARACTERS:]):
                return ResumePoint(kept, text[sent_length:])
            break
    raise Inexact("text that does not match its tokens")


async def split_by_token(
    detokenize: Detokenize, before: Sequence[int], tokens: Sequence[int], text: str
) -> list[str]:
    """Each token's share of an event's text, which a stop string may have cut short."""
    if len(tokens) == 1:
        return [text]
    context = list(before[-_CONTEXT_TOKENS:])
    async for skipped in _special_token_guesses(detokenize, [*context, *tokens]):
        texts = []
        for count in range(len(tokens) + 1):
            shown = [token for token in [*context, *tokens[:count]] if token not in skipped]
            texts.append((await detokenize(shown) if shown else "").rstrip(_HALF_A_CHARACTER))
        start = len(texts[0])
        if texts[-1][start:].startswith(text):
            return [text[len(a) - start : len(b) - start] for a, b in pairwise(texts)]
    raise Inexact("text that does not match its tokens")


async def _special_token_guesses(
    detokenize: Detokenize, tokens: Sequence[int]
) -> AsyncIterator[set[int]]:
    """Yield guesses at which of `tokens` are special, and so missing from the stream's text."""
    yield set()
    yield {token for token in set(tokens) if _MARKUP.fullmatch(await detokenize([token]))}
