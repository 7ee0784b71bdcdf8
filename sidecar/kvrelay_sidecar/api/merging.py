"""A request with a list of prompts is run as one request per prompt.

This module merges their answers into the one that vLLM would have given for the list.
"""

from collections.abc import Sequence

import msgspec

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.transcript import Json

_COUNTS = ("prompt_tokens", "total_tokens", "completion_tokens")


def merge_bodies(bodies: Sequence[bytes]) -> bytes:
    parts: list[Json] = [msgspec.json.decode(body) for body in bodies]
    choices = [choice for part in parts for choice in part["choices"]]
    merged = parts[0] | {
        "choices": [choice | {"index": index} for index, choice in enumerate(choices)],
        # vLLM reports the cached tokens of the last prompt alone.
        "usage": parts[-1]["usage"] | _totals(parts),
    }
    if "metrics" in merged:
        merged["metrics"] = None
    return msgspec.json.encode(merged)


class StreamMerge:
    """Interleaves the prompts' streams, renumbering their choices and summing their usage."""

    def __init__(self, choices_per_prompt: int) -> None:
        self.failed = False
        self._choices_per_prompt = choices_per_prompt
        self._created: int | None = None
        self._first_prompt = 0
        self._usage_events: dict[int, Json] = {}
        """Each prompt's final usage event, held back until `ending` sums them."""

    def add(self, prompt: int, arrived: bytes) -> bytes:
        """Rewrite one prompt's events for the merged stream. An error event ends that stream."""
        merged = []
        for event in events.split_events(arrived):
            if self.failed:
                break
            if events.is_error(event):
                self.failed = True
                merged.append(event)
            elif payload := events.payload_of(event):
                merged.append(self._renumber(prompt, msgspec.json.decode(payload)))
        return b"".join(merged)

    def ending(self) -> bytes:
        if self.failed or not self._usage_events:
            return events.DONE
        # In a stream, vLLM reports the cached tokens of the first prompt to answer.
        fields = self._usage_events[self._first_prompt]
        fields["usage"] |= _totals(list(self._usage_events.values()))
        fields.pop("metrics", None)
        return events.encode_event(fields) + events.DONE

    def _renumber(self, prompt: int, fields: Json) -> bytes:
        if self._created is None:
            self._created, self._first_prompt = fields["created"], prompt
        fields["created"] = self._created
        if not fields["choices"]:
            self._usage_events[prompt] = fields
            return b""
        for choice in fields["choices"]:
            choice["index"] += prompt * self._choices_per_prompt
        return events.encode_event(fields)


def _totals(parts: Sequence[Json]) -> dict[str, int]:
    return {name: sum(part["usage"][name] for part in parts) for name in _COUNTS}
