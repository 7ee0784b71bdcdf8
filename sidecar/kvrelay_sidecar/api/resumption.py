"""Makes a second engine's stream read as the rest of the first's.

The new engine's prompt is the old prompt plus the tokens already generated. It knows nothing of
the text before it, so it cannot see a stop string that spans the seam. It is therefore told to
hold nothing back, and the holding and the matching are done here, by vLLM's rules.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Self

import msgspec

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.output import output_limit
from kvrelay_sidecar.api.routes import CHAT, COMPLETIONS
from kvrelay_sidecar.api.token_text import Detokenize, find_seam, split_by_token
from kvrelay_sidecar.api.transcript import Inexact, Json, Transcript, is_opening

# The ids are of a prompt that these have already shaped.
_APPLIED_FIELDS = ("truncate_prompt_tokens", "truncation_side", "suffix")


@dataclass(frozen=True, slots=True)
class _Stop:
    string: str
    start: int
    """Where it begins, from the start of the transcript's tail."""
    tokens: int
    """How many of the event's tokens it takes to complete it."""

    @property
    def end(self) -> int:
        return self.start + len(self.string)


class Resumption:
    def __init__(self, transcript: Transcript, detokenize: Detokenize) -> None:
        self.over = False
        """Whether the stream has ended here, while the engine would go on."""
        self._transcript = transcript
        self._detokenize = detokenize
        body = transcript.body
        self._stops = transcript.stops
        self._shows_stop = body.flag("include_stop_str_in_output")
        self._hold = 0 if self._shows_stop else transcript.longest_stop - 1
        self._min_tokens = body.integer("min_tokens") or 0
        self._held = ""

    @classmethod
    async def of(cls, transcript: Transcript, detokenize: Detokenize) -> Self:
        """Take the transcript back to the last point from which an engine can start."""
        resumption = cls(transcript, detokenize)
        seam = await find_seam(
            detokenize, transcript.prompt, transcript.tokens, transcript.tail, resumption._hold
        )
        transcript.owed[:0] = transcript.tokens[seam.kept :]
        del transcript.tokens[seam.kept :]
        resumption._held = seam.held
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
        """One of the new engine's events, as the client must see it."""
        payload = events.payload_of(event)
        if payload is None or events.is_error(event):
            return event
        fields: Json = msgspec.json.decode(payload) | self._transcript.head
        if not fields["choices"]:
            self._transcript.usage_sent = True
        elif is_opening(fields["choices"][0]) or not await self._rewrite(fields["choices"][0]):
            return b""
        if fields.get("usage"):
            self._restate(fields["usage"])
        return events.encode_event(fields) + (self._transcript.ending() if self.over else b"")

    async def _rewrite(self, choice: Json) -> bool:
        """Edit the choice, and say whether it tells the client anything new."""
        transcript = self._transcript
        ids: list[int] = choice["token_ids"]
        text = transcript.text_of(choice)
        stopped_by_token = choice["finish_reason"] == "stop" and not isinstance(
            choice.get("stop_reason"), str
        )
        if stopped_by_token and self._stops and not self._shows_stop:
            # The flag that turns holding off also makes the engine spell its stop token.
            text = "".join((await self._pieces(ids, text))[:-1])

        unsent = self._held + text
        if stop := await self._find_stop(ids, text):
            cut = stop.end if self._shows_stop else stop.start
            ids, unsent = ids[: stop.tokens], unsent[: cut - len(transcript.tail)]
            self.over = choice["finish_reason"] is None
            choice.update(finish_reason="stop", stop_reason=stop.string)

        repeated = self._repay(ids)
        transcript.finished = choice["finish_reason"] is not None
        ready = len(unsent) if transcript.finished else max(len(unsent) - self._hold, 0)
        text, self._held = unsent[:ready], unsent[ready:]
        transcript.tokens.extend(ids)
        transcript.add_text(text)

        self._keep_tokens(choice, slice(repeated, len(ids)))
        if transcript.route is COMPLETIONS:
            choice.update(text=text, prompt_token_ids=None)
        else:
            choice["delta"]["content"] = text
        return repeated < len(ids) or bool(text) or transcript.finished

    async def _pieces(self, ids: list[int], text: str) -> list[str]:
        before = self._transcript.prompt + self._transcript.tokens
        return await split_by_token(self._detokenize, before, ids, text)

    async def _find_stop(self, ids: list[int], text: str) -> _Stop | None:
        """The stop string that ends the output within this event, as if its tokens came singly."""
        before = self._transcript.tail + self._held
        if not self._first_stop(before, text, len(ids)):
            return None
        for count, piece in enumerate(await self._pieces(ids, text), start=1):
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

    def _repay(self, ids: list[int]) -> int:
        """How many of these tokens the client already has."""
        transcript = self._transcript
        count = min(len(transcript.owed), len(ids))
        if ids[:count] == transcript.owed[:count]:
            del transcript.owed[:count]
            return count
        logprobs = transcript.body.get("logprobs")
        if transcript.shows_ids or (logprobs is not None and logprobs is not False):
            raise Inexact("sampling other tokens than those already shown")
        transcript.owed.clear()
        return 0

    def _keep_tokens(self, choice: Json, kept: slice) -> None:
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

    def _restate(self, usage: Json) -> None:
        usage.update(self._transcript.usage())
        # The engine's prompt also has the earlier output, which is no part of the client's.
        details = usage.get("prompt_tokens_details") or {}
        uncounted = usage["prompt_tokens"]
        for name in ("cached_tokens", "created_cache_tokens"):
            if details.get(name):
                details[name] = min(details[name], uncounted)
                uncounted -= details[name]
