"""Continues a stream on a second engine, so that the client sees one unbroken stream.

The new engine's prompt is the old prompt plus the tokens already generated. That engine does not
look for stop strings in its prompt, so it would miss one that began before the break. It is
therefore told to send all text at once. This module then does what vLLM would have done: it holds
back text that may begin a stop string, and ends the stream at a complete one.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import msgspec

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.output import output_limit
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS
from kvrelay_sidecar.api.token_text import Detokenize, find_resume_point, split_by_token
from kvrelay_sidecar.api.transcript import Inexact, Json, Transcript, is_opening

_APPLIED_FIELDS = ("truncate_prompt_tokens", "truncation_side", "suffix")
"""The prompt's token ids already reflect these fields, so they must not be applied again."""


@dataclass(frozen=True, slots=True)
class _Stop:
    """A stop string that was found in the output."""

    string: str
    start: int
    """Its position, in characters from the start of the transcript's `tail`."""
    tokens: int
    """How many of the event's tokens it takes to complete it."""

    @property
    def end(self) -> int:
        return self.start + len(self.string)


class Resumption:
    """Writes the request for the new engine, and rewrites that engine's events."""

    def __init__(self, transcript: Transcript, detokenize: Detokenize) -> None:
        self.over = False
        """Whether a stop string has ended the stream here, although the engine is still going."""
        self._transcript = transcript
        self._detokenize = detokenize
        body = transcript.body
        self._stops = transcript.stops
        self._shows_stop = body.flag("include_stop_str_in_output")
        self._holdback = 0 if self._shows_stop else transcript.longest_stop - 1
        """How many characters vLLM holds back in case they begin a stop string."""
        self._min_tokens = body.integer("min_tokens") or 0
        self._held = ""
        """The text that has been generated but, for that reason, not yet sent."""

    @classmethod
    async def of(cls, transcript: Transcript, detokenize: Detokenize) -> Self:
        """Roll the transcript back to the last token after which an engine can resume."""
        resumption = cls(transcript, detokenize)
        point = await find_resume_point(
            detokenize, transcript.prompt, transcript.tokens, transcript.tail, resumption._holdback
        )
        transcript.pending_tokens[:0] = transcript.tokens[point.kept :]
        del transcript.tokens[point.kept :]
        resumption._held = point.held
        return resumption

    def request(self) -> Body:
        transcript = self._transcript
        done = len(transcript.tokens)
        ids = [*transcript.prompt, *transcript.tokens]
        body = transcript.request().edited(
            drop=(*_APPLIED_FIELDS, "max_completion_tokens"),
            min_tokens=max(self._min_tokens - done, 0),
            include_stop_str_in_output=self._shows_stop or bool(self._stops),
        )
        if (limit := output_limit(transcript.route, transcript.body)) is not None:
            body = body.edited(max_tokens=limit - done)
        if transcript.route is CHAT:
            return body.edited(kv_transfer_params={"prompt_token_ids": ids})
        return body.edited(prompt=ids)

    async def rewrite(self, event: bytes) -> bytes:
        """One of the new engine's events as the client must see it, or b"" to leave it out."""
        payload = events.payload_of(event)
        if payload is None or events.is_error(event):
            return event
        fields: Json = msgspec.json.decode(payload) | self._transcript.head
        if not fields["choices"]:
            self._transcript.usage_sent = True
        elif is_opening(fields["choices"][0]) or not await self._rewrite_choice(
            fields["choices"][0]
        ):
            return b""
        if fields.get("usage"):
            self._correct_usage(fields["usage"])
        return events.encode_event(fields) + (self._transcript.ending() if self.over else b"")

    async def _rewrite_choice(self, choice: Json) -> bool:
        """Edit the choice, and say whether it tells the client anything new."""
        transcript = self._transcript
        ids: list[int] = choice["token_ids"]
        text = transcript.text_of(choice)
        stopped_by_token = choice["finish_reason"] == "stop" and not isinstance(
            choice.get("stop_reason"), str
        )
        if stopped_by_token and self._stops and not self._shows_stop:
            # include_stop_str_in_output also makes the engine send its stop token's text.
            text = "".join((await self._token_texts(ids, text))[:-1])

        unsent = self._held + text
        if stop := await self._find_stop(ids, text):
            cut = stop.end if self._shows_stop else stop.start
            ids, unsent = ids[: stop.tokens], unsent[: cut - len(transcript.tail)]
            self.over = choice["finish_reason"] is None
            choice.update(finish_reason="stop", stop_reason=stop.string)

        repeated = self._match_pending(ids)
        transcript.finished = choice["finish_reason"] is not None
        ready = len(unsent) if transcript.finished else max(len(unsent) - self._holdback, 0)
        text, self._held = unsent[:ready], unsent[ready:]
        transcript.tokens.extend(ids)
        transcript.add_text(text)
        transcript.ends_in_text = bool(text)

        self._keep_tokens(choice, slice(repeated, len(ids)))
        if transcript.route is COMPLETIONS:
            choice.update(text=text, prompt_token_ids=None)
        else:
            choice["delta"]["content"] = text
        return repeated < len(ids) or bool(text) or transcript.finished

    async def _token_texts(self, ids: list[int], text: str) -> list[str]:
        before = self._transcript.prompt + self._transcript.tokens
        return await split_by_token(self._detokenize, before, ids, text)

    async def _find_stop(self, ids: list[int], text: str) -> _Stop | None:
        """The stop string that ends the output in this event, checked token by token."""
        before = self._transcript.tail + self._held
        if not self._first_stop(before, text, len(ids)):
            return None
        for count, piece in enumerate(await self._token_texts(ids, text), start=1):
            stop = self._first_stop(before, piece, count)
            if stop and len(self._transcript.tokens) + count > self._min_tokens:
                return stop
            before += piece
        return None

    def _first_stop(self, before: str, new: str, tokens: int) -> _Stop | None:
        """The stop string that the new text completes first. A tie goes to the first listed."""
        text = before + new
        found = (
            _Stop(string, text.find(string, max(len(before) - len(string) + 1, 0)), tokens)
            for string in self._stops
        )
        return min((stop for stop in found if stop.start >= 0), key=lambda s: s.end, default=None)

    def _match_pending(self, ids: list[int]) -> int:
        """Count the leading `ids` that repeat tokens which the client has already been sent.

        The new engine may sample other tokens instead. That is harmless unless the client saw the
        old tokens' ids or log-probabilities, since their text was never sent.
        """
        transcript = self._transcript
        count = min(len(transcript.pending_tokens), len(ids))
        if ids[:count] == transcript.pending_tokens[:count]:
            del transcript.pending_tokens[:count]
            return count
        logprobs = transcript.body.get("logprobs")
        if transcript.shows_ids or (logprobs is not None and logprobs is not False):
            raise Inexact("sampling other tokens than those already shown")
        transcript.pending_tokens.clear()
        return 0

    def _keep_tokens(self, choice: Json, kept: slice) -> None:
        """Cut the choice's ids and log-probabilities down to the `kept` tokens."""
        transcript = self._transcript
        choice["token_ids"] = choice["token_ids"][kept] if transcript.shows_ids else None
        if not (logprobs := choice.get("logprobs")):
            return
        logprobs.update(
            {name: per_token[kept] for name, per_token in logprobs.items() if per_token}
        )
        if transcript.route is COMPLETIONS:
            lengths = map(len, logprobs["tokens"])
            *offsets, end = accumulate(lengths, initial=transcript.next_text_offset)
            logprobs["text_offset"], transcript.next_text_offset = offsets, end

    def _correct_usage(self, usage: Json) -> None:
        usage.update(self._transcript.usage())
        # The new engine's prompt includes earlier output, which must not count as cached prompt.
        details = usage.get("prompt_tokens_details") or {}
        uncounted = usage["prompt_tokens"]
        for name in ("cached_tokens", "created_cache_tokens"):
            if details.get(name):
                details[name] = min(details[name], uncounted)
                uncounted -= details[name]
